"""DeepRBFFeatures in a Pipeline, with a search over its depth and method.

python -m examples.features_pipeline
"""

from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline

from sklearn_deepkernel import DeepRBFFeatures


def main():
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    features = DeepRBFFeatures(n_components=200, dtype="float32", random_state=0)
    pipeline = Pipeline([("features", features), ("classifier", RidgeClassifier(alpha=0.1))])
    grid = {"features__depth": [1, 2], "features__method": ["sampled", "fitted"]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(X, y)
    results = search.cv_results_
    for parameters, score in zip(results["params"], results["mean_test_score"], strict=True):
        print(f"{score:.3f}  {parameters}")
    print(f"Test accuracy: {search.score(X_test, y_test):.3f}")


if __name__ == "__main__":
    main()
