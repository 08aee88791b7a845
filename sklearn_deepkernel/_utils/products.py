"""The matrix products that all large arithmetic goes through."""

import functools
from typing import Any

import torch
from torch import Tensor

# Multiply-adds below which preparing a oneDNN kernel costs more than it saves.
_LARGE_PRODUCT = 2**24
_ROUNDED = ("tf32", "bf16")
_ONEDNN: Any = torch.backends.mkldnn


def inner(A: Tensor, B: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``A @ B.T + bias`` at the full precision of the dtype.

    It is fastest when A is contiguous and is the larger of the two.
    """
    large = A.dtype == torch.float32 and A.is_cpu and A.numel() * len(B) >= _LARGE_PRODUCT
    if large and not _cpu_rounds(_ONEDNN.conv.fp32_precision, convolution=True):
        return as_convolution(A, B, bias)
    if products_are_rounded(A):
        return inner(A.double(), B.double(), None if bias is None else bias.double()).float()
    return torch.nn.functional.linear(A, B, bias)


def product(A: Tensor, B: Tensor) -> Tensor:
    """Return ``A @ B`` at the full precision of the dtype, for operands in any layout."""
    if not products_are_rounded(A):
        return A @ B
    return inner(A, B.T) if B.ndim == 2 else (A.double() @ B.double()).float()


def symmetric_matmul(symmetric: Tensor, vectors: Tensor) -> Tensor:
    """Return ``vectors @ symmetric``, with the operands in the order that is quicker."""
    if symmetric.dtype == torch.float64:
        return inner(vectors, symmetric)
    return inner(symmetric, vectors).T


def products_are_rounded(A: Tensor) -> bool:
    """Tell whether torch, with the user's leave, rounds such a tensor to TF32 or bfloat16."""
    if A.dtype != torch.float32:
        return False
    if A.is_cpu:
        return _cpu_rounds(_ONEDNN.matmul.fp32_precision)
    backend = torch.backends.cuda if A.is_cuda else _ONEDNN
    return backend.matmul.fp32_precision in _ROUNDED


@functools.cache
def _cpu_rounds(precision: str, convolution: bool = False) -> bool:
    """Try a product under the present setting: few processors can use the leave to round."""
    if precision not in _ROUNDED:
        return False
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    fine = identity * (1 + 2**-20)
    found = as_convolution(fine, identity, None) if convolution else fine @ identity
    return not torch.equal(found, fine)


def as_convolution(A: Tensor, B: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply as a 1 × 1 convolution, which torch hands to oneDNN rather than MKL.

    MKL leaves AVX-512 unused on AMD processors, where this is two to three times as fast.
    """
    image = A.contiguous().view(1, 1, *A.shape).permute(0, 3, 1, 2)
    # The image is one pixel high, so this stride skips nothing. Without a stride, torch goes
    # back to MKL whenever it has a single thread, as in a joblib worker.
    out = torch.conv2d(image, B.contiguous().view(*B.shape, 1, 1), bias, stride=(2, 1))
    return out.permute(0, 2, 3, 1).reshape(len(A), len(B))
