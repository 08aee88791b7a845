"""The real tasks, and the seeded choice of the rows to fit, to tune on and to judge."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import resample_poly

PARTS = {"fit": 1200, "test": 1500, "tune": 1000}
SPEECH_PARTS = {"fit": 700, "test": 700, "tune": 400}
SPEECH_RATE = 16_000
TABLES = (
    "reg_airfoil",
    "reg_concrete",
    "reg_abalone",
    "reg_protein",
    "clf_satimage",
    "clf_page_blocks",
)
MOST_TABLE_ROWS = 4500


@dataclass(frozen=True)
class Rows:
    """Raw inputs and their labels, in random order, so that any head of them is a sample."""

    inputs: list[Any]
    y: np.ndarray
    words: np.ndarray | None = None
    """Where a row is a word: its position among all the words of the sentences in `inputs`."""

    @property
    def groups(self) -> np.ndarray | None:
        """The sentence of each word."""
        if self.words is None:
            return None
        return np.repeat(np.arange(len(self.inputs)), list(map(len, self.inputs)))[self.words]


def choose_rows(n_rows: int, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """Return disjoint random rows for each part."""
    order = np.random.default_rng(0).permutation(n_rows)
    return dict(zip(sizes, np.split(order, np.cumsum(list(sizes.values()))), strict=False))


def _split(inputs: Any, y: np.ndarray, sizes: dict[str, int]) -> dict[str, Rows]:
    chosen = choose_rows(len(y), sizes)
    return {part: Rows([inputs[i] for i in rows], y[rows]) for part, rows in chosen.items()}


def _intents(data: Path) -> dict[str, Rows]:
    table = pd.read_csv(data / "tasks" / "banking77.csv.gz")
    return _split(table["text"].tolist(), np.unique(table["label"], return_inverse=True)[1], PARTS)


def _words(data: Path, column: str) -> dict[str, Rows]:
    """Give each part a third of the sentences, and draw its rows from their words."""
    table = pd.read_json(data / "tasks" / "pud_tokens.jsonl.gz", lines=True)
    tags = np.unique(np.concatenate(table[column].tolist()))
    parts = {}
    for part, rows in choose_rows(len(table), dict.fromkeys(PARTS, len(table) // 3)).items():
        sentences = table.iloc[rows]
        y = np.searchsorted(tags, np.concatenate(sentences[column].tolist()))
        words = choose_rows(len(y), {part: PARTS[part]})[part]
        parts[part] = Rows(sentences["tokens"].tolist(), y[words], words)
    return parts


def _pictures(data: Path) -> dict[str, Rows]:
    with np.load(data / "cifar10_bw.npz") as file:
        return _split(file["X_train"], file["y_train"].astype(int), PARTS)


def _clips(data: Path, column: str) -> dict[str, Rows]:
    with np.load(data / "tasks" / "fsdd.npz") as file:
        mu_law = file["audio"].astype(np.float32)
        audio = np.sign(mu_law) * (256 ** (np.abs(mu_law) / 127) - 1) / 255
        clips, rate = np.split(audio, file["offsets"][1:-1]), int(file["rate"])
        clips = [resample_poly(clip, SPEECH_RATE, rate) for clip in clips]
        return _split(clips, file[column].astype(int), SPEECH_PARTS)


def load_task(data: Path, task: str) -> dict[str, Rows]:
    """Return the task's "fit", "tune" and "test" rows."""
    if task == "banking77":
        return _intents(data)
    if task == "cifar":
        return _pictures(data)
    if task in ("upos", "deprel"):
        return _words(data, task)
    return _clips(data, {"digit": "y", "speaker": "speaker"}[task])


def load_table(data: Path, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return X and y to fit, and X and y to judge, of a table's distinct rows in its own units."""
    table = pd.read_csv(data / "tasks" / f"{name}.csv.gz")
    # Copies on both sides of the split would reward a model for remembering them.
    table = table.drop_duplicates(subset=table.columns[:-1])
    X = pd.get_dummies(table.drop(columns="target")).to_numpy(dtype=float)
    y = table["target"].to_numpy(dtype=float if name.startswith("reg") else int)
    n_rows = min(len(table), MOST_TABLE_ROWS)
    n_fit = 2 * n_rows // 3
    fit, test = choose_rows(len(table), {"fit": n_fit, "test": n_rows - n_fit}).values()
    return X[fit], y[fit], X[test], y[test]
