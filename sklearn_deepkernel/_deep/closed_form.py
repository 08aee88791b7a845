"""The infinite-width limit of deep features (Mitrovic et al., section 2).

Each level's covariance C_l(x, x') = mean_ξ k_l(x, ξ) k_l(x', ξ) is an inner product of vectors
with one entry for each landmark, and k_{l+1} is the activation's kernel of those vectors.
"""

from torch import Tensor

from .activations import Activation
from .deep_features import centred, usable_width
from .landmark_weights import tempering_root
from .ridge import reciprocal

_NOISE = 1e-13


class DeepKernel:
    """The map whose images, under the activation's kernel, give the deep kernel."""

    def __init__(
        self, landmarks: Tensor, activation: Activation, depth: int, sigma: float, tempering: float
    ) -> None:
        self._kernel = activation.kernel
        self._mean = centred(landmarks)[1]
        self._sigma = usable_width(sigma, landmarks)
        self._levels: list[tuple[Tensor, Tensor, Tensor | None, Tensor]] = []
        embedded = self.embed(landmarks)
        for _ in range(depth - 1):
            deviations, mean = centred(self._kernel(embedded, embedded))
            gram = deviations - deviations.mean(1, keepdim=True)
            root = tempering_root(gram, tempering, _NOISE)
            raw = gram if root is None else gram @ root
            scale = activation.sampled_gain(depth) * reciprocal(raw.square().sum(1).mean().sqrt())
            self._levels.append((embedded, mean, root, scale))
            embedded = raw * scale

    def embed(self, rows: Tensor) -> Tensor:
        """Return vectors whose inner products are the last level's covariance."""
        embedded = (rows - self._mean) / self._sigma
        for landmarks, mean, root, scale in self._levels:
            similarities = self._kernel(embedded, landmarks).sub_(mean)
            similarities -= similarities.mean(1, keepdim=True)
            embedded = (similarities if root is None else similarities @ root).mul_(scale)
        return embedded
