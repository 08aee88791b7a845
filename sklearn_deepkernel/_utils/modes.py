"""The one guard against the modes of torch that a caller may have turned on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def default_modes() -> Iterator[None]:
    """Turn off autocast, inference mode and gradients, in this thread alone.

    It decorates each public method that computes. Autocast would round products to half precision,
    and tensors made in inference mode could never be trained.
    """
    accelerator = torch.accelerator.current_accelerator()
    with ExitStack() as stack:
        for device in ("cpu", *([accelerator.type] if accelerator else [])):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield
