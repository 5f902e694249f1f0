"""Signing URLs for peers' transfers, and entering what they have sent into the catalog.

The coordinator does not see the bytes, so a digest is only the sender's claim, which each reader
checks. That harms nobody else while a digest has one sender. Before it gets a second, who could
then read the first one's copy or be given it, the coordinator checks both copies itself. An
admin may name any payload, so one that another has claimed is checked before it stands for theirs.
"""

import hashlib
import re
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.coordinator.bucket.watching import Watch
from moorage.coordinator.payload_access import may_name, note_sender
from moorage.store.bucket.catalog import Entry, name_of, now_ms
from moorage.store.bucket.files import BucketFiles
from moorage.store.bucket.starts import start_of
from moorage.store.ledger import Ledger
from moorage_protocol import limits
from moorage_protocol.ids import new_id
from moorage_protocol.model.keys import Key
from moorage_protocol.model.work import Ref
from moorage_protocol.wire.transfer_messages import (
    BucketUpload,
    Finish,
    Get,
    Put,
    Reply,
    Request,
    SignPart,
    Touch,
    part_count,
    part_size,
)

T = TypeVar("T")
_MISSING, _BUSY, _DONE = Reply("missing"), Reply("busy"), Reply("done")
_WAITING = 4096
_DIGEST = re.compile("[0-9a-f]{64}")


class _Arrival(NamedTuple):
    start: bytes
    is_sound: bool = True
    is_rival_sound: bool = True


def _name(key: Key, ref: Ref, token: str) -> str:
    """No other key can name it, and the size cannot change after the quota has allowed it."""
    claim = f"{key.public} {ref.size} {token}".encode()
    return name_of(ref.digest, hashlib.sha256(claim).hexdigest()[:32])


class BucketTransfers:
    def __init__(
        self,
        ledger: Ledger,
        files: BucketFiles,
        calls: BucketCalls,
        watch: Watch,
        heard: dict[str, float],
        answer: Callable[[bytes, Reply], None],
    ) -> None:
        """`heard` gets the time of each upload's latest request, by its name."""
        self._ledger, self._files, self._calls, self._answer = ledger, files, calls, answer
        self._bucket, self._catalog, self._heard = files.bucket, files.catalog, heard
        self._watch = watch
        self._routes: dict[Hashable, bytes] = {}
        """A peer that has waited for long asks again, on a new connection."""

    def take(self, route: bytes, key: Key, request: Request) -> None:
        """Within a cycle, for a request that the key may make."""
        if reply := self._reply(route, key, request):
            self._answer(route, reply)

    def review(self, is_valid: Callable[[Key], bool]) -> None:
        """A URL that was signed cannot be taken back."""

    def close(self) -> None:
        self._calls.close()

    def _later(
        self, route: bytes, name: Hashable, call: Callable[[], T], then: Callable[[T], Reply]
    ) -> Reply | None:
        if name not in self._routes and len(self._routes) >= _WAITING:
            return _BUSY
        self._routes[name] = route
        self._calls.start(
            name,
            call,
            lambda result: self._answer(self._routes.pop(name), then(result)),
            lambda problem: self._answer(self._routes.pop(name), Reply("busy", problem=problem)),
        )
        return None

    def _signed(self, route: bytes, sign: Callable[[], str]) -> Reply | None:
        """On a thread too, since credentials that have run out are fetched anew."""
        return self._later(route, ("sign", route), sign, lambda url: Reply("ok", url=url))

    def _reply(self, route: bytes, key: Key, request: Request) -> Reply | None:
        ref = request.ref
        if isinstance(request, Touch):
            return self._touch_checked(route, key, request)
        if isinstance(request, Get):
            if self._watch.doubt:
                return Reply("busy", problem=self._watch.doubt)
            entry = self._catalog.get(ref.digest)
            if not entry or entry.size != ref.size:
                return _MISSING
            if entry.unsent:
                return _BUSY
            return self._signed(route, lambda: self._bucket.url_to_read(entry.name))
        if not (_DIGEST.fullmatch(ref.digest) and 0 < ref.size <= limits.PAYLOAD):
            return Reply("refused", problem=f"{ref.digest!r} is not a payload's digest")
        if isinstance(request, Put):
            return self._begin(route, key, request)
        name, upload = _name(key, ref, request.upload.token), request.upload.id
        self._heard[name] = time.monotonic()
        if isinstance(request, SignPart):
            if (size := part_size(ref.size, request.part)) <= 0:
                return Reply("refused", problem=f"the payload has no part {request.part}")
            return self._signed(
                route, lambda: self._bucket.url_of_part(name, upload, request.part, size)
            )
        return self._finish(route, key, request, name)

    def _touch(self, key: Key, request: Request) -> Reply:
        if not self._files.touch(request.ref):
            return _MISSING
        note_sender(self._files, key, request)
        return _DONE

    def _doubted_by(self, key: Key, ref: Ref) -> Entry | None:
        entry = self._catalog.get(ref.digest) if key.role == "admin" else None
        return entry if entry and entry.claimed else None

    def _touch_checked(self, route: bytes, key: Key, touch: Touch) -> Reply | None:
        if not (entry := self._doubted_by(key, touch.ref)):
            return self._touch(key, touch)

        def checked(is_sound: bool) -> Reply:
            if is_sound:
                self._catalog.note_checked(entry.name)
            return _MISSING if self._doubted_by(key, touch.ref) else self._touch(key, touch)

        name = "check", entry.name, key.public, touch.tenant, touch.user
        return self._later(route, name, lambda: self._is_sound(entry.name, touch.ref), checked)

    def _is_its_own(self, key: Key, ref: Ref) -> bool:
        is_there = self._files.has(ref) and not self._doubted_by(key, ref)
        return is_there and may_name(self._ledger, key, ref)

    def _begin(self, route: bytes, key: Key, put: Put) -> Reply | None:
        if self._is_its_own(key, put.ref):
            return self._touch(key, put)
        if put.offset or put.data:  # It began before the cluster had a bucket.
            return _BUSY
        name = _name(key, put.ref, token := new_id())

        def begun(upload: str) -> Reply:
            self._heard[name] = time.monotonic()
            return Reply("ok", upload=BucketUpload(token, upload))

        call = "begin", key.public, put.upload, put.ref
        return self._later(route, call, lambda: self._bucket.begin_upload(name), begun)

    def _is_sound(self, name: str, ref: Ref) -> bool:
        digest = hashlib.sha256()
        for piece in self._bucket.pieces(name):
            digest.update(piece)
        return digest.hexdigest() == ref.digest

    def _finish(self, route: bytes, key: Key, finish: Finish, name: str) -> Reply | None:
        ref, bucket = finish.ref, self._bucket
        if len(finish.tags) != part_count(ref.size):
            return Reply("refused", problem="the upload lacks some of its parts")
        rival = self._catalog.get(ref.digest)
        if rival and rival.name == name:
            return _DONE
        if self._catalog.has_name(name):  # It is being deleted.
            return _MISSING

        def arrive() -> _Arrival | None:
            bucket.finish_upload(name, finish.upload.id, finish.tags)
            if bucket.size_of(name) != ref.size:
                return None
            start = start_of(lambda most: bucket.read(name, most) or b"")
            if not rival:
                return _Arrival(start)
            is_sound = self._is_sound(name, ref)
            return _Arrival(start, is_sound, not is_sound or self._is_sound(rival.name, ref))

        def arrived(arrival: _Arrival | None) -> Reply:
            self._heard[name] = time.monotonic()
            if not arrival or self._catalog.has_name(name):
                return _MISSING
            present = self._catalog.get(ref.digest)
            if present and not (rival and rival.name == present.name):
                return _BUSY  # It has come meanwhile, and was not checked.
            return self._enter(key, finish, name, arrival, present)

        return self._later(route, ("finish", name), arrive, arrived)

    def _enter(
        self, key: Key, finish: Finish, name: str, arrival: _Arrival, rival: Entry | None
    ) -> Reply:
        ref, refs, problem = finish.ref, self._ledger.payload_refs, ""
        is_rival_good = rival and arrival.is_rival_sound and rival.size == ref.size
        if not arrival.is_sound:
            problem = "the payload that arrived does not match its digest"
        elif rival and not is_rival_good and refs.is_held(ref.digest):
            problem = (
                f"the bucket has a damaged copy of the payload {ref.digest}, which a job holds. "
                "`moorage audit verify` names that job. Have an admin erase it."
            )
        if rival and is_rival_good and not problem:
            self._catalog.note_checked(rival.name)
        if problem or is_rival_good:
            self._catalog.delete_unlisted(name)
            return Reply("refused", problem=problem) if problem else self._touch(key, finish)
        if rival:
            self._files.delete(ref.digest)
            refs.deleted.add(ref.digest)
        is_claimed = not rival and key.role != "admin"
        entry = Entry(name, ref.digest, ref.size, now_ms(), False, False, is_claimed)
        self._catalog.add(entry, arrival.start)
        note_sender(self._files, key, finish)
        return _DONE
