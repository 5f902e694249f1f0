"""Which of this host's paths a job may not see, or not change."""

import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from moorage_protocol.host import private_paths
from moorage_protocol.host.state_dir import Home

_PACKAGES = "moorage", "moorage_protocol", "moorage_workers"
_LOGINS = ".ssh", ".gnupg", ".aws", ".kube", ".git-credentials"
_NAME_LOGINS = (
    *("CREDENTIALS_DIRECTORY", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"),
    "AWS_WEB_IDENTITY_TOKEN_FILE",
)
CACHES = ".cache", ".config", ".cupy", ".local/share", ".nv", ".triton"


def real(paths: Iterable[str | Path]) -> tuple[bytes, ...]:
    """Of those that exist, the ones that are not below another."""
    found = sorted({os.fsencode(os.path.realpath(path)) for path in paths if os.path.exists(path)})
    return tuple(path for path in found if not any(path.startswith(top + b"/") for top in found))


def installation() -> tuple[bytes, ...]:
    """Not all of a prefix, which may be a project's folder."""
    paths = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    paths += os.path.join(sys.prefix, "pyvenv.cfg"), os.path.realpath(sys.executable)
    paths += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    specs = filter(None, map(find_spec, _PACKAGES))
    return real([*paths, *(top for spec in specs for top in spec.submodule_search_locations or ())])


def from_owner(state: Home, private: Iterable[str]) -> list[str | Path]:
    """Only Moorage's own entries, since the state directory may hold a project too."""
    shared = state.payloads.resolve().parent
    return [*state.own_entries(), *Home(shared).own_entries(), *private]


def _own_part(path: Path) -> list[Path]:
    """Another state directory may hold a project too."""
    own = Home(path).own_entries()
    with contextlib.suppress(OSError):
        return [path] if {*path.iterdir()} <= {*own} else own
    return [path]


def from_guests(state: Home, private: Iterable[str]) -> list[str | Path]:
    """Also all else of this user's that leads to a cluster, and its logins elsewhere."""
    home, variable = Path.home(), os.environ.get
    settings = Path(variable("XDG_CONFIG_HOME") or home / ".config", "moorage")
    with contextlib.suppress(OSError):  # A key that is joined later must be hidden too.
        settings.mkdir(0o700, parents=True, exist_ok=True)
    return [
        *from_owner(state, private),
        state.path,
        state.payloads.resolve().parent,
        settings,
        private_paths.folder(),
        *(path for listed in private_paths.listed() for path in _own_part(listed)),
        Path(variable("XDG_STATE_HOME") or home / ".local/state", "moorage"),
        *(home / name for name in _LOGINS),
        variable("PGPASSFILE") or home / ".pgpass",
        *(path for name in _NAME_LOGINS if (path := variable(name)) and path != os.devnull),
    ]


def make_caches() -> None:
    """Libraries make these at their first use. Landlock may not let a job do that."""
    for name in CACHES:
        with contextlib.suppress(OSError):
            (Path.home() / name).mkdir(parents=True, exist_ok=True)
