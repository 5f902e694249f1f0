import contextlib
import functools
import importlib.util
import os
import signal
import sys

import pytest
from hypothesis import settings

import moorage
from moorage_protocol.host.state_dir import Home
from moorage_workers.worker.device.nvml import DiscoveryError
from tests.support.gpus import visible_gpus
from tests.support.postgres import PASSWORD, Postgres
from tests.support.processes import Daemons, assert_verifies

settings.register_profile("steady", deadline=None, derandomize=True)
settings.load_profile("steady")

for variable in [name for name in os.environ if name.startswith("MOORAGE_")]:
    del os.environ[variable]
# A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["MOORAGE_CONFIG"] = os.devnull
os.environ["MOORAGE_FIND_ENGINES"] = "false"  # Or what is installed would decide on refusals.
os.environ["XDG_STATE_HOME"] = os.devnull  # Or each cluster would hide all others from its jobs.
os.environ["XDG_CONFIG_HOME"] = os.devnull  # Or tests would use a cluster that this user joined.


@functools.cache
def why_no_gpu():
    try:
        if not visible_gpus():
            return "no NVIDIA GPU is visible"
    except DiscoveryError as error:
        return str(error)
    return None if importlib.util.find_spec("cupy") else "CuPy is not installed"


def pytest_addoption(parser):
    parser.addoption("--refresh", action="store_true", help="rewrite the scenarios and the pins")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Without cached bytecode, each process would rewrite the assertions of every test anew."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("either_store") and "server" in metafunc.fixturenames:
        kinds = [pytest.param(None, id="sqlite")]
        kinds.append(pytest.param("postgres", id="postgres", marks=pytest.mark.postgres))
        metafunc.parametrize("server", kinds, indirect=True)


@pytest.fixture(scope="session")
def postgres():
    """Its password is in the environment, so that a state directory's log can be read."""
    with contextlib.closing(Postgres(fsync="off")) as made, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGPASSWORD", PASSWORD)
        yield made


@pytest.fixture(scope="session")
def server(request):
    """None for SQLite. A test that is marked `either_store` runs with PostgreSQL too."""
    return request.getfixturevalue("postgres") if getattr(request, "param", None) else None


@pytest.fixture
def store(server):
    return server and server.new_database()


@pytest.fixture(scope="module")
def client(tmp_path_factory, server):
    """Two CPU workers that the tests of one file share. All that those do must verify.

    No running cluster outlasts a file: timing decides which files follow each other in a process.
    """
    dir = tmp_path_factory.mktemp("shared")
    store = server and server.new_database()
    with moorage.local(dir, workers=2, cpu=True, grace=0.5, store=store) as client:
        yield client
        client.cancel(client._lifetime.unfinished())
    assert_verifies(dir)


@pytest.fixture
def daemons(tmp_path, store):
    daemons = Daemons(tmp_path / "state", store)
    yield daemons
    daemons.close()
    if Home(daemons.dir).has_log:
        assert_verifies(daemons.dir)
