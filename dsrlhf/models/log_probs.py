"""Log-probs and entropies of chosen tokens, without ever holding the logits of a whole micro-batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Logits per chunk: 512 MiB of fp32 on a GPU, 128 MiB on a CPU.
CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**25}


@dataclass(frozen=True)
class HeadQuery:
    targets: Tensor  # [tokens]
    temperature: float = 1.0
    with_entropy: bool = False
    scale: float = 1.0  # the model's own factor on its logits
    cap: float | None = None  # the model's own soft bound on them


def chunked_log_probs(hidden: Tensor, weight: Tensor, bias: Tensor | None, query: HeadQuery) -> Tensor:
    """[2, tokens] in fp32: each target's log-prob, and the entropy at its position (0 unless asked for)."""
    result: Tensor = _ChunkedLogProbs.apply(hidden, weight, bias, query)
    return result


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = max(1, CHUNK_ELEMENTS["cpu" if hidden.is_cpu else "cuda"] // len(weight))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _distribution(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, query: HeadQuery
) -> tuple[Tensor, Tensor | None]:
    """Log-probs, [rows, vocabulary], and under a cap the tanh whose slope the backward pass needs."""
    logits = (hidden @ weight.T if bias is None else torch.addmm(bias, hidden, weight.T)).float()
    if query.cap is not None:
        squashed = logits.mul_(query.scale / query.cap).tanh_()
        return (squashed * (query.cap / query.temperature)).log_softmax(-1), squashed
    if query.scale != query.temperature:
        logits.mul_(query.scale / query.temperature)
    return logits.log_softmax(-1), None


class _ChunkedLogProbs(torch.autograd.Function):
    """Keeps the last chunk's distribution for the backward pass, and recomputes the others there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, query: HeadQuery) -> Tensor:
        result = hidden.new_zeros(2, len(hidden), dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            ctx.last = None  # frees the previous chunk before the next is made
            ctx.last = _distribution(hidden[rows], weight, bias, query)
            result[0, rows] = ctx.last[0].gather(1, query.targets[rows, None])[:, 0]
            if query.with_entropy:
                result[1, rows] = -ctx.last[0].exp().mul_(ctx.last[0]).sum(1)
        # Saving the parameter itself, not a view of it, lets ZeRO-3 free it until the backward pass.
        ctx.save_for_backward(hidden, weight, bias, result[1].clone())
        ctx.query = query
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, entropy = ctx.saved_tensors
        query: HeadQuery = ctx.query
        by_log_prob, by_entropy = grads[0][:, :, None]  # [tokens, 1] each
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in reversed(_chunks(hidden, weight)):
            log_probs, squashed = ctx.last or _distribution(hidden[rows], weight, bias, query)
            ctx.last = None
            # d log p(target) / d logit = onehot - p, and d entropy / d logit = -p (log p + entropy).
            grad = log_probs.exp()
            if query.with_entropy:
                grad.mul_(log_probs.add_(entropy[rows, None]).mul_(-by_entropy[rows]).sub_(by_log_prob[rows]))
            else:
                grad.mul_(-by_log_prob[rows])
            grad.scatter_add_(1, query.targets[rows, None], by_log_prob[rows])
            if squashed is not None:
                grad.mul_(1 - squashed.square_())
            if query.scale != query.temperature:
                grad.mul_(query.scale / query.temperature)
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(hidden.dtype)
            hidden_grad[rows] = grad @ weight
            if weight_grad is not None:
                weight_grad += grad.T @ hidden[rows]
        return hidden_grad, weight_grad, bias_grad, None
