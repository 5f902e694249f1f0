"""Calling one job's function, and leaving the runner fit for the next."""

import functools
import mmap
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from moorage_protocol import codec
from moorage_protocol.context import Context, Current
from moorage_protocol.errors import Error, PayloadError
from moorage_protocol.limits import INLINE_PAYLOAD, MIB
from moorage_protocol.model.environments import missing_venv
from moorage_protocol.model.process_spec import REUSABLE, decode_launch
from moorage_protocol.model.work import Ending, Ref, Status
from moorage_protocol.payloads import payload_store
from moorage_protocol.payloads.payload_store import Part, error_text
from moorage_protocol.record import Record
from moorage_protocol.wire.messages import Replay
from moorage_workers.ipc.masking import masked, masked_pickle
from moorage_workers.ipc.runner_files import RunnerFiles
from moorage_workers.ipc.runner_messages import GangPosition, Imported, Loading, Result, Run, Setup
from moorage_workers.runner.errors import Halt
from moorage_workers.runner.generators import items_of
from moorage_workers.runner.gpu_cleanup import DeviceHygiene
from moorage_workers.runner.import_path import OutdatedModule
from moorage_workers.runner.resident_cache import Residents
from moorage_workers.runner.reuse import Reuse
from moorage_workers.runner.script import Script

if TYPE_CHECKING:
    from moorage_workers.runner.kernels import Launcher

_LEAK = 256 * MIB
_SPARE = 8 * MIB


@functools.lru_cache(maxsize=1)
def _client_of(launch: bytes) -> bytes:
    return decode_launch(launch).client


def _in_new_loop(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


class Caller:
    def __init__(
        self, setup: Setup, tell: Callable[[Record], None], inputs: dict[int, mmap.mmap]
    ) -> None:
        self._setup, self._tell, self._inputs = setup, tell, inputs
        self._raised: type = object
        self.files = RunnerFiles(setup.folders)
        self._position = setup.position or GangPosition(0, 1, 0)
        self._device = DeviceHygiene(self._position.device) if setup.gpu else None
        self.reuse = Reuse(setup, lambda modules: tell(Imported(tuple(modules))))
        self._residents = Residents(self._device, self.reuse, lambda: tell(Loading()))
        self._surroundings = self.reuse.surroundings
        self._own_main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        sys.modules["__mp_main__"] = sys.modules["__main__"]
        self._script = Script(sys.modules["__main__"])
        self._reused = functools.lru_cache(maxsize=64)(pickle.loads)
        self._context = functools.lru_cache(maxsize=1)(self._describe)
        self._operations: object = None
        self._launcher: Launcher | None = None
        Current.launch = self._launch
        self.run_coroutine: Callable[[Any], Any] = _in_new_loop
        self._pid = os.getpid()
        self._checked: set[str] = set()

    def set_context(self, job: str, attempt: int, restarts: int = 0) -> None:
        Current.context = functools.partial(self._context, job, attempt, restarts)

    def _describe(self, job: str, attempt: int, restarts: int) -> Context:
        setup = self._setup
        return Context(
            job,
            attempt,
            setup.worker,
            setup.profile,
            setup.gpu,
            setup.simulated,
            self._residents.get,
            self._grouped,
            self._position.rank,
            self._position.world_size,
            self._position.device,
            restarts,
        )

    def _grouped(self) -> Any:
        from moorage_workers.inference.native.moe_ops import GroupedOperations

        self._operations = self._operations or GroupedOperations(self._setup.gpu)
        return self._operations

    def _launch(self, *order: Any) -> tuple[Any, ...]:
        if self._launcher is None:
            if not self._setup.target:
                raise Halt("unstartable", "a kernel needs a real GPU")
            from moorage_workers.runner.kernels import Launcher

            cache = Path(os.fsdecode(self._setup.folders.kernels))
            self._launcher = Launcher(self._setup.target, cache)
        return self._launcher.launch(*order)

    def call(self, run: Run, has_next: Callable[[], bool]) -> Result:
        """Run a function job. Raises `OutdatedModule`."""
        if self._setup.position:  # Its variables and its process group suit no other job.
            result = self.perform(run, lambda: self._as_rank(run))
            return Result(result.ending, result.data, spent=True)
        result = self.perform(run, lambda: self._value_of(run), has_next)
        residents, launch = self._residents, self._surroundings.launch
        self._script.clear()
        sizes = residents.sizes()
        is_fit = self.reuse.after_job(residents.processes() if sizes else (), bool(sizes))
        spent = result.spent or not is_fit or not (launch and launch.is_shared)
        if self._device and not spent:
            # Pools round up and fragment, so resident objects hold somewhat more than their size.
            held = self._device.release(residents.size, _SPARE, keep_pinned=has_next())
            spent = held > 1.25 * residents.size + _LEAK
        kept = sizes + (self._launcher.residents() if self._launcher else ())
        return replace(result, residents=kept, spent=spent) if kept or spent else result

    def _value_of(self, run: Run) -> Any:
        value = self.invoke(*self.load(run, run))
        if type(value) not in (GeneratorType, AsyncGeneratorType):
            return value
        # The ranks of a gang share one output, which is kept as lines.
        tell = (lambda _: None) if self._setup.position else self._tell
        return self.invoke(items_of, (value, tell, self.run_coroutine), {})

    def _as_rank(self, run: Run) -> Any:
        # Before the arguments are loaded, so that arrays among them arrive on the rank's device.
        if self._device and self._position.device and (error := self._device.make_current()):
            raise Halt("unstartable", f"rank {self._position.rank} cannot use its GPU: {error}")
        value = self._value_of(run)
        return None if self._position.rank else value

    def perform(
        self, run: Run, body: Callable[[], Any], has_next: Callable[[], bool] = lambda: False
    ) -> Result:
        """Store what `body` returns or raises, once the device has finished its work.

        If another job waits, the worker is left to hash and sync a large result.
        """
        began, self._raised = time.perf_counter_ns(), PayloadError
        self.set_context(run.job, run.attempt, run.restarts)
        self._residents.begin(run.budget, run.resident)
        status, parts, code = self._attempt(body)
        while Current.at_end and run.action == "run":
            Current.at_end.pop()()
        if (secrets := self._setup.secrets) and status != "succeeded" and parts:
            text, *pickles = map(bytes, parts)
            parts = [masked(text, secrets), *(masked_pickle(each, secrets) for each in pickles)]
        detail, spent = f"status {code}" if status == "exited" else "", False
        nanos = 0
        if self._launcher and (report := self._launcher.take_report())[0] and run.action != "open":
            nanos, detail = report
        if self._device and (fault := self._device.synchronize()):
            parts = parts[:1] if status == "raised" else []
            status, detail, spent = "device_fault", fault, True
        draft = ""
        try:
            if status == "succeeded" and sum(map(len, parts)) > INLINE_PAYLOAD and has_next():
                draft = self.files.draft(parts)
            ref, data = self.files.store(parts) if parts and not draft else (None, None)
        except PayloadError as error:
            status, (ref, data) = "raised", self.files.store(codec.dump_error(error))
        micros = (time.perf_counter_ns() - began) // 1000
        ending = Ending(status, micros, ref, code, detail, "", None, nanos)
        if run.retry_on and status == "raised":
            is_listed = any(kind.__name__ in run.retry_on for kind in self._raised.__mro__)
            ending = replace(ending, is_listed=is_listed)
        return Result(ending, data, (), spent, draft=draft)

    def _attempt(self, body: Callable[[], Any]) -> tuple[Status, list[Part], int]:
        try:
            value = body()
            try:
                return "succeeded", codec.dumps(value), 0
            except Exception as error:
                error.add_note(f"The job ran, but its {type(value).__name__} cannot be pickled.")
                raise
        except Halt as halt:
            return halt.status, [error_text(f"on {self._setup.host}: {halt.text}")], 0
        except OutdatedModule:
            raise
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return "exited", [], (stop.code or 0) % 256
            return "exited", [error_text(str(stop.code))], 1
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and (hint := self._why_other_python()):
                error.add_note(hint)
            trace, self._raised = error.__traceback__, type(error)
            while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
                trace = error.__traceback__ = trace.tb_next
            # KeyboardInterrupt and its like would stop the client if they came back as they are.
            parts = codec.dump_error(error)[: None if isinstance(error, Exception) else 1]
            return "raised", parts, 0

    def _why_other_python(self) -> str:
        venv = os.fsdecode(launch.venv) if (launch := self._surroundings.launch) else ""
        return missing_venv(venv) if venv not in ("", sys.prefix) else ""

    def invoke(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A child that the job forks ends here, with the status that a script's would."""
        try:
            value = function(*args, **kwargs)
            if isinstance(value, CoroutineType):
                value = self.run_coroutine(value)
        except BaseException as error:
            if os.getpid() == self._pid:
                raise
            code = error.code if isinstance(error, SystemExit) else error
            if not isinstance(code, int | None):
                traceback.print_exception(error)
                code = 1
            os._exit(code or 0)
        if os.getpid() != self._pid:
            os._exit(0)
        return value

    def read_input(self, ref: Ref, data: bytes | None, launching: Run | None) -> list[memoryview]:
        """Its parts. With `launching`, first go to where its launch says."""
        try:
            if launching and launching.inode in self._inputs:
                parts = payload_store.split(self._inputs.pop(launching.inode))
            elif launching and launching.action == "run" and data is None:
                self.files.check(ref, mapped := self.files.map(ref))
                parts = payload_store.split(mapped)
            else:
                parts = self.files.load(ref, data)
            if launching:
                self._surroundings.enter(parts[0], launching)
                self._residents.client = _client_of(bytes(parts[0]))
        except Error as error:
            raise Halt("unstartable", str(error)) from None
        return parts

    def load(self, run: Run | Replay, launching: Run | None = None) -> tuple[Any, Any, Any]:
        """The function, its arguments and its keywords."""
        _, reusable, pickled, *arguments = self.read_input(run.input, run.data, launching)
        resolved: dict[str | Ref, Any] = {}

        def resolve(target: str | Ref) -> Any:
            if target not in resolved:
                resolved[target] = self._follow(target, run)
            return resolved[target]

        token = codec.resolver.set(resolve)
        try:
            unpickle = self._reused if reusable == REUSABLE else pickle.loads
            function = unpickle(bytes(pickled))
            self._script.function = function
            return function, *codec.loads(arguments)
        except ImportError as error:
            raise Halt(
                "unstartable",
                f"{error}. Install it for {sys.executable} there or name it in requirements=[...], "
                "or if it is your own code, send it along with options(code=[...]). "
                f"{self._why_other_python()}".rstrip(),
            ) from None
        finally:
            codec.resolver.reset(token)

    def _follow(self, target: str | Ref, run: Run | Replay) -> Any:
        if isinstance(target, str):
            dependency = next(other for other in run.dependencies if other.job == target)
            if dependency.result is None:  # A command, which succeeded.
                return 0
            if dependency.data is not None:
                return codec.loads(self.files.load(dependency.result, dependency.data))
            target = dependency.result
        return codec.loads(payload_store.split(self._map(target)))

    def _map(self, ref: Ref) -> mmap.mmap:
        """Each job gets its own mapping, so what it writes to an array stays its own."""
        mapped = self.files.map(ref)
        if ref.digest not in self._checked:
            self.files.check(ref, mapped)
            self._checked.add(ref.digest)
        return mapped
