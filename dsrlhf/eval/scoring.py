"""A file of prompts as a task, and how the answers to any task are scored and compared."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from dsrlhf.config.eval import EvalSettings
from dsrlhf.data.conversations import (
    CONVERSATION_COLUMNS,
    Message,
    Question,
    parse_conversation,
    require_offered,
    with_variable_columns,
)
from dsrlhf.data.image_rows import ImageRules, stray_columns, with_images
from dsrlhf.data.importing import direct
from dsrlhf.data.importing.sources import Source, find_sources, shown
from dsrlhf.data.importing.verbatim import has_own_prompt
from dsrlhf.data.rows import MEDIA_COLUMNS, ORIGINAL, Values, as_in_file
from dsrlhf.data.tables import Row, column_names, read_rows
from dsrlhf.envs.user_env import UserEnvs
from dsrlhf.errors import InputError
from dsrlhf.eval.answers import (
    LENIENT,
    Answer,
    Ask,
    Match,
    PlainPrompt,
    Reply,
    Scorers,
    Task,
    answered_pairs,
    evenly,
    for_a_judge,
    with_failures_scored,
)
from dsrlhf.eval.mt_bench import MTBench
from dsrlhf.rewards.functions import RewardFunctions
from dsrlhf.rewards.reward import Sample
from dsrlhf.rewards.rules import RuleReward, ends_in_right_number
from dsrlhf.rewards.verdicts import PAIR_PROMPT, as_text, filled, read_choice

_B_WINS = {"A": 0.0, "B": 1.0, "C": 0.5}


class _PromptTask:
    """Scored by a rule, a reward model, a function or an LLM judge."""

    def __init__(
        self,
        settings: EvalSettings,
        reward_fns: RewardFunctions,
        variables: Collection[str],
        images: ImageRules,
        envs: UserEnvs | None = None,
        prompt_key: str | None = None,
        convention: str = "native",
    ) -> None:
        """Every row is checked here. The convention `undecided` is TRL's, where that changes nothing."""
        self._settings = settings
        self._images = images
        self._reward_fns = reward_fns
        self._variables = variables
        self._takes_plain_text = convention != "native"
        self._env_gives_rewards = bool(envs and envs.description.gives_rewards)
        self.notes: list[str] = []
        self._read_columns: set[str] = set()  # by the scorer and the environment
        self._claimed = set(reward_fns.named_columns)  # those that they name
        sources = find_sources(settings.files, "eval.files", "test", self.notes.append)
        self.name = ", ".join(map(shown, sources))
        rows = list(enumerate(self._read(sources, envs, prompt_key), start=1))
        if not rows:
            raise InputError(f"eval.files: {self.name} has no rows.")
        rows = evenly(rows, settings.limit)
        self._samples = {number: self._checked(row, envs) for number, row in rows}
        if plain := sum(isinstance(sample.prompt, PlainPrompt) for sample in self._samples.values()):
            if convention == "undecided":
                raise InputError(
                    f"{plain} prompts of {self.name} are plain text, and the run used TRL's convention, under which "
                    "they get no chat template. If it trained on chats, add data.convention=native; if on plain text, "
                    "data.convention=trl."
                )
            self.notes.append(
                f"{plain} prompts are plain text, and under data.convention=trl get no chat template. "
                "data.convention=native gives them one."
            )
        self._columns = {number: as_in_file(row.values) for number, row in rows}
        # Rows that agree in all that is read are one prompt, as a duplicate must not narrow the interval.
        duplicates: dict[str, list[int]] = defaultdict(list)
        for number, sample in self._samples.items():
            duplicates[repr(sample)].append(number)
        self._rows_by_prompt = {numbers[0]: numbers for numbers in duplicates.values()}
        self.identity = hashlib.sha256(repr(self._samples).encode()).hexdigest()

    def _read(self, sources: list[Source], envs: UserEnvs | None, prompt_key: str | None) -> list[Row]:
        reward_fns = self._reward_fns
        files = [source for source in sources if isinstance(source, Path)]
        choices = direct.stage_choices("prompt", {"prompt": prompt_key} if prompt_key else {})
        are_local = files == sources
        are_ready = are_local and all(direct.is_ready(file, choices, reward_fns.named_columns) for file in files)
        with TemporaryDirectory() as scratch:
            if not are_ready:
                files = [Path(scratch, "prompts.parquet")]
                self.notes += direct.convert_briefly(sources, choices, files[0])
            for file in files:
                present = column_names(file)
                reward_fns.check_columns(self.name, present)
                of_env = envs.columns_among(present, self.name) if envs else set()
                self._read_columns |= reward_fns.columns_among(present) | of_env
                if len(of_env) < len(present):
                    self._claimed |= of_env
            return list(read_rows(files))

    def _checked(self, row: Row, envs: UserEnvs | None) -> Sample:
        read = {"prompt", "data_source", *CONVERSATION_COLUMNS, *MEDIA_COLUMNS, *self._variables, *self._read_columns}
        read.update(stray_columns(row.values))
        values = {name: value for name, value in row.values.items() if name.removeprefix(ORIGINAL) in read}
        try:
            self._reward_fns.check_row(as_in_file(values, self._read_columns))
            values = with_images(values, row.file.parent, self._images, self._claimed)
            columns = as_in_file(values, self._read_columns)
            conversation = parse_conversation(with_variable_columns(values, self._variables), "prompt", "user")
            if envs and envs.tools and not envs.settings.verl_agent:  # verl ignores the column
                require_offered(conversation.tools, envs.tools)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        in_file = as_in_file(row.values)
        if (
            self._takes_plain_text
            and isinstance(in_file.get("prompt"), str)
            and has_own_prompt(in_file)
            and not conversation.images
        ):
            conversation = PlainPrompt([{"role": "user", "content": in_file["prompt"]}])
        return Sample(conversation, "", columns)

    def answer(self, ask: Ask) -> list[Answer]:
        settings = self._settings
        temperature = settings.temperature
        if temperature is None:
            temperature = 1.0 if settings.n > 1 else 0.0
        questions = []
        positions = []  # of each question: its prompt's id, and its index among that prompt's responses
        for prompt_id, row_numbers in self._rows_by_prompt.items():
            sample = self._samples[prompt_id]
            for index, (row_number, draw) in enumerate(product(row_numbers, range(settings.n))):
                seed = (settings.seed, 0, row_number, draw)
                task_seed = (settings.seed, prompt_id)
                questions.append(Question(sample.prompt, temperature, seed, sample.columns, task_seed))
                positions.append((prompt_id, index))
        return [
            self._answer(prompt_id, index, reply)
            for (prompt_id, index), reply in zip(positions, ask(questions), strict=True)
        ]

    def _answer(self, prompt_id: int, index: int, reply: Reply) -> Answer:
        sample = self._samples[prompt_id]
        source = sample.columns.get("data_source")
        category = None if source is None else str(source)
        prompt = sample.prompt.last_user_text
        answer = Answer.of_reply(reply, prompt_id=prompt_id, sample=index, turn=1, category=category, prompt=prompt)
        return answer.with_episode(reply.episode) if reply.episode else answer.with_history(sample.prompt)

    def score(self, answers: Sequence[Answer], scorers: Scorers) -> list[Answer]:
        samples = list(map(self._sample_of, answers))
        scores = scorers.reward(samples)
        verdicts = scorers.judge.rating_replies(samples, ask=False) if scorers.judge else [None] * len(samples)
        is_mix = len({name.partition("/")[0] for name in scores.components}) > 1
        shown_parts = [name for name in scores.components if is_mix or "/" in name]
        scored = []
        for index, (answer, sample) in enumerate(zip(answers, samples, strict=True)):
            total = scores.total[index]
            is_unreadable = any(math.isnan(values[index] or 0) for values in scores.components.values())
            if math.isnan(total) and self._env_gives_rewards and not is_unreadable:
                total = 0.0  # no function applies, which leaves the score to the environment, as in training
            score = None if math.isnan(total) else total + (answer.env_reward or 0)
            parts = {f"reward/{name}": scores.components[name][index] for name in shown_parts}
            lenient = self._lenient(sample, scores.components["rule"][index]) if "rule" in scores.components else {}
            scored.append(replace(answer, score=score, verdict=verdicts[index], parts=parts | lenient))
        return scored

    def _sample_of(self, answer: Answer) -> Sample:
        sample = replace(
            self._samples[answer.prompt_id],
            response=answer.response or "",
            reply_start=answer.reply_start,
            is_cut=answer.finish_reason == "length",
            group=answer.prompt_id,
            **answer.sampled._asdict(),
        )
        if answer.messages is None:
            return sample
        messages = json.loads(answer.messages)
        prompt = replace(sample.prompt, messages=messages[: answer.prompt_turns])
        turns = messages[answer.prompt_turns :] if answer.episode_text else ()
        return replace(sample, prompt=prompt, turns=turns, episode_text=answer.episode_text or "")

    def _lenient(self, sample: Sample, score: float | None) -> dict[str, float | None]:
        """GSM8K accuracy that ignores the answer format, so that learning only the format is not taken for a gain."""
        rule = self._reward_fns.by_key.get("eval.rule") or self._reward_fns.by_key.get("reward.rule")
        if not isinstance(rule, RuleReward) or rule.rule_for(sample.columns) != "gsm8k":
            return {}
        return {LENIENT: float((score or 0) > 0 or ends_in_right_number(sample))}

    def pair_prompt(self, a: Answer, b: Answer) -> list[Message]:
        question = as_text(self._samples[a.prompt_id].prompt)
        first, second = (for_a_judge(answer.episode_text or answer.response) for answer in (a, b))
        text = filled(PAIR_PROMPT, {"question": question, "answer_a": first, "answer_b": second})
        return [{"role": "user", "content": text}]

    def columns_of(self, answer: Answer) -> Values:
        return self._columns[self._rows_by_prompt[answer.prompt_id][answer.sample // self._settings.n]]


def load_task(
    settings: EvalSettings,
    reward_fns: RewardFunctions,
    variables: Collection[str],
    images: ImageRules,
    envs: UserEnvs | None = None,
    prompt_key: str | None = None,
    convention: str = "native",
) -> Task:
    """`variables` are the names in data.chat_template_kwargs."""
    if settings.mt_bench:
        return MTBench(settings)
    return _PromptTask(settings, reward_fns, variables, images, envs, prompt_key, convention)


def score_answers(task: Task, answers: Sequence[Answer], scorers: Scorers) -> list[Answer]:
    """Answers without a response keep their place, unscored."""
    answered = [answer for answer in answers if answer.response is not None]
    scored = iter(task.score(answered, scorers) if answered else [])
    return [answer if answer.response is None else next(scored) for answer in answers]


def compare(task: Task, firsts: Sequence[Answer], seconds: Sequence[Answer], scorers: Scorers) -> list[Match]:
    pairs = answered_pairs(*with_failures_scored(firsts, seconds))
    if not (scorers.judge and scorers.judge_compares):
        return [Match(a.prompt_id, a.sample, a.turn, a.category, _win_by_score(a, b)) for a, b in pairs]
    prompts = []
    for a, b in pairs:
        if not (a.has_failed or b.has_failed):
            prompts += [task.pair_prompt(a, b), task.pair_prompt(b, a)]
    verdicts = iter(scorers.judge.replies(prompts))
    return [
        _forfeited(a, b) if a.has_failed or b.has_failed else _judged(a, next(verdicts), next(verdicts))
        for a, b in pairs
    ]


def _forfeited(first: Answer, second: Answer) -> Match:
    """A failed episode leaves a judge nothing to read, and loses."""
    win = 0.5 + (first.has_failed - second.has_failed) / 2
    return Match(first.prompt_id, first.sample, first.turn, first.category, win)


def _win_by_score(first: Answer, second: Answer) -> float | None:
    if first.score is None or second.score is None:
        return None
    # A reward model rounds differently in each batch, which must not decide between equal answers.
    if first.score == second.score or _content(first) == _content(second):
        return 0.5
    return 1.0 if second.score > first.score else 0.0


def _content(answer: Answer) -> tuple[object, ...]:
    """All that its score depends on, besides the prompt."""
    return answer.reply_start, answer.response, answer.messages, answer.env_reward


def _judged(answer: Answer, verdict: str, swapped_verdict: str) -> Match:
    """A model must win in both orders, so a judge's position bias gives ties."""
    choice = read_choice(verdict)
    swapped_choice = read_choice(swapped_verdict)
    win = agree = None
    if choice and swapped_choice:
        agree = _B_WINS[choice] == 1 - _B_WINS[swapped_choice]
        win = _B_WINS[choice] if agree else 0.5
    return Match(answer.prompt_id, answer.sample, answer.turn, answer.category, win, verdict, swapped_verdict, agree)
