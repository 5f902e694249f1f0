"""Has the installed release write the state directory that `test_stored_state.py` opens.

    unshare --uts sh -c 'hostname example; python -m tests.compat.write_state'

The work is done in a child that runs from `/` without this checkout on its path, so that nothing
which is stored names a folder of the machine.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from moorage_protocol.limits import RELEASE
from tests.support.checkpoints import tiny
from tests.support.hosts import free_address
from tests.support.paths import RELEASED

COMMIT = "0" * 40
SECRETS_KEY = "00" * 32
"""No key is kept with the state, so its reader writes this one back."""
PROGRAM = """
import glob, json, os, sys, time
import numpy as np
import moorage

sys.path[:] = [entry for entry in sys.path if entry.startswith((sys.prefix, sys.base_prefix))]
top = sys.argv[1]

class Point:
    def __init__(self, x):
        self.x = x
    def __repr__(self):
        return f"Point(x={self.x})"

class Counter:
    def __init__(self, start):
        self.total, self.weights = start, np.arange(4.0)
    def add(self, amount):
        self.total += amount
        return self.total, float(self.weights.sum())

def scale(values, by):
    return (values * by).tolist()

def shipped_value():
    import shipped
    return shipped.VALUE

with moorage.local(f"{top}/state", workers=1, cpu=True, retention="0.2s") as client:
    sealed = client.submit(str, "never fetched")
    while len(glob.glob(f"{top}/state/history/*")) < 2:
        assert list(client.map(abs, range(100), chunksize=1)) == list(range(100))
        time.sleep(0.3)

how = {"retention": "36500d", "listen": sys.argv[2]}
with moorage.local(f"{top}/state", workers=1, cpu=True, **how) as client:
    made = {
        "sealed": client.job(sealed.id),
        "erased": client.submit(str, "private"),
        "files": client.options(cwd=top, outputs="out", code=False).run(["sh", "-c", "seq 1 >out"]),
        "small": client.submit(pow, 2, 10),
        "large": client.submit(np.zeros, 20_000),
        "by value": client.submit(Point, 3),
        "raised": client.submit(int, "x"),
        "printed": client.run(["sh", "-c", "echo out; echo err >&2"]),
        "keyed": client.options(key="nightly").submit(pow, 3, 3),
        "keyed command": client.options(key="report").run(["echo", "first"]),
    }
    for job in made.values():
        job.exception()
    client.erase([made["erased"].id])
    made["small"].receipt().save(f"{top}/receipt.json")
    client.set_tenant("lab", weight=3, gpus=2)
    client.keys.create("ann", f"{top}/ann.key", tenant="lab")
    client.secrets.set("TOKEN", "a made-up value")
    waiting = client.options(hold=True, code=False, secrets=["TOKEN"], env={"A": "b"})
    made["queued and held"] = waiting.run(["sh", "-c", "echo $A ${#TOKEN}"])
    small = client.options(needs="memory=16MiB")
    made["session"] = session = small.options(key="tally").session(Counter, 10)
    session.call("add", 5).result()
    session.park()
    made["chat"] = chat = client.chat("example/tiny", system="Be brief.")
    reply = chat.say("Hello", max_tokens=8, temperature=0).result()
    later = client.options(needs="label=later", wait=True)
    made["queued"] = later.submit(scale, client.put(np.arange(3)), made["small"])
    made["queued with code"] = later.options(code=[f"{top}/shipped"]).submit(shipped_value)
    os.chdir(top)
    sending = later.options(code=["shipped"])
    made["queued command"] = sending.run(["python", "shipped/show.py"])
    assert all(made[name].accepted() for name in made if name.startswith("queued"))
    found = {name: each.id for name, each in made.items()}
    facts = {"ids": found, "reply": reply.text, "python": sys.version_info[:2]}
    with open(f"{top}/facts.json", "w") as file:
        json.dump(facts, file)
    client.__exit__(Exception)
"""


def _anonymous(entry):
    caches = "state/run", "state/cache", "state/code", "state/tenants"
    left_out = entry.name.startswith(caches) or entry.name.endswith(".key")
    return None if left_out else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with tempfile.TemporaryDirectory(prefix="example-") as folder:
        top = Path(folder)
        model = top / "hub/models--example--tiny"
        tiny(model / "snapshots" / COMMIT, dtype="bf16", num_hidden_layers=1, intermediate_size=64)
        (model / "refs").mkdir()
        (model / "refs/main").write_text(COMMIT)
        (top / "shipped").mkdir()
        (top / "shipped/__init__.py").write_text("VALUE = 7\n")
        (top / "shipped/show.py").write_text("import shipped\nprint(shipped.VALUE)\n")
        (top / "state").mkdir(0o700)
        (top / "state/secrets.key").write_text(SECRETS_KEY)
        env = os.environ | {"HF_HUB_CACHE": str(top / "hub"), "HF_HUB_OFFLINE": "1"}
        env["MOORAGE_SEGMENT_EVENTS"] = "100"
        argv = [sys.executable, "-c", PROGRAM, top, free_address()]
        subprocess.run(argv, cwd="/", env=env, check=True)
        with tarfile.open(RELEASED / f"{RELEASE}.tar.gz", "w:gz") as archive:
            for name in ("state", "hub", "facts.json", "receipt.json"):
                archive.add(top / name, name, filter=_anonymous)


if __name__ == "__main__":
    main()
