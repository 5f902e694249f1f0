"""The headers that CUDA files include for the host's sake, and that a kernel can go without.

Any other header may change what a kernel means, with a macro or an overload, so it must be found.
"""

import re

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
    | (?: (?:sys|arpa|netinet|linux|bits)/[\w+]+|conio|direct|dirent|dlfcn|err|execinfo|fcntl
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
# The macros of the system's headers that no stand-in has.
_SYSTEM_MACROS = re.compile(
    r"""__(?:WORDSIZE|TIMESIZE|GLIBC\w*|GNU_LIBRARY__|FLOAT_WORD_ORDER|BITS_PER_LONG|USE_\w+|NR_\w+
    |cpp_lib_\w+|\w+_ENDIAN_BITFIELD) | _(?:GLIBCXX|POSIX2?|XOPEN|SC|PC|LFS|MM)_\w+
    | (?:PATH|NAME|PIPE|IOV|ARG|LINE|HOST_NAME|SSIZE|RAND|FILENAME|FOPEN|TMP|NGROUPS|MB_LEN)_MAX
    | (?:WCHAR|WINT|PTRDIFF|SIG_ATOMIC|U?INT(?:PTR|MAX|_FAST\d+|_LEAST\d+))_M(?:AX|IN)
    | MAX(?:PATHLEN|HOSTNAMELEN|SYMLINKS|NAMLEN) | (?:EXEC_)?PAGESIZE|NBBY|HZ|NOFILE|DEV_BSIZE
    | (?:LONG|WORD)_BIT|PIPE_BUF|BUFSIZ|EOF|CLOCKS_PER_SEC|EXIT_(?:SUCCESS|FAILURE)|FD_SETSIZE
    | (?:FLT|L?DBL)_(?:\w*DIG|\w+_EXP|EVAL_METHOD|ROUNDS|TRUE_MIN) | LDBL_\w+ | FP_FAST_FMA[FL]?
    | FE_(?:TO\w+|UPWARD|DOWNWARD|ALL_EXCEPT|INVALID|INEXACT|DIVBYZERO|(?:OVER|UNDER)FLOW)
    | E(?:PERM|NOENT|INTR|IO|AGAIN|NOMEM|ACCES|BUSY|EXIST|INVAL|DOM|RANGE|NOSYS|NOTSUP|TIMEDOUT
    |WOULDBLOCK|OVERFLOW) | SIG(?:INT|TERM|KILL|SEGV|ABRT|FPE|BUS|HUP|PIPE|ALRM|USR\d|RTM\w+)
    | CLOCK_(?:REALTIME|MONOTONIC|BOOTTIME)\w* | SEEK_(?:SET|CUR|END|DATA|HOLE)
    | MAP_(?:ANON\w*|SHARED|PRIVATE|FIXED|HUGE\w+|POPULATE|LOCKED) | S_I[FRWX][A-Z]+
    | O_(?:RDONLY|WRONLY|RDWR|CREAT|TRUNC|APPEND|DIRECT|SYNC|CLOEXEC|NONBLOCK)
    | (?:PTHREAD|MADV|PROT|RTLD|RLIMIT|IPPROTO|AF|SOCK)_[A-Z0-9_]+ | SYS_[a-z]\w+
    | ATOMIC_\w+_LOCK_FREE | LINUX_VERSION_\w+|KERNEL_VERSION | PRI[diouxX](?:\d+|PTR|MAX)""",
    re.X,
)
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


def may_define(header: str, macro: str) -> bool:
    if is_standard(header):  # They include each other, so any may bring the macros of all.
        return bool(_SYSTEM_MACROS.fullmatch(macro))
    own = (macros for files, macros in _LIBRARIES.items() if re.fullmatch(files, header))
    return any(re.match(macros, macro) for macros in own)
