import re

import ml_dtypes
import numpy as np
import pytest

import moorage
from moorage import InputSpecializationRequirements as Wanted
from moorage_protocol.model import events as e
from tests.integration.kernels.sources import DOUBLE, PRODUCT, REVERSE, SAXPY
from tests.support.processes import logged

ALL = {"P100", "V100", "T4", "A100", "H100"}
X = np.zeros(32, np.float32)
HALF = np.zeros(256, ml_dtypes.bfloat16)


def misses(explanation):
    return {
        re.search(r"[A-Z]\d+", kind.model)[0]: [str(miss) for miss in kind.misses]
        for kind in explanation.classes
    }


def admitted(explanation):
    return {card for card, found in misses(explanation).items() if not found}


def test_a_bf16_tensor_core_kernel_is_admitted_only_on_a100_and_h100(fleet):
    found = fleet.kernel(PRODUCT, "product").explain((1, 1), 32, HALF, HALF, X, 16)
    assert admitted(found) == {"A100", "H100"}
    assert "bf16: needed, not offered" in misses(found)["T4"]
    assert "compute_capability: needs 8.0, has 7.0" in misses(found)["V100"]
    assert "tensor_ops: needed, not offered" in misses(found)["P100"]
    assert (found.needs.bf16, found.needs.tensor_ops) == (True, True)
    assert "this launch of product can run on 2 of 5 workers" in str(found)


def test_80_kib_of_dynamic_shared_memory_fit_a_v100_but_not_a_t4(fleet):
    kernel = fleet.kernel(REVERSE, "reverse")
    found = kernel.explain(1, 256, np.zeros(8, np.int32), 8, shared_memory="80KiB")
    assert admitted(found) == {"V100", "A100", "H100"}
    assert misses(found)["T4"] == ["shared_memory: needs 80.0 KiB, has 64.0 KiB"]


def test_a_fallback_for_old_cards_is_admitted_there_and_declared_needs_count_too(fleet):
    source = """#include <cuda_bf16.h>
    __global__ void k(float* x) {
    #if __CUDA_ARCH__ >= 800
        x[0] = __hadd(__float2bfloat16(x[0]), __float2bfloat16(x[1]));
    #else
        x[0] += x[1];
    #endif
    }"""
    assert moorage.scan(source, "k").bf16
    kernel = fleet.kernel(source, "k")
    assert admitted(kernel.explain(1, 1, X)) == ALL
    assert admitted(kernel.options(needs="cc=7.5,memory=20GiB").explain(1, 1, X)) == {
        "A100",
        "H100",
    }


@pytest.mark.parametrize(
    ("launch", "miss"),
    [
        ((1, 32, 2, X, X, 32), None),
        ((2**31 - 1, (4, 4, 64), np.float64(2), X, None, np.int64(32)), None),
        ((1, (32, 32, 2), 2, X, X, 32), "threads per workgroup: needs 2048, has 1024"),
        ((1, (1, 1, 65), 2, X, X, 32), "block: needs 1x1x65, has 1024x1024x64"),
        (((1, 65536), 32, 2, X, X, 32), "grid: needs 1x65536x1, has 2147483647x65535x65535"),
        ((2**31, 32, 2, X, X, 32), "grid: needs 2147483648x1x1"),
        ((1, 32, 2, X, X), "arguments: needs 4 (float32, float32*, float32*, int32), has 3"),
        ((1, 32, 2, X, np.zeros(32), 32), "argument 2: needs float32*, has float64*"),
        ((1, 32, 2, X, X, 1.5), "argument 3: needs int32, has real"),
        ((1, 32, X, X, X, 32), "argument 0: needs float32, has float32*"),
        ((1, 32, 2, 0, X, 32), "argument 1: needs float32*, has integer"),
    ],
)
def test_a_launch_is_checked_against_each_class(fleet, launch, miss):
    found = fleet.kernel(SAXPY, "saxpy").explain(*launch)
    assert admitted(found) == (set() if miss else ALL)
    assert not miss or all(miss in "\n".join(lines) for lines in misses(found).values())


def test_launch_bounds_and_static_storage_limit_where_it_runs(fleet):
    source = """__device__ float table[5ull << 30];
    __global__ void __launch_bounds__(128) k(long long i, float* x) { *x = table[i]++; }"""
    kernel = fleet.kernel(source, "k")
    assert admitted(kernel.explain(1, 128, 0, X)) == {"A100", "H100"}
    assert (
        "threads in a block: needs 256, has 128" in misses(kernel.explain(1, 256, 0, X))["H100"][0]
    )


def test_a_simulated_worker_never_runs_a_kernel(fleet):
    launch = fleet.kernel(SAXPY, "saxpy").launch(1, 32, 2, X, X, 32)
    with pytest.raises(moorage.Unsatisfiable, match="cuda: needs a real GPU, has a simulated one"):
        launch.result()
    assert (launch.info().kind, launch.explain().attempts) == ("kernel", ())
    with pytest.raises(moorage.Unsatisfiable, match="real GPU"):
        fleet.arrays(x=X).get("x").result()


def test_verdicts_are_logged_once_and_a_stamp_serves_other_launches(fleet):
    kernel = fleet.kernel(SAXPY + "// stamps", "saxpy")

    def verdicts(*shape):
        before = len(logged(fleet.dir, e.Verdict))
        kernel.explain(*shape, 2, X, X, 32)
        return [(bool(v.stamp), v.stamped_before) for v in logged(fleet.dir, e.Verdict)[before:]]

    assert verdicts(1, 32) == [(True, False)] * 5
    assert verdicts(500, 32) == []
    assert verdicts(1, 64) == [(True, True)] * 5
    assert "threadIdx" not in repr(logged(fleet.dir))


def test_sizes_of_shared_memory_share_verdicts_and_the_limit_stays_exact(fleet):
    source = """__global__ void k(int* x) {
        __shared__ volatile int fixed[25];
        fixed[threadIdx.x] = *x;
        *x = fixed[3];
    }"""
    kernel, x = fleet.kernel(source, "k"), np.zeros(1, np.int32)
    needs = {kernel.explain(1, 1, x, shared_memory=size).needs for size in range(4, 1900, 20)}
    assert len(needs) == 2
    room = 64 * 1024 - kernel.scan(architecture=75).shared_memory
    assert "T4" in admitted(kernel.explain(1, 1, x, shared_memory=room))
    assert "T4" not in admitted(kernel.explain(1, 1, x, shared_memory=room + 1))
    assert not admitted(kernel.explain(1, 1, x, shared_memory=2**53 - 1))


def test_a_kernel_that_compiles_only_for_an_old_cards_constants_is_admitted_there(fleet):
    source = "#ifdef MOORAGE_HAS_TENSOR_CORE_INT\n#error new\n#endif\n__global__ void k() {}"
    found = fleet.kernel(source, "k").explain(1, 1)
    assert "P100" in admitted(found)
    assert misses(found)["H100"] == ["code for sm_90: needs a build, has a compile error at line 2"]


def test_a_name_may_hold_any_white_space(fleet):
    kernel = fleet.kernel("template <int A, int B> __global__ void k() {}", "k<1,\t2>")
    assert kernel.launch(1, 1).name == "k<1, 2>"


def test_a_compile_error_has_the_users_line(fleet):
    broken = SAXPY.replace("a * x[i]", "alpha * x[i]")
    with pytest.raises(moorage.CompileError, match=r'\(4\).*"alpha" is undefined') as raised:
        fleet.kernel(broken, "saxpy", specialize={1: Wanted(dtype=True)}).launch(1, 1, 2, X, X, 1)
    assert raised.value.line == 4


def test_only_what_is_specialized_on_makes_another_variant(fleet):
    def variant(wanted, array):
        kernel = fleet.kernel(REVERSE, "reverse", specialize=[wanted])
        return kernel.explain(1, 1, array, 1).needs.kernel.variant

    a, b, c = (np.zeros(shape, np.int32) for shape in [(2, 3), (9, 3), (2, 4)])
    columns = Wanted(rank=True, concrete_dimensions=(1,))
    assert variant(columns, a) == variant(columns, b) != variant(columns, c)
    assert variant(Wanted(), a) == variant(Wanted(), c.T) == variant(Wanted(), a[0])
    assert variant(Wanted(layout="class"), a) != variant(Wanted(layout="class"), a.T)


def test_a_dtype_that_is_compiled_in_changes_the_needs(fleet):
    kernel = fleet.kernel(DOUBLE, "twice", specialize={0: Wanted(dtype=True)})
    assert admitted(kernel.explain(1, 32, X, 32)) == ALL
    assert admitted(kernel.explain(1, 32, HALF, 32)) == {"A100", "H100"}
    assert kernel.scan(HALF, 32).lowest_architecture == 80


def test_the_kernel_sees_its_arguments_and_its_device_as_constants(fleet):
    source = """__global__ void k(int, MOORAGE_ARG1_TYPE* view, const int* columns) {
        static_assert(sizeof(*view) == 2 && MOORAGE_ARG1_RANK == 2, "");
        static_assert(MOORAGE_ARG1_DIM0 == 6 && MOORAGE_ARG1_DIM1 == 3, "");
        static_assert(MOORAGE_ARG1_STRIDE0 == -8 && MOORAGE_ARG1_STRIDE1 == 2, "");
        static_assert(MOORAGE_ARG1_ALIGNMENT == 4 && MOORAGE_ARG1_ON_DEVICE, "");
        static_assert(MOORAGE_ARG2_COLUMN_MAJOR && !MOORAGE_ARG2_ROW_MAJOR, "");
        static_assert(MOORAGE_ARG2_ALIGNMENT == 16, "");
        static_assert(MOORAGE_TILE_X == 256 && MOORAGE_UNROLL == 8, "");
        static_assert(MOORAGE_VECTOR_BITS == 128 && MOORAGE_HAS_TENSOR_CORE_INT, "");
    }"""
    every = Wanted(True, True, (0, 1), "device", "exact_strides", 4)
    kernel = fleet.kernel(source, "k", specialize=[every, Wanted(layout="class", alignment_log2=4)])
    view = fleet.arrays(x=np.zeros((6, 8), np.int16))["x"][::-1, 2::2]
    found = kernel.explain(1, 1, 0, view, np.zeros((2, 3), np.int32).T)
    assert admitted(found) == ALL - {"P100"}
    assert misses(found)["P100"] == ["code for sm_60: needs a build, has a compile error at line 9"]


@pytest.mark.parametrize(
    ("launch", "how", "cause"),
    [
        ((0, 32, 2, X, X, 32), {}, "grid"),
        ((1, (1, 1, 1, 1), 2, X, X, 32), {}, "block"),
        ((1.0, 32, 2, X, X, 32), {}, "grid"),
        ((1, 32, 2, [1.0], X, 32), {}, "argument 1: .* not list"),
        ((1, 32, np.str_("2"), X, X, 32), {}, "argument 0: .* not str_"),
        ((1, 32, float, X, X, 32), {}, "argument 0: .* not type"),
        ((1, 32, np.datetime64("2020"), X, X, 32), {}, "argument 0: .* not datetime64"),
        ((1, 32, 1j, X, X, 32), {}, "argument 0: .* np.complex64"),
        ((1, 32, *range(40_000)), {}, "no kernel takes 40000 arguments"),
        ((1, 32, 2, np.array([None]), X, 32), {}, "argument 1: an array of object"),
        ((1, 32, 2, X, X, 2**31), {}, "argument 3: 2147483648 does not fit in int32"),
        ((1, 32, 1e300, X, X, 1), {}, "argument 0: .* does not fit in float32"),
        ((1, 32, 2, X, X, 1), {0: Wanted(dtype=True)}, "argument 0, which is not an array"),
        ((1, 32, 2, X, X, 1), [Wanted()], "describes 1 arrays, and the launch has 2"),
        ((1, 32, 2, X, X, 1), {1: Wanted(rank=True, concrete_dimensions=(1,))}, "no axis 1"),
        ((1, 32, 2, X, X, 1), {"x": Wanted()}, "specialize"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(fleet, launch, how, cause):
    with pytest.raises(moorage.InvalidValue, match=cause):
        fleet.kernel(SAXPY, "saxpy", specialize=how).launch(*launch)


def test_a_strided_view_is_not_passed_off_as_compact(fleet):
    view = fleet.arrays(x=X)["x"][::2]
    with pytest.raises(moorage.InvalidValue, match="argument 1 is strided"):
        fleet.kernel(SAXPY, "saxpy").launch(1, 16, 2, view, X, 16)


async def test_kernels_under_trio(fleet):
    async with moorage.aio.connect(fleet.dir) as client:
        kernel = await client.kernel(SAXPY, "saxpy")
        assert admitted(await kernel.explain(1, 32, 2, X, X, 32)) == ALL
        launch = await kernel.launch(1, 32, 2, (await client.arrays(x=X))["x"], X, 32)
        assert isinstance(await launch.exception(), moorage.Unsatisfiable)


def test_a_kernel_is_not_launched_without_what_its_host_code_would_copy(fleet):
    device = "__constant__ float w[2];\n__global__ void k(float* x) { *x = w[1]; }\n"
    host = "void prepare(float* from) { cudaMemcpyToSymbol(w, from, 8); }\n"
    assert fleet.kernel(device + host, "k").scan().required.static_storage_bytes == 8
    with pytest.raises(moorage.CompileError, match=r"kernel.cu\(3\).* uses w, which this host"):
        fleet.kernel(device + host, "k").launch(1, 1, X)
    guarded = f"{device}#ifndef __CUDACC_RTC__\n{host}#endif"
    with pytest.raises(moorage.CompileError, match=r"(?s)cu\(4\).*keep_initial=\['w'\]"):
        fleet.kernel(guarded, "k", keep_initial=["x"]).launch(1, 1, X)
    for code, names in ((guarded, ["w"]), (device + host, "w")):
        assert admitted(fleet.kernel(code, "k", keep_initial=names).explain(1, 1, X)) == ALL
    assert admitted(fleet.kernel(f"{device}#if 0\n{host}#endif", "k").explain(1, 1, X)) == ALL


def test_one_error_names_every_variable_that_would_be_filled(fleet):
    code = "__constant__ float a, b;\n__global__ void k(float* x) { *x = a + b; }\n"
    code += "void f() { cudaMemcpyToSymbol(a, 0, 4); cudaMemcpyToSymbol(b, 0, 4); }"
    with pytest.raises(moorage.CompileError, match=r"keep_initial=\['a', 'b'\]"):
        fleet.kernel(code, "k").launch(1, 1, X)


def test_a_fill_is_found_in_a_header_that_only_the_host_includes(fleet, tmp_path):
    (tmp_path / "host.h").write_bytes(b'void f() {\ncudaMemcpyToSymbol(w, "caf\xe9", 4); }')
    code = '__constant__ float w;\n#ifndef __CUDACC_RTC__\n#include "host.h"\n#endif\n'
    code += "__global__ void k(float* x) { *x = w; }"
    with pytest.raises(moorage.CompileError, match=r"host.h\(2\).* uses w"):
        fleet.kernel(code, "k", include_dirs=iter([tmp_path])).launch(1, 1, X)
