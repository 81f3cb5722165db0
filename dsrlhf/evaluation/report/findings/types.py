"""Signs, the problems that they point to, and the findings made of them."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple


class Impact(IntEnum):
    """The gravest comes first."""

    ENDED = auto()
    HARM = auto()
    ROLLED_BACK = auto()
    LEARNING = auto()
    UNCHECKED = auto()
    TIME = auto()

    @property
    def label(self) -> str:
        return {
            Impact.ENDED: "ended the run",
            Impact.HARM: "harms the model",
            Impact.ROLLED_BACK: "cost a rollback",
            Impact.LEARNING: "limits learning",
            Impact.UNCHECKED: "needs a check",
            Impact.TIME: "costs time",
        }[self]


class Problem(Enum):
    """The value is its title. Of two with the same impact the earlier leads, so causes come before their effects."""

    FAILURE = "An error ended the run"
    NOT_FINITE = "A loss, gradient or metric was not finite"
    HACKING = "Signs of reward hacking"
    HIGH_KL = "KL went over its limit"
    CRITIC_DIVERGED = "The critic diverged"
    COLLAPSE = "The score collapsed"
    OVERFITTING = "Signs of overfitting"
    PAST_BEST = "The model is past its best"
    WORSE = "The model got worse on held-out data"
    SOURCE_FELL = "A source got worse while the mean improved"
    PREFERS_LONGER = "The reward model prefers long replies"
    CUT_OFF = "Many responses hit the length limit"
    EQUAL_SCORES = "Responses score alike, which teaches nothing"
    LOW_SCORE = "The score is low"
    UNREADABLE_VERDICTS = "Many of the judge's verdicts cannot be read"
    LOGPROB_GAP = "The sampler's log-probs are far from the trainer's"
    POOR_CRITIC = "The critic does not predict returns"
    OVERSHOOT = "Updates overshoot"
    LARGE_ADVANTAGES = "The advantages are on a large scale"
    ALIKE = "The responses have become alike"
    TIGHT_KL = "The KL coefficient may hold the policy back"
    HARDLY_MOVED = "The policy hardly moved"
    NO_GAIN = "No clear gain"
    NO_HELD_OUT = "No held-out data"
    SELF_JUDGED = "Only the reward model vouches for the gain"
    LENGTH_DECIDES = "The score follows the length"
    WIDE_SCORES = "The scores are widely spread"
    NO_EVALUATION = "An evaluation failed"
    DAMAGED_CHECKPOINT = "A checkpoint was damaged"
    GUARD = "The guard acted"
    OUT_OF_MEMORY = "The run ran out of memory"
    SLOW_VALIDATION = "Validation takes much of the time"
    SLOW_EVALUATION = "Evaluation takes much of the time"
    SLOW_SAVING = "Saving takes much of the time"
    LOW_MFU = "Updates use little of the device"


class Sign(NamedTuple):
    problem: Problem
    impact: Impact
    evidence: str  # with its figures


class Change(NamedTuple):
    """It reads as: verb, key, how."""

    verb: str
    key: str
    how: str = ""
    now: str | None = None  # None if the folder has no config.yaml


class Finding(NamedTuple):
    stage: str
    problem: Problem
    impact: Impact
    evidence: list[str]
    changes: list[Change]  # alternatives, the likeliest first

    @property
    def title(self) -> str:
        return str(self.problem.value)
