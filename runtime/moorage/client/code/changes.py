"""Noticing edits without looking at every file for every job."""

import errno
import os
import select
from pathlib import Path

from inotify_simple import INotify, flags

from moorage.client.code.references import SCRIPTS

_EVENTS = (
    flags.MODIFY | flags.ATTRIB | flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
) | (flags.MOVE_SELF | flags.DELETE_SELF)


class Changes:
    """Counts the times that something in the watched folders was seen to have changed."""

    def __init__(self) -> None:
        self._count = 0
        self._whole: set[int] = set()
        self.names: set[str] = set()
        """Of the files that count although they do not end as scripts do."""
        self._poll = select.poll()
        self._notices: INotify | None = None
        self._is_blind = False

    def watch(self, folder: Path, all_files: bool = False) -> None:
        try:
            if self._notices is None:
                self._notices = INotify()
                self._poll.register(self._notices, select.POLLIN)
            watch = self._notices.add_watch(os.fsencode(folder), _EVENTS)
        except OSError as error:
            # The system has few to give. Without them, every look counts as a change.
            self._is_blind |= error.errno not in (errno.ENOENT, errno.EACCES, errno.ENOTDIR)
        else:
            if all_files:
                self._whole.add(watch)

    def count(self) -> int:
        if self._poll.poll(0) and self._notices:
            self._count += any(
                not event.name
                or event.wd in self._whole
                or event.name in self.names
                or event.name.endswith((*SCRIPTS, ".gitignore"))
                or (event.mask & flags.ISDIR and not event.name.startswith((".", "__pycache__")))
                for event in self._notices.read(0)
            )
        self._count += self._is_blind
        return self._count

    def close(self) -> None:
        if notices := self._notices:
            self._poll.unregister(notices)
            self._notices = None
            notices.close()
