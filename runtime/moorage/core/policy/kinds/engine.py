"""The policy for the job that holds an engine's GPUs. See `engine_gangs`."""

from moorage.core.policy.kinds.interface import JobKind
from moorage.core.policy.outcomes import CANCELLED, Decisions, finish
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage_protocol.model.work import Ending, Outcome


class EngineKind(JobKind):
    def attempt_ended(self, cluster: Cluster, cause: int, job: Job, ending: Ending) -> Decisions:
        """It is not tried again. If turns still wait, another takes its place."""
        outcome = Outcome("succeeded" if ending.status == "succeeded" else "failed", ending)
        is_unwanted = job.cancelling or ending.status == "returned"
        return finish(cluster, cause, job.work.id, CANCELLED if is_unwanted else outcome)
