"""An evaluation's figures as a table, and its outcome in plain words."""

import re
from typing import Literal, NamedTuple

from dsrlhf.evaluation.statistics import Estimate
from dsrlhf.evaluation.summary import SHARES, Summary

Tone = Literal["good", "bad", "unsure"]
# Figures that can get worse while the win rate stays put, with the sign of a change for the worse.
_SIDE_EFFECTS = {"format_rate": (-1, "the format rate"), "cut_short": (1, "the share of replies cut short")}


class Verdict(NamedTuple):
    tone: Tone
    headline: str
    details: list[str]


def number(name: str, value: float) -> str:
    sign = "+" if name.endswith("_gain") else ""
    return (
        f"{value:{sign}.1%}"
        if name.startswith(SHARES)
        else f"{value:{sign}.{1 if abs(value) >= 10 or name.startswith('length') else 3}f}"
    )


def shown(name: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    if estimate.low is None or estimate.high is None:
        return number(name, estimate.value)
    return f"{number(name, estimate.value)} ({number(name, estimate.low)} to {number(name, estimate.high)})"


def table(summary: Summary) -> list[list[str]]:
    """The first row is the header."""
    models, versus = summary.models, summary.comparison.figures if summary.comparison else None
    rows = [["", *(model.name for model in models), *(["Second against first"] if versus is not None else [])]]
    for name in dict.fromkeys(name for model in models for name in model.figures):
        gain = [] if versus is None else [shown(f"{name}_gain", versus.get(f"{name}_gain"))]
        rows.append([name, *(shown(name, model.figures.get(name)) for model in models), *gain])
    rows += [
        [name, "", "", shown(name, figure)] for name, figure in (versus or {}).items() if not name.endswith("_gain")
    ]
    return [[label.replace("_", " ").replace("/", ": "), *cells] for label, *cells in rows]


def verdict(summary: Summary) -> Verdict:
    last, versus = summary.models[-1], summary.comparison
    main = "accuracy" if "accuracy" in last.figures else "score"
    caveats = [*_left_out(summary), *summary.notes]
    if not versus or "win_rate" not in versus.figures:
        if main not in last.figures:
            return Verdict("unsure", "No response could be marked.", caveats)
        figure = last.figures[main]
        details = [f"Marked by {summary.marker} on {figure.prompts} prompts, with a 95% interval.", *caveats]
        return Verdict("unsure", f"The {main} of {last.name} is {shown(main, figure)}.", details)

    first, figures, counts = summary.models[0], versus.figures, versus.counts
    side = _side_of(figures["win_rate"], 0.5)
    headline = {
        1: f"{last.name} is better than",
        -1: f"{last.name} is worse than",
        0: f"{last.name} is not clearly different from",
    }[side]
    details = [
        f"Judged by {summary.marker} on {figures['win_rate'].prompts} prompts, its win rate is "
        f"{shown('win_rate', figures['win_rate'])}: {counts['wins']} wins, {counts['ties']} ties and "
        f"{counts['losses']} losses. Ranges are 95% intervals."
    ]
    changes = {main: f"The {main}", "length": "The mean length in tokens"}
    for name, (worse, label) in _SIDE_EFFECTS.items():
        if (gain := figures.get(f"{name}_gain")) and _side_of(gain, 0) == worse:
            changes[name] = f"Worse beyond chance: {label}"
    for name, label in changes.items():
        if name in first.figures and name in last.figures:
            before, after = (number(name, model.figures[name].value) for model in (first, last))
            details.append(f"{label} goes from {before} to {after}.")
    tone: Tone = "good" if side > 0 else "bad" if side else "unsure"
    lenient, formatted = figures.get("accuracy_in_any_format_gain"), figures.get("format_rate_gain")
    if side > 0 and lenient and formatted and _side_of(formatted, 0) > 0 and _side_of(lenient, 0) <= 0:
        tone, headline = (
            "unsure",
            f"{last.name} follows the answer format better, but is not clearly more accurate, than",
        )
        details.append(f"Counting a right last number in any format, the gain is {shown('accuracy_gain', lenient)}.")
    elif side > 0 and main == "score" and last.figures["length"].value > 1.2 * first.figures["length"].value:
        details.append("Judges and reward models tend to favour longer replies, so read some.")
    return Verdict(tone, f"{re.sub('^the ', 'The ', headline)} {first.name}.", details + caveats)


def _side_of(estimate: Estimate, level: float) -> int:
    if estimate.low is None or estimate.high is None:
        return 0
    return (estimate.low > level) - (estimate.high < level)


def _left_out(summary: Summary) -> list[str]:
    unreadable = sum(side.counts["unreadable_verdicts"] for side in (*summary.models, summary.comparison) if side)
    too_long = sum(model.counts["too_long"] for model in summary.models)
    reasons = {
        "verdict(s) were empty or could not be read, and are left out.": unreadable,
        "prompt(s) left no room for a response, and are left out. Lower eval.max_new_tokens.": too_long,
    }
    return [f"{count} {reason}" for reason, count in reasons.items() if count]
