"""Which nodes are ordered and given back. The fault seeds cover the calls to providers."""

import pytest
from msgspec.structs import replace

from moorage.core.explain.jobs import explain_needs
from moorage.core.explain.pool_text import pool_infos, reasons
from moorage.core.policy import deadlocks
from moorage.core.policy.engine_sizing import footprint_on
from moorage.core.policy.scaling import nodes
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.host.pool_settings import read_pools
from moorage_protocol.limits import GIB
from moorage_protocol.model import events as e
from moorage_protocol.model.inference import Serving
from moorage_protocol.model.pools import pool_of
from tests.support.fleets import Core, checkpoint, report

SMALL = {"gpu": "t4", "max": 4, "price": 1}
LARGE = {"gpu": "h100", "gpus": 4, "max": 3, "price": 12}


class Scaled(Core):
    def __init__(self, **tables):
        super().__init__()
        self.set(**tables)

    def set(self, **tables):
        self.record(e.PoolsSet(tuple(each.pool for each in read_pools(tables, "pools", False))))

    def review(self, seconds=0):
        """The pools of the nodes that are ordered."""
        self.state.time += seconds * 1000
        before = len(self.events)
        if nodes.is_due(self.cluster):
            self.record(e.PoolsReviewed())
        return [pool_of(x.node) for x in self.events[before:] if isinstance(x, e.NodeOrdered)]

    def boot(self, model=None, **fields):
        for name, node in list(self.state.nodes.items()):
            pool = self.state.pools[node.pool].pool
            offered = report(model or {"small": "t4", "large": "h100"}[node.pool], **fields)
            offered = replace(offered, labels=pool.offers.labels)
            for number in range(pool.workers * (node.phase == "starting")):
                self.join(f"{name}-{number}", offered, host=name, node=name)

    @property
    def phases(self):
        return [node.phase for node in self.state.nodes.values()]

    def why(self, job):
        return " ".join(reasons(self.cluster, self.state.jobs[job]))


@pytest.mark.parametrize(
    ("jobs", "ordered"),
    [
        ([Needs()], ["small"]),
        ([Needs(bf16=True)], ["large"]),
        ([Needs(bf16=True)] * 5, ["large"] * 2),
        ([Needs(labels="pool=large"), Needs(), Needs()], ["large"]),
        ([Needs(memory=7 * GIB)] * 3, ["small"] * 2),
        ([Needs()] * 7, ["small"] * 4 + ["large"]),
        ([Needs(gpus=3)], ["small"] * 3),
        ([Needs(gpus=2, same_host=True)], ["large"]),
        ([Needs(gpus=6)], ["large"] * 2),
        ([Needs()] * 1000, ["small"] * 4 + ["large"] * 3),
    ],
)
def test_waiting_work_starts_the_cheapest_nodes_once(jobs, ordered):
    core = Scaled(small=SMALL, large=LARGE)
    for number, needs in enumerate(jobs):
        core.submit(f"j{number}", needs)
    assert (core.review(), core.review(60)) == (ordered, [])
    core.boot()
    assert sum(job.phase == "running" for job in core.state.jobs.values()) == min(len(jobs), 16)


@pytest.mark.parametrize(
    "needs",
    [Needs(gpus=13), Needs(gpus=5, same_host=True), Needs(memory=99 * GIB), Needs(labels="a=b")],
)
def test_what_no_pool_could_run_is_refused(needs):
    core = Scaled(small=SMALL, large=LARGE)
    core.submit("job", needs)
    assert (core.outcomes["job"].state, core.review()) == ("refused", [])


def test_a_job_waits_a_while_for_a_busy_worker_and_a_quota_orders_nothing():
    core = Scaled(small=SMALL)
    core.allow("default", gpus=2)
    core.join("fixed", report("t4"))
    for job in "abcd":
        core.submit(job)
    assert core.review(29) == []
    assert core.why("b") == "The pool small may start a node for it in 1 s."
    assert (core.review(1), core.review(100)) == (["small"], [])


def test_an_idle_node_is_given_back_down_to_the_minimum_and_its_cost_is_kept():
    core = Scaled(small=SMALL | {"min": 1, "price": 6})
    assert core.review() == ["small"]
    core.submit("a")
    core.submit("b")
    assert core.review() == ["small"]
    core.boot()
    core.review(3300)
    core.end("a")
    core.end("b")
    core.review(299)
    assert core.phases == ["ready", "ready"]
    core.review(1)
    assert core.phases == ["ready", "released"]
    core.record(e.NodeEnded(list(core.state.nodes)[1]))
    core.review(1800)
    assert (core.phases, next(pool_infos(core.state)).cost) == (["ready"], 6 + 9)


@pytest.mark.parametrize(("recovery", "phase"), [("replay", "released"), ("none", "ready")])
def test_an_idle_session_is_parked_first_if_it_can_be(recovery, phase):
    core = Scaled(small=SMALL)
    core.session("session", recovery=recovery)
    core.review()
    core.boot()
    core.opened("session")
    core.review(300)
    assert core.phases == ["ready"]
    if recovery != "none":
        core.end("session", "parked", saved=True)
    core.review(1)
    assert core.phases == [phase]
    core.call("call", "session")
    assert core.review() == ["small"] * (phase == "released")


def test_a_pool_that_fails_backs_off_and_the_next_is_used():
    core = Scaled(small=SMALL | {"start_timeout": "1m"}, large=LARGE)
    core.submit("only", Needs(labels="pool=small"))
    for rest in 30, 60, 120:
        assert core.review() == ["small"]
        core.review(60)
        core.record(e.NodeEnded(*core.state.nodes))
        assert "as it has failed: 0 of 1 workers joined in 1" in core.why("only")
        assert core.review(rest - 1) == []
        core.state.time += 1000 * (rest < 120)
    core.submit("any")
    assert core.review() == ["large"]


def test_two_pools_that_never_deliver_do_not_keep_a_job_from_a_third():
    core, ordered = Scaled(a=SMALL, b=SMALL | {"price": 2}, c=SMALL | {"price": 3}), []
    core.submit("job")
    for _ in range(4):
        ordered += core.review()
        core.review(900)
        core.record(e.NodeEnded(*core.state.nodes))
    assert ordered == [*"abca"]


def test_a_worker_with_less_than_was_declared_is_turned_away():
    core = Scaled(large=LARGE)
    core.submit("job")
    core.review()
    core.boot("a10")
    assert not core.state.workers
    assert "has less than the pool large declares" in core.why("job")


def test_a_job_is_refused_once_its_pool_is_known_to_lack_what_it_needs():
    core = Scaled(small=SMALL)
    core.submit("job", Needs(cpus=8))
    core.review()
    core.boot(cpus=4)
    core.record(e.JobsReviewed(tuple(core.cluster.to_review)))
    assert core.outcomes["job"].state == "refused"


def test_a_lower_maximum_lets_running_work_end():
    core = Scaled(small=SMALL)
    core.submit("job")
    core.review()
    core.boot()
    core.set(small=SMALL | {"max": 0})
    core.review()
    core.record(e.DrainRequested(worker := next(iter(core.state.workers)), "user", undo=True))
    assert (core.phases, core.state.workers[worker].drained) == (["draining"], True)
    core.end("job")
    core.review()
    assert (core.phases, core.outcomes["job"].state) == (["released"], "succeeded")


@pytest.mark.parametrize(
    ("needs", "quota"), [(Needs(), 1), (Needs(memory=GIB), None), (Needs(cpus=8), None)]
)
def test_a_large_node_is_cheaper_only_for_jobs_that_can_fill_it(needs, quota):
    alike = {"gpu": "t4", "max": 8, "cpus": 8}
    core = Scaled(small=alike | {"price": 1}, large=alike | {"gpus": 8, "price": 7})
    core.allow("default", gpus=quota)
    for number in range(8):
        core.submit(f"j{number}", needs)
    assert set(core.review()) == {"small"}


def test_the_last_node_is_for_the_most_urgent_job():
    core = Scaled(small=SMALL | {"max": 1})
    core.submit("early")
    core.submit("urgent", priority=9)
    core.review()
    assert [node.job for node in core.state.nodes.values()] == ["urgent"]


def test_a_job_that_waits_for_its_child_is_stuck_only_at_the_maximum():
    core = Scaled(small=SMALL)
    core.submit("parent")
    core.review()
    core.boot()
    core.submit("child")
    assert not deadlocks.find(core.cluster, {"parent": ["child"]})
    core.set(small=SMALL | {"max": 1})
    assert deadlocks.find(core.cluster, {"parent": ["child"]})


@pytest.mark.parametrize("fate", ["ends", "is broken"])
def test_nodes_that_fail_soon_after_joining_are_ordered_ever_more_rarely(fate):
    core, times = Scaled(small=SMALL | {"min": 1}), []
    for second in range(220):
        if core.review(1):
            times.append(second)
            core.boot()
            (node,) = core.state.nodes
            core.record(
                e.NodeFailed(node, "gone") if fate == "ends" else e.ProbeFailed(f"{node}-0", "bad")
            )
            core.review()
            core.record(e.NodeEnded(node))
    assert times == [0, 30, 90, 210]


def test_a_share_that_no_new_worker_has_free_is_refused():
    core = Scaled(small=SMALL)
    core.submit("job", Needs(memory=report("t4").device.memory - 1))
    core.review()
    (node,), digest = core.state.nodes, "d" * 24
    core.record(e.ReportDefined(digest, offered := report("t4", labels=(("pool", "small"),))))
    free = offered.device.memory - GIB // 2
    core.record(e.WorkerOffered(e.Offer("w", "i1", "host", 1, digest, free, node=node)))
    assert "cannot run it: free memory" in core.why("job")
    core.review(300)
    core.record(e.NodeEnded(node))
    assert core.review(300) == []


def test_a_node_whose_cpus_are_taken_has_no_room_for_more():
    core = Scaled(large=LARGE | {"cpus": 4})
    core.submit("first", Needs(cpus=4))
    core.review()
    core.boot()
    core.submit("second", Needs(cpus=4))
    assert core.review(30) == ["large"]


def test_a_pool_with_a_new_card_replaces_its_nodes():
    core = Scaled(small=SMALL | {"min": 1})
    core.review()
    core.boot()
    core.restart()
    core.set(small=SMALL | {"min": 1, "gpu": "h100"})
    (node,) = core.state.nodes
    core.join(f"{node}-0", report("t4", labels=(("pool", "small"),)), True, node, node=node)
    core.submit("job", Needs(bf16=True))
    assert core.review() + core.review() == ["small"]
    assert core.phases == ["released", "starting"]


def test_needs_quotas_and_models_are_judged_by_the_pools_too():
    core = Scaled(large=LARGE)
    assert explain_needs(core.cluster, Needs(gpus=8)).satisfiable
    assert not explain_needs(core.cluster, Needs(gpus=13)).satisfiable
    offers = core.state.pools["large"].pool.offers
    assert footprint_on(checkpoint(50), Serving(), offers.device).dtype == "bf16"
    core.allow("default", gpus=1)
    core.submit("gang", Needs(gpus=2))
    assert core.outcomes["gang"].miss.need == "quota of GPUs"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"max": None}, "give its max"),
        ({"min": 3}, "max must be from its min"),
        ({"provider": "slrum"}, "slurm"),
        ({"pod": "a.yaml"}, "the provider commands takes no pod"),
        ({"stop": None}, "needs stop"),
        ({"start": "sh up.sh"}, "give a list of words"),
        ({"price": "$2"}, "is not a plain number"),
        ({"price": float("nan")}, "is not a plain number"),
        ({"gpus": 2}, "say which they are"),
        ({"gpu": "h10O"}, "unknown GPU 'h10O'. Give its memory too, or choose from: p100"),
        ({"gpu": "Tesla T4", "memory": 16}, "16 is only 16 B. Give a unit"),
        ({"idle_timeout": "5m"}, "idle'?[.?]$"),
        ({"idel": "5m"}, "idle"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(change, said):
    table = {"provider": "commands", "max": 2, "start": ["a"], "stop": ["b"]} | change
    with pytest.raises(InvalidValue, match=f"(?s)^cheap among the pools: .*{said}"):
        read_pools({"cheap": {k: v for k, v in table.items() if v is not None}}, "pools")
