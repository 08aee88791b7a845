"""The one crossing between NumPy and torch."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

# For dtypes that torch lacks, or can do little with.
_STAND_INS = {
    np.longdouble: np.float64,
    np.uint16: np.int32,
    np.uint32: np.int64,
    np.uint64: np.float64,
}


def to_tensor(array: Any, device: torch.device | str | None = None) -> Tensor:
    """Return the array as a tensor, in the same memory wherever torch can address it.

    Read-only arrays are shared too, so the result must never be written to.
    """
    if isinstance(array, Tensor):
        tensor = array.detach()
    else:
        tensor = torch.from_numpy(_addressable(np.asarray(array)))
    return tensor if device is None else tensor.to(device)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return the tensor as an array, in the same memory if it is on the CPU."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _addressable(array: np.ndarray) -> np.ndarray:
    if array.dtype.type in _STAND_INS:
        return array.astype(_STAND_INS[array.dtype.type])
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.aligned):
        return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return array
    # torch warns about read-only memory, and a warnings filter would be global state.
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
