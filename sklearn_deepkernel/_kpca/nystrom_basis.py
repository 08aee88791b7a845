"""Every principal component of Nyström's features, where `nystrom` finds only the leading few."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._layers.storage import collect
from .._utils import memory
from .._utils.products import inner, product
from .nystrom import add_lower_gram

# Added to W's diagonal. Less would let its inverse magnify the rounding of the kernel.
_JITTER = {torch.float32: 1e-4, torch.float64: 1e-9}
_BLOCK_ROWS = 2048


class NystromBasis:
    """The eigenvectors of K ≈ C W⁻¹ Cᵀ, orthonormal under the rows' weights.

    `to_landmarks` gives some rows of C, and the weights have a mean of one. The features
    C W^(-1/2) are made before their Gram matrix, so that small eigenvalues keep their digits.
    Beyond the memory budget the vectors are in a temporary file.
    """

    def __init__(
        self, to_landmarks: Callable[[slice], Tensor], W: Tensor, weights: Tensor, center: bool
    ) -> None:
        n, m = len(weights), len(W)
        blocks = list(memory.blocks(n, min(_BLOCK_ROWS, memory.block_rows(8 * m))))
        some = to_landmarks(blocks[0])
        dtype, shift = some.dtype, some.mean(dim=0) * center  # It keeps products from cancelling.
        identity = torch.eye(m, dtype=W.dtype, device=W.device)
        factor = torch.linalg.cholesky(W.add(identity, alpha=_JITTER[dtype]))
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False).to(dtype)
        total, gram = W.new_zeros(m), torch.zeros_like(W)

        def features() -> Iterator[dict[str, Tensor]]:
            for block in blocks:
                whitened = inner(to_landmarks(block).sub_(shift), whitening)
                total.add_(product(weights[None, block].to(dtype), whitened)[0])
                add_lower_gram(
                    gram, (whitened * weights[block, None].sqrt().to(dtype)).T.contiguous()
                )
                yield {"": whitened}

        vectors = collect(features(), n, exact=True)[""]
        mean = total / n * center
        values, rotation = torch.linalg.eigh(gram.addr_(mean, mean, alpha=-n).to(dtype))
        self.noise = 8 * torch.finfo(dtype).eps * max(float(values[-1]), 1)
        """The size of the eigenvalues' rounding errors. Those below it are left out."""
        kept = values > self.noise
        self.values, self.n_landmarks = values[kept].flip(0), m
        self.variance = float(self.values.sum()) / n
        rotation = (rotation.T[kept].flip(0) * self.values.rsqrt()[:, None]).contiguous()
        for block in blocks:
            centred = vectors[block].to(W.device) - mean.to(dtype)
            vectors[block, : len(rotation)] = inner(centred, rotation) if len(rotation) else 0
        self.vectors = vectors[:, : len(rotation)]
        self._whitening, self._rotation, self._shift, self._mean = whitening, rotation, shift, mean

    def dual(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the α and b with which Cαᵀ + b is the vectors times these weights."""
        on_features = weights.T.double() @ self._rotation.double()
        coefficients = on_features @ self._whitening.double()
        return coefficients, -(on_features @ self._mean + coefficients @ self._shift.double())
