import hashlib
import json
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from moorage_protocol.model.inference import Serving
from moorage_protocol.wire.messages import Reading
from moorage_workers.inference.errors import Unavailable, Unsupported
from moorage_workers.inference.models import download
from moorage_workers.inference.models.download import describe, fetch, pin
from moorage_workers.inference.models.safetensors import read_layout
from moorage_workers.inference.models.tokenizer import Tokenizer
from moorage_workers.inference.outside import checkpoints, description
from moorage_workers.inference.server.tokenizer_loop import _pin
from moorage_workers.probes.outside import model as probe_model
from tests.support.checkpoints import edit, tiny

NAME, FIRST, SECOND = "acme/tiny", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves one model, whose commits are folders."""

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = r"(?:/api/models)?/(\w+/\w+)(?:/(?:revision|resolve)/(\w+))?/?([^?]*)"
        name, revision, file = re.match(route, self.path).groups()
        commit = hub.main if revision in (None, "main") else revision
        if hub.down:
            return self.answer(403)
        if name != NAME:
            return self.answer(404, {"x-error-code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"x-error-code": "RevisionNotFound"})
        if not file:
            files = [{"rfilename": name} for name in os.listdir(hub.commits[commit])]
            info = {"id": name, "sha": commit, "siblings": files}
            return self.answer(200, {}, json.dumps(info).encode())
        if hub.gated:
            return self.answer(401, {"x-error-code": "GatedRepo"})
        data = (hub.commits[commit] / file).read_bytes()
        headers = {"x-repo-commit": commit, "etag": hashlib.sha256(data).hexdigest()}
        if hub.ranges and (wanted := self.headers["range"]):
            part = data[: int(wanted.partition("-")[2]) + 1]
            return self.answer(206, {"content-range": f"bytes 0-{len(part) - 1}/{len(data)}"}, part)
        return self.answer(200, headers, data)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"content-length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.main = {FIRST: tiny(tmp_path / "first", shards=3)}, FIRST
        server.requests, server.down, server.gated, server.ranges = [], False, False, True
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("ranges", "guess"), [(True, 1 << 17), (True, 64), (False, 64)])
def test_a_model_is_described_without_its_weights(hub, monkeypatch, capfd, ranges, guess):
    hub.ranges = ranges
    monkeypatch.setattr(download, "_LIKELY_HEADER", guess)
    (hub.commits[FIRST] / "consolidated.safetensors").write_bytes(b"a second copy")
    pinned = pin(NAME)
    layout, folder = describe(pinned)
    assert pinned.revision == FIRST
    assert Tokenizer(folder).encode("the")
    assert not list(folder.glob("*.safetensors"))
    assert read_layout(fetch(pinned)) == layout
    assert len(list(folder.glob("*.safetensors"))) == 3
    assert capfd.readouterr().err == ""


def test_a_pin_holds_when_the_branch_moves_and_on_another_worker(hub, tmp_path, monkeypatch):
    pinned = pin(NAME)
    hub.commits[SECOND], hub.main = tiny(tmp_path / "second", "qwen2"), SECOND
    assert describe(pin(NAME))[0].architecture.family == "qwen2"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another"))
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(fetch, [pinned] * 3))
    assert read_layout(folder).architecture.family == "llama"


def test_a_cached_model_needs_no_hub(hub, monkeypatch):
    pinned = pin(NAME)
    folder = fetch(pinned)
    hub.requests.clear()
    assert (pin(NAME, FIRST), describe(pinned)[1], fetch(pinned)) == (pinned, folder, folder)
    assert hub.requests == []
    hub.down = True
    assert pin(NAME) == pinned
    with pytest.raises(Unavailable, match=r"acme/other .*cannot be fetched.*403"):
        pin("acme/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pin(NAME) == pinned
    with pytest.raises(Unavailable, match="HF_HUB_OFFLINE"):
        pin("acme/other")


def test_a_hub_that_does_not_answer_is_explained(hub):
    pinned = pin(NAME)
    hub.shutdown()
    hub.server_close()
    assert pin(NAME) == pinned
    with pytest.raises(Unavailable, match=r"cannot be fetched.*network"):
        fetch(pinned)


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("acme/absent", "", "acme/absent is not on the hub"),
        (NAME, "v9", "no revision 'v9'"),
        (NAME, "", "gated.*HF_TOKEN on the worker"),
        ("./models/tiny", "", "nor an absolute path"),
        ("", "", "nor an absolute path"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, name, revision, words):
    hub.gated = True
    with pytest.raises(Unavailable, match=words):
        pin(name, revision)


def test_an_unsupported_model_costs_only_its_config(hub):
    edit(hub.commits[FIRST] / "config.json", model_type="deepseek_v3")
    with pytest.raises(Unsupported, match="deepseek_v3"):
        pin(NAME)
    assert {path.rpartition("/")[2] for path in hub.requests if "resolve" in path} == {
        "config.json"
    }


def test_a_repository_of_gguf_files_is_refused(hub, tmp_path):
    hub.commits[FIRST] = tmp_path / "gguf"
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "q4.gguf").touch()
    with pytest.raises(Unsupported, match=r"acme/tiny.*q4\.gguf"):
        pin(NAME)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: os.utime(folder / "model.safetensors", ns=(1, 1)),
        lambda folder: edit(folder / "config.json", rope_theta=5),
        lambda folder: (folder / "chat_template.jinja").write_text("new"),
    ],
)
def test_a_folder_that_changes_loses_its_pin(tmp_path, change):
    pinned = pin(str(tiny(tmp_path)))
    (tmp_path / "README.md").write_text("no part of the model")
    assert describe(pinned) == (read_layout(tmp_path), fetch(pinned))
    change(tmp_path)
    with pytest.raises(Unavailable, match="has changed"):
        fetch(pinned)


def test_a_tokenizer_is_hashed_once_and_no_change_hides_behind_that(tmp_path, monkeypatch):
    file = tiny(tmp_path) / "tokenizer.json"
    monkeypatch.setattr(download, "_SETTLED", 0.05)
    time.sleep(0.1)
    pinned = pin(str(tmp_path))
    with monkeypatch.context() as patch:
        read, real = [], Path.read_bytes
        patch.setattr(Path, "read_bytes", lambda path: read.append(path) or real(path))
        assert pin(str(tmp_path)) == pinned
    assert file not in read
    status = file.stat()
    file.write_text(file.read_text().replace('"the"', '"thy"'))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    fresh = pin(str(tmp_path))
    time.sleep(0.1)
    assert pin(str(tmp_path)) == fresh != pinned


def test_a_wrong_path_is_explained(tmp_path):
    (tiny(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    for path, revision, words in [
        (tmp_path, "main", "folder, so it has no revision"),
        (tmp_path, "", "model-00002-of-00002.safetensors cannot be read"),
        (tmp_path / "config.json", "", "is a file"),
        (tmp_path / "absent", "", "does not exist"),
    ]:
        with pytest.raises(Unavailable, match=words):
            pin(str(path), revision)


@pytest.mark.parametrize("revision", ["", FIRST])
def test_a_cache_that_another_program_half_filled_is_not_taken_as_whole(hub, revision):
    for file in set(os.listdir(hub.commits[FIRST])) - {"generation_config.json"}:
        hf_hub_download(NAME, file)
    hub.down = True
    with pytest.raises(Unavailable, match=r"lacks generation_config\.json"):
        pin(NAME, revision)
    hub.down = False
    assert (fetch(pin(NAME, revision)) / "generation_config.json").exists()


def test_a_file_that_the_model_never_had_is_not_missed_without_the_hub(hub):
    (hub.commits[FIRST] / "generation_config.json").unlink()
    pinned = pin(NAME)
    hub.down = True
    assert pin(NAME) == pinned


def test_an_adapter_beside_the_weights_is_refused(hub):
    for file in os.listdir(hub.commits[FIRST]):
        hf_hub_download(NAME, file)
    (hub.commits[FIRST] / "adapter_config.json").write_text("{}")
    for name, revision in ((NAME, ""), (NAME, FIRST), (str(hub.commits[FIRST]), "")):
        with pytest.raises(Unsupported, match="adapters are not supported"):
            pin(name, revision)


def test_a_gguf_is_chosen_and_sized_without_a_download_and_then_needs_no_hub(hub, tmp_path):
    hub.commits[FIRST] = folder = tmp_path / "quantized"
    folder.mkdir()
    probe_model.write(folder, "gguf").rename(folder / "m-Q4_K_M.gguf")
    (folder / "m-IQ4_K_M.gguf").write_bytes(b"another")
    order = Reading(Serving(), b"", formats=("gguf",))
    with pytest.raises(Unavailable, match="several GGUF files"):
        _pin(NAME, "", order)
    (folder / "m-IQ4_K_M.gguf").rename(other := tmp_path / "other")
    pinned = _pin(NAME, "", order)
    assert (pinned.format, pinned.revision) == ("gguf", FIRST)
    other.rename(folder / "m-IQ4_K_M.gguf")
    assert list(checkpoints.locate(f"{NAME}:q4_k_m").weights) == ["m-Q4_K_M.gguf"]
    (folder / "m-IQ4_K_M.gguf").unlink()
    checkpoints.locate(NAME)

    assert description.describe(pinned).stored == (folder / "m-Q4_K_M.gguf").stat().st_size
    assert not list((tmp_path / "cache").rglob("*.gguf"))
    (links := tmp_path / "links").mkdir()
    assert checkpoints.pinned(pinned).link(links, with_weights=True).read_bytes()[:4] == b"GGUF"
    hub.down = True
    assert _pin(NAME, "", order).fingerprint == pinned.fingerprint
    assert description.describe(pinned).family == "llama"
