"""Endings and the rules of placement, in words."""

from moorage_protocol.model.work import Ending

_ENDINGS = {
    "succeeded": "succeeded",
    "raised": "raised an exception",
    "exited": "exited",
    "unstartable": "could not start",
    "timed_out": "timed out",
    "device_fault": "faulted the device",
    "stopped": "was stopped",
    "crashed": "lost its runner",
    "lost": "lost its worker",
    "unsaved": "left its session in a state that cannot be checkpointed",
    "parked": "was parked",
    "diverged": "diverged",
    "differs": "cannot be rebuilt as it was",
    "unsupported": "names a model that is not supported",
    "too_long": "has a prompt that is too long",
    "invalid": "is not a valid request for its model",
    "over_limit": "went over a limit",
    "uncollected": "ran, but its outputs could not be stored",
    "building": "was handed back, while the worker builds its environment",
    "returned": "was handed back",
}
RULES = {
    "idle": "the first idle worker that can run it",
    "best_fit": "the worker whose free memory fits it best",
    "resident": "the worker that has its resident object or kernel",
    "inputs": "the worker that has most of its large inputs",
    "prefetched": "the worker that had begun to fetch its inputs while it was busy",
    "host": "a host with CPUs to spare; it holds no device",
    "session": "the worker of its session",
    "ahead": "queued behind short jobs on the least loaded worker",
    "reader": "a worker that can read the model; it holds no device",
    "gang": "the first of the idle workers that can run it together",
    "reserved": "the worker that was reserved for it",
    "cost": "the worker where the turn costs least",
}


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def model_text(model: str, simulated: bool) -> str:
    return f"{model} (simulated)" if simulated else model


def ending_text(ending: Ending) -> str:
    return _ENDINGS[ending.status] + (f": {ending.detail}" if ending.detail else "")
