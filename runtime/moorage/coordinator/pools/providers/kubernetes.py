"""A node is a pod that is never restarted, made from the operator's manifest with `kubectl`."""

import json

from moorage.coordinator.pools.providers.interface import VARIABLE, call, own_variables
from moorage_protocol.errors import Error
from moorage_protocol.host.pool_settings import PoolSettings

_LABEL = "moorage/log"
_COLUMNS = "--no-headers", "--output=custom-columns=NAME:.metadata.name,PHASE:.status.phase"


class Kubernetes:
    def __init__(self, settings: PoolSettings, log: str) -> None:
        self._pool, self._settings, self._log = settings.pool, settings.provider, log

    def _kubectl(self, *words: str, input: str = "") -> str:
        argv = "kubectl", *self._settings.args, f"--namespace={self._settings.namespace}", *words
        return call(argv, self._settings.folder, own_variables(), input=input)

    def start(self, node: str) -> None:
        path = self._settings.pod
        text = self._kubectl("create", "--dry-run=client", "--output=json", f"--filename={path}")
        try:
            pod = json.loads(text)
            metadata, worker = pod["metadata"], pod["spec"]["containers"][0]
        except (ValueError, LookupError):
            raise Error(
                f"{path} must describe one pod, whose first container is the worker"
            ) from None
        metadata |= {"name": node, "labels": metadata.get("labels", {}) | {_LABEL: self._log}}
        pod["spec"]["restartPolicy"] = "Never"
        worker["env"] = [*worker.get("env", ()), {"name": VARIABLE, "value": node}]
        if self._pool.offers.device.gpu:
            limits = worker.setdefault("resources", {}).setdefault("limits", {})
            limits.setdefault("nvidia.com/gpu", self._pool.workers)
        self._kubectl("create", "--filename=-", input=json.dumps(pod))

    def stop(self, node: str) -> None:
        self._kubectl("delete", "pod", node, "--ignore-not-found", "--wait=false")

    def nodes(self) -> dict[str, bool]:
        lines = self._kubectl("get", "pods", f"--selector={_LABEL}={self._log}", *_COLUMNS)
        pairs = map(str.split, lines.splitlines())
        return {node: phase not in ("Succeeded", "Failed") for node, phase in pairs}
