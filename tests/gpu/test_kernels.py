"""Kernel jobs through the daemon. `pytest -rP` prints the time to recover from each fault."""

import re
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest

import moorage
from moorage import InputSpecializationRequirements as Wanted
from moorage_protocol import limits
from tests.integration.kernels.sources import DOUBLE, PRODUCT, REVERSE, SAXPY, WARP_SUM
from tests.support.paths import ROOT
from tests.support.processes import assert_verifies, until

pytestmark = pytest.mark.gpu
random = np.random.default_rng(0)
X, Y = random.random((2, 1000), np.float32)


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    dir = tmp_path_factory.mktemp("gpu")
    with moorage.local(dir, workers=1, grace=1) as client:
        yield client
    assert_verifies(dir)


def saxpy(client):
    return client.kernel(SAXPY, "saxpy").launch(4, 256, 2, X, Y, 1000)


def test_saxpy_a_warp_reduction_and_a_tensor_core_product_match_numpy(gpu):
    before, launch = Y.copy(), saxpy(gpu)
    x, y = launch.result()
    np.testing.assert_allclose(y, 2 * X + Y, rtol=1e-6)
    assert (x == X).all()
    assert (before == Y).all()
    assert 0 < launch.device_time() < 1
    assert "of it on the device" in str(launch.explain())

    values = random.integers(0, 1000, 2048, np.int32)
    sums = gpu.kernel(WARP_SUM, "warp_sum").launch(8, 256, values, np.zeros(64, np.int32))
    assert (sums.result()[1] == values.reshape(64, 32).sum(1)).all()

    if not gpu.explain("bf16,tensor_ops").satisfiable:
        return
    a, b = random.standard_normal((2, 64, 64)).astype(ml_dtypes.bfloat16)
    product = gpu.kernel(PRODUCT, "product").launch((4, 4), 32, a, b, np.zeros((64, 64), "f"), 64)
    np.testing.assert_allclose(product.result()[2], a.astype("f") @ b.astype("f"), atol=1e-4)


def test_two_shapes_with_one_key_compile_once(gpu):
    def on_disk():
        return sum(path.is_file() for path in gpu.dir.glob("tenants/*/kernels/**/*"))

    kernel = gpu.kernel(DOUBLE, "twice", specialize={0: Wanted(dtype=True, rank=True)})
    saxpy(gpu).result()
    before, origins, added = on_disk(), [], []
    for array in (np.ones(8, "f"), np.ones(24, "f"), np.ones(8, np.int64)):
        launch = kernel.launch(1, 32, array, array.size)
        assert (launch.result()[0] == 2).all()
        origins.append(launch.origin())
        added.append(on_disk() - before)
    assert origins == ["compiled here", "warm", "compiled here"]
    assert added == [1, 1, 2]
    assert sum(r.key.startswith("kernel twice") for r in gpu.workers()[0].residents) == 2
    assert kernel.launch(1, 32, np.ones(3, "f"), 3).explain().job.kind == "kernel"


def test_a_runner_keeps_a_bounded_number_of_variants(gpu):
    source = "__global__ void width(int* x) { *x = MOORAGE_ARG0_DIM0; }"
    kernel = gpu.kernel(source, "width", specialize=[Wanted(rank=True, concrete_dimensions=(0,))])
    sizes = range(1, limits.KERNELS_LOADED + 5)
    launches = [kernel.launch(1, 1, np.zeros(size, np.int32)) for size in sizes]
    assert [launch.result()[0][0] for launch in launches] == list(sizes)
    again = kernel.launch(1, 1, np.zeros(1, np.int32))
    assert again.origin() == "loaded from disk"
    assert len(gpu.workers()[0].residents) == limits.KERNELS_LOADED


def test_variants_with_large_globals_do_not_pile_up(gpu):
    source = "__device__ int big[N << 20]; __global__ void large(int* x) { *x = ++big[*x]; }"
    for n in (40, 41, 42):
        gpu.kernel(source, "large", defines={"N": n}).launch(1, 1, np.zeros(1, "i4")).result()
    until(lambda: [r.size >> 22 for r in gpu.workers()[0].residents] == [42])


def test_all_of_the_shared_memory_is_opted_into(gpu):
    most = gpu.workers()[0].report.device.profile.max_shared_memory_bytes
    kernel = gpu.kernel(REVERSE, "reverse")
    for size in (1024, most):
        x = np.arange(size // 4, dtype=np.int32)
        assert (kernel.launch(1, 256, x, x.size, shared_memory=size).result()[0] == x[::-1]).all()
    with pytest.raises(moorage.Unsatisfiable, match="shared_memory"):
        kernel.launch(1, 256, x, x.size, shared_memory=most + 4).result()


def test_every_kind_of_argument_arrives(gpu):
    source = """#include <cuda_bf16.h>
    #include <cuda_fp16.h>
    struct Pair { int a; double b; };
    __global__ void k(bool b, signed char c, unsigned long long u, __half h, __nv_bfloat16 g,
                      Pair p, int* null, double* out, double* same, int* columns, int* empty) {
        double all[] = {(double)b, (double)c, (double)u, __half2float(h), __bfloat162float(g),
                        p.a + p.b, (double)!null, (double)(out == same), (double)columns[1]};
        for (int i = 0; i < 9; i++) out[i] = all[i];
        columns[1] = -1;
        printf("hello from %d\\n", c);
    }"""
    if not gpu.explain("bf16").satisfiable:
        pytest.skip("the GPU has no bf16")
    pair = np.array((3, 0.5), np.dtype([("a", "i4"), ("b", "f8")], align=True))[()]
    out, columns = np.zeros(9), np.arange(6, dtype=np.int32).reshape(2, 3).T
    kernel = gpu.kernel(source, "k", specialize={9: Wanted(layout="class")})
    scalars = True, -7, 2**63, 1.5, -2.5, pair, None
    launch = kernel.launch(1, 1, *scalars, out, out, columns, np.zeros(0, np.int32))
    found, same, changed, empty = launch.result()
    assert found.tolist() == same.tolist() == [1, -7, 2**63, 1.5, -2.5, 3.5, 1, 1, 1]
    assert (changed.tolist(), empty.size) == ([[0, 3], [-1, 4], [2, 5]], 0)
    assert "hello from -7" in launch.logs()


def test_a_kernel_launches_kernels(gpu):
    source = """__global__ void child(int* x) { x[threadIdx.x] = threadIdx.x; }
    __global__ void parent(int* x) { child<<<1, 4>>>(x); }"""
    if not gpu.explain("indirect_dispatch").satisfiable:
        pytest.skip("the worker has no device runtime")
    launch = gpu.kernel(source, "parent").launch(1, 1, np.zeros(4, np.int32))
    assert launch.result()[0].tolist() == [0, 1, 2, 3]
    assert launch.explain().needs.indirect_dispatch


def test_a_fault_fails_its_job_alone_and_a_session_on_the_gpu_is_untouched(gpu):
    sharing = gpu.options(needs="memory=2GiB")
    faults = {
        "__trap();": "LAUNCH_FAILED|ILLEGAL_INSTRUCTION",
        "x[1ll << 40] = 1;": "ILLEGAL_ADDRESS",
        "assert(*x);": "ASSERT",
    }
    with sharing.arrays(x=X, y=Y) as held:
        step = gpu.kernel(SAXPY, "saxpy")
        step.launch(4, 256, 1, held["x"], held["y"], 1000).result()
        for fault, name in faults.items():
            saxpy(sharing).result()
            kernel = sharing.kernel(f"__global__ void k(int* x) {{ {fault} }}", "k")
            launch = kernel.launch(1, 1, np.zeros(1, np.int32))
            with pytest.raises(moorage.DeviceFault, match=f"CUDA_ERROR_({name})"):
                launch.result()
            began = time.monotonic()
            np.testing.assert_allclose(saxpy(sharing).result()[1], 2 * X + Y, rtol=1e-6)
            print(f"after {fault} the next launch took {time.monotonic() - began:.2f} s")
            assert len(launch.explain().attempts) == 1
            step.launch(4, 256, 1, held["x"], held["y"], 1000)
        np.testing.assert_allclose(held.get("y").result(), 4 * X + Y, rtol=1e-6)
        assert held.info().session.generation == 1


def test_a_kernel_that_never_ends_is_stopped_by_its_timeout(gpu):
    saxpy(gpu).result()
    spin = gpu.kernel("__global__ void k(volatile int* x) { while (!*x); }", "k")
    with pytest.raises(moorage.JobTimedOut):
        spin.options(timeout=1).launch(1, 1, np.zeros(1, np.int32)).result()
    np.testing.assert_allclose(saxpy(gpu).result()[1], 2 * X + Y, rtol=1e-6)


def test_arrays_stay_in_their_session_through_a_fault_and_a_parking(gpu):
    kernel = gpu.kernel(SAXPY, "saxpy")
    with gpu.arrays(y=np.zeros(1000, np.float32)) as held:
        for _ in range(10):
            assert len(kernel.launch(4, 256, 1, X, held["y"][500:], 500).result()) == 1
        with pytest.raises(moorage.Unsatisfiable, match="argument 3"):
            kernel.launch(4, 256, 1, X, held["y"], 0.5).result()
        broken = gpu.kernel("__global__ void k(float* y) { *y = 7; __trap(); }", "k")
        with pytest.raises(moorage.DeviceFault):
            broken.launch(1, 1, held["y"]).result()
        kernel.launch(4, 256, 1, X, held["y"][500:], 500).result()
        held.park()
        kernel.launch(4, 256, 1, X, held["y"][500:], 500)
        expected = np.concatenate([np.zeros(500), 12 * X[:500]])
        np.testing.assert_allclose(held.get("y").result(), expected, rtol=1e-5)
        with moorage.connect(gpu.dir) as other:
            same = other.arrays(held.id)
            other.kernel(SAXPY, "saxpy").launch(4, 256, 1, X, same["y"], 500).result()
        np.testing.assert_allclose(held.get("y").result()[:500], X[:500], rtol=1e-5)
        stale = held["y"]
        held.put(y=np.zeros(3, np.float32))
        with pytest.raises(moorage.InvalidValue, match="no longer"):
            kernel.launch(4, 256, 1, X, stale, 1000).result()


def test_the_example_runs():
    example = ROOT / "examples" / "kernel.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    print(done.stdout)
    assert re.search(r"the specialized form is [\d.]+x as fast", done.stdout), done.stderr
