"""Finding out what a device can do, in a process of its own."""

import os
import subprocess

import msgspec

from moorage_protocol.capabilities.report import Device
from moorage_protocol.errors import Error
from moorage_protocol.gpus import simulated_device
from moorage_protocol.processes import command

_TIMEOUT = 180


def probe(gpu: str = "", simulate: str = "") -> Device:
    """`gpu` is a UUID, or empty for the CPU."""
    if simulate:
        return simulated_device(simulate)
    argv = [*command("moorage_workers.backends.probe"), "cuda" if gpu else "cpu"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    try:
        done = subprocess.run(argv, env=env, capture_output=True, timeout=_TIMEOUT, check=False)
    except subprocess.TimeoutExpired:
        raise Error(f"the probe of {gpu or 'the CPU'} did not end in {_TIMEOUT} s") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
        raise Error(f"the probe of {gpu or 'the CPU'} failed: {cause}")
    return msgspec.json.decode(done.stdout, type=Device)
