"""A small MLP, and tiny random models in folders, as `save_pretrained` leaves them."""

import numpy as np
import pytest
import torch
from torch import nn

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
WORDS = [
    "cat",
    "dog",
    "bird",
    "runs",
    "sleeps",
    "red",
    "blue",
    "card",
    "bank",
    "pay",
    "##s",
    "##ing",
]


@pytest.fixture(autouse=True)
def _seeded_weights():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def rows():
    return torch.randn(40, 6)


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.fixture(scope="session")
def hf():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Build a model from its class and configuration, and save it with its processors."""

    def save(kind, config, *processors):
        folder = tmp_path_factory.mktemp("model")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            for part in (kind(config), *processors):
                part.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def sizes():
    return SIZES


@pytest.fixture(scope="session")
def tokenizer(hf):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return hf.BertTokenizer({token: index for index, token in enumerate(tokens)})


@pytest.fixture(scope="session")
def bert_config(hf):
    return hf.BertConfig(vocab_size=20, max_position_embeddings=16, initializer_range=0.3, **SIZES)


@pytest.fixture(scope="session")
def bert(hf, save, bert_config, tokenizer):
    """A masked language model, whose checkpoint has no pooler."""
    return save(hf.BertForMaskedLM, bert_config, tokenizer)


@pytest.fixture(scope="session")
def gpt2(hf, save):
    """A causal model whose byte-level tokenizer has no padding token."""
    tokens = ["<|endoftext|>", "Ġ", *"abcdefghijklmnopqrstuvwxyz", "Ġc", "Ġd"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    config = hf.GPT2Config(
        vocab_size=30,
        n_embd=16,
        n_layer=2,
        n_head=2,
        n_positions=64,
        bos_token_id=0,
        eos_token_id=0,
    )
    return save(hf.GPT2LMHeadModel, config, hf.GPT2Tokenizer(vocabulary, [("Ġ", "c"), ("Ġ", "d")]))


@pytest.fixture(scope="session")
def vit(hf, save):
    pytest.importorskip("PIL")
    config = hf.ViTConfig(image_size=16, patch_size=8, **SIZES)
    processor = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    return save(hf.ViTForImageClassification, config, processor)


@pytest.fixture(scope="session")
def corpus():
    """Sentences about animals or about money, and which of the two each is."""
    rng, topic = np.random.default_rng(0), np.arange(48) % 2
    words = [rng.choice(WORDS[5 * t : 5 * t + 5], rng.integers(2, 7)) for t in topic]
    return [" ".join(sentence) for sentence in words], topic
