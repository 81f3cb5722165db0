"""The types of an RL step, in the order in which it makes them.

A tensor over actions has a column for each token that the policy chose, in order, and is padded on the right. Tokens
that it did not choose (the prompt, an observation) have no column.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dsrlhf.data.conversations import Message
from dsrlhf.data.examples import Prompt
from dsrlhf.data.tokens import Tokens
from dsrlhf.rewards.reward import Scores
from dsrlhf.rollout.sampler import Completion, FinishReason


@dataclass(frozen=True)
class Observation:
    """What an environment answers to a reply."""

    messages: list[Message]
    ids: list[int]  # all that lies between the reply's last token and the next reply's first


class Env(Protocol):
    """One episode's environment. Only the rank that samples the episode calls it."""

    def reset(self) -> Prompt:
        """The first messages, with their tokens."""

    def step(self, reply: str) -> tuple[Observation | None, float]:
        """The observation, or None if the episode is over; and the reward for this reply."""


@dataclass(frozen=True)
class Turn:
    completion: Completion  # the sampled ids, with the sampler's log-probs
    text: str  # without its stop token
    reward: float  # the environment's
    policy_version: int  # the steps that the sampler's weights had been trained for


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    turns: list[Turn]
    tokens: Tokens  # of the whole episode; the loss mask marks the actions
    messages: list[Message]  # the whole episode
    group: int  # shared by the episodes of one prompt
    sampled_by: int  # a rank

    @property
    def finish_reason(self) -> FinishReason:
        return self.turns[-1].completion.finish_reason

    @property
    def sampler_log_probs(self) -> list[float]:
        """[actions]"""
        return [value for turn in self.turns for value in turn.completion.log_probs]

    @property
    def env_reward(self) -> float:
        return sum(turn.reward for turn in self.turns)


@dataclass(frozen=True)
class Rollout:
    """Scored episodes, known to every rank. Those of one group are neighbours."""

    episodes: list[Episode]
    scores: Scores  # of `reward.*` and the environment together
    steady: Scores | None = None  # the same under fixed weights, where the reward's weights move
    independent: Scores | None = None  # of `reward.validation.*`
    kept: list[int] | None = None  # the rows to train on, under dynamic sampling
    greedy: Scores | None = None  # of each episode's prompt's greedy response, for an estimator that needs them

    @property
    def sequences(self) -> list[Tokens]:
        return [episode.tokens for episode in self.episodes]

    @cached_property
    def groups(self) -> Tensor:
        """[episodes], numbered from 0."""
        numbers: dict[int, int] = {}
        return torch.tensor([numbers.setdefault(episode.group, len(numbers)) for episode in self.episodes])

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @cached_property
    def mask(self) -> Tensor:
        """[episodes, actions]; false on padding."""
        counts = torch.tensor([tokens.loss_count for tokens in self.sequences])
        return torch.arange(int(counts.max())) < counts[:, None]

    @cached_property
    def sampler_log_probs(self) -> Tensor:
        """[episodes, actions]"""
        rows = [torch.tensor(episode.sampler_log_probs) for episode in self.episodes]
        return pad_sequence(rows, batch_first=True)

    @property
    def unfinished(self) -> Tensor:
        """[episodes]; true where the length limit came before a stop."""
        return torch.tensor([episode.finish_reason == "length" for episode in self.episodes])

    def of_rows(self, rows: Sequence[int]) -> "Rollout":
        steady = self.steady.of_rows(rows) if self.steady else None
        independent = self.independent.of_rows(rows) if self.independent else None
        greedy = self.greedy.of_rows(rows) if self.greedy else None
        episodes = [self.episodes[row] for row in rows]
        return Rollout(episodes, self.scores.of_rows(rows), steady, independent, greedy=greedy)

    def followed_by(self, other: "Rollout") -> "Rollout":
        steady = Scores.joined([self.steady, other.steady]) if self.steady and other.steady else None
        greedy = Scores.joined([self.greedy, other.greedy]) if self.greedy and other.greedy else None
        scores = Scores.joined([self.scores, other.scores])
        return Rollout(self.episodes + other.episodes, scores, steady, greedy=greedy)

    def to_train_on(self) -> "Rollout":
        return self if self.kept is None else self.of_rows(self.kept)


class EpisodeSource(Protocol):
    """Both methods are collective."""

    def take_weights(self, version: int) -> None:
        """The actor now has the weights of that step. After a rollback the version goes down."""

    def rollout(self, step: int) -> Rollout:
        """The episodes that this step (from 1) trains on."""


@dataclass(frozen=True)
class LogProbs:
    """[episodes, actions], among the whole vocabulary, at the sampling temperature."""

    sampler: Tensor
    old: Tensor  # under the actor before this step's update
    reference: Tensor
    # [episodes]. Where nothing trains on the reference it scores only a sample, and the others' are 0.
    has_reference: Tensor


@dataclass(frozen=True)
class Experience:
    """All that the actor learns from."""

    rollout: Rollout
    log_probs: LogProbs
    advantages: Tensor  # [episodes, actions]


@dataclass(frozen=True)
class LossInputs:
    """Of one micro-batch. Tensors are [tokens]: its episodes' actions, end to end."""

    log_probs: Tensor  # under the actor as it is now; the only one with a gradient
    old_log_probs: Tensor
    ref_log_probs: Tensor
    advantages: Tensor
    counts: list[int]  # [episodes]; how many of the tokens each has
