"""Corrections for a sampler whose probabilities are not the trainer's.

Tensors are [tokens]: the actions of several responses, end to end. `counts` says how many each response has, and
`log_ratio` is the trainer's log-prob less the sampler's.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_LARGEST_LOG = 20.0
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "seq_sum": torch.sum,
    "seq_mean": torch.mean,
    "seq_max": torch.max,
}


def importance_ratios(log_ratio: Tensor, counts: Sequence[int], level: str) -> Tensor:
    """Each token's own or, at the `sequence` level, the product over its response."""
    if level == "sequence":
        log_ratio = _over_responses(log_ratio, counts, "seq_sum")
    return log_ratio.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()


def bounded_weights(ratios: Tensor, cap: float, floor: float | None) -> Tensor:
    """Truncated at `cap`. With a `floor`, a ratio outside the two gives 0 instead (IcePop; Ling Team, 2025)."""
    if floor is None:
        return ratios.clamp(max=cap)
    return ratios.where((ratios >= floor) & (ratios <= cap), 0)


def within_bounds(log_ratio: Tensor, counts: Sequence[int], statistic: str, low: float, high: float) -> Tensor:
    """`statistic` is a scope and an estimator of the KL, as in `seq_mean_k1`.

    The bounds on k1 are on its exponential, the sampler's probability over the trainer's.
    """
    scope, _, estimator = statistic.rpartition("_")
    log_ratio = log_ratio.clamp(-_LARGEST_LOG, _LARGEST_LOG)
    estimates = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": log_ratio.expm1() - log_ratio}
    values = estimates[estimator]
    if scope != "token":
        values = _over_responses(values, counts, scope)
    if estimator != "k1":
        return values <= high
    return (values.exp() >= low) & (values.exp() <= high)


def _over_responses(values: Tensor, counts: Sequence[int], scope: str) -> Tensor:
    responses = values.split(list(counts))
    return torch.cat([_REDUCTIONS[scope](response).expand(len(response)) for response in responses])
