"""`dsrlhf env check`: a few episodes, played and scored as a run would, and what they show."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from dsrlhf.cli.transcripts import tokens_as_text
from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Question, parse_conversation, with_variable_columns
from dsrlhf.data.image_rows import ImageRules, with_images
from dsrlhf.data.importing import direct
from dsrlhf.data.replies import conversation_notes
from dsrlhf.data.rows import as_in_file, naming_row
from dsrlhf.data.tables import column_names, count_rows, read_rows
from dsrlhf.engine.launch import start
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.envs.protocol import CallRecord
from dsrlhf.envs.starting import started_envs
from dsrlhf.envs.user_env import UserEnvs
from dsrlhf.errors import InputError
from dsrlhf.eval.answers import evenly
from dsrlhf.eval.asking import frozen_engine, loaded_generator, play_questions
from dsrlhf.models.saved import SavedModel
from dsrlhf.models.source import ModelSource
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rl.scoring import sample_of
from dsrlhf.rl.types import Episode
from dsrlhf.run.console import Console
from dsrlhf.run.resolver import ModelResolver
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import SamplingParams
from dsrlhf.train.data import TRAIN
from dsrlhf.train.preflight import Inputs

_GROUP_SIZE = 4  # where training would sample one episode for each prompt


def check_env(settings: PPOSettings, inputs: Inputs, prompts: int, shown: int) -> None:
    world = start(settings.engine.timeout_minutes)
    console = Console(enabled=world.is_main)
    setup = EngineSetup.frozen(settings.engine, world)
    with ExitStack() as stack:
        stack.callback(inputs.reward_fns.close)
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="dsrlhf-")))
        user_envs = stack.enter_context(started_envs(settings.env, console.say))
        assert user_envs
        user_envs.is_only_reward = not (settings.reward.training_parts() or settings.teacher.model)
        user_envs.takes_snapshots = inputs.reward_fns.reads_environments
        console.say(f"Environment: {user_envs.summary}", bold=True)
        for schema in user_envs.tools:
            console.say(json.dumps(schema["function"], ensure_ascii=False))

        size = settings.rollout.n if settings.rollout.n > 1 else _GROUP_SIZE
        questions = list(_questions(settings, inputs, user_envs, scratch, prompts, size))
        model = _starting_model(settings)
        limits = LengthLimits.of(
            model.base, settings.data.max_length, settings.rollout.max_new_tokens, "rollout.max_new_tokens"
        )
        rollout = settings.rollout.model_copy(update={"max_staleness": 0})
        with loaded_generator(model, rollout, user_envs, limits, setup, scratch, console) as (generator, envs):
            played = play_questions(generator, envs, SamplingParams.of(rollout), questions)
        chat = envs.chat
        episodes = [replace(episode, group=index // size) for index, episode in enumerate(played) if episode]
        if not episodes:
            raise InputError("No prompt leaves room for a reply. Raise data.max_length.")

        first = episodes[0].prompt
        first_text = chat.encoder.decode(first.tokens.ids.tolist())
        for note in conversation_notes(chat.template, first.conversation, first_text):
            console.say(f"Warning: {note}.")
        if shown:
            for episode in evenly(episodes, shown):
                _show_transcript(episode, chat, console)
        _show_calls(episodes, console)
        envs.require_working(episodes)

        succeeded = [episode for episode in episodes if not episode.error]
        parts = settings.reward.training_parts()
        resolver = ModelResolver(setup, stack, settings.model.trust_remote_code, scratch / "rewards")
        assembly = Assembly(parts, inputs.reward_fns, resolver.source, scratch)
        reward = assembly.start(parts, world, partial(frozen_engine, setup, stack, console), console.say)
        rewards = reward([sample_of(episode, chat) for episode in succeeded]).total
        _show_scores(succeeded, rewards, console)


def _starting_model(settings: PPOSettings) -> SavedModel:
    model = settings.model
    variables = settings.data.chat_template_kwargs
    saved = SavedModel.find(model.adapter or model.path, model.trust_remote_code, variables)
    return saved if saved.changes else replace(saved, base=ModelSource.of_settings(model, variables, None))


def _questions(
    settings: PPOSettings, inputs: Inputs, user_envs: UserEnvs, scratch: Path, prompts: int, size: int
) -> Iterator[Question]:
    """A group of `size` questions for each of `prompts` rows, evenly spaced over the training data."""
    sources = inputs.files[TRAIN]
    files = [Path(source) for source in sources]
    if TRAIN in inputs.to_convert:
        files = [scratch / "prompts.parquet"]
        direct.convert(sources, direct.stage_choices("prompt", settings.data.named_columns), files[0])
    for file in files:
        user_envs.columns_among(column_names(file), TRAIN)
        inputs.reward_fns.of(settings.reward_parts(TRAIN)).check_columns(TRAIN, column_names(file))
    chosen = set(evenly(range(count_rows(files)), prompts))
    seed = settings.trainer.seed
    rules = ImageRules.of_models(settings.model.path, fetches=settings.data.fetch_images)
    claimed = inputs.reward_fns.named_columns.union(user_envs.description.columns or ())
    for index, row in enumerate(read_rows(files)):
        if index in chosen:
            with naming_row(*row.origin):
                values = with_images(row.values, row.file.parent, rules, claimed)
            values = with_variable_columns(values, settings.data.variable_columns)
            conversation = parse_conversation(values, "prompt", "user")
            for member in range(size):
                yield Question(
                    conversation, settings.rollout.temperature, (seed, index, member), as_in_file(values), (seed, index)
                )


def _show_transcript(episode: Episode, chat: ChatFormat, console: Console) -> None:
    about = f"{len(episode.turns)} turn(s), ended with {episode.finish_reason}"
    console.say(
        f"\nAn episode of prompt {episode.group + 1}: {about}. ⟦Tokens in these brackets⟧ carry loss.", bold=True
    )
    for number, tokens in enumerate(episode.sequences):
        if number and episode.transcript:
            console.say("This history goes on from no other, so it trains as a sequence of its own:", bold=True)
        elif number:
            console.say("The template rewrites the history here, so the next turn trains in a new sequence:", bold=True)
        console.say(tokens_as_text(tokens.ids.tolist(), tokens.loss_mask, "⟦⟧", chat))
    if episode.error:
        console.say(f"It failed, and would be left out: {episode.error}")


def _show_calls(episodes: Sequence[Episode], console: Console) -> None:
    endings = Counter(episode.finish_reason for episode in episodes)
    console.say(f"\n{len(episodes)} episodes ended with: {_counted(endings)}.", bold=True)
    by_tool: dict[str, list[CallRecord]] = defaultdict(list)
    for episode in episodes:
        for record in episode.calls:
            by_tool["(malformed)" if record.result.outcome == "malformed" else record.call.name].append(record)
    rows = [["tool", "calls", "outcomes", "median s", "longest s"]]
    for name, records in by_tool.items():
        outcomes = Counter(record.result.outcome for record in records)
        rows.append([name, str(len(records)), _counted(outcomes), *_times([record.seconds for record in records])])
    steps = [turn.seconds for episode in episodes for turn in episode.turns]
    if steps:
        rows.append(["(whole turns)", str(len(steps)), "", *_times(steps)])
    console.table(rows)
    first = episodes[0]
    if (first.transcript.tools if first.transcript else first.prompt.conversation.tools) and not by_tool:
        console.say("Warning: the model called no tool, so RL cannot teach it to. Start with SFT on chats with calls.")


def _times(seconds: Sequence[float]) -> list[str]:
    return [f"{median(seconds):.3f}", f"{max(seconds):.3f}"]


def _counted(counts: Counter[Any]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _show_scores(episodes: Sequence[Episode], rewards: Sequence[float], console: Console) -> None:
    groups: dict[int, list[float]] = defaultdict(list)
    for episode, reward in zip(episodes, rewards, strict=True):
        groups[episode.group].append(reward + episode.env_reward)
    for group, scores in groups.items():
        console.say(f"Scores of prompt {group + 1}: {'  '.join(f'{score:.3g}' for score in scores)}")
    differing = sum(len(set(scores)) > 1 for scores in groups.values())
    console.say(f"Rewards differ within {differing} of {len(groups)} groups.", bold=True)
    if not differing:
        console.say("Warning: GRPO learns only from groups whose rewards differ. Check the reward, or ease the task.")
