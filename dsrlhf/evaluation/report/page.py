"""Puts the report together."""

import os
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2

from dsrlhf.errors import InputError, printable
from dsrlhf.evaluation import wording
from dsrlhf.evaluation.report.charts import COLOURS, MARKS, charts
from dsrlhf.evaluation.report.findings.ranking import ranked_findings
from dsrlhf.evaluation.report.outcome import outcome
from dsrlhf.evaluation.report.record import Record, find_records
from dsrlhf.evaluation.report.samples import before_and_after, suspects
from dsrlhf.evaluation.report.viewer.blocks import BlockStore
from dsrlhf.evaluation.report.viewer.packing import pack
from dsrlhf.evaluation.report.viewer.script import viewer_script
from dsrlhf.files import replace_text
from dsrlhf.runs.console import duration

_TITLES = {
    "ppo": "Policy optimisation",
    "dpo": "Direct preference optimisation",
    "rm": "Reward model",
    "sft": "Supervised fine-tuning",
}
_PHASES = {
    "gen": "generating",
    "reward": "scoring",
    "old_log_prob": "the actor's log-probs",
    "ref": "the reference's log-probs",
    "values": "the critic's values",
    "adv": "advantages",
    "update_critic": "updating the critic",
    "update_actor": "updating the actor",
    "update_model": "updating the model",
    "testing": "validating",
    "eval": "evaluating",
    "save_checkpoint": "saving",
}
_MOST_EVENTS = 60
_LEADING_FINDINGS = 5


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    out = out or folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")
    if out.suffix not in (".html", ".htm"):
        raise InputError(f"--out {out} must end in .html.")
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [str(path.relative_to(shared)) for path in paths]
    found = [find_records(folder, name) for folder, name in zip(folders, names, strict=True)]
    blocks = BlockStore(out)
    runs = {record.folder: _run(record, blocks) for records in found for record in records}

    sections = []
    for stage, title in ({"eval": "Evaluation"} | _TITLES).items():
        if records := [record for of_folder in found for record in of_folder if record.stage == stage]:
            coloured = [runs[record.folder] | {"colour": colour} for record, colour in zip(records, cycle(COLOURS))]
            marked = any(event.action in MARKS for record in records for event in record.events)
            section = {"id": stage, "title": title, "runs": coloured, "marked": marked, "charts": list(charts(records))}
            sections.append(section | {"settings": _settings(records)})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    written = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
    openers = [
        runs[records[-1].folder] | {"findings": ranked_findings(records), "is_pipeline": len(records) > 1}
        for records in found
    ]
    script = viewer_script() if any(run["rollouts"] for run in runs.values()) else None
    page = environment.get_template("page.html").render(
        names=names,
        openers=openers,
        sections=sections,
        written=written,
        blocks=blocks,
        script=script,
        leading_findings=_LEADING_FINDINGS,
    )
    replace_text(out, page)
    blocks.remove_stale_files()
    return out


def _run(record: Record, blocks: BlockStore) -> dict[str, Any]:
    return {
        "name": record.name,
        "folder": record.folder,
        "has_steps": bool(record.rows),
        "verdict": outcome(record),
        "evaluation": wording.table(record.evaluation[1]) if record.evaluation else None,
        "examples": before_and_after(record),
        "suspects": suspects(record),
        "rollouts": pack(record, blocks),
        "events": record.events[-_MOST_EVENTS:],
        "earlier_events": max(len(record.events) - _MOST_EVENTS, 0),
        "times": _times(record),
    }


def _times(record: Record) -> list[tuple[str, str, float]]:
    """Each phase, with its duration and its share. Abandoned attempts took time too."""
    seconds: Counter[str] = Counter()
    for rows in (record.rows, *record.abandoned):
        for phase, label in _PHASES.items():
            spent = sum(row.get(f"timing_s/{phase}", 0) for row in rows)
            seconds[label if rows is record.rows else "abandoned attempts"] += spent  # type: ignore[assignment]
    total = seconds.total()
    return [(label, duration(spent), spent / total) for label, spent in seconds.most_common() if spent > total / 500]


def _settings(records: Sequence[Record]) -> dict[str, list[list[str]]]:
    """Rows of a key and each run's value: those that differ between the runs, and the others."""
    keys = dict.fromkeys(key for record in records for key, value in record.settings.items() if value)
    rows = [[key, *(str(record.settings.get(key) or "") for record in records)] for key in keys]
    return {
        "differing": [row for row in rows if len(set(row[1:])) > 1],
        "shared": [row[:2] for row in rows if len(set(row[1:])) == 1],
    }
