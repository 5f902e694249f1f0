"""What compiling a kernel tells about it."""

from moorage_protocol.capabilities.kernel_requirements import RequiredCapabilities
from moorage_protocol.record import Record


class Cause(Record, frozen=True):
    """A line of the user's that causes `need`: a field of the needs, or "shared_memory"."""

    need: str
    file: str
    line: int
    text: str


class Parameter(Record, frozen=True):
    """`type` is a NumPy name, that name and "*", "void*" or "struct". `const` is the pointee's."""

    type: str
    size: int
    const: bool


class HostVariable(Record, frozen=True):
    """One of the device's variables that the kernel uses, and where other code may fill it."""

    name: str
    file: str
    line: int


class Scan(Record, frozen=True):
    """One kernel, as compiled for `architecture` (90 for sm_90)."""

    required: RequiredCapabilities
    causes: tuple[Cause, ...]  # Each need's best cause comes before its others.
    parameters: tuple[Parameter, ...]
    shared_memory: int  # Static bytes.
    dynamic_shared: bool
    max_threads: int  # What launch bounds and registers allow; 0 if only the device limits it.
    required_block: tuple[int, int, int] | None
    architecture: int
    lowest_architecture: int = 0  # 0 if it was not searched for.
    set_by_host: tuple[HostVariable, ...] = ()  # With any, it cannot be launched.


class Binary(Record, frozen=True):
    """`image` is a cubin. If it `needs_linking`, it is relocatable and lacks cudadevrt."""

    image: bytes
    entry: str
    scan: Scan
    needs_linking: bool
    compiled: bool  # False if it came from the cache.
