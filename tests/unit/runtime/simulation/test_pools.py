"""`moorage simulate` with pools. A node is ordered in the second after its job arrives."""

import pytest

from moorage.audit import verify
from moorage.core.policy.scaling import nodes
from moorage.core.policy.scaling.plan import Plan
from moorage_protocol.errors import InvalidValue

POOL = """\
[pools.small]
provider = "slurm"
script = "lend.sbatch"
gpu = "t4"
max = 2
price = 36
idle = "100s"
startup = "59s"
"""
WORKER = '[[workers]]\ngpu = "t4"\n'


@pytest.fixture
def play(simulate, write):
    def play(fleet, rows, *args, **options):
        trace = write("arrival,duration,gpus,needs\n" + "".join(f"{row}\n" for row in rows))
        return simulate("--fleet", write(fleet, "fleet.toml"), "--trace", trace, *args, **options)

    return play


def test_a_node_is_paid_for_from_its_order_until_it_was_idle(play, tmp_path):
    """From 1 s to 60 + 741 + 100 s."""
    found = play(POOL, ["0,741,,"], "--out", tmp_path / "out")
    pool = {"nodes": 1, "peak_nodes": 1, "node_hours": 0.25, "cost": 9, "utilisation": 0.8233}
    assert (found["pools"], found["cost"], found["utilisation"]) == ({"small": pool}, 9, 0.8233)
    assert (found["wait"]["max"], found["seconds"], found["workers"]) == (60, 801, 0)
    assert verify(tmp_path / "out").problem is None
    text = play(POOL, ["0,741,,"], "--plot", tmp_path / "run.svg", text=True)
    assert "small: node-hours 0.25 (82% busy) small: cost 9.00" in " ".join(text.split())


def test_a_busy_worker_is_waited_for_before_a_node_is_ordered(play):
    assert play(WORKER + POOL, ["0,29,,"] * 2)["pools"]["small"]["nodes"] == 0
    found = play(WORKER + POOL, ["0,200,,"] * 2)
    assert (found["wait"]["max"], found["cost"]) == (30 + 59, 3.59)
    assert found["utilisation"] == round(400 / (289 + 359), 4)


def test_the_minimum_is_there_from_the_beginning_to_the_last_job(play):
    found = play(POOL + "min = 1", ["0,10,,", "990,10,,"])
    assert (found["wait"]["max"], found["cost"]) == (0, 10)


def test_the_cheapest_pool_that_can_run_a_job_gets_it(play):
    large = '[pools.large]\ngpu = "h100"\ngpus = 2\nmax = 2\nprice = 360\nidle = 1\nstartup = 9\n'
    found = play(POOL + large, ["0,10,,", "500,10,4,bf16", "0,10,5,bf16", "0,10,,label=absent"])
    assert found["refusals"] == {"gpus": 1, "label absent": 1}
    assert {name: pool["nodes"] for name, pool in found["pools"].items()} == {
        "large": 2,
        "small": 1,
    }


def test_a_log_is_replayed_with_its_own_pools_or_with_others(play, simulate, write, tmp_path):
    log = tmp_path / "out"
    first = play(WORKER + POOL, ["0,200,,"] * 2 + ["1000,200,,"] * 2, "--out", log)
    same = simulate("--log", log)
    assert same["actual"] == {k: same[k] for k in same["actual"]}
    assert (same["workers"], same["pools"], same["cost"]) == (1, first["pools"], 7.18)
    faster = POOL.replace("59s", "9s")
    other = simulate("--log", log, "--fleet", write(faster, "fleet.toml"))
    assert (other["workers"], other["wait"]["max"], other["cost"]) == (1, 39, 6.18)
    only = simulate("--log", log, "--fleet", write("workers = []\n" + faster, "fleet.toml"))
    assert (only["workers"], only["wait"]["max"], only["cost"]) == (0, 10, 12.36)
    bought = simulate("--log", log, "--fleet", "2xt4")
    assert (bought["pools"], bought["cost"], bought["actual"]["cost"]) == ({}, 0, 7.18)


def test_time_in_which_nothing_happens_costs_no_review(play, monkeypatch):
    looks, is_due = [], nodes.is_due
    monkeypatch.setattr(nodes, "is_due", lambda cluster: looks.append(1) or is_due(cluster))
    assert play(POOL, ["0,7d,,", "14d,1,,"])["pools"]["small"]["nodes"] == 2
    assert len(looks) < 25


def test_a_run_ends_even_if_nodes_are_ordered_in_vain(play, monkeypatch):
    class Wasteful(Plan):
        def __init__(self, cluster):
            super().__init__(cluster)
            self.orders += [("small", "")] * bool(cluster.state.needs and not cluster.state.nodes)

    monkeypatch.setattr(nodes, "Plan", Wasteful)
    assert "again and again" in play(POOL, ["0,1,,"])["notes"][-1]


@pytest.mark.parametrize(
    ("fleet", "args", "message"),
    [
        (POOL.replace("59s", "15m"), [], "line 1: .* shorter than its start_timeout"),
        (WORKER + POOL.replace("price", "prize"), [], "line 3: .*Did you mean 'price'"),
        (POOL.replace("max = 2", "max = 0"), [], "there are no workers"),
        ("pools = 3", [], "give each pool a table"),
        ("[pools]\nmax = 3", [], "give a table for each"),
        (POOL, ["--policy", 2], "has no pools"),
    ],
)
def test_wrong_pools(play, fleet, args, message):
    with pytest.raises(InvalidValue, match=message):
        play(fleet, ["0,1,,"], *args)
