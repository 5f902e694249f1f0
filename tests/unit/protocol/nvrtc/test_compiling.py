import pytest

from moorage_protocol.nvrtc.build import build
from moorage_protocol.nvrtc.compile import plain_kernels
from moorage_protocol.nvrtc.errors import CompileError, NoCompiler
from moorage_protocol.nvrtc.source import Source

EMPTY = "__global__ void k() {}"


def failure(text, name="k", **how):
    with pytest.raises(CompileError) as raised:
        build(Source.of(text, name, **how), 90)
    assert not any(ours in str(raised.value) for ours in ("<source>", "__moorage", "__nv_name"))
    return raised.value


@pytest.mark.parametrize(
    ("text", "name", "line", "said"),
    [
        ("__global__ void k() {\n oops;\n}", "k", 2, '"oops" is undefined'),
        ("\r\n\r\n__global__ void k() {\r\n oops;\r\n}", "k", 4, '"oops" is undefined'),
        (
            "#include <cuda_fp16.h>\n#define A \\\n oops\n__global__ void k() { A; }",
            "k",
            4,
            '"oops" is undefined',
        ),
        ("\n__global__ void k() {\n int a;\n", "k", 2, 'expected a "}"'),
        ("\n#error unfinished\n", "k", 2, "unfinished"),
        ("\n#include <absent.h>\n", "k", 2, "-I"),
        ("template <class T> __global__ void k(T x) {\n x.f();\n}", "k<int>", 2, "T=int"),
        ('__global__ void k() {\n\n asm volatile("frob;");\n}', "k", 3, "frob"),
        ("__device__ int f();\n__global__ void k(int* x) {\n *x = f();\n}", "k", 3, "'f'"),
        (
            "\n__global__ void k(int* x) { __shared__ int s[12289]; s[*x] = 1; *x = s[1]; }",
            "k",
            2,
            "too much shared data",
        ),
    ],
)
def test_an_error_has_the_users_line(text, name, line, said):
    error = failure(text, name, defines={"UNUSED": 1, "TWO": "1 +\n 1"}, options=["-DMORE"])
    assert (error.line, f"kernel.cu({line})" in str(error)) == (line, True)
    assert said in str(error)


def test_an_error_in_a_header_names_the_header():
    error = failure('#include "a.h"', headers={"a.h": "\n\n__global__ void k() { oops; }"})
    assert (error.line, str(error).startswith("a.h(3): error")) == (0, True)
    copy = '\n__global__ void k() { asm volatile("frob;"); }'
    assert str(failure('#include "a.h"', headers={"a.h": copy})).startswith("a.h(2): error")


def test_no_header_is_taken_from_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here.h").write_text(EMPTY)
    include = '#include "here.h"'
    assert "cannot open" in str(failure(include))
    assert "cannot open" in str(failure('#include "a.h"', headers={"a.h": include}))


@pytest.mark.parametrize(
    ("text", "name", "said"),
    [
        (EMPTY, "j", "has no kernel 'j'. Its kernels are: k."),
        (EMPTY, "", "has no kernel ''. Its kernels are: k."),
        ("__device__ void k() {}", "k", "It defines no __global__ function."),
        ("__global__ void k();", "k", "it is declared, but not defined"),
        ("template <int N> __global__ void k() {}", "k", "Its kernels are: k<N>."),
        ("__global__ void k(int) {}\n" + EMPTY, "k", "the parameters, as in 'k(int)'"),
    ],
)
def test_a_wrong_name_is_answered_with_the_right_ones(text, name, said):
    assert said in str(failure(text, name))


def test_kernels_are_listed_without_templates():
    text = """namespace a { __global__ void b() {} }
    static __global__ void c() {}
    extern "C" __global__ void d() {}
    template <int> __global__ void e() {}
    template __global__ void e<1>();
    // __global__ void f() {}
    #include "more.h"
    """
    source = Source.of(text, "", headers={"more.h": EMPTY})
    assert plain_kernels(source, 90) == ["a::b", "c", "d", "k"]


def test_the_usual_headers_of_the_host_can_be_included():
    text = """#include <cfloat>
    #include <cmath>
    #include <stdint.h>
    #include <stdio.h>
    #include <cuda/std/limits>
    template <class T> using Limits = cuda::std::numeric_limits<T>;
    static_assert(FLT_MAX == Limits<float>::max() && DBL_MAX == Limits<double>::max());
    static_assert(FLT_MIN == Limits<float>::min() && DBL_MIN == Limits<double>::min());
    static_assert(FLT_EPSILON == Limits<float>::epsilon() && SIZE_MAX == Limits<size_t>::max());
    static_assert(DBL_EPSILON == Limits<double>::epsilon());
    __global__ void k(float* x, uint8_t n) { *x = n ? std::sqrt(*x) + FLT_MAX : INFINITY; }"""
    binary = build(Source.of(text, "k"), 90)
    assert (binary.image[:4], binary.entry, binary.needs_linking) == (b"\x7fELF", "_Z1kPfh", False)


def test_an_unknown_architecture_is_no_fault_of_the_source():
    with pytest.raises(NoCompiler, match="cannot compile for sm_35, only for 50, "):
        build(Source.of(EMPTY, "k"), 35)
