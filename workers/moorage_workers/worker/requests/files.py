"""Opening payload files for a job, and taking over those that it has written."""

import contextlib
import errno
import os
import shutil
from typing import BinaryIO

from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_workers.ipc import result_buffers
from moorage_workers.isolation.sandboxes import Sandbox

_MOST_DRAFTS = 64


def open_for(sandbox: Sandbox, files: PayloadFiles, ref: Ref | None) -> BinaryIO:
    if not ref or ref.digest not in sandbox.digests:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    return files.open_file(ref)


def create_for(sandbox: Sandbox, files: PayloadFiles) -> tuple[str, BinaryIO]:
    if len(sandbox.drafts) >= _MOST_DRAFTS:
        raise OSError(errno.EMFILE, "it has too many unfinished payloads")
    draft, file = files.create_draft()
    sandbox.drafts.add(draft)
    return draft, file


def buffer_for(sandbox: Sandbox) -> str:
    if len(sandbox.buffers) >= result_buffers.MOST:
        raise OSError(errno.EMFILE, "it has all the buffers that it may")
    sandbox.buffers[name := f"buffer-{os.urandom(8).hex()}"] = result_buffers.create()
    return name


def claim(sandbox: Sandbox, draft: str) -> str:
    """From now on the draft is the caller's, and does not go with the sandbox."""
    try:
        sandbox.drafts.remove(draft)
    except KeyError:
        raise OSError(errno.ENOENT, "it has written no such file") from None
    return draft


def publish(sandbox: Sandbox, files: PayloadFiles, draft: str, stated: Ref | None = None) -> Ref:
    """Make a payload of a claimed draft. Only a trusted job is believed about its digest."""
    with contextlib.ExitStack() as stack:
        stack.callback(files.drop_draft, draft)
        if sandbox.account:  # Its job could change the file itself, through a descriptor it kept.
            source = stack.enter_context((files.folder / draft).open("rb"))
            draft, copy = files.create_draft()
            stack.callback(files.drop_draft, draft)
            with copy:
                shutil.copyfileobj(source, copy)
        if stated and sandbox.is_trusted and not files.has(stated):
            files.name_draft(draft, ref := stated)
        else:
            ref = files.publish(draft)
    sandbox.digests.add(ref.digest)
    return ref
