"""Reward functions, the user's own and the built-in rules: the arguments that they get, and the checks before a run."""

import copy
import math
import random
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dsrlhf.config.model_paths import check_model_folder
from dsrlhf.config.reward import CALLABLE, Part, split_function
from dsrlhf.data import images
from dsrlhf.data.conversations import Conversation
from dsrlhf.data.fingerprint import OF_PROCESS, UNKNOWN
from dsrlhf.data.rows import IMAGE_COLUMNS, cell_for_code
from dsrlhf.data.user_fingerprint import callable_fingerprint, function_fingerprint
from dsrlhf.errors import InputError
from dsrlhf.node import cores_per_rank
from dsrlhf.rewards.calling import LOGGERS, WITH_TURNS, FunctionProgram, Loaded, Results, Signature
from dsrlhf.rewards.reward import (
    BATCH_SECONDS,
    GROUND_TRUTH_COLUMNS,
    Reward,
    Sample,
    Scores,
    Thresholded,
    WeightedSum,
    ground_truth,
)
from dsrlhf.rewards.rules import RuleReward
from dsrlhf.rewards.verdicts import JudgePrompt, judge_prompt
from dsrlhf.workers.in_process import InProcess
from dsrlhf.workers.pool import Pool
from dsrlhf.workers.snapshot import Restored

_SAMPLE_SECONDS = 60.0  # the default time limit of a per-sample function
_MOST_DEFAULT_WORKERS = 8
_TEXTS = ("prompts", "responses")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")  # None where the data lacks them
_TRL_SAMPLED = ("completions", "completion_ids", "environments")
_TRL_EXTRAS = ("trainer_state", *LOGGERS)
_MISSING = {
    "completion_ids": "which only a response that is sampled in this command has",
    "environments": "which only an episode that is played in this command has. Set env.factory",
}


class FunctionReward:
    """Batched, with `responses` or `messages`; batched as in TRL; or per sample as in verl, with `solution_str`."""

    def __init__(
        self, part: Part, runner: Pool | InProcess, loaded: Loaded, function: Callable[..., Any] | None = None
    ) -> None:
        """`function` is given if it came from a script."""
        self.callable = function
        self._label = str(part)
        self._name = split_function(part.value)[1]
        self._runner = runner
        self._loaded = loaded
        self._is_one_of_several = part.key != part.setting
        signature = loaded.signature
        named = signature.named
        self._required = signature.required
        self.takes_every_column = signature.takes_any
        self._per_sample = "solution_str" in named and "responses" not in named
        names_trls = not named.isdisjoint(_TRL_SAMPLED)
        # Beside TRL's arguments, `responses` and `messages` may be columns of the data.
        names_ours = ("responses" in named and "completions" not in named) or ("messages" in named and not names_trls)
        is_ours = self._per_sample or names_ours
        self._keeps_responses_column = {"responses", "completions"} <= named
        self._is_trls = not is_ours
        if not (is_ours or names_trls or signature.takes_any):
            raise InputError(
                f"{part} takes no `responses`. Declare it as {self._name}(prompts, responses), as "
                f"{self._name}(completions, **kwargs) or, per sample, as {self._name}({', '.join(_VERL)})."
            )

        self._parameters = set(named)
        if signature.takes_any and self._is_trls:
            self._parameters |= {*_TRL_SAMPLED, *_TRL_EXTRAS, *(["prompts"] if names_trls else _TEXTS)}
        elif signature.takes_any:
            self._parameters |= set(_VERL if self._per_sample else _TEXTS)
        self._loggers = [name for name in LOGGERS if name in self._parameters]

        options = part.options
        self._seconds = options.timeout_seconds or (_SAMPLE_SECONDS if self._per_sample else BATCH_SECONDS)
        self._at_once = options.concurrency if self._per_sample and signature.is_async else 1
        uses_cores = self._per_sample and not signature.is_async
        self._workers = options.workers or (min(cores_per_rank(), _MOST_DEFAULT_WORKERS) if uses_cores else 1)
        if isinstance(runner, Pool):
            runner.resize(max(runner.size, self._workers))
        # A batched function may compare responses, so it gets them all, unless `workers` splits the batch anyway.
        self.takes_whole_batch = not self._per_sample and not options.workers

    @property
    def fingerprint(self) -> str:
        if self.callable is not None:
            return callable_fingerprint(self.callable)
        file = self._loaded.file
        return (function_fingerprint(f"{file}:{self._name}") if file else self._name) + self._loaded.values

    @property
    def reads_environments(self) -> bool:
        return "environments" in self._parameters

    @property
    def reads_sampling(self) -> bool:
        return self._is_trls or not self._parameters.isdisjoint(_MISSING)

    @property
    def columns(self) -> frozenset[str]:
        """The data columns that it names."""
        columns = frozenset(self._parameters - {*_TEXTS, "solution_str", *_TRL_EXTRAS})
        if self._keeps_responses_column:
            columns |= {"responses"}
        if "ground_truth" in self._parameters:
            columns |= GROUND_TRUTH_COLUMNS
        return columns - set(_TRL_SAMPLED) | {"prompt"} if self._is_trls else columns

    def check_columns(self, file: object, present: Collection[str]) -> None:
        offered = {*present, *_TEXTS, "messages", *_TRL_EXTRAS}
        if "image" in present:
            offered.add("images")
        if "reward_model" in present:
            offered.add("ground_truth")
        offered.update(_VERL if self._per_sample else _TRL_SAMPLED if self._is_trls else _MISSING)
        if missing := sorted(self._required - offered):
            raise InputError(
                f"{self._label} takes `{missing[0]}`, but {file} has no such column. It has: {', '.join(present)}."
            )

    def __call__(self, samples: list[Sample]) -> Scores:
        calls: list[tuple[Any, ...]]
        if self._per_sample:
            calls = list(map(self._call_for_one, samples))
            about = [f"the response {sample.response!r:.60}" for sample in samples]
        else:
            size = max(math.ceil(len(samples) / self._workers), 1)
            calls = [self._call_for_batch(samples[at : at + size]) for at in range(0, len(samples), size)]
            about = [self._name] * len(calls) if self._is_one_of_several else []
        calls = [(self._label, *call, self._loggers) for call in calls]
        results: list[Results] = self._runner.map("score", calls, self._seconds, self._at_once, about)
        return Scores.joined([replace(Scores.of(each.numbers), extras=each.extras) for each in results])

    def close(self) -> None:
        self._runner.close()

    def _seed(self, responses: list[str]) -> int | None:
        """For a worker's global generators. The run's own are checkpointed, but only its main thread draws in order."""
        if self.callable is not None:
            return None
        drawn = random.getrandbits(32) if threading.current_thread() is threading.main_thread() else 0
        return zlib.crc32("".join(responses).encode(errors="replace"), drawn)

    def _call_for_batch(self, samples: list[Sample]) -> tuple[dict[str, Any], list[str], int | None]:
        """Samples of one prompt share their columns here, so each gets a copy."""
        rows = list(map(self._available, samples))
        responses = [sample.response for sample in samples]
        arguments: dict[str, Any] = {
            name: [copy.deepcopy(cell_for_code(row, name)) for row in rows] for name in self._given(samples, rows)
        }
        if self.reads_environments and (snapshots := [sample.snapshot for sample in samples if sample.snapshot]):
            arguments["environments"] = Restored(snapshots)
        return self._completed(arguments, samples[0]), responses, self._seed(responses)

    def _call_for_one(self, sample: Sample) -> tuple[dict[str, Any], str, int | None]:
        row = self._available(sample)
        arguments = {name: cell_for_code(row, name) for name in self._given([sample], [row])}
        arguments["solution_str"] = images.without_keys(sample.episode_text or sample.response)
        return self._completed(arguments, sample), sample.response, self._seed([sample.response])

    def _completed(self, arguments: dict[str, Any], sample: Sample) -> dict[str, Any]:
        for name, why in _MISSING.items():
            if name in self._required and name not in arguments and not self._per_sample:
                raise InputError(f"{self._label} takes `{name}`, {why}.")
        return arguments | {"trainer_state": sample.state} if "trainer_state" in self._parameters else arguments

    def _given(self, samples: list[Sample], rows: Sequence[dict[str, Any]]) -> list[str]:
        """A column that it requires is None where a row lacks it."""
        always = self._required if self._per_sample else self._required - _MISSING.keys()
        given = [name for name in self._parameters if name in always or any(name in row for row in rows)]
        others = [name for sample in samples for name in sample.columns] if self.takes_every_column else []
        return list(dict.fromkeys([*sorted(given), *others]))

    def _available(self, sample: Sample) -> dict[str, Any]:
        messages = sample.conversation.messages
        ids = {} if sample.ids is None else {"completion_ids": sample.ids}
        arguments = {
            "messages": messages,  # unless the data has a column of that name
            **ids,
            **sample.columns,
            "prompts": sample.prompt.last_user_text,
        }
        if "responses" in self._parameters and not (self._keeps_responses_column and "responses" in arguments):
            arguments["responses"] = sample.response
        if self._is_trls:
            arguments |= ids
            if isinstance(text := sample.columns.get("prompt"), str):
                arguments |= {"prompts": text, "completions": sample.episode_text or sample.response}
            else:
                prompt_turns = len(sample.prompt.messages) - bool(sample.prompt.reply_start)
                arguments |= {"prompts": sample.prompt.messages, "completions": messages[prompt_turns:]}
            if sample.completion is not None:
                arguments["completions"] = sample.completion
        if (truth := ground_truth(sample.columns)) is not None:
            arguments["ground_truth"] = truth
        return _with_image_files(arguments, sample) if sample.conversation.images else arguments


def _with_image_files(arguments: dict[str, Any], sample: Sample) -> dict[str, Any]:
    """Turns come in typed parts, as in TRL, and in plain text an image is its mark."""
    given: dict[str, Any] = {"images": [images.marker(key) for key in sample.prompt.images]} | arguments
    for name, value in given.items():
        if name in IMAGE_COLUMNS:
            given[name] = images.as_files(value)
        elif name in WITH_TURNS and isinstance(value, list) and Conversation(value).images:
            given[name] = [images.with_files(turn) if turn["role"] != "assistant" else turn for turn in value]
        elif isinstance(value, str):
            given[name] = images.without_keys(value)
    return given


def _handed_over(part: Part, function: Callable[..., Any] | None) -> FunctionReward:
    if part.options.workers:
        raise InputError(f"{part} cannot run in workers. Remove {part.prefix}.workers.")
    if function is None:
        raise InputError(f"{part} came from a script. Run that script again, or name the function as FILE.py:NAME.")
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    runner = InProcess(FunctionProgram({str(part): function}, file), str(part))
    return FunctionReward(part, runner, Loaded(Signature.of(function)), function)


def _imported(source: Path | str, parts: Sequence[Part]) -> dict[str, FunctionReward]:
    """One setting's functions of one file share their workers, so they share its globals, as they do in TRL."""
    names = {str(part): split_function(part.value)[1] for part in parts}
    label = f"{parts[0].setting}={','.join(part.value for part in parts)}"
    pool = Pool(partial(FunctionProgram.imported, source, names), FunctionProgram.__module__, label)
    try:
        loaded: dict[str, Loaded] = pool.ask("describe")
        return {part.key: FunctionReward(part, pool, loaded[str(part)]) for part in parts}
    except BaseException:
        pool.close()
        raise


@dataclass(frozen=True)
class RewardFunctions:
    """The parts of a reward that need no model, by their setting's key, such as reward.rule."""

    by_key: Mapping[str, RuleReward | FunctionReward] = field(default_factory=dict)
    judge_prompts: Mapping[str, JudgePrompt] = field(default_factory=dict)  # they read columns too
    text_readers: Collection[str] = ()  # the models that read a row's `prompt` as the file has it

    @classmethod
    def load(
        cls, parts: Collection[Part], callables: Mapping[str, Callable[..., Any]] | None = None
    ) -> "RewardFunctions":
        """`callables` are a script's functions, by their entry in the setting, such as `<callable>:f`."""
        prompts = {part.key: judge_prompt(part) for part in parts if part.kind == "judge"}
        by_key: dict[str, RuleReward | FunctionReward] = {}
        by_source: dict[tuple[str, Path | str], list[Part]] = defaultdict(list)
        for part in parts:
            if part.kind == "rule":
                by_key[part.key] = RuleReward(part)
            elif part.kind == "function":
                source = split_function(part.value)[0]
                if source == CALLABLE:
                    by_key[part.key] = _handed_over(part, (callables or {}).get(part.value))
                else:
                    by_source[part.setting, Path(source).resolve() if source.endswith(".py") else source].append(part)
        for (_, file_or_module), sharing in by_source.items():
            by_key |= _imported(file_or_module, sharing)
        text_readers = {part.key for part in parts if part.kind == "model" and part.options.input == "trl"}
        return cls(by_key, prompts, text_readers)

    def fingerprints(self, parts: Iterable[Part]) -> dict[str, str]:
        """Of the functions among those, by setting."""
        found = defaultdict(list)
        for part in parts:
            if isinstance(function := self.by_key.get(part.key), FunctionReward):
                found[part.setting].append(function.fingerprint)
        return {setting: _as_one(each) for setting, each in found.items()}

    @property
    def reads_environments(self) -> bool:
        return any(isinstance(reader, FunctionReward) and reader.reads_environments for reader in self._readers)

    @property
    def reads_sampling(self) -> bool:
        """Whether a score may depend on what only a fresh sample has: its ids, their decoding, or its environment."""
        functions = (reader for reader in self._readers if isinstance(reader, FunctionReward))
        return bool(self.text_readers) or any(function.reads_sampling for function in functions)

    def of(self, parts: Iterable[Part]) -> "RewardFunctions":
        keys = [part.key for part in parts]
        prompts = {key: self.judge_prompts[key] for key in keys if key in self.judge_prompts}
        by_key = {key: self.by_key[key] for key in keys if key in self.by_key}
        return RewardFunctions(by_key, prompts, [key for key in keys if key in self.text_readers])

    @property
    def _readers(self) -> list[RuleReward | FunctionReward | JudgePrompt]:
        return [*self.by_key.values(), *self.judge_prompts.values()]

    @property
    def named_columns(self) -> frozenset[str]:
        of_models = frozenset(["prompt"] if self.text_readers else [])
        return of_models.union(*(reader.columns for reader in self._readers))

    def columns_among(self, present: Iterable[str]) -> frozenset[str]:
        """The columns to keep of data that has these. A function with `**kwargs` gets them all."""
        takes_all = any(isinstance(reader, FunctionReward) and reader.takes_every_column for reader in self._readers)
        return self.named_columns.union(present if takes_all else ())

    def check_columns(self, file: object, present: Collection[str]) -> None:
        for reader in self._readers:
            reader.check_columns(file, present)

    def check_row(self, columns: Mapping[str, Any]) -> None:
        for function in self.by_key.values():
            if isinstance(function, RuleReward):
                function.rule_for(columns)
        for prompt in self.judge_prompts.values():
            prompt.check_row(columns)

    def close(self) -> None:
        for function in self.by_key.values():
            function.close()


def _as_one(fingerprints: Sequence[str]) -> str:
    """It has the form of one function's, and for one it is that."""
    lasting, _, values = zip(*(each.removesuffix(UNKNOWN).partition(OF_PROCESS) for each in fingerprints), strict=True)
    is_unknown = any(each.endswith(UNKNOWN) for each in fingerprints)
    return f"{','.join(lasting)}{OF_PROCESS}{','.join(values)}{UNKNOWN * is_unknown}"


def mix(parts: Collection[Part], rewards: Mapping[str, Reward]) -> WeightedSum:
    """The weighted sum of `rewards`, which are keyed by each part's key."""

    def thresholded(part: Part) -> Reward:
        reward = rewards[part.key]
        can_threshold = part.kind != "model" or part.options.probability
        if can_threshold and part.options.threshold is not None:
            return Thresholded(reward, part.options.threshold)
        return reward

    final_weights = {part.name: part.final_weight for part in parts if part.final_weight is not None}
    optional = {part.name for part in parts if part.kind == "function"}
    return WeightedSum({part.name: (part.weight, thresholded(part)) for part in parts}, final_weights, optional)


def check_parts(parts: Iterable[Part]) -> None:
    """Checks the folders of their models."""
    for part in parts:
        if part.loads_weights:
            check_model_folder(part.key, part.value)
