"""Events as lines of text, for `moorage events` and for scenario files."""

import msgspec

from moorage.core.explain.chat_text import cost_text
from moorage_protocol.format.units import show_bytes
from moorage_protocol.model import events as e
from moorage_protocol.model.explanations import RULES, ending_text, model_text


def _fields(record: msgspec.Struct) -> str:
    values = msgspec.to_builtins(record).items()
    return " ".join(
        f"{key}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for key, value in values
        if key not in ("type", "cause")
    )


def _details(event: e.Event) -> str:
    match event:
        case e.NeedsDefined(digest, needs) | e.NeedsDerived(digest=digest, needs=needs):
            return f"{digest}: {needs}"
        case e.ReportDefined(digest, report):
            device = model_text(report.device.model, report.device.simulated)
            return f"{digest}: {device}, Python {report.python}"
        case e.ModelDefined(digest, model):
            return f"{digest}: {model.pin.name} {model.pin.revision or model.pin.fingerprint}"
        case e.InputRead(job=job, model=digest, prompt=prompt):
            return f"{job} model {digest}" + (f", {prompt.tokens} tokens" if prompt else "")
        case e.EngineReported(worker, engine, added, removed):
            return f"{engine} on {worker}: {len(added)} blocks added, {len(removed)} removed"
        case e.CacheChanged(worker, inputs, dropped):
            size = show_bytes(sum(size for _, size in inputs))
            return f"{worker}: {len(inputs)} inputs added ({size}), {len(dropped)} removed"
        case e.PrefetchOrdered(job=job, worker=worker):
            return f"{job} on {worker}"
        case e.WorkerOffered(offer):
            key = offer.key and f", key {offer.key}"
            return f"{offer.name} on {offer.host}, report {offer.report}{key}"
        case e.KeyAdded(key, by) | e.KeyRevoked(key, by):
            return (
                f"{key.name} ({key.role}{key.tenant and f' of {key.tenant}'}) by {by}: {key.public}"
            )
        case e.PoolsSet(pools):
            return ", ".join(f"{each.name} ({each.least} to {each.most} nodes)" for each in pools)
        case e.NodeOrdered(node=node, job=job):
            return f"{node} for {job or 'its minimum'}"
        case e.WorkerAdmitted(offer=offer):
            return offer.name
        case e.JobSubmitted(work):
            return f"{work.id} ({work.name}) by {work.submitter}, needs {work.needs}"
        case e.JobUpdated(job, by, work):
            terms = f"priority {work.priority}, timeout {work.timeout_ms} ms, needs {work.needs}"
            return f"{job} by {by}: {terms}"
        case e.Verdict(needs=needs, report=report, misses=misses):
            stamp = (
                " (stamped before)" if event.stamped_before else " (stamped)" * bool(event.stamp)
            )
            return f"{needs} on {report}: {'; '.join(map(str, misses)) or 'granted'}{stamp}"
        case e.Placed():
            where = f"{', '.join(event.workers)} ({event.hold}, {event.rule})"
            why = f": {cost_text(event.route)}" if event.route else ""
            why += f", with {show_bytes(event.cached)} cached" if event.cached else ""
            why += f", before {event.over}" if event.over else ""
            return f"{event.job} attempt {event.attempt} on {where}{why}"
        case e.Reserved():
            size = f" of {show_bytes(event.memory)}" if event.hold == "share" else ""
            how = f"{event.hold}{size}{', preempting' * event.preempts}"
            return f"{', '.join(event.workers)} for {event.job} ({how})"
        case e.SuspendOrdered(job=job, why=why, host_memory=size, room_for=other):
            return f"{job} ({why}{other and f', for {other}'}), {show_bytes(size)} reserved"
        case e.AttemptSuspended(job, _, size):
            return f"{job}, which takes {show_bytes(size)}"
        case e.SuspendDeclined(job, _, size, problem):
            return f"{job}: {problem or f'it takes {show_bytes(size)}'}"
        case e.AttemptEnded() | e.AttemptLost():
            used = event.ending.tokens
            counts = (
                f"; tokens: {used.prompt} of prompt, {used.completion} generated" if used else ""
            )
            return f"{event.job} {ending_text(event.ending)}{counts}"
        case e.JobFinished(job=job, outcome=outcome):
            return f"{job} {outcome.state}" + (outcome.dependency and f" with {outcome.dependency}")
    return _fields(event)


def why_there(placed: e.Placed) -> str:
    why = RULES[placed.rule]
    if placed.route:
        why += f": {cost_text(placed.route)}"
    return f"{why}; before the tenant {placed.over}, which had used more" if placed.over else why


def line(event: e.Event) -> str:
    """A decision is indented under the fact that caused it."""
    indent = "  " if isinstance(event, e.Decision) else ""
    return f"{indent}{event.__struct_config__.tag} {_details(event)}"
