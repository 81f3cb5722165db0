"""From scores to advantages. Tensors are [sequences, actions] unless noted; `mask` marks the real actions."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    """With Bessel's correction, as in verl; 0 for fewer than two values."""
    deviations = torch.where(mask, values - masked_mean(values, mask), 0)
    return deviations.square().sum() / (mask.sum() - 1).clamp(min=1)


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """The score ([sequences]) on each sequence's last action, less the KL penalty on every action."""
    is_last = mask.cumsum(1) == mask.sum(1, keepdim=True)
    return torch.where(mask, is_last * scores[:, None] - kl_coef * kl, 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns (Schulman et al., 2016). A masked position is skipped: no time passes there."""
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        next_advantage = torch.where(mask[:, t], delta + gamma * lam * next_advantage, next_advantage)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        advantages[:, t] = next_advantage
    return torch.where(mask, advantages, 0), torch.where(mask, advantages + values, 0)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    scale = torch.rsqrt(masked_variance(values, mask) + 1e-8)
    return torch.where(mask, (values - masked_mean(values, mask)) * scale, 0)


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    return 1 - masked_variance(returns - values, mask) / (masked_variance(returns, mask) + 1e-5)
