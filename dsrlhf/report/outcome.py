"""What changed in a run, with confidence intervals, and its outcome in plain words.

The outcome claims a gain only on held-out data, and leaves the causes to the findings.
"""

import math
import operator
import time
from collections.abc import Iterator
from statistics import fmean, variance
from typing import NamedTuple

from dsrlhf.config.preference import PAIR_LOSSES
from dsrlhf.config.sections import as_list
from dsrlhf.eval.summary import Z_95, Conclusion, Tone, conclusion
from dsrlhf.report.record import Record
from dsrlhf.run.console import duration
from dsrlhf.run.guard.history import INDEPENDENT, KL, SCORE, TEACHER_KL, VAL_TEACHER_KL

_MIN_KL_CHANGE = 0.1  # as a share of the KL, where the log has no standard error
_MIN_STEPS = 3  # on each side of a shift
_ONE_VALIDATION = "There is only one validation, and so none to compare it with."
_NO_VALIDATION = "There is no validation to show whether the model is better."


class ScoreChange(NamedTuple):
    """Of a held-out score in PPO, from the first validation to the last."""

    name: str
    before: float
    after: float
    margin: float | None  # half the 95% CI of the difference. None if the log has no standard errors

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
        change = f"On held-out prompts, {self.reward} went from {self.before:.3g} to {self.after:.3g}"
        return _with_interval(change, self.after - self.before, self.margin)


class TeacherChange(NamedTuple):
    """Of the KL to the teacher, per token. Lower is better."""

    prompts: str  # "held-out" or "training"
    before: float
    after: float
    margin: float | None  # half the 95% CI of the difference

    @property
    def is_closer(self) -> bool:
        return self.before - self.after > self._min_change

    @property
    def is_further(self) -> bool:
        return self.after - self.before > self._min_change

    @property
    def _min_change(self) -> float:
        return _MIN_KL_CHANGE * abs(self.before) if self.margin is None else self.margin

    def __str__(self) -> str:
        change = f"On {self.prompts} prompts, KL to the teacher went from {self.before:.3g} to {self.after:.3g}"
        return _with_interval(f"{change} per token", self.after - self.before, self.margin)


class Shift(NamedTuple):
    """Between the means of earlier and later values."""

    before: float
    after: float
    standard_error: float  # of the difference

    @classmethod
    def between(cls, before: list[float], after: list[float]) -> "Shift | None":
        if min(len(before), len(after)) < _MIN_STEPS:
            return None
        error = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
        return cls(fmean(before), fmean(after), error)

    def rose(self, standard_errors: float) -> bool:
        return self.after - self.before > standard_errors * self.standard_error

    def fell(self, standard_errors: float) -> bool:
        return self.before - self.after > standard_errors * self.standard_error


class PairAccuracy(NamedTuple):
    """At the last validation of a reward model or of DPO."""

    share: float
    pairs: int  # 0 if unknown
    start: float | None = None  # the starting model's, where that ranks pairs too and so is the one to beat
    changed: int = 0  # the pairs that only one of the two models gets right

    @property
    def baseline(self) -> float:
        return 0.5 if self.start is None else self.start

    @property
    def margin(self) -> float:
        """Half the 95% CI of the accuracy of random guessing, or of the change since the start, by McNemar's test."""
        if not self.pairs:
            return math.inf
        if self.start is not None:
            return (Z_95 * math.sqrt(self.changed) + 1) / self.pairs
        return min(Z_95 * 0.5 / math.sqrt(self.pairs), 0.5)

    def __str__(self) -> str:
        if self.start is not None:
            change = f"On {self.pairs} pairs, the starting model got {self.start:.1%}"
            return f"{change}: {self.share - self.start:+.1%} ± {self.margin:.1%} (95% CI)."
        return f"On {self.pairs} pairs, guessing would get 50% ± {self.margin:.0%} (95% CI)."


class Ranking(NamedTuple):
    """At KTO's last validation: how often a desirable reply's reward is above an undesirable one's."""

    share: float
    margin: float  # half the 95% CI of that for random guessing

    def __str__(self) -> str:
        return (
            f"A held-out desirable reply outranks an undesirable one {self.share:.1%} of the time. "
            f"Guessing would get 50% ± {self.margin:.0%} (95% CI)."
        )


def score_change(record: Record, name: str | None = None) -> ScoreChange | None:
    """By default of the independent reward, if the run has one."""
    name = name or (INDEPENDENT if record.ends(INDEPENDENT) else "val/score")
    if not (ends := record.ends(name)):
        return None
    before, after = ends
    margin = _margin(record, name)
    if margin == 0:  # the rule of three: where all n prompts score alike, up to 3 in n others may not
        prompts = record.ends("val/prompts")
        margin = 3 / min(prompts) * max(abs(after - before), 1) if prompts else None
    return ScoreChange(name, before, after, margin)


def teacher_change(record: Record) -> TeacherChange | None:
    """From the first validation to the last."""
    if not (ends := record.ends(VAL_TEACHER_KL)):
        return None
    before, after = ends
    return TeacherChange("held-out", before, after, _margin(record, VAL_TEACHER_KL))


def _margin(record: Record, name: str) -> float | None:
    standard_errors = record.ends(f"{name}_stderr")
    return Z_95 * math.hypot(*standard_errors) if standard_errors else None


def _with_interval(sentence: str, difference: float, margin: float | None) -> str:
    if margin is None:
        return f"{sentence}."
    return f"{sentence}: {difference:+.2g} ± {margin:.2g} (95% CI)."


def pair_accuracy(record: Record) -> PairAccuracy | None:
    if not record.ends("val/accuracy"):
        return None
    step, share = record.series("val/accuracy")[-1]
    last = record.table("validation", int(step))
    loss = PAIR_LOSSES.get(str(next(iter(as_list(record.settings.get("algorithm.loss"))), "")))
    if not loss or loss.has_reference:
        return PairAccuracy(share, len(last))
    first = record.table("validation", 0)
    if not last or len(first) != len(last):
        return PairAccuracy(share, 0)
    before, after = ([(row.get("margin") or 0) > 0 for row in rows] for rows in (first, last))
    return PairAccuracy(share, len(last), fmean(before), sum(map(operator.ne, before, after)))


def ranking(record: Record) -> Ranking | None:
    """None unless the held-out replies have both labels."""
    shares, standard_errors = record.ends("val/auc"), record.ends("val/auc_stderr")
    return Ranking(shares[1], min(Z_95 * standard_errors[1], 0.5)) if shares and standard_errors else None


def comparison(record: Record) -> Conclusion | None:
    """The conclusion of an evaluation against the starting model. It outranks validation."""
    if record.evaluation and record.evaluation.summary.comparison:
        return conclusion(record.evaluation.summary)
    return None


def is_from_training_reward_model(record: Record, change: ScoreChange) -> bool:
    """Whether the score comes from a reward model that the policy was trained against."""
    return change.name != INDEPENDENT and record.history.has_model_reward


def trend(record: Record, name: str) -> Shift | None:
    """The first third of the values against the last."""
    logged = record.values(name)
    count = len(logged) // 3
    return Shift.between(logged[:count], logged[len(logged) - count :])


def teacher_trend(record: Record) -> TeacherChange | None:
    """On the training prompts. A short run has only its first and last step to compare."""
    if shift := trend(record, TEACHER_KL):
        return TeacherChange("training", shift.before, shift.after, Z_95 * shift.standard_error)
    ends = record.ends(TEACHER_KL)
    return TeacherChange("training", *ends, None) if ends else None


def outcome(record: Record) -> Conclusion:
    if record.evaluation and record.stage == "eval":
        return conclusion(record.evaluation.summary)
    tone, headline, details = _of_validation(record)
    if compared := comparison(record):
        tone = compared.tone
        headline = compared.headline
        details = compared.details + details
    state = record.status.get("state")
    reason = record.status.get("reason")
    step = record.status.get("step")
    if record.has_finished:
        early = [f"It stopped early: {record.ending.reason if record.ending else reason}"] if reason else []
        return Conclusion(tone, headline, [*_which_weights(record), *details, *early])
    so_far = [f"So far: {headline}", *details] if record.rows else []
    if state == "running":
        age = duration(max(0, time.time() - (record.folder / "status.json").stat().st_mtime))
        return Conclusion(
            "unsure", f"The run is not finished. It reached step {step}, {age} before this report.", so_far
        )
    if reason == "interrupted":
        return Conclusion("unsure", f"The run was interrupted at step {step}. The same command resumes it.", so_far)
    what = "The run failed after" if state == "failed" else f"The guard {state} the run at"
    if weights := _which_weights(record):
        so_far = [*weights, *([f"For those weights: {headline}", *details] if record.rows else [])]
    return Conclusion("bad", f"{what} step {step}.", so_far)


def _which_weights(record: Record) -> list[str]:
    """For a run that went back before it ended."""
    if not record.ending or (step := record.ending.to_step) is None:
        return []
    exports = [f"{name}/" for name in ("final", "adapter") if (record.folder / name).is_dir()]
    holder = f"{' and '.join(exports)} hold{'s' * (len(exports) == 1)}" if exports else "The run went back to"
    untrained = " That is the starting model, with nothing learnt." * (step == 0)
    return [f"{holder} the weights of step {step}, not of step {record.ending.step}.{untrained}"]


def _of_validation(record: Record) -> Conclusion:
    if len(record.series({"ppo": "val/score", "rm": "val/accuracy"}.get(record.stage, "val/loss"))) == 1:
        has_start = any(name.startswith("val_start/") for name in record.rows[0])
        advice = [] if has_start else ["trainer.val_before_train=true adds one of the starting model."]
        return Conclusion("unsure", _ONE_VALIDATION, [*advice, *_ppo_details(record)])
    return {"ppo": _of_ppo, "sft": _of_sft, "kto": _of_kto}.get(record.stage, _of_pairs)(record)


def _ppo_details(record: Record) -> Iterator[str]:
    scores = record.values(SCORE)
    if len(scores) > 1:
        tenth = max(1, len(scores) // 10)
        yield f"The training reward went from {fmean(scores[:tenth]):.3g} to {fmean(scores[-tenth:]):.3g}."
    per_token = record.values(KL)
    per_sequence = record.values("kl/per_sequence")
    if per_token and per_sequence:
        yield f"The policy is at a KL of {per_token[-1]:.3g} per token, or {per_sequence[-1]:.3g} per response."
    for change in (teacher_change(record), teacher_trend(record)):
        if change:
            yield str(change)


def _of_ppo(record: Record) -> Conclusion:
    details = list(_ppo_details(record))
    change = score_change(record)
    if not change and record.has_only_a_teacher:
        return _of_distillation(record, details)
    if not change:
        return Conclusion("unsure", _NO_VALIDATION, details)
    if change.margin is None:
        return Conclusion(
            "unsure", str(change), ["The log has no standard errors, so there is no confidence interval.", *details]
        )
    details.insert(0, str(change))
    if change.fell:
        return Conclusion("bad", f"The model got worse by {change.reward}.", details)
    if not change.rose:
        return Conclusion("unsure", "The model is not clearly better or worse.", details)
    if is_from_training_reward_model(record, change):
        return Conclusion("unsure", "The reward rose, but no independent reward has confirmed the gain.", details)
    return Conclusion("good", f"The model got better by {change.reward}.", details)


def _of_distillation(record: Record, details: list[str]) -> Conclusion:
    held_out = teacher_change(record)
    change = held_out or teacher_trend(record)
    if not change:
        return Conclusion("unsure", _NO_VALIDATION, details)
    if change.is_further:
        return Conclusion("bad", "The model moved away from its teacher.", details)
    if not change.is_closer:
        return Conclusion("unsure", "The model is not clearly closer to its teacher.", details)
    if not held_out:
        return Conclusion("unsure", "The model moved closer to its teacher, but no validation confirms it.", details)
    return Conclusion("good", "The model moved closer to its teacher.", details)


def _of_sft(record: Record) -> Conclusion:
    if not (ends := record.ends("val/loss")):
        losses = record.ends("train/loss")
        details = ["The training loss went from {:.3g} to {:.3g}.".format(*losses)] if losses else []
        return Conclusion("unsure", _NO_VALIDATION, details)
    before, after = ends
    details = [f"The held-out loss went from {before:.3g} to {after:.3g}."]
    if after >= before:
        return Conclusion("bad", "The model predicts held-out replies no better than before.", details)
    return Conclusion("good", "The model predicts held-out replies better than before.", details)


def _of_kto(record: Record) -> Conclusion:
    losses = record.ends("val/loss")
    details = ["The held-out loss went from {:.3g} to {:.3g}.".format(*losses)] if losses else []
    if not (ranked := ranking(record)):
        return Conclusion("unsure", "There is no validation with both labels to show what the model learnt.", details)
    details.insert(0, str(ranked))
    if ranked.share > 0.5 + ranked.margin:
        return Conclusion("good", "The model moved towards the desirable replies.", details)
    if ranked.share < 0.5 - ranked.margin:
        return Conclusion("bad", "The model moved towards the undesirable replies.", details)
    return Conclusion("unsure", "The model does not clearly tell desirable replies from the others.", details)


def _of_pairs(record: Record) -> Conclusion:
    if not (accuracy := pair_accuracy(record)):
        return Conclusion("unsure", "There is no validation to show the model's accuracy on pairs.", [])
    tone: Tone = "unsure"
    if abs(accuracy.share - accuracy.baseline) > accuracy.margin:
        tone = "good" if accuracy.share > accuracy.baseline else "bad"
    details = [str(accuracy)] if accuracy.pairs else []
    return Conclusion(tone, f"Its accuracy on held-out pairs is {accuracy.share:.1%}.", details)
