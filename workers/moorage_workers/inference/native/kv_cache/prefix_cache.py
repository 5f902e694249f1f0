"""The prompt cache as requests see it: the pool's published blocks, and behind them the store's."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from moorage_workers.inference.native.backends.interface import Host
from moorage_workers.inference.native.kv_cache.block_pool import BlockPool, place_of
from moorage_workers.inference.native.kv_cache.disk_cache import BlockStore
from moorage_workers.inference.native.kv_cache.tiers import Block
from moorage_workers.inference.native.stats import Usage

_SLACK = 4096
"""The queue holds no data, and what does not fit in it goes unsaved."""
_PATIENCE_SECONDS = 0.03
"""For how many seconds at most saving makes way for one step."""

_Saving = tuple[BlockStore, Block | list[bytes]]


class Prefixes:
    """A thread saves blocks from where they lie. One that is evicted first is not waited for."""

    def __init__(self, pool: BlockPool, usage: Usage) -> None:
        self._pool, self._usage = pool, usage
        self._stores: set[BlockStore] = set()
        self._store_of: dict[bytes, BlockStore] = {}
        self._reported: set[bytes] = set()
        self._unsaved: queue.Queue[_Saving | None] = queue.Queue(pool.capacity + _SLACK)
        self._saver: threading.Thread | None = None
        self._may_save = threading.Event()
        self._may_save.set()
        self._patient_until = 0.0

    def open(self, store: BlockStore | None) -> None:
        """Before a request uses it. Each tenant has its own."""
        if store is None or store in self._stores:
            return
        self._stores.add(store)
        self._store_of |= dict.fromkeys(keys := store.keys(), store)
        self._pool.touched.extend(keys)
        if not self._saver:
            self._saver = threading.Thread(
                target=self._save, args=(self._pool.buffer(),), name="prompt cache", daemon=True
            )
            self._saver.start()

    def __contains__(self, key: bytes) -> bool:
        return key in self._pool.index or key in self._store_of.get(key, ())

    def find(self, key: bytes, after: Block | None, store: BlockStore | None) -> Block | None:
        """A reference to the block, which is read from the store if only that has it."""
        pool = self._pool
        if (block := pool.share(key)) or store is None or key not in store:
            return block
        self._store_of[key] = store
        if not store.get(key, pool.restore_buffer.reshape(-1).view(np.uint8)):
            pool.touched.append(key)
            return None
        if not (block := pool.allocate(after)):
            return None
        pool.device.write(place_of(block).slot, pool.restore_buffer)
        pool.seal(block)
        self._usage.restored += pool.size
        return pool.publish(block, key)

    def publish(self, block: Block, key: bytes, store: BlockStore | None) -> Block:
        block = self._pool.publish(block, key)
        if store is not None:
            self._store_of[key] = store
        self._hand_over(store, block)
        return block

    def used(self, blocks: list[Block], store: BlockStore | None) -> None:
        """Tell the store of a whole prefix, so that it evicts its tail before its head."""
        if chain := [block.key for block in blocks if block.key]:
            self._hand_over(store, chain)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Saving would take the GIL at each of a step's launches, and leave the GPU waiting."""
        self._patient_until = time.monotonic() + _PATIENCE_SECONDS
        self._may_save.clear()
        try:
            yield
        finally:
            self._may_save.set()

    def changes(self) -> tuple[set[bytes], set[bytes]]:
        touched = self._pool.touched
        keys = {touched.popleft() for _ in range(len(touched))}
        keys.update(key for store in self._stores for key in store.dropped())
        present = {key for key in keys if key in self}
        added, removed = present - self._reported, (keys - present) & self._reported
        self._reported ^= added | removed
        for key in keys - present:
            self._store_of.pop(key, None)
        return added, removed

    def close(self) -> None:
        if saver := self._saver:
            self._saver = None
            while saver.is_alive():  # It dies with the device, and then leaves the queue full.
                with suppress(queue.Full):
                    self._unsaved.put(None, timeout=0.1)
                    saver.join()

    def _hand_over(self, store: BlockStore | None, item: Block | list[bytes]) -> None:
        if self._saver and store is not None:
            with suppress(queue.Full):
                self._unsaved.put_nowait((store, item))

    def _save(self, buffer: Host) -> None:
        while saving := self._unsaved.get():
            store, item = saving
            if 2 * self._unsaved.qsize() < self._pool.capacity:  # Else blocks may be evicted first.
                self._may_save.wait(self._patient_until - time.monotonic())
            if isinstance(item, list):
                store.touch(item)
                continue
            assert item.key
            while item.key not in store and (place := item.place):
                place.tier.read(place.slot, buffer)
                if item.place is place:
                    store.put(item.key, buffer.reshape(-1).view(np.uint8))
                    self._store_of[item.key] = store
                    self._pool.touched.append(item.key)
                    break
