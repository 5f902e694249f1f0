"""One connection to PostgreSQL, on which any number of statements cost one round trip.

It drives psycopg's libpq wrapper itself, because only then can a wait have a deadline. Any error
closes the connection, which rolls back whatever was open.
"""

import contextlib
import math
import re
import select
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from moorage.store.errors import LogError
from moorage.store.postgres import urls

if TYPE_CHECKING:
    from psycopg.pq.abc import PGresult

Statement = tuple[str, Sequence[object]]
Row = tuple[Any, ...]

FENCED = "MR001"
_BYTEA, _NAME, _BIGINT, _TEXT = 17, 19, 20, 25
_TUPLES, _FAILED, _SYNC = 2, 7, 10
_PASSING = ("08", "25", "40", "53", "55", "57", "58")
"""The classes of SQLSTATE that are about the server's condition, and not about what was asked."""
_TURNED_AWAY = re.compile("authentication failed|no password supplied|does not exist|pg_hba.conf")
_SLICE_SECONDS = 0.25
_SILENT_HOST_SECONDS = 30.0


class StoreLost(LogError):
    """The database is out of reach, for now. A commit that was under way may have been made."""


class TurnedAway(StoreLost):
    """The server is there, and does not know this user, password or database."""


class Fenced(StoreLost):
    """Another coordinator has, or may have, the lease."""


def _text(data: bytes) -> str:
    return data.replace(b"\1\1", b"\0").replace(b"\1\2", b"\1").decode(errors="replace")


def _dump(values: Sequence[object]) -> tuple[tuple[int, ...], list[Any]]:
    kinds: list[int] = []
    data: list[object] = []
    for value in values:
        if isinstance(value, str):
            # PostgreSQL's text has no NUL. This escape keeps the order, and what starts with what.
            kinds.append(_TEXT)
            data.append(value.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1"))
        elif isinstance(value, int):
            kinds.append(_BIGINT)
            data.append(value.to_bytes(8, signed=True))
        else:
            kinds.append(0 if value is None else _BYTEA)
            data.append(value)
    return tuple(kinds), data


def _integer(data: bytes) -> int:
    return int.from_bytes(data, signed=True)


_LOADERS: dict[int, Callable[[bytes], object]] = {_BYTEA: bytes, _TEXT: _text, _NAME: _text}


def _load(result: "PGresult") -> list[Row]:
    columns = [(n, _LOADERS.get(result.ftype(n), _integer)) for n in range(result.nfields)]
    get = result.get_value
    return [
        tuple([None if (data := get(row, n)) is None else load(data) for n, load in columns])
        for row in range(result.ntuples)
    ]


def _one_line(error: object) -> str:
    return " ".join(str(error).split())


class Pipeline:
    def __init__(self, url: str, patience: float, writable: bool = True) -> None:
        """`patience` is for how many seconds the server may be silent."""
        self.name = urls.public(url)
        self.patience = patience
        self.on_wait: Callable[[], None] = lambda: None
        """Is called several times a second while an answer is awaited."""
        self._url, self._writable = url, writable
        self.connect()

    def connect(self) -> None:
        try:
            import psycopg
        except ImportError:
            raise LogError(
                "a log in PostgreSQL needs psycopg. Run: pip install 'moorage[postgres]'"
            ) from None
        try:
            given = psycopg.conninfo.conninfo_to_dict(self._url)
        except (psycopg.Error, UnicodeError):
            raise urls.malformed() from None
        defaults: dict[str, Any] = {
            "application_name": "moorage",
            "connect_timeout": 3,
            "keepalives_idle": 2,
            "keepalives_interval": 1,
            "tcp_user_timeout": math.ceil(min(self.patience, _SILENT_HOST_SECONDS) * 1000),
            "target_session_attrs": "read-write" if self._writable else "any",
        }
        options: dict[str, Any] = defaults | given | {"client_encoding": "UTF8"}
        has_choice = "," in f"{options.get('host')}{options.get('hostaddr')}"
        try:
            found = None
            if has_choice and not self._writable and "target_session_attrs" not in given:
                # A replica lags behind the checkpoints and payload files. It is the last resort.
                primary: dict[str, Any] = options | {"target_session_attrs": "primary"}
                with contextlib.suppress(psycopg.OperationalError):
                    found = psycopg.connect(**primary)
            self._connection = found or psycopg.connect(**options)
        except psycopg.ProgrammingError:
            raise urls.malformed() from None
        except psycopg.Error as error:
            kind = TurnedAway if _TURNED_AWAY.search(str(error)) else StoreLost
            raise kind(f"cannot connect to {self.name}: {_one_line(error)}") from None
        self._error, self._pg = psycopg.Error, self._connection.pgconn
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        if self._pg.parameter_status(b"server_encoding") not in (b"UTF8", b"SQL_ASCII"):
            self.close()
            raise LogError(f"{self.name} cannot hold all text. Create it with ENCODING 'UTF8'.")
        self._pg.nonblocking = 1
        self._pg.enter_pipeline_mode()
        # Each query has its index. A plan that was made while a table was small would scan it.
        self.configure(search_path="moorage", enable_seqscan="off", jit="off", statement_timeout=0)
        self.limit_waits(self.patience if self._writable else 0)

    def limit_waits(self, seconds: float) -> None:
        """Have the server end our wait for a lock, and our transaction if we fall silent in it."""
        ms = math.ceil(seconds * 1000)
        self.configure(idle_in_transaction_session_timeout=ms, lock_timeout=ms)

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    def close(self) -> None:
        self._connection.close()

    def configure(self, **settings: object) -> None:
        query = "SELECT set_config($1, $2, false)"
        self.run([(query, (name, str(value))) for name, value in settings.items()])

    def ask(self, sql: str, *values: object) -> list[Row]:
        return self.run([(sql, values)])

    def run(self, statements: Iterable[Statement]) -> list[Row]:
        """The last rows that any gave. Without a BEGIN, they are one transaction."""
        try:
            for sql, values in statements:
                self._send(sql, values)
            self._pg.pipeline_sync()
            return self._receive()
        except BaseException as error:
            self.close()
            if isinstance(error, self._error):
                raise StoreLost(f"lost {self.name}: {_one_line(error)}") from None
            raise

    def _send(self, sql: str, values: Sequence[object]) -> None:
        pg, (kinds, data) = self._pg, _dump(values)
        if not sql.startswith(("SELECT", "INSERT", "UPDATE", "DELETE")):
            pg.send_query_params(sql.encode(), data, kinds, [1] * len(data), 1)
            return
        if (name := self._prepared.get((sql, kinds))) is None:
            name = self._prepared[sql, kinds] = b"s%d" % len(self._prepared)
            pg.send_prepare(name, sql.encode(), kinds)
        pg.send_query_prepared(name, data, [1] * len(data), 1)

    def _receive(self) -> list[Row]:
        pg, last = self._pg, None
        while True:
            unsent = pg.flush()
            while not pg.is_busy():
                if (result := pg.get_result()) is None:
                    if pg.status:
                        raise StoreLost(f"lost {self.name}: the connection was closed")
                elif (status := result.status) == _SYNC:
                    return _load(last) if last else []
                elif status == _FAILED:
                    raise self._failure(result)
                elif status == _TUPLES:
                    last = result
            self._wait(select.POLLIN | select.POLLOUT * unsent)
            pg.consume_input()

    def _wait(self, events: int) -> None:
        poll, deadline = select.poll(), time.monotonic() + self.patience
        poll.register(self._pg.socket, events)
        while not poll.poll(_SLICE_SECONDS * 1000):
            self.on_wait()
            if time.monotonic() > deadline:
                raise StoreLost(f"{self.name} has not answered for {self.patience:.1f} s")

    def _failure(self, result: "PGresult") -> LogError:
        state = (result.error_field(ord("C")) or b"08").decode()
        words = (result.error_field(ord("M")) or result.error_message).decode(errors="replace")
        if state == FENCED:
            return Fenced(words)
        kind = StoreLost if state.startswith(_PASSING) else LogError
        return kind(f"{self.name}: {_one_line(words)}")
