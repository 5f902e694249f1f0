import pickle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage import InvalidValue, Needs
from moorage_protocol.capabilities import (
    BackendMechanismCapabilities,
    NeuralOperatorCapabilities,
    RequiredCapabilities,
    SessionCapabilities,
    WeightLoweringCapability,
)
from moorage_protocol.capabilities.engine_offers import EngineNeed, EngineOffer
from moorage_protocol.capabilities.matching import ALL_RULES, match, match_amounts
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.limits import GIB
from moorage_protocol.record import digest_of
from tests.support.fleets import report
from tests.unit.runtime.core.test_launches import launch

EVERYTHING = Needs.parse(
    "gpu,subgroup_ops,f16,bf16,f64,async_dispatch,indirect_dispatch,tensor_ops,trap,"
    "distributed_collectives,max_workgroup_size=32x32,static_storage_bytes=1G,operators=exp,"
    "grouped_operations=relu2,weight_residencies=windowed,state_residencies=paged,"
    "weight_lowerings=bf16:dense,persistent_cache,output_observation,activation_inspection,"
    "prompt_cache,exact_completion,cc=9.0,shared_memory=200K,gpu_model=h100,label=zone=a,"
    "python=3.12,package=torch>=2.4,<3,cuda,compile_targets=sm_70,isolation=landlock,guest,"
    "gpu_models=h100,gpu_models=t4"
).replace(kernel=launch().kernel, environment=(("python", "3.12"),), engine=EngineNeed("e", "gguf"))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("20 GiB", 20 * GIB),
        ("20gb", 20 * 10**9),
        ("20G", 20 * GIB),
        ("1.5gi", 3 * GIB // 2),
        (7, 7),
    ],
)
def test_sizes(size, expected):
    assert Needs(memory=size).memory == expected


def test_the_command_line_form_equals_the_keywords():
    text = (
        " BF16, memory = 20G, gpu-model=A100,package=torch>=2.4,<3,package=NumPy,label=fast,cc>=8"
    )
    needs = Needs(
        bf16=True,
        memory="20GiB",
        gpu_model="A100",
        packages={"torch": "<3, >=2.4", "numpy": None},
        labels={"fast": ""},
        compute_capability="sm_80",
    )
    assert Needs.parse(text) == needs
    assert digest_of(Needs.parse(text)) == digest_of(needs)
    assert Needs.parse(str(needs)) == needs == pickle.loads(pickle.dumps(needs))


def test_a_default_that_is_spelt_out_changes_no_digest():
    assert digest_of(Needs(compute_capability=(0, 0), bf16=False)) == digest_of(Needs())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bf61", "Did you mean 'bf16'"),
        ("memroy=2G", "Did you mean 'memory'"),
        ("operators=sigmiod", "Did you mean 'sigmoid'"),
        ("memory=20", "Give a unit"),
        ("memory=-1G", "not a size"),
        ("memory", "needs a value"),
        ("memory<2G", "memory=VALUE"),
        ("memory=1G,memory=2G", "two values"),
        ("bf16=maybe", "neither true nor false"),
        ("cc=fast", "not a compute capability"),
        ("package=torch=>2", "not a version"),
    ],
)
def test_bad_needs_are_named(text, message):
    with pytest.raises(InvalidValue, match=message):
        Needs.parse(text)


@pytest.mark.parametrize(
    "needs", [{"bf61": True}, {"python": 3.10}, {"memory": 0.5}, {"memory": 2**70}, {"cpus": True}]
)
def test_bad_keywords_are_never_ignored(needs):
    with pytest.raises(InvalidValue):
        Needs(**needs)


@given(st.lists(st.sampled_from([*Needs.__struct_fields__, *",=<>.x1G-"]) | st.text(max_size=3)))
def test_any_text_is_read_or_refused_clearly(pieces):
    try:
        needs = Needs.parse("".join(pieces))
    except InvalidValue:
        return
    decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(needs), type=Needs)
    assert Needs(**decoded.given()) == needs


def test_every_need_has_a_rule_and_each_miss_is_listed():
    amounts = {"memory", "cpus", "host_memory", "gpus", "same_host", "processes", "mixed_models"}
    assert {*ALL_RULES, *amounts} == set(Needs.__struct_fields__)
    assert set(RequiredCapabilities.__struct_fields__) <= set(ALL_RULES)
    assert set(ALL_RULES) == {*EVERYTHING.given(), "gpu_share"}
    assert match(Needs(gpu_share=0.5), report("h100"))
    bare = msgspec.structs.replace(report(), owner_only=True)
    bare = msgspec.structs.replace(bare, device=msgspec.structs.replace(bare.device, f64=False))
    for need, value in EVERYTHING.given().items():
        assert match(Needs(**{need: value}), bare), need
    # A workgroup's axes and their product are two misses, and `gpu` and `kernel` make one.
    assert len(match(EVERYTHING, bare)) == len(EVERYTHING.given())


def test_a_report_that_offers_everything_is_granted():
    offered = report("h100", python="3.12.1", packages=(("torch", "2.5.0+cu124"),))
    mechanisms = BackendMechanismCapabilities(
        operators=NeuralOperatorCapabilities.of("exp"),
        weight_lowerings=[WeightLoweringCapability("bf16", "dense", "direct")],
        weight_residencies=["windowed"],
        state_residencies=["paged"],
        session=SessionCapabilities(True, True, True),
        prompt_cache=True,
        exact_completion=True,
        grouped_operations=["relu2"],
    )
    profile = msgspec.structs.replace(
        offered.device.profile,
        supports_distributed_collectives=True,
        supports_indirect_dispatch=True,
    )
    device = msgspec.structs.replace(offered.device, mechanisms=mechanisms, profile=profile)
    offered = msgspec.structs.replace(
        offered, device=device, labels=(("zone", "a"),), targets=(70, 90), isolation="namespaces"
    )
    engines = (EngineOffer("e", "gguf", device.mechanisms),)
    offered = msgspec.structs.replace(offered, builds_environments=True, engines=engines)
    assert match(EVERYTHING, offered) == ()


@pytest.mark.parametrize(
    ("needs", "model", "misses"),
    [
        (
            "bf16,memory=20G",
            "t4",
            ["bf16: needed, not offered", "memory: needs 20.0 GiB, has 14.8 GiB"],
        ),
        ("shared_memory=80K", "v100", []),
        ("shared_memory=80K", "t4", ["shared_memory: needs 80.0 KiB, has 64.0 KiB"]),
        ("max_workgroup_size=64x64", "t4", ["threads per workgroup: needs 4096, has 1024"]),
        ("gpu_model=rtx4090", "rtx4090", []),
        ("python=3.1", "t4", ["python: needs ==3.1.*, has 3.11.7"]),
        ("gpu=false,f16", "t4", ["f16: needed, not offered"]),
    ],
)
def test_misses(needs, model, misses):
    needs = Needs.parse(needs)
    found = match(needs, report(model)) + match_amounts(needs, report(model))
    assert list(map(str, found)) == misses


def test_an_a100_is_not_an_a10():
    assert match(Needs(gpu_model="A10"), report("a100"))
    assert not match(Needs(gpu_model="A10"), report("a10"))


def test_durations():
    assert [parse_seconds(d, "") for d in (2, "90", "15m", "7 days")] == [2, 90, 900, 604800]
    for bad in (0, -1, float("nan"), "soon", True):
        with pytest.raises(InvalidValue):
            parse_seconds(bad, "timeout")
