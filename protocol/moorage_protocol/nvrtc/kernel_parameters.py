"""A kernel's parameters, as the C++ compiler sees them.

Templates turn each parameter into numbers, which come back in the mangled name of a variable.
"""

import re

from moorage_protocol.nvrtc.results import Parameter

_KINDS = ("struct", "bool", "int", "uint", "float", "bfloat")
_VECTORS = {
    "char": "signed char",
    "longlong": "long long",
    "ulonglong": "unsigned long long",
    **{name: name for name in ("short", "int", "long", "float", "double")},
    **{f"u{name}": f"unsigned {name}" for name in ("char", "short", "int", "long")},
}
_INTEGERS = [name for name in _VECTORS.values() if name not in ("float", "double")]
_SCALARS = {
    "bool": "1, 1",
    "float": "4, 4",
    "double": "4, 8",
    "__half": "4, 2",
    "__nv_bfloat16": "5, 2",
    **{name: f"{3 if 'unsigned' in name else 2}, sizeof({name})" for name in _INTEGERS},
}
_ELEMENTS = {
    "__half2": "__half",
    "__nv_bfloat162": "__nv_bfloat16",
    **{f"{name}{n}": element for name, element in _VECTORS.items() for n in range(1, 5)},
    **{
        f"{name}4_{alignment}a": _VECTORS[name]
        for name in ("long", "ulong", "longlong", "ulonglong", "double")
        for alignment in (16, 32)
    },
}

# This goes before the user's code, so that neither its macros nor its mistakes can reach it.
PROBE = "\n".join(
    [
        *(f"struct {name};" for name in ("__half", "__nv_bfloat16", *_ELEMENTS)),
        """namespace __moorage {
template <int K, int W> struct __kind { static constexpr int code = K * 16 + W; };
template <class T, bool = __is_enum(T)> struct __scalar : __kind<0, 0> {};
template <class T> struct __scalar<T, true> : __kind<
    __underlying_type(T)(-1) < 0 ? 2 : 3, sizeof(T)> {};
template <class T> struct __element : __scalar<T> {};
template <class T, size_t N> struct __element<T[N]> : __element<T> {};""",
        *(f"template <> struct __scalar<{t}> : __kind<{k}> {{}};" for t, k in _SCALARS.items()),
        *(f"template <> struct __element<{t}> : __scalar<{e}> {{}};" for t, e in _ELEMENTS.items()),
        """template <int Code, int Pointer, int Const, long Size> struct __row {
    static constexpr long row = ((Size * 2 + Const) * 2 + Pointer) * 256 + Code; };
template <class T> struct __of : __row<__scalar<T>::code, 0, 0, sizeof(T)> {};
template <> struct __of<char> : __of<signed char> {};
template <class T, int C> struct __to : __row<__element<T>::code, 1, C, 8> {};
template <class T, int C> struct __to<volatile T, C> : __to<T, C> {};
template <class T> struct __of<T*> : __to<T, 0> {};
template <class T> struct __of<const T*> : __to<T, 1> {};
template <class T> struct __of<T* __restrict__> : __of<T*> {};
template <long... Rows> struct __rows {};
template <class... T> __device__ __rows<__of<T>::row...> __describe(void (*)(T...));
template <class Rows> __device__ char __signature;
}""",
    ]
)


def expression(address: str) -> str:
    """The name expression whose lowered form `parameters` reads."""
    return f"&__moorage::__signature<decltype(__moorage::__describe({address}))>"


def parameters(lowered: str) -> tuple[Parameter, ...]:
    found = []
    for row in map(int, re.findall(r"Ll(\d+)E", lowered)):
        kind, width = divmod(row % 256, 16)
        name = _KINDS[kind] + (str(8 * width) if kind > 1 else "")
        if row & 256:
            name = f"{name}*" if kind else "void*"
        found.append(Parameter(name, size=row >> 10, const=bool(row & 512)))
    return tuple(found)
