"""Responses with their scores, and how they are logged and shown."""

import math
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrlhf.rewards.hacking import hacking_signals
from dsrlhf.rewards.reward import Sample, Scores
from dsrlhf.rollout.rollout import Rollout
from dsrlhf.runs.console import Console


def score_metrics(scores: Tensor) -> dict[str, float]:
    spread = {"mean": scores.mean(), "std": scores.std(correction=0), "min": scores.min(), "max": scores.max()}
    return {f"critic/score/{name}": value.item() for name, value in spread.items()}


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    samples: list[Sample]
    scores: Scores
    independent: Scores | None = None
    steady: Scores | None = None  # under fixed weights, where the reward's weights move
    kept: list[int] | None = None  # the rows to train on, under dynamic sampling

    def followed_by(self, other: "Scored") -> "Scored":
        steady = Scores.joined([self.steady, other.steady]) if self.steady and other.steady else None
        rollout, scores = self.rollout.followed_by(other.rollout), Scores.joined([self.scores, other.scores])
        return Scored(rollout, self.samples + other.samples, scores, steady=steady)

    def rated(self) -> "Scored | None":
        """Without the responses for which a judge gave no verdict that can be read. None if that is all of them."""
        totals = np.add(self.scores.total, self.independent.total if self.independent else 0)
        if not (rows := np.flatnonzero(~np.isnan(totals)).tolist()) or len(rows) == len(totals):
            return self if rows else None
        independent, steady = (scores and scores.of_rows(rows) for scores in (self.independent, self.steady))
        samples = [self.samples[row] for row in rows]
        return Scored(self.rollout.of_rows(rows), samples, self.scores.of_rows(rows), independent, steady)

    def to_train_on(self) -> tuple[Rollout, Tensor]:
        """With its scores, [responses]."""
        scores = torch.tensor(self.scores.total)
        return (self.rollout, scores) if self.kept is None else (self.rollout.of_rows(self.kept), scores[self.kept])

    def rows(self) -> list[dict[str, Any]]:
        kept = set(self.kept or ())
        return [
            {
                "group": self.rollout.group_ids[index],
                "prompt": sample.prompt.last_user_text,
                "response": sample.response,
                "finish_reason": self.rollout.finish_reasons[index],
                "score": self.scores.total[index],
                **{f"reward/{name}": values[index] for name, values in self.scores.components.items()},
                **({"independent": self.independent.total[index]} if self.independent else {}),
                **({"kept": index in kept} if kept else {}),
            }
            for index, sample in enumerate(self.samples)
        ]

    def component_means(self, prefix: str = "") -> dict[str, float]:
        return {
            f"{prefix}reward/{name}": fmean(value for value in values if value is not None)
            for name, values in self.scores.components.items()
            if any(value is not None for value in values)
        }

    def training_metrics(self) -> dict[str, float]:
        rollout = self.rollout
        prompts = [prompt.tokens.ids.tolist() for prompt in rollout.prompts]
        responses = [
            rollout.response_ids(index)[: -1 if reason == "stop" else None]
            for index, reason in enumerate(rollout.finish_reasons)
        ]
        signals = hacking_signals(prompts, responses, self.scores.total)
        signals |= {"rollout/prompts": len(set(rollout.group_ids))} | score_metrics(torch.tensor(self.scores.total))
        if self.steady:
            signals |= {"steady_score/mean": fmean(self.steady.total), "steady_score/std": pstdev(self.steady.total)}
            signals |= self._standard_error("steady_score/stderr", self.steady)
        return self.component_means() | signals | self._standard_error("critic/score/stderr", self.scores)

    def validation_metrics(self) -> dict[str, float]:
        metrics = self.component_means("val/") | {"val/prompts": len(self.samples)}
        for name, scores in (("val/score", self.scores), ("val/independent", self.independent)):
            if scores:
                metrics |= {name: fmean(scores.total)} | self._standard_error(f"{name}_stderr", scores)
        return metrics

    def _standard_error(self, name: str, scores: Scores) -> dict[str, float]:
        """Of the mean, with a prompt's responses as one draw. One prompt alone gives none."""
        groups = self.rollout.group_ids
        means = np.bincount(groups, scores.total) / np.bincount(groups)
        return {name: float(means.std(ddof=1) / math.sqrt(len(means)))} if len(means) > 1 else {}


def show_replies(console: Console, before: Scored, after: Scored, count: int = 6) -> None:
    def line(text: str) -> str:
        flat = " ".join(text.split())
        return flat if len(flat) <= 160 else f"{flat[:157]}..."

    console.say("\nHeld-out prompts, before and after PPO, with their scores", bold=True)
    for index, sample in enumerate(before.samples[:count]):
        console.say(f"  {line(sample.prompt.last_user_text)}")
        for label, scored in (("before", before), ("after", after)):
            console.say(f"    {label:<7}{scored.scores.total[index]:+.2f}  {line(scored.samples[index].response)}")
