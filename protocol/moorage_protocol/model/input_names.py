"""What the log calls the files in a worker's cache.

A result goes by the job that made it and not by its digest, since that is all that a dependent's
submission says of it. The names only steer placement: no file is ever found or read by one.
"""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from moorage_protocol.model.work import Ref, Work

InputName = Annotated[str, Meta(max_length=400)]
FromJobs = Iterable[tuple[str, Ref]]


def _of_payload(tenant: str, ref: Ref) -> str:
    return f"{tenant}/{ref.digest[:16]}"


def of_result(tenant: str, job: str) -> str:
    return f"{tenant}/{job}/result"


def of_outputs(tenant: str, job: str) -> str:
    return f"{tenant}/{job}/outputs"


def results_read(work: Work) -> tuple[str, ...]:
    return work.after[work.unread :] if work.traits.takes_results else ()


def of_work(work: Work) -> set[str]:
    """All that it reads but its code, which every worker soon has."""
    tenant = work.tenant
    return {
        *(_of_payload(tenant, ref) for ref in (work.input, *work.uses)),
        *(of_result(tenant, job) for job in results_read(work)),
        *(of_outputs(tenant, job) for job in work.takes_files),
    }


def by_digest(work: Work, results: FromJobs, outputs: FromJobs) -> dict[str, str]:
    """The same names, for one who knows which files the jobs before it have left."""
    tenant = work.tenant
    return (
        {ref.digest: _of_payload(tenant, ref) for ref in (work.input, *work.uses)}
        | {ref.digest: of_result(tenant, job) for job, ref in results}
        | {ref.digest: of_outputs(tenant, job) for job, ref in outputs}
    )
