"""Choose a pretrained model for a text classification task, and ship it.

    python -m examples.choose_text_model --data banking77.csv

The file has a header, the text in its first column, and the label in its last.
"""

import argparse
from pathlib import Path

import joblib
import pandas as pd
from sklearn.model_selection import train_test_split

from sklearn_deepkernel import ComparisonDisplay, NetworkComparison

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "google-t5/t5-small",
]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, metavar="FILE.csv")
    parser.add_argument("--models", nargs="+", default=MODELS, help="names or folders")
    parser.add_argument("--rows", type=int, default=1000, help="to fit on, and again to test on")
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args(argv)

    table = pd.read_csv(args.data)
    texts, new_texts, labels, new_labels = train_test_split(
        table.iloc[:, 0],
        table.iloc[:, -1],
        train_size=args.rows,
        test_size=args.rows,
        random_state=0,
    )
    comparison = NetworkComparison(args.models).fit(texts, labels)
    print(comparison.summary())
    args.output.mkdir(parents=True, exist_ok=True)
    ComparisonDisplay.from_estimator(comparison).figure_.savefig(args.output / "comparison.png")

    # The file holds the tokenizer and the weights that the model needs, so it loads offline.
    path = args.output / "text_model.joblib"
    joblib.dump(comparison.best_estimator_, path)
    model = joblib.load(path)
    error = 1 - model.score(new_texts, new_labels)
    print(f"\n{path} has {path.stat().st_size / 1e6:.0f} MB.")
    print(f"Its error on {len(new_texts):,} other rows is {error:.1%}.")
    return comparison


if __name__ == "__main__":
    main()
