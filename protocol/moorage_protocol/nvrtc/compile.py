"""Runs NVRTC on a Source, and words its failures in terms of the user's files."""

import functools
import re
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from moorage_protocol.nvrtc import (
    binding,
    conditions,
    host_headers,
    kernel_names,
    kernel_parameters,
)
from moorage_protocol.nvrtc.dependencies import dependencies_of
from moorage_protocol.nvrtc.device_code import INCLUDE_HINT, DeviceCode
from moorage_protocol.nvrtc.errors import CompileError, NoCompiler
from moorage_protocol.nvrtc.ptx import FOLDER, Module, SourceLine, demangled
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.nvrtc.stub_headers import HOST_HEADERS

_PRELUDE = "__moorage_prelude.h"
_DEFINES = "<defines>"
_WANTS_LINKING = re.compile(
    r"device-side kernel launch|separate compilation|Unresolved extern function '_*cuda"
)
_OF_THE_NAME = re.compile(rf"(?:__nv_name_map|{_PRELUDE})\(")
_OF_PTXAS = re.compile(r"ptxas (?:.*?line (\d+); )?(?:error|fatal) *: (?!Ptx assembly abort)(.*)")
_PLACE = re.compile(r"^(.+?)\((\d+)\): |at line (\d+) of (.+)$", re.M)
_MOST_ERRORS = 20


class Translation(NamedTuple):
    output: binding.NvrtcOutput
    needs_linking: bool
    failed_kernels: tuple[str, ...] = ()  # If none was named: those whose signatures have errors.


def reference_architecture() -> int:
    """Hopper, which has every feature that is scanned for."""
    binding.version()  # Raises NoCompiler.
    return max(known for known in binding.architectures() if known <= 90)


def _directive(option: str) -> str:
    """What a -D or -U option says, as a line of source. Empty for any other option."""
    if match := re.fullmatch(r"--?(?:D|define-macro=)([^=]+)(?:=(.*))?", option):
        return f"#define {match[1]} {1 if match[2] is None else match[2]}"
    match = re.fullmatch(r"--?(?:U|undefine-macro=)(.+)", option)
    return f"#undef {match[1]}" if match else ""


def _attempt(
    source: Source, options: list[str], names: list[str], stand_ins: str = ""
) -> binding.NvrtcOutput:
    lines = [
        kernel_parameters.PROBE,
        stand_ins,
        f'#line 1 "{_DEFINES}"',
        *(f"#define {name} {' '.join(body.splitlines())}" for name, body in source.defines),
        # As options they would come before any header, so they are moved behind the probe.
        *map(_directive, source.options),
        HOST_HEADERS["assert.h"],
    ]
    headers = {**HOST_HEADERS, _PRELUDE: "\n".join(lines) + "\n"}
    for name, text in source.headers:
        # Under its own name, NVRTC takes a header to be in the current directory.
        headers |= {name: f'#include "{FOLDER}{name}"\n', FOLDER + name: text + "\n"}
    own = [option for option in source.options if not _directive(option)]
    flags = [*own, f"--pre-include={_PRELUDE}", "-lineinfo", "-w", "-default-device", *options]
    return binding.run(source.text + "\n", FOLDER + source.file, headers, flags, names)


@functools.cache
def _compiles(header: str) -> bool:
    source = Source(f"#include <{header}>", "")
    return _attempt(source, [f"-arch=compute_{reference_architecture()}"], []).ok


@functools.cache
def _all_errors() -> tuple[str, ...]:
    """The option that lifts the limit on errors, as each further 100 would cost a compile."""
    option = "-Xcudafe=--error_limit=1000000"  # It is not documented.
    return (option,) if binding.run("", "empty.cu", {}, [option], []).ok else ()


def translate(source: Source, target: str, names: list[str], *options: str) -> Translation:
    """Compiles for `sm_XX` or `compute_XX`: the source as it is, or else its device code."""
    flags = [*options, "-Xptxas=-v"]
    if (whole := _in_any_mode(source, target, flags, names, _byte_orders(source))).output.ok:
        return whole
    code = DeviceCode(source, _compiles)
    if not code.may_have_kernels and not code.headers_left_out and source.name:
        # The mistake may be what hides the kernel.
        raise _explain(source, target, whole.output, [], [])
    version = "#define CUDART_VERSION {}{:02}0\n".format(*binding.version())
    causes: list[str] = []
    flags += _all_errors()
    while True:
        stand_ins = version + code.stand_ins()
        output, linking, _ = _in_any_mode(code.source(), target, flags, names, stand_ins)
        if output.ok:
            break
        errors = [(error, _place_of(source, error)) for error in _errors_in(output.log)]
        # Later errors may only be the consequences of what is left out now.
        causes = causes or [error for error, at in errors if at and code.is_needed(at)]
        # A failed assertion is meant to stop the compiler.
        if not code.leave_out(at for e, at in errors if at and "static assertion failed" not in e):
            raise _explain(source, target, output, causes, code.headers_left_out)
    if linking and names:
        _check_definitions(source, output, causes)
    code.check_directives()
    given = (_directive(option).split()[1:2] for option in source.options)
    code.check_macros({*dict(source.defines), *(name for found in given for name in found)})
    return Translation(output, linking, tuple(code.failed_kernels))


def _byte_orders(source: Source) -> str:
    if not any("BYTE_ORDER" in text for text in source.files.values()):
        return ""
    return conditions.byte_orders(dependencies_of(tuple(source.files.items()), source.defines))


def _in_any_mode(
    source: Source, target: str, flags: list[str], names: list[str], stand_ins: str
) -> Translation:
    output = _attempt(source, [f"-arch={target}", *flags], names, stand_ins)
    if linking := not output.ok and bool(_WANTS_LINKING.search(output.log)):
        flags = [*flags, "-rdc=true"]
        output = _attempt(source, [f"-arch={target}", *flags], names, stand_ins)
    if not output.ok and int(target.partition("_")[2]) >= 90 and ".target" in output.log:
        # wgmma and its like exist only in the target for exactly one architecture.
        exact = _attempt(source, [f"-arch={target}a", *flags], names, stand_ins)
        output = exact if exact.ok else output
    return Translation(output, linking)


def _check_definitions(source: Source, output: binding.NvrtcOutput, causes: list[str]) -> None:
    """In code that is yet to be linked, ptxas accepts the call of a function without a body."""
    module = Module(output.ptx, source.files)
    for name in module.reach(output.lowered[0]):
        if name.startswith("_Z") and name in module.functions and not module.functions[name].body:
            missing = f"{source.file}: error: the kernel calls {demangled(name)[0]!r}, which"
            raise CompileError("\n".join([f"{missing} has no body that compiles", *causes]))


def check_architecture(architecture: int) -> None:
    major, minor = binding.version()
    if architecture not in (known := binding.architectures()):
        raise NoCompiler(
            f"NVRTC {major}.{minor} cannot compile for sm_{architecture}, only for "
            f"{', '.join(map(str, known))}. Older cards need CUDA 12's NVRTC, which is in "
            "moorage[scan] and moorage[cuda12]; newer ones need moorage[cuda13]."
        )


def plain_kernels(source: Source, architecture: int) -> list[str]:
    """The kernels in `source` that are not templates. Its `name` is ignored."""
    target = f"compute_{architecture}"
    output, _, failed = translate(replace(source, name=""), target, [])
    functions = Module(output.ptx, source.files).functions
    own = sorted((f.place, name) for name, f in functions.items() if f.kernel and f.place)
    plain = [(demangled(symbol)[0], place) for place, symbol in own if not demangled(symbol)[1]]
    taken = Counter(name for name, _ in plain)
    taken.update(t.pattern.partition("<")[0] for t in kernel_names.templates(source))
    compiled = (
        kernel_names.with_parameters(source, name, place) if taken[name] > 1 else name
        for name, place in plain
    )
    return list(dict.fromkeys([*compiled, *failed]))


def no_such_kernel(source: Source, target: str, detail: str = "") -> CompileError:
    templates = [template.pattern for template in kernel_names.templates(source)]
    plain = plain_kernels(source, int(target.partition("_")[2]))
    if overloads := [n for n in plain if kernel_names.without_parameters(n) == source.name]:
        return CompileError(
            f"{source.file} has several kernels named {source.name!r}. "
            f"Add the types of the parameters, as in {overloads[0]!r}."
        )
    if len(overloads := kernel_names.template_overloads(source)) > 1 and (
        not detail or "which instance" in detail
    ):
        return CompileError(
            f"{source.name!r} does not select one of the kernels of that name in {source.file}: "
            f"{', '.join(overloads)}. Give the template's arguments and the types of the "
            "parameters, as in 'name<float>(float*, int)'."
        )
    known = ", ".join(plain + templates)
    return CompileError(
        f"{source.file} has no kernel {source.name!r}{f' ({detail})' if detail else ''}. "
        + (f"Its kernels are: {known}." if known else "It defines no __global__ function.")
    )


def _errors_in(log: str) -> list[str]:
    log = re.sub(r" at line \d+ of __nv_name_map", "", log.replace(FOLDER, ""))
    for folder in binding.include_folders():
        log = log.replace(f"{folder}/", "")
    blocks = [block.rstrip() for block in re.split(r"\n(?=\S)", log.strip())]
    summary = r"\d+ (\w+ )?errors? det|Compilation|nvrtc: w|Error limit"
    return [block for block in blocks if not re.match(summary, block)]


def _place_of(source: Source, error: str) -> SourceLine | None:
    """Its first line in the user's files, which for a template may be where it is used."""
    places = (SourceLine(m[1] or m[4], int(m[2] or m[3])) for m in _PLACE.finditer(error))
    return next((place for place in places if place.file in source.files), None)


def _explain(
    source: Source,
    target: str,
    output: binding.NvrtcOutput,
    causes: list[str],
    left_out: list[str],
) -> CompileError:
    assembler = _OF_PTXAS.findall(output.log)
    if assembler and not (causes and "Unresolved extern" in output.log):
        return _explain_ptxas(source, target, Module(output.ptx, source.files), assembler)
    blocks = [] if assembler else _errors_in(output.log)
    last_errors = [block for block in blocks if not _OF_THE_NAME.match(block)]
    if not last_errors and not assembler:
        detail = blocks[0].partition("error: ")[2].partition("\n")[0] if blocks else ""
        plain = "<" not in source.name or "__moorage" in detail
        return no_such_kernel(source, target, "" if plain else detail)
    shown = [*causes[: _MOST_ERRORS // 2], *last_errors]
    by_line = {error.partition(": ")[0]: error for error in reversed(shown)}
    errors = list(by_line.values())[::-1]
    message = "\n".join(errors[:_MOST_ERRORS])
    file = re.escape(source.file)
    first = re.search(rf"^{file}\((\d+)\): |at line (\d+) of {file}$", message, re.M)
    message += _advice(message, left_out)
    last = source.text.rstrip().count("\n") + 1
    return CompileError(message, min(int(first[1] or first[2]), last) if first else 0)


def _advice(errors: str, left_out: list[str]) -> str:
    if missing := re.search(r'(?:cannot|could not) open source file "(.*?)"', errors):
        if not binding.include_folders():
            return "\nCUDA's headers were not found. Install them with: pip install 'moorage[scan]'"
        return (
            f"\n{missing[1]} was not found, and the kernel may depend on it: {INCLUDE_HINT}. "
            "If only the host needs it, include it under #ifndef __CUDACC_RTC__."
        )
    advice = ""
    if libraries := [header for header in left_out if not host_headers.is_standard(header)]:
        advice += (
            f"\nThese headers were not found, or are only for the host: {', '.join(libraries)}. "
            f"If the kernel needs one, {INCLUDE_HINT}."
        )
    standard = [header for header in left_out if host_headers.is_standard(header)]
    if standard and "std::" in errors:
        advice += (
            f"\nA kernel cannot use the host's {', '.join(f'<{header}>' for header in standard)}. "
            "Much of the C++ library is in <cuda/std/...>."
        )
    return advice


def _explain_ptxas(
    source: Source, target: str, module: Module, errors: list[tuple[str, str]]
) -> CompileError:
    body = [i for function in module.functions.values() for i in function.body]
    found: dict[str, tuple[SourceLine, ...]] = {}
    for line, text in errors:
        stacks = [i.stack for i in body if line and i.line >= int(line)]
        for symbol in re.findall(r"'([\w$]+)'", text):
            if function := module.functions.get(symbol):
                text = text.replace(f"'{symbol}'", f"'{demangled(symbol)[0]}'")
                stacks += [(function.place,)] if function.place else []
                stacks += [i.stack for i in body if symbol in i.symbols]
        stack = next(filter(None, stacks), ())
        where = "{}({})".format(*stack[0]) if stack else source.file
        quote = f"\n  {line_of(source, stack[0])}" if stack else ""
        found.setdefault(f"{where}: error for {target}: {text}{quote}", stack)
    own = (place.line for stack in found.values() for place in stack if place.file == source.file)
    return CompileError("\n".join(list(found)[:_MOST_ERRORS]), next(own, 0))


def line_of(source: Source, place: SourceLine) -> str:
    lines = source.files[place.file].split("\n")
    return "".join(lines[place.line - 1 : place.line]).strip()[:200]
