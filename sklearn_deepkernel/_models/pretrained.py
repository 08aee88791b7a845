"""Loading a Hugging Face model and its processor by name, or from a folder."""

import importlib.util
import inspect
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from .. import _cache
from .._inputs.images import is_image
from .._inputs.processors import is_raw, kind_of
from .._inputs.raw import as_rows

_PROCESSORS = {
    "input_ids": "AutoTokenizer",
    "pixel_values": "AutoImageProcessor",
    "input_values": "AutoFeatureExtractor",
    "input_features": "AutoFeatureExtractor",
}
_DRAWS = ("normal_", "uniform_", "rand", "randn")
_WITH_HEAD = re.compile("For[A-Z]|Head")
_loading = threading.RLock()


def is_name(network: Any) -> bool:
    """Tell a Hugging Face name or folder."""
    return isinstance(network, str | os.PathLike)


def load_model(name: Any, search: Any) -> nn.Module:
    """Return the model without its task's head. All fits of a search get the same object."""
    path = os.fspath(name)
    return _cache.hold(search, path, lambda: _load_model(path))


def load_processor(name: Any, model: nn.Module, search: Any) -> Any:
    """Return the step that makes the model's main input from raw rows."""
    kind = _PROCESSORS.get(str(model.main_input_name))
    if kind is None:
        raise ValueError(
            f"{name} takes {model.main_input_name!r}, which is not made from text, images or "
            "audio. Pass X as a dict of the model's inputs."
        )
    if kind == "AutoImageProcessor":
        _require("PIL", "pillow")

    def load() -> Any:
        processor = _from_pretrained(getattr(_transformers(), kind), os.fspath(name))
        # Without its files, a tokenizer is built all the same, and reads every word as unknown.
        if kind == "AutoTokenizer" and processor.vocab_size <= len(processor.all_special_ids):
            raise OSError(
                f"{name} holds no tokenizer. Save one there with tokenizer.save_pretrained, or "
                "pass make_pipeline(tokenizer, name) as the network."
            )
        return processor

    return _cache.hold(search, (kind, os.fspath(name)), load)


def tower_for(model: Any, X: Any, processor: Any) -> nn.Module:
    """Return the half of a model such as CLIP that takes these rows, or else all of it."""
    if not (hasattr(model, "text_model") and hasattr(model, "vision_model")):
        return model
    if (kind := kind_of(processor)) in ("text", "images"):
        return model.text_model if kind == "text" else model.vision_model
    if X is None or not is_raw(X, text=False):
        return model
    return model.vision_model if is_image(as_rows(X)[0]) else model.text_model


def part_of_processor(step: Any, model: nn.Module) -> Any:
    """Of a processor for several kinds of input, return the part for the model's main one."""
    if kind_of(step) != "several":
        return step
    name = getattr(model, "main_input_name", None)
    parts = {"input_ids": "tokenizer", "pixel_values": "image_processor"}
    return getattr(step, parts.get(str(name), "feature_extractor"))


def _transformers() -> Any:
    _require("transformers", "transformers")
    return importlib.import_module("transformers")


def _require(module: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"A network given by name needs the package {package}. Install it.")


def _from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"{name} needs code from its own repository, which is never run for a name. If you "
            "trust it, load it yourself and pass make_pipeline(tokenizer, model) as the network."
        ) from None


def _load_model(name: str) -> nn.Module:
    hf = _transformers()
    if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
        raise FileNotFoundError(f"network={name!r} is not a folder.")
    config = _from_pretrained(hf.AutoConfig, name)
    kind, saved = hf.AutoModel, next(iter(config.architectures or []), "")
    # The saved class may be half of AutoModel's, as T5EncoderModel is, or have none, as TrOCR's.
    if hasattr(hf, saved) and not (_WITH_HEAD.search(saved) and type(config) in hf.MODEL_MAPPING):
        kind = getattr(hf, saved)
    with _OwnGenerator(), _quietly(hf):
        model, report = _from_pretrained(
            kind, name, config=config, dtype=torch.float32, output_loading_info=True
        )
    _remove_untrained(model, set(report["missing_keys"]), name)
    bake_parametrizations(model)
    # Nothing is generated, so keys and values would only fill memory.
    if getattr(model.config, "use_cache", False):
        model.config.use_cache = False
    return model


@contextmanager
def _quietly(hf: Any) -> Iterator[None]:
    """Hide this thread's bar of weights, and its report of the head that is left out on purpose.

    Downloads still show their progress, and a load that fails shows the report.
    """
    thread, logger = threading.get_ident(), logging.getLogger("transformers.modeling_utils")
    reports: list[logging.LogRecord] = []

    def is_shown(record: logging.LogRecord) -> bool:
        if record.thread == thread and "LOAD REPORT" in record.getMessage():
            reports.append(record)
        return record not in reports

    def bar(factory: Any, args: Any, kwargs: Any) -> Any:
        kwargs = kwargs | {"disable": True} if threading.get_ident() == thread else kwargs
        return users(factory, args, kwargs) if users else factory(*args, **kwargs)

    with _loading:
        users = hf.logging.set_tqdm_hook(bar)
        logger.addFilter(is_shown)
        try:
            yield
            reports.clear()
        finally:
            logger.removeFilter(is_shown)
            hf.logging.set_tqdm_hook(users)
            for report in reports:
                logger.handle(report)


def bake_parametrizations(module: Any) -> None:
    """Put their values in place of weight_norm and its like, which every pass would compute."""
    for part in list(filter(parametrize.is_parametrized, module.modules())):
        part.parametrizations.eval()
        values = {name: getattr(part, name).detach() for name in part.parametrizations}
        # remove_parametrizations would edit a class that the module's copies share.
        part.__class__ = parametrize.type_before_parametrizations(part)
        del part.parametrizations
        part._load_state_dict_pre_hooks.clear()
        for name, value in values.items():
            part.register_parameter(name, nn.Parameter(value))


class _OwnGenerator(TorchFunctionMode):
    """Keeps the weights that a checkpoint lacks from being drawn from torch's global generator."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "").endswith(_DRAWS):
            kwargs = {**(kwargs or {}), "generator": torch.Generator()}
        return function(*args, **(kwargs or {}))


def _remove_untrained(model: Any, missing: set[str], name: str) -> None:
    """Take out the parts that the checkpoint has no weights for, so that none passes as a layer."""
    parts, parameters = dict(model.named_modules()), dict(model.named_parameters())
    for key in sorted(missing & parameters.keys()):
        owner = parts.get(key.rpartition("pooler.")[0].rstrip(".")) if "pooler." in key else None
        if owner is not None and "add_pooling_layer" in inspect.signature(type(owner)).parameters:
            owner.pooler = None
        elif "mask" in key.rpartition(".")[2]:  # A mask token, which only pretraining uses.
            parameters[key].data.zero_()
        else:
            raise ValueError(
                f"{name} has no weights for {key!r} of a {type(model).__name__}, so its layers "
                "would be random. Load it with its own class, and pass "
                "make_pipeline(processor, model) as the network."
            )
