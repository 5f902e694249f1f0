"""Events of the cluster as a whole: its epochs, clock, definitions, quotas and keys."""

from msgspec.structs import replace

from moorage.core.state import clock_steps
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Inconsistent
from moorage_protocol.model import events as e
from moorage_protocol.model.views import KeyInfo


def on_started(cluster: Cluster, event: e.CoordinatorStarted) -> None:
    if event.epoch != cluster.state.epoch + 1:
        raise Inconsistent(f"epoch {event.epoch} does not follow epoch {cluster.state.epoch}")
    cluster.state.epoch_ends.append(cluster.state.seq - 1)
    is_new = cluster.state.policy != event.policy  # Its buckets are not those of the last.
    buckets = cluster.queue.all() if is_new else ()
    moved = sorted((job for bucket in buckets for job in bucket.jobs.values()), key=lambda j: j.seq)
    for job in moved:
        cluster.queue.remove(job)
    cluster.state.epoch, cluster.state.policy = event.epoch, event.policy
    for job in moved:
        cluster.queue.join(job)
    if is_new:
        cluster.state.policy_since = cluster.state.time
    cluster.state.expiry_from = max(cluster.state.expiry_from, event.expiry_from)
    cluster.state.lease_ms, cluster.state.retention_ms = event.lease_ms, event.retention_ms
    cluster.state.reserve_after_ms, cluster.state.routing = event.reserve_after_ms, event.routing
    for pool in cluster.state.pools.values():  # Its image may have been changed.
        pool.found = None
    for load in cluster.fleet.loads.values():
        if load.worker.phase == "present":
            load.worker.phase = "rejoining"
            cluster.fleet.changed(load)


def on_clock_stepped(cluster: Cluster, event: e.ClockStepped) -> None:
    clock_steps.note(cluster.state, event.ms)


def on_needs_defined(cluster: Cluster, event: e.NeedsDefined | e.NeedsDerived) -> None:
    cluster.state.needs[event.digest] = event.needs
    cluster.state.verdicts.setdefault(event.digest, {})


def on_report_defined(cluster: Cluster, event: e.ReportDefined) -> None:
    cluster.state.reports[event.digest] = event.report


def on_model_defined(cluster: Cluster, event: e.ModelDefined) -> None:
    cluster.state.models[event.digest] = event.model


def on_dropped(cluster: Cluster, event: e.DefinitionsDropped) -> None:
    has_reports = any(digest in cluster.state.reports for digest in event.digests)
    cluster.definitions.drop(event.digests, cluster.wanted)
    cluster.granted.clear()
    cluster.queue.regroup(None if has_reports else "")


def on_verdict(cluster: Cluster, event: e.Verdict) -> None:
    cluster.state.verdicts[event.needs][event.report] = event.misses
    cluster.granted.pop(event.needs, None)
    if not event.misses:
        cluster.queue.regroup(event.needs)
    if event.stamp:
        cluster.state.stamps.add(event.stamp)


def on_allowance(cluster: Cluster, event: e.AllowanceSet) -> None:
    cluster.accounts.set(event)


def on_key_added(cluster: Cluster, event: e.KeyAdded) -> None:
    key, state = event.key, cluster.state
    if key.public in state.keys:
        raise Inconsistent(f"the key {key.name} was added before")
    state.keys[key.public] = KeyInfo(
        key.name, key.role, key.tenant, key.public, state.time, event.by
    )


def on_key_revoked(cluster: Cluster, event: e.KeyRevoked) -> None:
    keys, public = cluster.state.keys, event.key.public
    keys[public] = replace(keys[public], revoked=cluster.state.time, revoked_by=event.by)


def on_keys_confirmed(cluster: Cluster, event: e.KeysConfirmed | e.BackupRestored) -> None:
    keys, confirmed = cluster.state.keys, isinstance(event, e.KeysConfirmed)
    keys.update({public: replace(key, confirmed=confirmed) for public, key in keys.items()})


def on_expired(cluster: Cluster, event: e.PayloadsExpired) -> None:
    cluster.state.expired_through = event.through


def on_erased(cluster: Cluster, event: e.PayloadsErased) -> None:
    request, erased = event.request, cluster.state.erased
    for each in event.tenants:
        _, prompts, whole = erased.get(each.tenant, (0, 0, 0))
        erased[each.tenant] = (
            request,
            request if each.prompts else prompts,
            request if each.whole else whole,
        )
