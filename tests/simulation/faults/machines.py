"""The simulated hardware, and the harness's own idea of what can run on it."""

import functools
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from moorage_protocol.model.pools import LABEL, pool_of
from tests.support.fleets import report

CPUS = 4
"""Of each host."""
_BF16 = ("a10", "h100")

report_of = functools.cache(
    lambda model: report(model, text=True, cpus=CPUS, suspends=model != "t4")
)


class Machine(NamedTuple):
    name: str
    host: str
    model: str
    node: str = ""

    @property
    def report(self):
        labels = {"labels": ((LABEL, pool_of(self.node)),)} if self.node else {}
        return replace(report_of(self.model), **labels)

    @property
    def memory(self):
        return report_of(self.model).device.memory

    def covers(self, needs):
        """Knows only the needs that the workload asks for."""
        gpu = self.model != "cpu"
        return (
            (gpu or not needs.gpu)
            and (self.model in _BF16 or not needs.bf16)
            and not needs.labels
            and needs.memory <= self.memory
            and needs.cpus <= CPUS
        )


def could_run(machines, needs):
    """Whether these machines, all idle, could take such a job."""
    able = [machine for machine in machines if machine.covers(needs)]
    if needs.gpus > 1 and not needs.mixed_models and len(models := {m.model for m in machines}) > 1:
        kinds = models - {"cpu"}
        return any(could_run([m for m in machines if m.model == kind], needs) for kind in kinds)
    if not needs.gpus:
        return bool(able)
    if any(machine.model != "cpu" for machine in machines):
        able = [machine for machine in able if machine.model != "cpu"]
    ranks = list(Counter(machine.host for machine in able).values())
    if needs.cpus:
        ranks = [min(count, CPUS // needs.cpus) for count in ranks]
    one_host = needs.same_host or needs.processes == 1
    return (max(ranks, default=0) if one_host else sum(ranks)) >= needs.gpus
