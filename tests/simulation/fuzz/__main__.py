"""Coverage-guided fuzzing: make fuzz [TARGETS=...] [FUZZ_SECONDS=N]"""

import argparse
import hashlib
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

NAMES = (
    "coordinator",
    "connection",
    "transfers",
    "log",
    "checkpoint",
    "payload",
    "needs",
    "cuda_source",
)


def fuzz(name, seconds, folder, scratch):
    with atheris.instrument_imports(include=["moorage", "moorage_protocol"]):
        from tests.simulation.fuzz.targets import TARGETS
    logging.disable()
    (corpus := folder / name).mkdir(parents=True, exist_ok=True)
    for seed in range(20):
        (corpus / f"seed-{seed}").write_bytes(hashlib.shake_128(b"%d" % seed).digest(100 * seed))
    bounds = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=60", "-rss_limit_mb=2048"]
    argv = [sys.argv[0], str(corpus), f"-artifact_prefix={folder / name}-", *bounds]
    atheris.Setup(argv, lambda data: TARGETS[name](data, scratch))
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(NAMES))
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--corpus", type=Path, default=Path(".fuzz"), help="also gets failures")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.seconds < 1 or not set(args.targets) <= set(NAMES):
        parser.error(f"give 1 second or more, and targets among {', '.join(NAMES)}")
    if args.scratch:
        fuzz(args.targets[0], args.seconds, args.corpus, args.scratch)
    failed = []
    for name in args.targets or NAMES:  # libFuzzer ends its process, so each has its own.
        with tempfile.TemporaryDirectory() as scratch:
            options = f"--seconds={args.seconds}", f"--corpus={args.corpus}", f"--scratch={scratch}"
            if subprocess.call([sys.executable, "-m", "tests.simulation.fuzz", name, *options]):
                failed.append(name)
    return f"failed: {', '.join(failed)}. The inputs are in {args.corpus}." if failed else 0


sys.exit(main())
