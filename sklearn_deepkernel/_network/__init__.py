"""Networks and users' inputs in, matrices of activations out.

In fit, a network is unwrapped and copied (`snapshots`), and tried on two rows (`survey`) to
make a plan (`plans`). A `Reader` then follows that plan over the batches of X (`sources`).
"""

from .copies import eval_copy
from .feeding import Feeder
from .listing import list_layers
from .mixin import NetworkMixin, Reading
from .names import select_modules
from .parameters import NetworkParameters, resolve_device, resolve_dtype
from .randomness import OwnRandomness
from .sources import (
    check_distinct_rows,
    check_fixed_order,
    count_rows,
    gather,
    keeps_order,
    open_source,
)
from .survey import Survey
from .unwrapping import ends_in_skorch_net, preprocess, unwrap

__all__ = [
    "Feeder",
    "NetworkMixin",
    "NetworkParameters",
    "OwnRandomness",
    "Reading",
    "Survey",
    "check_distinct_rows",
    "check_fixed_order",
    "count_rows",
    "ends_in_skorch_net",
    "eval_copy",
    "gather",
    "keeps_order",
    "list_layers",
    "open_source",
    "preprocess",
    "resolve_device",
    "resolve_dtype",
    "select_modules",
    "unwrap",
]
