"""Names, as keyboards and file systems spell them."""

import re
import unicodedata

_OF_WRITING = re.compile("[\u200c\u200d\U0001f000-\U0001faff\U000e0020-\U000e007f]")
"""What joins letters and emoji, and emoji that are newer than this Python's tables."""
_SPACES = re.compile("[\xa0\u2000-\u200a\u202f\u205f\u3000]")


def is_one_line(text: str) -> bool:
    """Whether it can be shown as it is, without changing what is around it."""
    return text.isprintable() or _OF_WRITING.sub("", _SPACES.sub("", text)).isprintable()


def normal(text: str) -> str:
    """One spelling for text that looks the same. macOS writes é as two characters."""
    return text if text.isascii() else _SPACES.sub(" ", unicodedata.normalize("NFC", text))
