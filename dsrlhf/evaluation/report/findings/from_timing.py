"""Signs that a run spends its time on other things than training."""

from collections.abc import Iterator

from dsrlhf.evaluation.report.findings.trends import values
from dsrlhf.evaluation.report.findings.types import Impact, Problem, Sign
from dsrlhf.evaluation.report.record import Record
from dsrlhf.runs.console import duration

_BETWEEN_STEPS = {
    "timing_s/testing": Problem.SLOW_VALIDATION,
    "timing_s/eval": Problem.SLOW_EVALUATION,
    "timing_s/save_checkpoint": Problem.SLOW_SAVING,
}
_SHARE = 0.3
_LEAST_SECONDS = 60


def signs(record: Record) -> Iterator[Sign]:
    if not record.series("timing_s/step"):
        return
    total = sum(sum(values(record, name)) for name in ("timing_s/step", *_BETWEEN_STEPS))
    for name, problem in _BETWEEN_STEPS.items():
        times = values(record, name)
        spent = sum(times)
        avoidable = spent - max(times, default=0)  # one is due however rarely they are asked for
        if avoidable >= _LEAST_SECONDS and avoidable >= _SHARE * total:
            yield Sign(problem, Impact.TIME, f"It took {duration(spent)} of {duration(total)}, or {spent / total:.0%}.")
