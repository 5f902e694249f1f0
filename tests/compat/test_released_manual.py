"""The programs and settings in the manual of 0.2.0 work as they are printed there."""

import re
import subprocess
import sys

import pytest

from moorage import settings
from tests.compat.releases import LATEST, manual_of

PAGES = [
    "README",
    *("gangs", "kernels", "needs", "sdk", "serving", "sessions", "workflows"),
    pytest.param("chats", marks=pytest.mark.heavy),
]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    found = {page: pattern.findall(text) for page, text in manual_of(LATEST).items()}
    return {page: codes for page, codes in found.items() if codes}


def test_every_page_with_a_program_is_run():
    assert blocks("python").keys() == {getattr(page, "values", [page])[0] for page in PAGES}


@pytest.mark.parametrize("page", PAGES)
def test_its_programs_run(page, tmp_path):
    for code in blocks("python")[page]:
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


def test_its_settings_are_read(tmp_path):
    texts = [text for page in blocks("toml").values() for text in page]
    assert texts
    for text in texts:
        (tmp_path / "config.toml").write_text(text)
        assert settings.load(tmp_path / "config.toml") != settings.load()
