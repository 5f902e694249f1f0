"""What a model needs, worked out from its layout alone."""

import math
from collections import Counter
from typing import get_args

from moorage_protocol.capabilities.engine_features import GroupedOperationRequirement
from moorage_protocol.model.inference import BLOCK, Dtype, Footprint, Model, Pin, Serving
from moorage_workers.inference.models.layout import Architecture, Layout
from moorage_workers.inference.models.quantization import affine
from moorage_workers.inference.native import sizes
from moorage_workers.inference.native.backends.interface import SEQUENCES, WORKSPACE
from moorage_workers.inference.native.backends.packed_arrays import (
    PACKABLE,
    WIDTHS,
    lowered,
    slab_bytes,
)
from moorage_workers.inference.native.model import buffer_shapes
from moorage_workers.inference.native.sizes import block_bytes


def describe_model(pin: Pin, layout: Layout, serving: Serving) -> Model:
    """Raises `Unsupported` if the weights cannot be packed as asked. Budgets are not checked."""
    a, format = layout.architecture, affine(serving.quantize)
    stored: Counter[Dtype] = Counter()
    lowerings = set()
    for parameters in (layout.shared, *layout.layers):
        for name, parameter in parameters.items():
            executable = serving.quantize if format and name in PACKABLE else "dense"
            for piece in parameter.pieces:
                stored[piece.dtype] += piece.count
                lowerings.add(f"{piece.dtype}:{executable}")
    operators = {
        "gelu_approximate": a.activation == "gelu_approximate",
        "softmax_axis": bool(a.experts),
    }
    return Model(
        pin=pin,
        family=a.family,
        context=a.context,
        stored=sum(count * WIDTHS[dtype] for dtype, count in stored.items()),
        dtype=stored.most_common(1)[0][0],
        operators=tuple(name for name, used in operators.items() if used),
        grouped_operations=(GroupedOperationRequirement.GATED_PRODUCT.value,) if a.experts else (),
        weight_lowerings=tuple(sorted(lowerings)),
        footprints=tuple(_footprint(layout, serving, dtype) for dtype in get_args(Dtype)),
    )


def host_scratch(layout: Layout, serving: Serving, dtype: Dtype) -> int:
    """The most that an engine's own buffers take on the host, beside its budgets there."""
    a = layout.architecture
    blocks = 3 + (2 * sizes.most_staged(a, dtype) if sizes.is_paged(serving) else 0)
    loading = sizes.READERS * sizes.piece_bytes(layout, dtype)
    return loading + blocks * block_bytes(a, dtype) + _metadata(a, dtype)


def _metadata(a: Architecture, dtype: Dtype) -> int:
    inputs = sizes.input_shapes(a, a.context)
    return slab_bytes(inputs, dtype) + slab_bytes(sizes.OUTPUT_SHAPES, dtype)


def _footprint(layout: Layout, serving: Serving, dtype: Dtype) -> Footprint:
    a, format, layer = layout.architecture, affine(serving.quantize), layout.layers[0]
    least = sizes.residency(layout, serving, dtype, None, None)

    scratch = slab_bytes(buffer_shapes(a), dtype) + _metadata(a, dtype) + WORKSPACE
    scratch += 4 * sizes.most_rows(a) * a.experts_per_token * (3 * a.intermediate + 2 * a.hidden)
    scratch += 4 * SEQUENCES * a.vocabulary  # For `sample_adjusted`.
    if sizes.is_paged(serving):
        scratch += slab_bytes(sizes.carry_shapes(a), dtype)
    if format:
        scratch += sizes.piece_bytes(layout, dtype)
        scratch += max(math.prod(parameter.shape) for parameter in layer.values()) * WIDTHS[dtype]

    head = "head" if "head" in layout.shared else "embedding"
    step = slab_bytes(lowered({head: layout.shared[head]}, format), dtype)
    for name, parameter in layer.items():
        size = slab_bytes(lowered({name: parameter}, format), dtype)
        step += round(a.layers * size * sizes.share_used(a, name))
    return Footprint(
        dtype=dtype,
        weights=least.device,
        host_weights=least.host,
        token=block_bytes(a, dtype) // BLOCK,
        least_state=sizes.least_state(a, serving, dtype),
        scratch=scratch,
        step=step,
        host_scratch=host_scratch(layout, serving, dtype),
    )
