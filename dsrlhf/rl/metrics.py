"""What a step and a validation log of their episodes. docs/runs.md names each metric."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrlhf.data.row_sources import MOST_SOURCES, source_metric
from dsrlhf.engine.engine import Update
from dsrlhf.engine.world import World
from dsrlhf.rewards.hacking import echo_signals, hacking_signals
from dsrlhf.rewards.reward import Scores
from dsrlhf.rl.types import Episode, LogProbs, Rollout


def response_rows(rollout: Rollout, advantages: Tensor | None = None, has_env: bool = False) -> list[dict[str, Any]]:
    """For rollouts/ and validation/. `advantages` are those of the episodes that are trained on."""
    kept = set(rollout.kept or ())
    groups: dict[int, int] = {}

    def row_of(episode: Episode, score: float | None) -> dict[str, Any]:
        row = {
            "group": groups.setdefault(episode.group, len(groups)),
            "prompt_id": episode.prompt.number,
            "source": episode.prompt.source or "",
            "prompt": episode.prompt.conversation.last_user_text,
            "response": episode.response,
            "messages": json.dumps(episode.messages, ensure_ascii=False, default=str),
            "finish_reason": episode.finish_reason,
            "score": score,
        }
        if episode.transcript and episode.transcript.others:
            row["other_conversations"] = json.dumps(episode.transcript.others, ensure_ascii=False)
        return row | {"turns": len(episode.turns), "error": episode.error} if has_env else row

    rows = []
    for index, episode in enumerate(rollout.episodes):
        row = row_of(episode, rollout.scores.total[index])
        row |= {f"reward/{name}": values[index] for name, values in rollout.scores.components.items()}
        row |= {f"extra/{name}": texts[index] for name, texts in rollout.scores.extras.items()}
        if rollout.independent:
            row["independent"] = rollout.independent.total[index]
        if kept:
            row["kept"] = index in kept
        rows.append(row)
    if advantages is not None:
        trained = rollout.to_train_on()
        means = trained.sums(advantages) / trained.lengths
        for index, mean in zip(rollout.kept or range(len(rows)), means.tolist(), strict=True):
            rows[index]["advantage"] = mean
    return rows + [row_of(episode, None) for episode in rollout.failed]


def episode_metrics(rollout: Rollout) -> dict[str, float]:
    """Means for an episode, over those that failed too."""
    counts = list(map(_episode_counts, [*rollout.episodes, *rollout.failed]))
    return {f"episode/{name}": fmean(of_episode[name] for of_episode in counts) for name in counts[0]}


def _episode_counts(episode: Episode) -> dict[str, int]:
    outcomes = Counter(record.result.outcome for record in episode.calls)
    readable = [record for record in episode.calls if not record.call.problem]
    # A call that brings something new, such as a poll, is no repeat.
    distinct = {json.dumps([r.call.name, r.call.arguments, r.result.text], sort_keys=True) for r in readable}
    return {
        "turns": len(episode.turns),
        "tool_calls": outcomes.total(),
        "tool_errors": outcomes.total() - outcomes["ok"] - outcomes["timeout"],
        "timeouts": max(outcomes["timeout"], episode.finish_reason == "timeout"),
        "malformed_calls": outcomes["malformed"],
        "repeated_calls": len(readable) - len(distinct),
        "failed_share": bool(episode.error),
    }


def source_scores(prefix: str, rollout: Rollout) -> dict[str, float]:
    scores = defaultdict(list)
    for episode, score in zip(rollout.episodes, rollout.scores.total, strict=True):
        scores[episode.prompt.source].append(score)
    return {source_metric(prefix, source, "score"): fmean(values) for source, values in scores.items()}


def score_metrics(rollout: Rollout, world: World) -> dict[str, float]:
    """Collective. Of everything that a step sampled, whether or not it trains on it."""
    scores = torch.tensor(rollout.scores.total)
    spread = {"mean": scores.mean(), "std": scores.std(correction=0), "min": scores.min(), "max": scores.max()}
    metrics = {f"critic/score/{name}": value.item() for name, value in spread.items()}
    metrics |= _standard_error("critic/score/stderr", rollout.scores, rollout.groups)
    metrics["rollout/prompts"] = rollout.group_count
    if steady := rollout.steady:
        metrics |= {"steady_score/mean": fmean(steady.total), "steady_score/std": pstdev(steady.total)}
        metrics |= _standard_error("steady_score/stderr", steady, rollout.groups)
    prompts = [episode.prompt.tokens.ids.tolist() for episode in rollout.episodes]
    responses = [_said(episode) for episode in rollout.episodes]
    metrics |= hacking_signals(prompts, responses, rollout.scores.total, world.map)
    questions = [episode.prompt.conversation.last_user_text for episode in rollout.episodes]
    metrics |= echo_signals(questions, [episode.response for episode in rollout.episodes], rollout.scores.total)
    return metrics | _component_means("reward", rollout.scores)


def batch_metrics(rollout: Rollout, rewards: Tensor) -> dict[str, float]:
    lengths = rollout.lengths.float()
    return {
        "critic/rewards/mean": rollout.sums(rewards).mean().item(),
        "response_length/mean": lengths.mean().item(),
        "response_length/max": lengths.max().item(),
        "response_length/clip_ratio": rollout.unfinished.float().mean().item(),
        "rollout/staleness": rollout.staleness,
    }


def kl_metrics(rollout: Rollout, log_probs: LogProbs) -> dict[str, float]:
    """To the reference and to the teacher, where the run has them."""
    metrics = {}
    if (rows := log_probs.has_reference).any():
        log_ratio = (log_probs.policy - log_probs.reference)[rollout.for_actions(rows)]
        metrics["kl/per_token"] = log_ratio.mean().item()
        metrics["kl/per_sequence"] = (log_ratio.sum() / rows.sum()).item()
    if log_probs.teacher is not None:
        metrics["teacher/kl_per_token"] = (log_probs.policy - log_probs.teacher).mean().item()
    return metrics


def gap_metrics(rollout: Rollout, log_probs: LogProbs) -> dict[str, float]:
    """Over the tokens that the trainer's own weights have sampled, unless all are stale."""
    fresh = rollout.fresh
    gap = log_probs.gap[fresh] if fresh.any() else log_probs.gap
    return {"rollout/logprob_gap": gap.abs().mean().item()}


def update_metrics(role: str, updates: Sequence[Update]) -> dict[str, float]:
    """Means over a step's updates."""
    rows = [update.metrics | {"grad_norm": update.grad_norm} for update in updates]
    return {f"{role}/{name}": fmean(row[name] for row in rows) for name in rows[0]}


def validation_metrics(rollout: Rollout, has_score: bool) -> dict[str, float]:
    metrics = _component_means("val/reward", rollout.scores)
    rollout = _with_failures_scored(rollout)
    metrics["val/prompts"] = rollout.group_count
    for name, scores in (
        ("val/score", rollout.scores if has_score else None),
        ("val/independent", rollout.independent),
    ):
        if scores:
            metrics[name] = fmean(scores.total)
            metrics |= _standard_error(f"{name}_stderr", scores, rollout.groups)
    by_source = source_scores("val/", rollout)
    return metrics | by_source if has_score and 1 < len(by_source) <= MOST_SOURCES else metrics


def _with_failures_scored(rollout: Rollout) -> Rollout:
    """As 0, or as the lowest score if that is less. Left out, they would pay a policy for causing them."""

    def extended(scores: Scores) -> Scores:
        return Scores(scores.total + [min(0.0, *scores.total)] * len(rollout.failed))

    independent = extended(rollout.independent) if rollout.independent else None
    return Rollout([*rollout.episodes, *rollout.failed], extended(rollout.scores), independent=independent)


def _said(episode: Episode) -> list[int]:
    """The sampled ids, without the one that ended the episode."""
    ids = episode.actions
    return ids[:-1] if episode.finish_reason == "stop" else ids


def _component_means(prefix: str, scores: Scores) -> dict[str, float]:
    known = {name: [value for value in values if value is not None] for name, values in scores.components.items()}
    return {f"{prefix}/{name}": fmean(values) for name, values in known.items() if values}


def _standard_error(name: str, scores: Scores, groups: Tensor) -> dict[str, float]:
    """Of the mean, with a prompt's responses as one draw. One prompt alone gives none."""
    means = np.bincount(groups.numpy(), scores.total) / np.bincount(groups.numpy())
    return {name: float(means.std(ddof=1) / math.sqrt(len(means)))} if len(means) > 1 else {}
