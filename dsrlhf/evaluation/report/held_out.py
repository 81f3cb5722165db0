"""What validation says of a run, which its verdict and its findings both rest on."""

import math
from typing import NamedTuple

from dsrlhf.evaluation import wording
from dsrlhf.evaluation.report.record import Record
from dsrlhf.evaluation.wording import Verdict
from dsrlhf.guard.history import INDEPENDENT

STANDARD_ERRORS = 1.96  # of a 95% interval


class ScoreChange(NamedTuple):
    """Of a held-out score in PPO, from the first validation to the last."""

    name: str
    before: float
    after: float
    margin: float | None  # of the difference, at 95%. Another program's log may not have it

    @property
    def rose(self) -> bool:
        return self.margin is not None and self.after - self.before > self.margin

    @property
    def fell(self) -> bool:
        return self.margin is not None and self.before - self.after > self.margin

    @property
    def reward(self) -> str:
        return "an independent reward" if self.name == INDEPENDENT else "the reward that it trained on"

    def __str__(self) -> str:
        went = f"On held-out prompts, {self.reward} went from {self.before:.3g} to {self.after:.3g}"
        if self.margin is None:
            return f"{went}."
        return f"{went}: {self.after - self.before:+.2g} ± {self.margin:.2g} (95% CI)."


class PairAccuracy(NamedTuple):
    """At the last validation of a reward model or of DPO."""

    share: float
    pairs: int  # 0 if the folder does not say

    @property
    def margin(self) -> float:
        """Of a coin's share, at 95%."""
        return min(STANDARD_ERRORS * 0.5 / math.sqrt(self.pairs), 0.5) if self.pairs else math.inf

    def __str__(self) -> str:
        return f"On {self.pairs} pairs, guessing would get 50% ± {self.margin:.0%} (95% CI)."


def score_change(record: Record, name: str | None = None) -> ScoreChange | None:
    """By default of the independent reward, if the run has one."""
    name = name or (INDEPENDENT if record.ends(INDEPENDENT) else "val/score")
    if not (ends := record.ends(name)):
        return None
    errors = record.ends(f"{name}_stderr")
    return ScoreChange(name, *ends, STANDARD_ERRORS * math.hypot(*errors) if errors else None)


def pair_accuracy(record: Record) -> PairAccuracy | None:
    if not record.ends("val/accuracy"):
        return None
    step, share = record.series("val/accuracy")[-1]
    return PairAccuracy(share, len(record.table("validation", int(step))))


def comparison(record: Record) -> Verdict | None:
    """The verdict of an evaluation against the starting model. It outranks validation."""
    if record.evaluation and record.evaluation[1].comparison:
        return wording.verdict(record.evaluation[1])
    return None


def is_self_judged(record: Record, change: ScoreChange) -> bool:
    """Whether the score comes from a reward model that the policy was trained against."""
    return change.name != INDEPENDENT and record.has_reward_model
