"""Compiling a variant for each kind of GPU in the fleet: here if NVRTC can, else on a worker."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from moorage.client.jobs.options import Options
from moorage.client.jobs.submit import Sender
from moorage.errors import Unsatisfiable
from moorage_protocol import kernel_jobs, limits
from moorage_protocol.capabilities import gpu_catalog
from moorage_protocol.capabilities.kernel_program import Build, Target, target_of
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.kernel_jobs import for_target
from moorage_protocol.nvrtc import binding
from moorage_protocol.nvrtc.cache import KernelCache
from moorage_protocol.nvrtc.errors import CompileError, NoCompiler
from moorage_protocol.nvrtc.results import HostVariable, Scan
from moorage_protocol.nvrtc.source import Source

_REFERENCE = 90


@functools.cache
def usual_target(architecture: int = _REFERENCE) -> Target:
    """What a card of that architecture is expected to report."""
    cards = sorted(
        (target_of(gpu_catalog.simulated_device(name)) for name in gpu_catalog.GPU_NAMES),
        key=lambda target: target.architecture,
    )
    nearest = [cards[0], *(card for card in cards if card.architecture <= architecture)][-1]
    return replace(nearest, architecture=architecture)


def _read_architecture(given: object) -> int:
    try:
        return Needs(compile_targets=[given]).compile_targets[0]
    except InvalidValue:
        raise InvalidValue(f"architecture: {given!r} is not one such as 80 or 'sm_80'") from None


def _build(target: Target, scan: Scan, problem: str = "") -> Build:
    return Build(
        target,
        scan.required,
        tuple(f"{p.size} bytes" if p.type == "struct" else p.type for p in scan.parameters),
        scan.shared_memory,
        scan.max_threads,
        scan.required_block,
        scan.lowest_architecture,
        problem,
    )


def check_not_filled(
    source: Source, fills: Iterable[HostVariable], allowed: frozenset[str]
) -> None:
    if refused := [*{each.name: each for each in fills if each.name not in allowed}.values()]:
        errors = "".join(
            f"{each.file}({each.line}): error: the kernel uses {each.name}, which this host code "
            "or other kernel may fill, and a launch runs neither.\n"
            for each in refused
        )
        raise CompileError(
            f"{errors}Pass that data as an argument. If the initial value is right, give "
            f"keep_initial={[each.name for each in refused]}.",
            refused[0].line if refused[0].file == source.file else 0,
        )


class Compiler:
    def __init__(self, sender: Sender | None) -> None:
        """Without a sender it has no cluster, so no worker and no cache on disk."""
        self._sender = sender
        self._cache: KernelCache | None = None
        if sender:
            self._cache = KernelCache(sender.connection.home.kernels, limits.KERNEL_CACHE)
        self._scanned = functools.lru_cache(maxsize=1024)(self._scan_for)
        self.builds = functools.lru_cache(maxsize=256)(self._builds)

    def scan(self, source: Source, architecture: int | str | None = None) -> Scan:
        """For one architecture; or for a modern one, and then with the lowest that will do."""
        if architecture is None:
            return self._scan(for_target(source, usual_target()), None)
        return self._scan_for(source, usual_target(_read_architecture(architecture)))

    def _scan(self, source: Source, architecture: int | None) -> Scan:
        from moorage_protocol.nvrtc import scanning  # It would slow the start of every command.

        known = binding.architectures()
        if not self._sender or (known and architecture in (None, *known)):
            return scanning.scan(source, architecture, self._cache)
        wanted = Needs(gpu=False, cpus=1, compile_targets=[architecture or _REFERENCE])
        sender = self._sender.using(Options(needs=wanted, name="scan", own_code=True))
        submit = sender.packer.own(kernel_jobs.scan, source, architecture)
        try:
            found: Scan = sender.send(submit).result()
        except Unsatisfiable:
            raise NoCompiler(
                f"neither this client nor a worker can compile for sm_{architecture or _REFERENCE}"
                ". Install moorage[scan] on one of them."
            ) from None
        return found

    def _scan_for(self, source: Source, target: Target) -> Scan:
        return self._scan(for_target(source, target), target.architecture)

    def _attempt(self, source: Source, target: Target) -> Scan | str:
        """Or why there is no build. The log is told no more of an error than its line."""
        try:
            return self._scanned(source, target)
        except CompileError as error:
            return f"a compile error at line {error.line}" if error.line else "a compile error"
        except NoCompiler:
            return "no compiler for it"

    def _builds(
        self, source: Source, fleet: tuple[Target, ...], wait: bool, keep_initial: frozenset[str]
    ) -> tuple[Build, ...]:
        """With `wait`, also for the GPUs that may yet join. Raises if it compiles for nothing."""
        expected = (binding.architectures() or gpu_catalog.ARCHITECTURES) if wait else ()
        targets = [*fleet, *(usual_target(a) for a in expected if a in gpu_catalog.ARCHITECTURES)]
        targets = list(dict.fromkeys(targets or [usual_target()]))
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            outcomes = list(threads.map(functools.partial(self._attempt, source), targets))
        scans = [outcome for outcome in outcomes if isinstance(outcome, Scan)]
        check_not_filled(source, (v for scan in scans for v in scan.set_by_host), keep_initial)
        if len(scans) < len(outcomes):
            try:
                scans.insert(0, self.scan(source))
            except (CompileError, NoCompiler):
                if not scans:
                    raise
        return tuple(
            _build(target, found) if isinstance(found, Scan) else _build(target, scans[0], found)
            for target, found in zip(targets, outcomes, strict=True)
        )
