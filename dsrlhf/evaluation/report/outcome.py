"""A run's outcome in plain words. It claims a gain only on held-out data."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from dsrlhf.evaluation import wording
from dsrlhf.evaluation.report.record import Record
from dsrlhf.evaluation.wording import Tone, Verdict
from dsrlhf.guard.history import EXPLAINED_VARIANCE, INDEPENDENT, KL, SCORE
from dsrlhf.runs.console import duration

_SET_VAL = "Set data.val_files to find out."


def outcome(record: Record) -> Verdict:
    evaluation = record.evaluation[1] if record.evaluation else None
    if evaluation and record.stage == "eval":
        return wording.verdict(evaluation)
    tone, headline, details = {"ppo": _of_ppo, "sft": _of_sft}.get(record.stage, _of_pairs)(record)
    if evaluation and evaluation.comparison:
        judged = wording.verdict(evaluation)
        tone, headline, details = judged.tone, judged.headline, judged.details + details
    details = [*details, *_guard_notes(record)]
    state, reason, step = (record.status.get(key) for key in ("state", "reason", "step"))
    if state in (None, "finished"):
        return Verdict(tone, headline, [*details, f"It stopped early: {reason}"] if reason else details)
    so_far = [f"So far: {headline}", *details] if record.rows else []
    if state == "running":
        age = duration(max(0, time.time() - (record.folder / "status.json").stat().st_mtime))
        return Verdict("unsure", f"The run is not finished. It reached step {step}, {age} before this report.", so_far)
    if reason == "interrupted":
        return Verdict("unsure", f"The run was interrupted at step {step}. The same command resumes it.", so_far)
    what = "The run failed after" if state == "failed" else f"The guard {state} the run at"
    return Verdict("bad", f"{what} step {step}.", [str(reason), *so_far])


def _ends(record: Record, name: str) -> tuple[float, float] | None:
    points = record.series(name)
    return (points[0][1], points[-1][1]) if len(points) > 1 else None


def _of_ppo(record: Record) -> Verdict:
    details = []
    if len(scores := [score for _, score in record.series(SCORE)]) > 1:
        count = max(1, len(scores) // 10)
        first, last = fmean(scores[:count]), fmean(scores[-count:])
        details.append(f"The training reward went from {first:.3g} to {last:.3g}.")
        if last <= first:  # short responses can learn well under a poor critic
            details += _poor_critic(record)
    if (kl := record.series(KL)) and (total := record.series("kl/per_sequence")):
        details.append(f"The policy is at a KL of {kl[-1][1]:.3g} per token, or {total[-1][1]:.3g} per response.")
    name = INDEPENDENT if _ends(record, INDEPENDENT) else "val/score"
    if not (ends := _ends(record, name)):
        return Verdict("unsure", f"Nothing held out shows whether the model is better. {_SET_VAL}", details)
    (before, after), errors = ends, _ends(record, f"{name}_stderr")
    marker = "an independent reward" if name == INDEPENDENT else "the reward that it trained on"
    change = f"On held-out prompts, {marker} went from {before:.3g} to {after:.3g}"
    if not errors:
        return Verdict("unsure", f"{change}.", ["The log does not say how much of that could be chance.", *details])
    margin = 2 * math.hypot(*errors)
    details.insert(0, f"{change}. Chance explains about {margin:.2g} either way.")
    if abs(after - before) <= margin:
        return Verdict("unsure", "The model is not clearly better or worse.", details)
    if after < before:
        return Verdict("bad", f"The model got worse by {marker}.", details)
    if name != INDEPENDENT and record.series("reward/model"):
        return Verdict("unsure", "The reward rose, but no independent judge has confirmed the gain.", details)
    return Verdict("good", f"The model got better by {marker}.", details)


def _poor_critic(record: Record) -> Iterator[str]:
    fits = [fit for _, fit in record.series(EXPLAINED_VARIANCE)]
    if fits and max(fits[len(fits) // 2 :]) < 0:
        yield (
            "One possible cause: the critic still predicted returns worse than a constant would. "
            "Train for longer, set trainer.critic_warmup, or use algorithm.adv_estimator=grpo."
        )


def _of_sft(record: Record) -> Verdict:
    if not (ends := _ends(record, "val/loss")):
        losses = _ends(record, "train/loss")
        details = ["The training loss went from {:.3g} to {:.3g}.".format(*losses)] if losses else []
        return Verdict("unsure", f"Nothing held out shows whether the model is better. {_SET_VAL}", details)
    details = ["The held-out loss went from {:.3g} to {:.3g}.".format(*ends), *_overfitting(record)]
    if ends[1] >= ends[0]:
        return Verdict("bad", "The model predicts held-out replies no better than before.", details)
    return Verdict("good", "The model predicts held-out replies better than before.", details)


def _of_pairs(record: Record) -> Verdict:
    if not (_ends(record, "val/accuracy") and (accuracy := record.series("val/accuracy")[-1])):
        return Verdict("unsure", f"Nothing held out shows how well it orders pairs. {_SET_VAL}", [])
    (step, share), details = accuracy, list(_overfitting(record))
    tone: Tone = "unsure"
    if pairs := len(record.table("validation", int(step))):
        chance = 1 / math.sqrt(pairs)  # two standard errors of a coin's share
        tone = "good" if share > 0.5 + chance else "bad" if share < 0.5 - chance else "unsure"
        details.insert(0, f"On {pairs} pairs, guessing would get up to {min(0.5 + chance, 1):.0%}.")
    if (longer := record.series("val/prefers_longer")) and (labelled := record.series("val/chosen_is_longer")):
        details.append(
            f"It prefers the longer reply in {longer[-1][1]:.0%} of them; the labels, in {labelled[-1][1]:.0%}."
        )
    return Verdict(tone, f"It orders {share:.1%} of held-out pairs as their labels do.", details)


def _overfitting(record: Record) -> Iterator[str]:
    if losses := record.series("val/loss"):
        step, best = min(losses, key=lambda point: point[1])
        if step and losses[-1][1] > 1.05 * best:
            yield f"The held-out loss was lower at step {step:.0f} ({best:.3g}), which suggests overfitting since."


def _guard_notes(record: Record) -> Iterator[str]:
    counts = Counter(event.action for event in record.events)
    labels = {
        "rollback": "rollback(s)",
        "adjust": "adjustment(s)",
        "warn": "warning(s)",
        "oom": "out-of-memory event(s)",
    }
    if found := [f"{count} {labels[action]}" for action, count in counts.items() if action in labels]:
        yield f"Along the way: {', '.join(found)}. They are listed below."
