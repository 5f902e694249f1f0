"""The manual's pages and their blocks. docs/internals/testing.md says how a block is marked."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUN = ("python", "sh")
FENCE = re.compile(r"(?m)^((?:<!-- [^\n]* -->\n)*)```(\w*)\n((?s:.*?))^```$")


class Reason(NamedTuple):
    shown_by: str
    """A pattern that such a block must hold, so that the mark cannot excuse just any block."""
    mark: str | None = None
    """The marker of the tests that run it. Without one, it is only checked."""


REASONS = {
    "a model": Reason(r"SmolLM2|moorage web --config|OpenAI\(", "heavy"),
    "PyTorch": Reason(r"gpus=\d.* train\.py", "heavy"),
    "a package index": Reason(r"--with |--project ", "heavy"),
    "an outside engine": Reason(r"distilgpt2|client\.embed"),
    "a registry": Reason(r"--image "),
    "a terminal": Reason(r"moorage (shell|forward)"),
    "a GPU": Reason(r"\.launch\(", "gpu"),
    "a lost host": Reason(r"moorage retire", "plain"),
    "an installation": Reason(r"pip install|make demo"),
    "a database server": Reason(r"postgresql://"),
    "a bucket": Reason(r"s3://"),
    "root": Reason(r"useradd"),
    "systemd": Reason(r"systemd"),
    "Docker": Reason(r"docker compose"),
    "Kubernetes": Reason(r"kubectl"),
    "Slurm": Reason(r"sbatch"),
    "Ray": Reason(r"import ray"),
}


@dataclass
class Block:
    language: str
    code: str
    line: int
    marks: dict[str, str]
    output: str = ""

    @property
    def file(self):
        """The name to save it under, if its first line gives one."""
        found = re.match(r"(?:#|//) (\w+\.\w+)\n", self.code)
        return found and found[1]

    @property
    def needs(self):
        return self.marks.get("needs")

    @property
    def mark(self):
        """Which tests run it: "plain" for all, a marker for some, or None."""
        return REASONS[self.needs].mark if self.needs else "plain"


def name_of(page: Path):
    return str(page.relative_to(ROOT)).removeprefix("docs/").removesuffix(".md")


def blocks_of(page: Path):
    text, blocks = page.read_text(), []
    for found in FENCE.finditer(text):
        marks = dict(re.findall(r"<!-- (\w+):? ?(.*?) ?-->", found[1]))
        if "output" in marks:
            blocks[-1].output = found[3]
        else:
            blocks.append(Block(found[2], found[3], text.count("\n", 0, found.start(2)) + 1, marks))
    return blocks


def prose_of(page: Path):
    return FENCE.sub("", page.read_text())


def _pattern(line):
    if not re.search("[A-Za-z]", line):
        return re.escape(line)
    words = re.sub(r"(?<=\d) ([KMGT]i)?B\b", "", line).split()
    varying = r"\S+(?: (?:[KMGT]i)?B,?)?"
    fixed = (varying if re.search(r"\d", word) else re.escape(word) for word in words)
    return r"\s+".join(fixed).replace(re.escape("..."), ".*")


def missing_line(shown, printed):
    """The first line of `shown` that `printed` does not have in its turn."""
    lines = (line.strip() for line in printed.splitlines())
    for line in map(str.strip, shown.splitlines()):
        if line not in ("", "...") and not any(re.fullmatch(_pattern(line), x) for x in lines):
            return line
    return None
