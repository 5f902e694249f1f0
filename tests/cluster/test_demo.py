import subprocess
import sys
from pathlib import Path


def test_the_demo(tmp_path):
    demo = Path(__file__).parents[2] / "examples/demo.py"
    printed = subprocess.check_output([sys.executable, demo], cwd=tmp_path, text=True)
    for line in ("system 3", "memory: needs 4.0 TiB", "lost its worker", "form one chain"):
        assert line in printed
