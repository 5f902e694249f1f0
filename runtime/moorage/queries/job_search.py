"""Jobs by their attributes, the newest first. An answer covers a slice of them and no more."""

from bisect import bisect_left

from moorage.core.explain import queue_view
from moorage.core.explain.jobs import explain_job, job_info
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job, state_of
from moorage.store.records import Records
from moorage.store.tables.finished_jobs import Listed
from moorage.store.tables.finished_records import FinishedJob
from moorage_protocol.format.text import normal
from moorage_protocol.model.views import FINAL_STATES, JobDetail, JobSlice
from moorage_protocol.wire import messages as m

_PAGE = 100
_FINISHED = 1000
_UNFINISHED = 5000
"""How many of each are looked at for one answer."""


def _unfinished(cluster: Cluster, asked: m.SurveyJobs) -> list[Job]:
    """In the order of submission, from the narrowest index that has all that can match."""
    if asked.state in FINAL_STATES:
        return []
    if asked.sessions:
        return sorted(cluster.sessions.live.values(), key=lambda job: job.seq)
    if asked.state == "running":
        jobs = {job.seq: job for load in cluster.fleet.loads.values() for job in load.jobs.values()}
        return [jobs[seq] for seq in sorted(jobs)]
    if asked.state == "suspended":
        return sorted(cluster.fleet.in_suspension.values(), key=lambda job: job.seq)
    return list(cluster.state.jobs.values())


def search(records: Records, asked: m.SurveyJobs) -> JobSlice:
    cluster, text = records.cluster, normal(asked.text).lower()
    wanted_user, tag = normal(asked.user), normal(asked.tag)
    before, limit = asked.before or 1 << 62, min(asked.limit, _PAGE) or 1

    def by_columns(state: str, user: str) -> bool:
        return asked.state in ("", "unfinished", state) and wanted_user in ("", normal(user))

    # Earlier releases stored a tag in whichever Unicode form it came.
    words = [word.encode() for word in (asked.tenant, tag * tag.isascii(), asked.worker) if word]

    def may_match(row: Listed) -> bool:
        """Decoding is what takes time, and a record holds its strings as they are."""
        named = text in normal(row.name).lower() or row.id.endswith(text)
        return named and all(map(row.record.__contains__, words))

    def by_record(job: Job) -> bool:
        work = job.work
        return (
            (text in normal(work.name).lower() or work.id.endswith(text))
            and asked.tenant in ("", work.tenant)
            and (not tag or tag in map(normal, work.tags))
            and (not asked.sessions or work.terms is not None)
            and (not asked.worker or any(asked.worker in a.placed.workers for a in job.attempts))
        )

    found: dict[int, Job | FinishedJob] = {}
    floor = 0
    live = _unfinished(cluster, asked)
    end = bisect_left(live, before, key=lambda job: job.seq)
    for count, job in enumerate(reversed(live[max(end - _UNFINISHED, 0) : end]), 1):
        if by_columns(state_of(job), job.work.submitter) and by_record(job):
            found[job.seq] = job
        if count == _UNFINISHED or len(found) > limit:
            floor = job.seq
            break
    if asked.state in ("", *FINAL_STATES):
        enough = len(found) + limit
        rows = records.finished_jobs.newest(before, _FINISHED)
        for count, row in enumerate(rows, 1):
            if (seq := row.submitted) < floor:
                break
            if (
                by_columns(row.state, row.user)
                and may_match(row)
                and by_record((entry := row.decode()).job)
            ):
                found[seq] = entry
            if count == _FINISHED or len(found) > enough:
                floor = seq
                break
    newest = sorted((seq for seq in found if seq >= floor), reverse=True)
    jobs = (
        job_info(cluster, each)
        if isinstance(each, Job)
        else job_info(cluster, each.job, each.outcome, each.time)
        for each in map(found.__getitem__, newest[:limit])
    )
    return JobSlice(tuple(jobs), newest[limit - 1] if len(newest) > limit else floor)


def detail(records: Records, job_id: str, scope: str) -> JobDetail | None:
    """By the whole id, since finding one by its end reads the whole index."""
    cluster = records.cluster
    if (job := cluster.state.jobs.get(job_id)) and scope in ("", job.work.tenant):
        is_queued = job.seq in cluster.queue.buckets
        place = queue_view.SortedQueue(cluster, scope).place_of(job) if is_queued else 0
        return JobDetail(queue_view.explain_unfinished(cluster, job), job.work, job.seq, 0, place)
    if (entry := records.finished_jobs.get(job_id)) and scope in ("", entry.job.work.tenant):
        explanation = explain_job(cluster, entry.job, entry.outcome, entry.time)
        return JobDetail(explanation, entry.job.work, entry.job.seq, entry.seq, 0)
    return None
