"""The needs that take their meaning from the cluster's cards."""

from moorage.client.connection.io_thread import ClientConnection
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.wire.messages import GetWorkers


def sized(needs: Needs, connection: ClientConnection) -> Needs:
    """With a part of a GPU as its number of bytes."""
    if not needs.gpu_share:
        return needs
    from moorage_protocol.capabilities.gpu_shares import on_fleet  # The rules are slow to import.

    return on_fleet(needs, (each.report for each in connection.ask(GetWorkers(True)).workers))
