"""A small HTTP service that answers again after its worker is killed.

    python service.py

This starts a cluster, and keeps `python service.py serve` running on it.
"""

import contextlib
import http.client
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import moorage


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"hello from process {os.getpid()}".encode())


def serve():
    HTTPServer(("127.0.0.1", int(os.environ["MOORAGE_PORT"])), Handler).serve_forever()


def ask(address):
    """The service's answer, or None while it is not listening."""
    port = int(address.rpartition(":")[2])
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/")
        return connection.getresponse().read().decode()
    return None


def await_answer(client, attempt):
    """The address can change whenever the service is placed, so look it up each time."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        (service,) = client.jobs(name="hello")
        if service.attempts >= attempt and service.address and (answer := ask(service.address)):
            print(f"attempt {service.attempts} at {service.address}: {answer}")
            return service, answer
        time.sleep(0.1)
    raise TimeoutError(f"the service does not answer:\n{client.job(service.id).explain()}")


def main():
    with moorage.local(workers=2) as client:
        # moorage run --detach --restart always --name hello -- python service.py serve
        run = [sys.executable, "-m", "moorage", "run", "--dir", client.dir, "--detach"]
        options = ["--restart", "always", "--name", "hello"]
        subprocess.run([*run, *options, "--", "python", __file__, "serve"], check=True)
        service, first = await_answer(client, attempt=1)

        (worker,) = (worker for worker in client.workers() if worker.id == service.worker)
        os.kill(worker.pid, signal.SIGKILL)
        print(f"killed its worker, {worker.id}")

        service, second = await_answer(client, attempt=service.attempts + 1)
        assert second != first, "a new process should have answered"

        assert client.job(service.id).cancel(), "a service runs until it is cancelled"
        print("cancelled the service")


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        main()
