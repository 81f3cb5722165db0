"""A run's outcome in plain words. It claims a gain only on held-out data, and leaves the causes to the findings."""

import time
from statistics import fmean

from dsrlhf.evaluation import wording
from dsrlhf.evaluation.report.held_out import comparison, is_self_judged, pair_accuracy, score_change
from dsrlhf.evaluation.report.record import Record
from dsrlhf.evaluation.wording import Tone, Verdict
from dsrlhf.guard.history import KL, SCORE
from dsrlhf.runs.console import duration

_NOTHING_HELD_OUT = "Nothing held out shows whether the model is better."


def outcome(record: Record) -> Verdict:
    if record.evaluation and record.stage == "eval":
        return wording.verdict(record.evaluation[1])
    tone, headline, details = {"ppo": _of_ppo, "sft": _of_sft}.get(record.stage, _of_pairs)(record)
    if judged := comparison(record):
        tone, headline, details = judged.tone, judged.headline, judged.details + details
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
    return Verdict("bad", f"{what} step {step}.", so_far)


def _of_ppo(record: Record) -> Verdict:
    details = []
    if len(scores := [score for _, score in record.series(SCORE)]) > 1:
        count = max(1, len(scores) // 10)
        details.append(f"The training reward went from {fmean(scores[:count]):.3g} to {fmean(scores[-count:]):.3g}.")
    if (kl := record.series(KL)) and (total := record.series("kl/per_sequence")):
        details.append(f"The policy is at a KL of {kl[-1][1]:.3g} per token, or {total[-1][1]:.3g} per response.")
    if not (change := score_change(record)):
        return Verdict("unsure", _NOTHING_HELD_OUT, details)
    if change.margin is None:
        return Verdict("unsure", str(change), ["The log does not say how much of that could be chance.", *details])
    details.insert(0, str(change))
    if change.fell:
        return Verdict("bad", f"The model got worse by {change.reward}.", details)
    if not change.rose:
        return Verdict("unsure", "The model is not clearly better or worse.", details)
    if is_self_judged(record, change):
        return Verdict("unsure", "The reward rose, but no independent judge has confirmed the gain.", details)
    return Verdict("good", f"The model got better by {change.reward}.", details)


def _of_sft(record: Record) -> Verdict:
    if not (ends := record.ends("val/loss")):
        losses = record.ends("train/loss")
        details = ["The training loss went from {:.3g} to {:.3g}.".format(*losses)] if losses else []
        return Verdict("unsure", _NOTHING_HELD_OUT, details)
    details = ["The held-out loss went from {:.3g} to {:.3g}.".format(*ends)]
    if ends[1] >= ends[0]:
        return Verdict("bad", "The model predicts held-out replies no better than before.", details)
    return Verdict("good", "The model predicts held-out replies better than before.", details)


def _of_pairs(record: Record) -> Verdict:
    if not (accuracy := pair_accuracy(record)):
        return Verdict("unsure", "Nothing held out shows how well it orders pairs.", [])
    tone: Tone = "unsure"
    if abs(accuracy.share - 0.5) > accuracy.margin:
        tone = "good" if accuracy.share > 0.5 else "bad"
    details = [str(accuracy)] if accuracy.pairs else []
    return Verdict(tone, f"It orders {accuracy.share:.1%} of held-out pairs as their labels do.", details)
