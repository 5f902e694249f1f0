"""The manifests and a pool against a real API server. There is no node, so no pod runs."""

import contextlib
import json
import os
import subprocess

import pytest
import yaml

from moorage_protocol.model.events import NodeDrained
from tests.support.paths import ROOT
from tests.support.processes import logged, until

MANIFESTS = ROOT / "deploy/kubernetes"
pytestmark = pytest.mark.usefixtures("own_network")

POOL = """
[pools.{name}]
provider = "kubernetes"
gpu = "t4"
gpus = 2
max = 1
idle = "1s"
pod = "{pod}"
args = {args}
"""


class Kubectl:
    def __init__(self, dir):
        self.flags = [
            *("--kubeconfig=/dev/null", f"--cache-dir={dir}/cache"),
            *("--server=https://127.0.0.1:6443", f"--certificate-authority={dir}/apiserver.crt"),
        ]

    def __call__(self, *args, input=None):
        argv = ["kubectl", *self.flags, "--token=token", *args]
        return subprocess.run(argv, input=input, capture_output=True, text=True)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    dir = tmp_path_factory.mktemp("kubernetes")
    subprocess.run(["openssl", "genrsa", "-out", dir / "accounts.key", "2048"], check=True)
    (dir / "tokens").write_text("token,admin,admin,system:masters\npools,pools,pools\n")
    server = [
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--authorization-mode=RBAC",
        "--disable-admission-plugins=ServiceAccount",
        f"--cert-dir={dir}",
        f"--token-auth-file={dir}/tokens",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={dir}/accounts.key",
        f"--service-account-signing-key-file={dir}/accounts.key",
    ]

    kubectl = Kubectl(dir)
    with contextlib.ExitStack() as stack:
        for argv in (["etcd", f"--data-dir={dir}/etcd"], server):
            stack.callback(stack.enter_context(subprocess.Popen(argv)).kill)
        until(lambda: kubectl("get", "--raw=/readyz").returncode == 0)
        done = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", MANIFESTS)
        assert done.returncode == 0, done.stderr
        yield kubectl


def stored(kubectl, kinds):
    return json.loads(kubectl("get", kinds, "-n", "moorage", "-o", "json").stdout)["items"]


def test_only_the_workers_need_more_than_the_restricted_standard(kubectl):
    kubectl("create", "namespace", "strict")
    kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
    admitted = {}
    for owner in stored(kubectl, "statefulsets,daemonsets,deployments"):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
        text = yaml.safe_dump(pod | {"spec": owner["spec"]["template"]["spec"]})
        admitted[owner["kind"]] = [
            kubectl("create", "-n", space, "--dry-run=server", "-f-", input=text).returncode == 0
            for space in ("moorage", "strict")
        ]
    assert admitted == {
        "StatefulSet": [True, True],
        "Deployment": [True, True],
        "DaemonSet": [True, False],
    }


def test_each_advertised_address_leads_to_one_coordinator(kubectl):
    [pair] = stored(kubectl, "statefulsets")
    env = {
        v["name"]: v.get("value") for v in pair["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    pods = {
        f"tcp://{service['metadata']['name']}.moorage.svc:{port['port']}": pod
        for service in stored(kubectl, "services")
        for port in service["spec"].get("ports", ())
        if (pod := service["spec"]["selector"].get("statefulset.kubernetes.io/pod-name"))
    }
    assert [pods[address] for address in env["MOORAGE_ADVERTISE"].split(",")] == [
        f"{pair['metadata']['name']}-{index}" for index in range(pair["spec"]["replicas"])
    ]


def test_a_pool_creates_and_deletes_pods(kubectl, daemons, tmp_path):
    """A pool for each fate of a pod, so that one listing, every 10 s, finds them all."""

    def admin(*args):
        done = kubectl("-n", "moorage", *args)
        assert done.returncode == 0, done.stderr

    def pods():
        return {pod["metadata"]["name"]: pod for pod in stored(kubectl, "pods")}

    manifest, names = MANIFESTS / "pool-pod.yaml", ("deleted", "fails", "works")
    assert "name may not be empty" in kubectl("apply", "-n", "moorage", "-f", manifest).stderr
    assert not pods()
    admin("create", "role", "pools", "--verb=create,list,delete", "--resource=pods")
    admin("create", "rolebinding", "pools", "--role=pools", "--user=pools")
    args = json.dumps([*kubectl.flags, "--token=pools"])
    settings = tmp_path / "pools.toml"
    settings.write_text("".join(POOL.format(name=n, pod=manifest, args=args) for n in names))
    daemons.coordinator("--config", settings)
    client = daemons.connect()
    jobs = {name: client.options(needs=f"label=pool={name}").submit(abs, -7) for name in names}

    made = until(lambda: len(found := pods()) == 3 and found)
    deleted, fails, works = (pool.nodes[0].id for pool in client.pools())
    assert made.keys() == {deleted, fails, works}
    log, spec = client.status().log, made[works]["spec"]
    labels = yaml.safe_load(manifest.read_text())["metadata"]["labels"]
    assert made[works]["metadata"]["labels"] == labels | {"moorage/log": log}
    assert spec["restartPolicy"] == "Never"
    [worker] = spec["containers"]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    env = {variable["name"]: variable["value"] for variable in worker["env"]}
    assert (env["MOORAGE_NODE"], env["MOORAGE_KEY"]) == (works, "/keys/worker/key")

    admin("run", "works-0-1", "--image=none", "--labels=moorage/log=another")
    admin("run", "works-0-2", "--image=none", f"--labels=moorage/log={log}")
    admin("delete", "pod", deleted)
    # From here on, the test does what a kubelet would.
    admin("patch", "pod", fails, "--subresource=status", '--patch={"status":{"phase":"Failed"}}')
    node = {"MOORAGE_NODE": env["MOORAGE_NODE"]}
    daemons.start("worker", "--simulate", "2xt4", env=os.environ | node)

    for name in ("deleted", "fails"):
        until(lambda name=name: next(p for p in client.pools() if p.name == name).until)
        jobs[name].cancel()  # Or it would get another pod after the pool's rest.
    assert jobs["works"].result(timeout=60) == 7
    until(lambda: not any(pool.nodes for pool in client.pools()))
    until(lambda: pods().keys() == {"works-0-1"})
    ended = "it ended before a worker joined"
    assert [pool.problem for pool in client.pools()] == [ended, ended, ""]
    whys = {event.node: event.why for event in logged(daemons.dir, NodeDrained)}
    assert whys == {deleted: ended, fails: ended, works: "it was idle for 1 s"}
