"""Released versions of Moorage, from the history of this repository."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.paths import ROOT

LATEST = "73bfece"
"""The commit of 0.2.0."""
_FOLDERS = ("protocol", "runtime", "workers")


def _archive(commit, *paths):
    argv = ["git", "-C", ROOT, "archive", commit, *paths]
    try:
        archive = subprocess.run(argv, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this checkout lacks the commit {commit}")
    return tarfile.open(fileobj=io.BytesIO(archive))


def manual_of(commit):
    """Each page's text, by its name."""
    with _archive(commit, "README.md", "docs/*.md") as tar:
        pages = [each for each in tar if each.isfile()]
        return {Path(page.name).stem: tar.extractfile(page).read().decode() for page in pages}


class Release:
    def __init__(self, commit, folder):
        with _archive(commit, *_FOLDERS) as tar:
            tar.extractall(folder, filter="data")
        self.env = os.environ | {"PYTHONPATH": ":".join(str(folder / name) for name in _FOLDERS)}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def python(self, *args, **how):
        argv = [sys.executable, *map(str, args)]
        return subprocess.run(argv, capture_output=True, env=self.env, timeout=120, **how)

    def cli(self, *args):
        return self.python("-m", "moorage", *args, text=True)
