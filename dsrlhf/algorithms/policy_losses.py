"""The actor's losses. Tensors are [tokens]: the actions of a micro-batch's responses, end to end.

The settings read `POLICY_LOSSES` before torch is loaded, so this file calls only tensors' own methods.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from dsrlhf.user_code import argument_names

if TYPE_CHECKING:
    from torch import Tensor

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean"]


def policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate with the dual clip of Ye et al. (2020), and where the ordinary clip acted."""
    loss, clipped = _surrogate(_ratio(log_probs, old_log_probs), advantages, clip_low, clip_high)
    return loss.minimum(-advantages * dual_clip).where(advantages < 0, loss), clipped


def gspo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    counts: Sequence[int],
    clip_low: float,
    clip_high: float,
) -> tuple[Tensor, Tensor]:
    """Each token has its sequence's geometric mean ratio, and its own gradient (GSPO-token; Zheng et al., 2025)."""
    means = (log_probs - old_log_probs).detach()
    for response in means.split(list(counts)):
        response.fill_(response.mean())
    log_ratio = means + (log_probs - log_probs.detach())
    return _surrogate(log_ratio.clamp(max=10).exp(), advantages, clip_low, clip_high)


def cispo_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """The clip bounds a token's weight, and so takes no token's gradient away (MiniMax, 2025)."""
    ratio = _ratio(log_probs, old_log_probs).detach()
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * log_probs, weight != ratio


def _ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    return (log_probs - old_log_probs).clamp(-20, 20).exp()


def _surrogate(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return unclipped.maximum(clipped), clipped > unclipped


@dataclass(frozen=True)
class PolicyLoss:
    """A function that returns each token's loss, and where it clipped.

    It gets, by keyword, those that it names of `log_probs`, `old_log_probs`, `ref_log_probs`, `advantages`, `counts`
    (the tokens of each response), `clip_low`, `clip_high` and `dual_clip`.
    """

    function: Callable[..., tuple[Tensor, Tensor]]
    aggregation: Aggregation = "token-mean"  # the default of actor.loss_agg_mode

    @property
    def needs(self) -> list[str]:
        return argument_names(self.function)


POLICY_LOSSES = {
    "vanilla": PolicyLoss(policy_loss),
    "gspo": PolicyLoss(gspo_loss, aggregation="seq-mean-token-mean"),
    "cispo": PolicyLoss(cispo_loss),
}
