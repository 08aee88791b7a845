"""From a ridge model's scores to calibrated logits."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import to_numpy, to_tensor

_POWERS = (0.1, 0.2, 0.3, 0.4, 0.5)
_HOTTEST = 1000.0


class Link(NamedTuple):
    """The map from a ridge model's scores to outputs: scores[:, columns] · slope + offset."""

    columns: np.ndarray
    slope: np.ndarray
    offset: np.ndarray

    def __call__(self, scores: Tensor) -> Tensor:
        columns, slope, offset = (to_tensor(part, scores.device) for part in self)
        return torch.addcmul(offset, scores[:, columns], slope)


class _Fit(NamedTuple):
    loss: float
    t: float
    slope: Tensor
    offset: Tensor


def fit_softmax_link(
    scores: Tensor, labels: Tensor, weights: Tensor, shares: Tensor, *, thorough: bool
) -> Link:
    """Return the link with the least log loss on held-out scores.

    The logits are t · (scores - shares) · shares⁻ᵖ + b with t ≥ 0, where b is t · shares or
    log(shares). The second makes the constant answer a candidate. Ridge shrinks the scores of a
    rare class most, which p makes up for; it is tried above zero only if `thorough`.
    """
    centred, weights = (scores - shares).T.contiguous(), weights / weights.sum()
    zeros = torch.zeros_like(shares)

    def fit(power: float, with_prior: bool, start: float) -> _Fit:
        gains = (shares * len(shares)).clamp(min=0.02) ** -power
        shift, base = (zeros, shares.log()) if with_prior else (shares, zeros)
        directions = torch.addcmul(shift[:, None], centred, gains[:, None])
        loss, t = _temperature(directions, base[:, None], labels, weights, start)
        return _Fit(loss, t, t * gains, t * (shift - shares * gains) + base)

    fits = [fit(0, True, 3 * math.log(len(shares)) + 2)]
    if shares.max() > 1.01 * shares.min():  # Otherwise all the forms are one.
        fits.append(fit(0, False, fits[0].t))
        for with_prior, last in zip((True, False), fits[:] if thorough else [], strict=False):
            for power in _POWERS:
                fits.append(fit(power, with_prior, last.t))
                if fits[-1].loss >= last.loss:
                    break
                last = fits[-1]
    best = min(fits, key=lambda one: one.loss)
    return Link(np.arange(len(shares)), to_numpy(best.slope), to_numpy(best.offset))


def _temperature(
    directions: Tensor, base: Tensor, labels: Tensor, weights: Tensor, t: float
) -> tuple[float, float]:
    """Minimise the log loss of t · directions + base over t ≥ 0, by Newton's method.

    Both have a row for each class. Return the loss and t. The labels are smoothed by half a row,
    so that t is finite when no row is wrong.
    """
    smoothing = 0.5 / (len(labels) + 1)
    prior = base.softmax(dim=0)

    def of_labels(values: Tensor) -> float:
        own = values.expand_as(directions).gather(0, labels[None])[0]
        return float(weights @ torch.lerp(own, (prior * values).sum(dim=0), smoothing))

    wanted, constant = of_labels(directions), of_labels(base)
    if float(weights @ (prior * directions).sum(dim=0)) >= wanted - 1e-6:
        return float(base.logsumexp(dim=0)) - constant, 0.0
    low, high, t = 0.0, _HOTTEST, t or 1.0
    for _ in range(40):
        logits = torch.add(base, directions, alpha=t)
        top = logits.amax(dim=0)
        odds = logits.sub_(top).clamp_(min=-40).exp_()
        total = odds.sum(dim=0)
        mean = odds.mul_(directions).sum(dim=0) / total
        variance = odds.mul_(directions).sum(dim=0) / total - mean**2
        sums = (torch.stack([total.log() + top, mean, variance]) @ weights).tolist()
        loss, slope = sums[0] - t * wanted - constant, sums[1] - wanted
        step = slope / max(sums[2], 1e-12)
        low, high = (low, t) if slope > 0 else (t, high)
        if abs(step) < 0.02 * t and low <= t - step <= high:
            return loss - slope * step / 2, t - step
        if high - low < 1e-3 * t:
            break
        t = t - step if low < t - step < min(high, 4 * t) else (low + min(high, 7 * t)) / 2
    return loss, t
