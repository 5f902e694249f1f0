"""`transformers serve` on a Unix socket. The arguments are its path, and then that command's."""

import functools
import socket
import sys
from importlib.metadata import version

if __name__ == "__main__":
    from transformers.cli import serve, transformers

    if not hasattr(serve.Serve, "run"):  # Nor would it refuse a prompt that is too long.
        sys.exit(f"transformers {version('transformers')} is too old. Install 5.27 or later.")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(sys.argv[1])
    serve.Serve.run = functools.partialmethod(serve.Serve.run, socket=listener)
    sys.argv[1] = "serve"
    transformers.main()
