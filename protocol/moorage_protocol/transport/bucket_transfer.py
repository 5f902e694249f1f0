"""Moving a payload to or from a bucket, in parallel parts, with URLs that the coordinator signs."""

import base64
import hashlib
import http.client
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar, cast

from moorage_protocol.errors import PayloadError
from moorage_protocol.model.work import Ref
from moorage_protocol.transport.transfer_line import Line
from moorage_protocol.wire.transfer_messages import (
    PART,
    BucketUpload,
    Finish,
    Get,
    SignPart,
    part_count,
    part_size,
)

T = TypeVar("T")
_AT_ONCE = 4
_SILENCE_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 4.0
_VIEW = 256 * 1024
"""The silence is timed for each view that is sent, so this sets the slowest link that works."""
_STILL_HERE_SECONDS = 5.0
_NOT_FOUND = (b"NoSuchKey", b"NoSuchUpload")
"""A proxy says 404 too, while the store behind it is down."""
_NOT_FOUND_TRIES = 7
"""A store that is starting may not know its objects yet. The coordinator notices that meanwhile."""


class _Failed(Exception):
    def __init__(self, problem: str, is_not_found: bool = False) -> None:
        super().__init__(problem)
        self.is_not_found = is_not_found


class _NotThere(Exception):
    pass


def _exchange(request: urllib.request.Request, read: Callable[[http.client.HTTPResponse], T]) -> T:
    """No message has the URL, since whoever has that can use it."""
    host = urllib.parse.urlsplit(request.full_url).netloc
    try:
        with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS) as response:
            return read(response)
    except urllib.error.HTTPError as error:
        with error:
            try:
                code = re.search(rb"<Code>(\w{1,64})</Code>", error.read(4096))
            except (OSError, http.client.HTTPException):
                code = None
        said = f"{error.code} {code[1].decode() if code else error.reason}"
        is_not_found = bool(code and code[1] in _NOT_FOUND)
        raise _Failed(f"the bucket at {host} answers {said}", is_not_found) from None
    except (OSError, http.client.HTTPException) as error:
        why = getattr(error, "reason", error)
        raise _Failed(f"this host cannot reach the bucket at {host}: {why}") from None


def _begin(move: Callable[[int, str], T], part: int, url: str) -> "Future[T]":
    """A pool's threads would keep a program that was interrupted from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(move(part, url))
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="moorage-bucket", daemon=True).start()
    except RuntimeError:  # No thread can be had while the interpreter shuts down.
        run()
    return future


def _moved(
    line: Line, parts: range, url_of: Callable[[int], str], move: Callable[[int, str], T]
) -> Iterator[T]:
    """In order. A part that fails is tried again, with a new URL, for as long as it is wanted."""
    waiting, failures, not_found = deque(parts), 0, 0
    running: deque[tuple[int, Future[T]]] = deque()
    while waiting or running:
        while waiting and len(running) < _AT_ONCE:
            part = waiting.popleft()
            running.append((part, _begin(move, part, url_of(part))))
        part, future = running.popleft()
        asked = time.monotonic()
        while not wait([future], 0.1).done:
            line.check()
            if time.monotonic() > asked + _STILL_HERE_SECONDS:
                url_of(part)  # The coordinator drops an upload of which it hears nothing.
                asked = time.monotonic()
        try:
            result = future.result()
        except _Failed as failure:
            failures, not_found = failures + 1, (not_found + 1) * failure.is_not_found
            if not_found == _NOT_FOUND_TRIES:
                raise _NotThere from None
            why = "" if failure.is_not_found else str(failure)
            line.pause(min(0.1 * 2 ** min(failures, 10), _LONGEST_PAUSE_SECONDS), why)
            running.appendleft((part, _begin(move, part, url_of(part))))
        else:
            failures = not_found = 0
            yield result


def _views(pieces: Sequence[bytes | memoryview], start: int, size: int) -> list[memoryview]:
    found: list[memoryview] = []
    for piece in pieces:
        view = memoryview(piece)[max(start, 0) : max(start + size, 0)]
        found += [view[at : at + _VIEW] for at in range(0, len(view), _VIEW)]
        start -= len(piece)
    return found


def send(line: Line, ref: Ref, upload: BucketUpload, pieces: Sequence[bytes | memoryview]) -> bool:
    """False if the bucket no longer has this upload, and another must be begun."""

    def url_of(part: int) -> str:
        if not (url := line.ask(SignPart(ref, upload, part)).url):
            raise _NotThere
        return url

    def put(part: int, url: str) -> str:
        views = _views(pieces, part * PART, size := part_size(ref.size, part))
        headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
        if not url.startswith("https:"):  # TLS would notice damage on the way.
            md5 = hashlib.md5(usedforsecurity=False)
            for view in views:
                md5.update(view)
            headers["Content-MD5"] = base64.b64encode(md5.digest()).decode()
        request = urllib.request.Request(url, cast("list[bytes]", views), headers, method="PUT")
        return _exchange(request, lambda response: response.headers.get("ETag", ""))

    try:
        tags = tuple(_moved(line, range(part_count(ref.size)), url_of, put))
    except _NotThere:
        return False
    return line.ask(Finish(ref, upload, tags)).status == "done"


def fetch(line: Line, get: Get, first_url: str, write: Callable[[bytes], object]) -> bool:
    """From the offset of `get` on. False if there is no such payload."""
    ref, urls = get.ref, [first_url]

    def url_of(_: int) -> str:
        if not (url := urls.pop() if urls else line.ask(get).url):
            raise _NotThere
        return url

    def take(part: int, url: str) -> bytes:
        start, stop = max(part * PART, get.offset), part * PART + part_size(ref.size, part)

        def read(response: http.client.HTTPResponse) -> bytes:
            whole = response.headers.get("Content-Range", f"/{response.length}").partition("/")[2]
            if whole != str(ref.size):
                raise PayloadError(f"the payload {ref.digest} is damaged: its size has changed")
            if response.length != stop - start:
                raise PayloadError("the bucket, or a proxy before it, does not serve ranges")
            return response.read()

        wanted = {"Range": f"bytes={start}-{stop - 1}"}
        return _exchange(urllib.request.Request(url, headers=wanted), read)

    try:
        for data in _moved(line, range(get.offset // PART, part_count(ref.size)), url_of, take):
            write(data)
    except _NotThere:
        return False
    return True
