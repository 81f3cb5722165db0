"""A model's replies to a task's questions, and loading a saved model to give them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.data.conversations import Question
from dsrlhf.data.examples import Dropped, Prompt
from dsrlhf.data.trl_rows import prompt_row
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.envs.user_env import UserEnvs
from dsrlhf.eval.answers import PlainPrompt, Played, Reply, Sampled
from dsrlhf.models.policy import Policy
from dsrlhf.models.saved import SavedModel
from dsrlhf.models.source import ModelSource
from dsrlhf.rl.episode import Envs, EpisodeStart
from dsrlhf.rl.playing import play
from dsrlhf.rl.scoring import sample_of
from dsrlhf.rl.types import Episode
from dsrlhf.run.console import Console
from dsrlhf.run.resolver import ModelResolver
from dsrlhf.sampling.generator import Generator, GeneratorLoader, LengthLimits
from dsrlhf.sampling.sampler import SamplingParams

# For each rank, between reports of progress. Episodes wait for their environments, so more are under way.
_REPLIES_AT_ONCE = 256
_EPISODES_AT_ONCE = 1024


def replies_to(
    generator: Generator,
    envs: Envs,
    params: SamplingParams,
    questions: list[Question],
    progress: Callable[[int], None] = lambda done: None,
) -> list[Reply]:
    """Collective. Each question has its own temperature."""
    episodes = play_questions(generator, envs, params, questions, progress)
    envs.require_working([episode for episode in episodes if episode])
    return [_reply_of(episode, envs) for episode in episodes]


def play_questions(
    generator: Generator,
    envs: Envs,
    params: SamplingParams,
    questions: list[Question],
    progress: Callable[[int], None] = lambda done: None,
) -> list[Episode | None]:
    """None for a prompt that leaves no room for a reply."""
    starts = [_start_of(envs, question, params) for question in questions]
    fitting = [start for start in starts if start]
    at_once = (_EPISODES_AT_ONCE if envs.user else _REPLIES_AT_ONCE) * generator.world.size
    episodes: list[Episode] = []
    with generator.awake():
        for first in range(0, len(fitting), at_once):
            episodes += play(generator, envs, fitting[first : first + at_once])
            progress(len(episodes))
    played = iter(episodes)
    return [next(played) if start else None for start in starts]


def _start_of(envs: Envs, question: Question, params: SamplingParams) -> EpisodeStart | None:
    conversation = question.conversation
    if not isinstance(conversation, PlainPrompt):
        return envs.start_of(question, params)
    kept = prompt_row({"prompt": conversation.last_user_text}, envs.chat, envs.limits.prompt, "drop", "")
    if isinstance(kept, Dropped):
        return None
    prompt = Prompt(kept.sequences[0], conversation, dict(question.columns), kept.reply_start)
    return EpisodeStart(prompt, replace(params, temperature=question.temperature), question.seed, question.task_seed)


def _reply_of(episode: Episode | None, envs: Envs) -> Reply:
    if episode is None:
        return Reply(None, 0, "prompt too long")
    if episode.error:
        return Reply(None, 0, episode.finish_reason)
    sample = sample_of(episode, envs.chat)
    played = Played(episode.messages, len(sample.prompt.messages), sample.episode_text, episode.env_reward)
    text = sample.response
    sampled = Sampled(sample.ids, sample.completion, sample.snapshot)
    length = episode.action_count
    return Reply(text, length, episode.finish_reason, sample.reply_start, played if envs.user else None, sampled)


@contextmanager
def loaded_generator(
    model: SavedModel,
    rollout: RolloutSettings,
    user_envs: UserEnvs | None,
    limits: LengthLimits,
    setup: EngineSetup,
    scratch: Path,
    console: Console,
) -> Iterator[tuple[Generator, Envs]]:
    """An adapter or checkpoint is merged into a folder in `scratch`, which is removed on exit."""
    source = model.base
    Envs(source.chat, limits, user_envs)  # before any weights load, it refuses a template whose calls cannot be read

    with ExitStack() as stack:
        if model.changes:
            source = ModelResolver(setup, stack, source.trust_remote_code, scratch).source("MODEL", str(model.changes))
            source.name = model.name
            source.template_variables = model.base.template_variables
        rollout = rollout.model_copy(update={"max_new_tokens": limits.reply})
        loader = GeneratorLoader(rollout, source, limits.total, setup, has_images=True)
        engine = frozen_engine(setup, stack, console, Policy, source)
        generator = loader.load(engine, scratch, stack.callback, console.say)
        yield generator, Envs(source.chat, generator.limits, user_envs)


def frozen_engine(
    setup: EngineSetup, stack: ExitStack, console: Console, kind: Any, source: ModelSource
) -> Engine[Any]:
    engine = Engine(setup, kind, source)
    stack.callback(engine.close)
    for note in engine.notes:
        console.say(note)
    return engine
