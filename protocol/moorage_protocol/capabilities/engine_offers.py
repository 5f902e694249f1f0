"""Outside engines: servers of OpenAI's API that a worker starts, and what each has proved."""

from typing import Annotated

from msgspec import Meta

from moorage_protocol.capabilities.engine_features import BackendMechanismCapabilities
from moorage_protocol.record import Name, Record

EMBEDDINGS = "-embeddings"
FORMATS = "safetensors", "adapter", "gguf", f"safetensors{EMBEDDINGS}", f"gguf{EMBEDDINGS}"
"""How a model is stored, and whether it is to embed texts and not to generate them."""
GPU_COUNTS = 1, 2, 4, 8, 16
"""Over which one engine is split. Tensor parallelism needs a divisor of the model's heads."""
GANG_PERCENT = 90
"""How much of each of those it is told to use, if they are several."""


class EngineOffer(Record, frozen=True):
    """What came back right from one engine, with a probe's model in one format."""

    name: Name
    format: Name
    mechanisms: BackendMechanismCapabilities
    features: tuple[Name, ...] = ()
    """The options of a turn that it applies."""
    splits: bool = False
    """It was started with its arguments for several GPUs, though a worker can try only its own."""


class EngineNeed(Record, frozen=True):
    name: Name
    format: Name
    features: tuple[Name, ...] = ()
    gpus: Annotated[int, Meta(ge=1, le=max(GPU_COUNTS))] = 1

    def __str__(self) -> str:
        several = [f"on {self.gpus} GPUs"] * (self.gpus > 1)
        return f"{self.name} ({', '.join((self.format, *self.features, *several))})"

    def among(self, offers: tuple[EngineOffer, ...]) -> EngineOffer | None:
        return next((o for o in offers if (o.name, o.format) == (self.name, self.format)), None)
