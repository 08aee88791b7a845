"""Pickled states of earlier formats, brought up to today's.

| Format | Written by |
| --- | --- |
| 1 | 0.1.0, whose pickles carry no number |
| 2 | 0.2.0 |
"""

from typing import Any

import numpy as np

from ._models.feeding import Feeder

State = dict[str, Any]

FORMAT = 2


def migrate(state: State) -> State:
    """Return the state in today's format, without its number."""
    state = dict(state)
    stored = state.pop("_format", 1)
    if stored > FORMAT:
        raise ValueError(
            f"This estimator was pickled in format {stored} by a later sklearn-deepkernel. This "
            f"one reads up to format {FORMAT}: upgrade it."
        )
    for step in [_from_format_1][stored - 1 :]:
        step(state)
    return state


def _from_format_1(state: State) -> None:
    _kernels_from_format_1(state)
    if "_levels" in state:
        _deep_features_from_format_1(state)
    if "_taps" in state:
        _start_from_format_1(state)
    if "_plan" in state and "pooling_" in state:
        state["_extractor"] = _extractor_from_format_1(state)


def _kernels_from_format_1(state: State) -> None:
    if "quantile" in state or "quantiles" in state:  # Kernel PCA, or the analysis.
        state.update(kernel="rbf", standardize=False if "quantile" in state else "auto")
    if "best_layer_" in state:
        _analysis_from_format_1(state)
    if "_projection" in state:
        added = {"kernel": "rbf", "column_scales": None, "sparse": False, "anchors_key": None}
        state["_projection"] = state["_projection"] | added


def _analysis_from_format_1(state: State) -> None:
    """It was the paper's analysis alone. What needs the rows' losses cannot be had."""
    errors = state["cv_errors_"]
    lowest = range(len(errors)), errors.argmin(axis=1)
    state.update(
        _model=None,
        whole_kernel_=False,
        best_index_=state["layers_"].index(state["best_layer_"]),
        errors_=errors[lowest],
        errors_se_=state["cv_errors_se_"][lowest],
        standardized_=np.zeros(len(errors), dtype=bool),
    )


def _deep_features_from_format_1(state: State) -> None:
    """Its hidden levels had finite width, so they stay a stack of affine maps."""
    state["_kernel"] = None
    state["_levels"] = [
        [weight @ landmarks[0] if landmarks else weight, bias]
        for weight, bias, *landmarks in state["_levels"]
    ]


def _start_from_format_1(state: State) -> None:
    """It noted no shapes, so its extractor has no plan until it is given rows."""
    head, side, _ = state.pop("_taps")["hidden"]
    call = "@0" if head in ("input", "output") else ""
    state["_head"] = head if side == "input" else None
    state["_extractor"] = {
        "layers": [f"{head}{call}:input" if head else side, "output"],
        "pooling": "flatten",
        "transformers": state.pop("_transformers"),
    }
    for name in ("_casts", "_batch_rows", "_dtype"):
        del state[name]


def _extractor_from_format_1(state: State) -> State:
    plan, widths = state.pop("_plan"), state.pop("_widths")
    layers = [state["best_layer_"]] if "best_layer_" in state else list(plan["layers"])
    shared = ("pooling", "batch_size", "dtype", "device", "train_network")
    # Without a network, "input" left out the entries of a dict that were named like targets.
    unread = ("y", "target", "targets", "sample_weight") if state["module_"] is None else ()
    left_out = [name for name in plan["casts"] if name in unread]
    plan["casts"] = {name: cast for name, cast in plan["casts"].items() if name not in left_out}
    return {name: state[name] for name in shared} | {
        "roles": {"left_out": left_out} if left_out else {},
        "layers": layers,
        "keep_sparse": "_levels" in state,
        "transformers": state.pop("_transformers"),
        "plan": _plan_from_format_1(plan, layers, state.get("module_")),
        "widths": widths,
    }


def _plan_from_format_1(plan: State, names: list[str], module: Any) -> State:
    """It knew one mask, and ran rows as they were padded unless the padding came first."""
    masks = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}
    mask = next((name for name in masks if name in plan["casts"]), None)
    paddings = []
    if mask is not None:
        told = module is not None and mask in Feeder(module, plan["casts"]).fed
        inputs = {name: 1 for name in (mask, *plan["casts"]) if not name.startswith("decoder_")}
        padding = {"name": mask, "kind": "mask", "value": masks[mask], "inputs": inputs}
        paddings.append(padding | {"strip": "leads" if told else "none"})
    layers = {}
    for name in names:
        layer, pooling = dict(plan["layers"][name]), plan["layers"][name]["pooling"]
        is_map = pooling["tokens"] is None and pooling["method"] == "mean"
        layer["pooling"] = pooling | {"grid": pooling["grid"] if is_map else None}
        layer["follows"] = (0, "start", 1) if pooling["masked"] and paddings else None
        layer["hides"] = (0,) if layer.pop("hides_padding") else ()
        layers[name] = layer | {"unplaced": {}, "n_calls": 0}
    random = plan["is_random"]
    return {name: plan[name] for name in ("casts", "dtype", "row_bytes")} | {
        "layers": layers,
        "paddings": paddings,
        "tokens": "",
        "generators": ["torch", "numpy", "python"] if random else [],
        "random": names if random else [],
        "takes_one_row": False,
        "sorts_rows": False,
        "varies": False,
        "row_size": 0,
        "calls": [],
    }
