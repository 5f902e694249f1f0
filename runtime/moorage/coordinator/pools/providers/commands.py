"""Nodes that two commands of the operator's start and stop."""

from moorage.coordinator.pools.providers.interface import VARIABLE, call, own_variables
from moorage_protocol.host.pool_settings import PoolSettings


class Commands:
    def __init__(self, settings: PoolSettings, log: str) -> None:
        self._settings, self._seconds = settings.provider, settings.pool.start_ms / 1000

    def _call(self, command: tuple[str, ...], node: str) -> None:
        argv = [word.replace("{node}", node) for word in command]
        call(argv, self._settings.folder, own_variables() | {VARIABLE: node}, self._seconds)

    def start(self, node: str) -> None:
        self._call(self._settings.start, node)

    def stop(self, node: str) -> None:
        self._call(self._settings.stop, node)

    def nodes(self) -> None:
        return None
