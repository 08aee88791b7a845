import pytest
import torch
from reading import assert_close, read
from torch import nn

from sklearn_deepkernel import LayerActivations


def test_small_maps_are_flattened():
    network, X = nn.Conv2d(1, 4, 3), torch.randn(5, 1, 8, 8)
    reader = LayerActivations(network).fit(X)
    assert reader.pooling_ == {"output": "flatten"}
    assert_close(reader.transform(X), network(X).flatten(1))


def test_wide_maps_are_averaged_only_as_far_as_needed():
    network, X = nn.Conv2d(1, 128, 1), torch.randn(3, 1, 16, 16)
    reader = LayerActivations(network).fit(X)
    assert reader.pooling_ == {"output": "mean to 8x8"}
    assert_close(reader.transform(X), nn.functional.avg_pool2d(network(X), 2).flatten(1))
    assert reader.transform(torch.randn(2, 1, 20, 24)).shape == (2, 8192)


@pytest.mark.parametrize(
    ("network", "shape", "axes"),
    [
        (lambda: nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU()), (2, 9), 2),
        (lambda: nn.Sequential(nn.Conv3d(2, 4, 2), nn.ReLU()), (2, 4, 4, 4), (2, 3, 4)),
        (lambda: nn.Sequential(nn.Linear(2, 4), nn.ReLU()), (9, 2), 1),
        (lambda: nn.Sequential(nn.Linear(2, 4), nn.ReLU()), (5, 5, 2), (1, 2)),
    ],
)
def test_the_mean_keeps_the_channels_wherever_they_are(network, shape, axes):
    network, X = network(), torch.randn(5, *shape)
    assert_close(read(network, X, pooling="mean"), network(X).mean(dim=axes))


def test_a_vector_has_nothing_to_pool(mlp, rows):
    reader = LayerActivations(mlp, pooling="last").fit(rows)
    assert reader.pooling_ == {"output": "flatten"}
    assert_close(reader.transform(rows), mlp(rows))


@pytest.mark.parametrize("network", [None, nn.ReLU()])
@pytest.mark.parametrize("size", [(6, 9), (8, 6)])
def test_images_of_another_size_are_refused_unless_pooled(network, size):
    X, other = torch.rand(4, 3, 6, 8), torch.rand(4, 3, *size)
    with pytest.raises(ValueError, match=r"had shape \(3, 6, 8\) in fit"):
        LayerActivations(network).fit(X).transform(other)
    assert_close(
        LayerActivations(network, pooling="mean").fit(X).transform(other), other.mean((2, 3))
    )


def test_a_size_that_the_network_cannot_take_is_explained():
    reader = LayerActivations(nn.Sequential(nn.Flatten(), nn.Linear(16, 2))).fit(
        torch.rand(4, 4, 4)
    )
    with pytest.raises(ValueError, match=r"rows have shape \(5, 5\)"):
        reader.transform(torch.rand(4, 5, 5))


def test_a_callable_may_work_in_place_and_return_an_array(mlp, rows):
    before = rows.clone()
    assert_close(read(None, rows, pooling=lambda batch: batch.mul_(2).numpy()), 2 * before)
    assert torch.equal(rows, before)


@pytest.mark.parametrize(
    ("pooling", "message"),
    [
        ("max", "pooling must be"),
        ("first", "feature map"),
        (lambda batch: batch.mean(dim=(0, 2)), "keep the first axis"),
    ],
)
def test_a_pooling_that_does_not_apply_is_refused(pooling, message):
    with pytest.raises(ValueError, match=message):
        read(nn.Conv2d(1, 4, 3), torch.randn(5, 1, 8, 8), pooling=pooling)


@pytest.mark.parametrize("frames", [3, 5])
def test_frames_in_the_batch_are_pooled_and_channels_stay(frames):
    class FrameWise(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Conv2d(2, 5, 1), nn.ReLU())

        def forward(self, clips):
            return self.backbone(clips.flatten(0, 1)).unflatten(0, (len(clips), -1))

    network, X = FrameWise(), torch.randn(4, frames, 2, 3, 3)
    assert_close(read(network, X, "backbone"), network(X).mean(dim=1).flatten(1))
    for layer in ("backbone", "output"):
        assert_close(read(network, X, layer, pooling="mean"), network(X).mean(dim=(1, 3, 4)))
