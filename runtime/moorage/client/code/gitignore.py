"""What `.gitignore` files exclude."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import decode_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Rules = tuple[tuple[Path, "GitIgnoreSpec"], ...]


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(text.splitlines())


def rules_in(folder: Path) -> Rules:
    try:
        data = (folder / ".gitignore").read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        return ()
    try:
        return ((folder, _compiled(decode_text(data, "surrogateescape"))),)
    except ValueError as error:
        raise InvalidValue(f"code: {folder / '.gitignore'} cannot be read: {error}") from None


def inherited_rules(path: Path) -> Rules:
    """Of the folders from the repository's root down to `path`'s; without one, from the current."""
    tops = [folder for folder in (path, *path.parents) if (folder / ".git").exists()]
    top = tops[0] if tops else Path.cwd()
    folders = [folder for folder in reversed(path.parents) if folder.is_relative_to(top)]
    rules = tuple(rule for folder in folders for rule in rules_in(folder))
    return () if is_ignored(path, True, rules) else rules  # It was asked for by name.


def is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(f"{path.relative_to(folder)}{'/' * is_folder}").include
        if verdict is not None:
            return verdict
    return False
