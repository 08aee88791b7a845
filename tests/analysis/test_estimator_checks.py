from sklearn.utils.estimator_checks import parametrize_with_checks

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA


@parametrize_with_checks([LayerKernelPCA(), KernelRelevantDimension()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
