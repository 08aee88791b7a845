"""The networks of "Kernel Analysis of Deep Networks", trained as its section 3 says.

Montavon, Braun and Müller, JMLR 12, 2011. Every network is a `Sequential` of the paper's three
functions, "f1", "f2" and "f3", and takes images of shape (n, height, width).
"""

import time
from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from skorch import NeuralNetClassifier
from skorch.history import History
from torch import nn

BATCH_SIZE = 20
MLP_WIDTHS = {"mnist": 1600, "cifar": 3600}
CNN_WIDTH = 100
RECORDED = ("train_loss", "train_error", "cpu_seconds")

# The paper gives no learning rates, weight penalty or RBM settings. These are ours.
LEARNING_RATES = {
    ("mnist", "MLP"): 0.1,
    ("mnist", "PMLP"): 0.1,
    ("mnist", "CNN"): 0.1,
    ("cifar", "MLP"): 0.01,
    ("cifar", "PMLP"): 0.01,
    ("cifar", "CNN"): 0.02,
}
# On two classes the loss curves five times as sharply as on ten, and sigmoid networks, whose
# units are not centred, would overshoot.
FLIP_LR_FACTORS = {"mnist": 0.2, "cifar": 1.0}
RBM_LEARNING_RATES = {"mnist": 0.2, "cifar": 0.001}
RBM_HIDDEN_BIASES = {"mnist": -2.0, "cifar": 0.0}


@dataclass(frozen=True)
class Recipe:
    """One training run. The defaults are the paper's MNIST MLP."""

    data: str = "mnist"  # or "cifar"
    architecture: str = "MLP"  # or "PMLP" or "CNN"
    task: str = "target"  # or "flip"
    width_factor: float = 1.0
    lr_factor: float = 1.0
    penalty: float = 1e-4
    stop_error: float = 0.025
    max_epochs: int = 100
    rbm_epochs: int = 10

    @property
    def width(self):
        full = CNN_WIDTH if self.architecture == "CNN" else MLP_WIDTHS[self.data]
        return max(1, round(full * self.width_factor))

    @property
    def lr(self):
        for_task = FLIP_LR_FACTORS[self.data] if self.task == "flip" else 1.0
        return LEARNING_RATES[self.data, self.architecture] * for_task * self.lr_factor

    @property
    def name(self):
        return (
            f"{self.data}-{self.architecture}-{self.task}-width{self.width}"
            f"-lr{self.lr:g}-penalty{self.penalty:g}-stop{self.stop_error:g}"
        )


def train(X, y, folder, recipe=Recipe()):
    """Return a skorch net trained until its training error is `recipe.stop_error` at most.

    Each epoch is saved in `folder`. A run resumes from there, and a finished one is only loaded.
    """
    X, y = torch.as_tensor(X), torch.as_tensor(y).long()
    images = X
    if recipe.task == "flip":
        X, y = flip_half(X)
    net = NeuralNetClassifier(
        build(recipe, side=X.shape[-1], n_classes=int(y.max()) + 1),
        classes=list(range(int(y.max()) + 1)),
        lr=recipe.lr,
        optimizer__param_groups=[("f3.*", {"weight_decay": recipe.penalty})],
        optimizer__fused=True,
        iterator_train=minibatches,
        batch_size=BATCH_SIZE,
        iterator_valid__batch_size=250,
        train_split=None,
        verbose=0,
    ).initialize()

    path = Path(folder) / f"{recipe.name}.pt"
    if path.exists():
        saved = torch.load(path)
        net.module_.load_state_dict(saved["weights"])
        net.history = History(saved["history"])
    else:
        initialize(net.module_, X[:500])
        if recipe.architecture == "PMLP":
            pretrain(net.module_, images, recipe, Path(folder))

    while not is_finished(net.history, recipe):
        train_epoch(net, X, y, recipe)
        history = [{key: float(row[key]) for key in RECORDED} for row in net.history]
        save({"weights": net.module_.state_dict(), "history": history}, path)
    return net


def flip_half(X):
    """Make the transfer task: turn half the images upside down, and label them 1."""
    flipped = torch.randperm(len(X), generator=seeded(0)) % 2 == 1
    return torch.where(flipped[:, None, None], X.flip(1), X), flipped.long()


# Architectures


def build(recipe, side, n_classes):
    """Return the untrained module for square images of that side."""
    nonlinearity = nn.Sigmoid if recipe.data == "mnist" else nn.ReLU
    width = recipe.width
    if recipe.architecture == "CNN":
        # Max pooling commutes with an increasing nonlinearity, and leaves it a quarter of the work.
        f1 = [nn.Unflatten(1, (1, side)), nn.Conv2d(1, width, 5), nn.MaxPool2d(2), nonlinearity()]
        f2 = [nn.Conv2d(width, width, 5), nn.MaxPool2d(2), nonlinearity()]
        n_features = width * (((side - 4) // 2 - 4) // 2) ** 2
    else:
        f1 = [nn.Flatten(), nn.Linear(side**2, width), nonlinearity()]
        f2 = [nn.Linear(width, width), nonlinearity()]
        n_features = width
    f3 = [nn.Flatten(), nn.Linear(n_features, n_classes, bias=False), nn.Softmax(dim=1)]
    stages = OrderedDict(f1=nn.Sequential(*f1), f2=nn.Sequential(*f2), f3=nn.Sequential(*f3))
    return nn.Sequential(stages).to(memory_format=torch.channels_last)


@torch.no_grad()
def initialize(module, X):
    """Draw weights "so that the output is of constant magnitude": mean 0 and variance 1 on X."""
    generator = seeded(0)
    for layer in [*module.f1, *module.f2]:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.normal_(generator=generator)
            layer.bias.zero_()
            by_unit = layer(X).transpose(0, 1).flatten(1)
            scale = by_unit.var(dim=1).mean().sqrt()
            layer.weight /= scale
            layer.bias -= by_unit.mean(dim=1) / scale
        X = layer(X)
    readout = module.f3[1].weight
    readout.normal_(std=readout.shape[1] ** -0.5, generator=generator)


# Unsupervised pretraining


@torch.no_grad()
def pretrain(module, X, recipe, folder):
    """Replace the hidden layers' weights by those of a stack of RBMs, shared by both tasks."""
    visible = X.flatten(1)
    for depth, stage in enumerate([module.f1, module.f2], start=1):
        path = folder / f"{recipe.data}-RBM{depth}-width{recipe.width}-{recipe.rbm_epochs}epochs.pt"
        if not path.exists():
            save(train_rbm(visible, recipe), path)
        stage[-2].load_state_dict(torch.load(path))
        visible = stage(visible)


def train_rbm(X, recipe):
    """Train a restricted Boltzmann machine by one step of contrastive divergence.

    Units are binary on MNIST. On CIFAR the visible units are Gaussian, and the hidden ones are
    the noisy rectified linear units of Nair and Hinton (2010).
    """
    generator = seeded(0)
    binary = recipe.data == "mnist"
    activate = torch.sigmoid if binary else torch.relu
    weight = 0.01 * torch.randn(recipe.width, X.shape[1], generator=generator)
    # Binary units start mostly off. With a thousand of them half on, the first steps overshoot.
    hidden_bias = torch.full([recipe.width], RBM_HIDDEN_BIASES[recipe.data])
    visible_bias = X.mean(dim=0).logit(eps=1e-3) if binary else X.mean(dim=0)
    step = RBM_LEARNING_RATES[recipe.data] / BATCH_SIZE
    for epoch in range(recipe.rbm_epochs):
        for rows in torch.randperm(len(X), generator=generator).split(BATCH_SIZE):
            data = X[rows]
            drive = torch.addmm(hidden_bias, data, weight.T)
            if binary:
                sample = torch.bernoulli(drive.sigmoid(), generator=generator)
            else:
                sample = torch.normal(drive, drive.sigmoid().sqrt(), generator=generator).relu()
            dream = torch.addmm(visible_bias, sample, weight)
            dream = dream.sigmoid() if binary else dream
            hidden = activate(drive)
            dream_hidden = activate(torch.addmm(hidden_bias, dream, weight.T))
            weight.addmm_(hidden.T, data, alpha=step).addmm_(dream_hidden.T, dream, alpha=-step)
            hidden_bias += step * (hidden - dream_hidden).sum(dim=0)
            visible_bias += step * (data - dream).sum(dim=0)
        unexplained = (data - dream).square().mean() / data.var(dim=0).mean()
        print(f"{recipe.data} RBM, epoch {epoch + 1}: {unexplained:.1%} unexplained", flush=True)
    return {"weight": weight, "bias": hidden_bias}


# Supervised training


def is_finished(history, recipe):
    if not history:
        return False
    return history[-1, "train_error"] <= recipe.stop_error or len(history) >= recipe.max_epochs


def train_epoch(net, X, y, recipe):
    """Run one epoch of SGD, and record the training error and the processor time."""
    start = time.process_time()
    order = torch.randperm(len(X), generator=seeded(len(net.history)))
    with updates_in_place(net):
        net.partial_fit(X[order], y[order].numpy(), epochs=1)
    # A tenth of the rows is enough to see that the goal is still far away.
    for rows in (order[: len(X) // 10], order):
        error = (net.predict(X[rows]) != y[rows].numpy()).mean()
        if error > 2 * recipe.stop_error and len(net.history) < recipe.max_epochs:
            break
    net.history.record("train_error", float(error))
    net.history.record("cpu_seconds", time.process_time() - start)
    print(f"{recipe.name}, epoch {len(net.history)}: training error {error:.2%}", flush=True)


def minibatches(dataset, batch_size):
    """Slice batches from rows that are shuffled already; a DataLoader fetches each row apart."""
    X, y = dataset.X, torch.as_tensor(dataset.y)
    return list(zip(X.split(batch_size), y.split(batch_size), strict=True))


@contextmanager
def updates_in_place(net):
    """Take the SGD step of the hidden `Linear` layers without storing their gradients.

    The gradient of a weight matrix is the product of two factors of 20 rows. Adding that product
    straight into the weights is the same step, in half the time.
    """
    factors = []

    def keep_factors(layer, inputs, output):
        output.register_hook(lambda error: factors.append((layer.weight, error, inputs[0])))

    @torch.no_grad()
    def step(*_):
        while factors:
            weight, error, inputs = factors.pop()
            weight.addmm_(error.T, inputs, alpha=-net.lr)

    with ExitStack() as undo:
        undo.enter_context(net.optimizer_.register_step_post_hook(step))
        for layer in [*net.module_.f1, *net.module_.f2]:
            if isinstance(layer, nn.Linear):
                undo.enter_context(layer.register_forward_hook(keep_factors))
                undo.callback(layer.weight.requires_grad_, True)
                layer.weight.requires_grad_(False)
        yield


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def save(state, path):
    """Write under another name first, so that an interrupted run leaves no half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    torch.save(state, unfinished)
    unfinished.replace(path)
