"""An outside engine's own process, and connections to it that nobody else can make."""

import contextlib
import http.client
import os
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from moorage_protocol.chats import Json
from moorage_protocol.host.engine_settings import PLACEHOLDER
from moorage_protocol.model.inference import Dtype
from moorage_workers.inference.errors import Unavailable
from moorage_workers.inference.outside.recipes import Recipe

_SOCKET = "engine.sock"
"""Relative to its folder, since a socket's path holds only 107 bytes."""
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_OFFLINE = dict.fromkeys(
    ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"), "1"
) | {"VLLM_HOST_IP": "127.0.0.1", "USE_HUB_KERNELS": "0"}
"""On a GPU, transformers would otherwise fail for want of kernels that it downloads."""
_WITHHELD = "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"
_LAST_BYTES = 2000


@dataclass(frozen=True)
class Launch:
    format: str
    model: Path
    context: int
    tokens: int
    """How many it has room for, over all requests."""
    gpu: bool
    dtype: Dtype
    memory_fraction: float
    threads: int
    gpus: int = 1


class Connection(http.client.HTTPConnection):
    """For one request. Any thread may `abort` it."""

    def __init__(self, dial: Callable[[], socket.socket], key: str) -> None:
        super().__init__("localhost")
        self._dial, self._key, self.is_aborted = dial, key, False
        self._socket: socket.socket | None = None

    def connect(self) -> None:
        self.sock = self._dial()
        self._socket = self.sock.dup()  # The library closes its own while a response is being read.
        if self.is_aborted:
            self.abort()

    def abort(self) -> None:
        self.is_aborted = True
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def ask(self, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        headers = {"content-type": "application/json", "connection": "close"}
        headers |= {"authorization": f"Bearer {self._key}"} if self._key else {}
        data = msgspec.json.encode(body) if body else None
        self.request("POST" if body else "GET", path, data, headers)
        return self.getresponse()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._socket:
            self._socket.close()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return int(holder.getsockname()[1])


class ServerProcess:
    def __init__(self, recipe: Recipe, launch: Launch, folder: Path) -> None:
        """`folder` is private to it. Raises `Unavailable`."""
        self.recipe, self.launch, self._folder = recipe, launch, folder
        device, self._key = "cuda" if launch.gpu else "cpu", secrets.token_hex(24)
        command = recipe.command(launch.format, device)
        self.port = _free_port() if any("{port}" in word for word in command) else 0
        (key_file := folder / "key").write_text(self._key)
        (key_config := folder / "key.yaml").write_text(f'api-key: "{self._key}"\n')
        values = vars(launch) | {"socket": _SOCKET, "port": self.port, "device": device}
        values |= {"dtype": _DTYPES[launch.dtype], "key_file": key_file, "key_config": key_config}
        values["cuda_devices"] = ",".join(f"CUDA{index}" for index in range(launch.gpus))
        values["device_map"] = "auto" if launch.gpu and launch.gpus > 1 else device
        argv = [PLACEHOLDER.sub(lambda m: str(values.get(m[1], m[0])), word) for word in command]
        env = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        env |= _OFFLINE | ({recipe.key_variable: self._key} if recipe.key_variable else {})
        self._address, self._output = "", b""
        try:
            self.process = subprocess.Popen(
                argv,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise Unavailable(f"{argv[0]} cannot be started: {error.strerror}") from None
        self._draining = threading.Thread(target=self._drain, daemon=True)
        self._draining.start()

    def _drain(self) -> None:
        assert self.process.stdout
        while data := os.read(self.process.stdout.fileno(), 1 << 16):
            self._output = (self._output + data)[-_LAST_BYTES:]

    @property
    def last_words(self) -> str:
        self._draining.join(0.2)
        return self._output.decode(errors="replace").strip()

    def _dial(self) -> socket.socket:
        if self.port:
            made = socket.create_connection(("127.0.0.1", self.port))
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return made
        if not self._address:
            # Without a name, the socket is out of reach of jobs that run as the same user.
            descriptor = os.open(self._folder / _SOCKET, os.O_PATH)
            os.unlink(self._folder / _SOCKET)
            self._address = f"/proc/self/fd/{descriptor}"
        with contextlib.ExitStack() as undo:
            made = undo.enter_context(socket.socket(socket.AF_UNIX))
            made.connect(self._address)
            undo.pop_all()
        return made

    def connection(self, with_key: bool = True) -> Connection:
        return Connection(self._dial, self._key * with_key)

    def is_healthy(self) -> bool:
        with (
            self.connection() as connection,
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.connect()
            connection.sock.settimeout(5)
            return connection.ask(self.recipe.health).status == 200
        return False

    def wait_until_healthy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_healthy():
            if (status := self.process.poll()) is not None:
                problem = f"ended with status {status} while it loaded"
            elif time.monotonic() > deadline:
                problem = f"did not answer {self.recipe.health} within {seconds:.0f} s"
            else:
                time.sleep(0.02)
                continue
            raise Unavailable(f"{self.recipe.name} {problem}. It said:\n{self.last_words}")
