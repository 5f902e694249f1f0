"""A standby's copies of the keys and of the index, so that it can take over without the bucket."""

import functools
import logging
import time
from concurrent.futures import Future

from moorage.coordinator.bucket.joining import copy_for_standby
from moorage.coordinator.bucket.waiting import in_background
from moorage.store.backend import StoreConnection
from moorage.store.bucket.catalog import choice_of
from moorage.store.bucket.s3 import Bucket
from moorage.store.errors import BucketError
from moorage.store.postgres import shared_dir
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home

log = logging.getLogger("moorage")

_LOOK_SECONDS, _REFRESH_SECONDS = 1.0, 30.0


class StandbyCopies:
    def __init__(self, home: Home, config: CoordinatorConfig) -> None:
        self._home, self._url = home, config.objects
        self._bucket: Bucket | None = None
        self._fetch: Future[None] | None = None
        self._due, self._said = 0.0, ""

    def refresh(self, db: StoreConnection) -> None:
        """Raises for a mistake in the settings, which would otherwise show only at a failover."""
        now = time.monotonic()
        if self._fetch and self._fetch.done():
            fetch, self._fetch = self._fetch, None
            try:
                fetch.result()
                self._due, self._said = now + _REFRESH_SECONDS, ""
            except (BucketError, OSError) as error:
                has_worked = self._home.bucket.exists() and self._home.bucket.stat().st_size
                if isinstance(error, BucketError) and not (error.may_pass or has_worked):
                    raise
                if str(error) != self._said:
                    self._said = str(error)
                    log.warning("this standby cannot copy from the bucket: %s", error)
        if self._fetch or now < self._due:
            return
        self._due = now + _LOOK_SECONDS
        if (choice := choice_of(db)) and choice.in_use:
            shared_dir.detach(self._home)
            self._bucket = self._bucket or Bucket(self._url or choice.url)
            self._fetch = in_background(
                functools.partial(copy_for_standby, self._bucket, self._home, choice)
            )
