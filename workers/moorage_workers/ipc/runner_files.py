"""A runner's payloads. Its sandbox hides their folder, so its worker opens each file for it."""

import contextlib
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from moorage_protocol.limits import INLINE_PAYLOAD
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import Part, PayloadFiles, pieces_of
from moorage_protocol.transport import worker_requests
from moorage_workers.ipc import result_buffers
from moorage_workers.ipc.runner_messages import Folders


class RunnerFiles(PayloadFiles):
    def __init__(self, folders: Folders) -> None:
        super().__init__(Path(os.fsdecode(folders.payloads)), patient=True)
        self._folders, self._worker = folders, os.environ[worker_requests.VARIABLE]
        self._buffers: dict[str, mmap.mmap] = {}

    def open_file(self, ref: Ref) -> BinaryIO:
        return open(worker_requests.ask(self._worker, "open", ref)[1][0], "rb")

    def has(self, ref: Ref) -> bool:
        return worker_requests.ask(self._worker, "has", ref)[0].ref is not None

    def create_draft(self) -> tuple[str, BinaryIO]:
        reply, (descriptor,) = worker_requests.ask(self._worker, "create")
        return reply.text, open(descriptor, "wb")

    def name_draft(self, draft: str, ref: Ref) -> None:
        worker_requests.ask(self._worker, "publish", ref, draft)

    def drop_draft(self, draft: str) -> None:
        with contextlib.suppress(OSError):
            worker_requests.ask(self._worker, "drop", None, draft)

    def _disk(self) -> os.statvfs_result:
        draft, file = self.create_draft()
        with file:
            self.drop_draft(draft)
            return os.statvfs(file.fileno())

    def _write_once(self, pieces: Sequence[Part], size: int) -> Ref:
        if self._folders.is_trusted:
            return super()._write_once(pieces, size)
        reply, _ = worker_requests.ask(self._worker, "publish", None, self._write_draft(pieces))
        assert reply.ref
        return reply.ref

    def draft(self, parts: Sequence[Part]) -> str:
        """Only where its worker shares the store. Otherwise that has to send the file anyway."""
        if self._folders.is_uploaded:
            return ""
        pieces, size = pieces_of(parts, None)
        if INLINE_PAYLOAD < size <= result_buffers.LARGEST:
            for name, buffer in self._every_buffer():
                if result_buffers.fill(buffer, pieces, size):
                    return name
        return super().draft(parts)

    def _every_buffer(self) -> Iterator[tuple[str, mmap.mmap]]:
        """Those that it has, and then a new one, if it gets one."""
        yield from self._buffers.items()
        if len(self._buffers) < result_buffers.MOST:
            with contextlib.suppress(OSError):
                reply, (descriptor,) = worker_requests.ask(self._worker, "buffer")
                with open(descriptor, "rb"):
                    self._buffers[reply.text] = mmap.mmap(descriptor, 0)
                yield reply.text, self._buffers[reply.text]

    def await_sending(self, refs: Sequence[Ref]) -> None:
        """Of a background checkpoint's files."""
        while self._folders.is_uploaded and any(map(self.has, refs)):
            time.sleep(0.02)
