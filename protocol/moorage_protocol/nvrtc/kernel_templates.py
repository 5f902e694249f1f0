"""The kernel templates in a source, and instances of them."""

import re
from typing import NamedTuple

from moorage_protocol.nvrtc.dependencies import dependencies_of
from moorage_protocol.nvrtc.source import Source

_LITERAL = re.compile(
    r"\d\w*|[-+*,]|true|false|bool|char|short|int|long|float|double|(un)?signed"
    r"|(__)?half2?|(__)?nv_bfloat162?|u?int\d+_t|size_t|(u?int|float|double)[234]"
)


class Template(NamedTuple):
    """`instance` is the first that the source spells out, as in `gemm<float, 4>`, or empty."""

    name: str
    instance: str


def templates(source: Source) -> list[Template]:
    code = dependencies_of(tuple(source.files.items()), source.defines)
    kernels = (d for d in code.declarations if d.is_template and code.is_kernel(d))
    names = {name: d.scope + name for d in kernels for name in d.names if name not in code.macros}
    instances: dict[str, str] = {}
    for text in code.texts.values():
        texts = [token.text for token in text.tokens]
        for at, name in enumerate(texts):
            if name in names and texts[at + 1 : at + 2] == ["<"] and ">" in texts[at : at + 40]:
                arguments = texts[at + 2 : texts.index(">", at)]
                words = code.expanded(arguments) - code.macros.keys()
                if arguments and all(map(_LITERAL.fullmatch, words)):
                    spelt = " ".join(arguments).replace(" ,", ",")
                    instances.setdefault(name, f"{names[name]}<{spelt}>")
    return [Template(whole, instances.get(name, "")) for name, whole in names.items()]
