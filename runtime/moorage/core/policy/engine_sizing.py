"""What a model needs of a worker, and how its engine is laid out on one."""

from moorage_protocol.capabilities.engine_features import WeightLoweringKind
from moorage_protocol.capabilities.engine_offers import GANG_PERCENT
from moorage_protocol.capabilities.matching import lacking
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss, too_few_bytes
from moorage_protocol.capabilities.worker_report import Device, Report
from moorage_protocol.limits import MIB
from moorage_protocol.model.inference import Footprint, Model, Plan, Serving

STATE_TOKENS = 65_536
"""Without a budget, state is sized for this many tokens or one whole context, if there is room."""
DECLARED_TOKENS = 8192
"""With the need `memory`, it gets what that leaves, but is sized for no fewer than these."""
CONTEXT = 768 * MIB
"""A CUDA context, with the code and the workspace of its libraries."""
EXPECTED_TOKENS = 256
"""A reply is expected to have this many, unless its `max_tokens` is less."""
MECHANISMS = ("output_observation", "activation_inspection")
"""The needs that a turn may add to its chat's."""


def with_serving(needs: Needs, serving: Serving) -> Needs:
    return needs.replace(
        weight_residencies=(*needs.weight_residencies, serving.weights),
        state_residencies=(*needs.state_residencies, serving.state),
        prompt_cache=needs.prompt_cache or serving.prompt_cache,
        persistent_cache=True,
        exact_completion=True,
        f16=needs.f16 or serving.dtype == "f16",
        bf16=needs.bf16 or serving.dtype == "bf16",
    )


def with_model(needs: Needs, model: Model) -> Needs:
    return needs.replace(
        operators=needs.operators + model.operators,
        grouped_operations=needs.grouped_operations + model.grouped_operations,
        weight_lowerings=needs.weight_lowerings + model.weight_lowerings,
    )


def with_turn(needs: Needs, turn: Needs) -> Needs:
    return needs.replace(**{need: True for need in MECHANISMS if getattr(turn, need)})


def is_real_gpu(device: Device) -> bool:
    return device.gpu and not device.simulated


def direct_dtypes(device: Device) -> tuple[str, ...]:
    """Weights that are stored in one of these are computed in it, and all others in f32."""
    return tuple(
        lowering.name.removesuffix(":dense")
        for lowering in (device.mechanisms.weight_lowerings if is_real_gpu(device) else ())
        if lowering.name.endswith(":dense") and lowering.kind == WeightLoweringKind.DIRECT
    )


def footprint_on(model: Model, serving: Serving, device: Device) -> Footprint:
    direct = model.dtype in direct_dtypes(device)
    dtype = (serving.dtype or (model.dtype if direct else "f32")) if is_real_gpu(device) else "f32"
    return next(footprint for footprint in model.footprints if footprint.dtype == dtype)


def plan_for(model: Model, serving: Serving, report: Report) -> Plan:
    """Its memory is that on each GPU."""
    device = report.device
    needed = footprint_on(model, serving, device)
    weights, host = needed.weights, needed.host_weights
    if serving.weights != "resident":
        weights = max(weights, serving.weight_budget or 0)
        host = max(host, serving.weight_host_budget or 0)
    fixed = weights + needed.scratch + CONTEXT * is_real_gpu(device) * serving.gpus
    percent = serving.gpus * GANG_PERCENT if serving.gpus > 1 else 100
    if (state := serving.state_budget) is None:
        least, most = min(model.context, DECLARED_TOKENS), max(model.context, STATE_TOKENS)
        tokens = least if serving.memory else most
        state = min(needed.token * tokens, (device.memory * percent // 100 - fixed) // 2)
        state = max(state, serving.memory - fixed)
    state = max(state, needed.least_state)
    host = max(host + needed.host_scratch + serving.state_host_budget, serving.host_memory)
    return Plan(needed.dtype, state, max(fixed + state, serving.memory) * 100 // percent, host)


def shortfalls(model: Model | None, serving: Serving, report: Report) -> tuple[Miss, ...]:
    """Every amount that such a worker lacks, and every budget that is too small there."""
    memory, host_memory, misses = serving.memory, serving.host_memory, list[Miss]()
    if model:
        plan, needed = plan_for(model, serving, report), footprint_on(model, serving, report.device)
        memory, host_memory = plan.memory, plan.host_memory
        for name, least, budget in (
            ("weight_budget", needed.weights, serving.weight_budget),
            ("weight_host_budget", needed.host_weights, serving.weight_host_budget),
            ("state_budget", needed.least_state, serving.state_budget),
        ):
            misses += too_few_bytes(name, least, budget) if budget is not None else ()
    return (*misses, *lacking(memory, serving.cpus, host_memory, report))


def room(model: Model, serving: Serving, report: Report) -> int:
    """About how many tokens one turn can have in such an engine."""
    needed = footprint_on(model, serving, report.device)
    state = plan_for(model, serving, report).state
    return (state + serving.state_host_budget + serving.state_disk_budget) // max(needed.token, 1)
