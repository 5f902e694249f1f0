"""A two-step pipeline that completes after the process that submitted it has exited.

    python pipeline.py

This starts a cluster, runs `python pipeline.py submit DIR INPUT` against it, and collects the
result by the id that it printed.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import moorage


def clean(path):
    """Step 1: wait for the readings to arrive, and drop the missing ones."""
    while not path.exists():
        time.sleep(0.1)
    readings = np.load(path)
    return readings[~np.isnan(readings)]


def summarize(readings):
    """Step 2."""
    xp = moorage.context().xp  # CuPy on a GPU, NumPy otherwise.
    return {"count": len(readings), "mean": float(xp.asarray(readings).mean())}


def submit(dir, path):
    # Leaving `connect()` waits until the jobs are accepted, not until they have run.
    with moorage.connect(dir) as client:
        cleaned = client.submit(clean, Path(path))
        # A job as an argument stands for its result, which never passes through this process.
        summary = client.submit(summarize, cleaned)
    print(summary.id)


def main():
    with tempfile.TemporaryDirectory() as folder, moorage.local() as client:
        path = Path(folder, "readings.npy")
        submitter = [sys.executable, __file__, "submit", client.dir, path]
        summary = client.job(subprocess.check_output(submitter, text=True).strip())

        state = summary.info().state
        print(f"the submitter has exited, and step 2 is {state}")
        assert state == "blocked", "step 2 should be waiting for step 1"

        # Only now does the input arrive. The rename keeps step 1 from reading half a file.
        draft = path.with_stem("draft")
        np.save(draft, [1.0, np.nan, 2.0, 6.0, np.nan])
        draft.rename(path)

        result = summary.result()
        print(f"step 2 returned {result}")
        assert result == {"count": 3, "mean": 3.0}


if __name__ == "__main__":
    if sys.argv[1:2] == ["submit"]:
        submit(*sys.argv[2:])
    else:
        main()
