"""How much memory a job may use, and the refusal when that is too little."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil
import torch
from sklearn import get_config
from sklearn.utils import gen_batches

CPU = torch.device("cpu")
_MIB = 2**20
# Asking the system costs more than a job of this size.
_NEGLIGIBLE = 32 * _MIB


def block_rows(row_bytes: int) -> int:
    """Return how many rows to work on at once.

    A block takes a sixteenth of scikit-learn's ``working_memory``. That leaves room for the
    temporaries made from it, and larger blocks are no faster.
    """
    return max(1, int(get_config()["working_memory"] * _MIB / 16 // max(row_bytes, 1)))


def blocks(n_rows: int, size: int) -> Iterator[slice]:
    """Cut the rows into consecutive slices of at most `size`."""
    return gen_batches(n_rows, size) if n_rows else iter(())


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
    """Return the bytes that can still be allocated, within any container or process limit."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    free = [psutil.virtual_memory().available]
    if psutil.LINUX:
        process = psutil.Process()
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            free.append(address_space - process.memory_info().vms)
        free.extend(_left_in_cgroups(Path("/")))
    return max(0, min(free))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """Yield what is left under each control group's limit. psutil sees only the host."""
    mount = root / "sys/fs/cgroup"
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller == "":
            limit_file, used_keys = "memory.max", ("anon", "shmem")
        elif controller == "memory":
            limit_file, used_keys = "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (mount / controller / part for part in (own, *own.parents)):
            file = group / limit_file
            if file.exists() and (limit := file.read_text().strip()) != "max":
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int(limit) - sum(int(stat.get(key, 0)) for key in used_keys)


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
