"""The matrix products of a step that no correct method can avoid, counted from the model's config."""

from typing import Any, NamedTuple


class Work(NamedTuple):
    """Of one step. Sequences that have the same prompt share it, and nothing else."""

    prompts: list[int]  # the tokens of each distinct one
    copies: int  # sequences for each
    tokens: float  # of all sequences, with every copy of a prompt
    loss_tokens: float  # that need logits


class Passes(NamedTuple):
    """How many times the step's tokens must go through a model. A scalar head is too small to count."""

    sampling: float = 0  # or the reference's, which also needs logits
    scoring: float = 0
    policy_updates: float = 0
    scorer_updates: float = 0


def floor_flops(config: Any, lora_rank: int, work: Work, passes: Passes) -> float:
    """Outside an update an adapter can be merged. In one, frozen weights need no gradient of their own."""
    width, inner, blocks = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    keys = width * config.num_key_value_heads // config.num_attention_heads
    layers = [(width, width)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
    weights = blocks * sum(rows * columns for rows, columns in layers)
    adapter = blocks * lora_rank * sum(map(sum, layers))

    of_prompts = sum(work.prompts)
    own = work.tokens / work.copies / len(work.prompts) - of_prompts / len(work.prompts)  # of a sequence, on average
    tokens = of_prompts + own * work.copies * len(work.prompts)
    pairs = sum(prompt**2 / 2 + work.copies * own * (prompt + own / 2) for prompt in work.prompts)
    attention = 4 * blocks * width * pairs
    head = 2 * width * config.vocab_size * work.loss_tokens

    forward = 2 * weights * tokens + attention
    update = (4 * weights + 6 * adapter) * tokens + 3 * attention
    return float(
        passes.sampling * (forward + head)
        + passes.scoring * forward
        + passes.policy_updates * (update + 2 * head)
        + passes.scorer_updates * update
    )


def tower_flops(config: Any) -> float:
    """Of one image through a frozen vision transformer."""
    width, patches = config.hidden_size, (config.image_size // config.patch_size) ** 2
    weights = 4 * width**2 + 2 * width * config.intermediate_size
    return float(config.num_hidden_layers * patches * (2 * weights + 4 * width * patches))
