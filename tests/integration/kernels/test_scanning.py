import json
import os
import subprocess
import sys

import numpy as np
import pytest

import moorage
from moorage.client.kernels.compiler import Compiler, usual_target
from moorage_protocol.nvrtc import binding
from moorage_protocol.nvrtc.source import Source
from tests.integration.kernels.sources import PRODUCT, SAXPY, WARP_SUM
from tests.integration.kernels.test_validation import admitted
from tests.support.processes import cli

WITHOUT = {"MOORAGE_NVRTC": "none"}


def test_scan_gives_the_required_capabilities():
    assert moorage.scan(SAXPY, "saxpy") == moorage.RequiredCapabilities()
    assert moorage.scan(WARP_SUM, "warp_sum") == moorage.RequiredCapabilities(subgroup_ops=True)
    assert moorage.scan_details(PRODUCT, "product").lowest_architecture == 80


def test_an_architecture_is_written_as_anywhere_else():
    for given in (80, "sm_80", "8.0"):
        assert moorage.scan_details(SAXPY, "saxpy", architecture=given).architecture == 80
    with pytest.raises(moorage.InvalidValue, match="architecture: 'ampere'"):
        moorage.scan(SAXPY, "saxpy", architecture="ampere")


def test_a_missing_compiler_is_looked_for_again_when_the_fleet_changes(monkeypatch):
    compiler, source = Compiler(None), Source.of(SAXPY, "saxpy")
    old, new = usual_target(60), usual_target(90)
    with monkeypatch.context() as patch:
        patch.setattr(binding, "architectures", lambda: (75, 80, 90))
        assert (
            compiler.builds(source, (old,), False, frozenset())[0].problem == "no compiler for it"
        )
    assert [build.problem for build in compiler.builds(source, (old, new), False, frozenset())] == [
        "",
        "",
    ]


def test_the_command_prints_each_need_with_its_line(tmp_path):
    (file := tmp_path / "two.cu").write_text(SAXPY + WARP_SUM)
    done = cli("scan", file, dir=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "saxpy(float32, float32*, float32*, int32)" in done.stdout
    assert "subgroup_ops  two.cu:9: for (int step = 16" in done.stdout.replace(f"{tmp_path}/", "")
    found = json.loads(cli("scan", file, "warp_sum", "--json", "--arch", "sm_70").stdout)
    assert (found["warp_sum"]["architecture"], found["warp_sum"]["required"]["f64"]) == (70, False)

    file.write_text(SAXPY.replace("a * x", "SCALE * x"))
    done = cli("scan", file, dir=tmp_path)
    assert (done.returncode, "two.cu(4)" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )
    assert "f64" in cli("scan", file, "-D", "SCALE=0.1").stdout


def test_a_client_takes_a_whole_program_with_its_include_folders(fleet, tmp_path):
    (tmp_path / "saxpy.cuh").write_text(SAXPY)
    text = "#include <iostream>\n#include <saxpy.cuh>\nint main() { std::cout << 1; }"
    kernel, x = fleet.kernel(text, "saxpy", include_dirs=[tmp_path]), np.zeros(32, np.float32)
    assert kernel.explain(1, 32, 2, x, x, 32).satisfiable


def test_a_client_without_nvrtc_has_a_worker_scan(fleet, tmp_path):
    (file := tmp_path / "sum.cu").write_text(WARP_SUM)
    done = cli("scan", file, "warp_sum", dir=fleet.dir, env=WITHOUT)
    assert "subgroup_ops" in done.stdout, done.stderr
    done = cli("scan", file, "warp_sum", dir=tmp_path / "none", env=WITHOUT)
    assert (done.returncode, "moorage[scan]" in done.stderr) == (1, True)

    script = f"""
import moorage, numpy as np
print(moorage.scan({WARP_SUM!r}, "warp_sum").subgroup_ops)
with moorage.connect() as client:
    x = np.zeros(32, np.int32)
    print(client.kernel({WARP_SUM!r}, "warp_sum").explain(1, 32, x, x).summary)
    try:
        client.kernel("__global__ void k() {{\\n oops; }}", "k").launch(1, 1)
    except moorage.CompileError as error:
        print(error.line)
"""
    env = os.environ | WITHOUT | {"MOORAGE_DIR": str(fleet.dir)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    expected = ["True", "this launch of warp_sum can run on 5 of 5 workers", "2"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert 60 in fleet.workers()[0].report.targets


def test_a_gpu_that_joins_is_compiled_for_also_after_a_restart(daemons):
    coordinator, x = daemons.coordinator(), np.zeros(32, np.float32)
    daemons.worker("--simulate", "t4")
    kernel = daemons.clients[0].kernel(SAXPY, "saxpy")
    assert admitted(kernel.explain(1, 32, 2, x, x, 32)) == {"T4"}
    waiting = kernel.options(wait=True).launch(1, 32, 2, x, x, 32)
    daemons.kill(coordinator)
    daemons.coordinator()
    daemons.worker("--simulate", "a10")
    assert admitted(kernel.explain(1, 32, 2, x, x, 32)) == {"T4", "A10"}
    assert {miss.need for kind in waiting.explain().classes for miss in kind.misses} == {"cuda"}
