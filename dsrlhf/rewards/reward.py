"""What a reward is, and the weighted sum of several."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from dsrlhf.data.conversations import Conversation, Message, parse_conversation, parse_reply

if TYPE_CHECKING:
    from dsrlhf.data.examples import Prompt


@dataclass(frozen=True)
class Sample:
    prompt: Conversation
    response: str  # without its stop token
    columns: Mapping[str, Any] = field(default_factory=dict)  # of the prompt's row
    turns: Sequence[Message] = ()  # where the response comes from data, which may hold more than one turn's text
    reply_start: str = field(default="", repr=False)  # what the rendered prompt holds of the reply, such as <think>

    @classmethod
    def of(cls, prompt: "Prompt", response: str) -> "Sample":
        return cls(prompt.conversation, response, prompt.columns, reply_start=prompt.reply_start)


def pair_samples(values: dict[str, Any], columns: Collection[str]) -> list[Sample]:
    """The chosen and the rejected response of a preference row."""
    prompt, wanted = parse_conversation(values, "prompt", "user"), {n: values[n] for n in columns if n in values}
    replies = (parse_reply(prompt, values, side) for side in ("chosen", "rejected"))
    return [Sample(prompt, reply[-1]["content"], wanted, reply) for reply in replies]


@dataclass(frozen=True)
class Scores:
    """One entry per sample. A total is NaN only where a judge gave no verdict that can be read."""

    total: list[float]
    components: dict[str, list[float | None]] = field(default_factory=dict)

    def of_rows(self, rows: Sequence[int]) -> "Scores":
        return Scores(
            [self.total[row] for row in rows], {n: [v[row] for row in rows] for n, v in self.components.items()}
        )

    @classmethod
    def joined(cls, shares: Sequence["Scores"]) -> "Scores":
        names = dict.fromkeys(name for share in shares for name in share.components)
        return cls(
            [score for share in shares for score in share.total],
            {n: [v for share in shares for v in share.components.get(n, [None] * len(share.total))] for n in names},
        )


class Reward(Protocol):
    def __call__(self, samples: Sequence[Sample]) -> Scores: ...


@dataclass(frozen=True)
class Thresholded:
    reward: Reward
    threshold: float

    def __call__(self, samples: Sequence[Sample]) -> Scores:
        graded = self.reward(samples)
        passed = [score if math.isnan(score) else float(score >= self.threshold - 1e-9) for score in graded.total]
        return Scores(passed, graded.components | {"graded": list(graded.total)})


@dataclass(frozen=True)
class WeightedSum:
    parts: Mapping[str, tuple[float, Reward]]  # by name: weight and reward
    final_weights: Mapping[str, float] = field(default_factory=dict)  # of those whose weight moves

    def weights(self, progress: float) -> dict[str, float]:
        """`progress` goes from 0 to 1."""
        return {n: w + progress * (self.final_weights.get(n, w) - w) for n, (w, _) in self.parts.items()}

    def __call__(self, samples: Sequence[Sample], progress: float = 0.0) -> Scores:
        components: dict[str, list[float | None]] = {}
        for name, (_, reward) in self.parts.items():
            scores = reward(samples)
            components[name] = list(scores.total)
            components |= {f"{name}/{part}": values for part, values in scores.components.items()}
        return self.weighed(components, progress)

    def weighed(self, components: dict[str, list[float | None]], progress: float) -> Scores:
        terms = ([weight * (v or 0.0) for v in components[name]] for name, weight in self.weights(progress).items())
        return Scores([sum(row) for row in zip(*terms, strict=True)], components)


def ground_truth(columns: Mapping[str, Any]) -> Any:
    """From verl's `reward_model.ground_truth`, or from a column of that name."""
    nested = columns.get("reward_model")
    found = nested.get("ground_truth") if isinstance(nested, dict) else None
    return columns.get("ground_truth") if found is None else found


GROUND_TRUTH_COLUMNS = frozenset({"reward_model", "ground_truth"})
