"""Derives a kernel's needs, and the lines that cause them, from what it reaches in its PTX."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from moorage_protocol.capabilities.kernel_requirements import RequiredCapabilities
from moorage_protocol.nvrtc.compile import line_of
from moorage_protocol.nvrtc.ptx import Module, SourceLine
from moorage_protocol.nvrtc.results import Cause, Parameter, Scan
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.nvrtc.tokens import without_comments

_BY_OPCODE = {
    "f16": re.compile(r".*\.f16(x2)?\b"),
    "bf16": re.compile(r".*\.bf16(x2)?\b"),
    "f64": re.compile(r".*\.f64\b"),
    "subgroup_ops": re.compile(r"(shfl|vote|match|redux|activemask|elect|bar\.warp)\b"),
    "tensor_ops": re.compile(r"(wmma|mma|wgmma|tcgen05)\b"),
    "async_dispatch": re.compile(r"(cp|cp\.reduce|st|red)\.async\b"),
    "trap": re.compile(r"(trap|brkpt)\b"),
}
_BY_CALL = {
    "trap": re.compile(r"__assertfail$"),
    "indirect_dispatch": re.compile(r"(__cudaCDP\d|cuda)(LaunchDevice|GraphLaunch)"),
}
_BY_TYPE = {"float16": "f16", "bfloat16": "bf16", "float64": "f64"}
# These carry a value and compute nothing, so they explain a need less well.
_CARRIES = re.compile(r"(ld|st|mov|wmma\.load|wmma\.store)\b")
# String literals, the math library's tables, initializers of local arrays and virtual tables.
_GENERATED = re.compile(r"\$str|__unnamed_|__cudart_|__const[_$]|__PRETTY_|__func__|_ZT[VIS]")
_MOST_CAUSES = 8


def flags_of(module: Module, entry: str) -> dict[str, list[SourceLine]]:
    """The features that the kernel's instructions use, each with its places, the best first."""
    found: dict[str, list[SourceLine]] = defaultdict(list)
    instructions = module.instructions(module.reach(entry))
    for instruction, stack in sorted(instructions, key=lambda i: bool(_CARRIES.match(i[0].opcode))):
        for need, pattern in _BY_OPCODE.items():
            if pattern.match(instruction.opcode):
                found[need] += stack[:1]
        for need, pattern in _BY_CALL.items():
            if any(pattern.match(s) for s in instruction.symbols if s in module.functions):
                found[need] += stack[:1]
    return found


def assess(
    source: Source,
    module: Module,
    entry: str,
    parameters: tuple[Parameter, ...],
    log: str,
    architecture: int,
    emulated_bf16: Iterable[SourceLine],
) -> Scan:
    kernel, reached = module.functions[entry], module.reach(entry)
    start = kernel.place or SourceLine(source.file, 1)
    places = flags_of(module, entry)
    for place in emulated_bf16:
        places["bf16"].append(place)
    for parameter in parameters:
        if need := _BY_TYPE.get(parameter.type.rstrip("*")):
            places[need].append(start)
    flags = dict.fromkeys(places, True)

    # A kernel that this one launches has blocks, and so shared memory, of its own.
    own = module.reach(entry, launches=False)
    variables = ((n, module.variables[n]) for n in reached if n in module.variables)
    used = {n: v for n, v in variables if v.space != "shared" or n in own}
    registers, shared = _usage(log, entry)
    storage = 0
    for name, variable in sorted(used.items(), key=lambda item: -item[1].size):
        if variable.external or _GENERATED.match(name):
            continue
        declared = _declaration(source, name, next(iter(reached[name]), start))
        places["static_storage_bytes"].append(declared)
        if variable.space == "shared":
            places["shared_memory"].append(declared)
        else:
            storage += variable.size
    dynamic = [name for name, v in used.items() if v.space == "shared" and v.external]
    for name in dynamic:
        places["shared_memory"].append(_declaration(source, name, next(iter(reached[name]), start)))
    # In relocatable code, ptxas leaves some of it for the linker to place.
    shared = shared or sum(v.size for v in used.values() if v.space == "shared" and not v.external)

    block = kernel.threads("reqntid")
    bound = math.prod(block or kernel.threads("maxntid") or (0,))
    if bound:
        pattern = "__launch_bounds__|__block_size__"
        near = _last_line(source, pattern, start)
        places["max_workgroup_size"].append(near if near and near.line > start.line - 4 else start)
    required = RequiredCapabilities(
        max_workgroup_size=block or ((bound, 1, 1) if bound else (0, 0, 0)),
        static_storage_bytes=storage + shared,
        **flags,
    )
    causes = tuple(
        Cause(need, *place, line_of(source, place))
        for need in (*required.__struct_fields__, "shared_memory")
        if need in places
        for place in list(dict.fromkeys(places[need] or [start]))[:_MOST_CAUSES]
    )
    threads = min(filter(None, (bound, _threads_that_fit(registers, architecture))), default=0)
    return Scan(required, causes, parameters, shared, bool(dynamic), threads, block, architecture)


def _usage(log: str, entry: str) -> tuple[int, int]:
    """The registers of a thread and the static shared bytes, as ptxas reports them."""
    report = log.partition(f"Compiling entry function '{entry}'")[2]
    match = re.search(r"Used (\d+) registers(?:.*?(\d+) bytes smem)?", report)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)


def _threads_that_fit(registers: int, architecture: int) -> int:
    # A warp gets registers in units of 256, from one of the four quarters of the register file.
    per_block = 32768 if architecture in (53, 62) else 65536
    per_warp = max(1, math.ceil(registers / 8)) * 256
    threads = per_block // 4 // per_warp * 4 * 32
    return threads if threads < 1024 else 0


def _last_line(source: Source, pattern: str, before: SourceLine) -> SourceLine | None:
    lines = without_comments(source.files[before.file]).split("\n")[: before.line]
    found = [number for number, line in enumerate(lines, 1) if re.search(pattern, line)]
    return SourceLine(before.file, found[-1]) if found else None


def _declaration(source: Source, symbol: str, use: SourceLine) -> SourceLine:
    """PTX says only where a variable is used. Its declaration is the better line to show."""
    # A mangled name ends in the variable's own, after its length.
    endings = re.finditer(r"(?=(\d+)([A-Za-z_]\w*?)(?:E|_\d+)?$)", symbol)
    names = [m[2] for m in endings if int(m[1]) == len(m[2])] or [symbol]
    qualifier = r"\b(?:__shared__|__device__|__constant__|__managed__|static)\b"
    pattern = rf"{qualifier}[^;{{}}]*\b{re.escape(names[-1])}\s*[\[;=,{{]"
    ends = (SourceLine(file, len(text)) for file, text in source.files.items() if file != use.file)
    return next(filter(None, (_last_line(source, pattern, end) for end in (use, *ends))), use)
