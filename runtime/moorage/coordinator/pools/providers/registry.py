"""The provider of each pool."""

from collections.abc import Callable

from moorage.coordinator.pools.providers.commands import Commands
from moorage.coordinator.pools.providers.interface import Provider
from moorage.coordinator.pools.providers.kubernetes import Kubernetes
from moorage.coordinator.pools.providers.slurm import Slurm
from moorage_protocol.host.pool_settings import PoolSettings

_PROVIDERS: dict[str, Callable[[PoolSettings, str], Provider]] = {
    "slurm": Slurm,
    "kubernetes": Kubernetes,
    "commands": Commands,
}


def provider_of(settings: PoolSettings, log: str) -> Provider:
    return _PROVIDERS[settings.pool.provider](settings, log)
