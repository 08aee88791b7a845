from sklearn.utils.estimator_checks import parametrize_with_checks

from sklearn_deepkernel import (
    KernelRelevantDimension,
    LayerKernelClassifier,
    LayerKernelPCA,
    LayerKernelRegressor,
)


@parametrize_with_checks([LayerKernelPCA(), KernelRelevantDimension()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@parametrize_with_checks([LayerKernelClassifier(), LayerKernelRegressor()])
def test_the_predictors_follow_scikit_learn(estimator, check):
    check(estimator)
