"""The types of an RL step, in the order in which it makes them.

An action is a token that the policy chose. A tensor over actions has one entry for each, episode after episode, without
padding. Tokens that it did not choose (the prompt, an observation) have none.
"""

from collections import abc
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dsrlhf.data.batching import BatchOrder
from dsrlhf.data.conversations import Message
from dsrlhf.data.examples import Prompt
from dsrlhf.data.image_tokens import without_images
from dsrlhf.data.sequence import Sequence, per_token
from dsrlhf.envs.protocol import CallRecord, Ending, Transcript, Turn
from dsrlhf.rewards.reward import Scores


@dataclass(frozen=True)
class Prompts:
    train: abc.Sequence[Prompt]  # read from the token cache as they are needed
    val: list[Prompt]
    order: BatchOrder
    total_steps: int
    by_source: bool  # whether training has metrics for each source


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    turns: list[Turn]
    # Their loss masks mark the actions. There is one, unless the template rewrites the history between turns.
    sequences: list[Sequence]
    messages: list[Message]  # the whole episode
    finish_reason: Ending
    error: str = ""  # where its environment failed. It then has no score, and may have no turn
    tool_fields: abc.Mapping[str, Any] = field(default_factory=dict)  # what verl's tools have left for the reward
    renormalised: bool = False  # as in `Completion`
    group: int = 0  # shared by the episodes of one prompt
    sampled_by: int = 0  # a rank
    snapshot: bytes | None = None  # of its environment's instance, where a reward reads that
    transcript: Transcript | None = None  # of an agent's

    @property
    def last_turn(self) -> Turn:
        return self.turns[self.transcript.last_turn if self.transcript else -1]

    @property
    def response(self) -> str:
        """The last reply, or the answer that an agent has returned."""
        if self.transcript and self.transcript.answer is not None:
            return self.transcript.answer
        return self.last_turn.text if self.turns else ""

    @property
    def trajectory_lengths(self) -> list[int]:
        """In actions. An agent's sequences need not follow each other in time, so each leads to the score by itself."""
        return [sequence.loss_count for sequence in self.sequences] if self.transcript else [self.action_count]

    @property
    def actions(self) -> list[int]:
        return [token for sequence in self.sequences for token in sequence.ids[sequence.loss_mask].tolist()]

    @property
    def ids_after_prompt(self) -> list[int]:
        """The replies and the observations between them, but for images."""
        last = self.sequences[self.transcript.last_sequence if self.transcript else -1]
        return without_images(last.ids[last.loss_mask.argmax() if self.transcript else len(self.prompt.tokens) :])

    @property
    def calls(self) -> list[CallRecord]:
        return [record for turn in self.turns for record in turn.calls]

    @property
    def action_count(self) -> int:
        return sum(turn.length for turn in self.turns)

    @property
    def env_reward(self) -> float:
        return sum(turn.reward for turn in self.turns)


@dataclass(frozen=True)
class Rows:
    """Actions as a table: the form that advantage estimators take, users' own too."""

    lengths: Tensor  # [rows]

    @cached_property
    def mask(self) -> Tensor:
        """Where `padded` puts the actions."""
        return torch.arange(int(self.lengths.max())) < self.lengths[:, None]

    @property
    def last_actions(self) -> Tensor:
        return self.lengths.cumsum(0) - 1

    def padded(self, values: Tensor) -> Tensor:
        """[rows, most actions], from [actions]."""
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask, values)


@dataclass(frozen=True)
class Rollout:
    """Scored episodes, known to every rank. Those of one group are neighbours."""

    episodes: list[Episode]
    scores: Scores  # of `reward.*` and the environment together
    steady: Scores | None = None  # the same under fixed weights, where the reward's weights move
    independent: Scores | None = None  # of `reward.validation.*`
    kept: list[int] | None = None  # the rows to train on, under dynamic sampling
    greedy: Scores | None = None  # of each episode's prompt's greedy response, for an estimator that needs them
    failed: list[Episode] = field(default_factory=list)  # those that are left out, as their environment failed
    policy_version: int = 0  # of the weights that now train on it
    accepted: Tensor | None = None  # [actions]; under algorithm.skip_rejected, those that count

    @property
    def sequences(self) -> list[Sequence]:
        """For a model that chooses its own experts."""
        return [each if each.routing is None else replace(each, routing=None) for each in self.as_sampled]

    @property
    def as_sampled(self) -> list[Sequence]:
        """For the actor: with the sampler's experts, where those are replayed."""
        return [sequence for episode in self.episodes for sequence in episode.sequences]

    @cached_property
    def groups(self) -> Tensor:
        """[episodes], numbered from 0."""
        numbers: dict[int, int] = {}
        return torch.tensor([numbers.setdefault(episode.group, len(numbers)) for episode in self.episodes])

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @cached_property
    def lengths(self) -> Tensor:
        """[episodes], in actions."""
        return torch.tensor([episode.action_count for episode in self.episodes])

    @property
    def unfinished(self) -> Tensor:
        """[episodes]; true where a length limit came before a stop."""
        return torch.tensor([episode.finish_reason in ("length", "max_length") for episode in self.episodes])

    @property
    def counted(self) -> Tensor:
        """[actions]; true for those that count in the advantages and for the critic."""
        return torch.ones(int(self.lengths.sum()), dtype=torch.bool) if self.accepted is None else self.accepted

    @property
    def staleness(self) -> int:
        """By how many steps the weights that sampled its oldest token lag behind those that now train on it."""
        return self.policy_version - int(self.per_token("policy_versions").min())

    @property
    def fresh(self) -> Tensor:
        """[actions]; true for those that were sampled by the weights that now train on them."""
        return self.per_token("policy_versions") == self.policy_version

    def per_token(self, name: str) -> Tensor:
        """[actions], of a value that the sampler has left on the sequences."""
        return per_token(self.as_sampled, name)

    def for_actions(self, values: Tensor) -> Tensor:
        """[actions], from [episodes]."""
        return values.repeat_interleave(self.lengths)

    def sums(self, values: Tensor) -> Tensor:
        """[episodes], from [actions]. They are summed in fp64."""
        return self.for_actions(torch.arange(len(self.episodes))).bincount(values.double())

    @cached_property
    def by_episode(self) -> Rows:
        return Rows(self.lengths)

    @cached_property
    def by_trajectory(self) -> Rows:
        """For whatever looks ahead in time."""
        return Rows(torch.tensor([length for episode in self.episodes for length in episode.trajectory_lengths]))

    def of_rows(self, rows: list[int]) -> "Rollout":
        steady = self.steady.of_rows(rows) if self.steady else None
        independent = self.independent.of_rows(rows) if self.independent else None
        greedy = self.greedy.of_rows(rows) if self.greedy else None
        episodes = [self.episodes[row] for row in rows]
        return Rollout(
            episodes,
            self.scores.of_rows(rows),
            steady,
            independent,
            greedy=greedy,
            failed=self.failed,
            policy_version=self.policy_version,
        )

    def followed_by(self, other: "Rollout") -> "Rollout":
        steady = Scores.joined([self.steady, other.steady]) if self.steady and other.steady else None
        greedy = Scores.joined([self.greedy, other.greedy]) if self.greedy and other.greedy else None
        scores = Scores.joined([self.scores, other.scores])
        failed = [*self.failed, *other.failed]
        return Rollout(self.episodes + other.episodes, scores, steady, greedy=greedy, failed=failed)

    def to_train_on(self) -> "Rollout":
        return self if self.kept is None else self.of_rows(self.kept)


@dataclass(frozen=True)
class LogProbs:
    """[actions], among the whole vocabulary, at the sampling temperature."""

    sampler: Tensor
    old: Tensor | None  # under the actor before this step's update. None until then, if the update computes them
    reference: Tensor
    # [episodes]. Where nothing trains on the reference it scores only a sample, if any, and the others' are 0.
    has_reference: Tensor
    teacher: Tensor | None = None

    @property
    def policy(self) -> Tensor:
        """The best that are known of the policy before the update."""
        return self.sampler if self.old is None else self.old

    @property
    def gap(self) -> Tensor:
        """The log of the actor's probability over the sampler's."""
        assert self.old is not None
        return self.old - self.sampler


@dataclass(frozen=True)
class Experience:
    """All that the actor learns from."""

    rollout: Rollout
    log_probs: LogProbs
    advantages: Tensor  # [actions]


@dataclass(frozen=True)
class LossInputs:
    """Of one micro-batch. Tensors are [tokens]: its sequences' actions, end to end."""

    log_probs: Tensor  # under the actor as it is now; the only one with a gradient
    old_log_probs: Tensor
    ref_log_probs: Tensor
    advantages: Tensor
    counts: list[int]  # [sequences]; how many of the tokens each has
