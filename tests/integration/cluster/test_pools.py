"""A pool whose two commands start and stop real workers."""

import contextlib
import json
import shlex

import moorage
from moorage_protocol.model import events as e
from tests.support.processes import MOORAGE, Daemons, assert_verifies, cli, is_gone, logged, until

START = """
echo "$1" >>started
[ -e sold-out ] && { echo no capacity >&2; exit 3; }
MOORAGE_CONFIG=/dev/null {worker} --dir state --simulate 2xt4 >"$1.log" 2>&1 &
echo $! >"$1.pid"
"""
STOP = '[ -e sold-out ] && exit 4; [ ! -e "$1.pid" ] || kill "$(cat "$1.pid")" 2>/dev/null; true'


@contextlib.contextmanager
def pooled(folder):
    start = START.replace("{worker}", shlex.join([*MOORAGE, "worker"]))
    scripts = (json.dumps(["sh", "-c", script, "sh", "{node}"]) for script in (start, STOP))
    (folder / "pools.toml").write_text(
        '[pools.lab]\nprovider = "commands"\ngpu = "T4"\ngpus = 2\nmax = 1\nidle = "1s"\n'
        "start = {}\nstop = {}\n".format(*scripts)
    )
    with contextlib.closing(Daemons(folder / "state")) as daemons:
        yield daemons, lambda: daemons.coordinator("--config", folder / "pools.toml")
    assert_verifies(daemons.dir)


def own_cluster():
    with moorage.local(workers=1) as client:
        return client.submit(pow, 2, 5).result(60)


def test_nodes_come_and_go_with_the_work_across_a_crash(tmp_path):
    with pooled(tmp_path) as (daemons, start):
        coordinator, client = start(), daemons.connect()
        session = client.session(list)
        session.call("append", 7).result(60)
        nested = client.submit(own_cluster)
        daemons.kill(coordinator)
        start()
        assert nested.result(60) == 32
        until(lambda: not client.pools()[0].nodes)
        (first,) = (tmp_path / "started").read_text().split()
        until(lambda: not client.workers(absent=True), 20)
        until(lambda: is_gone(int((tmp_path / f"{first}.pid").read_text())))
        assert session.call("copy").result(60) == [7]
        session.close()
        until(lambda: not client.pools()[0].nodes)
        ordered = [event.node for event in logged(daemons.dir, e.NodeOrdered)]
        assert (len(ordered), ordered) == (2, (tmp_path / "started").read_text().split())


def test_a_provider_that_fails_is_named_in_the_explanation(tmp_path):
    (tmp_path / "sold-out").touch()
    with pooled(tmp_path) as (daemons, start):
        start()
        job = daemons.connect().submit(pow, 2, 3)
        until(lambda: "sh exited with status 3: no capacity" in str(job.explain()))
        until(lambda: "cannot stop lab-" in cli("pools", dir=daemons.dir).stdout)
        job.cancel()
