"""How much memory a job may use, and the refusal when that is too little."""

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil
import torch
from sklearn import get_config

CPU = torch.device("cpu")
_MIB = 2**20
# Asking the system costs more than a job of this size.
_NEGLIGIBLE = 32 * _MIB
# Dask kills a worker at 95% of its limit.
_DASK_SHARE = 0.9


def block_rows(row_bytes: int) -> int:
    """Return how many rows to work on at once.

    A block takes a sixteenth of scikit-learn's ``working_memory``. That leaves room for the
    temporaries made from it, and larger blocks are no faster.
    """
    return max(1, int(get_config()["working_memory"] * _MIB / 16 // max(row_bytes, 1)))


def cached_rows(row_bytes: int) -> int:
    """Return fewer: for work that is mostly passes over a block, which then stays in the cache."""
    return block_rows(8 * row_bytes)


def blocks(n_rows: int, size: int) -> Iterator[slice]:
    """Cut the rows into consecutive slices of at most `size`."""
    # scikit-learn's gen_batches checks its arguments, which a small fit pays for many times over.
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, max(size, 1)))


def budget(device: torch.device = CPU) -> int:
    """Return the bytes that may go to keeping what could be recomputed or read again.

    That is twice ``working_memory``, or a third of what is available if that is less.
    """
    return min(_allowance(), available(device) // 3)


def fits(n_bytes: int, device: torch.device = CPU) -> bool:
    """Tell whether this many bytes are within the budget."""
    return n_bytes <= _allowance() and (n_bytes < _NEGLIGIBLE or n_bytes <= budget(device))


def _allowance() -> int:
    return int(2 * get_config()["working_memory"] * _MIB)


def require(n_bytes: int, what: str, remedy: str, device: torch.device = CPU) -> None:
    """Refuse a job that needs more memory than there is."""
    if n_bytes >= _NEGLIGIBLE and n_bytes > (free := available(device)):
        raise MemoryError(
            f"{what} needs about {n_bytes / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB is "
            f"available. {remedy}"
        )


def available(device: torch.device = CPU) -> int:
    """Return the bytes that can still be allocated, within any container, worker or process limit.

    An accelerator that reports no memory of its own, as Apple's, shares the host's.
    """
    if hasattr(backend := torch.get_device_module(device), "mem_get_info"):
        idle = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + idle
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available, *_left_in_dask_worker(used.rss)]
    if psutil.LINUX:
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            free.append(address_space - used.vms)
        free.extend(_left_in_cgroups(Path("/"), used.rss))
    return max(0, min(free))


def _left_in_dask_worker(resident: int) -> Iterator[int]:
    """Yield what is left under the ``memory_limit`` of the Dask worker that runs this task."""
    if (distributed := sys.modules.get("distributed")) is None:
        return
    try:
        limit = distributed.get_worker().memory_manager.memory_limit
    except ValueError:  # This is no worker.
        return
    if limit:
        yield int(_DASK_SHARE * limit) - resident


def _left_in_cgroups(root: Path, resident: int) -> Iterator[int]:
    """Yield what is left under each control group's limit. psutil sees only the host."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/", "0:memory:/"]:
        _, controller, path = line.split(":", 2)
        if controller == "":
            limit_file, used_keys = "memory.max", ("anon", "shmem")
        elif "memory" in controller.split(","):
            limit_file, used_keys = "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (mount / controller / part for part in (own, *own.parents)):
            if (limit := _read(group / limit_file)).isdigit():
                stat = dict(map(str.split, _read(group / "memory.stat").splitlines()))
                yield int(limit) - (sum(int(stat.get(key, 0)) for key in used_keys) or resident)


def _read(file: Path) -> str:
    """Return a system file's text, or nothing. Sandboxes leave out or forbid any of them."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> torch.Tensor:
    """Allocate a large tensor.

    On the CPU the memory comes from NumPy, which asks for huge pages. They are several times
    quicker to touch for the first time than the small pages that torch gets.
    """
    n_bytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or n_bytes < 4 * _MIB:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    raw = torch.from_numpy(np.empty(n_bytes + 64, dtype=np.uint8))
    start = -raw.data_ptr() % 64  # Aligned to a cache line, as torch's own memory is.
    return raw[start : start + n_bytes].view(dtype).view(tuple(shape))
