"""Starts a coordinator and workers as processes, starts them again if they crash, and ends them."""

import json
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from moorage.settings import Settings
from moorage.supervisor.liveness import SupervisorHeartbeat, WatchedProcess
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.host.daemon_config import (
    CANNOT_RUN,
    CoordinatorPlan,
    DaemonArgs,
    WorkerPlan,
    command,
)
from moorage_protocol.host.liveness import SYSTEMD_VARIABLES
from moorage_protocol.limits import LAST_CHECKPOINT_SECONDS
from moorage_protocol.model.pools import LABEL, pool_of

log = logging.getLogger("moorage")

COORDINATOR, WORKER = "moorage.coordinator", "moorage_workers.worker"
_STEADY_SECONDS = 10.0


def _visible_gpus() -> list[tuple[str, str]]:
    argv = command("moorage_workers.tools.list_gpus")
    done = subprocess.run(argv, capture_output=True, check=False)
    if done.returncode:
        raise Error(done.stderr.decode(errors="replace").strip())
    found = json.loads(done.stdout)
    for _, label, problem in found:
        if problem:
            log.error("%s gets no worker, since NVML cannot reach it: %s", label, problem)
    return [(uuid, label) for uuid, label, problem in found if not problem]


def plan_workers(settings: Settings, parent: int | None, quiet: bool) -> list[WorkerPlan]:
    """One per visible GPU, else one for the CPU; with `simulate`, only as many as are asked for."""
    base = WorkerPlan(
        str(settings.home.path),
        parent,
        quiet,
        name=settings.worker_name,
        labels=settings.labels,
        memory_limit=settings.memory_limit,
        grace=settings.grace,
        cache_limit=settings.cache_limit,
        output_limit=settings.output_limit,
        run_as=settings.run_as,
        users=settings.users,
        isolation=settings.isolation,
        pass_env=settings.pass_env,
        private=tuple(
            os.path.abspath(path)
            for path in (settings.file, settings.signing_key, settings.shared, settings.key)
            if os.path.isfile(path) or os.path.isdir(path)
        ),
        scratch=settings.scratch and os.path.abspath(settings.scratch),
        environment_limit=settings.environment_limit,
        input_cache_limit=settings.input_cache_limit,
        scratch_limit=settings.scratch_limit,
        max_processes=settings.max_processes,
        suspension=settings.suspension,
        share_engines=settings.share_engines,
        find_engines=settings.find_engines,
        engines=settings.engines,
        engine_patience=settings.engine_patience,
        replica_idle=settings.replica_idle,
    )
    if settings.remote:
        base = replace(
            base, addresses=settings.endpoint.addresses, key=os.path.abspath(settings.key)
        )
    plans = [replace(base, simulate=name, label=f"sim-{name}") for name in settings.simulate]
    count = 0 if settings.workers is None and plans else settings.workers
    if count != 0:
        devices = ([] if settings.cpu else _visible_gpus()) or [("", "cpu")]
        chosen = [devices[index % len(devices)] for index in range(count or len(devices))]
        for device in chosen:
            plans.append(replace(base, gpu=device[0], label=device[1], parts=chosen.count(device)))
    if node := settings.node:
        labels = tuple(sorted({**dict(settings.labels), LABEL: pool_of(node)}.items()))
        plans = [replace(plan, node=node, labels=labels) for plan in plans]
    if infix := settings.name_infix or node:
        plans = [replace(plan, label=f"{infix}-{plan.label}") for plan in plans]
    if settings.worker_name and len(plans) > 1:
        raise InvalidValue(f"a name fits one worker, and this would start {len(plans)}")
    return [replace(plan, on_host=len(plans)) for plan in plans]


@dataclass
class _Member:
    module: str
    plan: DaemonArgs
    process: subprocess.Popen[bytes] | None = None
    started: float = 0.0
    again_at: float | None = 0.0
    crashes: int = 0

    @property
    def role(self) -> str:
        return self.module.rpartition(".")[2]


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        *,
        coordinator: bool,
        quiet: bool,
        heartbeat: SupervisorHeartbeat | None = None,
    ) -> None:
        workers = plan_workers(settings, os.getpid(), quiet)
        self._members = [_Member(WORKER, plan) for plan in workers]
        if coordinator:
            if settings.objects:  # The workers look for it, and may be quicker.
                settings.home.prepare()
                settings.home.bucket.touch(0o600)
            config = settings.coordinator_config(expect=len(workers))
            plan = CoordinatorPlan(str(settings.home.path), os.getpid(), quiet, config)
            self._members.insert(0, _Member(COORDINATOR, plan))
        self._grace, self._heartbeat = settings.grace, heartbeat
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="moorage-supervisor", daemon=True)
        self.problem: str | None = None
        """Why the first process that cannot run says so."""
        self.on_over: Callable[[str], None] = lambda _: None
        """Is told why, if the coordinator, or without one the last worker, ends for good."""
        self.started = False
        """Once its owner no longer calls `check`, problems are logged."""
        self._thread.start()

    def check(self) -> None:
        if self.problem:
            raise Error(self.problem)

    def stop(self) -> None:
        """Workers go first, so that the coordinator records what became of their jobs."""
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                for member in self._members:
                    self._keep_running(member, time.monotonic())
                if self._heartbeat:
                    self._report(self._heartbeat)
                if self._stop.wait(0.05):
                    break
        except Exception as error:
            self.problem = f"cannot start a process: {error}"
            self.on_over(self.problem)
        finally:
            if self._heartbeat:
                self._heartbeat.own.stop(time.monotonic())
            for module in (WORKER, COORDINATOR):
                self._end([m.process for m in self._members if m.process and m.module == module])

    def _report(self, heartbeat: SupervisorHeartbeat) -> None:
        children = [
            WatchedProcess(m.role, m.process.pid if m.process else None, m.started)
            for m in self._members
            if m.again_at is not None
        ]
        heartbeat.look(time.monotonic(), children, ended=len(self._members) - len(children))

    def _keep_running(self, member: _Member, now: float) -> None:
        if member.process is None:
            if member.again_at is not None and now >= member.again_at:
                # In a session of its own, Ctrl-C reaches it only through `stop`.
                member.process = subprocess.Popen(
                    command(member.module, member.plan),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                    # Under `local()` they belong to the user's program, which may be a service.
                    env={k: v for k, v in os.environ.items() if k not in SYSTEMD_VARIABLES},
                )
                member.started = now
            return
        if (status := member.process.poll()) is None:
            return
        said = member.process.communicate()[0].decode(errors="replace").strip()
        member.process = member.again_at = None
        member.crashes = member.crashes + 1 if now - member.started < _STEADY_SECONDS else 1
        role = member.role
        if status > 0 and (status == CANNOT_RUN or member.crashes > 3):
            problem = said or f"the {role} keeps failing; see its output"
            gpus = (m for m in self._members if isinstance(m.plan, WorkerPlan) and m.plan.gpu)
            if isinstance(member.plan, WorkerPlan) and any(m.again_at is not None for m in gpus):
                log.error("%s gets no worker: %s", member.plan.label, problem)
            else:
                log.log(logging.ERROR if self.started else logging.DEBUG, "%s", problem)
                self.problem = self.problem or problem
        elif status:
            log.warning("moorage restarts a %s that ended with status %d", role, status)
            member.again_at = now + min(0.05 * member.crashes, 2.0)
            if isinstance(plan := member.plan, CoordinatorPlan):
                member.plan = replace(plan, config=replace(plan.config, expect=0))
            return
        if member.module == COORDINATOR or all(m.again_at is None for m in self._members):
            self.on_over(self.problem or f"the {role} was stopped")

    def _end(self, processes: list[subprocess.Popen[bytes]]) -> None:
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + 2 * self._grace + LAST_CHECKPOINT_SECONDS + 15
        for process in processes:
            try:
                process.communicate(timeout=max(deadline - time.monotonic(), 0.1))
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
