"""Reading a job's output, as it is or as it grows."""

import codecs
import time
from collections.abc import Callable, Iterable, Iterator

from moorage_protocol.model.views import ITEM_SIZE, ITEMS, Chunk, Stream
from moorage_protocol.wire.messages import Answer, GetOutput

Piece = tuple[Stream, bytes]


def pieces_of(chunks: Iterable[Chunk], on_gap: Callable[[int], object] = int) -> Iterator[Piece]:
    """Bytes with their stream. What was dropped, and each new attempt, is noted on stderr."""
    ticket = offset = 0
    for chunk in chunks:
        if chunk.ticket != ticket:
            if ticket:
                yield 2, b"\n[moorage: the job started again]\n"
            ticket, offset = chunk.ticket, 0
        if (gap := chunk.offset - offset) > 0:
            on_gap(gap)
            yield 2, b"\n[moorage: %d bytes of output were dropped]\n" % gap
        offset = chunk.offset + len(chunk.data)
        if chunk.stream != ITEMS:
            yield chunk.stream, chunk.data


class OutputReader:
    """Iterates over `pieces_of` a job's output."""

    def __init__(
        self,
        ask: Callable[[GetOutput], Answer],
        job: str,
        follow: bool = False,
        pause: Callable[[float], object] = time.sleep,
        on_fetched: Callable[[str], object] = str,
    ) -> None:
        """`on_fetched` is told the job, once output that is its result has been read."""
        self._ask, self._follow, self._pause, self._on_fetched = ask, follow, pause, on_fetched
        self.job = job
        self.dropped = 0
        """How many bytes were missing so far."""

    def __iter__(self) -> Iterator[Piece]:
        return pieces_of(self.chunks(), self._note_dropped)

    def _note_dropped(self, size: int) -> None:
        self.dropped += size

    def items(self) -> Iterator[bytes]:
        """The pickles of a generator's items, each once. They end early if output was dropped."""
        ticket = offset = given = count = 0
        held = bytearray()
        for chunk in self.chunks():
            if chunk.ticket != ticket:
                ticket, offset, count, held = chunk.ticket, 0, 0, bytearray()
            if chunk.offset != offset:
                return
            offset += len(chunk.data)
            held += chunk.data if chunk.stream == ITEMS else b""
            head = ITEM_SIZE.size
            while len(held) >= head and len(held) >= (end := head + ITEM_SIZE.unpack_from(held)[0]):
                if (count := count + 1) > given:
                    given = count
                    yield bytes(held[head:end])
                del held[:end]

    def chunks(self) -> Iterator[Chunk]:
        ticket = offset = 0
        delay = 0.01
        while True:
            page = self._ask(GetOutput(self.job, ticket, offset)).output
            assert page
            for chunk in page.chunks:
                ticket, offset = chunk.ticket, chunk.offset + len(chunk.data)
                yield chunk
            if not page.more:
                if page.is_result:
                    self._on_fetched(self.job)
                if page.finished or not self._follow:
                    return
                delay = 0.01 if page.chunks else min(delay * 1.5, 0.2)
                self._pause(delay)


def decoded(pieces: Iterable[Piece]) -> Iterator[tuple[int, str]]:
    """As text, although a character may be split between two pieces."""
    decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in (1, 2)}
    for stream, data in pieces:
        if text := decoders[stream].decode(data):
            yield stream, text
    for number, decoder in decoders.items():
        if text := decoder.decode(b"", final=True):
            yield number, text
