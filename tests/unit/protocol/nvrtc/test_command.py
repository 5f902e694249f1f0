import contextlib
import os
import pty
import subprocess
import sys

import pytest

from tests.support.processes import cli

TEXT = """__global__ void k(float* x) {
    __shared__ float s[MOORAGE_TILE_X];
    s[threadIdx.x] = *x * 0.1;
    __syncthreads();
    *x = s[0];
}
#if __CUDA_ARCH__ < 800
__global__ void old() {}
#endif
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "two.cu").write_text(TEXT)
    return path


def test_kernels_are_found_with_the_constants_and_the_architecture_of_the_scan(file):
    done = cli("scan", file, "--arch", "sm_75", dir=file.parent)
    assert done.stdout.splitlines() == [
        "k(float32*)",
        "  scanned for sm_75",
        "  f64                           two.cu:3: s[threadIdx.x] = *x * 0.1;",
        "  static_storage_bytes=1.0 KiB  two.cu:2: __shared__ float s[MOORAGE_TILE_X];",
        "  shared_memory=1.0 KiB         two.cu:2: __shared__ float s[MOORAGE_TILE_X];",
        "old()",
        "  scanned for sm_75",
        "  it needs nothing but a GPU",
    ], done.stderr


@pytest.mark.parametrize("library", ["none", "libm.so.6"])
def test_without_a_compiler_it_says_what_to_do(file, library):
    done = cli("scan", file, dir=file.parent, env={"MOORAGE_NVRTC": library})
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    for words in (f"MOORAGE_NVRTC={library}", "moorage[scan]", "name the kernels"):
        assert words in done.stderr


PROGRAM = """#include <vector>
#include <scale.h>
#include <torch/extension.h>
__global__ void k(float* x) { *x *= SCALE; }
__global__ void tensors(at::Half* x) {}
template <int N> __global__ void sized() {}
template <class T, int N> __global__ void typed() {}
#ifdef OFF
__global__ void off() {}
#endif
int main() { std::vector<float> x; sized<8><<<1, 1>>>(); }
"""


def test_a_whole_program_is_scanned_as_far_as_its_headers_allow(file):
    file.write_text(PROGRAM)
    (folder := file.parent / "my headers").mkdir()
    (folder / "scale.h").write_text("#define SCALE 0.1")
    done = cli("scan", file, f"-I{folder}", "--arch", "sm_80", dir=file.parent)
    assert done.stdout.splitlines() == [
        "k(float32*)",
        "  scanned for sm_80",
        "  f64  two.cu:4: __global__ void k(float* x) { *x *= SCALE; }",
        "sized<8>()",
        "  scanned for sm_80",
        "  it needs nothing but a GPU",
    ], done.stderr
    assert (done.returncode, "compiling" in done.stderr) == (1, False)
    for words in ("typed<T, N>", "cannot scan tensors", "two.cu(5)", "torch/extension.h", "-I"):
        assert words in done.stderr
    assert "an #if turns them off or a macro hides their names: two.cu:9." in done.stderr


def test_a_terminal_shows_what_is_being_compiled(file):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "moorage", "scan", file, "k", "--arch", "sm_80"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), open(screen, "rb", 0) as reader:
            while more := reader.read(4096):
                shown += more
        assert process.stdout.read().startswith(b"k(float32*)\n")
    assert b"compiling k (1 of 1)" in shown
