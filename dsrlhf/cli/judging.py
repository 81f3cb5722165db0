"""The judge of labels that `dsrlhf data clean` is asked for, if any."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from dsrlhf.cli import options as opt
from dsrlhf.config.loading import load_scoring_settings
from dsrlhf.config.syntax import parse_overrides, read_yaml
from dsrlhf.data.importing.conversion import Conversion
from dsrlhf.errors import InputError
from dsrlhf.evaluation.judge import Judge
from dsrlhf.trainers.cross_validation import cross_validated_margins, fold_settings

LabelJudge = Callable[[Conversion], tuple[NDArray[np.float64], str]]  # each pair's margin, and the judge's name


def label_judge(options: opt.Options, overrides: list[str], closing: ExitStack) -> LabelJudge | None:
    """Its settings are checked here, before any data is read."""
    console, trust = opt.console(), options["trust_remote_code"]
    has_teacher = any(options[name] for name in ("model", "label", "rule", "function", "judge", "judge_url"))
    if not options["cross_validate"]:
        if not (has_teacher or overrides or options["config"]):
            return None
        judge = closing.enter_context(Judge(opt.scoring("data clean", options, overrides), console, trust))
        return lambda data: (judge.margins(data, np.arange(len(data.rows))), str(judge))
    if has_teacher:
        raise InputError("Choose one judge: a teacher, or --cross-validate.")

    given = (read_yaml(options["config"]) if options["config"] else {}) | parse_overrides(overrides)
    given |= {"model.path": options["cross_validate"], "model.trust_remote_code": trust}
    fold_settings(given)
    engine = {key: value for key, value in given.items() if key.startswith("engine.")}

    def cross_validate(data: Conversion) -> tuple[NDArray[np.float64], str]:
        def judge_fold(model: str, rows: NDArray[np.intp]) -> NDArray[np.float64]:
            settings = load_scoring_settings("data clean", engine | {"reward.model": model}, None, ())
            with Judge(settings, console, trust) as judge:
                return judge.margins(data, rows)

        return cross_validated_margins(data, given, options["folds"], judge_fold, console), "a cross-validated model"

    return cross_validate
