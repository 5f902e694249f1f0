"""Writes the names of the macros that the system's headers define, by asking g++ on x86-64 Linux.

Run `python -m tools.system_macros` when `host_headers.py` learns of another header.
"""

import re
import subprocess
import textwrap
from pathlib import Path

from moorage_protocol.nvrtc import host_headers

_FOLDERS = Path("/usr/include"), Path("/usr/include/x86_64-linux-gnu")
_HARMLESS = re.compile(r"NULL|assert|offsetof|MIN|MAX|M_\w+")
"""NVRTC has these, or a program's own fallback means the same."""


def macros_of(header: str) -> set[str]:
    command = ["g++", "-std=c++23", "-xc++", "-dM", "-E", "-fopenmp", "-"]
    text = f"#include <{header}>" if header else ""
    output = subprocess.run(command, input=text, capture_output=True, text=True).stdout
    names = re.findall(r"^#define (\w+)", output, re.M)
    names = [name for name in names if not _HARMLESS.fullmatch(name)]
    return {name for name in names if not host_headers.OF_THE_LIBRARY.match(name)}


def main() -> None:
    there = (str(path.relative_to(folder)) for folder in _FOLDERS for path in folder.rglob("*.h"))
    headers = {*filter(host_headers.is_standard, there), "omp.h", "x86intrin.h"}
    known = macros_of("")
    found = {"bits/stdc++.h": macros_of("bits/stdc++.h") - known}
    known |= found["bits/stdc++.h"]
    found |= {header: macros_of(header) - known for header in sorted(headers - {*found})}
    sections = (
        textwrap.fill(" ".join([header, *sorted(names)]), 100) for header, names in found.items()
    )
    host_headers.SYSTEM_MACROS.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
