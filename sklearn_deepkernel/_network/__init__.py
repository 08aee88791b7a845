"""Networks and users' inputs in, matrices of activations out."""

from .arrays import to_numpy, to_tensor
from .mixin import NetworkMixin, Reading
from .unwrapping import ends_in_skorch_net, unwrap

__all__ = ["NetworkMixin", "Reading", "ends_in_skorch_net", "to_numpy", "to_tensor", "unwrap"]
