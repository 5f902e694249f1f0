"""This checkout beside an earlier commit, on the measures of `control_plane.py`.

The two take turns, each run in a fresh process. It fails if a rate has fallen by more than a tenth.
"""

import argparse
import compileall
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from control_plane import MEASURES, RATES, measure

ROOT = Path(__file__).parents[1]
FOLDERS = ("protocol", "runtime", "workers")
LEAST = 0.9


def run_once(top: Path) -> dict[str, float]:
    env = os.environ | {"PYTHONPATH": ":".join(str(top / name) for name in FOLDERS)}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--once"], env=env))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="73bfece", help="by default, that of 0.2.0")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        print(json.dumps(measure("moorage")))
        return
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", args.commit, *FOLDERS])
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        tops = ROOT, Path(folder)
        for path in (top / name for top in tops for name in FOLDERS):
            compileall.compile_dir(path, quiet=1)
        runs = [[run_once(top) for top in tops] for _ in range(args.runs)]
    print(f"{'':36}{'now':>12}{args.commit:>12}{'ratio':>8}   ({args.runs} runs)")
    missed = []
    for key, title in MEASURES.items():
        now, then = (statistics.median(run[side][key] for run in runs) for side in (0, 1))
        print(f"{title:36}{now:12.2f}{then:12.2f}{now / then:8.2f}")
        if key in RATES and now < LEAST * then:
            missed.append(f"missed: {title}")
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
