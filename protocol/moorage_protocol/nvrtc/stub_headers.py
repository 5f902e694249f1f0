"""Stand-ins for the host's headers, which NVRTC lacks and kernels include by habit."""

import re
from collections.abc import Collection, Iterator

from moorage_protocol.nvrtc import host_headers

_INTEGERS = [
    *(f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64, "ptr", "max")),
    *("size_t", "ptrdiff_t"),
]
_FUNCTIONS = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 "
    "expm1 fabs fdim floor fma fmax fmin fmod frexp hypot isfinite isinf isnan ldexp lgamma llrint "
    "llround log log10 log1p log2 lrint lround modf nearbyint nextafter pow remainder rint round "
    "signbit sin sinh sqrt tan tanh tgamma trunc"
)
_CONSTANTS = {
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VALF": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VAL": "((double)HUGE_VALF)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "M_E": "2.718281828459045",
    "M_LOG2E": "1.4426950408889634",
    "M_LOG10E": "0.4342944819032518",
    "M_LN2": "0.6931471805599453",
    "M_LN10": "2.302585092994046",
    "M_PI": "3.141592653589793",
    "M_PI_2": "1.5707963267948966",
    "M_PI_4": "0.7853981633974483",
    "M_1_PI": "0.3183098861837907",
    "M_2_PI": "0.6366197723675814",
    "M_2_SQRTPI": "1.1283791670955126",
    "M_SQRT2": "1.4142135623730951",
    "M_SQRT1_2": "0.7071067811865476",
}
_FLOAT_LIMITS = {
    "FLT_RADIX": "2",
    "FLT_MANT_DIG": "24",
    "FLT_EPSILON": "1.1920928955078125e-7f",
    "FLT_MIN": "1.1754943508222875e-38f",
    "FLT_MAX": "3.4028234663852886e38f",
    "DBL_MANT_DIG": "53",
    "DBL_EPSILON": "2.220446049250313e-16",
    "DBL_MIN": "2.2250738585072014e-308",
    "DBL_MAX": "1.7976931348623157e308",
}
# As glibc and GCC spell them. Every host of CUDA is little-endian, as its devices are.
_BYTE_ORDERS = {
    spelling.format(order): value
    for order, value in (("LITTLE", "1234"), ("BIG", "4321"), ("PDP", "3412"))
    for spelling in ("{}_ENDIAN", "__{}_ENDIAN", "__ORDER_{}_ENDIAN__")
} | dict.fromkeys(("BYTE_ORDER", "__BYTE_ORDER", "__BYTE_ORDER__"), "1234")


def _macros(values: dict[str, str]) -> str:
    return "".join(f"#ifndef {k}\n#define {k} {v}\n#endif\n" for k, v in values.items())


def _in_std(*names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


# libcu++'s own cmath would add more than a second to every compile.
_BODIES = {
    # NVRTC defines assert before it reads any of the source.
    "assert": "#ifdef NDEBUG\n#undef assert\n#define assert(...) ((void)0)\n#endif\n",
    "float": _macros(_FLOAT_LIMITS),
    "limits": "#include <cuda/std/climits>\n",
    "math": _in_std(*_FUNCTIONS.split()) + _macros(_CONSTANTS),
    "stddef": _in_std("size_t", "ptrdiff_t"),
    "stdint": "#include <cuda/std/cstdint>\n"
    + _in_std(*_INTEGERS)
    + _macros({"SIZE_MAX": "(~(size_t)0)"}),
    "stdio": _in_std("printf"),
    "stdlib": _in_std("abs", "malloc", "free", "size_t"),
    "string": _in_std("memcpy", "memset"),
    "stdbool": "",
}
HOST_HEADERS = {name: body for c, body in _BODIES.items() for name in (f"{c}.h", f"c{c}")}

# Each is given only to code that has such a word, as most take long to compile.
_HEADERS_BY_WORD = {
    "math.h": "|".join([*_CONSTANTS, "std"]),
    "float.h": "|".join(_FLOAT_LIMITS),
    "limits.h": r"(U?(INT|LONG|LLONG|SHRT|CHAR)|SCHAR)_M(AX|IN)|CHAR_BIT",
    "stdint.h": r"u?int(\d+|ptr|max)_t|U?INT\d+_(M(AX|IN)|C)|SIZE_MAX",
    "stddef.h": "size_t|ptrdiff_t",
    "library_types.h": r"cudaDataType(_t)?",
}
_HEADERS_OF_LIBRARIES = {
    "cuda_fp16.h": r"(__)?half2?|__\w*(2half|half2)\w*",
    "cuda_bf16.h": r"(__)?nv_bfloat162?|__\w*bfloat16\w*",
    "cuComplex.h": r"cu(Float|Double)?Complex",
}
_CUB_CLASSES = re.compile(
    r"(Block|Warp)(Reduce|Scan|Load|Store|Exchange|MergeSort)"
    r"|Block(RadixSort|Histogram|Discontinuity|AdjacentDifference|Shuffle)"
)
_IN_LIBCUDACXX = {
    "limits": "numeric_limits",
    "type_traits": (
        r"is_(same|integral|floating_point|arithmetic|signed|unsigned|pointer|const|void|enum"
        r"|convertible|base_of|trivially_copyable)(_v)?|(true|false)_type|(integral|bool)_constant"
        r"|(enable_if|conditional|decay|common_type|make_(un)?signed|underlying_type"
        r"|remove_(cv|const|pointer|reference))(_t)?|void_t"
    ),
    "utility": "forward|move|declval|pair|make_pair|(make_)?(index|integer)_sequence",
    "array": "array",
    "functional": "plus|minus|multiplies|divides",
}
_TYPES = {"uint": "unsigned int", "ushort": "unsigned short", "ulong": "unsigned long"}
_EXTREMES = """namespace std {
template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
}"""


def byte_orders(words: Collection[str]) -> str:
    """The macros of the byte order among `words`. Undefined, they would all be equal in an #if."""
    return _macros({name: value for name, value in _BYTE_ORDERS.items() if name in words})


def has_macro(name: str) -> bool:
    """Whether a stand-in defines it, for code that does not."""
    return name in _BYTE_ORDERS or any(re.fullmatch(p, name) for p in _HEADERS_BY_WORD.values())


def is_type_trait(word: str) -> bool:
    return bool(re.fullmatch(_IN_LIBCUDACXX["type_traits"], word))


def stand_ins(words: set[str], declared: Collection[str], left_out: Collection[str]) -> str:
    """What nvcc declares unasked, or the headers `left_out` would, of the `words` of some code."""
    return "\n".join(_stand_ins(words, declared, left_out))


def _stand_ins(
    words: set[str], declared: Collection[str], left_out: Collection[str]
) -> Iterator[str]:
    free = sorted(words.difference(declared))
    yield "namespace std {}"
    yield byte_orders(free)
    yield from (
        f"#define {word} 1" for word in free if word in ("__linux__", "__linux", "__unix__")
    )
    with_library = not all(map(host_headers.is_standard, left_out))
    for header, pattern in (
        _HEADERS_BY_WORD | (_HEADERS_OF_LIBRARIES if with_library else {})
    ).items():
        if any(re.fullmatch(pattern, word) for word in free):
            yield f"#include <{header}>"
    if with_library:
        yield "#define CUDA_VERSION CUDART_VERSION"
    if "cub/cub.cuh" in left_out:
        for word in filter(_CUB_CLASSES.fullmatch, sorted(words)):
            file = re.sub("(?<=.)(?=[A-Z])", "_", word).lower()
            yield f"#include <cub/{file.partition('_')[0]}/{file}.cuh>"
    yield from (f"typedef {_TYPES[word]} {word};" for word in free if word in _TYPES)
    if "std" in words:
        for header, pattern in _IN_LIBCUDACXX.items():
            for word in (word for word in free if re.fullmatch(pattern, word)):
                yield f"#include <cuda/std/{header}>"
                yield f"namespace std {{ using ::cuda::std::{word}; }}"
        if words & {"min", "max"}:
            yield _EXTREMES
