"""Generates tokens for many requests at once, on one model and one backend."""

from contextlib import ExitStack
from pathlib import Path

from moorage_protocol.model.inference import BLOCK, Dtype, Serving
from moorage_workers.inference.errors import Invalid, Unsupported
from moorage_workers.inference.models.layout import Layout
from moorage_workers.inference.native.adjusting import Adjuster
from moorage_workers.inference.native.backends.interface import Backend
from moorage_workers.inference.native.forward_batch import Steps, Submission
from moorage_workers.inference.native.kv_cache.block_pool import BlockPool
from moorage_workers.inference.native.kv_cache.disk_cache import BlockStore
from moorage_workers.inference.native.kv_cache.prefix_cache import Prefixes
from moorage_workers.inference.native.scheduler import Scheduler
from moorage_workers.inference.native.sequences import Sequence, check
from moorage_workers.inference.native.sizes import is_paged
from moorage_workers.inference.native.stats import Usage
from moorage_workers.inference.native.weights import Weights
from moorage_workers.inference.requests import UNADJUSTED, Request, Token


def make_backend(gpu: bool, dtype: Dtype, threads: int = 1) -> Backend:
    """On the CPU everything is float32, and `threads` share the work if BLAS has only one."""
    if gpu:
        from moorage_workers.inference.native.backends.cuda.backend import CudaBackend

        return CudaBackend(dtype)
    from moorage_workers.inference.native.backends.numpy.backend import NumpyBackend

    return NumpyBackend(threads)


class NonFinite(Unsupported):
    """The engine has let `requests` go. The others go on with the next step."""

    requests: tuple[int, ...] = ()


class Engine:
    """Loaded once it is constructed. One thread calls it.

    After a step has raised anything but `NonFinite`, it can only be closed.
    """

    def __init__(
        self,
        layout: Layout,
        serving: Serving,
        backend: Backend,
        state_bytes: int,
        root: bytes,
        store: BlockStore | None,
        spill: Path,
    ) -> None:
        a, usage = layout.architecture, Usage()
        self.usage = usage
        self._architecture, self._dtype, self._root = a, backend.dtype, root
        self._store = store
        self._paged = is_paged(serving)
        self._sequences: dict[int, Sequence] = {}
        self._submission: Submission | None = None
        self._ending: dict[Sequence, bool] = {}
        with ExitStack() as stack:
            pool = BlockPool(a, serving, backend, state_bytes, spill, usage)
            stack.callback(pool.close)
            weights = Weights(layout, serving, backend, usage)
            stack.callback(weights.close)
            self._steps = Steps(a, backend, weights, pool, usage)
            self._prefixes = Prefixes(pool, usage)
            stack.callback(self._prefixes.close)
            self._prefixes.open(store)
            self._scheduler = Scheduler(layout, backend.step_flops, pool, self._prefixes, usage)
            self._stack = stack.pop_all()
        self.room = pool.capacity * BLOCK
        """How many tokens the state's budgets hold."""

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._submission)

    def add(self, request: Request, cache: tuple[bytes, BlockStore] | None = None) -> None:
        """Raises `Invalid` or `TooLong`, and then changes nothing.

        `cache` is the root and the store of its tenant, if those are not the engine's own.
        Requests with different roots have no key, and so no block, in common.
        """
        if request.id in self._sequences:
            raise Invalid(f"request {request.id} is running already. Give each its own id.")
        check(request, self._architecture, self.room, self._paged)
        root, store = cache or (self._root, self._store)
        self._prefixes.open(store)
        sequence = Sequence(request, list(request.tokens), [root], store=store)
        if request.adjustments != UNADJUSTED:
            sequence.adjuster = Adjuster(request, self._architecture.vocabulary)
        self._sequences[request.id] = sequence
        self._scheduler.add(sequence)

    def finish(self, request_id: int) -> None:
        """End a request, and keep its reply's blocks for the next turn. It may have ended."""
        self._end(request_id, keep_reply=True)

    def cancel(self, request_id: int) -> None:
        """End a request and drop its reply's blocks, once the device has done with them."""
        self._end(request_id, keep_reply=False)

    def step(self) -> list[Token]:
        """At most one token for each request. A step that only reads prompts gives none."""
        self._submit()
        return self.collect()

    def submit(self) -> None:
        """Queue a step, unless one is waiting to be collected. Saving blocks makes way for this."""
        with self._prefixes.undisturbed():
            self._submit()

    def collect(self) -> list[Token]:
        """Wait for the step that was submitted. Requests that ended meanwhile get nothing."""
        if not (submission := self._submission):
            return []
        tokens = self._steps.collect(submission, self._ending)
        ending, self._ending, self._submission = self._ending, {}, None
        for sequence, keep_reply in ending.items():
            self._scheduler.remove(sequence, keep_reply)
            tokens.pop(sequence, None)
        if failed := tuple(token.request for token in tokens.values() if token.token < 0):
            # Nobody advances, so the others' tokens are computed again and none is lost.
            for request_id in failed:
                self.cancel(request_id)
            advice = "Use dtype bf16 or f32." if self._dtype == "f16" else "Check its weights."
            error = NonFinite(f"the model's logits in {self._dtype} are not finite. {advice}")
            error.requests = failed
            raise error
        for sequence, count in submission.work.items():
            if sequence not in ending:
                self._scheduler.advance(sequence, count)
        for sequence, token in tokens.items():
            sequence.tokens.append(token.token)
            token.last = (
                token.token in sequence.request.end_tokens
                or sequence.replied >= sequence.request.max_tokens
                or len(sequence.tokens) >= min(self._architecture.context, self.room + 1)
            )
            if token.last:
                self.finish(token.request)
        return list(tokens.values())

    def cache_changes(self) -> tuple[set[bytes], set[bytes]]:
        """The keys that became reusable, from any tier or the store, and those that ceased to."""
        return self._prefixes.changes()

    def close(self) -> None:
        """Wait for the device, and for published blocks to reach the store."""
        self._stack.close()

    def _submit(self) -> None:
        if not self._submission and (work := self._scheduler.schedule()):
            self._submission = self._steps.submit(work)
            self.usage.computed_tokens += sum(work.values())

    def _end(self, request_id: int, keep_reply: bool) -> None:
        if sequence := self._sequences.pop(request_id, None):
            if self._submission:
                # Even one that is not in the step may share blocks with one that is.
                self._ending[sequence] = keep_reply
            else:
                self._scheduler.remove(sequence, keep_reply)
