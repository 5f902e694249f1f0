"""A job runs the user's files as they were at its submission, and its data stays live."""

import os
import shutil
import subprocess
import sys

import pytest

import moorage
from moorage_protocol.model import events as e
from tests.support.processes import cli, held_until, logged


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if text.startswith("#!"):
            (folder / name).chmod(0o755)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def gate(client, tmp_path):
    """Jobs that are submitted through `held` start after `open()`."""

    class Gate:
        job = client.options(needs="gpu=false", cwd="/").run(held_until(tmp_path / "open"))
        held = client.options(after=job)
        open = (tmp_path / "open").touch

    yield Gate
    Gate.open()


def output(job):
    text = "".join(job.logs(follow=True))
    assert job.exception() is None, text
    return text


def test_a_function_runs_the_modules_of_its_submission_and_the_log_tells(client, gate, project):
    def look():
        import importlib
        import inspect

        import model

        with open("data.txt") as file:
            data = file.read()
        plugin = importlib.import_module(".".join(["plugins", "one"]))
        return model.f(), inspect.getsource(model.f), model.__file__, plugin.VALUE, data

    def version(text):
        model = f"def f():\n    return {text!r}\n"
        write(project, {"model.py": model, "plugins/one.py": f"VALUE = {text!r}", "data.txt": text})
        return model

    first_source, first = version("first"), gate.held.submit(look)
    later_source, later = version("later"), gate.held.submit(look)
    version("never")
    (project / "model.py").unlink()
    gate.open()
    path = str(project / "model.py")
    assert first.result() == ("first", first_source, path, "first", "never")
    assert later.result() == ("later", later_source, path, "later", "never")
    works = {event.work.id: event.work for event in logged(client.dir, e.JobSubmitted)}
    assert None is not works[first.id].snapshot != works[later.id].snapshot


def test_an_edit_reaches_the_very_next_job_and_spares_what_it_does_not_touch(project):
    def look():
        import model

        return model.VALUE, os.getpid()

    with moorage.local(workers=1, cpu=True) as client:
        for number in range(5):
            write(project, {"model.py": f"VALUE = {number}"})
            value, pid = client.submit(look).result()
            assert value == number
        write(project, {"other.py": "VALUE = 0"})
        assert client.submit(look).result() == (4, pid)


SCRIPT = """#!/usr/bin/env python
import multiprocessing, os, sys
import helper
def child():
    return "{0}" + helper.VALUE
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("{0}", helper.VALUE, pool.apply(child), os.path.dirname(os.path.abspath(__file__)))
"""


@pytest.mark.parametrize(
    "command",
    [
        ["python", "train.py"],
        ["./train.py"],
        ["python", "-m", "train"],
        ["sh", "-c", "PYTHONPATH=lib python train.py"],
        ["bash", "run.sh"],
        ["./run.sh"],
    ],
    ids=" ".join,
)
def test_a_command_runs_the_files_of_its_submission(gate, project, command):
    shell = '#!/bin/sh\ncd "$(dirname "$0")" && python train.py\n'
    write(project, {"train.py": SCRIPT.format("a"), "helper.py": "VALUE = 'b'", "run.sh": shell})
    job = gate.held.run(command)
    write(project, {"train.py": SCRIPT.format("x"), "helper.py": "VALUE = 'y'", "run.sh": "#!x"})
    gate.open()
    assert output(job) == f"a b ab {project}\n"
    assert sorted(os.listdir(project)) == ["helper.py", "run.sh", "train.py"]


def test_a_python_without_moorage_is_pinned_too(gate, project):
    write(project, {"train.py": "import helper, sys\nprint(sys.argv)\nhelper.fail()\n"})
    write(project, {"helper.py": "def fail():\n    return 1 / 0  # As submitted.\n"})
    job = gate.held.run([os.path.realpath(sys.executable), "train.py", "-x"])
    shutil.rmtree(project)
    project.mkdir()
    gate.open()
    assert job.exception().returncode == 1
    assert job.logs().startswith("['train.py', '-x']\nTraceback")
    assert ("# As submitted." in job.logs(), "runpy" in job.logs()) == (True, False)


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]])
def test_an_uncaught_error_shows_the_lines_that_ran(gate, project, command):
    write(project, {"train.py": "import helper\nhelper.fail()  # Unchanged.\n"})
    write(project, {"helper.py": "def fail():\n    return 1 / 0  # As submitted.\n"})
    job = gate.held.run([sys.executable, *command])
    write(project, {"helper.py": "def fail():\n    return 1  # Edited.\n"})
    gate.open()
    assert job.exception().returncode == 1
    assert ("# Unchanged." in job.logs(), "# As submitted." in job.logs()) == (True, True)


def test_live_files_run_on_request(client, gate, project):
    def look():
        import model

        return model.VALUE

    write(project, {"model.py": "VALUE = 1"})
    live = gate.held.options(code=False)
    jobs = live.submit(look), live.run(["python", "-c", "import model; print(model.VALUE)"])
    write(project, {"model.py": "VALUE = 2"})
    gate.open()
    assert (jobs[0].result(), output(jobs[1])) == (2, "2\n")
    write(project, {"model.py": "VALUE = 3"})
    assert [live.submit(look).result() for _ in range(4)] == [3] * 4


RESUMING = """import pathlib, sys
here = pathlib.Path(__file__).resolve().parent
(last := here / "outputs/last").parent.mkdir(exist_ok=True)
print((here / "config.txt").read_text(), last.read_text() if last.exists() else "fresh")
last.write_text(sys.argv[1])
"""


@pytest.mark.parametrize("flags", [(), ("--code", ".")])
def test_what_a_script_writes_beside_itself_lands_in_its_project(client, tmp_path, flags):
    for name in ("mine", "equal"):
        write(tmp_path / name, {"train.py": RESUMING, "config.txt": "c"})
        done = cli(
            "run", *flags, "--", "python", "train.py", name, dir=client.dir, cwd=tmp_path / name
        )
        assert done.stdout == "c fresh\n", done.stderr
        assert (tmp_path / name / "outputs/last").read_text() == name
    assert not list((client.dir / "code").rglob("outputs"))


@pytest.mark.parametrize("is_there", [True, False])
def test_code_goes_with_another_directory(gate, project, tmp_path, is_there):
    write(project, {"train.py": RESUMING + "print(pathlib.Path.cwd())", "config.txt": "c"})
    (remote := tmp_path / "remote").mkdir()
    job = gate.held.options(code=".", cwd=remote).run(["python", "train.py", "done"])
    if not is_there:
        project.rename(tmp_path / "laptop")
    gate.open()
    assert output(job).startswith(f"c fresh\n{remote}\n")
    (last,) = tmp_path.rglob("last")
    assert last.read_text() == "done"
    if is_there:
        assert last == project / "outputs/last"
    else:  # Of the copy, only what the job wrote is left, and its output says where.
        assert [path for path in remote.rglob("*") if path.is_file()] == [last]
        assert f"wrote to {last.parents[1]}]" in job.logs()


def test_a_function_finds_its_modules_on_a_host_that_lacks_them(gate, project, tmp_path):
    write(project, {"pack/__init__.py": "", "pack/model.py": "VALUE = 7"})
    job = gate.held.submit(lambda: __import__("pack.model").model.VALUE)
    project.rename(tmp_path / "laptop")
    gate.open()
    assert job.result() == 7


def test_a_module_outside_the_import_path_is_pinned(client, project, tmp_path):
    """As an editable installation's is."""
    write(tmp_path, {"elsewhere/tools/__init__.py": "VALUE = 1"})
    script = f"""
import sys, moorage
sys.path.append({str(tmp_path / "elsewhere")!r}); import tools; sys.path.pop()
def look(folder):
    import sys; sys.path.append(folder); import tools
    return tools.VALUE
with moorage.connect(sys.argv[1]) as client:
    gate = client.run({held_until(tmp_path / "go")!r})
    job = client.options(after=gate).submit(look, {str(tmp_path / "elsewhere")!r})
    open(tools.__file__, "w").write("VALUE = 2"); open({str(tmp_path / "go")!r}, "w")
    print(job.result())
"""
    assert subprocess.check_output([sys.executable, "-c", script, client.dir]) == b"1\n"


def test_a_client_goes_on_after_another_has_erased_its_code(client, project):
    write(project, {"train.py": "print('unique to this test')"})
    first = client.run(["python", "train.py"])
    first.result()
    with moorage.connect(client.dir) as other:
        other.erase(first.id)
    assert not [p for p in (client.dir / "code").rglob("train.py") if "unique" in p.read_text()]
    client.status()
    assert output(client.run(["python", "train.py"])) == "unique to this test\n"


def test_a_lazy_map_goes_on_after_its_code_was_erased(client, project):
    write(project, {"lazy.py": ""})
    results = client.options(name="lazy").map(abs, [1, 2, 3], buffersize=1)
    client.job(client.jobs(name="lazy")[0]).result()
    client.erase(client.jobs(name="lazy"), wait=True)
    assert list(results) == [1, 2, 3]


def test_each_edit_of_a_script_without_an_ending_is_seen(client, project):
    for number in range(3):
        write(project, {"train": f"#!/usr/bin/env python\nprint({number})"})
        assert output(client.run(["./train"])) == f"{number}\n"


@pytest.mark.parametrize("own_name", ["$0", "${BASH_SOURCE[0]}"])
def test_a_shell_script_that_runs_does_not_see_an_edit(client, project, tmp_path, own_name):
    def script(word):
        waiting = f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done"
        return f'#!/bin/bash -e\n{waiting}\necho {word} "$@" $(cd $(dirname {own_name}); pwd)\n'

    write(project, {"run.sh": script("old")})
    job = client.run(["./run.sh", "a  b"])
    next(job.logs(follow=True))
    write(project, {"run.sh": script("new")})
    (tmp_path / "go").touch()
    assert (output(job), os.listdir(project)) == (f"up\nold a  b {project}\n", ["run.sh"])


def test_files_that_are_executed_as_text_or_by_pytest_are_pinned(gate, project):
    def version(number):
        files = {"config.py": f"RATE = {number}", "test_a.py": f"def test(): assert {number} == 1"}
        write(project, files | {"train.py": "exec(open('config.py').read()); print(RATE)"})

    version(1)
    run = gate.held.options(env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}).run
    jobs = run(["python", "train.py"]), run(["python", "-m", "pytest", "-q"])
    reader = run(["python", "-c", "print(open('config.py').read())"])
    version(2)
    gate.open()
    assert (output(jobs[0]), output(reader)) == ("1\n", "RATE = 2\n")
    assert "1 passed" in output(jobs[1])
