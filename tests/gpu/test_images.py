"""A job in an image that has no NVIDIA library gets the host's driver, and its card."""

import pytest

import moorage
from tests.support.gpus import visible_gpus
from tests.support.images import build, copy, needs_image_tools

pytestmark = [pytest.mark.gpu, needs_image_tools]

PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.entry answer(.param .u64 out) {
  .reg .u64 %p;
  ld.param.u64 %p, [out];
  st.u32 [%p], 42;
}
"""


def test_a_kernel_and_nvidia_smi_run_in_an_image(tmp_path):
    def launch():
        """The driver compiles the PTX, for which it loads more of its libraries."""
        import ctypes
        from pathlib import Path

        cuda, found, byref = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.byref
        context, module, kernel, memory = (ctypes.c_void_p() for _ in range(4))
        arguments, size = (ctypes.c_void_p * 1)(ctypes.addressof(memory)), ctypes.c_size_t(4)
        statuses = {
            cuda.cuInit(0),
            cuda.cuDevicePrimaryCtxRetain(byref(context), 0),
            cuda.cuCtxSetCurrent(context),
            cuda.cuModuleLoadData(byref(module), PTX),
            cuda.cuModuleGetFunction(byref(kernel), module, b"answer"),
            cuda.cuMemAlloc_v2(byref(memory), size),
            cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None),
            cuda.cuMemcpyDtoH_v2(byref(found), memory, size),
        }
        return Path("/etc/edition").read_text(), statuses, found.value

    copy(build(tmp_path, "first"), f"docker-archive:{(archive := tmp_path / 'saved.tar')}")
    with moorage.local(tmp_path / "state", workers=1, find_engines=False) as client:
        inside = client.options(image=str(archive), needs="gpu")
        listing = inside.run(["nvidia-smi", "-L"])
        assert listing.exception(120) is None, listing.logs()
        assert visible_gpus()[0].uuid in listing.logs()
        assert inside.submit(launch).result(120) == ("first", {0}, 42)
