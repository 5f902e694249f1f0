"""A state directory of each released format must open, whole, and verify."""

import gzip
import sqlite3

import pytest

import moorage
from moorage.audit import verify
from moorage_protocol.payloads.payload_store import split
from moorage_workers.runner.sessions import checkpoint
from tests.support.paths import RELEASED
from tests.unit.runtime.store.forgery import tree_of


@pytest.mark.parametrize("path", sorted(RELEASED.glob("format-*.sqlite.gz")), ids=lambda p: p.name)
def test_a_released_log_verifies_and_can_be_built_on(path, tmp_path):
    (tmp_path / "log.sqlite").write_bytes(gzip.decompress(path.read_bytes()))
    found = verify(tmp_path / "log.sqlite")  # These copies lack their payload files.
    assert (found.problem, found.decisions > 100) == (None, True)
    with sqlite3.connect(tmp_path / "log.sqlite") as db:
        finished = db.execute("SELECT count(*) FROM finished").fetchone()[0]
    db.close()
    with moorage.local(tmp_path, workers=0) as client:
        assert len([job for job in client.jobs() if job.finished]) >= finished
    assert verify(tmp_path / "log.sqlite").ok


def test_needs_that_are_read_otherwise_today_count_as_they_were_stored(old, tmp_path):
    program = """
import moorage, sys
with moorage.local(sys.argv[1], simulate="t4") as client:
    turn = client.options(needs="gpu_model=A100|H100").generate(sys.argv[1], "hi")
    assert isinstance(turn.exception(), moorage.Unsatisfiable)
"""
    done = old.python("-c", program, tmp_path, text=True)
    assert done.returncode == 0, done.stderr
    assert verify(tmp_path).problem is None


def test_keys_and_erasures_of_a_released_log_still_count(tmp_path):
    stored = (RELEASED / "format-2.sqlite.gz").read_bytes()
    (tmp_path / "log.sqlite").write_bytes(gzip.decompress(stored))
    with moorage.local(tmp_path, workers=0, retention="36500d") as client:
        keys = {key.name: bool(key.revoked) for key in client.keys.list(revoked=True)}
        assert keys == {"fleet": False, "ann": True}
        with pytest.raises(moorage.Erased):
            client.job(client.jobs(user="ann")[0]).result()


def test_a_released_checkpoint_loads():
    stored = gzip.decompress((RELEASED / "checkpoint-1.gz").read_bytes())
    base, view = checkpoint.load_released(split(bytearray(stored)))
    base += 1
    assert view.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("format", "size", "root"),
    [(1, 74, "fc6f7c80d7893c8f9669a1be0c1cb04e"), (2, 24, "eebf7bccb10282eeba9bfe938b8f0e15")],
)
def test_the_tree_of_a_released_log_never_changes(tmp_path, format, size, root):
    """Checkpoints have signed it."""
    stored = (RELEASED / f"format-{format}.sqlite.gz").read_bytes()
    (tmp_path / "log.sqlite").write_bytes(gzip.decompress(stored))
    found = tree_of(tmp_path)
    assert (found.size, found.root.hex()[:32]) == (size, root)
