import pytest

from moorage_protocol.errors import InvalidValue
from moorage_protocol.nvrtc.scanning import scan
from moorage_protocol.nvrtc.source import Source

TEXT = "// größe\n__global__ void k() {\n    __trap();\n}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_scans_alike_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "größe.cu").write_text(TEXT, encoding, newline=newline)
    (cause,) = scan(Source.of(path, "k"), 90).causes
    assert (cause.file, cause.line, cause.text) == ("größe.cu", 3, "__trap();")


def test_a_file_brings_what_it_includes(tmp_path):
    files = {
        "src/main.cu": '#include "lib/a.h"\n#include "lib/b.h"\n// #include "unused.h"\n'
        "__global__ void k() { a(); }",
        "src/lib/a.h": '#pragma once\n#include "b.h"\n__device__ void a() { b(); }',
        "src/lib/b.h": '#pragma once\n#include "../../ü.h"\n__device__ void b() { c(); }',
        "src/unused.h": "",
        "ü.h": "#pragma once\n\n__device__ void c() { __trap(); }",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    source = Source.of(tmp_path / "src/main.cu", "k")
    assert [name for name, _ in source.headers] == ["../ü.h", "lib/a.h", "lib/b.h"]
    assert [(cause.file, cause.line) for cause in scan(source, 90).causes] == [("../ü.h", 3)]


@pytest.mark.parametrize(
    ("code", "name", "how", "said"),
    [
        ("kernels/saxpy.cu", "k", {}, "pathlib.Path"),
        (b"bytes", "k", {}, "Pass a str"),
        ("\n\0", "k", {}, "in line 2"),
        (TEXT, "k; int a", {}, "not a kernel's name"),
        (TEXT, "k", {"defines": {"A B": 1}}, "not a macro's name"),
        (TEXT, "k", {"options": ["-arch=sm_80"]}, "Moorage chooses the architecture"),
        (TEXT, "k", {"options": ["-Iinclude"]}, "as `include_dirs`"),
        (TEXT, "k", {"options": ["-G"]}, "choose from"),
    ],
)
def test_what_is_no_source_is_refused_with_a_way_out(code, name, how, said):
    with pytest.raises(InvalidValue, match=said):
        Source.of(code, name, **how)
