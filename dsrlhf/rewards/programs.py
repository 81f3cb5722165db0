"""The parts of a reward that need no model, and the checks that they allow before anything heavy loads."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dsrlhf.config.model_paths import check_model_folder
from dsrlhf.config.reward_sections import Part
from dsrlhf.rewards.function import FunctionReward
from dsrlhf.rewards.reward import Reward, Thresholded, WeightedSum
from dsrlhf.rewards.rules import RuleReward
from dsrlhf.rewards.verdicts import rating_prompt


@dataclass(frozen=True)
class Programs:
    by_key: Mapping[str, RuleReward | FunctionReward] = field(default_factory=dict)

    @classmethod
    def load(cls, parts: Iterable[Part], callables: Mapping[str, Callable[..., Any]] | None = None) -> "Programs":
        """`callables` are a script's functions, by key."""

        def load(part: Part) -> RuleReward | FunctionReward:
            if part.kind == "rule":
                return RuleReward(part)
            given = (callables or {}).get(part.key)
            options = part.options
            return FunctionReward(
                part.value, part.key, options.workers, options.timeout_seconds, given, options.concurrency
            )

        return cls({part.key: load(part) for part in parts if part.is_program})

    def of(self, parts: Iterable[Part]) -> "Programs":
        return Programs({part.key: self.by_key[part.key] for part in parts if part.key in self.by_key})

    @property
    def columns(self) -> frozenset[str]:
        return frozenset[str]().union(*(program.columns for program in self.by_key.values()))

    def check_columns(self, file: object, present: Collection[str]) -> None:
        for program in self.by_key.values():
            program.check_columns(file, present)

    def check_row(self, columns: Mapping[str, Any]) -> None:
        for program in self.by_key.values():
            if isinstance(program, RuleReward):
                program.rule_for(columns)

    def close(self) -> None:
        for program in self.by_key.values():
            if isinstance(program, FunctionReward):
                program.close()


def mix(parts: Collection[Part], rewards: Mapping[str, Reward]) -> WeightedSum:
    """`rewards` are by key."""

    def marked(part: Part) -> Reward:
        threshold = part.options.threshold if part.kind != "model" or part.options.probability else None
        return rewards[part.key] if threshold is None else Thresholded(rewards[part.key], threshold)

    final_weights = {part.name: part.final_weight for part in parts if part.final_weight is not None}
    return WeightedSum({part.name: (part.weight, marked(part)) for part in parts}, final_weights)


def check_parts(parts: Iterable[Part]) -> None:
    """The files that models and judges need."""
    for part in parts:
        if part.loads_weights:
            check_model_folder(part.key, part.value)
        if part.kind == "judge":
            rating_prompt(part)
