"""Writes the names of the macros that the system's headers define, by asking g++ on x86-64 Linux.

Run `python -m tools.system_macros` when `host_headers.py` learns of another header.
"""

import re
import subprocess
import textwrap
from pathlib import Path

from moorage_protocol.nvrtc import host_headers

_OF_SYS = "file ioctl mman param resource select stat sysinfo time timeb times types utsname wait"
"""Any other header in a folder is taken to define every macro."""
_BUILT_IN = {"NULL", "assert", "offsetof"}
"""NVRTC has these without any header."""


def macros_of(header: str) -> set[str]:
    command = ["g++", "-std=c++23", "-xc++", "-dM", "-E", "-fopenmp", "-"]
    text = f"#include <{header}>" if header else ""
    output = subprocess.run(command, input=text, capture_output=True, text=True).stdout
    names = re.findall(r"^#define (\w+)", output, re.M)
    return {name for name in names if not host_headers.OF_THE_LIBRARY.match(name)}


def main() -> None:
    there = (path.name for path in Path("/usr/include").glob("*.h"))
    headers = [*sorted(filter(host_headers.is_standard, there)), "omp.h", "x86intrin.h"]
    headers += [f"sys/{name}.h" for name in (*_OF_SYS.split(), "socket")]
    headers += ["arpa/inet.h", "netinet/in.h"]
    known = macros_of("") | _BUILT_IN
    found = {"bits/stdc++.h": macros_of("bits/stdc++.h") - known}
    known |= found["bits/stdc++.h"]
    found |= {header: macros_of(header) - known for header in headers}
    sections = (
        textwrap.fill(" ".join([header, *sorted(names)]), 100) for header, names in found.items()
    )
    host_headers.SYSTEM_MACROS.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
