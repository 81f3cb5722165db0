"""Puts the report together, and says where a run's time went. The template is assets/page.html."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2

from dsrlhf.data.images import without_keys
from dsrlhf.data.ownership import require_own
from dsrlhf.errors import InputError, printable
from dsrlhf.eval.summary import table
from dsrlhf.files import replace_text
from dsrlhf.report.charts import EVENT_COLOURS, charts, colour_of, constants
from dsrlhf.report.findings import ranked_problems
from dsrlhf.report.outcome import outcome
from dsrlhf.report.record import Record, is_overlapped, read_runs
from dsrlhf.report.samples import ENDINGS, before_and_after, offenders, suspects
from dsrlhf.report.sweep import comparable, rankings, settings_of, what_sets_apart
from dsrlhf.report.thumbnails import Thumbnails
from dsrlhf.report.viewer import BlockStore, pack, page_script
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


def page_path(folders: Sequence[Path], out: Path | None) -> Path:
    out = out or folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")
    if out.suffix not in (".html", ".htm"):
        raise InputError(f"--out {out} must end in .html.")
    require_own([out], "Or name another page with --out.")
    return out


def version_file(page: Path) -> Path:
    return page.with_name(f"{page.stem}.dsrlhf-watch.css")


def write_report(
    folders: Sequence[Path],
    out: Path | None = None,
    version: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Path:
    """A page with a `version` reloads itself once `version_file` has another. `say` is told which runs are best."""
    out = page_path(folders, out)
    pipelines, unread = read_runs(folders)
    records = list(chain(*pipelines))
    colours = {record.folder: colour_of(number) for number, stages in enumerate(pipelines) for record in stages}
    blocks = BlockStore(out)
    runs = {record.folder: _run(record, blocks) | {"colour": colours[record.folder]} for record in records}
    # A pipeline's overview has its last stage's verdict, and the findings of all its stages.
    overviews = [
        runs[stages[-1].folder]
        | {"problems": ranked_problems(stages), "is_pipeline": len(stages) > 1}
        | {"offenders": [example for record in stages for example in offenders(record)]}
        for stages in pipelines
    ]
    ranked = rankings(pipelines) if len(pipelines) > 1 else []
    evaluations = [folder for record in records for folder in record.evaluations.values()]
    has_viewer = any(run["rollouts"] for run in runs.values())
    page = _template().render(
        names=[folder.resolve().name for folder in folders],
        rankings=ranked,
        unread=unread,
        runs=runs,
        overviews=overviews,
        sections=list(_sections(records, runs, colours)),
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        blocks=blocks,
        thumbnails=Thumbnails([*(record.folder for record in records), *evaluations]),
        has_viewer=has_viewer,
        script=page_script() if has_viewer or version else None,
        version=version,
        version_url=quote(os.fsencode(version_file(out).name)),
        endings=ENDINGS,
        leading_findings=_LEADING_FINDINGS,
    )
    replace_text(out, page)
    blocks.remove_stale_files()
    for ranking in ranked:
        if len(ranking.standings) > 1:
            say(ranking.headline)
    return out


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


def _sections(
    all_records: Sequence[Record], runs: dict[Path, dict[str, Any]], colours: dict[Path, str]
) -> Iterator[dict[str, Any]]:
    """One for each stage. Its runs with the same rewards and data share their charts."""
    for stage, title in _TITLES.items():
        if records := [record for record in all_records if record.stage == stage]:
            differing, shared = settings_of([record.settings for record in records])
            yield {
                "id": stage,
                "title": title,
                "runs": [runs[record.folder] for record in records],
                "set_apart_by": what_sets_apart(records),
                "groups": [
                    {
                        "runs": [runs[record.folder] for record in group],
                        "has_events": any(event.action in EVENT_COLOURS for one in group for event in one.events),
                        "charts": list(charts(group, colours)),
                        "constants": constants(group),
                    }
                    for group in comparable(records)
                ],
                "differing": [[key, *values] for key, values in differing.items()],
                "shared": list(shared.items()),
            }


def _run(record: Record, blocks: BlockStore) -> dict[str, Any]:
    return {
        "name": record.name,
        "folder": record.folder,
        "has_steps": bool(record.rows),
        "state": "stopped early" if record.has_finished and record.ending else record.status.get("state", ""),
        "step": record.status.get("step"),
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
