"""A node is a batch job of one host, which has the node's id as its name."""

import os
import re

from moorage.coordinator.pools.providers.interface import VARIABLE, call, own_variables
from moorage_protocol.host.pool_settings import PoolSettings
from moorage_protocol.limits import MIB

_PASSED = re.compile("(PATH|HOME|USER|LOGNAME|LANG|TMPDIR|FINISH_WITHIN|SLURM_CONF|SBATCH_.*)$")
"""The batch job gets all that `sbatch` has."""


class Slurm:
    def __init__(self, settings: PoolSettings, log: str) -> None:
        self._pool, self._settings, self._mark = settings.pool, settings.provider, f"moorage-{log}"
        self._user = f"--user={os.getuid()}"

    def _call(self, *argv: str, **more: str) -> str:
        env = {name: value for name, value in own_variables().items() if _PASSED.match(name)}
        return call(argv, self._settings.folder, env | more)

    def start(self, node: str) -> None:
        offers, settings = self._pool.offers, self._settings
        amounts = {
            "gpus-per-node": self._pool.workers * offers.device.gpu,
            "cpus-per-task": offers.cpus or None,
            "mem": offers.host_memory // MIB or None,
        }
        self._call(
            "sbatch",
            "--export=ALL",  # Or a site's SBATCH_EXPORT would keep the id and the key from it.
            *(f"--{name}={amount}" for name, amount in amounts.items() if amount is not None),
            *settings.args,
            *("--nodes=1", "--no-requeue", f"--job-name={node}", f"--comment={self._mark}"),
            *(settings.script, *settings.worker_args),
            **{VARIABLE: node, "MOORAGE_KEY": settings.key},
        )

    def stop(self, node: str) -> None:
        self._call("scancel", self._user, f"--name={node}")

    def nodes(self) -> dict[str, bool]:
        lines = self._call("squeue", self._user, "--all", "--noheader", "--format=%k %j")
        pairs = (line.partition(" ")[::2] for line in lines.splitlines())
        return {node: True for mark, node in pairs if mark == self._mark}
