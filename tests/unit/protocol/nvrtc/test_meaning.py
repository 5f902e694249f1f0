"""A kernel computes the same with host code around it, or is refused."""

import re

import pytest

from moorage_protocol.nvrtc import binding
from moorage_protocol.nvrtc.build import build
from moorage_protocol.nvrtc.compile import translate
from moorage_protocol.nvrtc.errors import CompileError
from moorage_protocol.nvrtc.host_variables import filled_in, variables_of
from moorage_protocol.nvrtc.source import Source

MAIN = "\n#include <iostream>\nint main() { std::cout << 1; }\n"
RECORD = "\nstruct R { char a; int b; };\n"
TRAITS = "#include <cuda/std/type_traits>\nstruct Q { short v; };\n"
HELPERS = (
    "#define FILL(p) p[1] = 2\n"
    "__device__ void copy(int* to, const int* from) { *to = *from; } "
    "__device__ int sum(int* p) { return p[0] + p[1]; } "
    "template <int N> __device__ void twice(int& x) { x *= N; } "
)
MACROS = """#define PRAGMA(x) _Pragma(#x)
#define BEGIN PRAGMA(pack(push, 1))
#define END _Pragma("pack(pop)")
#define PACKED(x) BEGIN x; END
"""


def program(text, expression):
    return f"{text}\n__global__ void k(int* out) {{ *out = {expression}; }}{MAIN}"


def stored(code, **how):
    """The constant that the kernel stores."""
    ptx = translate(Source.of(code, "k", **how), "sm_80", ["&k"]).output.ptx
    (value,) = re.findall(r"mov\.[ub]32\s+%r\d+, (\d+);", ptx)
    return int(value)


def refusal(code):
    with pytest.raises(CompileError) as raised:
        stored(code)
    return str(raised.value)


def test_a_librarys_templates_find_specializations_and_overloads():
    text = f"""{TRAITS}
    namespace cuda {{ namespace std {{
    template <> struct common_type<Q, int> {{ using type = double; }};
    template <> struct is_floating_point<Q> : true_type {{}};
    }} }}
    template <class T> struct W {{}};
    template <class T> struct cuda::std::is_integral<W<T>> : cuda::std::true_type {{}};
    struct Fixed {{ Fixed(Fixed&&) = delete; }};
    void swap(Fixed&, Fixed&) {{}}
    using namespace cuda::std;"""
    digits = "sizeof(common_type_t<Q, int>) * 1000 + is_arithmetic_v<Q> * 100"
    digits += " + is_arithmetic_v<W<Q>> * 10 + is_swappable_v<Fixed>"
    assert stored(program(text, digits)) == 8111


@pytest.mark.parametrize(
    ("text", "expression", "value"),
    [
        ('_Pragma("pack(1)")\nstruct H { int a; };' + RECORD, "sizeof(R)", 5),
        ('_Pragma("pack(1)") struct H { FILE* a; };' + RECORD, "sizeof(R)", 5),
        (
            f'_Pragma("pack(push, 1)")\nstruct H {{}};{RECORD}_Pragma("pack(pop)")\nint n;',
            "sizeof(R)",
            5,
        ),
        (f"{MACROS}BEGIN\nstruct H {{ FILE* a; }};{RECORD}END\nint n;", "sizeof(R)", 5),
        (f"{MACROS}PACKED(struct H {{ FILE* a; }});{RECORD}", "sizeof(R)", 8),
        (
            "void h() {\n#pragma pack(push, 1)\npack(1);\n#pragma pack(pop)\n}" + RECORD,
            "sizeof(R)",
            8,
        ),
        (
            "struct B { int a[2]; };\nint* begin(B& b) { return b.a; }\n"
            "int* end(B& b) { return b.a + 2; }\n"
            "__device__ int sum() { B b{3, 4}; int s = 0; for (int a : b) s += a; return s; }",
            "sum()",
            7,
        ),
        (
            "struct P { int a; template <int> __device__ int get() { return 9; } };\n"
            "namespace std { template <class> struct tuple_size;\n"
            "template <size_t, class> struct tuple_element;\n"
            "template <> struct tuple_size<P> { static constexpr size_t value = 1; };\n"
            "template <size_t I> struct tuple_element<I, P> { using type = int; }; }\n"
            "__device__ int first() { auto [a] = P{7}; return a; }",
            "first()",
            9,
        ),
        (
            "template <class T> struct S { T v; __device__ S(T) {} };\nS(int) -> S<double>;",
            "sizeof(S(1))",
            8,
        ),
        (
            "namespace a { __device__ int f(int) { return 1; } }\n"
            "__device__ int f(double) { return 2; }\nusing namespace a; using namespace cv;",
            "f(0)",
            1,
        ),
        (
            "struct Q {};\nnamespace std { template <> struct hash<Q> { string s; }; }\n"
            "namespace fmt { template <> struct formatter<Q> : base {}; }\n"
            "__device__ Q load(at::Half*);",
            "std::min(sizeof(Q), sizeof(int))",
            1,
        ),
        (
            "namespace own::cuda { template <class T> struct Log;\n"
            "template <> struct Log<int> { FILE* file; }; }",
            "3",
            3,
        ),
    ],
)
def test_what_acts_without_being_named_stays(text, expression, value):
    assert stored(program(text, expression)) == value


@pytest.mark.parametrize(
    ("text", "expression", "line"),
    [
        (
            TRAITS + "namespace cuda::std { template <> struct is_integral<Q> : at::Yes {}; }",
            "cuda::std::is_arithmetic_v<Q>",
            3,
        ),
        (
            "struct Q {};\nnamespace std { template <> struct is_integral<Q> : true_type {}; }",
            "std::is_arithmetic<Q>::value",
            2,
        ),
        (TRAITS + "C10_DEVICE void swap(Q&, Q&);", "cuda::std::is_nothrow_swappable_v<Q>", 3),
        (
            "struct P { int a; };\nnamespace std { template <> struct tuple_size<P> {}; }",
            "sizeof(P)",
            2,
        ),
        (
            "template <class T> struct S { __device__ S(T) {} };\nS(int) -> S<at::Half>;",
            "sizeof(S(1))",
            2,
        ),
        ('void h() {\n_Pragma("pack(1)") }' + RECORD, "sizeof(R)", 2),
        ("struct H { void h() {\n#pragma pack(1)\n} };" + RECORD, "sizeof(R)", 2),
        (f"{MACROS}void h() {{ BEGIN }}{RECORD}", "sizeof(R)", 5),
    ],
)
def test_what_may_act_and_cannot_stay_is_refused(text, expression, line):
    assert f"kernel.cu({line}): error" in refusal(program(text, expression))


def test_a_macro_is_not_lost_with_the_function_that_includes_it():
    text = 'void h() {\n#include "a.inc"\n}\n#ifndef N\n#define N 1\n#endif'
    with pytest.raises(CompileError, match=r"a.inc\(1\).*left out"):
        stored(program(text, "N"), headers={"a.inc": "#define N 2"})


def test_more_host_code_takes_no_more_compiles(monkeypatch):
    piece = """struct S{1} {{ S{0} s; void run() {{ k<<<1, 1>>>(0); }} }};
    void f{0}(FILE*) {{}}
    void g{0}(R) {{ k<<<1, 1>>>(0); }}
    """
    runs, run = [], binding.run
    monkeypatch.setattr(binding, "run", lambda *given: runs.append(1) or run(*given))

    def compiles(count):
        runs.clear()
        host = "".join(piece.format(n, n + 1) for n in range(count))
        assert not build(Source.of(program(RECORD, "sizeof(R)") + host, "k"), 80).needs_linking
        return len(runs)

    assert compiles(3) >= compiles(250)


ONE, TWO = "#define N 1\n", "#define N 2\n"


@pytest.mark.parametrize(
    ("includes", "files"),
    [
        ("<ops/op.h>", {"lib/ops/op.h": '#include "c.h"', "lib/c.h": TWO, "src/c.h": ONE}),
        ('"c.h" <c.h>', {"src/c.h": "", "lib/c.h": TWO}),
        ('"link/op.h"', {"real/ops/op.h": '#include "../c.h"', "real/c.h": TWO, "src/c.h": ONE}),
        ('"link/../c.h"', {"real/c.h": TWO, "src/c.h": ONE}),
        ('"link/op.h" "../real/ops/op.h"', {"real/ops/op.h": "#pragma once\nconst int N = 2;"}),
        ('"float.h"', {"src/float.h": "#pragma once\n#include <float.h>\n#define N FLT_RADIX"}),
        # No preprocessor finds these.
        ('"sub/op.h"', {"src/sub/op.h": '#include "c.h"', "src/c.h": TWO}),
        ('"link/op.h"', {"real/ops/op.h": '#include "../c.h"', "src/c.h": TWO}),
        ('"c.h" <c.h>', {"src/c.h": TWO}),
    ],
)
def test_the_header_is_the_one_that_a_preprocessor_takes(tmp_path, includes, files):
    lines = "".join(f"#include {header}\n" for header in includes.split())
    for name, text in {
        "src/k.cu": program(lines, "N"),
        "lib/x": "",
        "real/ops/x": "",
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "src/link").symlink_to("../real/ops")
    assert stored(tmp_path / "src/k.cu", include_dirs=tmp_path / "lib") == 2


def choice(start, condition):
    return program(f"{start}\n#if {condition}\n{ONE}#else\n{TWO}#endif", "N")


@pytest.mark.parametrize(
    "code",
    [
        choice("#include <sys/param.h>", "BYTE_ORDER == BIG_ENDIAN"),
        choice("#define IS_BIG (__BYTE_ORDER != __LITTLE_ENDIAN || !__BIG_ENDIAN)", "IS_BIG"),
        choice("", "__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__").removesuffix(MAIN),
        choice("#define SMALL (INT_MAX < 65536)", "SMALL"),
        choice("#ifdef PATH_MAX\nvoid host() {}\n#endif", "USE_ONE || N_MAX"),
        choice("#include <sys/time.h>\n#include <windows.h>", "NCCS || BLOCK_SIZE || defined MAX"),
        choice("#include <sys/errno.h>\n#include <linux/types.h>", "__CUDA_ARCH__ < 700 || TILE"),
        choice("#include <sys/param.h>\n#ifndef MAX\n#define MAX(a, b) b\n#endif", "MAX(0, 0)"),
        choice("#ifndef M_PI\n#define M_PI 3.14\n#endif", "!defined(M_PI)"),
    ],
)
def test_an_if_takes_the_branch_that_it_takes_under_nvcc(code):
    assert stored(code) == 2


@pytest.mark.parametrize(
    ("header", "macro"),
    [
        *(
            ("unistd.h", m)
            for m in ("PATH_MAX", "__WORDSIZE", "_POSIX_VERSION", "__cpp_lib_bitops")
        ),
        ("vector", "EBADMSG"),
        ("termios.h", "NCCS"),
        ("cublas_v2.h", "BUFSIZ"),
        ("linux/fs.h", "BLOCK_SIZE"),
    ],
)
def test_an_if_on_a_macro_of_the_system_is_refused_unless_it_is_given(header, macro):
    code = choice(f"#include <{header}>", f"{macro} < 64")
    assert f"the macro {macro}, which {header} may define" in refusal(code)
    assert stored(code, defines={macro: 64}) == 2


def test_a_macro_of_the_system_cannot_decide_a_pragma_unseen():
    text = "#if __WORDSIZE == 64\n#pragma pack(1)\n#endif" + RECORD
    assert "the macro __WORDSIZE" in refusal(program(text, "sizeof(R)"))


@pytest.mark.parametrize(
    "text",
    [
        "#ifndef __CUDACC_RTC__\nHOME\n#else\nTWO\n#endif",
        "#if !defined(__CUDACC_RTC__) // it's the host's\n#if A\nHOME\n#endif\n#endif\nTWO",
        "#ifdef __CUDACC_RTC__\nTWO\n#elif A\nHOME\n#else\nHOME\n#endif",
        "#if A\n#elif defined __CUDACC_RTC__\nTWO\n#else\nHOME\n#endif",
        "#if 0\nHOME\n#elif !A\nTWO\n#endif",
        "#if 0\nSee the #else, or use #if.\n# elements\nHOME\n/* Now: */ #else\nTWO\n#endif",
        "#if !defined(__CUDACC_RTC__) && !defined(NO_MAIN)\nHOME\n#endif\nTWO",
        "#if !(defined(__CUDACC_RTC__) && A)\nTWO\n#endif",
    ],
)
def test_what_is_not_for_nvrtc_stays_at_home(tmp_path, text):
    text = text.replace("HOME", '#include "keys.h"\nauto key = "hunter2";').replace("TWO", TWO)
    (tmp_path / "keys.h").write_text('auto other = "hunter2";')
    (path := tmp_path / "k.cu").write_text(program(text, "N * 100 + __LINE__"))
    assert "hunter2" not in str(Source.of(path, "k"))
    assert stored(path) == 200 + text.count("\n") + 2


@pytest.mark.parametrize(
    ("variable", "host", "is_filled"),
    [
        ("__constant__ int v;", "cudaMemcpyToSymbol(v, &h, sizeof(v));", True),
        ("static __device__ int v = 1;", "cudaGetSymbolAddress(&p, v);", True),
        ("namespace a { __constant__ int v; } using a::v;", "upload(a::v);", True),
        ("struct { int a; } __constant__ s;\n#define v s.a", "cudaMemcpyToSymbol(s, &h, 4);", True),
        ("__constant__ int v;", 'cuModuleGetGlobal(&p, &n, module, "v");', True),
        ("__managed__ int v;", "v = 3;", True),
        ("__constant__ int v;", "void* p = &v; cudaMemcpyToSymbol(p, &h, 4);", True),
        ("__constant__ int v;\n#define UP(h) cudaMemcpyToSymbol(v, h, 4)", "UP(&h);", True),
        ("__constant__ int c_v;\n#define v c_v\n#define UP(n) upload(c_##n)", "UP(v);", True),
        ("__constant__ int v = 1;\ntemplate <class T> constexpr int n = T::v + v;", "", False),
        ("__managed__ int v;", 'printf("%d", v); other.v = 1;', False),
        ("__constant__ int v = 1, w;", "int v = 640; cudaMemcpyToSymbol(w, &v, 4);", False),
        ("__device__ int v;", "cudaMemcpyFromSymbol(&h, v, sizeof(v)); f(sizeof(v));", False),
        ("__constant__ int v = 1;\n__constant__ int w;", "cudaMemcpyToSymbol(w, &h, 4);", False),
        ("__device__ int u;\nint get() { return u; }\n#define v get()", "", False),
    ],
)
def test_a_variable_that_the_host_would_fill_is_found(variable, host, is_filled):
    upload = "template <class T> void upload(T& to) { cudaMemcpyToSymbol(to, 0, 4); }"
    text = program(f"{variable}\n{upload}", "v") + f"struct H {{ void set() {{ {host} }} }};"
    found = build(Source.of(text, "k"), 80).scan.set_by_host
    assert [each.line for each in found] == [text.count("\n") + 1] * is_filled
    found = filled_in(source := Source.of(text, "k"), variables_of(source))
    assert [each.line for each in found] == [text.count("\n") + 1] * is_filled


@pytest.mark.parametrize(
    ("host", "is_filled"),
    [
        ("#ifndef __CUDA_ARCH__\nint main() { cudaMemcpyToSymbol(v, 0, 4); }\n#endif", True),
        ("void out(int to) { v = to; }", True),
        ("struct Stats { int v; };\nint twice(int v) { return 2 * v; }", False),
    ],
)
def test_host_code_counts_also_where_the_whole_file_compiles(host, is_filled):
    text = "__managed__ int v;\nint get() { return v; }\n"
    text += "__global__ void k(int* out) { *out = get(); }\n"
    assert bool(build(Source.of(text + host, "k"), 80).scan.set_by_host) == is_filled


@pytest.mark.parametrize(
    ("other", "own", "is_filled"),
    [
        ("v[at[threadIdx.x]] = 2;", "", True),
        ("atomicAdd(&v[1], 2);", "", True),
        ("*at = v[1] == 2;", "", False),
        ("copy(v, at);", "", True),
        ("copy(v + 1, at);", "copy(out, v);", True),
        ("copy(at, v);", "copy(out, v);", False),
        ("copy(v, at);", "copy(v, out);", False),
        ("int* p = v; p[1] = 2;", "", True),
        ("int* const p = (int*)v + 1; *p = 2;", "", True),
        ("int* p = &v[1]; *(p + 1) = 2;", "", True),
        ("int& r = v[1]; r = 2;", "", True),
        ("twice<2>(v[1]);", "", True),
        ("reinterpret_cast<int4*>(v)->x = 2;", "", True),
        ("*reinterpret_cast<int2*>(v) = int2{1, 2};", "", True),
        ("FILL(v);", "", True),
        ("v[1] = 2;", "*out = *(v + 1);", True),
        ("v[1] = 2;", "*out = reinterpret_cast<const int4*>(v)->x;", True),
        ("v[1] = 2;", "*out = sum(v);", True),
        ("copy(v, at);", "int* p = v; ++p; *out = sum(p);", True),
        ("v[1] = 2;", "int x = v[0]; x++; twice<2>(x);", True),
        ("v[1] = 0;", "atomicAdd(v + 1, 1);", True),
        ("v[1] = 0;", "int* p = v + 1; atomicAdd(&p[1], 1);", True),
        ("int v[2]; v[1] = 2; *at = v[*at];", "", False),
        ("int* v = at; v[1] = 2;", "", False),
        ("memcpy((void*)v, at, 16);", "", True),
        ("atomicAdd(v + 1, 2);", "atomicAdd(v, 1);", False),
        ("v[1] = 0;", "v[1]++;", True),
        ("v[1] = 7;", "int s = v[1]; s ^= s << 3; v[1] = s;", True),
        ("v[1] = 7;", "v[1] = 2 * v[1] + 1;", True),
        ("v[1] = 0x7fffffff;", "atomicMin(&v[1], *out);", True),
        ("copy(&v[1], at);", "twice<2>(v[1]);", True),
        ("v[1] = *at; *at = v[0];", "v[1] = *out; v[1] += v[0];", False),
        ("put(1);", "put(2);", False),
        ("put(1);", "*out = v[0]; put(2);", True),
        ("cell(1) = 2;", "", True),
        ("cells()[1] = 2;", "*out = cell(0);", True),
        ("cell(1) = 2;", "cell(1) = 3;", False),
    ],
)
def test_a_variable_that_only_another_kernel_fills_is_found(other, own, is_filled):
    text = f"{HELPERS}__device__ int v[4]; __device__ void put(int x) {{ v[1] = x; }} "
    text += "__device__ int& cell(int i) { return v[i]; } __device__ int* cells() { return v; }\n"
    text += f"__global__ void init(int* at) {{ {other} }}\n"
    text += f"__global__ void k(int* out) {{ {own} *out = v[1]; }}"
    for whole in (text, text + MAIN):
        found = build(Source.of(whole, "k"), 80).scan.set_by_host
        assert [each.line for each in found] == [2 if "put" in other else 3] * is_filled


@pytest.mark.parametrize(
    "other",
    [
        "*at = *(v + 1) + __ldg((v + 1));",
        "*at = reinterpret_cast<const int4*>(v)->x;",
        "copy(at, v); *at += sum(v);",
        "auto p = v; p++; *at = *p;",
        "int x = v[1]; twice<2>(x); at[v[1]] = x * v[2];",
        "const int* p = &v[1]; atomicAdd(at, *p); atomicAdd(at + v[1], 1);",
        "memcpy(at, v, 16);",
    ],
)
def test_a_table_that_other_kernels_only_read_is_not_taken_for_filled(other):
    text = f"{HELPERS}__device__ int v[4] = {{1, 2, 3, 4}};\n"
    text += "__device__ void unused() { v[1] = 0; }\n"
    text += "__global__ void shadowing(int* v) { v[1] = 0; copy(v, v + 1); }\n"
    text += f"__global__ void other(int* at) {{ {other} }}\n"
    text += "__global__ void k(int* out) { *out = v[*out]; }"
    assert build(Source.of(text, "k"), 80).scan.set_by_host == ()


@pytest.mark.parametrize("value", ["", "= 0", "= 5"])
def test_a_sum_that_another_kernel_zeroes_is_found(value):
    """Or a warm runner's second launch would add to the first one's."""
    text = f"__device__ int sum {value};\n__global__ void reset() {{ sum = 0; }}\n"
    text += "__global__ void k(int* out) { *out = atomicAdd(&sum, 1); }"
    assert [each.line for each in build(Source.of(text, "k"), 80).scan.set_by_host] == [2]
