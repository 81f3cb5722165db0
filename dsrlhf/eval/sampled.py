"""A policy's scored responses to each prompt of a file, for `dsrlhf data pairs`, `best` and `filter`.

They are saved a chunk of prompts at a time. Each chunk is seeded by its number, so a command that was cut short goes on
to the same result.
"""

import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dsrlhf.config.eval import SamplingSettings
from dsrlhf.data.examples import Dropped, Prompt, prompt_example
from dsrlhf.data.fingerprint import is_intact, result_name, seal
from dsrlhf.data.image_rows import ImageRules, with_images
from dsrlhf.data.importing.conversion import Conversion, Placed
from dsrlhf.data.importing.readers import Unusable
from dsrlhf.data.rows import as_in_file, naming_row
from dsrlhf.data.tables import read_rows, write_table
from dsrlhf.errors import InputError
from dsrlhf.eval.asking import loaded_generator
from dsrlhf.eval.offline import OfflineReward, chunks
from dsrlhf.eval.selecting import Group, Response
from dsrlhf.files import writing
from dsrlhf.models.saved import SavedModel
from dsrlhf.rl.episode import group_starts
from dsrlhf.rl.playing import play
from dsrlhf.rl.scoring import sample_of
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import SamplingParams
from dsrlhf.sampling.sglang_server import match_servers_nccl

_PROMPTS_AT_ONCE = 256  # also the most work that a kill loses


@dataclass(frozen=True)
class Sampling:
    policy: str
    settings: SamplingSettings
    max_length: int
    seed: int
    folder: Path  # for the finished chunks. No other job may use it


def scored_groups(prompts: Conversion, sampling: Sampling, scorer: OfflineReward) -> Generator[Group, None, None]:
    """Collective. A prompt that is too long is recorded in `prompts` as rejected."""
    match_servers_nccl(sampling.settings.rollout)
    setup = scorer.start(sampling.settings.rollout.tensor_model_parallel_size)
    console = scorer.console
    rollout = sampling.settings.rollout
    model = SavedModel.find(sampling.policy, scorer.trust_remote_code, sampling.settings.data.chat_template_kwargs)
    for notice in model.base.chat.template.idle_variables():
        console.say(notice)
    limits = LengthLimits(model.base.length_limit(sampling.max_length), rollout.max_new_tokens)
    if limits.prompt <= 0:
        raise InputError(f"--max-new-tokens {limits.reply} leaves no room for a prompt. Lower it.")
    params = SamplingParams.of(rollout)
    reward = scorer.reward
    identity = [model.fingerprint, limits, params, rollout.n, rollout.name, rollout.engine_kwargs, sampling.seed]
    identity += [setup.dtype, scorer.identity()]

    with ExitStack() as stack:
        loading = loaded_generator(model, rollout, None, limits, setup, sampling.folder, console)
        generator, envs = stack.enter_context(loading)
        stack.enter_context(generator.awake())
        stack.enter_context(console.progress("prompts", len(prompts.rows)))

        rules = ImageRules(lambda: envs.chat.why_blind)

        def usable() -> Iterator[tuple[Placed, Prompt]]:
            for placed in map(prompts.rows.__getitem__, range(len(prompts.rows))):
                name, number, values = placed
                with naming_row(name, number):
                    values = with_images(values, None, rules, scorer.reward_fns.named_columns)
                    example = prompt_example(values, envs.chat, limits.prompt)
                if isinstance(example, Dropped):
                    prompts.reject(placed, Unusable(example.reason.partition(" (")[0]))
                else:
                    yield placed, Prompt.of(example, values, scorer.reward_fns.columns_among(as_in_file(values)))

        def sample(chunk: Sequence[Prompt], number: int) -> list[Response]:
            episodes = play(generator, envs, group_starts(chunk, rollout.n, params, (sampling.seed, number), 0))
            samples = [sample_of(episode, envs.chat) for episode in episodes]
            random.seed(f"{sampling.seed}/{number}")  # a reward function's generators are seeded from this one
            scores = reward(samples).total
            return [
                Response(one.response, float(score), one.is_cut) for one, score in zip(samples, scores, strict=True)
            ]

        done = reused = 0
        for number, chunk in enumerate(chunks(usable(), _PROMPTS_AT_ONCE)):
            asked = [(one.tokens.ids.tolist(), one.conversation, one.columns) for _, one in chunk]
            file = setup.world.on_main(partial(_chunk_file, sampling.folder, identity, number, asked))
            if responses := setup.world.on_main(partial(_read, file)):
                reused += len(chunk)
            else:
                responses = sample([prompt for _, prompt in chunk], number)
                setup.world.on_main(partial(_write, file, responses))
            for (placed, prompt), own in zip(chunk, chunks(responses, rollout.n), strict=True):
                yield Group(placed, prompt.conversation, own)
            done += len(chunk)
            console.reach(done)
    if reused:
        console.say(f"Resumed: the responses to {reused} prompts were saved in {sampling.folder}.")


def _chunk_file(folder: Path, *inputs: object) -> Path:
    return folder / f"{result_name(*inputs)}.parquet"


def _read(file: Path) -> list[Response]:
    return [Response(**row.values) for row in read_rows([file])] if is_intact(file) else []


def _write(file: Path, responses: list[Response]) -> None:
    with writing(file):
        write_table(file, [response._asdict() for response in responses])
    seal(file)
