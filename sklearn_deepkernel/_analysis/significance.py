"""Means of held-out values, their standard errors, and the tests that rest on those."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

_LEVEL = 0.05
# Held-out answers depend on each other's labels, so even one test needs a margin.
_FEWEST_STANDARD_ERRORS = 2.5
_BOOTSTRAPS = 200
_BOOTSTRAPPED_CLUSTERS = 2000


class Observations(NamedTuple):
    """How the rows count in a mean. Values are given for each row, along their last axis."""

    weights: np.ndarray
    """A row's class weight, times how often it was held out."""
    clusters: np.ndarray
    """Rows of one cluster, such as a group, are one observation. They are numbered from 0."""

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self._counted(values) @ self.weights / self.weights.sum()

    def standard_error(self, values: np.ndarray) -> np.ndarray:
        deviations = self._cluster_sums(self._counted(values) - self.mean(values)[..., None])
        correction = self.n_clusters / max(self.n_clusters - 1, 1)
        return np.sqrt(np.square(deviations).sum(axis=-1) * correction) / self.weights.sum()

    @property
    def n_clusters(self) -> int:
        """The number of independent observations."""
        return int(np.count_nonzero(np.bincount(self.clusters, self.weights)))

    def exceeds_zero(self, differences: np.ndarray, level: float, fewest: float = 0) -> np.ndarray:
        """Test whether each mean is above zero, by Student's t and by `fewest` standard errors."""
        critical = max(-scipy.special.stdtrit(max(self.n_clusters - 1, 1), level), fewest)
        return self.mean(differences) > critical * self.standard_error(differences)

    def beats(self, values: np.ndarray, baseline: np.ndarray, n_tries: int) -> np.ndarray:
        """Tell which are below the baseline. By chance, any of so many tries is in 5% of runs."""
        gains = baseline * (1 - 1e-6) - values
        return self.exceeds_zero(gains, _LEVEL / n_tries, _FEWEST_STANDARD_ERRORS)

    def tied_with(self, values: np.ndarray, best: int) -> np.ndarray:
        """Tell which a paired test cannot tell from the best, allowing for its being chosen."""
        level = _LEVEL / 2 / max(len(values) - 1, 1)
        # Pairs of rows can add as much variance again as the rows' own losses show.
        fewest = -(2**0.5) * scipy.special.stdtrit(max(self.n_clusters - 1, 1), _LEVEL / 2)
        return ~self.exceeds_zero(values * (1 - 1e-6) - values[best], level, fewest)

    def error_of_choosing(self, errors: np.ndarray, losses: np.ndarray, seed: int) -> float:
        """Estimate the error on new rows of the candidate with the least loss.

        This is a bootstrap bias correction: choose on a resample, and measure on the observations
        that it left out.
        """
        rng = np.random.default_rng(seed)
        merged = rng.permutation(self.clusters.max() + 1)[self.clusters] % _BOOTSTRAPPED_CLUSTERS
        sums = self._replace(clusters=merged)._cluster_sums
        errors, losses, mass = (sums(self._counted(v)) for v in (errors, losses, 1 + 0 * errors[0]))
        draws = rng.poisson(size=(_BOOTSTRAPS, len(mass)))
        left_out, chosen = draws == 0, (draws @ losses.T).argmin(axis=1)
        # Only the difference from the apparent winner is estimated, which has far less noise.
        best = losses.sum(axis=1).argmin()
        excess = ((errors[chosen] - errors[best]) * left_out).sum() / (left_out @ mass).sum()
        return float(errors[best].sum() / mass.sum() + max(excess, 0))

    def _counted(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.weights > 0, values, 0.0)

    def _cluster_sums(self, values: np.ndarray) -> np.ndarray:
        n = len(self.clusters)
        members = scipy.sparse.csc_array((self.weights, self.clusters, np.arange(n + 1)))
        return (members @ values.reshape(-1, n).T).T.reshape(*values.shape[:-1], -1)
