"""Bugs to put into the product for the length of a test, so as to test the harness."""

from msgspec.structs import replace

from moorage.coordinator.cycle import Coordinator
from moorage.coordinator.decisions import dispatch
from moorage.coordinator.handlers.workers import WorkerHandler
from moorage.coordinator.pools.provisioning import Provisioning
from moorage.core.policy import outcomes
from moorage_protocol.wire import messages as m
from moorage_workers.worker.coordinator_link import CoordinatorLink
from moorage_workers.worker.machine import WorkerMachine


def acknowledging_before_the_commit(patch):
    """Each cycle is committed only when the next begins."""
    begin = Coordinator.begin

    def late(coordinator, now, ms):
        coordinator.ledger.begin(0)
        coordinator.ledger.commit()
        begin(coordinator, now, ms)

    patch.setattr(Coordinator, "begin", late)
    patch.setattr(
        Coordinator,
        "commit",
        lambda coordinator: list(coordinator._connections.flush(coordinator.ledger.head.seq)),
    )


def no_fence(patch):
    """The ending of any attempt at a job is taken for that of its current one."""
    ended = WorkerHandler._ended

    def unfenced(handler, peer, worker, message):
        job = handler._cluster.state.jobs.get(message.job)
        if job and job.phase == "running" and job.attempts[-1].ticket != message.ticket:
            attempt = job.attempts[-1]
            worker, message = attempt.placed.workers[0], replace(message, ticket=attempt.ticket)
        ended(handler, peer, worker, message)

    patch.setattr(WorkerHandler, "_ended", unfenced)


def forgetting_a_result_once_sent(patch):
    flush = CoordinatorLink.flush

    def forgetful(coordinator_link, now):
        frames = flush(coordinator_link, now)
        for _, messages in coordinator_link.connection._unacknowledged:
            for ended in [message for message in messages if isinstance(message, m.Ended)]:
                messages.remove(ended)
                del coordinator_link.held[ended.ticket]
        return frames

    patch.setattr(CoordinatorLink, "flush", forgetful)


def replaying_one_step_too_few(patch):
    restore = dispatch._restore

    def short(*args):
        whole = restore(*args)
        return whole and replace(whole, replay=whole.replay[:-1])

    patch.setattr(dispatch, "_restore", short)


def overlooking_bf16(patch):
    match = outcomes.match
    patch.setattr(
        outcomes, "match", lambda needs, report: match(replace(needs, bf16=False), report)
    )


def starting_beside_a_job_on_its_way_out(patch):
    """The worker trusts the coordinator to have left the device free."""
    started = WorkerMachine.started

    def forgetful(machine, ticket):
        started(machine, ticket)
        machine._line.clear()

    patch.setattr(WorkerMachine, "started", forgetful)


def starting_the_nodes_of_an_earlier_coordinator(monkeypatch):
    build = Provisioning.__init__

    def forgetful(self, *args):
        build(self, *args)
        self._first = 0

    monkeypatch.setattr(Provisioning, "__init__", forgetful)
