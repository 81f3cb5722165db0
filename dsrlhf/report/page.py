"""Puts the report together, and says where a run's time went. The template is assets/page.html."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import chain, cycle
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from dsrlhf.data.images import without_keys
from dsrlhf.data.ownership import require_own
from dsrlhf.errors import InputError, printable
from dsrlhf.eval.summary import table
from dsrlhf.files import replace_text
from dsrlhf.report.charts import COLOURS, EVENT_COLOURS, charts
from dsrlhf.report.findings import ranked_problems
from dsrlhf.report.outcome import outcome
from dsrlhf.report.record import Record, find_records, is_overlapped
from dsrlhf.report.samples import ENDINGS, before_and_after, suspects
from dsrlhf.report.thumbnails import Thumbnails
from dsrlhf.report.viewer import BlockStore, pack, viewer_script
from dsrlhf.run.console import duration

_TITLES = {
    "eval": "Evaluation",
    "ppo": "Policy optimisation",
    "kto": "Learning from thumbs up and down (KTO)",
    "dpo": "Direct preference optimisation",
    "rm": "Reward model",
    "sft": "Supervised fine-tuning",
}
_MAX_EVENTS = 60
_LEADING_FINDINGS = 5  # the rest are collapsed
_PHASES = {
    "gen": "generating",
    "reward": "scoring",
    "wait_for_sampler": "waiting for the sampler",
    "old_log_prob": "the actor's log-probs",
    "ref": "the reference's log-probs",
    "reward_model": "scoring with a model",
    "teacher": "the teacher's log-probs",
    "values": "the critic's values",
    "adv": "advantages",
    "update_critic": "updating the critic",
    "update_actor": "updating the actor",
    "update_model": "updating the model",
    "testing": "validating",
    "eval": "evaluating",
    "save_checkpoint": "saving",
}
_BACKGROUND_PHASES = {"gen": "generating", "reward": "scoring", "wait_for_trainer": "waiting for the trainer"}
_MIN_PHASE_SHARE = 0.002


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    out = out or folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")
    if out.suffix not in (".html", ".htm"):
        raise InputError(f"--out {out} must end in .html.")
    require_own([out], "Or name another page with --out.")
    names = _short_names(folders)
    by_folder = [find_records(folder, name) for folder, name in zip(folders, names, strict=True)]
    records = list(chain(*by_folder))
    blocks = BlockStore(out)
    runs = {record.folder: _run(record, blocks) for record in records}
    # A pipeline's overview has its last stage's verdict, and the findings of all its stages.
    overviews = [
        runs[stages[-1].folder] | {"problems": ranked_problems(stages), "is_pipeline": len(stages) > 1}
        for stages in by_folder
    ]
    evaluations = [record.evaluation.folder for record in records if record.evaluation]
    page = _template().render(
        names=names,
        overviews=overviews,
        sections=list(_sections(records, runs)),
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        blocks=blocks,
        thumbnails=Thumbnails([*(record.folder for record in records), *evaluations]),
        script=viewer_script() if any(run["rollouts"] for run in runs.values()) else None,
        endings=ENDINGS,
        leading_findings=_LEADING_FINDINGS,
    )
    replace_text(out, page)
    blocks.remove_stale_files()
    return out


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Relative to the deepest folder that holds them all."""
    paths = [folder.resolve() for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(root)) for path in paths]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["unkeyed"] = without_keys
    return environment.get_template("page.html")


def _sections(all_records: Sequence[Record], runs: dict[Path, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """One for each stage, with all its runs in the same charts."""
    for stage, title in _TITLES.items():
        records = [record for record in all_records if record.stage == stage]
        if records:
            yield {
                "id": stage,
                "title": title,
                "runs": [runs[record.folder] | {"colour": colour} for record, colour in zip(records, cycle(COLOURS))],
                "has_events": any(event.action in EVENT_COLOURS for record in records for event in record.events),
                "charts": list(charts(records)),
                "settings": _settings(records),
            }


def _run(record: Record, blocks: BlockStore) -> dict[str, Any]:
    return {
        "name": record.name,
        "folder": record.folder,
        "has_steps": bool(record.rows),
        "verdict": outcome(record),
        "evaluation": table(record.evaluation.summary) if record.evaluation else None,
        "examples": before_and_after(record),
        "suspects": suspects(record),
        "rollouts": pack(record, blocks),
        "events": record.events[-_MAX_EVENTS:],
        "earlier_events": max(len(record.events) - _MAX_EVENTS, 0),
        "times": _trainer_phases(record),
        "background_times": _background_phases(record),
    }


def _settings(records: Sequence[Record]) -> dict[str, list[list[str]]]:
    """Rows of a key and each run's value: those that differ between the runs, and the others."""
    keys = dict.fromkeys(key for record in records for key, value in record.settings.items() if value)
    rows = [[key, *(str(record.settings.get(key) or "") for record in records)] for key in keys]
    return {
        "differing": [row for row in rows if len(set(row[1:])) > 1],
        "shared": [row[:2] for row in rows if len(set(row[1:])) == 1],
    }


class _Phase(NamedTuple):
    label: str
    duration: str
    share: float


def _trainer_phases(record: Record) -> list[_Phase]:
    """The phases that run one after another, and the time lost to abandoned attempts."""
    seconds: dict[str, float] = defaultdict(float)
    for rows in (record.rows, *record.abandoned):
        for row in rows:
            for phase, label in _PHASES.items():
                if phase in _BACKGROUND_PHASES and is_overlapped(row):
                    continue
                seconds[label if rows is record.rows else "abandoned attempts"] += row.get(f"timing_s/{phase}", 0)
    return _longest_first(seconds)


def _background_phases(record: Record) -> list[_Phase]:
    """The sampler's, in the steps in which it ran concurrently with the trainer."""
    rows = [row for row in record.rows if is_overlapped(row)]
    seconds = {
        label: sum(row.get(f"timing_s/{phase}", 0) for row in rows) for phase, label in _BACKGROUND_PHASES.items()
    }
    return _longest_first(seconds)


def _longest_first(seconds: dict[str, float]) -> list[_Phase]:
    total = sum(seconds.values())
    ordered = sorted(seconds.items(), key=lambda entry: -entry[1])
    return [
        _Phase(label, duration(spent), spent / total) for label, spent in ordered if spent > _MIN_PHASE_SHARE * total
    ]
