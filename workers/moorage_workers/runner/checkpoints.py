"""A session's object as payload parts, with more of it kept than a plain pickle keeps.

Arrays and tensors that share memory still do afterwards, tensors keep their gradients, and the
global random generators go on from where they were. Stored checkpoints name this module and its
rebuilding functions, so those keep their names and arguments.
"""

import random
import sys
from collections.abc import Sequence
from typing import Any

from moorage_protocol import codec
from moorage_protocol.context import context
from moorage_protocol.errors import PayloadError
from moorage_protocol.payloads import Part

_VERSION = 1


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0] if type(value).__name__ == "ndarray" else ""


def _owner(array: Any) -> tuple[Any, int]:
    """The NumPy array that this one is a view of, if it can be rebuilt on that, and where in it."""
    base = array
    while type(base.base) is type(array):
        base = base.base
    whole = (base.flags.c_contiguous or base.flags.f_contiguous) and not base.dtype.hasobject
    return base if whole else None, array.ctypes.data - base.ctypes.data


def _array_view(base: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    if _library(base) == "cupy":
        return type(base)(shape, dtype, base.data + offset, strides)
    return type(base)(shape, dtype, base.reshape(-1, order="A"), offset, strides)


def _storage(host: Any, on_gpu: bool) -> Any:
    import torch

    data = torch.from_numpy(host) if host.size else torch.empty(0, dtype=torch.uint8)
    # A copy either way: a storage over borrowed memory could not be resized.
    return (data.cuda() if on_gpu and context().gpu else data.clone()).untyped_storage()


def _tensor(storage: Any, dtype: Any, layout: Any, is_parameter: bool, requires_grad: bool) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _fill_tensor(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad = state[0]
    vars(tensor).update(state[1])


class _Storage:
    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        import torch

        device = self._storage.device
        data = torch.empty(0, dtype=torch.uint8, device=device).set_(self._storage)
        return _storage, (data.cpu().numpy(), device.type == "cuda")


class _Pickler(codec.Pickler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._storages: dict[tuple[str, int, int], _Storage] = {}
        self._allocations: dict[int, Any] = {}
        super().__init__(*args, **kwargs)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (library := _library(value)) in ("numpy", "cupy") and value.size:
            base, offset = self._allocation(value) if library == "cupy" else _owner(value)
            if base is not None and base is not value:
                return _array_view, (base, value.dtype, value.shape, value.strides, offset)
        elif kind.__name__ in ("Tensor", "Parameter") and kind.__module__.startswith("torch"):
            plain = str(value.layout) == "torch.strided" and value.device.type in ("cpu", "cuda")
            if plain and not (value.is_quantized or value.is_conj() or value.is_neg()):
                return self._reduce_tensor(value)
        return super().reducer_override(value)

    def _allocation(self, array: Any) -> tuple[Any, int]:
        """The bytes that a CuPy array lies in. Its `base` may not say: a rebuilt one has none."""
        memory = array.data.mem
        if not memory.ptr <= array.data.ptr < memory.ptr + memory.size:
            return None, 0
        offset = array.data.ptr - memory.ptr
        if memory.ptr not in self._allocations:
            self._allocations[memory.ptr] = type(array)(memory.size, "uint8", array.data - offset)
        return self._allocations[memory.ptr], offset

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        storage = tensor.untyped_storage()
        key = tensor.device.type, storage.data_ptr(), storage.nbytes()
        shared = self._storages.setdefault(key, _Storage(storage)) if key[1] else _Storage(storage)
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        how = type(tensor).__name__ == "Parameter", tensor.requires_grad
        state = tensor.grad if tensor.is_leaf else None, vars(tensor)
        return _tensor, (shared, tensor.dtype, layout, *how), state, None, None, _fill_tensor


def _generators() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = numpy.get_state()
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state()
    return states


def dump(value: object) -> list[Part]:
    return codec.dumps((_VERSION, value, _generators()), pickler=_Pickler)


def load(parts: Sequence[Part]) -> Any:
    version, value, states = codec.loads(parts)
    if version > _VERSION:
        raise PayloadError(f"the checkpoint has version {version}. Upgrade Moorage on this worker.")
    random.setstate(states["python"])
    if "numpy" in states:
        import numpy as np

        np.random.set_state(states["numpy"])
    if "torch" in states:
        import torch

        torch.set_rng_state(states["torch"])
        if "cuda" in states and context().gpu:
            torch.cuda.set_rng_state(states["cuda"])
    return value
