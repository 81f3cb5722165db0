"""A reward outside a run, and scoring a file with it. Torch and DeepSpeed load only if a model is needed."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from dsrlhf.config.reward import Part, ScoringSettings
from dsrlhf.data.conversations import parse_conversation
from dsrlhf.data.fingerprint import forget_work, lasting_part
from dsrlhf.data.image_rows import ImageRules, places_images, stray_columns, with_images
from dsrlhf.data.importing.cells import Cells, Choices, text_of, turns_of
from dsrlhf.data.importing.conversion import Conversion
from dsrlhf.data.importing.layouts import Layouts
from dsrlhf.data.importing.readers import TITLE, Reading, read_records
from dsrlhf.data.importing.sources import Source, folder_of, shown
from dsrlhf.data.rows import IMAGE_COLUMNS, MEDIA_COLUMNS, Values, as_in_file, naming_row
from dsrlhf.data.tables import fields_of, format_of, is_encoded, write_rows
from dsrlhf.errors import InputError
from dsrlhf.files import Spool, sync, writing
from dsrlhf.rewards.functions import RewardFunctions, check_parts, mix
from dsrlhf.rewards.reward import Sample, WeightedSum, pair_samples
from dsrlhf.rewards.rules import PROMPT_RULES
from dsrlhf.run.console import Console

if TYPE_CHECKING:
    from dsrlhf.engine.engine import Engine
    from dsrlhf.engine.setup import EngineSetup
    from dsrlhf.models.source import ModelSource

T = TypeVar("T")
SAMPLES_AT_ONCE = 1024  # to a call of the reward
_VERDICTS = Path("outputs")  # the folder of a judge's cache

# The options that change no score.
_HOW_IT_RUNS = {"workers", "concurrency", "timeout_seconds", "judge_url", "judge_concurrency", "judge_retries"}
_SURROGATE = re.compile("[\ud800-\udfff]")
Entry = tuple[dict[str, Any], Sample]


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


class OfflineReward:
    """Under a launcher, every rank makes the same calls."""

    def __init__(
        self,
        settings: ScoringSettings,
        console: Console,
        trust_remote_code: bool = False,
        raw: bool = True,
        callables: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self.console = console
        self.trust_remote_code = trust_remote_code
        self._settings = settings
        self._raw = raw
        self._setup: EngineSetup | None = None
        self.parts = settings.reward.all_parts()
        if not self.parts:
            raise InputError("Name a reward, with --model, --rule, --function or --judge.")
        check_parts(self.parts)
        self.reward_fns = RewardFunctions.load(self.parts, callables)
        self._closing = ExitStack()
        self._closing.callback(self.reward_fns.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._closing.close()
        if kind is None and any(part.kind == "judge" for part in self.parts):
            forget_work(_VERDICTS)

    def __str__(self) -> str:
        return " with ".join(part.value for part in self.parts)

    def start(self, sampler_ranks: int = 1) -> "EngineSetup":
        """Joins the distributed job, once. From then on, rules and functions too are spread over the ranks."""
        if self._setup is None:
            from dsrlhf.engine.launch import start
            from dsrlhf.engine.setup import EngineSetup

            engine = self._settings.engine
            groups = {"rollout.tensor_model_parallel_size": sampler_ranks}
            self._setup = EngineSetup.frozen(engine, start(engine.timeout_minutes), groups)
        return self._setup

    def wait_for_ranks(self) -> None:
        if self._setup:
            self._setup.world.gather(None)

    def chunk_size(self, samples: int) -> int:
        """A judge that ranks must see all the responses to a prompt, wherever they stand."""
        return samples if any(part.ranks for part in self.parts) else SAMPLES_AT_ONCE

    def identity(self) -> list[Any]:
        return scorer_identity(self.parts, self.reward_fns, self.trust_remote_code)

    def engine(self, kind: Any, source: "ModelSource") -> "Engine[Any]":
        from dsrlhf.eval.asking import frozen_engine

        return frozen_engine(self.start(), self._closing, self.console, kind, source)

    @cached_property
    def reward(self) -> WeightedSum:
        if self._setup is None and all(part.is_program for part in self.parts):
            return mix(self.parts, self.reward_fns.by_key)
        from dsrlhf.rewards.assembly import Assembly
        from dsrlhf.run.resolver import ModelResolver

        world = self.start().world
        resolver = ModelResolver(self.start(), self._closing, self.trust_remote_code)
        assembly = Assembly(self.parts, self.reward_fns, resolver.source, _VERDICTS)
        return assembly.start(self.parts, world, self.engine, self.console.say, self._raw)

    def check_rows(self, data: Conversion, rows: Sequence[int] | NDArray[np.intp]) -> None:
        """A file has a column if any of its rows does."""
        present: dict[str, dict[str, None]] = defaultdict(dict)  # by file
        for name, _, values in (data.rows[row] for row in rows):
            present[name] |= dict.fromkeys(as_in_file(values))
        for name, columns in present.items():
            self.reward_fns.check_columns(name, columns)
        for name, number, values in (data.rows[row] for row in rows):
            with naming_row(name, number):
                self.reward_fns.check_row(as_in_file(values))

    def check_prompts(self, data: Conversion, policy: str) -> None:
        """For a policy that is to answer them."""
        self.check_rows(data, range(len(data.rows)))
        rules = ImageRules.of_models(policy)
        for name, number, values in (data.rows[row] for row in range(len(data.rows))):
            with naming_row(name, number):
                with_images(values, None, rules, self.reward_fns.named_columns)

    def with_images(self, values: Values, folder: Path | None) -> Values:
        """Unless a model, a judge or a parameter `images` reads them, unplaced images stay as the file has them."""
        are_read = "images" in self.reward_fns.named_columns or not all(part.is_program for part in self.parts)
        if not (are_read or places_images(values)):
            return values
        return with_images(values, folder, self._image_rules, self.reward_fns.named_columns)

    @cached_property
    def _image_rules(self) -> ImageRules:
        readers = [part.value for part in self.parts if part.loads_weights and part.options.input != "response"]
        return ImageRules.of_models(*readers)

    def margins(self, data: Conversion, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """For the pairs in `rows`: the score of `chosen` minus that of `rejected`."""
        if self.reward_fns.by_key or self.reward_fns.judge_prompts:
            self.check_rows(data, rows)

        def pair_at(row: int) -> Values:
            name, number, values = data.rows[row]
            with naming_row(name, number):
                return self.with_images(values, None)

        pairs = map(pair_at, rows)
        columns_among = self.reward_fns.columns_among
        samples = (sample for pair in pairs for sample in pair_samples(pair, columns_among(as_in_file(pair))))
        scores: list[float] = []
        reward = self.reward
        with self.console.progress("score", 2 * len(rows)):
            for chunk in chunks(samples, self.chunk_size(2 * len(rows))):
                scores += reward(chunk).total
                self.console.advance(len(scores), "", len(chunk))
        return np.nan_to_num(np.array(scores[0::2]) - np.array(scores[1::2]))  # without a verdict, neither is preferred


def score_file(
    sources: Sequence[Source], reading: Reading, choices: Choices, scorer: OfflineReward, out: Path, writes: bool = True
) -> str:
    """Every row is checked before the first is scored. Returns a summary."""
    with writing(out, resumes=False):
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".dsrlhf-", dir=out.parent)
    with (
        scratch,
        closing(Spool[Entry](Path(scratch.name, "read"))) as entries,
        closing(Spool[dict[str, Any]](Path(scratch.name, "scored"))) as scored,
    ):
        with writing(out, resumes=False):
            for source in sources:
                for entry in _entries(source, reading, Layouts(choices), scorer):
                    entries.append(entry)
        if not len(entries):
            raise InputError(f"{', '.join(map(shown, sources))} has no rows.")

        total, with_score = _score_entries(entries, scorer, scored, out)
        if writes:
            _write(scored, sources, Path(scratch.name, "out"), out)
    summary = f"Wrote {len(scored)} rows to {out}"
    summary += f", with a mean score of {total / with_score:.4g}." if with_score else "."
    if with_score < len(scored):
        summary += f" {len(scored) - with_score} have none, as their verdict could not be read or no function applied."
    return summary


def _score_entries(
    entries: Spool[Entry], scorer: OfflineReward, scored: Spool[dict[str, Any]], out: Path
) -> tuple[float, int]:
    """Appends each row to `scored`. Returns the sum of the scores, and how many rows have one."""
    reward = scorer.reward
    total = 0.0
    count = 0
    with scorer.console.progress("score", len(entries)):
        for chunk in chunks((entries[row] for row in range(len(entries))), scorer.chunk_size(len(entries))):
            scores = reward([sample for _, sample in chunk])
            known = [score for score in scores.total if not math.isnan(score)]
            total += sum(known)
            count += len(known)
            columns: dict[str, Any] = {"score": scores.total}
            columns |= {f"reward/{name}": column for name, column in scores.components.items()}
            with writing(out, resumes=False):
                for index, (values, _) in enumerate(chunk):
                    added: dict[str, Any] = {name: _or_null(column[index]) for name, column in columns.items()}
                    added |= {f"extra/{name}": texts[index] for name, texts in scores.extras.items()}
                    scored.append(_with_earlier_score(values) | added)
            scorer.console.advance(len(scored), f"mean {total / max(count, 1):.3f}", len(chunk))
    return total, count


def _or_null(score: float | None) -> float | None:
    return None if score is None or math.isnan(score) else score


def _with_earlier_score(values: dict[str, Any]) -> dict[str, Any]:
    """A row that was scored before keeps that score as `earlier_score`, and loses its reward/* columns."""
    if "score" not in values:
        return values
    kept = {name: value for name, value in values.items() if not name.startswith("reward/")}
    return kept | {"earlier_score": values["score"]}


def _write(scored: Spool[dict[str, Any]], sources: Sequence[Source], partial: Path, out: Path) -> None:
    """The columns of a single Parquet input keep their types."""
    only = sources[0] if len(sources) == 1 else None
    own = fields_of(only) if isinstance(only, Path) and format_of(only.name) == "parquet" else []
    known = [f for f in own if not is_encoded(f) and not re.match(r"(earlier_)?score$|reward/", f.name)]
    with writing(out, resumes=False):
        write_rows(partial, lambda: ((scored[row], scored.size_of(row)) for row in range(len(scored))), known)
        sync(partial)
        partial.replace(out)


def _entries(source: Source, reading: Reading, layouts: Layouts, scorer: OfflineReward) -> Iterator[Entry]:
    name = shown(source)
    folder = folder_of(source)
    mapping = layouts.choices.mapping
    announced = {"response"}
    present: dict[str, None] = {}  # the columns of any row so far
    reads_prompt = any(part.kind != "rule" or part.value in PROMPT_RULES for part in scorer.parts)
    for number, values, problem in read_records(source, reading, layouts.choices.is_known):
        if problem and problem.reason == TITLE:
            continue
        try:
            if problem:
                raise problem
            cells = layouts.cells(values)
            for field in ("response", *mapping):
                if field not in cells:
                    raise InputError(f"it has no {field}, only {', '.join(cells.values)}. Use --map {field}=COLUMN")
            if reads_prompt and not cells.has_prompt and not layouts.needs_no_prompt(cells):
                raise InputError(
                    f"it has no prompt, only {', '.join(cells.values)}. Use --map prompt=COLUMN or --prompt"
                )
            columns = cells.values | as_in_file(values)
            if cells.fields.get("ground_truth") not in (None, cells.fields["response"]):
                columns["ground_truth"] = cells["ground_truth"]
            if "ground_truth" in mapping and isinstance(columns.get("reward_model"), dict):  # rules look there first
                columns["reward_model"] = columns["reward_model"] | {"ground_truth": cells["ground_truth"]}
            if "data_source" in mapping:
                columns["data_source"] = cells["data_source"]
            wanted = scorer.reward_fns.columns_among(columns)
            place = partial(scorer.with_images, folder=folder)
            sample = _sample(cells, {key: value for key, value in columns.items() if key in wanted}, place)
        except InputError as error:
            raise InputError(f"{name}, row {number}: {str(error).rstrip('.')}.") from None
        present |= dict.fromkeys(columns)
        try:
            scorer.reward_fns.check_row(columns)
        except InputError as error:
            scorer.reward_fns.check_columns(f"{name}, row {number}", present)  # the likelier cause
            raise InputError(f"{name}, row {number}: {error}") from None
        response_column = cells.fields["response"]
        if response_column not in announced:
            announced.add(response_column)
            scorer.console.say(f"{name}: scoring the column {response_column}")
        yield values, sample
    if present:
        scorer.reward_fns.check_columns(name, present)


def _sample(cells: Cells, columns: dict[str, Any], with_images: Callable[[Values], Values]) -> Sample:
    response = cells["response"]
    has_turns = isinstance(response, list | dict)
    values = with_images(
        {"prompt": cells.with_context(cells.prompt_turns(may_be_empty=True))}
        | ({"response": turns_of(response, "response", "assistant")} if has_turns else {})
        | {name: cells.values[name] for name in (*MEDIA_COLUMNS, *stray_columns(cells.values)) if name in cells.values}
        | cells.tools()
        | cells.template_variables()
    )
    columns |= {name: values[name] for name in IMAGE_COLUMNS if name in columns and name in values}
    prompt = parse_conversation(values, "prompt", "user")
    if has_turns:
        turns = parse_conversation(values, "response", "assistant").messages
        if turns[: len(prompt.messages)] == prompt.messages:  # the column holds the whole conversation
            turns = turns[len(prompt.messages) :]
    else:
        turns = [{"role": "assistant", "content": text_of(response, "response")}]
    if not turns:
        raise InputError("its response only repeats the prompt")
    if any(_SURROGATE.search(turn["content"]) for turn in prompt.messages + turns):
        raise InputError("it has broken Unicode, half of a surrogate pair")
    return Sample(prompt, turns[-1]["content"], columns, turns)


def scorer_identity(parts: Sequence[Part], reward_fns: RewardFunctions, trust_remote_code: bool) -> list[Any]:
    """What decides a response's score, as far as it can be compared."""
    from dsrlhf.models.saved import SavedModel

    local = [part.value for part in parts if part.loads_weights]
    return [
        [(part.key, part.weight, part.options.model_dump(exclude=_HOW_IT_RUNS)) for part in parts],
        [part.options.timeout_seconds for part in parts if part.kind == "rule"],  # slower code fails
        [SavedModel.of_any_kind(name, trust_remote_code).fingerprint for name in local],
        list(map(lasting_part, reward_fns.fingerprints(parts).values())),
        [prompt.identity for prompt in reward_fns.judge_prompts.values()],
    ]
