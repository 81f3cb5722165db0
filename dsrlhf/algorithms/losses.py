"""Losses per token or per pair. The engine sums them and divides by the global count."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    return -logsigmoid(chosen - rejected)


def distillation_loss(margins: Tensor, teacher_margins: Tensor) -> Tensor:
    """The cross-entropy of the student's probability that the first response wins, against the teacher's.

    It is 0 where the teacher's margin is NaN.
    """
    loss = binary_cross_entropy_with_logits(margins, teacher_margins.nan_to_num().sigmoid(), reduction="none")
    return loss * ~teacher_margins.isnan()


def dpo_rewards(log_probs: Tensor, ref_log_probs: Tensor, beta: float) -> Tensor:
    """Of whole responses. DPO's loss is Bradley-Terry's on these (Rafailov et al., 2023)."""
    return beta * (log_probs - ref_log_probs)


def sequence_sums(values: Tensor, counts: Sequence[int]) -> Tensor:
    """[sequences], from values that lie end to end."""
    return torch.stack([part.sum() for part in values.split(list(counts))])


def aggregation_weights(mask: Tensor, mode: str) -> Tensor:
    """[sequences, actions]. The mean over actions of loss times weight is the loss aggregated by `mode`."""
    lengths = mask.sum(1, keepdim=True)
    per_sequence = lengths.sum() / len(mask)
    weights = {"token-mean": torch.ones(()), "seq-mean-token-sum": per_sequence}
    return mask * (per_sequence / lengths if mode == "seq-mean-token-mean" else weights[mode])


def policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate with the dual clip of Ye et al. (2020), and where the ordinary clip acted."""
    loss, clipped = _surrogate((log_probs - old_log_probs).clamp(-20, 20).exp(), advantages, clip_low, clip_high)
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss), clipped


def gspo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    counts: Sequence[int],
    clip_low: float,
    clip_high: float,
) -> tuple[Tensor, Tensor]:
    """Each token has its sequence's geometric mean ratio, and its own gradient (GSPO-token; Zheng et al., 2025)."""
    lengths = torch.tensor(counts).to(log_probs.device, non_blocking=True)
    means = sequence_sums((log_probs - old_log_probs).detach(), counts) / lengths
    log_ratio = means.repeat_interleave(lengths, output_size=len(log_probs)) + (log_probs - log_probs.detach())
    return _surrogate(log_ratio.clamp(max=10).exp(), advantages, clip_low, clip_high)


def _surrogate(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def importance_weights(log_probs: Tensor, sampler_log_probs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling: each token's probability in the trainer over that in the sampler, up to `cap`."""
    return (log_probs - sampler_log_probs).exp().clamp(max=cap) if cap else torch.ones_like(log_probs)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Half the larger of the plain and the clipped squared error, and where the clip acted."""
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(unclipped, clipped) / 2, clipped > unclipped
