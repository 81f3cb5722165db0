"""`python -m dsrlhf` with PyTorch's profiler on one step, whose metrics then have the share of each kind of operation.

That is step 2, or $PROFILED_STEP.
"""

import os
import re
import time
from collections import defaultdict
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import DeviceType, ProfilerActivity

from dsrlhf.cli.main import main
from dsrlhf.run.run import Run

STEP, ON_GPU = int(os.environ.get("PROFILED_STEP", 2)), torch.cuda.is_available() and bool(torch.version.cuda)
# The first pattern that a name matches gives its kind.
_KERNELS = {
    "flash|sdpa": "attention",
    "nvjet|gemm|splitK": "matrix products",
    "triton": "fused kernels",
    "": "other kernels",
}
_OPERATIONS = {
    r"aten::(mm|addmm_?|bmm)$": "matrix products",
    "attention": "attention",
    "aten::": "other operations",
    "": "Python",
}

_end_step, _started = Run.end_step, list[float]()
_profiler: Any = torch.profiler.profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU])


def seconds_by_name() -> dict[str, float]:
    if not ON_GPU:
        return {event.key: event.self_cpu_time_total / 1e6 for event in _profiler.key_averages()}
    seconds = defaultdict[str, float](float)
    for event in _profiler.profiler.kineto_results.events():  # `key_averages` would take minutes
        if event.device_type() == DeviceType.CUDA:
            seconds[event.name()] += event.duration_ns() / 1e9
    return seconds


def shares_of(total: float) -> dict[str, float]:
    kinds, shares = _KERNELS if ON_GPU else _OPERATIONS, defaultdict[str, float](float)
    for name, seconds in seconds_by_name().items():
        shares[next(kind for pattern, kind in kinds.items() if re.search(pattern, name))] += seconds / total
    shares["waiting for the host" if ON_GPU else "Python"] += 1 - sum(shares.values())
    return shares


def end_step(run: Run, step: int, *more: Any) -> None:
    if step == STEP:
        total = time.monotonic() - _started[0]
        _profiler.stop()
        run.record({f"profile/{kind}": share for kind, share in shares_of(total).items()})
    _end_step(run, step, *more)
    if step == STEP - 1:
        _profiler.start()
        _started.append(time.monotonic())


if __name__ == "__main__":
    with patch.object(Run, "end_step", end_step):
        main()
