import gc
import json
import pickle
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

from sklearn_deepkernel import (
    KernelRelevantDimension,
    LayerActivations,
    LayerKernelPCA,
    layer_cka,
    list_layers,
    read_layers,
)


def test_names_work_in_pipelines_and_functions(bert, gpt2, corpus):
    texts, topic = corpus
    pipeline = make_pipeline(LayerKernelPCA(Path(bert), layer="embeddings"), LogisticRegression())
    assert cross_val_score(pipeline, texts, topic, cv=2).mean() > 0.9
    assert KernelRelevantDimension(bert).fit(texts, topic).beats_baseline_.any()
    assert list_layers(bert, texts)["encoder.layer.2"][-1] == 16
    assert layer_cka(bert, texts, other_network=gpt2).cka.shape[0] == 4


def test_a_search_over_names_loads_each_once(hf, bert, gpt2, corpus, monkeypatch):
    loaded, load = [], hf.AutoModel.from_pretrained
    monkeypatch.setattr(
        hf.AutoModel, "from_pretrained", lambda name, **k: loaded.append(name) or load(name, **k)
    )
    pipeline = make_pipeline(LayerActivations(), LogisticRegression())
    grid = {"layeractivations__network": [bert, gpt2], "logisticregression__C": [1, 10]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(*corpus)
    assert sorted(loaded) == sorted([bert, gpt2])
    best = pipeline.set_params(**search.best_params_)
    assert search.best_score_ == cross_val_score(best, *corpus, cv=2).mean()


def test_a_search_lets_go_of_its_models(hf, bert, corpus, monkeypatch):
    models, load = weakref.WeakSet(), hf.AutoModel.from_pretrained

    def noting(name, **options):
        model, report = load(name, **options)
        models.add(model)
        return model, report

    monkeypatch.setattr(hf.AutoModel, "from_pretrained", noting)
    base = clone(LayerActivations(bert))
    fitted = clone(base).fit(corpus[0])
    assert len(models) == 1
    del base
    gc.collect()
    assert not models
    assert fitted.transform(["cat"]).shape == (1, 16)


def test_a_search_tells_tokenizers_of_one_model_apart(hf, bert, corpus):
    networks = [
        make_pipeline(hf.AutoTokenizer.from_pretrained(bert, model_max_length=length), bert)
        for length in (16, 3)
    ]
    texts = ["cat", *corpus[0], "cat"]  # The rows that a network is tried on are never cut.
    search = GridSearchCV(
        LayerActivations(),
        {"network": networks},
        scoring=lambda fitted, X: fitted.transform(X).std(),
        cv=[(np.arange(50), np.arange(50))],
        refit=False,
    )
    with pytest.warns(UserWarning, match="cut"):
        assert len(set(search.fit(texts).cv_results_["mean_test_score"])) == 2


def test_fits_of_one_search_share_no_weights(bert, corpus):
    base = clone(LayerActivations(bert))
    one, other = (clone(base).fit(corpus[0]) for _ in range(2))
    before = one.transform(corpus[0][:4])
    for weight in other.module_.parameters():
        weight.data.normal_()
    assert_allclose(one.transform(corpus[0][:4]), before)
    assert_allclose(clone(base).fit(corpus[0]).transform(corpus[0][:4]), before)


def test_loading_draws_nothing_and_random_parts_are_no_layers(bert, corpus):
    before = torch.get_rng_state()
    assert list(read_layers(bert, corpus[0]))[-1] == "encoder.layer.2"
    assert torch.equal(torch.get_rng_state(), before)


def edited(source, folder, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def test_a_checkpoint_that_lacks_a_block_is_refused(bert, tmp_path):
    with pytest.raises(ValueError, match=r"no weights for 'encoder\.layer\.3"):
        read_layers(edited(bert, tmp_path, num_hidden_layers=4), ["cat"])


def test_a_repositorys_own_code_is_never_run(bert, tmp_path):
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    folder = edited(bert, tmp_path, model_type="own", auto_map=own)
    (folder / "own.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="never run"):
        read_layers(folder, ["cat"])


def test_a_folder_without_a_tokenizer_takes_ids_but_no_text(hf, save, bert_config):
    folder = save(hf.BertModel, bert_config)
    assert "pooler" in read_layers(folder, {"input_ids": np.arange(12).reshape(3, 4)})
    with pytest.raises(OSError, match="no tokenizer"):
        read_layers(folder, ["cat", "dog"])


def test_a_missing_folder_is_not_looked_for_on_the_hub(hf, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        read_layers(tmp_path / "absent", ["cat"])


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="package transformers") as caught:
        read_layers("some/model", ["cat"])
    assert "deepkernel" not in str(caught.value)


def test_a_pickle_holds_what_it_reaches_and_opens_without_the_model(bert, corpus, tmp_path):
    texts, folder = corpus[0][:4], shutil.copytree(bert, tmp_path / "model")
    early, late = (LayerActivations(folder, layer=f"encoder.layer.{i}").fit(texts) for i in (0, 2))
    expected, stored = early.transform(texts), pickle.dumps(early)
    block_bytes = sum(weight.nbytes for weight in late.module_.encoder.layer[1].parameters())
    assert len(pickle.dumps(late)) - len(stored) > 1.9 * block_bytes
    assert early.module_.encoder.layer[2].output.dense.weight.numel()
    shutil.rmtree(folder)
    script = (
        "import pickle, sys; fitted = pickle.load(sys.stdin.buffer);"
        f"pickle.dump(fitted.transform({texts!r}), sys.stdout.buffer)"
    )
    run = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    assert_allclose(pickle.loads(run.stdout), expected, atol=1e-6)


def test_rows_choose_the_tower_of_clip(hf, save, sizes, tokenizer):
    pytest.importorskip("PIL")
    config = hf.CLIPConfig(
        text_config={"vocab_size": 20, "bos_token_id": 2, "eos_token_id": 3, **sizes},
        vision_config={"image_size": 16, "patch_size": 8, **sizes},
    )
    processor = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    folder = save(hf.CLIPModel, config, tokenizer, processor)
    model, texts = hf.AutoModel.from_pretrained(folder), ["cat runs", "red card"]
    images = np.random.default_rng(0).integers(256, size=(2, 20, 20, 3), dtype=np.uint8)
    with torch.no_grad():
        text = model.text_model(tokenizer(texts, return_tensors="pt").input_ids)
        vision = model.vision_model(**processor(list(images), return_tensors="pt"))
    for X, expected in ((texts, text), (images, vision)):
        found = LayerActivations(folder).fit_transform(X)
        assert_allclose(found, expected.last_hidden_state.mean(1), atol=1e-5)
