import subprocess
import sys

import msgspec
import pytest

from moorage_protocol.capabilities.device_profile import DeviceProfile
from moorage_protocol.capabilities.gpu_catalog import (
    GPU_NAMES,
    fill_from_architecture,
    parse_fleet,
    simulated_device,
)
from moorage_protocol.capabilities.worker_report import Device


def test_the_table_fills_but_never_overwrites():
    probed = DeviceProfile(backend="cuda", compute_units=16, regs_per_thread_max=63)
    filled = fill_from_architecture(probed, (9, 0))
    assert (filled.compute_units, filled.regs_per_thread_max) == (16, 63)
    assert (filled.l1_cache_bytes, filled.shared_memory_bank_count) == (256 << 10, 32)
    assert not filled.supports_bf16


def test_an_unknown_architecture_stays_unknown():
    probed = DeviceProfile(backend="cuda")
    assert fill_from_architecture(probed, (99, 0)) == probed


@pytest.mark.parametrize("name", GPU_NAMES)
def test_a_simulated_device_is_marked_complete_and_valid_on_the_wire(name):
    device = simulated_device(name.upper())
    assert (device.gpu, device.simulated) == (True, True)
    assert device.profile.l1_cache_bytes > 0
    assert msgspec.json.decode(msgspec.json.encode(device), type=Device) == device


def test_cards_differ_where_the_real_ones_do():
    p100, v100, t4, a100, h100 = map(simulated_device, ["p100", "v100", "t4", "a100", "h100"])
    assert t4.model == "Tesla T4"
    assert [d.profile.supports_tensor_cores for d in (p100, v100)] == [False, True]
    assert [d.profile.supports_bf16 for d in (t4, a100)] == [False, True]
    assert [d.async_dispatch for d in (t4, a100)] == [False, True]
    shared = [d.profile.max_shared_memory_bytes for d in (p100, v100, t4, a100, h100)]
    assert shared == [49152, 98304, 65536, 166912, 232448]


def test_an_unknown_name_gets_the_list():
    with pytest.raises(ValueError, match=r"'rtx-5090'\. Known GPUs: p100.*h200"):
        simulated_device("rtx-5090")


@pytest.mark.parametrize(
    ("text", "fleet"),
    [
        ("t4,h100", ["t4", "h100"]),
        ("2xT4, h100", ["t4", "t4", "h100"]),
        (" 2 X rtx3090 ,A100-80GB", ["rtx3090", "rtx3090", "a100-80gb"]),
    ],
)
def test_parse_fleet(text, fleet):
    assert parse_fleet(text) == fleet


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "name is missing"),
        ("t4,,h100", "name is missing"),
        ("2x", "name is missing"),
        ("0xt4", "at least 1"),
        ("99999999999xt4", "at most"),
        ("-1xt4", "unknown GPU"),
    ],
)
def test_a_bad_fleet_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_fleet(text)


def test_the_table_loads_no_array_library():
    code = "import sys, moorage_protocol.capabilities.gpu_catalog\n"
    code += "assert not {'numpy', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
