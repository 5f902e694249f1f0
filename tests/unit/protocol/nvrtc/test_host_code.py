"""Files as people keep them: with host code, host headers and include folders."""

import pytest

from moorage_protocol.errors import InvalidValue
from moorage_protocol.nvrtc.build import build
from moorage_protocol.nvrtc.compile import plain_kernels
from moorage_protocol.nvrtc.errors import CompileError
from moorage_protocol.nvrtc.kernel_names import templates, unlisted
from moorage_protocol.nvrtc.source import Source

MAIN = """
#include <iostream>
int main() { std::cout << "}"; cudaDeviceSynchronize(); }
"""
K = "__global__ void k(float* x) { x[0] = f(x[1]); }"
DOUBLE = "__device__ float f(float a) { return a * 0.1; }\n"
SINGLE = "__device__ float f(float a) { return a * 0.1f; }\n"


def needs(code, name="k", **how):
    binary = build(Source.of(code, name, **how), 90)
    assert not binary.needs_linking
    return {cause.need: (cause.file, cause.line) for cause in reversed(binary.scan.causes)}


def failure(code, name="k", **how):
    with pytest.raises(CompileError) as raised:
        needs(code, name, **how)
    return str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "#include <cuda_runtime.h>\n__global__ void k(float* x) { *x = fminf(INFINITY, x[1]); }",
        "#include <numeric>\n#include <cublas_v2.h>\n__global__ void k(float* x) { *x = 3; }",
        "#include <stdio.h>\n__global__ void k(float* x) { *x += 1; }\n"
        'int main() { float* x; cudaMalloc(&x, 4); k<<<1, 1>>>(x); printf("%f", 1.0); }',
        "__global__ void k(float* x) {}\nvoid run(float* x) { k<<<1, 1>>>(x); }" + MAIN,
        "#include <torch/extension.h>\nnamespace { __global__ void k(uint* x) { *x = INT_MAX; } }\n"
        "torch::Tensor run(torch::Tensor x) { return x; }\n"
        'PYBIND11_MODULE(NAME, m) { m.def("run", &run); }',
        "#include <limits>\n#include <algorithm>\nusing namespace std;\n"
        "__global__ void k(float* x) { *x = std::min(*x, std::numeric_limits<float>::max()); }",
        "#include <thrust/device_vector.h>\nthrust::device_vector<int> all;\n"
        "__global__ void k() {}",
        "class Timer { timeval t; virtual void start(); };\nvoid Timer::start() { time(&t); }\n"
        "__global__ void k(int start) {}",
        "#include <type_traits>\nnamespace own { using std::make_unsigned; }\n"
        "__global__ void k(own::make_unsigned<int>::type* x) {}",
        "__global__ void k() {}\nauto run() { k<<<1, 1>>>(); }\n"
        "const auto again = [] { k<<<1, 1>>>(); };" + MAIN,
        "#ifndef __linux__\n#error unsupported\n#endif\n__global__ void k() {}",
        "void gemm(int n,\n#ifdef HIP\nint a);\n#else\nAlgo a);\n#endif\n__global__ void k() {}",
        '#ifdef _WIN32\n#include "only_there.h"\n#endif\n__global__ void k() {}' + MAIN,
        "#define DEVICE __device__\nstd::string n;\nint size() { return n.size(); }\n"
        "__global__ void k(int n) { int size = n; }",
    ],
)
def test_host_code_and_headers_add_no_needs(text):
    assert needs(text) == {}


@pytest.mark.parametrize(
    "text",
    [
        DOUBLE,
        "float f(float a) { return a * 0.1; }",
        "template <class T> __device__ T f(T a) { return a; } "
        "template <> __device__ float f<float>(float a) { return a * 0.1; }",
        "struct V { float v; __device__ V(float a) : v{a} {} void show() { std::cout << v; } "
        "V(std::string); }; __device__ float operator*(V a, V b) { return a.v * 0.1; } "
        "__device__ float f(float a) { return V(a) * V(a); }",
        "__device__ float f_32(float a) { return a * 0.1; }\n#define CALL(n) f_##n\n"
        "#define f CALL(32)",
        "MAKE(f, 0.1)",
        "__device__ float g(float a) { return a * 0.1; } __device__ float (*table[])(float) = {g}; "
        "__device__ float f(float a) { return (*(float (**)(float))(size_t)a)(a); }",
        "enum { A, B = A + 1 }; typedef struct { double d; } S, *P; constexpr int N = B, M = N; "
        "__device__ float f(float a) { return a * S{0.1 * M}.d; }",
        'extern "C" { __device__ float f(float a) { return a * 0.1 * sizeof(R"(})") * 1\'0; } }',
        "__device__ float f(float a) { a *= 0.1;\n#if ONE\nif (a) {\n#else\nif (!a) {\n#endif\n"
        "a++; } return a; }\n#if 0\nit's { junk\n#endif",
    ],
)
def test_what_the_kernel_uses_stays(text):
    make = {"MAKE(name, c)": "__device__ float name(float a) { return a * c; }"}
    assert needs(f"\n{text}\n{K}{MAIN}", defines=make) == {"f64": ("kernel.cu", 2)}


def test_statements_that_look_like_declarations_stay():
    body = {"body.inc": "scale(x);"}
    start = "__device__ void scale(float* x) { *x *= 0.1; }\n"
    kernel = '__global__ void k(float* x) {\n#include "body.inc"\n}'
    assert "f64" in needs(start + kernel + MAIN, headers=body)
    macros = "#define BEGIN(k) __global__ void k(float* x) {\n#define END }\n"
    assert "f64" in needs(start + macros + "BEGIN(k) x[1] = INFINITY; scale(x); END")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('#include "tuning.h"\n' + SINGLE, ("tuning.h was not found", "-I")),
        ("#include <tuning.h>\n" + SINGLE, ("tuning.h was not found", "-I")),
        ('#include "io.h"\n' + SINGLE, ("io.h was not found", "-I")),
        (
            "#include <ATen/ATen.h>\n__device__ float f(at::Half a) { return a; }",
            ("kernel.cu(2)", "ATen/ATen.h", "-I"),
        ),
        (
            "#include <c10/macros/Macros.h>\nC10_HOST_DEVICE float f(float a) { return a; }\n"
            "__device__ float f(double a) { return a; }",
            ("kernel.cu(2)", "c10/macros/Macros.h", "-I"),
        ),
        (
            "#include <torch/version.h>\n#if TORCH_VERSION_MAJOR > 1\n#define NEW\n#endif\n"
            f"#ifdef NEW\n{DOUBLE}#else\n{SINGLE}#endif",
            ("kernel.cu(2)", "TORCH_VERSION_MAJOR", "torch/version.h", "-I"),
        ),
        (
            "float f(float a) { return oops; }\n__device__ float f(double a) { return a; }",
            ("kernel.cu(1)", '"oops" is undefined'),
        ),
        (
            "__global__ void j() {}\nfloat f(float a) { return oops; }\n"
            "__device__ float f(int) { j<<<1, 1>>>(); return 0; }",
            ("kernel.cu(2)", '"oops" is undefined'),
        ),
        (
            "#include <c10/macros/Macros.h>\n"
            "struct V { float v; __device__ operator float() { return v; } };\n"
            "C10_HOST_DEVICE float operator*(V a, V b) { return a.v * 0.1; }\n"
            "__device__ float f(float a) { return V{a} * V{a}; }",
            ("kernel.cu(3)", "c10/macros/Macros.h"),
        ),
        (
            f"#include <cudnn.h>\n{SINGLE}__device__ float f(int) {{\n"
            "#ifdef CUDNN_MAJOR\nreturn 1;\n#endif\n}",
            ("kernel.cu(4)", "CUDNN_MAJOR"),
        ),
        ("#include <vector>\n__device__ float f(std::vector<int>);", ("<cuda/std/...>",)),
        (SINGLE + 'static_assert(sizeof(int) == 3, "meant");', ("meant",)),
    ],
)
def test_what_the_kernel_may_depend_on_is_never_dropped(text, said):
    error = failure(f"{text}\n{K}{MAIN}")
    assert [words for words in said if words not in error] == [], error
    assert "cout" not in error


def test_a_macro_of_a_missing_library_can_be_given():
    text = f"#include <cudnn.h>\n#if CUDNN_MAJOR > 8\n{DOUBLE}#else\n{SINGLE}#endif\n{K}"
    assert "f64" in needs(text, defines={"CUDNN_MAJOR": 9})
    assert needs(text, options=["-UCUDNN_MAJOR"]) == {}


def test_a_macro_of_a_missing_library_counts_only_where_it_selects_the_kernels_code():
    start, headers = "#include <cudnn.h>\n#if CUDNN_MAJOR\n", {"a.h": "#define WIDE"}
    choice = f"#endif\n#ifdef WIDE\n{DOUBLE}#else\n{SINGLE}#endif\n{K}"
    assert needs(f"{start}void host() {{}}\n{choice}") == {}
    assert "CUDNN_MAJOR" in failure(f'{start}#include "a.h"\n{choice}', headers=headers)


def test_the_version_of_cuda_is_known_as_under_nvcc():
    assert "f64" in needs(f"#if CUDART_VERSION >= 12000\n{DOUBLE}#else\n{SINGLE}#endif\n{K}{MAIN}")


@pytest.mark.parametrize(
    ("more", "needs_linking"),
    [
        ("", False),
        ("#ifndef __CUDACC_RTC__\nint main() { k<<<1, 1>>>(0); }\n#endif", False),
        ("__global__ void outer(float* x) { k<<<1, 1>>>(x); }", True),
    ],
)
def test_a_source_that_compiles_as_it_is_gets_nothing_added_or_taken(more, needs_linking):
    text = f"#ifdef __linux__\n#error added\n#endif\n{SINGLE}{K}\n{more}"
    binary = build(Source.of(text + "\n__global__ void unrelated() {}", "k"), 90)
    assert (b"unrelated" in binary.image, binary.needs_linking) == (True, needs_linking)


def test_kernels_are_listed_whatever_their_neighbours_lack():
    text = """#include <ATen/ATen.h>
    namespace a { __global__ void b(at::Half* x) {} }
    __global__ void c() { at::f(); }
    #define MAKE(name) __global__ void name##_kernel() {}
    MAKE(d)
    namespace e { template <class T, int N> __global__ void f() {} }
    template <class T> __global__ void __launch_bounds__(32) g() {}
    template <class T> void run() { e::f<T, 1><<<1, 1>>>(); e::f<float, 4><<<1, 1>>>(); g<T>(); }
    template __global__ void e::f<double, 2>();
    #ifdef OFF
    __global__ void off() {}
    #endif
    #define HIDE(name) template <class T> __global__ void name() {}
    HIDE(hidden)
    """
    source = Source.of(text, "")
    assert sorted(plain_kernels(source, 90)) == ["a::b", "c", "d_kernel"]
    assert templates(source) == [
        ("e::f<T, N>", ("e::f<float, 4>", "e::f<double, 2>")),
        ("g<T>", ("g<float>",)),
    ]
    assert [line for _, line in unlisted(source, ["a::b", "c", "e::f<T, N>", "g<T>"])] == [11, 14]
    assert needs(text, "d_kernel") == needs(text, "e::f<float, 4>") == {}


def test_overloads_are_named_by_their_parameters():
    text = """__global__ void k(const float* __restrict__ x, unsigned n = 1) {}
    __global__ void k(double* x,  // in, out
                      size_t) {}"""
    names = plain_kernels(Source.of(text + MAIN, ""), 90)
    assert names == ["k(const float*, unsigned)", "k(double*, size_t)"]
    assert [[*needs(text + MAIN, name)] for name in names] == [[], ["f64"]]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_include_folders_are_searched_in_order(tmp_path, encoding, newline):
    files = {
        "src/k.cu": f"#if __has_include(<lib/f.h>)\n#include <lib/f.h>\n#endif\n{K}{MAIN}",
        "first/lib/f.h": '#include <stdio.h>\n#include "..\\g.h"\n#define LOG \\\n puts("")\n'
        "inline void log() { LOG; }",
        "first/g.h": "\n" + DOUBLE,
        "second/lib/f.h": SINGLE,
        "second/stdio.h": "#error the system's",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding, newline=newline)
    file, first, second = tmp_path / "src/k.cu", tmp_path / "first", tmp_path / "second"
    assert needs(file, include_dirs=[first, second]) == {"f64": ("../first/g.h", 2)}
    assert needs(file, include_dirs=[second, first]) == {}
    assert needs(files["src/k.cu"], include_dirs=str(first)) == {"f64": ("g.h", 2)}
    with pytest.raises(InvalidValue, match="third' is not a folder"):
        needs(file, include_dirs=[tmp_path / "third"])


@pytest.mark.parametrize("host", ["", MAIN])
def test_overloaded_templates_are_listed_with_their_parameters(host):
    text = """template <class T> __global__ void k(T* x) {}
    template <class T> __global__ void k(T* x, double scale) {}"""
    error = failure(text + host, "k<float>")
    assert "k<T>(T*), k<T>(T*, double). Give" in error
    assert "has no kernel" not in error
    assert [*needs(text + host, "k<float>(float*, double)")] == ["f64"]
