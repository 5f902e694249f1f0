"""`moorage scan`: what kernels need, and why."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from moorage.cli.flags import UNSET, ClusterFlags, Json, Option
from moorage.cli.printing import plain, print_json, status_line
from moorage.client.kernels.compiler import usual_target
from moorage.client.kernels.reading import SourceOptions
from moorage.client.scan import scan_details
from moorage.errors import Unreachable
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_bytes
from moorage_protocol.kernel_jobs import for_target
from moorage_protocol.nvrtc import binding, kernel_names
from moorage_protocol.nvrtc.compile import check_architecture, plain_kernels
from moorage_protocol.nvrtc.errors import CompileError, NoCompiler
from moorage_protocol.nvrtc.results import Scan
from moorage_protocol.nvrtc.source import Source


def _lines(name: str, found: Scan) -> Iterator[str]:
    lowest = f", and runs from sm_{found.lowest_architecture}" if found.lowest_architecture else ""
    types = ", ".join(p.type for p in found.parameters)
    yield f"{kernel_names.without_parameters(name)}({types})"
    yield f"  scanned for sm_{found.architecture}{lowest}"
    given = Needs.of(found.required).given()
    rows = {need: str(Needs(**{need: value})) for need, value in given.items()}
    if found.shared_memory or found.dynamic_shared:
        more = " and what the launch adds" if found.dynamic_shared else ""
        rows["shared_memory"] = f"shared_memory={show_bytes(found.shared_memory)}{more}"
    width = max(map(len, rows.values()), default=0)
    for need, text in rows.items():
        cause = next((cause for cause in found.causes if cause.need == need), None)
        where = f"{cause.file}:{cause.line}: {cause.text.strip()}" if cause else ""
        yield f"  {text:{width}}  {where}".rstrip()
    if not rows:
        yield "  it needs nothing but a GPU"
    for name, file, line in map(msgspec.structs.astuple, found.set_by_host):
        yield f"  it cannot be launched as it is: other code may fill {name}, in {file}:{line}"
    if found.set_by_host:
        yield "  pass that data as an argument, or give keep_initial if the initial value is right"


def _kernels_in(source: Source, architecture: int) -> tuple[list[str], list[str]]:
    """Their names, and notes on those that have none yet."""
    try:
        check_architecture(architecture)
    except NoCompiler as error:
        raise NoCompiler(f"{error}\nOr name the kernels, and a worker scans them.") from None
    names = plain_kernels(for_target(source, usual_target(architecture)), architecture)
    templates = kernel_names.templates(source)
    notes = []
    if skipped := ", ".join(template.pattern for template in templates if not template.instances):
        notes.append(f"To scan these templates, name them with their arguments: {skipped}")
    if missed := kernel_names.unlisted(source, [*names, *(each.pattern for each in templates)]):
        notes.append(
            "These kernels were not scanned, as an #if turns them off or a macro hides their "
            f"names: {', '.join(f'{file}:{line}' for file, line in missed)}. Use -D, or name them."
        )
    names += (instance for template in templates for instance in template.instances)
    if not names:
        raise InvalidValue("\n".join(notes) or f"{source.file} defines no __global__ function.")
    return list(dict.fromkeys(names)), notes


def scan(
    file: Annotated[Path, typer.Argument(help="CUDA C++ source.")],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KERNEL]...", help="Default: all, with the templates' instances."),
    ] = None,
    define: Annotated[list[str] | None, Option("--define", "-D", metavar="NAME[=VALUE]")] = None,
    undefine: Annotated[
        list[str] | None, Option("--undefine", "-U", metavar="NAME", help="Remove a macro.")
    ] = None,
    include: Annotated[
        list[Path] | None,
        Option("--include-dir", "-I", metavar="FOLDER", help="Where to look for headers."),
    ] = None,
    architecture: Annotated[str | None, Option("--arch", metavar="sm_80")] = None,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Show what kernels need of a GPU, each need with the line that causes it."""

    defines = {item.partition("=")[0]: (*item.split("=", 1), "1")[1] for item in define or ()}
    major, minor = Needs(compute_capability=architecture).compute_capability
    target = 10 * major + minor or None
    options = [f"-U{name}" for name in undefine or ()]
    how = SourceOptions(defines=defines, options=options, include_dirs=include or ())
    found: dict[str, Scan] = {}
    failed: dict[str, list[str]] = {}  # The kernels, by their error.
    with contextlib.ExitStack() as stack:
        say = stack.enter_context(status_line())
        say(f"reading {file.name}")
        notes: list[str] = []
        if not names:  # Host code under an #if may name the templates' instances.
            whole = Source.of(file, "", **how, kept=str)
            names, notes = _kernels_in(whole, target or 90)
        client = None
        if (target or 90) not in binding.architectures():
            with contextlib.suppress(Unreachable):  # Scanning then says what to install.
                client = stack.enter_context(cluster.client())
        for number, name in enumerate(names, 1):
            say(f"compiling {name} ({number} of {len(names)})")
            try:
                found[name] = scan_details(file, name, architecture=target, client=client, **how)
            except CompileError as error:
                failed.setdefault(str(error), []).append(name)
    if found and json:
        print_json({name: _whole(each) for name, each in found.items()})
    elif found:
        print(plain("\n".join(line for item in found.items() for line in _lines(*item))))
    errors = [f"cannot scan {', '.join(kernels)}:\n{error}" for error, kernels in failed.items()]
    if errors:
        raise CompileError("\n".join([*errors, *notes]))
    for note in notes:
        typer.echo(plain(note), err=True)


def _whole(found: Scan) -> object:
    """With the fields that are at their defaults."""
    return msgspec.structs.asdict(found) | {"required": msgspec.structs.asdict(found.required)}
