"""Large inputs, and a stand-in for the cache of a worker on another host."""

from moorage_protocol import limits
from moorage_protocol.model import input_names
from moorage_protocol.payloads.payload_store import SALT

_FILES, _OBJECTS = 3, 5


def has_caches(world):
    return world.seed % 3 == 2


def objects_for(world, job):
    """Chosen by the job's number, so that the seed's other draws are as they are without."""
    number = int(job[3:])
    if not has_caches(world) or number % 4 == 3:
        return ()
    if (choice := number % _OBJECTS) not in world.objects:
        data = bytes([choice]) * limits.LARGE_INPUT
        world.objects[choice] = world.files.store_file([data], salt=bytes(SALT))
    world.files.touch(ref := world.objects[choice])
    return (ref,) if world.files.has(ref) else ()


class StandInCache:
    """Its fetches take no time."""

    def __init__(self, link):
        self._link, self._sizes = link, {}
        link.cached({})

    def _fetch(self, named):
        for name, ref in named:
            if name and ref.size >= limits.LARGE_INPUT:
                self._sizes.pop(name, None)
                self._sizes[name] = ref.size
        self._sizes = dict([*self._sizes.items()][-_FILES:])
        self._link.cached(dict(self._sizes))

    def dispatch(self, order):
        names = input_names.by_digest(order.work, (), ())
        self._fetch((names.get(ref.digest), ref) for ref in order.files)

    def prefetch(self, order):
        assert len(order.jobs) <= limits.PREFETCHES
        for queued in order.jobs:
            self._fetch(zip(queued.names, queued.files, strict=True))
