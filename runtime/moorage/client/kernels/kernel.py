"""A CUDA kernel, whose launches are jobs."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, Self, Unpack

from msgspec.structs import asdict, replace

from moorage.client.jobs.launch import Launch
from moorage.client.jobs.options import Given, Options
from moorage.client.jobs.submit import Sender
from moorage.client.kernels import arguments
from moorage.client.kernels.arguments import Arguments, Specialization
from moorage.client.kernels.compiler import Compiler, check_not_filled
from moorage.client.kernels.reading import KernelFiles
from moorage_protocol import kernel_jobs
from moorage_protocol.capabilities.device_profile import Axes
from moorage_protocol.capabilities.kernel_program import RESIDENT, Build, Program
from moorage_protocol.capabilities.launch_checks import accepts
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import parse_bytes
from moorage_protocol.kernel_jobs import Order
from moorage_protocol.limits import KIB, MIB
from moorage_protocol.model.views import Explanation
from moorage_protocol.nvrtc.results import Scan
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.record import digest_of
from moorage_protocol.wire import messages as m

Shape = int | tuple[int, ...] | list[int]
_GRID_LIMITS = (65_535, 2**31 - 1)
_MEMORY_STEP = 256 * MIB


def _grid_class(grid: Axes) -> Axes:
    """So that a verdict serves launches of many sizes. Only a grid's first axis may be long."""
    short, long = _GRID_LIMITS
    if grid[0] > long or max(grid[1:]) > short:
        return grid  # Its refusal shows what was asked for.
    return long if grid[0] > short else short, short, short


def _shared_class(dynamic: int, builds: tuple[Build, ...]) -> int:
    """The most that takes no build into another KiB. Devices' limits are whole KiB."""
    room = min(-(build.shared_memory + dynamic) % KIB for build in builds)
    return dynamic and min(dynamic + room, 1 << 53)


@functools.lru_cache(maxsize=256)
def _variant(source: Source, constants: tuple[tuple[str, object], ...]) -> tuple[Source, str]:
    defines = {name: str(value) for name, value in constants} | dict(source.defines)
    variant = replace(source, defines=tuple(defines.items()))
    return variant, digest_of(variant)


@functools.lru_cache(maxsize=256)
def _united(declared: Needs, program: Program, real: bool) -> Needs:
    """What it needs on every target is shown with the declared needs. Builds keep the rest."""
    each = [asdict(build.required) for build in program.builds]
    flags = {need: True for need in each[0] if all(found[need] is True for found in each)}
    return declared.replace(**flags, gpu=True, cuda=declared.cuda or real, kernel=program)


class Kernel:
    """Made by `client.kernel`. The first use of each variant waits for it to be compiled."""

    def __init__(
        self,
        sender: Sender,
        compiler: Compiler,
        files: KernelFiles,
        specialize: Specialization | None,
        keep_initial: Iterable[str],
    ) -> None:
        self.name = files.source.name
        self._sender, self._compiler, self._files = sender, compiler, files
        self._specialization = arguments.read_specialization(specialize or {})
        names = [keep_initial] if isinstance(keep_initial, str) else keep_initial
        self._keep_initial = frozenset(str(name).rpartition("::")[2] for name in names)
        self._senders = functools.lru_cache(maxsize=64)(self._sender_for)

    def options(self, **given: Unpack[Given]) -> Self:
        """This kernel, with other options for its launches."""
        view = copy.copy(self)
        view._sender = self._sender.changed(given)
        return view

    def scan(self, *args: Any, architecture: int | str | None = None) -> Scan:
        """Its needs with their causes. A kernel that is specialized takes a launch's arguments."""
        constants = Arguments.read(args, self._specialization).constants if args else {}
        source, _ = _variant(self._files.source, tuple(constants.items()))
        return self._files.complete(self._compiler.scan(source, architecture))

    def explain(
        self, grid: Shape, block: Shape, /, *args: Any, shared_memory: int | str = 0
    ) -> Explanation:
        """A dry run: which workers could run this launch. Simulated ones take part."""
        needs = self._prepare(grid, block, args, shared_memory, real=False)[0]
        explanation = self._sender.connection.ask(m.GetExplanation(needs=needs)).explanation
        assert explanation
        return explanation

    def launch(
        self, grid: Shape, block: Shape, /, *args: Any, shared_memory: int | str = 0
    ) -> Launch:
        """Its result is a tuple of the array arguments, as they are after the launch.

        The caller's own arrays do not change. Those of a session do, and are not in the result.
        """
        needs, order, found = self._prepare(grid, block, args, shared_memory, real=True)
        session = found.session.id if found.session else ""
        sender = self._senders(self._sender, needs, order.resident, found.session)
        function = kernel_jobs.launch_in if session else kernel_jobs.launch
        assert needs.kernel
        label = needs.kernel.name, needs.kernel.variant
        submit = sender.packer.own(function, order, found.arrays, label=label, session=session)
        launch = sender.send(submit)
        assert isinstance(launch, Launch)
        return launch

    @staticmethod
    def _sender_for(sender: Sender, needs: Needs, resident: str, session: Any) -> Sender:
        if sender.options.resident:
            raise InvalidValue("resident is not an option of a kernel: its variants are resident")
        if not session:
            return sender.changed({"needs": needs, "resident": resident})
        if session._sender.connection is not sender.connection:
            raise InvalidValue("the kernel and the arrays come from different clients")
        own = {option: getattr(sender.options, option) for option in session._STEP_OPTIONS}
        return sender.using(Options(needs=needs.static(), **own))

    def _prepare(
        self, grid: Shape, block: Shape, args: tuple[Any, ...], shared: int | str, real: bool
    ) -> tuple[Needs, Order, Arguments]:
        shape = arguments.axes(grid, "grid"), arguments.axes(block, "block")
        dynamic, options = parse_bytes(shared, "shared_memory"), self._sender.options
        found = Arguments.read(args, self._specialization)
        source, digest = _variant(self._files.source, tuple(found.constants.items()))
        check_not_filled(source, self._files.hidden_fills, self._keep_initial)
        fleet = self._sender.connection.targets()
        builds = self._compiler.builds(source, fleet, options.wait, self._keep_initial)
        matched = zip(found.values, found.types, builds[0].parameters, strict=False)
        for index, (value, given, wanted) in enumerate(matched):
            if isinstance(value, int | float) and accepts(wanted, given):
                kernel_jobs.pack(value, wanted, index)  # Values stay out of the log.
        # Whole steps only, so that nothing that fits is refused.
        memory = sum(a.nbytes for a in found.arrays) // _MEMORY_STEP * _MEMORY_STEP
        name, types = " ".join(self.name.split())[:200], tuple(found.types)
        grids, room = _grid_class(shape[0]), _shared_class(dynamic, builds)
        program = Program(name, digest, builds, grids, shape[1], types, room, memory)
        resident = f"{RESIDENT}{name} {digest[:16]}"
        order = Order(source, resident, *shape, dynamic, tuple(found.values))
        return _united(options.needs, program, real), order, found

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}>"
