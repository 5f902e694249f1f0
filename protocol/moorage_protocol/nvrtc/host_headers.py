"""The headers that CUDA files include for the host's sake, and that a kernel can go without.

Any other header may change what a kernel means, with a macro or an overload, so it must be found.
"""

import functools
import re
from pathlib import Path

# Of C, C++, POSIX and Windows.
_STANDARD = re.compile(
    r"""c?(?: assert|complex|ctype|errno|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal
    |stdalign|stdarg|stdbool|stddef|stdint|stdio|stdlib|string|time|uchar|wchar|wctype )(?:\.h)?
    | algorithm|any|array|atomic|barrier|bit|bitset|charconv|chrono|codecvt|compare|concepts
    |condition_variable|deque|exception|execution|filesystem|format|forward_list|[fios]+stream
    |functional|future|initializer_list|iomanip|ios|iosfwd|iterator|latch|list|map
    |memory|(?:shared_)?mutex|new|numbers|numeric|optional|queue|random|ranges|ratio|regex|set
    |source_location|span|stack|stdexcept|streambuf|string_view|system_error|thread|tuple
    |type_traits|typeindex|typeinfo|unordered_(?:map|set)|utility|valarray|variant|vector
    | (?: (?:sys|arpa|netinet)/\w+|bits/stdc\+\+
    |linux/(?:errno|fs|ioctl|kernel|limits|mman|param|perf_event|types|version)|conio|direct|dirent|dlfcn|err|execinfo|fcntl
    |getopt|glob|io|libgen|malloc|memory|netdb|omp|poll|process|pthread|sched|semaphore|strings
    |termios|unistd|[wW]indows|winsock2|\w*intrin )\.h""",
    re.X,
)
# In quotes, these are more likely a project's own.
_COMMON_NAMES = re.compile(r"(complex|direct|err|io|memory|process|signal|strings)\.h")
# Each library's headers, and how the names of its macros begin.
_LIBRARIES = {
    r"(torch|ATen|c10|THC?)/.*": "TORCH_|AT_|C10_|THC?_",
    r"(pybind11|nanobind|numpy)/.*|Python\.h": "N?PY_|PYBIND|NB_",
    r"(thrust|cub)/.*": "THRUST_|CUB_",
    r"cublas(Lt|Xt|_v2|_api)?\.h": "CUBLAS",
    r"cufft(Xt|w)?\.h": "CUFFT",
    r"cusparse(Lt|_v2)?\.h": "CUSPARSE",
    r"cusolver(Dn|Sp|Rf|Mg|_common)\.h": "CUSOLVER",
    r"curand(_\w+)?\.h": "CURAND",
    r"cudnn(_frontend)?\.h": "CUDNN",
    r"(nccl|nvml|nvrtc|nvjpeg|npp\w?|cupti|cufile)\.h": "NCCL|NVML|NVRTC|NVJPEG|NPP|CUPTI|CUFILE",
    r"nvtx3/.*|nvToolsExt\w*\.h": "NVTX",
    r"cuda(_profiler_api|_runtime_api|_e?gl_interop|_occupancy|Profiler|Typedefs|GL)?\.h": "CU_",
    r"(device|math)_functions\.h": "CU_",
    r"helper_(cuda|cuda_drvapi|functions|gl|image|string|timer)\.h": "HELPER_|COMMON_HELPER_",
    r"mpi\.h": "O?MPI_",
    r"(E?GL|GLES\d?|GLUT|GLFW|OpenGL|X11|vulkan|SDL\d?)/.*": "GL(UT|FW|EW)?_|SDL_",
    r"opencv2?/.*": "CV_",
    r"boost/.*": "BOOST_",
    r"(gtest|gflags|glog|fmt|spdlog|nlohmann)/.*": "GTEST_|GFLAGS_|GLOG_|FMT_|SPDLOG_|NLOHMANN_",
    r"(cblas|lapacke|mkl|fftw3|hdf5|png|jpeglib|zlib|mex)\.h": "CBLAS|LAPACK|MKL|FFTW|H5|PNG|ZLIB",
}
SYSTEM_MACROS = Path(__file__).with_name("system_macros.txt")
"""Each paragraph is a header and its macros. The first has those that any of them may bring."""
OF_THE_LIBRARY = re.compile(r"__cpp_lib_|_*GLIBCXX|__glibcxx|_PSTL|_mm\d*_")
"""Macros that are too many to list, and that each version adds to."""
# Under nvcc on Linux, these define nothing or are not there.
_OF_WINDOWS = re.compile(r"(conio|direct|intrin|io|process|[wW]indows|winsock2)\.h")
# The namespaces of the libraries that a kernel cannot use, and of those that it can.
HOST_NAMESPACES = frozenset(
    {"at", "boost", "c10", "cv", "fmt", "nanobind", "nlohmann", "pybind11", "testing", "torch"}
)
DEVICE_NAMESPACES = frozenset({"cooperative_groups", "cub", "cuda", "nvcuda", "thrust"})
# What NVRTC brings along, of the headers in a CUDA toolkit's folder.
_OF_THE_COMPILER = re.compile(
    r"(cuda|crt|nv|cub|thrust|cooperative_groups)/.*|cuComplex\.h|mma\.h"
    r"|(cuda|cooperative|device|driver|host|builtin|library|math|vector|sm|surface|texture)[_.].*"
)


def is_standard(header: str) -> bool:
    return bool(_STANDARD.fullmatch(header))


def is_the_compilers(header: str) -> bool:
    return bool(_OF_THE_COMPILER.fullmatch(header))


def is_known(header: str, quoted: bool) -> bool:
    if quoted and _COMMON_NAMES.fullmatch(header):
        return False
    return is_standard(header) or any(re.fullmatch(files, header) for files in _LIBRARIES)


@functools.cache
def _system_macros() -> dict[str, frozenset[str]]:
    sections = map(str.split, SYSTEM_MACROS.read_text().split("\n\n"))
    return {header: frozenset(macros) for header, *macros in sections}


def may_define(header: str, macro: str) -> bool:
    if _OF_WINDOWS.fullmatch(header):
        return False
    # The libraries' headers include the system's, and those include each other.
    listed = _system_macros()
    if OF_THE_LIBRARY.match(macro) or macro in listed["bits/stdc++.h"]:
        return True
    if is_standard(header):
        return macro in listed.get("x86intrin.h" if header.endswith("intrin.h") else header, ())
    starts = (macros for files, macros in _LIBRARIES.items() if re.fullmatch(files, header))
    return any(re.match(macros, macro) for macros in starts)
