"""The matrix products that all large arithmetic goes through."""

import torch
from torch import Tensor

# Multiply-adds below which preparing a oneDNN kernel costs more than it saves.
_LARGE_PRODUCT = 2**24


def inner(A: Tensor, B: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``A @ B.T + bias`` at the full precision of the dtype.

    It is fastest when A is contiguous and is the larger of the two.
    """
    if products_are_rounded(A):
        return inner(A.double(), B.double(), None if bias is None else bias.double()).float()
    if A.dtype == torch.float32 and A.is_cpu and A.numel() * len(B) >= _LARGE_PRODUCT:
        return _as_convolution(A, B, bias)
    return torch.nn.functional.linear(A, B, bias)


def product(A: Tensor, B: Tensor) -> Tensor:
    """Return ``A @ B`` at the full precision of the dtype, for operands in any layout."""
    return (A.double() @ B.double()).float() if products_are_rounded(A) else A @ B


def symmetric_matmul(symmetric: Tensor, vectors: Tensor) -> Tensor:
    """Return ``vectors @ symmetric``, with the operands in the order that is quicker."""
    if symmetric.dtype == torch.float64:
        return inner(vectors, symmetric)
    return inner(symmetric, vectors).T


def products_are_rounded(A: Tensor) -> bool:
    """Tell whether the user let torch round such a tensor to TF32 or bfloat16 in products."""
    if A.dtype != torch.float32:
        return False
    backend = torch.backends.cuda if A.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def _as_convolution(A: Tensor, B: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply as a 1 × 1 convolution, which torch hands to oneDNN rather than MKL.

    MKL leaves AVX-512 unused on AMD processors, where this is two to three times as fast.
    """
    image = A.contiguous().view(1, 1, *A.shape).permute(0, 3, 1, 2)
    # The image is one pixel high, so this stride skips nothing. Without a stride, torch goes
    # back to MKL whenever it has a single thread, as in a joblib worker.
    out = torch.conv2d(image, B.contiguous().view(*B.shape, 1, 1), bias, stride=(2, 1))
    return out.permute(0, 2, 3, 1).reshape(len(A), len(B))
