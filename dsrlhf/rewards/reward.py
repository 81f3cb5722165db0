"""What a reward is, and the weighted sum of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from dsrlhf.data.conversations import Conversation


@dataclass(frozen=True)
class Sample:
    prompt: Conversation
    response: str  # without its stop token
    columns: Mapping[str, Any] = field(default_factory=dict)  # of the prompt's row


@dataclass(frozen=True)
class Scores:
    """One entry per sample."""

    total: list[float]
    components: dict[str, list[float | None]] = field(default_factory=dict)


class Reward(Protocol):
    def __call__(self, samples: Sequence[Sample]) -> Scores: ...


@dataclass(frozen=True)
class WeightedSum:
    parts: Mapping[str, tuple[float, Reward]]  # by name: weight and reward

    def __call__(self, samples: Sequence[Sample]) -> Scores:
        total = [0.0] * len(samples)
        components: dict[str, list[float | None]] = {}
        for name, (weight, reward) in self.parts.items():
            scores = reward(samples)
            total = [so_far + weight * score for so_far, score in zip(total, scores.total, strict=True)]
            components[name] = list(scores.total)
            components |= {f"{name}/{part}": values for part, values in scores.components.items()}
        return Scores(total, components)


def ground_truth(columns: Mapping[str, Any]) -> Any:
    """From verl's `reward_model.ground_truth`, or from a column of that name."""
    nested = columns.get("reward_model")
    found = nested.get("ground_truth") if isinstance(nested, dict) else None
    return columns.get("ground_truth") if found is None else found


GROUND_TRUTH_COLUMNS = frozenset({"reward_model", "ground_truth"})
