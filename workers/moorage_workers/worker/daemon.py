"""The worker as a process: its name, report, socket and clock around an `Executor`."""

import contextlib
import gc
import itertools
import logging
import math
import os
import platform
import re
import signal
import socket
import sys
import time

import msgspec
import trio
import zmq

from moorage_protocol.capabilities.worker_report import Device, Report
from moorage_protocol.errors import ConnectionRefused, Error
from moorage_protocol.format.units import show_bytes
from moorage_protocol.host.daemon_config import WorkerPlan, allow_many_files
from moorage_protocol.host.liveness import Heartbeat
from moorage_protocol.host.resources import host_resources
from moorage_protocol.host.state_dir import Home, lock_owner, take_lock
from moorage_protocol.ids import new_id
from moorage_protocol.limits import PROTOCOL
from moorage_protocol.model.events import Offer
from moorage_protocol.model.explanations import model_text
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.peer_sockets import PeerSocket, open_socket
from moorage_protocol.transport.sockets import Socket
from moorage_protocol.transport.trio_poller import TrioPoller, until_told_to_stop
from moorage_protocol.wire import frames
from moorage_protocol.wire import messages as m
from moorage_workers.ipc.engine_messages import Outside
from moorage_workers.isolation import levels
from moorage_workers.isolation.sandboxes import Sandboxes
from moorage_workers.isolation.spawn import Children
from moorage_workers.worker import images
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.coordinator_link import CoordinatorLink
from moorage_workers.worker.device import find_engines, free_memory, software
from moorage_workers.worker.device.activity import device_files
from moorage_workers.worker.device.alarms import Alarms
from moorage_workers.worker.device.nvml import DiscoveryError, memory_use
from moorage_workers.worker.device.reprobe import DeviceCheck
from moorage_workers.worker.device.run_probes import probe, recall_or_prove
from moorage_workers.worker.drivers.registry import drivers_of
from moorage_workers.worker.drivers.runner_pool import RunnerPool
from moorage_workers.worker.entering.channels import Channels
from moorage_workers.worker.environment_builds import can_build
from moorage_workers.worker.executor import Executor
from moorage_workers.worker.job_processes import JobProcesses
from moorage_workers.worker.limits.watchdog import Watchdog
from moorage_workers.worker.purging import Purger
from moorage_workers.worker.requests.credentials import Credentials
from moorage_workers.worker.requests.server import RequestServer
from moorage_workers.worker.starting import announced
from moorage_workers.worker.suspension.attempts import AttemptSuspender
from moorage_workers.worker.suspension.engines import EngineSuspender
from moorage_workers.worker.suspension.gpu import Gpu
from moorage_workers.worker.suspension.probe import probe_suspension
from moorage_workers.worker.transfer.local_store import LocalStore, open_local_store
from moorage_workers.worker.transfer.staging import TransferStaging

log = logging.getLogger("moorage")

_REVIEW_SECONDS, _ACTIVITY_SECONDS = 1.0, 1.9


def _claim_name(home: Home, plan: WorkerPlan, host: str, incarnation: str) -> str:
    """The first free name, so that a worker's successor gets the same one."""
    if plan.name:
        if not take_lock(home.worker_lock(plan.name), incarnation):
            raise Error(f"a worker named {plan.name} is already running. Choose another --name.")
        return plan.name
    stem = re.sub(r"[^\w.-]", "-", f"{host.partition('.')[0]}-{plan.label}")
    if plan.gpu:
        names = (f"{stem}.{n}" if n else stem for n in itertools.count())
    else:
        names = (f"{stem}-{n}" if plan.simulate else f"{stem}{n}" for n in itertools.count())
    return next(name for name in names if take_lock(home.worker_lock(name), incarnation))


def _prove_isolation(sandboxes: Sandboxes, plan: WorkerPlan, device: Device) -> None:
    gpu = "" if device.simulated else plan.gpu
    problems = [f"{level}: {why}" for level, why in levels.tried(sandboxes, plan, gpu) if why]
    if gpu.startswith("GPU-"):
        levels.try_gpu_numbers(sandboxes, gpu)
    if problems and sandboxes.level == "none":
        text = "jobs are not isolated here, so only the cluster's owner's are taken (%s)"
        log.warning(text, "; ".join(problems))
    if sandboxes.level == "landlock":
        text = "under Landlock, jobs that come with a key can make nothing directly in: %s"
        log.info(text, ", ".join(sandboxes.closed_to_guests()))


class _Worker:
    def __init__(self, plan: WorkerPlan, endpoint: Endpoint, incarnation: str) -> None:
        self._plan, self._endpoint = plan, endpoint
        self._home = home = endpoint.home
        self._sandboxes = sandboxes = Sandboxes(plan, home)
        device = probe(plan.gpu, plan.simulate)
        if plan.gpu:
            sandboxes.device_files = device_files()
        _prove_isolation(sandboxes, plan, device)
        self._total = device.memory
        if plan.memory_limit > device.memory:
            raise Error(
                f"the memory limit is {show_bytes(plan.memory_limit)}, but the {device.model} has "
                f"{show_bytes(device.memory)}"
            )
        if device.exclusive and plan.parts > 1:
            raise Error(f"{plan.label} is in exclusive-process mode, so it takes only one worker")
        limit = plan.memory_limit or device.memory // plan.parts
        proof = recall_or_prove(plan.gpu, device)
        if proof.failures:
            log.warning("some mechanisms of text generation are not offered: %s", proof.failures)
        self._gpu = Gpu(plan.gpu, device.memory) if plan.gpu and not device.simulated else None
        if no_suspension := plan.suspension and probe_suspension(sandboxes, self._gpu):
            log.warning("suspension is not offered: %s", no_suspension)
        # Their probe, and the reader of their turns, need what the native engine does.
        engines = find_engines.find(plan, device) if proof.installed else []
        self._outside = {
            (offer.name, offer.format): Outside(
                settings, offer.mechanisms.prompt_cache, self._total
            )
            for settings, offer in engines
        }
        self._software = self._settling = software.fingerprint()
        profile = device.profile
        if proof.collectives:
            profile = msgspec.structs.replace(profile, supports_distributed_collectives=True)
        self._report = Report(
            msgspec.structs.replace(
                device, profile=profile, memory=limit, mechanisms=proof.mechanisms
            ),
            platform.python_version(),
            software.installed_packages(),
            plan.labels,
            *host_resources(),
            proof.targets,
            protocol=PROTOCOL,
            isolation=sandboxes.level,
            builds_environments=can_build(),
            runs_images=not images.problem(sandboxes, "" if device.simulated else plan.gpu),
            suspends=plan.suspension and not no_suspension,
            engines=tuple(offer for _, offer in engines),
            separates_tenants=bool(plan.users) or not plan.share_engines,
            owner_only=sandboxes.level == "none" and plan.isolation == "auto",
        )
        host = socket.gethostname()
        self._offer = Offer(
            name=_claim_name(home, plan, host, incarnation),
            incarnation=incarnation,
            host=host,
            pid=os.getpid(),
            report="",
            available=free_memory.available(memory_use(plan.gpu), self._total, limit)
            if plan.gpu
            else limit,
            gpu=plan.gpu,
            gpu_memory=self._total if plan.gpu and (plan.memory_limit or plan.parts > 1) else 0,
            node=plan.node,
        )
        self._uses_folder = self._endpoint.uses_folder
        self._link = CoordinatorLink(
            self._offer, self._report, plan.output_limit, home.spill, self._uses_folder
        )
        self._poller = TrioPoller()
        self._heartbeat = Heartbeat(home, f"worker-{self._offer.name}")
        self._staging: TransferStaging | None = None
        self._activity_at = 0.0
        self._leaving = self._is_joined = self._has_warned = False

    def run(self, context: zmq.Context[Socket]) -> None:
        with (
            open_local_store(self._endpoint, self._offer.name, self._uses_folder) as local_store,
            contextlib.closing(self._sandboxes.scratch),
        ):
            trio.run(self._run, context, local_store)

    async def _run(self, context: zmq.Context[Socket], local_store: LocalStore) -> None:
        offer, plan, device = self._offer, self._plan, self._report.device
        endpoint = self._endpoint
        peer_socket = open_socket(context, endpoint, frames.WORKER + offer.incarnation.encode())
        self._poller.add_source(peer_socket.descriptor, peer_socket.has_input)
        log.info("worker %s offers: %s", offer.name, model_text(device.model, device.simulated))
        if endpoint.key:
            log.info("worker %s looks for the coordinator %s", offer.name, endpoint)
        elif self._is_alone() and not plan.parent:
            log.warning("waiting for a coordinator %s", endpoint)
        async with trio.open_nursery() as nursery:
            children = Children(nursery, self._poller, offer.incarnation, plan.grace)
            worker = WorkerContext(
                offer.name,
                offer.host,
                plan,
                device,
                self._home,
                local_store.files,
                children,
                self._sandboxes,
                JobProcesses(children, self._sandboxes, local_store.files),
                self._link,
                self._report.cpus,
                self._report.host_memory,
                endpoint.addresses,
                self._outside,
            )
            self._watchdog, self._credentials = Watchdog(worker), Credentials(worker)
            RequestServer(worker, self._credentials)
            self._pool = RunnerPool(worker, offer.available)
            suspender = AttemptSuspender(worker, self._pool, self._gpu)
            if self._report.suspends:
                engines = EngineSuspender(worker, self._pool, self._gpu)
                self._pool.suspend_engine, self._pool.resume_engine = (
                    engines.suspend,
                    engines.resume,
                )
            drivers = drivers_of(worker, self._pool)
            executor = Executor(self._link, drivers, suspender, worker.unstartable)
            device_check = (
                DeviceCheck(worker, Alarms(plan.gpu).problem) if plan.gpu else DeviceCheck(worker)
            )
            self._link.on_ended = device_check.note
            if local_store.transport:
                self._staging = TransferStaging(
                    worker,
                    local_store.transport,
                    lambda order: executor.take(order, time.monotonic()),
                )
            self._purger = Purger(worker, executor.drivers, self._drop_unused_files)
            self._link.on_erasure = self._purger.take
            self._channels = Channels(worker)
            self._link.on_relay = self._channels.take
            nursery.start_soon(self._await_signal, executor)
            try:
                await self._serve(peer_socket, executor, children, device_check)
            except ConnectionRefused as refusal:
                raise Error(f"the coordinator rejected worker {offer.name}: {refusal}") from None
            finally:
                if self._staging:
                    self._staging.close()
                children.close()
            nursery.cancel_scope.cancel()

    def _drop_unused_files(self) -> bool:
        return not self._staging or self._staging.purge()

    def _is_alone(self) -> bool:
        return not self._endpoint.key and lock_owner(self._home.coordinator_lock) is None

    async def _await_signal(self, executor: Executor) -> None:
        await until_told_to_stop(self._plan.parent)
        self._leaving = True
        self._heartbeat.stop(time.monotonic())
        executor.leave()
        if self._staging:
            self._staging.hand_back_all()
        self._poller.wake()

    async def _serve(
        self,
        peer_socket: PeerSocket,
        executor: Executor,
        children: Children,
        device_check: DeviceCheck,
    ) -> None:
        link, staging, pool, review_at = self._link, self._staging, self._pool, 0.0
        while True:
            while (received := peer_socket.receive()) is not None:
                if orders := link.receive(received):
                    self._poller.expect()
                now = time.monotonic()
                for order in orders:
                    if isinstance(order, m.Prefetch):
                        if staging and not self._leaving:
                            staging.prefetch(order)
                    elif staging and not self._leaving and not isinstance(order, m.Preload):
                        staging.take(order)
                    else:
                        executor.take(order, now)
            now = time.monotonic()
            self._heartbeat.beat(now, "ready" if link.connection.is_answered(now) else "waiting")
            if now >= review_at:
                review_at = now + _REVIEW_SECONDS
                self._review(executor, children, now)
                self._warn_if_turned_away(peer_socket)
            if self._leaving:
                link.release_endings("")
            else:
                device_check.advance(now)
            pool.is_probed = device_check.is_probing
            self._stop_overruns(executor)
            self._credentials.advance()
            self._purger.advance(now)
            due = executor.advance(now)
            self._channels.advance(now)
            link.memory(m.Memory(pool.available, pool.residents()))
            if executor.has_wound_down:
                if executor.say_goodbye(now, bool(staging and staging.uploads)) or self._is_alone():
                    return
                due = now + 0.05
            for frame in link.flush(now):
                peer_socket.send(frame)
            if 0 < (pause := min([driver.gathering() for driver in executor.drivers])) < math.inf:
                time.sleep(pause)  # noqa: ASYNC251
            await self._poller.wait(min(due, review_at, link.connection.due) - now)

    def _stop_overruns(self, executor: Executor) -> None:
        while self._watchdog.overruns:
            process, attempt = self._watchdog.overruns.popleft()
            executor.stop_overrun(attempt.dispatch.ticket)
            if process.child and process.current() is attempt:
                process.child.kill()

    def _report_activity(self, now: float) -> None:
        is_due = now >= self._activity_at and self._link.connection.is_answered(now)
        if is_due and (activities := tuple(self._watchdog.activities(now))):
            self._activity_at = now + _ACTIVITY_SECONDS
            self._link.connection.send(m.Activities(activities))

    def _warn_if_turned_away(self, peer_socket: PeerSocket) -> None:
        self._has_warned |= self._is_joined  # Then its key is right.
        if peer_socket.was_turned_away and not self._has_warned:
            self._has_warned = True
            log.warning(
                "something %s hangs up: is the key file from another cluster?", self._endpoint
            )

    def _review(self, executor: Executor, children: Children, now: float) -> None:
        for driver in executor.drivers:
            driver.tidy(now)
        children.tidy()
        self._report_activity(now)
        if self._staging:
            self._staging.tidy()
        if self._endpoint.key and self._is_joined != self._link.connection.is_answered(now):
            self._is_joined = not self._is_joined
            doing = "has joined" if self._is_joined else "has lost, and waits for,"
            log.info("worker %s %s the coordinator %s", self._offer.name, doing, self._endpoint)
        if gpu := self._plan.gpu:
            with contextlib.suppress(DiscoveryError):  # If the GPU is lost, its alarms say so.
                free_memory.review(
                    gpu, self._total, self._report.device.memory, self._pool, children.pids
                )
        current, before = software.fingerprint(), self._settling
        self._settling = current
        if current == before != self._software:  # An installation has come to rest.
            self._software, packages = current, software.installed_packages()
            if packages != self._report.packages and not self._leaving:
                self._report = msgspec.structs.replace(self._report, packages=packages)
                self._link.change_report(self._report)
                self._pool.retire()


def serve(plan: WorkerPlan) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # Unwinding ends a probe that is running.
        signal.signal(number, lambda *_: sys.exit(0))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no child can be waited for.
    allow_many_files()
    endpoint = Endpoint.of(plan.dir, plan.key, plan.addresses)
    endpoint.home.prepare()
    context: zmq.Context[Socket] = zmq.Context()
    try:
        with announced(context, endpoint, incarnation := new_id(), bool(plan.parent)):
            worker = _Worker(plan, endpoint, incarnation)
        gc.freeze()
        gc.set_threshold(20_000)  # A range makes hundreds of objects, none in a cycle.
        worker.run(context)
    except DiscoveryError as error:
        raise Error(str(error)) from None
    finally:
        context.destroy()
