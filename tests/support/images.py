"""Container images that are built here, without a registry."""

import glob
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

_MISSING = [name for name in ("skopeo", "umoci", "bwrap") if not shutil.which(name)]
needs_image_tools = pytest.mark.skipif(bool(_MISSING), reason=f"not installed: {_MISSING}")


def run(*argv):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder, edition):
    """It has a shell, and this Python."""
    python, stdlib = os.path.realpath(sys.executable), sysconfig.get_path("stdlib")
    programs = [f"/bin/{name}" for name in ("sh", "cat", "sleep")]
    modules = glob.glob(f"{stdlib}/lib-dynload/*.so")
    libraries = set(re.findall(r"(/\S+) \(0x", run("ldd", python, *programs, *modules)))
    (libc,) = (path for path in libraries if path.endswith("/libc.so.6"))
    for name in ("pthread.so.0", "rt.so.1", "dl.so.2", "gcc_s.so.1", "stdc++.so.6"):  # For wheels.
        libraries.add(libc.replace("c.so.6", name))
    root = folder / f"root-{edition}"
    for path in filter(os.path.exists, (*programs, *libraries)):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / os.path.normpath(path)[1:])
    (root / "bin/python3").symlink_to(python)
    (root / "etc").mkdir()
    (root / "etc/edition").write_text(edition)
    image = f"{folder}/layout:{edition}"
    if not (folder / "layout").exists():
        run("umoci", "init", "--layout", folder / "layout")
    run("umoci", "new", "--image", image)
    run("umoci", "insert", "--rootless", "--image", image, root, "/")
    run(
        "umoci", "config", "--image", image, "--config.env=FROM_IMAGE=yes", "--config.env=PATH=/bin"
    )
    return f"oci:{image}"


def copy(source, target):
    run("skopeo", "copy", "--insecure-policy", "--dest-tls-verify=false", source, target)
