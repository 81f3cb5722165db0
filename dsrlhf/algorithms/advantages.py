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


def packed_returns(rewards: Tensor, values: Tensor, goes_on: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE's returns for sequences that lie end to end. All are [actions]; `goes_on` is false at each one's last.

    Each round doubles how far ahead an action's sum reaches, so a device needs few calls for it.
    """

    def ahead(row: Tensor, steps: int) -> Tensor:
        return torch.nn.functional.pad(row[steps:], (0, steps))

    advantages, decay = rewards + gamma * goes_on * ahead(values, 1) - values, goes_on * (gamma * lam)
    for reach in (2**power for power in range((len(rewards) - 1).bit_length())):
        advantages, decay = advantages + decay * ahead(advantages, reach), decay * ahead(decay, reach)
    return advantages + values


def grpo(rewards: Tensor, groups: Tensor, mask: Tensor, by_deviation: bool = True) -> Tensor:
    """A response's reward against its group's mean (Shao et al., 2024). `groups` is [sequences], from 0."""
    totals, sizes = rewards.sum(1).double(), groups.bincount()[groups]
    centred = totals - _group_sums(totals, groups) / sizes
    deviations = (_group_sums(centred.square(), groups) / (sizes - 1).clamp(min=1)).sqrt()
    return (centred / (deviations + 1e-6) if by_deviation else centred).to(rewards.dtype)[:, None] * mask


def rloo(rewards: Tensor, groups: Tensor, mask: Tensor) -> Tensor:
    """A response's reward against the mean of the others in its group (Ahmadian et al., 2024)."""
    totals, others = rewards.sum(1).double(), groups.bincount()[groups] - 1
    advantages = torch.where(others > 0, totals - (_group_sums(totals, groups) - totals) / others, 0)
    return advantages.to(rewards.dtype)[:, None] * mask


def _group_sums(values: Tensor, groups: Tensor) -> Tensor:
    """For each sequence, the sum over its group. In fp32, GRPO would blow its rounding error up into an advantage."""
    return groups.bincount(values)[groups]


def discounted_returns(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Whitened, these are the advantages of REINFORCE++ (Hu, 2025)."""
    return gae(rewards, torch.zeros_like(rewards), mask, gamma, lam=1.0)[0]


def overlong_share(lengths: Tensor, limit: int, buffer: int) -> Tensor:
    """[sequences]. DAPO's soft punishment (Yu et al., 2025): from 0, `buffer` tokens before the limit, to 1 there."""
    return ((lengths - (limit - buffer)) / buffer).clamp(0, 1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    scale = torch.rsqrt(masked_variance(values, mask) + 1e-8)
    return torch.where(mask, (values - masked_mean(values, mask)) * scale, 0)


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    return 1 - masked_variance(returns - values, mask) / (masked_variance(returns, mask) + 1e-5)
