"""deep_kernel in a support vector machine, with and without tempering.

python -m examples.deep_kernel_svc
"""

from functools import partial

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from sklearn_deepkernel import deep_kernel


def main():
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, train_size=0.5, stratify=y, random_state=0)
    print("| Depth | Default tempering | `tempering=0` |\n| ---: | ---: | ---: |")
    for depth in (1, 2, 4, 8):
        scores = []
        for tempering in ("auto", 0):
            kernel = partial(deep_kernel, landmarks=X[:200], depth=depth, tempering=tempering)
            scores.append(SVC(kernel=kernel, C=10).fit(X, y).score(X_test, y_test))
        print(f"| {depth} | {100 * scores[0]:.1f} | {100 * scores[1]:.1f} |")


if __name__ == "__main__":
    main()
