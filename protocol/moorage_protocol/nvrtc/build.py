"""Compiles a kernel for one architecture, and scans what came of it."""

import re

from msgspec.structs import replace

from moorage_protocol.nvrtc import binding, kernel_names, kernel_parameters, ptx_needs
from moorage_protocol.nvrtc.cache import KernelCache
from moorage_protocol.nvrtc.compile import check_architecture, no_such_kernel, translate
from moorage_protocol.nvrtc.errors import CompileError
from moorage_protocol.nvrtc.host_variables import set_by_host
from moorage_protocol.nvrtc.ptx import Module, SourceLine
from moorage_protocol.nvrtc.results import Binary
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.nvrtc.tokens import without_comments


def build(source: Source, architecture: int, cache: KernelCache | None = None) -> Binary:
    """Compiles for `sm_<architecture>`. Raises CompileError or NoCompiler."""
    check_architecture(architecture)
    outcome = cache.get(source, architecture) if cache else None
    if outcome is None:
        try:
            outcome = _compile(source, architecture)
        except CompileError as error:
            outcome = error
        if cache:
            cache.put(source, architecture, outcome)
    if isinstance(outcome, CompileError):
        raise outcome
    return outcome


def _compile(source: Source, architecture: int) -> Binary:
    target = f"sm_{architecture}"
    if not source.name:
        raise no_such_kernel(source, target)
    address = kernel_names.address(source.name)
    names = [address, kernel_parameters.expression(address)]
    output, linking, _ = translate(source, target, names)
    entry, parameters = output.lowered[0], kernel_parameters.parameters(output.lowered[1])
    module = Module(output.ptx, source.files)
    if entry not in module.functions or not module.functions[entry].body:
        raise no_such_kernel(source, target, "it is declared, but not defined")
    shown = "bf16" in ptx_needs.flags_of(module, entry) or any("bf" in p.type for p in parameters)
    emulated = [] if shown else _emulated_bf16(source, architecture)
    scan = ptx_needs.assess(source, module, entry, parameters, output.log, architecture, emulated)
    scan = replace(scan, set_by_host=set_by_host(source, module, entry))
    return Binary(output.cubin, entry, scan, linking, compiled=True)


def _emulated_bf16(source: Source, architecture: int) -> list[SourceLine]:
    """Where the kernel runs cuda_bf16's code, which may be plain integer arithmetic.

    NVRTC links that code in without line numbers. Compiling the header's copy instead has them,
    but takes half a second more, so this is a second compile for the few kernels in doubt.
    """
    words = [*source.files.values(), *map(" ".join, source.defines), *source.options, source.name]
    if not any(re.search(r"bfloat16", without_comments(text)) for text in words):
        return []
    inline = "-D__FORCE_INCLUDE_CUDA_BF16_HPP_FROM_BF16_H__"
    names = [kernel_names.address(source.name)]
    output = translate(source, f"compute_{architecture}", names, inline).output
    library = {f"{folder}/cuda_bf16.hpp" for folder in binding.include_folders()}
    module = Module(output.ptx, {*source.files, *library})
    stacks = (stack for _, stack in module.instructions(module.reach(output.lowered[0])))
    inside = (stack for stack in stacks if any(place.file in library for place in stack))
    return [p for stack in inside for p in [q for q in stack if q.file not in library][:1]]
