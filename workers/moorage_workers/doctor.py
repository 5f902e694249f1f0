"""Prints, as JSON, whether workers can run on this host and what to do if not."""

import sys
from collections.abc import Iterator

import msgspec

from moorage_protocol.errors import Error
from moorage_protocol.processes import Finding
from moorage_protocol.units import show_bytes
from moorage_workers.worker.discovery import DiscoveryError, driver_cuda_version, visible_gpus
from moorage_workers.worker.probing import probe


def _probed(check: str, gpu: str) -> Finding:
    try:
        device = probe(gpu)
    except Error as error:
        return Finding(check, False, str(error))
    return Finding(check, True, f"{device.model}, {show_bytes(device.memory)}: the probe passed")


def findings() -> Iterator[Finding]:
    yield _probed("cpu", "")
    try:
        gpus, version = visible_gpus(), driver_cuda_version()
    except DiscoveryError as error:
        yield Finding("driver", False, str(error))
        return
    if version is None:
        yield Finding("driver", True, "no NVIDIA driver, so workers use the CPU")
        return
    hidden = (
        "" if gpus else "; no GPU is visible (see CUDA_VISIBLE_DEVICES), so workers use the CPU"
    )
    yield Finding("driver", True, f"CUDA {version[0]}.{version[1]}{hidden}")
    yield from (_probed(gpu.label, gpu.uuid) for gpu in gpus)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(list(findings())))
