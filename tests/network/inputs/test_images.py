import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

from sklearn_deepkernel import LayerActivations, list_layers

Image = pytest.importorskip("PIL.Image")
pd = pytest.importorskip("pandas")

PIXELS = np.random.default_rng(0).integers(256, size=(5, 20, 24, 3), dtype=np.uint8)
PICTURES = [Image.fromarray(pixels) for pixels in PIXELS]


@pytest.fixture(scope="module")
def fitted(vit):
    return LayerActivations(vit).fit(PICTURES)


@pytest.fixture(scope="module")
def plain(hf, vit):
    """A plain forward pass of RGB pictures."""
    model = hf.AutoModel.from_pretrained(vit, add_pooling_layer=False)
    processor = hf.AutoImageProcessor.from_pretrained(vit)
    return torch.no_grad()(lambda X: model(**processor(X, return_tensors="pt"))[0].mean(1))


def saved(folder, pictures):
    paths = [folder / f"{index}.png" for index in range(len(pictures))]
    for path, picture in zip(paths, pictures, strict=True):
        picture.save(path)
    return paths


@pytest.mark.parametrize(
    "X",
    [
        PICTURES,
        PIXELS,
        list(PIXELS),
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.uint16) * 257,
        torch.tensor(PIXELS).permute(0, 3, 1, 2),
        [picture.convert("RGBA") for picture in PICTURES],
        pd.Series(PICTURES),
    ],
    ids=["PIL", "bytes", "list", "0 to 1", "0 to 255", "16 bits", "tensor", "RGBA", "Series"],
)
def test_every_form_of_an_image_gives_the_same_features(fitted, plain, X):
    assert_allclose(fitted.transform(X), plain(PICTURES), atol=1e-5)


def test_files_of_any_size_and_mode_are_read(fitted, plain, tmp_path):
    modes = ["L", "P", "1", "RGB", "LA"]
    pictures = [p.resize((9 + i, 30)).convert(modes[i]) for i, p in enumerate(PICTURES)]
    paths, expected = saved(tmp_path, pictures), plain([p.convert("RGB") for p in pictures])
    for X in (paths, pd.DataFrame({"file": list(map(str, paths))})):
        assert_allclose(fitted.transform(X), expected, atol=1e-5)


def test_grey_arrays_and_transparent_pixels_look_as_they_are_shown(fitted, plain):
    grey = PIXELS[..., 0]
    expected = plain([Image.fromarray(pixels).convert("RGB") for pixels in grey])
    for X in (grey, grey[..., None], grey[:, None]):
        assert_allclose(fitted.transform(X), expected, atol=1e-5)
    hidden = np.dstack([PIXELS[0], np.zeros_like(grey[0])])
    assert_allclose(
        fitted.transform([hidden]), plain([Image.new("RGB", (9, 9), "white")]), atol=1e-5
    )


def test_a_bad_image_is_named_and_no_url_is_fetched(fitted, tmp_path):
    (tmp_path / "broken.png").write_text("no picture")
    bad = {
        "cannot identify": tmp_path / "broken.png",
        "No such file": tmp_path / "absent.png",
        "URL": (tmp_path / "cat.png").as_uri(),
        "missing": None,
        "pixel_values": PIXELS[0] / 128 - 1,
        "shape": np.zeros((5, 5, 5)),
    }
    for cause, row in bad.items():
        with pytest.raises(ValueError, match=f"Row 2 of X.*{cause}"):
            fitted.transform([*PICTURES[:2], row, *PICTURES[2:]])


def test_one_image_is_not_taken_for_its_lines(fitted):
    with pytest.raises(ValueError, match=r"pass \[X\]"):
        fitted.transform(PIXELS[0])


def test_a_processor_in_a_pipeline_sets_the_size(hf, save):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    name = save(hf.ResNetModel, config, hf.ConvNextImageProcessorPil())
    small = hf.AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 32})
    assert list_layers(make_pipeline(small, name), PIXELS)["input"] == (3, 32, 32)


def test_a_file_that_changes_within_a_search_is_read_again(vit, tmp_path):
    paths, base = saved(tmp_path, PICTURES * 4), clone(LayerActivations(vit))
    before = clone(base).fit_transform(paths)
    PICTURES[0].save(paths[7])
    assert_allclose(clone(base).fit_transform(paths)[7], before[0], atol=1e-5)


@pytest.mark.parametrize("form", [list, pd.Series, np.array])
def test_a_pipeline_prepares_many_files_a_few_at_a_time(form):
    sizes, module = [], nn.Sequential(nn.Flatten(), nn.Linear(12, 2))

    def prepare(paths):
        sizes.append(len(paths))
        return np.stack([np.full((3, 2, 2), int(path[:-4]) / 1000, "float32") for path in paths])

    paths = [f"{index}.png" for index in range(1500)]
    network = make_pipeline(FunctionTransformer(prepare), module)
    found = LayerActivations(network).fit_transform(form(paths))
    assert max(sizes) <= 256
    assert_allclose(found, module(torch.tensor(prepare(paths))).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "step", [lambda X: X.repeat(4, axis=1), lambda X: X.repeat(4, 1) / X.max()]
)
def test_chunks_never_change_what_a_step_gives(step):
    X = np.sort(np.random.default_rng(0).random((600, 3)), axis=0)
    X[:100] = X[0]  # The first rows alone do not show what a step does.
    network = make_pipeline(FunctionTransformer(step), nn.Identity())
    with config_context(working_memory=0.1):
        assert_allclose(LayerActivations(network).fit_transform(X), step(X))


def test_a_loader_yields_pictures_or_what_a_transform_made_of_them(hf, vit, plain):
    expected, processor = plain(PICTURES), hf.AutoImageProcessor.from_pretrained(vit)
    for rows in PICTURES, processor(PICTURES, return_tensors="pt")["pixel_values"]:
        loader = torch.utils.data.DataLoader([(row, 0) for row in rows], 2)
        assert_allclose(LayerActivations(vit).fit_transform(loader), expected, atol=1e-5)
