"""The charts of a stage's runs, as SVG images. They never contain user-supplied text."""

import base64
import colorsys
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dsrlhf.report.record import Record, Series, series
from dsrlhf.run.guard.history import INDEPENDENT, KL, SCORE, TEACHER_KL, VAL_TEACHER_KL, VALUE_LOSS
from dsrlhf.run.guard.rules import kl_limit

COLOURS = ("#0b6bcb", "#d9730d", "#13866b", "#a23fb5", "#8a6d00", "#333c48", "#e0457b", "#17a8c4", "#6fae16", "#8c4a3a")
EVENT_COLOURS = {
    "rollback": "#c62828",
    "stop": "#c62828",
    "pause": "#c62828",
    "early_stop": "#c62828",
    "adjust": "#b58900",
}
_SOURCE_COLOURS = COLOURS[:6]
_GREY = "#b4bac2"
_KL_BAND = "#2e9e5b"
_POINTS = 250  # per line; longer runs are averaged into this many buckets
_DOTS = 40  # per series
_MAX_EVENTS = 40
_MAX_ABANDONED = 12  # attempts
_MAX_PARTS = 24  # of a reward
_FADED = 0.35  # the opacity of an abandoned attempt, where runs are compared
_BINS = 10  # of the calibration chart
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dsrlhf",
    "font.size": 9,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff2",
    "lines.linewidth": 1.5,
}


class Chart(NamedTuple):
    title: str
    note: str
    image: str  # a data URL
    legend: tuple[tuple[str, str], ...] = ()  # names and colours, which the page shows as text


@dataclass(frozen=True)
class _Curves:
    title: str
    line: str | None  # a training metric
    dots: str | None = None  # a held-out metric
    note: str = ""


_HELD_OUT = "Line: training data. Dots: held-out data."
_LOSS = _Curves("Loss", "train/loss", "val/loss", _HELD_OUT)
_ACCURACY = _Curves("Accuracy", "train/accuracy", "val/accuracy", _HELD_OUT)
_MARGIN = _Curves("Reward margin", "train/margin", "val/margin", _HELD_OUT)
_REWARD = _Curves("Reward", SCORE, "val/score", _HELD_OUT)
_POLICY_LOSS = _Curves("Policy loss", "actor/pg_loss")
_NORM = _Curves("Gradient norm", "train/grad_norm", note="Before clipping.")
_EVALUATION = [_Curves(f"Evaluation: {name}", None, f"eval/{name}") for name in ("accuracy", "format_rate", "score")]
_BY_SOURCE = {"score": "Reward by source", "loss": "Loss by source", "accuracy": "Accuracy by source"}
_CURVES = {
    "sft": [_LOSS, _NORM, *_EVALUATION],
    "rm": [_LOSS, _ACCURACY],
    "dpo": [_LOSS, _ACCURACY, _MARGIN, *_EVALUATION],
    "kto": [
        _LOSS,
        _MARGIN,
        _Curves("AUC", None, "val/auc", "How often a held-out desirable reply outranks an undesirable one."),
        _Curves("KL estimate", "train/kl", "val/kl", f"Per reply. {_HELD_OUT}"),
        *_EVALUATION,
    ],
    "ppo": [
        _REWARD,
        _Curves("KL to the teacher", TEACHER_KL, VAL_TEACHER_KL, f"Per token; lower is closer. {_HELD_OUT}"),
        _Curves("KL per token", KL, note="For a single run, green is the guard's band."),
        _Curves("Independent reward", None, INDEPENDENT, "On held-out prompts."),
        *_EVALUATION,
        _POLICY_LOSS,
        _Curves("Value loss", VALUE_LOSS),
        _Curves("Entropy", "actor/entropy", note="It falls as responses become less diverse."),
        _Curves("Response length", "response_length/mean", note="In tokens."),
        _Curves("Turns", "episode/turns", note="Replies per episode."),
        _Curves("Tool calls", "episode/tool_calls", note="Per episode."),
        _Curves("Tool errors", "episode/tool_errors", note="Per episode."),
        _Curves("Timeouts", "episode/timeouts", note="Per episode."),
        _Curves("Malformed calls", "episode/malformed_calls", note="Per episode."),
        _Curves("Repeated calls", "episode/repeated_calls", note="Per episode."),
        _Curves("Failed episodes", "episode/failed_share", note="The share that was left out of training."),
        _Curves("Staleness", "rollout/staleness", note="Steps by which the sampler's weights lagged."),
    ],
}


def colour_of(number: int) -> str:
    """Of a run. Past the fixed ones, hues lie a golden angle apart, so that none comes again."""
    if number < len(COLOURS):
        return COLOURS[number]
    return to_hex(colorsys.hls_to_rgb(number * 0.381966 % 1, (0.34, 0.45, 0.56)[number % 3], 0.7))


def charts(records: Sequence[Record], colours: Mapping[Path, str]) -> Iterator[Chart]:
    """The records are of one stage, with the same rewards and data. `colours` are by their folders."""
    runs = [(record, colours[record.folder]) for record in records]
    for curves in _curves_of(records):
        if _values(records, curves) and _constant(records, curves) is None:
            yield _chart(curves.title, curves.note, "step", runs, partial(_draw_curves, curves, len(runs) > 1))
    for record in records:
        for metric, title in _BY_SOURCE.items():
            if record.sources(metric):
                yield _by_source(record, metric, f"{title}: {record.name}" if len(records) > 1 else title)
    if any(any(record.values(KL)) and record.series(SCORE) for record in records):
        note = "Reward that comes with much more KL is often reward hacking. The large dot is the end."
        yield _chart("Reward against KL", note, "KL per token", runs, _draw_reward_against_kl)
    if any(record.stage == "rm" and _margins(record) for record in records):
        note = "Accuracy on held-out pairs. Below the diagonal it is overconfident. Larger dots have more pairs."
        yield _chart("Calibration", note, "confidence", runs, _draw_calibration)


def constants(records: Sequence[Record]) -> dict[str, float]:
    """By title, the value of each chart that is left out as it would be flat."""
    found = {curves.title: _constant(records, curves) for curves in _curves_of(records)}
    return {title: value for title, value in found.items() if value is not None}


def _curves_of(records: Sequence[Record]) -> Iterator[_Curves]:
    parts = sorted({name for record in records for name in record.reward_parts})
    for curves in _CURVES.get(records[0].stage, []):
        if curves is not _POLICY_LOSS or not all(map(_updates_once, records)):
            yield curves
        if curves is _REWARD and len(parts) > 1:
            for name in parts[:_MAX_PARTS]:
                yield _Curves(f"Reward: {name.removeprefix('reward/')}", name, f"val/{name}", _HELD_OUT)


def _updates_once(record: Record) -> bool:
    """For each batch. Every ratio is then 1, and the policy loss only the mean of centred advantages."""
    settings = record.settings
    rows = settings.get("actor.ppo_mini_batch_size")
    return settings.get("actor.ppo_epochs") == "1" and rows in (None, "", settings.get("data.train_batch_size"))


def _values(records: Sequence[Record], curves: _Curves) -> list[float]:
    rows = [row for record in records for row in chain(record.rows, *record.abandoned)]
    return [value for name in (curves.line, curves.dots) if name for _, value in series(rows, name)]


def _constant(records: Sequence[Record], curves: _Curves) -> float | None:
    """What a run is judged by is drawn even so."""
    values = _values(records, curves)
    is_flat = len(values) > 1 and max(values) - min(values) < 1e-9 and curves not in (_REWARD, _LOSS, _ACCURACY)
    return values[0] if is_flat else None


def _chart(
    title: str, note: str, x_label: str, runs: Sequence[tuple[Record, str]], draw: Callable[[Axes, Record, str], None]
) -> Chart:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.2, 2.5))
        axes = figure.add_axes((0.14, 0.18, 0.82, 0.76))
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_label == "step", steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        for record, colour in runs:
            draw(axes, record, colour)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(title, note, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}")


def _buckets(points: Series, count: int = _POINTS) -> list[np.ndarray]:
    return np.array_split(np.array(points), min(len(points), count)) if points else []


def _line(axes: Axes, points: Series, colour: str, alpha: float = 1) -> None:
    """A long run is drawn as bucket means, with each bucket's range shaded so that spikes stay visible."""
    if buckets := _buckets(points):
        steps, means = np.array([bucket.mean(0) for bucket in buckets]).T
        if np.abs(means).max() < 1e-6:  # otherwise the axis would zoom in on rounding error
            means = means.round(6)
        axes.plot(steps, means, color=colour, alpha=alpha, marker="." if len(points) == 1 else "")
        if len(points) > _POINTS:
            lows, highs = np.array([(bucket[:, 1].min(), bucket[:, 1].max()) for bucket in buckets]).T
            axes.fill_between(steps, lows, highs, color=colour, alpha=0.18 * alpha, linewidth=0)


def _dots(axes: Axes, points: Series, colour: str, joined: bool, alpha: float = 1) -> None:
    if points:
        dots = np.array([points[0], *(bucket[-1] for bucket in _buckets(points, _DOTS))])
        axes.plot(*dots.T, "o:" if joined else "o", color=colour, alpha=alpha, markerfacecolor="white", markersize=5)


def _draw_curves(curves: _Curves, is_compared: bool, axes: Axes, record: Record, colour: str) -> None:
    """Beside other runs, all that is this run's has its colour."""
    abandoned, alpha = (colour, _FADED) if is_compared else (_GREY, 1)
    for rows in record.abandoned[-_MAX_ABANDONED:]:
        if curves.line:
            fork = [row for row in record.rows if row["step"] == rows[0]["step"] - 1]
            _line(axes, series(fork + rows, curves.line), abandoned, alpha)
        if curves.dots:
            _dots(axes, series(rows, curves.dots), abandoned, not curves.line, alpha)
    if curves.line:
        _line(axes, record.series(curves.line), colour)
    if curves.dots:
        _dots(axes, record.series(curves.dots), colour, joined=not curves.line)
    for event in [event for event in record.events if event.action in EVENT_COLOURS][-_MAX_EVENTS:]:
        own = colour if is_compared else EVENT_COLOURS[event.action]
        axes.axvline(event.step, color=own, linewidth=0.9, linestyle=":" if event.action == "adjust" else "--")
    if curves.line == KL and not is_compared:
        limit = kl_limit(record.history, record.guard)
        axes.axhspan(record.guard.kl_floor, limit, color=_KL_BAND, alpha=0.13, linewidth=0)


def _by_source(record: Record, metric: str, title: str) -> Chart:
    """With more sources than colours, those that did worst get the colours."""

    def gain(source: str) -> float:
        ends = record.ends(f"val/source/{source}/{metric}") or record.ends(f"source/{source}/{metric}")
        first, last = ends or (0, 0)
        return first - last if metric == "loss" else last - first

    def draw(axes: Axes, record: Record, _: str) -> None:
        for source in reversed(sources):  # grey goes underneath
            colour = colours.get(source, _GREY)
            _line(axes, record.series(f"source/{source}/{metric}"), colour)
            _dots(axes, record.series(f"val/source/{source}/{metric}"), colour, joined=True)

    sources = sorted(record.sources(metric), key=gain)
    colours = dict(zip(sorted(sources[: len(_SOURCE_COLOURS)]), _SOURCE_COLOURS, strict=False))
    note = _HELD_OUT
    if len(sources) > len(colours):
        note += f" The {len(colours)} of {len(sources)} sources that gained least are in colour."
    return _chart(title, note, "step", [(record, _GREY)], draw)._replace(legend=tuple(colours.items()))


def _draw_reward_against_kl(axes: Axes, record: Record, colour: str) -> None:
    kls = dict(record.series(KL))
    if buckets := _buckets([(kls[step], score) for step, score in record.series(SCORE) if step in kls], _DOTS):
        kl, score = np.array([bucket.mean(0) for bucket in buckets]).T
        axes.plot(kl, score, ".-", color=colour, alpha=0.45, linewidth=0.8)
        axes.plot(kl[-1], score[-1], "o", color=colour)


def _margins(record: Record) -> list[float]:
    """A reward model's. Under most of DPO's losses, a margin is no log-odds."""
    steps = [int(step) for step, _ in record.series("val/accuracy") if record.stage != "dpo"]
    return [row["margin"] for row in record.table("validation", steps[-1])] if steps else []


def _draw_calibration(axes: Axes, record: Record, colour: str) -> None:
    margins = np.nan_to_num(_margins(record))
    confidence = 1 / (1 + np.exp(-np.abs(margins)))  # from 0.5 to 1
    correct = (np.sign(margins) + 1) / 2  # a tie counts half
    bins = np.minimum(((confidence - 0.5) * 2 * _BINS).astype(int), _BINS - 1)
    axes.plot([0.5, 1], [0.5, 1], color=_GREY, linewidth=1)
    for number in np.unique(bins):
        in_bin = bins == number
        size = 15 + 150 * in_bin.mean()
        axes.scatter(confidence[in_bin].mean(), correct[in_bin].mean(), s=size, color=colour, zorder=3)
