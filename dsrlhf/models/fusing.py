"""torch.compile for the few functions that pass over a large tensor several times."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from dsrlhf.errors import first_line


def is_worth_fusing(tensor: Tensor) -> bool:
    """A GPU's fast products make such passes count. Compiling takes seconds, which a small vocabulary never repays."""
    return tensor.is_cuda and tensor.dtype == torch.bfloat16 and tensor.shape[-1] >= 2**14


def fused_on_gpus(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It must leave its arguments as they are. The first decides whether it is compiled."""
    chosen: list[Callable[..., Tensor]] = []

    @wraps(function)
    def call(first: Tensor, *more: Any) -> Tensor:
        if not is_worth_fusing(first):
            return function(first, *more)
        if not chosen:
            chosen.append(torch.compile(function, dynamic=True))
        try:
            return chosen[0](first, *more)
        except RuntimeError as error:
            if chosen[0] is function or isinstance(error, torch.OutOfMemoryError):
                raise
            # Triton needs a C compiler and Python's headers, which many images lack.
            warnings.warn(f"Log-probs run unfused, as torch.compile failed: {first_line(error)}", stacklevel=1)
            chosen[0] = function
        return function(first, *more)

    return call
