import msgspec
import pytest

from moorage import InvalidValue, Needs
from moorage_protocol.capabilities.gpu_catalog import parse_fleet
from moorage_protocol.capabilities.gpu_shares import on_fleet
from moorage_protocol.capabilities.matching import match
from tests.support.fleets import report

EITHER = {"gpu_models": ("A100", "H100")}
MEANT = {
    "gpus=0": {"gpu": False},
    "num_gpus=0,num_cpus=2": {"gpu": False, "cpus": 2},
    "gpu=1": {"gpu": True},
    "gpus=1": {"gpus": 1},
    "gpu=2": {"gpu": True, "gpus": 2},
    "H100": {"gpu_model": "H100"},
    "RTX 4090": {"gpu_model": "RTX 4090"},
    "accelerator_type=A100-80G": {"gpu_model": "A100-80GB"},
    **{each: {"gpu_model": "T4"} for each in ("NVIDIA_TESLA_T4", "accelerator_type:T4=0.001")},
    "cpu=4,gres/gpu=2": {"cpus": 4, "gpu": True, "gpus": 2},
    "gres/gpu:a100=2": {"gpu_model": "a100", "gpus": 2},
    "gres/gpu:a100:2": {"gpu_model": "a100", "gpus": 2, "same_host": True},
    "A10G": {"gpu_model": "A10G"},
    "h100:1": {"gpu_model": "h100"},
    **{each: {"gpu_model": "h100", "gpus": 8} for each in ("h100:8", "8xh100", "gpus=h100:8")},
    "--gres=gpu:h100:8": {"gpu_model": "h100", "gpus": 8, "same_host": True},
    "gpu:2": {"gpu": True, "gpus": 2, "same_host": True},
    "gpu:1": {"gpu": True},
    **dict.fromkeys(("gpu_model=A100|H100", "H100 or A100", "gpu_model=A100,H100"), EITHER),
    "A100|H100:2": EITHER | {"gpus": 2},
    "gpu_model=A100/80GB": {"gpu_model": "A100/80GB"},
    "mem=20G": {"host_memory": 20 << 30},
    "vram=20G": {"memory": 20 << 30},
    "bfloat16,fp16,sm_80": {"bf16": True, "f16": True, "compute_capability": (8, 0)},
    "cpu,cpus=0.5": {"gpu": False, "cpus": 1},
    "cpu=2500m": {"cpus": 3},
    "--cpus-per-task=8": {"cpus": 8},
    "gpus=0.25": {"gpu": True, "gpu_share": 0.25},
    "t4:0.5": {"gpu_model": "t4", "gpu_share": 0.5},
    "label=e\u0301quipe": {"labels": (("\xe9quipe", ""),)},
}


@pytest.mark.parametrize("text", MEANT)
def test_needs_as_users_of_slurm_and_ray_write_them(text):
    assert Needs.parse(text).given() == MEANT[text]


@pytest.mark.parametrize("model", ["A100|H100", "A100-80G", "h100:2", "TITAN X (Pascal)", "a:b:2"])
def test_a_change_leaves_the_other_needs_as_they_were_stored(model):
    stored = {"gpu_model": model, "labels": (("cafe\u0301", ""),)}
    assert msgspec.convert(stored, Needs).replace(f16="yes").given() == stored | {"f16": True}


def test_keywords_are_read_alike():
    assert Needs(num_gpus=0.5, num_cpus=1.5) == Needs.parse("gpu=0.5,cpus=2")
    assert Needs(gpu_model=["H100", "A100"]).given() == EITHER
    assert Needs(gpus=0).gpu is False
    assert Needs(**EITHER).replace(gpu_model="T4").given() == {"gpu_model": "T4"}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("gpu=1.5", "neither a part of one GPU nor a whole number"),
        ("gpu,gpus=0", "gpu is given two values"),
        ("gpu=0.5,memory=1G", "cannot be combined"),
        ("num_cpus=2", "Add num_gpus=0 or num_gpus=1"),
        ("mem=4000", "Give a unit"),
        ("gres/gpu:a100>=2", "unknown need"),
        ("gres=mps:50", "is not like gpu:2"),
        ("gpus=a100:2|h100:4", "one count for all"),
        ("h100:2,a100:2", "all of them, or a choice"),
        ("1xh100,1xa100", "all of them, or a choice"),
        ("gres=gpu:a100:2,gpu:v100:2", "all of them, or a choice"),
        ("gpu=4090", "Give gpu_model=4090 or gpus=4090"),
        ("gres=gpu:4090", "may be a card or a number"),
        ("gpu_model>=A100", "cards have no order"),
        ("gpu_model=a100 or newer", "cards have no order"),
        ("a100+", "unknown need"),
        ("fp8", "unknown need"),
    ],
)
def test_what_is_unclear_is_refused(text, why):
    with pytest.raises(InvalidValue, match=why):
        Needs.parse(text)


def test_a_choice_matches_each_of_its_cards_and_no_other():
    either = Needs.parse("A100|H100")
    assert match(either, report("a100")) == match(either, report("h100")) == ()
    assert [*map(str, match(either, report("a10")))] == [
        "gpu_model: needs A100 or H100, has NVIDIA A10"
    ]
    assert Needs.parse(str(either)) == either


def test_a_choice_that_an_earlier_release_logged_keeps_its_verdict():
    assert match(msgspec.convert({"gpu_model": "A100|H100"}, Needs), report("a100"))


def test_a_part_of_a_gpu_has_a_size_only_among_equal_cards():
    fleet = [report(), report("t4"), report("h100"), report("a100-80gb")]
    assert on_fleet(Needs.parse("t4:0.5"), fleet).memory == 7177 << 20
    assert on_fleet(Needs.parse("gpu=0.5,bf16"), fleet).memory == 38478 << 20
    with pytest.raises(InvalidValue, match=r"7\.0 GiB of Tesla T4 or 37\.6 GiB of NVIDIA H100"):
        on_fleet(Needs(gpu=0.5), fleet)
    with pytest.raises(InvalidValue, match="knows no GPU"):
        on_fleet(Needs(gpu=0.5), fleet[:1])


def test_fleets_as_people_write_them():
    text = "H100:2, 2 * Tesla T4, NVIDIA A100 80GB, rtx-4090, H100 PCIe, h200x1, NVIDIA A10"
    meant = ["h100", "h100", "t4", "t4", "a100-80gb", "rtx4090", "h100-pcie", "h200", "a10"]
    assert parse_fleet(text) == meant


@pytest.mark.parametrize("card", ["a6000", "b200", "l40", "a10g", "v100-32gb", "nvidia", "rtx"])
def test_no_other_card_is_taken_or_suggested(card):
    with pytest.raises(ValueError, match=f"unknown GPU '{card}'. Known GPUs: p100"):
        parse_fleet(card)
