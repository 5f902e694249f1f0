"""Scanning a kernel, with or without a cluster."""

import os
from typing import Unpack

from moorage.client.client import Client
from moorage.client.connecting import connect
from moorage.client.kernels.compiler import Compiler
from moorage.client.kernels.reading import SourceOptions, read_kernel
from moorage.errors import Unreachable
from moorage_protocol.capabilities import RequiredCapabilities
from moorage_protocol.nvrtc.errors import NoCompiler
from moorage_protocol.nvrtc.results import Scan


def scan_details(
    source: str | os.PathLike[str],
    name: str,
    *,
    architecture: int | str | None = None,
    client: Client | None = None,
    **how: Unpack[SourceOptions],
) -> Scan:
    """A kernel's needs, the lines that cause them, its shared memory and its lowest architecture.

    Without NVRTC, a worker scans it: one of `client`, or else of the default daemon.
    """
    if client:
        return client.kernel(source, name, **how).scan(architecture=architecture)
    read = read_kernel(source, name, **how)
    try:
        return read.complete(Compiler(None).scan(read.source, architecture))
    except NoCompiler as missing:
        try:
            daemon = connect(timeout=0)
        except Unreachable as error:
            raise NoCompiler(f"{missing} A worker could scan it, but {error}") from None
    with daemon:
        return read.complete(daemon._compiler.scan(read.source, architecture))


def scan(
    source: str | os.PathLike[str],
    name: str,
    *,
    architecture: int | str | None = None,
    client: Client | None = None,
    **how: Unpack[SourceOptions],
) -> RequiredCapabilities:
    """What the named kernel needs of a device. See `scan_details`."""
    return scan_details(source, name, architecture=architecture, client=client, **how).required
