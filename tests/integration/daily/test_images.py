"""Images that are built here, from an archive and from a registry on loopback."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import moorage
from moorage_protocol.model.events import NeedsDefined
from tests.support.hosts import free_address
from tests.support.images import build, copy, needs_image_tools, run
from tests.support.processes import cli, logged, until

pytestmark = needs_image_tools
SAY = ["sh", "-c", "echo $(cat /etc/edition) $FROM_IMAGE"]


@pytest.fixture(scope="module", autouse=True)
def no_logins(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return {edition: build(folder, edition) for edition in ("first", "second")}


@pytest.fixture(scope="module")
def archive(images, tmp_path_factory):
    copy(images["first"], f"docker-archive:{(path := tmp_path_factory.mktemp('saved') / 'a.tar')}")
    return path


@pytest.fixture
def ann(hosts, project):
    return hosts.client("ann", tenant="lab")


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def registry(tmp_path):
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    address = free_address().removeprefix("tcp://")
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    settings = {"version": 0.1, "storage": storage, "http": {"addr": address}}
    (path := tmp_path / "registry.yml").write_text(json.dumps(settings))
    with subprocess.Popen(
        ["docker-registry", "serve", path], env={"PATH": os.environ["PATH"]}
    ) as server:
        try:
            until(lambda: listens(int(address.partition(":")[2])))
            yield address
        finally:
            server.terminate()


def output(job):
    assert job.exception() is None, job.logs()
    return job.logs().strip()


def test_a_tag_is_pinned_to_its_digest_at_the_submission(hosts, ann, images, registry):
    name = f"{registry}/lab/train:latest"
    copy(images["first"], f"docker://{name}")
    digest = json.loads(run("skopeo", "inspect", "--tls-verify=false", f"docker://{name}"))[
        "Digest"
    ]
    (job := ann.options(image=name, hold=True).run(SAY)).accepted()
    copy(images["second"], f"docker://{name}")
    job.update(hold=False)
    assert output(job) == "first yes"
    pinned = (("image", f"{registry}/lab/train@{digest}"),)
    assert pinned in [each.needs.environment for each in logged(hosts.dir, NeedsDefined)]
    key = {"MOORAGE_KEY": str(hosts.key("ann"))}
    assert cli("run", "--image", name, *SAY, env=key).stdout == "second yes\n"
    with pytest.raises(moorage.InvalidValue, match=r"no digest for lab/other:latest.*404"):
        ann.options(image=f"{registry}/lab/other").run(SAY)
    absent = ann.options(image=f"{registry}/lab/train@sha256:{'0' * 64}").run(SAY)
    assert "manifest unknown" in str(absent.exception())


def test_a_job_in_an_image_has_its_files_and_stays_in_its_sandbox(hosts, ann, archive, project):
    (project / "data").write_text("mine")
    inside = ann.options(image=archive, env={"FROM_IMAGE": "own"})
    script = "cat data > result; echo new > /etc/edition; echo $FROM_IMAGE; [ ! -e /usr/bin/env ]"
    job = inside.options(outputs="result").run(["sh", "-c", script])
    assert (output(job), job.download("../back")[0].read_text()) == ("own", "mine")
    assert output(inside.run(SAY)) == "first own"
    assert inside.run(["cat", hosts.key("fleet", "worker")]).exception()
    assert inside.run(["cat", hosts.dir / "secrets.key"]).exception()


def test_a_check_in_an_image_writes_to_none_of_the_hosts_files(ann, archive, project):
    script = f"echo first; cd {project.parent}; echo 1 > kept || echo refused >&2"
    job = ann.options(image=archive).run(["sh", "-c", script])
    assert job.result() == 0
    (project.parent / "kept").write_text("later")
    assert [each.name for each in job.reproduce().aspects if not each.equal] == ["stderr"]
    assert (project.parent / "kept").read_text() == "later"


def test_a_function_runs_with_the_images_python(ann, archive):
    job = ann.options(image=archive).submit(Path.read_text, Path("/etc/edition"))
    assert job.result() == "first"


def test_a_job_in_an_image_is_entered_and_stopped_gently(hosts, ann, archive):
    script = "trap 'sleep 0.2; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    job = ann.options(image=archive, grace=30).run(["sh", "-c", script])
    until(lambda: job.accepted() and "up" in job.logs())
    key = {"MOORAGE_KEY": str(hosts.key("ann"))}
    assert cli("exec", job.id, "--", *SAY, env=key).stdout == "first yes\n"
    ann.cancel(job)
    assert "saved" in job.logs()


def test_images_that_cannot_be_used_are_refused(ann, daemons, archive, project):
    (project / "other.tar").write_text("text")
    for image, why in [("other.tar", "is no archive"), ("./none", "no file"), ("A B", "neither")]:
        with pytest.raises(moorage.InvalidValue, match=why):
            ann.options(image=image).run(SAY)
    daemons.coordinator()
    daemons.worker("--isolation", "none")
    assert "bubblewrap" in str(daemons.clients[0].options(image=archive).run(SAY).exception())
