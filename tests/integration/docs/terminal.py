"""A reader's shell, in a directory and a home of its own."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.processes import is_gone, until

READY = {
    "up": r"Ctrl-C stops it",
    "coordinator": r"coordinator ready",
    "join": r"worker \S+ joined",
    "worker": r"worker \S+ joined",
    "web": r"dashboard +http",
}
"""What some daemon prints once a command that keeps running can be used."""
KEEPS_RUNNING = re.compile(r"(?m)^(moorage .*?) +# keeps running$")
PORTS = ("7411", "8470")


class Terminal:
    def __init__(self, root: Path, gpu: bool = False):
        self.root, self._daemons = root, []
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            self._ports = {p: str(s.getsockname()[1]) for p, s in zip(PORTS, servers, strict=True)}
        (folder := root / "project").mkdir()
        env = {k: v for k, v in os.environ.items() if not k.startswith(("MOORAGE_", "XDG_"))}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        # Probes' outcomes and models are slow to come by, so those stay shared.
        env["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        env |= {} if gpu else {"MOORAGE_CPU": "true"}
        pipe = subprocess.PIPE
        self._shell = subprocess.Popen(
            ["bash", "-euo", "pipefail"], stdin=pipe, stdout=pipe, text=True, cwd=folder, env=env
        )
        self.move_to("home")

    def move_to(self, host):
        (home := self.root / host).mkdir(exist_ok=True)
        self._source(f"export HOME={shlex.quote(str(home))}")

    def save(self, name, text):
        (Path(self._source("pwd").strip()) / name).write_text(text)

    def python(self, code):
        return self._source(f"python -c {shlex.quote(self._local(code))}")

    def sh(self, code):
        code = re.sub(r"(?m)^(.*?) +# exits (\d+)$", r"s=0; \1 || s=$?; [ $s = \2 ]", code)
        printed = ""
        for index, part in enumerate(KEEPS_RUNNING.split(self._local(code))):
            if index % 2:
                self.start(part)
            else:
                printed += self._source(part)
        return printed

    def start(self, command):
        ready = READY[command.split()[1]]
        before = len(re.findall(ready, self.said()))
        log = shlex.quote(str(self.root / f"daemon-{len(self._daemons)}.log"))
        daemon = psutil.Process(int(self._source(f"{command} >{log} 2>&1 & echo $!")))
        self._daemons.append(daemon)
        until(lambda: len(re.findall(ready, self.said())) > before or is_gone(daemon.pid), 120)
        assert not is_gone(daemon.pid), self.said()
        return daemon

    def said(self):
        """What the daemons have printed."""
        return "".join(log.read_text() for log in sorted(self.root.glob("daemon-*.log")))

    def _local(self, code):
        """Other tests run beside this one, and none of them listens beyond loopback."""
        code = re.sub("|".join(PORTS), lambda port: self._ports[port[0]], code)
        return code.replace("tcp://0.0.0.0", "tcp://127.0.0.1")

    def _source(self, code):
        script, output = self.root / "block.sh", self.root / "block.out"
        script.write_text(code)
        source, target = shlex.quote(str(script)), shlex.quote(str(output))
        print(
            f"source {source} </dev/null >{target} 2>&1; echo", file=self._shell.stdin, flush=True
        )
        has_passed = self._shell.stdout.readline()  # The shell exits if a command fails.
        assert has_passed, f"{code}\nfailed:\n{output.read_text()}\ndaemons:\n{self.said()}"
        return output.read_text()

    def close(self):
        left = []
        with contextlib.suppress(psutil.NoSuchProcess):
            left = psutil.Process(self._shell.pid).children(recursive=True)
        try:
            for daemon in reversed(self._daemons):
                with contextlib.suppress(psutil.NoSuchProcess):
                    daemon.terminate()
                until(lambda pid=daemon.pid: is_gone(pid))
        finally:
            for path in self.root.rglob("*.pid"):  # A pool's node outlives its coordinator.
                with contextlib.suppress(psutil.Error, ValueError):
                    node = psutil.Process(int(path.read_text()))
                    left += [node] * Path(node.cwd()).is_relative_to(self.root)
            for process in (*left, *self._daemons):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._shell.kill()
            self._shell.communicate()
