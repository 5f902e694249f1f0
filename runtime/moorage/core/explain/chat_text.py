"""What `explain` and the listings say about chats and turns."""

from collections.abc import Iterator

from moorage.core.policy.placement.turn_routing import PREFILL_WEIGHT
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage_protocol.capabilities.rules import IN_ENGINE
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.model.explanations import plural
from moorage_protocol.model.inference import Route
from moorage_protocol.model.views import JobInfo


def _time(micros: int) -> str:
    return show_seconds(micros / 1e6) if micros else "0"


def cost_text(route: Route) -> str:
    return (
        f"cost {_time(route.cost)} = loading {_time(route.loading)} + {PREFILL_WEIGHT} x prefill "
        f"{_time(route.prefill)} + backlog {_time(route.backlog)}"
    )


def route_notes(route: Route) -> Iterator[str]:
    yield cost_text(route)
    rival = route.runner_up
    others = f"next best: {rival[0]}, at {_time(rival[1])}" if rival else "no other candidate"
    yield f"{plural(route.cached, 'prompt token')} cached there; {others}"
    plan = route.plan
    holds = f"reserves {show_bytes(plan.memory)}, of which"
    if route.engine_job:
        holds = f"has the GPUs that job {route.engine_job} holds, with"
    yield f"its engine computes in {plan.dtype} and {holds} {show_bytes(plan.state)} for state"


def summary(job: Job, info: JobInfo) -> Iterator[str]:
    assert job.text
    serving, prompt = job.text.serving, job.text.prompt
    if model := info.model:
        version = f"revision {model.pin.revision}" if model.pin.revision else "a folder"
        yield f"model: {model.pin.name} ({model.family}), {version}"
    packed = f", {serving.quantize}" if serving.quantize else ""
    cache = "on" if serving.prompt_cache else "off"
    yield f"weights: {serving.weights}{packed}; state: {serving.state}; prompt cache: {cache}"
    yield from (f"not the engine {name}: {why}" for name, why in job.text.passed_over)
    if job.attempts and (ending := job.attempts[-1].ending) and (used := ending.tokens):
        yield (
            f"tokens{' (estimated)' * used.estimated}: {used.prompt} of prompt, of which "
            f"{used.cached} cached, and {used.completion} generated"
        )
    elif prompt:
        about = "about " * bool(job.text.passed_over)
        yield f"prompt: {about}{plural(prompt.tokens, 'token')}"
    if info.session and info.state == "parked":
        turns = plural(info.session.steps, "turn")
        yield f"It has had {turns}. A chat holds no worker: each turn is placed anew."


def turn_reasons(cluster: Cluster, turn: Job) -> Iterator[str]:
    chat = cluster.state.jobs[turn.work.session]
    if chat.phase != "parked":
        yield f"Its chat {chat.work.id} is {chat.phase}, and has yet to pin its model."
    if earlier := sum(other.seq < turn.seq for other in cluster.sessions.calls_of(chat.work.id)):
        yield f"Its chat has {plural(earlier, 'turn')} before this one."


def advice(job: Job, info: JobInfo, missed: set[str]) -> Iterator[str]:
    """For a refusal."""
    if job.text and "persistent_cache" in missed:
        yield (
            "A worker generates text once `moorage[text]` is installed beside it and it is "
            "restarted; `moorage doctor` checks that. With gpu=False it must be a CPU worker."
        )
    if job.text and job.text.passed_over:
        if any(IN_ENGINE in need for need in missed):
            yield "That engine would ignore this. Leave it out, or install an engine that has it."
    elif job.text and info.model and "memory" in missed and job.text.serving.weights == "resident":
        yield 'With quantize=4, weights="windowed" or "disk_streamed" it needs less memory.'
