"""Find where a language model knows each word's part of speech.

    python -m examples.probe_words --data en_pud-ud-test.conllu

The file is a treebank in CoNLL-U, or JSON lines with the lists `tokens`, `upos` and `deprel`.
"""

import argparse
import re
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

from sklearn_deepkernel import KernelRelevantDimension

CONLLU_FIELDS = {"tokens": 1, "upos": 3, "deprel": 7}


def read_sentences(path):
    """Return a table with a line for each sentence, and a list in each cell."""
    if path.suffix != ".conllu":
        return pd.read_json(path, lines=True)
    sentences = [
        [line.split("\t") for line in re.findall(r"^\d+\t.*", block, re.MULTILINE)]
        for block in path.read_text("utf-8").strip().split("\n\n")
    ]
    return pd.DataFrame(
        {name: [word[field] for word in words] for name, field in CONLLU_FIELDS.items()}
        for words in sentences
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, type=Path, metavar="FILE")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tags", choices=["upos", "deprel"], default="upos")
    parser.add_argument("--sentences", type=int, default=50, help="to fit on, and again to test on")
    args = parser.parse_args(argv)

    seen, new = train_test_split(
        read_sentences(args.data),
        train_size=args.sentences,
        test_size=args.sentences,
        random_state=0,
    )
    analysis = KernelRelevantDimension(args.model).fit(seen["tokens"], seen[args.tags])
    print(analysis.summary())

    error = -analysis.score(new["tokens"], new[args.tags])
    print(f"\nError on the words of {len(new)} other sentences: {error:.1%}")
    words = ["They", "can", "book", "a", "flight", "or", "read", "a", "book", "."]
    (tags,) = analysis.predict([words])
    print(*(f"{word}/{tag}" for word, tag in zip(words, tags, strict=True)))


if __name__ == "__main__":
    main()
