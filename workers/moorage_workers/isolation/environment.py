"""What a job's process gets of the worker's variables."""

import fnmatch
import os
import re
from collections.abc import Iterable, Mapping

_WITHHELD = re.compile(
    rb"MOORAGE_(KEY|STORE|PINNED|TENANT|JOB_TOKEN|NODE)|PGPASSWORD|NOTIFY_SOCKET|WATCHDOG_.*"
    rb"|CREDENTIALS_DIRECTORY"
)
"""These lead to the worker's secrets, or would let a job speak in its name."""
_PERSONAL = re.compile(rb"XDG_\w+_HOME|XDG_RUNTIME_DIR|MOORAGE_(CONFIG|RUN_AS)|SSH_AUTH_SOCK|MAIL")
"""These are of use only to the worker's own user."""
_FOR_GUESTS = re.compile(
    rb"PATH|HOME|USER|LOGNAME|SHELL|TZ|LANG|LANGUAGE|LC_\w+|XDG_CACHE_HOME"
    rb"|LD_LIBRARY_PATH|PYTHONPATH|VIRTUAL_ENV|CONDA_PREFIX|MOORAGE_NVRTC"
    rb"|CUDA_(HOME|PATH|DEVICE_ORDER)|NCCL_\w+|GLOO_SOCKET_IFNAME|(OMP|MKL|OPENBLAS)_NUM_THREADS"
    rb"|HF_(HOME|HUB_CACHE|HUB_OFFLINE|ENDPOINT)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    rb"|(?i:(https?|no)_proxy)|UV_(\w*INDEX(_URL)?|FIND_LINKS|OFFLINE|PYTHON_(DOWNLOADS|\w+_MIRROR))"
)
_PASSWORD = re.compile(rb"(^|://)[^/]*@")
_FOR_THE_LOADER = re.compile(rb"LD_|GLIBC|GCONV|LOCPATH|PYTHON(?!HASHSEED$|UNBUFFERED$)")
_WORDS = re.compile(rb"[\w.,:=+@-]*")
_THREADS = b"OMP_NUM_THREADS", b"RAYON_NUM_THREADS", b"POLARS_MAX_THREADS", b"LOKY_MAX_CPU_COUNT"
_BEFORE_OMP = b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS"


def inherited(
    by_another_user: bool, by_guest: bool = False, passed: Iterable[str] = ()
) -> dict[bytes, bytes]:
    """A guest gets a short list, and those that match a pattern in `passed`."""
    patterns = [*map(os.fsencode, passed)]

    def is_given(name: bytes, value: bytes) -> bool:
        if _WITHHELD.fullmatch(name) or (by_another_user and _PERSONAL.fullmatch(name)):
            return False
        if not by_guest or (_FOR_GUESTS.fullmatch(name) and not _PASSWORD.search(value)):
            return True
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    return {name: value for name, value in os.environb.items() if is_given(name, value)}


def with_threads(env: dict[bytes, bytes], cpus: int, is_declared: bool) -> dict[bytes, bytes]:
    """Thread pools of this size. Only CPUs that a job declared outweigh the worker's variables."""
    sizes = dict.fromkeys(_THREADS, b"%d" % cpus)
    if not is_declared:
        return sizes | env
    return {name: value for name, value in env.items() if name not in _BEFORE_OMP} | sizes


def cannot_load_code(env: Mapping[bytes, bytes]) -> bool:
    """Whether these of a job's own are safe outside its sandbox: none of them can name a file."""
    return all(not _FOR_THE_LOADER.match(n) and _WORDS.fullmatch(v) for n, v in env.items())
