"""Setting a tenant's secrets, and opening them and a job's variables for its worker."""

import functools
import re

import msgspec

from moorage.core.state.records import Job
from moorage.store.ledger import Ledger
from moorage_protocol import limits
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.model import events as e
from moorage_protocol.model.process_spec import ProcessSpec, Variables, decode_launch
from moorage_protocol.model.views import SecretInfo
from moorage_protocol.model.work import Work
from moorage_protocol.payloads.payload_store import first_part
from moorage_protocol.sealing import Opener, purpose
from moorage_protocol.wire import messages as m

_NAME = re.compile(r"[A-Za-z_]\w{0,255}", re.ASCII)
_SET_BY_WORKERS = re.compile(r"CUDA_VISIBLE_DEVICES|MOORAGE_\w*")


def _missing(tenant: str, name: str) -> str:
    return f"the tenant {tenant} has no secret {name}. Give it one with `moorage secrets set`."


class SecretHandler:
    def __init__(self, ledger: Ledger, opener: Opener) -> None:
        self._ledger, self._stored, self.public = ledger, ledger.secrets, opener.public
        self._open = functools.lru_cache(maxsize=256)(opener.open)

    def change(self, asked: m.SecretRequest, by: str) -> e.Event | None:
        """Returns the fact to record, unless nothing has changed."""
        tenant = asked.tenant
        if isinstance(asked, m.GetSecrets):
            return None
        before = self._stored.get(tenant, asked.name)
        if isinstance(asked, m.DeleteSecret):
            if before:
                self._stored.delete(tenant, asked.name)
                self._open.cache_clear()
            return e.SecretDeleted(tenant, asked.name, by) if before else None
        if not _NAME.fullmatch(asked.name) or _SET_BY_WORKERS.fullmatch(asked.name):
            raise InvalidValue(
                f"a secret is named as a variable of your own is: not {asked.name!r}"
            )
        if not before and len(self._stored.of(tenant)) >= limits.TENANT_SECRETS:
            raise InvalidValue(f"a tenant has at most {limits.TENANT_SECRETS} secrets")
        try:
            value = self._open(asked.sealed, purpose(tenant, asked.name))
        except Error as error:
            raise InvalidValue(f"the secret cannot be read: {error}") from None
        if not value or b"\0" in value:
            raise InvalidValue("a secret can neither be empty nor hold a NUL character")
        if before == asked.sealed:  # It was sent again.
            return None
        info = SecretInfo(asked.name, tenant, self._ledger.cluster.state.time, by)
        self._stored.set(info, asked.sealed)
        return e.SecretSet(tenant, asked.name, by)

    def check(self, work: Work) -> None:
        for name in work.secrets:
            if not self._stored.get(work.tenant, name):
                known = ", ".join(each.name for each in self._stored.of(work.tenant)[:20])
                raise InvalidValue(_missing(work.tenant, name) + (known and f" It has: {known}."))
        if work.has_env:
            self._stored.note_use()

    def opened(self, tenant: str, launch: ProcessSpec) -> Variables:
        """Its variables. Formats 1 and 2 have them in the clear."""
        if not launch.sealed_env:
            return launch.env
        data = self._open(launch.sealed_env, purpose(tenant))
        env: Variables = msgspec.msgpack.decode(data, type=Variables)
        return env

    def of_job(self, job: Job) -> tuple[Variables, Variables]:
        """Its variables and its secrets. Raises `Error` with why it cannot start."""
        work, env, secrets = job.work, Variables(), []
        try:
            if work.has_env:
                data = self._ledger.inline.get(job.seq)
                launch = first_part(data or self._ledger.payload_refs.files.start(work.input))
                env = self.opened(work.tenant, decode_launch(launch))
        except (Error, ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise Error(f"its variables cannot be read: {error}") from None
        for name in work.secrets:
            if not (sealed := self._stored.get(work.tenant, name)):
                raise Error(_missing(work.tenant, name))
            try:
                secrets.append((name.encode(), self._open(sealed, purpose(work.tenant, name))))
            except Error as error:
                raise Error(f"the secret {name} cannot be read: {error}. Set it again.") from None
        return env, tuple(secrets)
