"""Versions and bounds that both ends of a connection rely on."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

RELEASE = "0.3.0"
PROTOCOL = 3

INLINE_PAYLOAD = 64 * KIB
"""A payload up to this size travels in its message; a larger one is a file."""

PAYLOAD = 64 * GIB

LARGE_INPUT = MIB
"""From this size on, a file counts for placement, and is worth fetching before its job starts."""
CACHED_NAMES = 128
"""Of how many large inputs in its cache a worker tells: those that it has used last."""
CACHED_FILES = 10_000
PREFETCHES = 4
"""For how many queued jobs one worker fetches."""

FRAME = 64 * MIB
FRAME_MESSAGES = 256
WINDOW = 16
"""How many of a peer's frames may be unacknowledged."""
NESTING = 32

NEEDS = 256 * KIB
REPORT = MIB
"""As they are encoded. Both stay in the log for good."""
IDS = 1000
"""How many jobs one message may watch or cancel."""
ITEMS = 100_000
"""Of other lists in a message: attempts, residents, workers to drain."""
TOKENS = 1 << 22
"""How many tokens, or blocks of them, one message may hold."""

JOBS = 2_000_000
"""How many may be unfinished, unless the coordinator is given `max_jobs`."""

CONNECTIONS = 10_000
"""Beyond so many, or half of the files that it may open, a coordinator takes no new client."""

RANGE = 512
RANGE_BYTES = 256 * KIB
"""How many jobs one range has at most, and at what size of their payloads it ends sooner."""
DECISIONS = 1000
"""About how many jobs one fact decides on. Any further ones wait for a fact of their own."""

INPUT_PAGE = MIB
"""A worker is sent about this much of an attempt's small inputs at a time."""

BEHIND = 16 * MIB
BACKLOG = 256 * MIB
QUEUED_FRAMES = 1000
"""With this much unread, a client's requests wait; and with these, a peer's frames are dropped."""

OUTPUT_CHUNK = MIB
OUTPUT = 16 * GIB
"""How much of an attempt's output is kept, unless its worker is given `output_limit`."""
OUTPUT_TAIL = MIB
"""How much of the end is kept besides, since that is where an error is."""

CHANNEL_PIECE, CHANNEL_WINDOW = 64 * KIB, 16
"""How large a piece of a terminal's or a port's stream is, and how many may be on their way."""
CHANNELS = 256
"""How many one attempt may have open."""
ARRAY = 100_000
GRACE_SECONDS = 600
"""The longest that a job may ask to have between SIGTERM and SIGKILL."""
ENVIRONMENTS = 64 * GIB
"""How much of a host's disk one tenant's environments may take, apart from those in use."""
OUTPUT_FILES = 50_000
PROCESSES = 4096
"""How many one attempt may have at a time, unless its worker is given `max_processes`."""
SECRETS = 64
SECRET = 64 * KIB
"""How many secrets one job may name, and how long one may be."""
TENANT_SECRETS = 1000

LAST_CHECKPOINT_SECONDS = 120.0
"""How many seconds a worker that shuts down gives a session, after the grace period."""

SNAPSHOT = 64 * MIB
SNAPSHOT_FILES = 20_000
NEARBY_CODE = 16 * MIB
NEARBY_FILES = 5000
"""How much of a project's Python files is pinned besides those that the job names."""

USAGE_ROWS = 100_000
RECEIPT = 256 * MIB
KEPT_INPUTS = 10 * GIB
"""How much of finished jobs' large inputs stays, so that those jobs can be run again."""

GANG = 16_384
TAGS = 64
INPUTS = 10_000
"""How many jobs, and how many stored objects, one job may depend on."""

STOP_STRINGS = 16
LOGPROBS = 20
LOGIT_BIASES = 1024
SCHEMA = 256 * 1024
TOOLS = 128
EMBEDDED_TEXTS = 2048
PROMPT_CACHE = 8 * GIB
"""How much the prompt cache on disk holds, unless a worker is given `cache_limit`."""

KERNEL_CACHE = GIB
KERNELS_LOADED = 64
"""How much of compiled kernels is kept on disk, and how many variants in a runner."""
KERNEL_STORAGE = 256 * MIB
"""How much their `__device__` variables may take there together, unless it is only one."""
