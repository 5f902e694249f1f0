"""All that a release left in a state directory goes on working. `write_state.py` made it."""

import json
import sys
import tarfile

import pytest

import moorage
from moorage.audit import verify
from moorage.receipts import Receipt
from moorage.store.signing import signed_heads
from tests.compat.write_state import SECRETS_KEY
from tests.support.paths import RELEASED
from tests.support.processes import assert_verifies

RELEASES = sorted(path.name.removesuffix(".tar.gz") for path in RELEASED.glob("*.tar.gz"))
first = pytest.mark.parametrize("top", RELEASES[:1], indirect=True)
later = pytest.mark.parametrize("top", RELEASES[1:], indirect=True)
each = pytest.mark.parametrize("top", RELEASES, indirect=True)


@pytest.fixture(scope="module")
def top(request, tmp_path_factory):
    top = tmp_path_factory.mktemp(f"{request.param}-", numbered=True)
    with tarfile.open(RELEASED / f"{request.param}.tar.gz") as archive:
        archive.extractall(top, filter="data")
    (top / "state/secrets.key").write_text(SECRETS_KEY)
    return top


@pytest.fixture(scope="module")
def facts(top):
    return json.loads((top / "facts.json").read_text())


@pytest.fixture(scope="module")
def upgraded(top):
    assert_verifies(top / "state")
    how = {"workers": 1, "cpu": True, "labels": "later", "retention": "36500d"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(top / "hub"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        with moorage.local(top / "state", **how) as client:
            yield client
    assert_verifies(top / "state")


@pytest.fixture
def job(upgraded, facts):
    return lambda name: upgraded.job(facts["ids"][name])


@pytest.fixture
def same_python(facts):
    if list(sys.version_info[:2]) != facts["python"]:
        pytest.skip("its bytecode is for Python {}.{}".format(*facts["python"]))


@each
def test_results_errors_and_output_can_be_read(job):
    assert job("small").result() == 1024
    assert job("large").result().tolist() == [0] * 20_000
    assert "invalid literal" in str(job("raised").exception())
    assert sorted(job("printed").logs().split()) == ["err", "out"]


@each
def test_a_result_of_a_scripts_class_can_be_read(job, same_python):
    assert repr(job("by value").result()) == "Point(x=3)"


@each
def test_queued_functions_run(job, same_python):
    assert job("queued").result(60) == [0, 1024, 2048]
    assert job("queued with code").result(60) == 7


@each
def test_a_queued_command_runs_its_code(job):
    assert "".join(job("queued command").logs(follow=True)) == "7\n"


@each
def test_a_parked_session_resumes(upgraded, facts, same_python):
    assert upgraded.attach(facts["ids"]["session"]).call("add", 1).result(60) == (16, 6.0)


@each
def test_a_chat_goes_on(upgraded, facts):
    chat = upgraded.attach(facts["ids"]["chat"])
    assert len(chat.say("Go on", max_tokens=4, temperature=0).result(60).tokens) == 4
    said = [message["content"] for message in chat.messages()]
    assert said[:4] == ["Be brief.", "Hello", facts["reply"], "Go on"]


@each
def test_its_keys_still_name_their_jobs_and_no_other_work(top, upgraded, facts, monkeypatch):
    monkeypatch.chdir("/")  # A command is the same only in the same directory.
    nightly, report = (upgraded.options(key=key) for key in ("nightly", "report"))
    assert nightly.submit(pow, 3, 3).id == facts["ids"]["keyed"]
    assert report.run(["echo", "first"]).id == facts["ids"]["keyed command"]
    with pytest.raises(moorage.KeyConflict):
        report.options(env={"A": "b"}).run(["echo", "first"])
    for other in (lambda: nightly.submit(pow, 3, 4), lambda: report.run(["echo", "second"])):
        is_first = top.name.startswith(RELEASES[0])
        with pytest.raises(moorage.KeyConflict, match="earlier release" if is_first else None):
            other()


@first
def test_its_checkpoints_count_and_its_jobs_get_receipts(top, job, facts):
    old = signed_heads.paths_in(top / "state/checkpoints")[1]
    assert old.read_text().startswith("moorage checkpoint 1")
    assert verify(top / "state", checkpoints=[old]).pinned_through == 85
    receipt = job("small").receipt()
    assert receipt.verify(receipt.checkpoint.key, value=1024)


@later
def test_its_files_secrets_terms_and_erasures_hold(upgraded, job, tmp_path):
    job("files").download(tmp_path)
    assert (tmp_path / "out").read_text() == "1\n"
    job("queued and held").update(hold=False)
    assert "".join(job("queued and held").logs(follow=True)) == "b 15\n"
    assert [(key.name, key.tenant) for key in upgraded.keys.list()] == [("ann", "lab")]
    assert [each.allowance.weight for each in upgraded.tenants() if each.name == "lab"] == [3]
    with pytest.raises(moorage.Erased):
        job("erased").result()


@later
def test_its_sealed_history_and_its_receipts_can_be_read(top, job):
    assert job("sealed").result() == "never fetched"
    saved = Receipt.load(top / "receipt.json")
    assert saved.verify(saved.checkpoint.key, value=1024)
    assert saved.job == job("small").receipt().job
