"""The steps of kernel PCA and of the layer-wise analysis, between estimator and mathematics."""
