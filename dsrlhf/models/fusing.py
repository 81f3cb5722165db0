"""torch.compile for the few functions that pass over a large tensor several times."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from dsrlhf.errors import described, is_out_of_memory

_RECOMPILE_LIMIT = 64  # of one function: by width, dtype and grad mode. Past torch's own 8, it would run unfused


class Compiled:
    """A function that leaves its arguments as they are. Should compiling fail, it warns and runs as it is."""

    def __init__(self, function: Callable[..., Any], dynamic: bool) -> None:
        self._function = function
        self._dynamic = dynamic
        self._compiled: Callable[..., Any] | None = None
        self.failure = ""

    def __call__(self, *args: Any) -> Any:
        if self.failure:
            return self._function(*args)
        # Each thread has its own settings, and the sampler's thread and autograd's call this too.
        if torch.compiler.config.recompile_limit < _RECOMPILE_LIMIT:
            torch.compiler.config.recompile_limit = _RECOMPILE_LIMIT
        if self._compiled is None:
            self._compiled = torch.compile(self._function, dynamic=self._dynamic)
        try:
            return self._compiled(*args)
        except Exception as error:  # Triton needs a C compiler and Python's headers, which many images lack
            if is_out_of_memory(error):
                raise
            failure = described(getattr(error, "inner_exception", error))  # Dynamo's first line names only its backend
        result = self._function(*args)  # raises if the compiler was not at fault
        self.failure = failure
        warnings.warn(f"Some operations run unfused, as torch.compile failed: {failure}", stacklevel=1)
        return result


def kernel(function: Callable[..., Any]) -> Compiled:
    """For tensors without a gradient. It is compiled for each width; see `any_rows`."""
    return Compiled(function, dynamic=False)


def any_rows(tensor: Tensor) -> Tensor:
    """For a kernel's argument whose first dimension changes from call to call, so that this does not recompile it.

    torch documents `maybe_mark_dynamic`, but has it only in a private module.
    """
    rows = tensor.detach().contiguous()
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return rows


def is_worth_fusing(tensor: Tensor) -> bool:
    """Only beside a GPU's fast matmuls do such passes matter. A small vocabulary never repays the compile time."""
    return tensor.is_cuda and tensor.dtype == torch.bfloat16 and tensor.shape[-1] >= 2**14


def fused_on_gpus(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The first argument decides whether it is compiled."""
    compiled = Compiled(function, dynamic=True)

    @wraps(function)
    def call(first: Tensor, *more: Any) -> Tensor:
        result: Tensor = compiled(first, *more) if is_worth_fusing(first) else function(first, *more)
        return result

    return call
