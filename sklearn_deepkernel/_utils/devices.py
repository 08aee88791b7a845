"""Where a network's copy can go, and pickles that open without the device they were made on."""

import collections
import io
import warnings
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from . import memory


def supports(device: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Tell whether the device is on this machine, and holds tensors of this dtype."""
    try:
        torch.empty(0, dtype=dtype, device=device)
    except (AssertionError, ImportError, RuntimeError, TypeError):
        return False
    return True


def with_float64(device: torch.device) -> torch.device:
    """Return the device, or the CPU if it lacks the float64 that every solver needs, as MPS."""
    return device if supports(device, torch.float64) else memory.CPU


def place_for_copy(weights: Iterable[Tensor]) -> torch.device | None:
    """Return the CPU if a copy of these weights cannot be where they are; otherwise None."""
    sizes = collections.Counter[torch.device]()
    for tensor in weights:
        if tensor.device.type not in ("cpu", "meta"):
            sizes[tensor.device] += tensor.numel() * tensor.itemsize
    for device, size in sizes.items():
        if with_float64(device) != device:
            return memory.CPU
        if size > memory.available(device):
            warnings.warn(
                f"{device} has no room for a copy of the network, so it is read on the CPU. To "
                f"read it on the GPU, move your network to the CPU and pass device='{device}'.",
                stacklevel=2,
            )
            return memory.CPU
    return None


def pack(entries: dict[str, Any], weights: Iterable[Tensor]) -> dict[str, Any]:
    """Return entries to pickle in place of these, which hold those weights."""
    if not (devices := {str(tensor.device) for tensor in weights} - {"cpu", "meta"}):
        return entries
    file = io.BytesIO()
    torch.save(entries, file, pickle_module=cloudpickle)
    return dict.fromkeys(entries) | {"_on_devices": (sorted(devices), file.getvalue())}


def unpack(state: dict[str, Any]) -> dict[str, Any]:
    """Undo `pack`. Tensors go back to their devices if all are here, and otherwise to the CPU."""
    if "_on_devices" not in state:
        return state
    state = dict(state)
    devices, saved = state.pop("_on_devices")
    place = None if all(map(supports, devices)) else "cpu"
    return state | torch.load(io.BytesIO(saved), map_location=place, weights_only=False)
