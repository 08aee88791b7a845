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
        deviations = self._cluster_deviations(values)
        correction = self.n_clusters / max(self.n_clusters - 1, 1)
        return np.sqrt(np.square(deviations).sum(axis=-1) * correction) / self.weights.sum()

    @property
    def n_clusters(self) -> int:
        """The number of independent observations."""
        return int(np.count_nonzero(np.bincount(self.clusters, self.weights)))

    @property
    def paired_margin(self) -> float:
        """The half-width of a 95% interval for a paired difference, in standard errors.

        Row i's label is part of row j's model, and j's of i's. What such a pair adds to the two
        errors is correlated, so a standard error misses up to half of the variance.
        """
        return 2**0.5 * self._student(_LEVEL / 2)

    def beats(self, values: np.ndarray, baseline: np.ndarray, n_tries: int) -> np.ndarray:
        """Tell which are below the baseline. By chance, any of so many tries is in 5% of runs."""
        gains = baseline * (1 - 1e-6) - values
        critical = max(self._student(_LEVEL / n_tries), _FEWEST_STANDARD_ERRORS)
        # Where a few rows have all the gain, as with a rare class, the standard error rises with
        # the mean. This is Johnson's (1978) correction for that skew, solved for t.
        deviations = self._cluster_deviations(gains)
        deviations /= np.linalg.norm(deviations, axis=-1, keepdims=True).clip(1e-300)
        skew = np.sum(deviations**3, axis=-1).clip(min=0)
        critical = 2 * critical / (1 + np.sqrt(1 + 4 / 3 * skew * critical))
        return self.mean(gains) > critical * self.standard_error(gains)

    def tied_with(self, values: np.ndarray, best: int) -> np.ndarray:
        """Tell which a paired test cannot tell from the best, allowing for its being chosen."""
        n_ordered_pairs = max(len(values) * (len(values) - 1), 2)
        critical = max(self._student(_LEVEL / n_ordered_pairs), self.paired_margin)
        excess = values * (1 - 1e-6) - values[best]
        return ~(self.mean(excess) > critical * self.standard_error(excess))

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

    def _student(self, level: float) -> float:
        """Return the t that is exceeded with this probability."""
        return -float(scipy.special.stdtrit(max(self.n_clusters - 1, 1), level))

    def _cluster_deviations(self, values: np.ndarray) -> np.ndarray:
        return self._cluster_sums(self._counted(values) - self.mean(values)[..., None])

    def _counted(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.weights > 0, values, 0.0)

    def _cluster_sums(self, values: np.ndarray) -> np.ndarray:
        n = len(self.clusters)
        members = scipy.sparse.csc_array((self.weights, self.clusters, np.arange(n + 1)))
        return (members @ values.reshape(-1, n).T).T.reshape(*values.shape[:-1], -1)
