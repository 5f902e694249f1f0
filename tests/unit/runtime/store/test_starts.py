"""What the log's store keeps of a payload that is in a bucket."""

import pickle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.store.bucket.starts import start_of
from moorage_protocol.limits import MIB
from moorage_protocol.model.process_spec import ProcessSpec
from moorage_protocol.payloads.payload_store import SALT, first_part, pieces_of

LONG_LAUNCH = msgspec.msgpack.encode(ProcessSpec(cwd=b"/", sealed_env=bytes(MIB)))


def kept_of(*parts):
    whole, reads = b"".join(pieces_of(parts, None)[0]), []
    kept = start_of(lambda most: reads.append(most) or whole[:most])
    assert whole.startswith(kept)
    return kept, max(reads)


@pytest.mark.parametrize("first", [b"Traceback " * 3000, LONG_LAUNCH], ids=["error", "launch"])
@pytest.mark.parametrize("more", [1, 20_000])
def test_what_the_coordinator_reads_is_kept_whole(first, more):
    kept, _ = kept_of(first, *[b"x" * 50] * more)
    assert first_part(kept) == first
    assert not kept.endswith(b"x")


def test_a_large_value_is_neither_kept_nor_read():
    kept, read = kept_of(pickle.dumps(bytes(8 * MIB)))
    assert (len(kept), read) == (SALT, 64 * 1024)
    assert len(kept_of(msgspec.msgpack.encode(["a transcript"] * 100_000))[0]) == SALT


@given(st.integers(0, 1 << 63) | st.integers(0, 9000), st.binary(), st.sampled_from([0, 70_000]))
def test_a_sender_may_have_sent_anything(count, rest, padding):
    whole = bytes(SALT) + count.to_bytes(8, "little") + rest + b"\x91" * padding
    kept = start_of(lambda most: whole[:most])
    assert whole.startswith(kept)
    assert len(kept) >= SALT
