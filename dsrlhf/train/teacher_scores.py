"""A teacher's scores for a reward model's pairs. It scores each response once, and is gone before training starts."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dsrlhf.config.reward import Part, RewardOptions
from dsrlhf.config.stages import RewardModelSettings
from dsrlhf.data.conversations import CONVERSATION_COLUMNS
from dsrlhf.data.fingerprint import UNKNOWN, contents_digest, is_intact, result_name, seal, unfinished_work
from dsrlhf.data.image_rows import with_images
from dsrlhf.data.importing.layouts import score_of
from dsrlhf.data.rows import IMAGE_COLUMNS, naming_row
from dsrlhf.data.tables import REQUIRED_COLUMNS, column_names, count_rows, read_rows, write_table
from dsrlhf.engine.memory import free_memory
from dsrlhf.errors import InputError
from dsrlhf.files import writing
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rewards.llm_judge import are_too_many_unreadable
from dsrlhf.rewards.reward import Reward, Sample, pair_samples
from dsrlhf.rewards.verdicts import judge_prompt
from dsrlhf.train.data import TRAIN, VAL
from dsrlhf.train.stage import Stage

_SCORES = ("chosen_score", "rejected_score")
_CHUNK = 4096  # pairs, which is also the most work that an interruption loses
Margins = NDArray[np.float64]  # [rows]: the score of `chosen` less that of `rejected`


def teacher_margins(settings: RewardModelSettings, stage: Stage) -> list[Margins] | None:
    """For every training row and every validation row. None without a teacher."""
    if part := settings.teacher.part:
        with stage.briefly() as brief:
            margins = _TeacherScores(part, settings, brief).margins()
        stage.inputs.reward_fns.close()
        free_memory()
        return margins
    if settings.teacher.weight is not None:
        return [_stored_margins(stage.data.files(key), needed=key == TRAIN) for key in (TRAIN, VAL)]
    if all(set(_SCORES) <= set(column_names(file)) for file in stage.data.files(TRAIN)):
        stage.run.console.say("The pairs' scores are not used. To distil them, set teacher.weight.")
    return None


def _stored_margins(files: Sequence[Path], needed: bool) -> Margins:
    """NaN for validation rows without scores, which are judged by their labels alone."""

    def margins() -> Iterator[float]:
        for file in files:
            if not set(_SCORES) <= set(column_names(file)):
                if needed:
                    raise InputError(
                        f"teacher.weight needs teacher.model, .rule or .function, or the columns chosen_score and "
                        f"rejected_score, which {file} lacks."
                    )
                yield from [math.nan] * count_rows([file])
                continue
            for row in read_rows([file], _SCORES):
                try:
                    chosen, rejected = (score_of(row.values.get(name), name) for name in _SCORES)
                    yield chosen - rejected
                except InputError as error:
                    if needed:
                        raise InputError(f"{row.where}: {error}. teacher.weight needs both scores.") from None
                    yield math.nan

    return np.fromiter(margins(), np.float64)


class _TeacherScores:
    """Its cache is by the content of each sample, so it serves a subset, other labels and another student too."""

    def __init__(self, part: Part, settings: RewardModelSettings, stage: Stage) -> None:
        self._part = part
        self._stage = stage
        name = result_name(*_identity(part, stage))
        self._folder = Path(settings.teacher.cache_dir or settings.output_dir / "teacher") / name
        self._reward: Reward | None = None

    def margins(self) -> list[Margins]:
        world = self._stage.run.world
        say = self._stage.run.console.say
        keys = [world.on_main(partial(self._sample_keys, key, self._stage.data.files(key))) for key in (TRAIN, VAL)]
        wanted, first, place = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
        scores = world.on_main(lambda: self._cached(wanted))
        to_score = np.zeros(len(place), bool)
        to_score[first[np.isnan(scores)]] = True
        total = int(to_score.sum())
        done = 0
        say(f"{self._part}: {total} responses to score, {len(wanted) - total} cached in {self._folder}")

        every = enumerate(sample for key in (TRAIN, VAL) for sample in self._samples(key))
        missing = ((index, sample) for index, sample in every if to_score[index])
        while done < total and (chunk := list(islice(missing, 2 * _CHUNK))):
            at = place[[index for index, _ in chunk]]
            scores[at] = self._score([sample for _, sample in chunk])
            world.on_main(partial(self._store, wanted[at], scores[at]))
            done += len(chunk)
            say(f"  scored {done} of {total}")
        unread = int(np.isnan(scores).sum())
        if unread and self._part.kind == "function":
            if unread == len(scores):
                raise InputError(f"{self._part} returned None for every response.")
            say(f"{self._part} returned None for {unread} responses. Their pairs get no loss from the teacher.")
        elif unread:
            if unread == len(scores):
                raise InputError(f"None of the verdicts of {self._part} could be read. See verdicts.jsonl.")
            if are_too_many_unreadable(unread, len(scores)):
                prefix = self._part.prefix
                raise InputError(
                    f"{unread} of the {len(scores)} verdicts of {self._part} could not be read. See verdicts.jsonl, "
                    f"and change {prefix}.judge_prompt, {prefix}.judge_scale or {prefix}.judge_max_tokens."
                )
            say(f"{unread} verdicts could not be read. Their pairs get no loss from the teacher.")
        return [sides[0::2] - sides[1::2] for sides in np.split(scores[place], [len(keys[0])])]

    def _sample_keys(self, key: str, files: Sequence[Path]) -> NDArray[np.int64]:
        """They are kept, so that a resume need not read the rows."""
        file = self._folder / f"rows-{contents_digest(files)}.npy"
        if is_intact(file):
            stored: NDArray[np.int64] = np.load(file)
            return stored
        keys = np.fromiter(map(_key, self._samples(key)), np.int64)
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, keys)
        seal(file)
        return keys

    def _samples(self, key: str) -> Iterator[Sample]:
        columns = self._stage.inputs.reward_fns.columns_among(self._stage.data.column_names(key))
        read = {*REQUIRED_COLUMNS["preference"], *CONVERSATION_COLUMNS, *IMAGE_COLUMNS, *columns}
        for row in read_rows(self._stage.data.files(key), read):
            with naming_row(*row.origin):
                values = with_images(row.values, row.file.parent, self._stage.data.image_rules, columns)
            yield from pair_samples(values, columns)

    def _score(self, samples: list[Sample]) -> list[float]:
        stage = self._stage
        parts = [self._part]
        if not self._reward:
            assembly = Assembly(parts, stage.inputs.reward_fns, stage.models.resolver.source, stage.settings.output_dir)
            engine = partial(stage.models.engine, role="teacher")
            self._reward = assembly.start(parts, stage.run.world, engine, stage.run.console.say, raw=True)
        return self._reward(samples).total

    def _cached(self, wanted: NDArray[np.int64]) -> NDArray[np.float64]:
        """NaN where there is none. `wanted` is sorted."""
        scores = np.full(len(wanted), np.nan)
        for file in sorted(self._folder.glob("*.parquet")):
            if not is_intact(file):
                continue  # those responses are scored again
            table = pq.read_table(file, columns=["key", "score"])
            table = table.filter(~np.isnan(table["score"].to_numpy()))
            keys = table["key"].to_numpy()
            at = np.searchsorted(wanted, keys) % len(wanted)
            scores[at[wanted[at] == keys]] = table["score"].to_numpy()[wanted[at] == keys]
        return scores

    def _store(self, keys: NDArray[np.int64], scores: NDArray[np.float64]) -> None:
        rows = [{"key": key, "score": score} for key, score in zip(keys.tolist(), scores.tolist(), strict=True)]
        file = self._folder / f"{uuid4().hex}.parquet"
        with writing(self._folder):
            write_table(file, rows)
        seal(file)


def _identity(part: Part, stage: Stage) -> list[Any]:
    """All that decides a response's score."""
    folder = stage.run.folder
    known = folder.inputs.get(part.key, part.value)
    options = part.options.model_dump(
        include=set(RewardOptions.model_fields) - {part.kind, "timeout_seconds", "concurrency"}
    )
    identity = [known, options, judge_prompt(part).identity if part.kind == "judge" else None]
    if part.loads_weights:
        return [*identity, stage.setup.dtype, stage.settings.quantizes("teacher")]
    if part.kind == "judge" or known.endswith(UNKNOWN):
        return [*identity, stage.run.world.on_main(partial(unfinished_work, folder.path))]
    return identity


def _key(sample: Sample) -> int:
    content = [sample.prompt.messages, sample.prompt.tools, sample.turns, sample.columns]
    content += [sample.prompt.variables] if sample.prompt.variables else []
    digest = hashlib.blake2b(json.dumps(content, sort_keys=True, default=str).encode(), digest_size=8)
    return int.from_bytes(digest.digest(), signed=True)
