"""`dsrlhf eval REWARD_MODEL`: how often each model scores a pair's chosen response above its rejected one."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dsrlhf.config.adapter import changes_of
from dsrlhf.config.eval import PairEvalSettings
from dsrlhf.config.model_paths import weights_folder
from dsrlhf.data.fingerprint import result_name
from dsrlhf.data.image_rows import ImageRules, with_images
from dsrlhf.data.importing.conversion import Conversion
from dsrlhf.data.importing.prepare import describe, require_rows
from dsrlhf.data.rows import Values, as_in_file, naming_row
from dsrlhf.eval.answers import evenly
from dsrlhf.eval.offline import SAMPLES_AT_ONCE, chunks
from dsrlhf.eval.summary import (
    PAIR_REJECTS,
    PAIR_SCORES,
    Metrics,
    Results,
    Summary,
    clustered_interval,
    replacing_results,
    write_with_columns,
)
from dsrlhf.rewards.reward import Reward, Sample, pair_samples
from dsrlhf.run.console import Console

_MAX_SUBSETS = 100
Scored = NDArray[np.float64]  # [pairs, 3]: the chosen response's score, the rejected one's, and 1 if either was cut


def is_reward_model(name: str, trust_remote_code: bool) -> bool:
    """A whole model in a folder is known without torch, so that mistakes in the data are found before that loads."""
    folder = weights_folder(name)
    if folder and not changes_of(name):
        with suppress(OSError, ValueError, AttributeError, TypeError):  # loading it explains those
            config = json.loads((folder / "config.json").read_bytes())
            classes = config.get("architectures") or ()
            return bool(config.get("dsrlhf_scalar_head") or any("ForSequenceClassification" in c for c in classes))
    from dsrlhf.models.saved import SavedModel

    return SavedModel.of_any_kind(name, trust_remote_code).is_scorer


class PairTask:
    """Every row is checked here."""

    def __init__(self, data: Conversion, name: str, limit: int | None, images: ImageRules) -> None:
        require_rows(data)
        self._data = data
        self.name = name
        rows = evenly(range(len(data.rows)), limit)
        self._pairs = [data.rows[row] for row in rows]
        self.samples: list[Sample] = []  # each pair's chosen response, then its rejected one
        for file, number, values in self._pairs:
            with naming_row(file, number):
                self.samples += pair_samples(with_images(values, None, images), ["prompt"])

        # Pairs with one prompt are right or wrong together. Data without prompts has one for all, which says nothing.
        prompts = data.keys["prompt"]
        self._clusters = (prompts if len(np.unique(prompts)) > 1 else data.keys["row"])[rows]
        self.notes = [*data.notes, *describe(data)]
        if data.rejected:
            self.notes.append(f"The rejected rows count for no model. They are in {PAIR_REJECTS}.")
        if len(rows) < len(data.rows):
            self.notes.append(f"eval.limit takes {len(rows)} of the {len(data.rows)} pairs.")
        longer = float((data.keys["longer"][rows] > 0).mean())
        self.notes.append(f"Always choosing the longer response would have an accuracy of {longer:.1%}.")
        self._subsets = np.array([_subset_of(file, values) for file, _, values in self._pairs], object)
        self._labels = sorted(set(self._subsets))
        if len(self._labels) > _MAX_SUBSETS:
            self.notes.append(f"Its {len(self._labels)} subsets are not listed, as the limit is {_MAX_SUBSETS}.")

    def summary(self, scored: Mapping[str, Scored]) -> Summary:
        signs = {name: np.sign(scores[:, 0] - scores[:, 1]) for name, scores in scored.items()}
        models = []
        for name, sign in signs.items():
            figures = self._by_subset("accuracy", sign > 0, (0, 1))
            figures["tie_rate"] = clustered_interval((sign == 0).astype(float), self._clusters, (0, 1))
            counted = {"right": sign > 0, "ties": sign == 0, "wrong": sign < 0, "truncated": scored[name][:, 2]}
            counts = {"pairs": len(sign)} | {key: int(mask.sum()) for key, mask in counted.items()}
            counts |= {"rows_read": self._data.read, "rows_rejected": self._data.rejected.total()}
            models.append(Results(name=name, figures=figures, counts=counts))
        first, *others = ((sign > 0).astype(float) for sign in signs.values())
        comparisons = [self._comparison(other - first) for other in others]
        return Summary(
            task=self.name,
            marker="the pairs' labels",
            identity=result_name(repr(self.samples)),
            notes=self.notes,
            models=models,
            comparison=comparisons[-1] if comparisons else None,
            other_comparisons=comparisons[:-1],
            kind="pairs",
        )

    def _comparison(self, gains: NDArray[np.float64]) -> Results:
        counts = {"wins": int((gains > 0).sum()), "ties": int((gains == 0).sum()), "losses": int((gains < 0).sum())}
        return Results(name="comparison", figures=self._by_subset("accuracy_gain", gains, (-1, 1)), counts=counts)

    def _by_subset(self, name: str, values: NDArray[np.generic], bounds: tuple[float, float]) -> Metrics:
        masks = {name: np.ones(len(values), bool)}
        if 1 < len(self._labels) <= _MAX_SUBSETS:
            masks |= {f"{name}/{label}": self._subsets == label for label in self._labels}
        return {
            key: clustered_interval(values[of].astype(float), self._clusters[of], bounds) for key, of in masks.items()
        }

    def write(self, out: Path, summary: Summary, scored: Mapping[str, Scored]) -> None:
        rows = []
        for model, scores in scored.items():
            for (file, number, values), subset, row in zip(self._pairs, self._subsets, scores.tolist(), strict=True):
                chosen, rejected, is_cut = row
                result = {"model": model, "file": file, "row": number, "category": subset}
                result |= {"chosen_score": chosen, "rejected_score": rejected, "truncated": bool(is_cut)}
                rows.append((result, as_in_file(values)))
        with replacing_results(out, summary):
            write_with_columns(out / PAIR_SCORES, rows)
            if self._data.rejected:
                self._data.flush_rejects()
                shutil.copyfile(self._data.rejects_file, out / PAIR_REJECTS)


def _subset_of(file: str, values: Values) -> str:
    return next((str(values[name]) for name in ("subset", "data_source") if values.get(name) not in (None, "")), file)


def judge_reward_models(
    names: Sequence[str], task: PairTask, settings: PairEvalSettings, out: Path, console: Console, trust_code: bool
) -> Summary:
    """Collective. All are checked first, and then loaded one at a time."""
    from dsrlhf.engine.launch import start
    from dsrlhf.engine.memory import free_memory
    from dsrlhf.engine.setup import EngineSetup
    from dsrlhf.eval.asking import frozen_engine
    from dsrlhf.models.scorer import Classifier, Usage
    from dsrlhf.rewards.model import ModelReward
    from dsrlhf.run.resolver import ModelResolver

    world = start(settings.engine.timeout_minutes)
    setup = EngineSetup.frozen(settings.engine, world)
    scored = {}
    with ExitStack() as merges:
        resolver = ModelResolver(setup, merges, trust_code, out)
        usages = {name: Usage.of(resolver.source("MODEL", name), settings.eval.reading) for name in names}
        for name, usage in usages.items():
            console.say(f"Scoring {len(task.samples) // 2} pairs. {usage}.", bold=True)
            with ExitStack() as engines:
                engine = frozen_engine(setup, engines, console, partial(Classifier.used, usage=usage), usage.source)
                # Raw scores: clipping them would make ties.
                scored[name] = _scored(ModelReward(engine, None, None, usage.reads), task.samples, console)
            del engine
            free_memory()
    summary = task.summary(scored)
    world.on_main(partial(task.write, out, summary, scored))
    return summary


def _scored(reward: Reward, samples: list[Sample], console: Console) -> Scored:
    totals: list[float] = []
    truncated: list[float | None] = []
    with console.progress("responses", len(samples)):
        for chunk in chunks(samples, SAMPLES_AT_ONCE):  # of whole pairs, so two sides that are read alike tie
            scores = reward(chunk)
            totals += scores.total
            truncated += scores.components["truncated"]
            console.reach(len(totals))
    return np.column_stack([np.reshape(totals, (-1, 2)), np.array(truncated, float).reshape(-1, 2).max(1)])
