"""What the log knows of text generation: how a model is to be served, what it needs, where it went.

Sizes are in bytes.
"""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_protocol.capabilities.engine_features import (
    StateResidencyMechanism,
    WeightResidencyMechanism,
)
from moorage_protocol.record import Count, Name, Record

BLOCK = 16
"""How many tokens a block of state holds. Prefixes are reused in whole blocks."""
VIRTUAL_DRIVER = "virtual"
"""Marks a GPU of `moorage simulate`. It has its card's speed; other simulated GPUs have a CPU's."""

NATIVE = "native"
"""The name of Moorage's own engine."""
ALL_TENANTS = "*"
"""Stands as the tenant of an engine that tenants share."""

Dtype = Literal["f32", "f16", "bf16"]
ModelName = Annotated[str, Meta(min_length=1, max_length=4096)]
Blocks = tuple[Count, ...]
"""Salted 48-bit names of blocks. Each stands for its tokens and all that come before them."""


class Serving(Record, frozen=True):
    """The mechanisms that a chat asks for. A budget is a hard limit; None leaves it to Moorage."""

    dtype: Dtype | None = None
    """Of activations, state and dense weights. None: as stored if the device runs that, or f32."""
    quantize: Name = ""
    """The format that linear weights are packed to at load, such as affine4g64."""
    weights: WeightResidencyMechanism = WeightResidencyMechanism.RESIDENT
    weight_budget: Count | None = None
    weight_host_budget: Count | None = None
    state: StateResidencyMechanism = StateResidencyMechanism.DEVICE
    state_budget: Count | None = None
    state_host_budget: Count = 0
    state_disk_budget: Count = 0
    prompt_cache: bool = True
    memory: Count = 0
    """This and the next two are the amounts that the chat's needs declare for its engine."""
    cpus: Count = 0
    host_memory: Count = 0
    engine: Name = ""
    """The one that must serve it. Without one it is the native engine, if that can."""
    embeds: bool = False
    min_replicas: Count | None = None
    """Engines beyond these end when they are idle. None: each stays until its room is needed."""
    max_replicas: Count = 0
    adds_replica: bool = False
    """It is only there to load the model, so it goes to a worker that lacks it."""
    gpus: Count = 1
    """Over how many its engine is split. Negotiation fills this in."""

    @property
    def native_options(self) -> list[str]:
        """Those given that only the native engine has."""
        given = {
            "quantize": self.quantize,
            "weights": self.weights != "resident",
            "weight_budget": self.weight_budget is not None,
            "state": self.state != "device",
        }
        return [option for option, value in given.items() if value]


class Footprint(Record, frozen=True):
    """What a model takes when it is served one way and computed in one dtype."""

    dtype: Dtype
    weights: Count
    """The least that its weights take on the device."""
    host_weights: Count
    """The least that they take on the host, beside that."""
    token: Count
    """The state of one token."""
    least_state: Count
    scratch: Count
    """Buffers for activations and logits."""
    step: Count
    """The weights that one token passes through."""
    host_scratch: Count = 0
    """Buffers on the host, for loading and staging."""


class Pin(Record, frozen=True):
    """Names one version of a checkpoint, for good."""

    name: ModelName
    """A name on the hub, or an absolute path."""
    revision: Name
    """The hub's commit. A folder has none."""
    fingerprint: Name
    format: Name = ""
    """In which an outside engine is to load it. One for the native engine has none."""
    not_native: Name = ""
    """Why it is for an outside engine."""


class Model(Record, frozen=True):
    """What a worker read from a checkpoint's config and tensor headers, for one `Serving`."""

    pin: Pin
    family: Name
    context: Count
    stored: Count
    dtype: Dtype
    """That of most of the stored weights."""
    operators: tuple[Name, ...]
    grouped_operations: tuple[Name, ...]
    weight_lowerings: tuple[Name, ...]
    footprints: tuple[Footprint, ...]
    """One for each dtype."""


class GpuRoom(Record, frozen=True):
    """How large a model the cluster's GPUs hold."""

    one: Count = 0
    several: Count = 0
    """In the largest gang whose engine loads safetensors."""
    direct: tuple[Name, ...] = ()
    """The types in which the largest GPU computes weights as they are stored."""


class Prompt(Record, frozen=True):
    """What routing needs to know of a turn."""

    tokens: Count
    max_tokens: Count
    blocks: Blocks = ()
    block_tokens: Annotated[int, Meta(ge=1, le=1 << 31)] = BLOCK
    """A trace names larger blocks than an engine does, and the last of them may not be full."""
    features: tuple[Name, ...] = ()
    """What it asks of an outside engine. Its `tokens` are then an estimate from its bytes."""


class TokenCounts(Record, frozen=True):
    """What one attempt at a turn has used."""

    prompt: Count
    cached: Count = 0
    """Those of the prompt that were not computed again."""
    completion: Count = 0
    estimated: bool = False
    """An outside engine tells its counts only at a reply's end, and this one did not get there."""


class Plan(Record, frozen=True):
    """How an engine is laid out on one class of worker, and what it reserves there."""

    dtype: Dtype
    state: Count
    memory: Count
    host_memory: Count = 0


class Route(Record, frozen=True):
    """Why a turn went where it did. The three terms are estimated microseconds."""

    engine: Name
    plan: Plan
    cached: Count
    """How many of the prompt's tokens the worker was believed to have."""
    loading: Count
    prefill: Count
    backlog: Count
    cost: Count
    """The weighted sum of the terms, which no other candidate beat."""
    charge: Count
    """What the turn adds to the worker's backlog while it runs."""
    runner_up: tuple[Name, Count] | None = None
    """The next best worker, and its cost."""
    is_extra: bool = False
    """It starts an engine beyond `min_replicas`."""
    engine_job: Name = ""
    """Of an engine on several GPUs: the job that holds those, so that the plan reserves nothing."""
