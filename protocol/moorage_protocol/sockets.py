"""ZeroMQ sockets, set up so that nothing blocks and nothing is dropped unnoticed."""

import zmq

from moorage_protocol import limits

Socket = zmq.Socket[bytes]
# Plain integers: pyzmq's enums cost more than the calls that they are passed to.
NOBLOCK, SNDMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
EVENTS, POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def dial(context: zmq.Context[Socket], address: str, identity: bytes) -> Socket:
    socket = context.socket(zmq.DEALER)
    socket.setsockopt(zmq.ROUTING_ID, identity)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.RECONNECT_IVL, 10)
    socket.setsockopt(zmq.RECONNECT_IVL_MAX, 250)
    socket.connect(address)
    return socket


def listen(context: zmq.Context[Socket], address: str) -> Socket:
    socket = context.socket(zmq.ROUTER)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
    socket.setsockopt(zmq.MAXMSGSIZE, limits.FRAME)
    socket.setsockopt(zmq.LINGER, 200)
    socket.setsockopt(zmq.BACKLOG, 4096)
    socket.bind(address)
    return socket


def has_input(socket: Socket) -> bool:
    """Also re-arms the socket's descriptor, which is edge-triggered."""
    return bool(socket.get(EVENTS) & POLLIN)  # type: ignore[operator]


def try_send(socket: Socket, frame: bytes, to: bytes | None = None) -> bool:
    """False if the peer is gone or its queue is full. It then sees a gap, and catches up."""
    try:
        if to is not None:
            socket.send(to, NOBLOCK | SNDMORE)
        socket.send(frame, NOBLOCK)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True
