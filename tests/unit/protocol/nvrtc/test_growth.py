"""The work of finding a file's device code grows no faster than the file."""

import gc
import itertools
import sys

import pytest

from moorage_protocol.nvrtc import kernel_names
from moorage_protocol.nvrtc.device_code import DeviceCode
from moorage_protocol.nvrtc.ptx import SourceLine
from moorage_protocol.nvrtc.source import Source

# Every other piece is repeated, with its number for @ and the next number for %.
SHAPES = {
    "calls": ("", "__device__ void f@() { f%(); }\n"),
    "includes": ("", "#include <vector>\nvoid f@() {}\n"),
    "members": ("struct f0 {", "void m@() {}\n", "};"),
    "templates": ("", "template <int N> __global__ void f@() { f%<1><<<1, 1>>>(); }\n"),
    "overloads": ("", "template <class T@> __global__ void f() { f<@><<<1, 1>>>(); }\n"),
    "macros": ("", "#define M@ M%\n"),
    "conditions": ("", "#if f%\n#define f@\n#endif\n"),
    "nested conditions": ("", "#if A@\n{\n#else\n{\n", "", "#endif\n"),
    "pragmas": ("", '#define P@ _Pragma("pack(1)")\nP@ struct S@ { S% s; };\n'),
    "specializations": ("struct f0;", "template <> struct t<f0, @> {}; void g@(f0);\n"),
    "braces": ("auto f0 = ", "T{@} + ", "0;"),
    "declarators": ("T ", "f@{1}, ", "z;"),
    "brackets": ("T ", "f@<1> ", ";"),
}


def text_of(shape, count):
    pieces = (
        piece.replace("@", str(number)).replace("%", str(number + 1))
        for index, piece in enumerate(SHAPES[shape])
        for number in range(count if index % 2 else 1)
    )
    return "#include <cudnn.h>\n__global__ void k() { f0(); }\n" + "".join(pieces)


def find_device_code(text):
    source = Source.of(text, "k")
    kernel_names.templates(source)
    kernel_names.unlisted(source, ())
    code = DeviceCode(source, lambda header: False)
    code.leave_out([SourceLine(source.file, 3)])
    code.source()
    code.stand_ins()
    code.check_directives()
    code.check_macros(())


def steps(text):
    counter, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        next(counter)
        return trace

    find_device_code(text + " ")  # Fills the cache of patterns.
    gc.disable()  # The finalizers of other tests' garbage would count too.
    sys.settrace(trace)
    try:
        find_device_code(text)
    finally:
        sys.settrace(before)
        gc.enable()
    return next(counter)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_further_piece_takes_as_many_steps(shape):
    few, more, most = (steps(text_of(shape, count)) for count in (30, 60, 90))
    assert most - more < 1.05 * (more - few)
