"""What is known about NVIDIA GPUs without asking one: architectures, and cards to simulate."""

import itertools
import re
from typing import NamedTuple

from msgspec.structs import replace

from moorage_protocol.capabilities.card_names import (
    choices,
    is_card,
    split_count,
    words,
    words_naming,
)
from moorage_protocol.capabilities.device_profile import DeviceProfile, DeviceTimingQuality
from moorage_protocol.capabilities.engine_features import BackendMechanismCapabilities
from moorage_protocol.capabilities.worker_report import Device

MAX_FLEET = 100_000

# Per multiprocessor, by compute capability. From 7.0 on, shared memory is carved out of it.
_L1_KIB = {
    (6, 0): 24,
    (6, 1): 48,
    (7, 0): 128,
    (7, 5): 96,
    (8, 0): 192,
    (8, 6): 128,
    (8, 7): 192,
    (8, 9): 128,
    (9, 0): 256,
    (10, 0): 256,
    (10, 3): 256,
    (11, 0): 256,
    (12, 0): 128,
    (12, 1): 128,
}

ARCHITECTURES = tuple(10 * major + minor for major, minor in _L1_KIB)


def fill_from_architecture(
    profile: DeviceProfile, compute_capability: tuple[int, int]
) -> DeviceProfile:
    """Fill in what CUDA cannot be asked. A value that is already known always stays."""
    if compute_capability not in _L1_KIB:
        return profile
    tabled = {
        "l1_cache_bytes": _L1_KIB[compute_capability] << 10,
        "has_dual_issue_fp32_int32": compute_capability >= (7, 0),
        "regs_per_thread_max": 255,
        "ideal_vector_pack_bits": 128,
        "shared_memory_bank_count": 32,
        "shared_memory_bank_width_bytes": 4,
    }
    return replace(profile, **{k: v for k, v in tabled.items() if not getattr(profile, k)})


class _Card(NamedTuple):
    model: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    memory: int  # As CUDA reports it, which is less than the box says.
    shared_kib: int  # Per block, opted in. It does not grow steadily with compute capability.
    l2_kib: int
    gbps: int


_CARDS = {
    "p100": _Card("Tesla P100-SXM2-16GB", (6, 0), 56, 17066885120, 48, 4096, 732),
    "v100": _Card("Tesla V100-SXM2-16GB", (7, 0), 80, 16935682048, 96, 6144, 898),
    "t4": _Card("Tesla T4", (7, 5), 40, 15843721216, 64, 4096, 320),
    "a100": _Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 42298834944, 163, 40960, 1555),
    "a100-80gb": _Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 85100068864, 163, 40960, 2039),
    "a10": _Card("NVIDIA A10", (8, 6), 72, 23696375808, 99, 6144, 600),
    "rtx3090": _Card("NVIDIA GeForce RTX 3090", (8, 6), 82, 25447170048, 99, 6144, 936),
    "l4": _Card("NVIDIA L4", (8, 9), 58, 23612293120, 99, 49152, 300),
    "l40s": _Card("NVIDIA L40S", (8, 9), 142, 47576711168, 99, 98304, 864),
    "rtx4090": _Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 25250627584, 99, 73728, 1008),
    "h100": _Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 84942979072, 227, 51200, 3352),
    "h100-pcie": _Card("NVIDIA H100 PCIe", (9, 0), 114, 84942979072, 227, 51200, 2039),
    "h100-mig": _Card("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 16, 10468982784, 227, 6400, 419),
    "h200": _Card("NVIDIA H200", (9, 0), 132, 150109880320, 227, 61440, 4814),
}
GPU_NAMES = tuple(_CARDS)
_BRANDS = "nvidia", "tesla", "geforce"
_ALSO_CALLED = {"h100sxm": "h100", "h100sxm5": "h100", "h200sxm": "h200"}


def simulated_device(name: str) -> Device:
    """What a probe of the named card would report, marked as simulated."""
    card = _CARDS[_canonical(name)]
    capability = card.compute_capability
    profile = DeviceProfile(
        backend="cuda",
        supports_subgroup_ops=True,
        supports_indirect_dispatch=True,
        supports_f16=True,
        supports_bf16=capability >= (8, 0),
        supports_trap_propagation=True,
        supports_tensor_cores=capability >= (7, 0),
        has_mul_high=True,
        has_subgroup_shuffle=True,
        has_shared_memory=True,
        max_native_int_width=64,
        max_workgroup_size=(1024, 1024, 64),
        max_invocations_per_workgroup=1024,
        max_shared_memory_bytes=card.shared_kib << 10,
        max_storage_buffer_binding_size=card.memory,
        subgroup_size=32,
        compute_units=card.multiprocessors,
        l2_cache_bytes=card.l2_kib << 10,
        mem_bw_gbps=card.gbps,
        timing_quality=DeviceTimingQuality.DEVICE_TIMESTAMPS,
        supports_device_timestamps=True,
    )
    return Device(
        model=card.model,
        profile=fill_from_architecture(profile, capability),
        mechanisms=BackendMechanismCapabilities(),
        memory=card.memory,
        gpu=True,
        simulated=True,
        compute_capability=capability,
        f64=True,
        async_dispatch=capability >= (8, 0),
        max_grid=(2**31 - 1, 65535, 65535),
    )


def parse_fleet(text: str) -> list[str]:
    """One canonical name per GPU: "2xT4, h100" gives ["t4", "t4", "h100"]."""
    fleet: list[str] = []
    for entry in text.split(","):
        name, number = split_count(entry)
        count = 0 if "." in number else int(number or 1)
        if not name.strip():
            raise ValueError(f"a GPU's name is missing in {text!r}; write it like '2xt4,h100'")
        if not 1 <= count <= MAX_FLEET - len(fleet):
            raise ValueError(
                f"{entry.strip()!r}: a count is at least 1, and a fleet at most {MAX_FLEET:,} GPUs"
            )
        fleet += [_canonical(name)] * count
    return fleet


def card_named(name: str) -> str | None:
    """The catalogue's name for "NVIDIA A100 80GB" or "RTX 4090". Never that of a similar card."""
    if name in _CARDS:
        return name
    if len(named := choices(name)) != 1 or not is_card(named[0]):
        return None
    plain = "".join(word for word in words(named[0]) if word not in _BRANDS)
    exact = (key for key in _CARDS if key.replace("-", "") == _ALSO_CALLED.get(plain, plain))
    by_model = (key for key, card in _CARDS.items() if words_naming(named[0], card.model))
    return next(itertools.chain(exact, by_model), None) if re.search(r"\d", plain) else None


def _canonical(name: str) -> str:
    if key := card_named(name):
        return key
    raise ValueError(f"unknown GPU {name.strip()!r}. Known GPUs: {', '.join(GPU_NAMES)}")
