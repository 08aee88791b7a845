"""The mathematics: tensors in, tensors out. Nothing here knows of networks or estimators."""
