"""What a job's process may ask of its worker, since its sandbox hides the state directory.

Each request has a connection of its own, to a socket without a path.
"""

import os
import socket
from typing import Literal

import msgspec

from moorage_protocol.model.work import Ref
from moorage_protocol.record import Name, Record

VARIABLE = "MOORAGE_JOB_TOKEN"
"""The name of the socket, a colon, and what tells the worker which job asks."""
CLUSTER = "MOORAGE_JOB_CLUSTER"
"""Its state directory, or its addresses."""
LONGEST = 1 << 14
Action = Literal["open", "has", "create", "buffer", "publish", "drop", "key"]


class Request(Record, frozen=True):
    token: Name
    action: Action
    ref: Ref | None = None
    draft: Name = ""


class Reply(Record, frozen=True):
    """One that opens or creates a file comes with its descriptor."""

    errno: int = 0
    text: str = ""
    """The problem; or else the name of a draft or a buffer, or a key file."""
    ref: Ref | None = None


def ask(
    variable: str,
    action: Action,
    ref: Ref | None = None,
    draft: str = "",
    timeout: float | None = None,
) -> tuple[Reply, list[int]]:
    """Raises OSError."""
    name, _, token = variable.partition(":")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(None)  # A job may have set a default.
        connection.connect(f"\0{name}")
        connection.settimeout(timeout)
        connection.send(msgspec.msgpack.encode(Request(token, action, ref, draft)))
        data, descriptors, _, _ = socket.recv_fds(connection, LONGEST, 1)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not data:
        raise ConnectionResetError(0, "the worker hung up")
    if (reply := msgspec.msgpack.decode(data, type=Reply)).errno:
        raise OSError(reply.errno, reply.text)
    return reply, descriptors
