import contextlib

import pytest

from moorage.store.tables.job_output import PART, OutputStore
from moorage.store.tables.payload_refs import PayloadRefs
from moorage_protocol.host.state_dir import Home
from moorage_protocol.model.views import Chunk
from moorage_protocol.payloads.payload_store import PayloadFiles
from tests.support.stores import open_store

pytestmark = pytest.mark.either_store


@pytest.fixture
def db(tmp_path, store):
    (home := Home(tmp_path)).prepare()
    with contextlib.closing(open_store(home, store)) as db:
        db.execute("BEGIN")
        yield db


@pytest.fixture
def payload_refs(db, tmp_path):
    return PayloadRefs(db, PayloadFiles(tmp_path / "payloads"))


@pytest.fixture
def output(db, payload_refs):
    return OutputStore(db, payload_refs)


def read_all(output, job):
    chunks, more, position = [], True, (0, 0)
    while more:
        page, more = output.read(job, *position, PART)
        if chunks := chunks + page:
            position = chunks[-1].ticket, chunks[-1].offset + len(chunks[-1].data)
    return chunks


def test_many_small_chunks_are_read_in_order_up_to_a_size(output):
    chunks = [Chunk(ticket, offset, 1, b"\0") for ticket in (1, 2) for offset in range(200)]
    for chunk in chunks:
        output.add("j", chunk)
    output.close("j", 1)
    assert output.read("j", 0, 0, 1 << 20) == (chunks, False)
    assert output.read("j", 1, 100, 65 * 128) == (chunks[100:228], True)


def test_long_output_goes_to_files_and_a_restart_loses_and_repeats_nothing(
    db, payload_refs, output
):
    size = 100_000
    chunks = [Chunk(1, n * size, 1 + n % 2, bytes([n]) * size) for n in range(50)]
    for count in range(7, 57, 7):
        for chunk in chunks[max(count - 10, 0) : count]:
            output.add("j", chunk)
        output.write()
        (output := OutputStore(db, payload_refs)).resume("j", 1)
        assert read_all(output, "j") == chunks[:count]
    assert output.close("j", 1).size == 50 * size
    assert read_all(output, "j") == chunks
    assert db.execute("SELECT count(*) FROM output").fetchone() == (0,)
    assert len(list(payload_refs.files.folder.iterdir())) == 5
    output.delete("j")
    payload_refs.delete_released_files()
    assert (read_all(output, "j"), list(payload_refs.files.folder.iterdir())) == ([], [])


@pytest.mark.parametrize("size", [1, 150_000, 2 * PART, 9 * PART])
def test_the_tail_is_the_end_of_the_last_attempt_from_rows_and_parts(output, size):
    assert output.tail("j", size) == []
    output.add("j", Chunk(1, 0, 1, b"earlier"))
    output.close("j", 1)
    whole = b"".join(bytes([n]) * 100_000 for n in range(25))
    for offset in range(0, len(whole), 100_000):
        output.add("j", Chunk(2, offset, 1, whole[offset : offset + 100_000]))
    running = output.tail("j", size)
    output.close("j", 2)
    assert output.tail("j", size) == running
    assert b"".join(chunk.data for chunk in running) == whole[-size:]
    assert running[0].offset == max(len(whole) - size, 0)


def test_ranks_chunks_that_come_again_are_merged_once(db, payload_refs):
    sent = [(0, 0, b"a\nb"), (0, 3, b"c"), (1, 0, b"x\n\n"), (0, 4, b"d\n")]
    for count in range(1, len(sent) + 1):
        (output := OutputStore(db, payload_refs)).resume("job", 1)
        for rank, offset, data in sent[:count]:
            output.merge("job", rank, Chunk(1, offset, 1, data))
        output.write()
    chunks = read_all(output, "job")
    merged = b"".join(chunk.data for chunk in chunks)
    assert merged == b"[rank 0] a\n[rank 0] bc\n[rank 1] x\n[rank 1] \n[rank 0] d\n"
    assert chunks[-1].offset + len(chunks[-1].data) == len(merged)
    output.delete("job")
    assert db.execute("SELECT count(*) FROM rank_output").fetchone() == (0,)
