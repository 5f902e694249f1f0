"""Creating, listing and revoking keys. A secret is made here, and goes only into its file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import zmq
from zmq.utils import z85

from moorage.client.connection.io_thread import ClientConnection
from moorage.client.display import KeyList
from moorage.client.jobs.options import StrPath
from moorage.settings import read_name
from moorage_protocol.errors import Error, InvalidValue, unknown
from moorage_protocol.format.text import normal
from moorage_protocol.format.values import read_text
from moorage_protocol.host import private_paths
from moorage_protocol.model.keys import Key, Role
from moorage_protocol.model.views import KeyInfo, KeyRing
from moorage_protocol.transport.addresses import read_addresses
from moorage_protocol.transport.key_file import KeyFile
from moorage_protocol.wire import messages as m

_ROLES: dict[str, Role] = {role: role for role in get_args(Role)}


def _write_new(path: Path, text: str) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    except FileExistsError:
        raise InvalidValue(f"{path} exists. Choose another name for the key's file.") from None
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


class Keys:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    def _ask(self, request: m.KeyRequest) -> KeyRing:
        ring = self._connection.ask(request).ring
        assert ring
        return ring

    def list(self, *, revoked: bool = False) -> KeyList:
        return KeyList(k for k in self._ask(m.GetKeys()).keys if revoked or k.revoked is None)

    def create(
        self,
        name: str,
        file: StrPath,
        *,
        role: str = "client",
        tenant: str | None = None,
        addresses: str | Iterable[str] | None = None,
    ) -> KeyInfo:
        """Allow a new key, and write all that its holder needs to `file`, which must be new."""
        if role not in _ROLES:
            raise unknown("role", role, _ROLES)
        name = read_text(name, "name")
        tenant = read_name(tenant, "tenant") if tenant else "default" if role == "client" else ""
        given = addresses if isinstance(addresses, str | None) else [*addresses]
        ring = self._ask(m.GetKeys())
        if not ring.addresses:
            raise Error("the coordinator takes no keys. Start it with --listen tcp://0.0.0.0:7411.")
        public, secret = (z85.decode(half).hex() for half in zmq.curve_keypair())
        key = Key(name, _ROLES[role], public, tenant)
        whole = KeyFile(
            *(name, key.role, public, tenant),
            secret=secret,
            coordinator=ring.coordinator,
            addresses=read_addresses(given, "addresses") if given else ring.addresses,
        )
        # The file first, so that no key is allowed whose secret is lost.
        _write_new(path := Path(file).expanduser(), whole.text())
        private_paths.add(path)
        try:
            return next(info for info in self._ask(m.AddKey(key)).keys if info.public == public)
        except InvalidValue:
            path.unlink()
            raise

    def confirm(self) -> KeyList:
        """After a backup was restored, let the listed keys work again."""
        self._ask(m.ConfirmKeys())
        return self.list()

    def revoke(self, name: str) -> KeyInfo:
        """Its connections end at once, and its workers are lost. Jobs that it submitted go on."""
        valid = {info.name: info.public for info in self.list()}
        name = (
            name
            if name in valid
            else {normal(each): each for each in valid}.get(normal(name), name)
        )
        if name not in valid:
            raise unknown("key", name, valid) if valid else InvalidValue("there are no keys")
        ring = self._ask(m.RevokeKey(valid[name]))
        return next(info for info in ring.keys if info.public == valid[name])
