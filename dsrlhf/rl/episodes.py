"""Playing episodes: the sampler replies and each environment answers, until all are over."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import sampled_turn
from dsrlhf.data.tokens import Tokens
from dsrlhf.rl.gathering import gather_episodes
from dsrlhf.rl.types import Env, Episode, Turn
from dsrlhf.rollout.generator import Generator
from dsrlhf.rollout.sampler import Completion, Request, SamplingParams

# The second number of a seed, which keeps validation's draws apart from those of each attempt at training.
VALIDATION_STREAM = 2


def training_stream(attempt: int) -> int:
    """After a rollback the draws differ, or the same failure would come again."""
    return 1 + 2 * attempt


class _Playing:
    """An episode under way. Its ids only ever grow at the end, so each action keeps the context it was sampled in."""

    def __init__(self, env: Env, seed: tuple[int, ...]) -> None:
        self._env = env
        self._seed = seed
        self._prompt = env.reset()
        self._ids: list[int] = self._prompt.tokens.ids.tolist()
        self._is_action = [False] * len(self._ids)
        self._messages = list(self._prompt.conversation.messages)
        self._turns: list[Turn] = []
        self.is_over = False

    def request(self, params: SamplingParams) -> Request:
        seed = (*self._seed, len(self._turns)) if self._turns else self._seed
        return params.request(self._ids, seed)

    def advance(self, completion: Completion, chat: ChatFormat, policy_version: int) -> None:
        text = chat.decode_reply(completion.ids)
        observation, reward = self._env.step(text)
        self._turns.append(Turn(completion, text, reward, policy_version))
        self._ids += completion.ids
        self._is_action += [True] * len(completion.ids)
        self._messages.append(sampled_turn(text))
        if observation is None:
            self.is_over = True
            return
        self._ids += observation.ids
        self._is_action += [False] * len(observation.ids)
        self._messages += observation.messages

    def episode(self, group: int, rank: int) -> Episode:
        return Episode(self._prompt, self._turns, Tokens.of(self._ids, self._is_action), self._messages, group, rank)


def play_episodes(
    generator: Generator,
    envs: Sequence[Env],
    groups: Sequence[int],
    params: SamplingParams,
    seed: tuple[int, ...],
    policy_version: int,
    while_generating: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> list[Episode]:
    """Collective, with the sampler awake. Each episode is seeded by its place, so the rank count does not change it."""
    world = generator.world
    mine = {index: _Playing(envs[index], (*seed, index)) for index in world.share(len(envs))}

    def take_turn() -> bool:
        """Returns whether any of this rank's episodes goes on."""
        active = [playing for playing in mine.values() if not playing.is_over]
        with while_generating():
            completions = generator.generate([playing.request(params) for playing in active])
        for playing, completion in zip(active, completions, strict=True):
            playing.advance(completion, generator.source.chat, policy_version)
        return not all(playing.is_over for playing in active)

    goes_on = True
    while goes_on:  # on every rank alike, as a tensor-parallel sampler needs them all
        goes_on = any(world.on_each(take_turn))
    return gather_episodes(world, [playing.episode(groups[index], world.rank) for index, playing in mine.items()])
