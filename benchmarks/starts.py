"""S1: networks trained from SupervisedKernelInit's start, and from torch's default.

Times are processor time on one thread. An epoch is timed in torch's default memory layout. The
curves are trained channels-last, which is the same arithmetic in less time.
"""

import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.harness import untimed
from sklearn_deepkernel import SupervisedKernelInit

SEEDS = range(3)
BATCH_SIZE = 64
CHECKS = 6
EPOCHS = {10_000: 6, 1500: 12}
TEST_ROWS = 5000
START_TARGETS = {("cifar", 10_000, "plain"): 62, ("cifar", 10_000, "residual"): 50}


def plain(side):
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(64 * (side // 4 - 3) ** 2, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


def _normalized(n_inputs, n_outputs, size, stride=1):
    convolution = nn.Conv2d(n_inputs, n_outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(n_outputs))


class Block(nn.Module):
    def __init__(self, n_inputs, n_outputs, stride):
        super().__init__()
        first = _normalized(n_inputs, n_outputs, 3, stride)
        self.branch = nn.Sequential(first, nn.ReLU(), _normalized(n_outputs, n_outputs, 3))
        same = n_inputs == n_outputs
        self.shortcut = nn.Identity() if same else _normalized(n_inputs, n_outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


def residual(side):
    return nn.Sequential(
        *(_normalized(1, 16, 3), nn.ReLU(), Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


class Transformer(nn.Module):
    """Two blocks of width 64 on 16 patches, whose tokens are averaged."""

    def __init__(self, side):
        super().__init__()
        self.embed = nn.Conv2d(1, 64, side // 4, side // 4)
        self.places = nn.Parameter(0.02 * torch.randn(16, 64))
        block = partial(
            nn.TransformerEncoderLayer, 64, 4, 128, 0, batch_first=True, norm_first=True
        )
        self.blocks = nn.Sequential(block(), block(), nn.LayerNorm(64))
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x).flatten(2).mT + self.places).mean(1))


class FrozenEncoder(nn.Module):
    """A pretrained text encoder, whose tokens are averaged."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder.requires_grad_(False).eval()

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return (tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class NewHead(nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, input_ids, attention_mask):
        return self.head(self.backbone(input_ids, attention_mask))


@torch.no_grad()
def whitened(network, X):
    """Make the first layer ± its patches' eigenvectors over √(λ + 0.005), and nothing else."""
    first = next(part for part in network.modules() if isinstance(part, nn.Conv2d))
    values, vectors = torch.linalg.eigh(
        F.unfold(X[:500], first.kernel_size).mT.flatten(0, 1).T.cov()
    )
    filters = (vectors / (values + 0.005).sqrt()).T.flip(0)[: first.out_channels // 2]
    first.weight.copy_(torch.cat([filters, -filters]).view_as(first.weight))
    if first.bias is not None:
        first.bias.zero_()
    return network


@contextmanager
def _one_thread():
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments decay to subnormal numbers, which are slow.
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)
        torch.set_flush_denormal(False)


def _seconds(job):
    start = time.process_time()
    return job(), time.process_time() - start


def _train(network, optimizer, X, y, order):
    network.train()
    for rows in order.split(BATCH_SIZE):
        optimizer.zero_grad()
        F.cross_entropy(network(X[rows]), y[rows]).backward()
        optimizer.step()


def _epoch_seconds(network, X, y):
    step = partial(_train, network, torch.optim.Adam(network.parameters()), X, y, torch.arange(640))
    return min(_seconds(step)[1] for _ in range(3)) * len(X) / 640


def _curve(network, rows, n_epochs, seed):
    """Return the test accuracy at the start, and at each check."""
    X, y, X_test, y_test = rows
    network = network.to(memory_format=torch.channels_last)
    optimizer, generator = (
        torch.optim.Adam(network.parameters()),
        torch.Generator().manual_seed(seed),
    )

    @torch.no_grad()
    def accuracy():
        logits = torch.cat([network.eval()(part) for part in X_test.split(BATCH_SIZE)])
        return round(100 * float((logits.argmax(1) == y_test).float().mean()), 2)

    curve = [accuracy()]
    for epoch in range(1, n_epochs + 1):
        _train(network, optimizer, X, y, torch.randperm(len(X), generator=generator))
        if epoch % (n_epochs // CHECKS) == 0:
            curve.append(accuracy())
    return curve


def _images(data, name, n_rows):
    X, y, X_test, y_test = map(torch.from_numpy, getattr(data, name))
    X, X_test = X[:n_rows, None], X_test[:TEST_ROWS, None]
    mean, deviation = X.mean(), X.std()
    return (X - mean) / deviation, y[:n_rows], (X_test - mean) / deviation, y_test[:TEST_ROWS]


def _compared(ours, default, cost, n_epochs):
    """Describe curves of shape (seeds, checks). Return too the share of the default's time."""
    epochs = np.linspace(0, n_epochs, CHECKS + 1)
    best, its_epochs = default.max(1).mean(), epochs[default.argmax(1)].mean()
    share = (cost + min(epochs[ours.mean(0) >= best], default=np.inf)) / its_epochs
    reached = f"in {share:.2f} of its time" if np.isfinite(share) else "never"
    start = f"{ours[:, 0].mean():.1f} at the start, for {cost:.2f} epochs"
    return f"{start}; the default's best {reached}; {_ends(ours)} (default {_ends(default)}", share


def _best_and_last(curves):
    return np.array([curves[:, 1:].max(1).mean(), curves[:, -1].mean()])


def _ends(curves):
    return "best {:.1f}, last {:.1f}".format(*_best_and_last(curves))


def _runs(data, name, n_rows, make, rivals):
    """Return our curves, the start's cost in epochs, and each rival start's curves."""
    rows = _images(data, name, n_rows)

    def new(seed):
        torch.manual_seed(seed)
        return make(rows[0].shape[-1])

    def rival(start, seed):
        network = whitened(new(seed), rows[0]) if start == "whitened" else new(seed)
        return _curve(network, rows, EPOCHS[n_rows], seed)

    def saved(start, seed):
        key = f"{name}-{n_rows}-{make.__name__}-{start}-{seed}"
        return data.saved(key, partial(rival, start, seed))

    curves, costs = [], []
    with _one_thread():
        for seed in SEEDS:
            start = SupervisedKernelInit(new(seed), random_state=seed)
            seconds = _seconds(partial(start.fit, *rows[:2]))[1]
            costs.append(seconds / _epoch_seconds(new(seed), *rows[:2]))
            curves.append(_curve(start.module_, rows, EPOCHS[n_rows], seed))
        theirs = [np.array([saved(start, seed) for seed in SEEDS]) for start in rivals]
    return np.array(curves), np.median(costs), theirs


def s1(data, name):
    for n_rows, n_epochs in EPOCHS.items():
        for make in plain, residual:
            ours, cost, rivals = _runs(data, name, n_rows, make, ["default", "whitened"])
            results, share = _compared(ours, rivals[0], cost, n_epochs)
            ends = all((_best_and_last(ours) >= _best_and_last(one)).all() for one in rivals)
            targets = {"half the time": share <= 0.5, "no worse end": ends}
            if n_rows == 10_000:
                targets["one epoch"] = cost <= 1
            if level := START_TARGETS.get((name, n_rows, make.__name__)):
                targets[f"{level}%"] = ours[:, 0].mean() >= level
            yield untimed(
                f"S1 {name}, {n_rows:,} rows, {make.__name__}",
                f"{results}; whitened {_ends(rivals[1])})",
                ", ".join(target + " (missed)" * (not met) for target, met in targets.items()),
                all(targets.values()),
            )


def transformer(data):
    for name in "cifar", "mnist":
        ours, cost, (default,) = _runs(data, name, 1500, Transformer, ["default"])
        yield untimed(
            f"S1 {name}, 1,500 rows, a transformer",
            _compared(ours, default, cost, EPOCHS[1500])[0] + ")",
        )


def new_head(data):
    """Banking77's 77 intents on a frozen MiniLM, whose features are the same in every epoch."""
    import pandas as pd
    from transformers import AutoModel, AutoTokenizer

    name, n_rows = "sentence-transformers/all-MiniLM-L6-v2", 1500
    table = pd.read_csv(data.folder / "tasks/banking77.csv.gz").sample(2 * n_rows, random_state=0)
    y = torch.tensor(pd.factorize(table["label"])[0])
    tokenize = partial(
        AutoTokenizer.from_pretrained(name), padding=True, return_token_type_ids=False
    )
    tokenize, texts = partial(tokenize, return_tensors="pt"), list(table["text"])
    backbone = FrozenEncoder(AutoModel.from_pretrained(name))

    def features(texts):
        starts = range(0, len(texts), BATCH_SIZE)
        return torch.cat([backbone(**tokenize(texts[i : i + BATCH_SIZE])) for i in starts])

    def head(seed):
        torch.manual_seed(seed)
        return nn.Linear(384, 77)

    with _one_thread():
        X, epoch = _seconds(partial(features, texts[:n_rows]))
        rows = X, y[:n_rows], features(texts[n_rows:]), y[n_rows:]
        start = SupervisedKernelInit(NewHead(backbone, head(0)))
        cost = _seconds(partial(start.fit, dict(tokenize(texts[:n_rows])), y[:n_rows]))[1] / epoch
        ours = np.array([_curve(start.module_.head, rows, EPOCHS[n_rows], 0)])
        default = np.array([_curve(head(seed), rows, EPOCHS[n_rows], seed) for seed in SEEDS])
    yield untimed(
        "S1 a new head on MiniLM", _compared(ours, default, cost, EPOCHS[n_rows])[0] + ")"
    )
