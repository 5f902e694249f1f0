"""The names of GPU models, as people write them: with a count, or as a choice."""

import re

_CARD = (
    r"(nvidia|tesla|geforce|quadro|titan|rtx|gtx)[\w .-]*"
    r"|([abhklmptv]|gh|gb)\d{1,4}[a-z]{0,4}([ _-][\w .-]+)?"
    r"|[1-5]0[5-9]0([ _-]?(ti|super))?"
)
_COUNT = r"\d{1,18}(?:\.\d+)?|\.\d+"


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def words_naming(given: str, model: str) -> int:
    """How many `given` has, if all are the model's. They are whole, so "A10" names no A100."""
    own, wanted = words(model), words(given)
    runs = {"".join(own[i:j]) for j in range(len(own) + 1) for i in range(j)}
    return len(wanted) if runs.issuperset(wanted) else 0


def is_card(text: str) -> bool:
    """Whether it is written like one. Cards that do not exist yet count too."""
    return bool(re.fullmatch(_CARD, text.strip().lower()))


def choices(text: str) -> list[str]:
    """The cards in "A100|H100". Their sizes are written as drivers do, so Ray's 80G is 80GB."""
    text = re.sub(r"(?i)nvidia[ _-]tesla[ _-]", "", text)  # No driver gives a card both words.
    parts = re.split(r"(?i)\|+|\s+or\s+", text.strip(" []()"))
    if len(listed := re.split("[,/]", text)) > 1 and all(map(is_card, listed)):
        parts = listed
    return [re.sub(r"(?i)(?<=[ _-])(\d\d+)g$", r"\1GB", part.strip()) for part in parts]


def split_count(text: str) -> tuple[str, str]:
    """The card and the count in "8xh100", "h100:8" and "h100x8". The count may be empty."""
    if found := re.fullmatch(rf"(?s)\s*({_COUNT})\s*[xX*\u00d7](.*)", text):
        return found[2].strip(), found[1]
    if found := re.fullmatch(rf"(?s)(.*)(?::|\*|(?<=[\d ])[xX\u00d7])\s*({_COUNT})\s*", text):
        return found[1].strip(), found[2]
    return text.strip(), ""
