"""How an episode is played. Training, validation, `eval`, `chat` and `data pairs` all come here."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Question
from dsrlhf.data.examples import Prompt
from dsrlhf.data.sequence import Sequence, joined_routing
from dsrlhf.envs.agents.agent_env import AgentEnv, Agents
from dsrlhf.envs.agents.tree import Parsers, ReplyTree
from dsrlhf.envs.chat_env import ChatEnv
from dsrlhf.envs.parsing import CallParser
from dsrlhf.envs.protocol import End, Env, Observation, Turn
from dsrlhf.envs.user_env import UserEnvs
from dsrlhf.envs.verl_env import VerlEnv, require_printed_results, tools_of_row
from dsrlhf.rl.outage import Outages
from dsrlhf.rl.types import Episode
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import Completion, Request, SamplingParams, integer_seed


@dataclass(frozen=True)
class EpisodeStart:
    prompt: Prompt
    params: SamplingParams
    seed: tuple[int, ...]  # of its first reply. A later one adds its turn
    task_seed: tuple[int, ...]  # for its environment, and the same throughout its group
    group: int = 0
    policy_version: int = 0  # the steps that the sampler's weights have been trained for


Generate = Callable[[Request], Awaitable[Completion]]


class EpisodeSampler:
    """The sampler, as one episode sees it."""

    def __init__(self, start: EpisodeStart, generate: Generate) -> None:
        self.start = start
        self._generate = generate

    async def sample(self, observation: Observation, turn: int, read: int) -> tuple[Completion, list[int]]:
        """The reply, and the policy version of each of its tokens. `turn` is a number that no other reply has.

        The context's first `read` tokens keep the experts that they had for an earlier reply of the same sequence.
        """
        completion = await self._generate(self._request(observation, turn, read))
        return completion, [self.start.policy_version] * len(completion.ids)

    def _request(self, observation: Observation, turn: int, read: int) -> Request:
        params = self.start.params
        seed = (*self.start.seed, turn) if turn else self.start.seed
        request = params.request(observation.context, seed, observation.max_new_tokens)
        return replace(
            request, stop=request.stop + observation.stop, routing_from=read if params.with_routing else None
        )


async def run_episode(sampler: EpisodeSampler, env: Env) -> Episode:
    turns: list[Turn] = []
    sequences: list[Sequence] = []
    renormalised = False
    snapshot = None

    state = await env.reset()
    while isinstance(state, Observation):
        extends = bool(sequences) and np.array_equal(sequences[-1].ids, state.context[: len(sequences[-1])])
        earlier = sequences.pop() if extends else None
        completion, versions = await sampler.sample(state, len(turns), len(earlier) - 1 if earlier else 0)
        renormalised |= completion.renormalised
        sequences.append(_with_reply(earlier, state.context, completion, versions))
        turn, state = await env.step(completion)
        turns.append(turn)

    if not state.error:
        last = await env.finish()
        if last.outcome == "ok":
            turns[-1] = replace(turns[-1], reward=turns[-1].reward + last.reward)
            snapshot = last.snapshot
        else:
            state = End.by_failure(last)
    return Episode(
        env.prompt,
        turns,
        sequences,
        env.messages,
        state.reason,
        state.error,
        env.tool_fields,
        renormalised,
        snapshot=snapshot,
    )


async def run_agent_episode(sampler: EpisodeSampler, env: AgentEnv) -> Episode:
    """The agent leads, and each of its requests is answered."""
    start = sampler.start
    await env.start(start.prompt.columns, _small(start.task_seed))
    while exchange := await env.next():
        observation = exchange.observation
        completion, versions = await sampler.sample(observation, exchange.key, exchange.read)
        env.answer(observation.context, completion, versions)

    turns, sequences, end, transcript, renormalised = env.finish()
    messages = transcript.messages if transcript else start.prompt.conversation.messages
    return Episode(start.prompt, turns, sequences, messages, *end, renormalised=renormalised, transcript=transcript)


def with_forfeits(episodes: list[Episode]) -> list[Episode]:
    """An episode that has cost the agent its reward gets the lowest. With 0, that would pay where others get less."""
    lowest = min([0.0, *(episode.env_reward for episode in episodes if not episode.error)])

    def settled(episode: Episode) -> Episode:
        if not (episode.transcript and episode.transcript.forfeits):
            return episode
        return replace(episode, turns=[*episode.turns[:-1], replace(episode.turns[-1], reward=lowest)])

    return list(map(settled, episodes))


def _small(seed: tuple[int, ...]) -> int:
    """For users' code, where numpy takes 32 bits."""
    return integer_seed(seed) % 2**32


def _with_reply(earlier: Sequence | None, context: list[int], completion: Completion, versions: list[int]) -> Sequence:
    """A reply trains after exactly the ids that it was sampled after. Those start with all of `earlier`."""
    ids = np.array(context + completion.ids, np.int32)
    loss_mask = np.arange(len(ids)) >= len(context)
    values = {
        "sampler_log_probs": np.array(completion.log_probs, np.float32),
        "policy_versions": np.array(versions, np.int32),
    }
    routing = completion.routing
    if earlier:
        routing = joined_routing([earlier.routing, routing])
        loss_mask[: len(earlier)] = earlier.loss_mask
        values = {name: np.concatenate([earlier.per_token[name], new]) for name, new in values.items()}
    return Sequence(ids, loss_mask, values, routing)


class Envs:
    """Makes each episode's environment. Without `user`, a prompt gets one reply."""

    def __init__(self, chat: ChatFormat, limits: LengthLimits, user: UserEnvs | None = None) -> None:
        """Refuses a template whose calls cannot be read."""
        self.chat = chat
        self.limits = limits
        self.user = user
        self._parser = None
        self._outages = Outages(user.settings.max_failure_share) if user else None
        if isinstance(user, Agents):
            self._parsers = Parsers(chat, user.settings.response_template)
        elif user and not user.settings.hermes_calls:
            self._parser = CallParser(chat, user.tools, user.settings.response_template)
        if user and user.settings.verl_agent:
            require_printed_results(chat, user.tools)

    async def play(self, sampler: EpisodeSampler, lockstep: bool) -> Episode:
        start = sampler.start
        if isinstance(self.user, Agents):
            tree = ReplyTree(self.chat, self.limits, self._parsers, start.prompt.conversation.variables)
            with closing(AgentEnv(self.user, tree, start.params, lockstep)) as agent:
                return await run_agent_episode(sampler, agent)
        with closing(self.make(start)) as env:
            return await run_episode(sampler, env)

    def make(self, start: EpisodeStart) -> Env:
        if self.user is None:
            return ChatEnv(self.chat, start.prompt, self.limits)
        own = self.user.make(start.prompt.columns, _small(start.task_seed), _small(start.seed))
        if self.user.settings.verl_agent:
            return VerlEnv(self.chat, start.prompt, self.limits, own, self._parser, self.user)
        return ChatEnv(self.chat, start.prompt, self.limits, own, self._parser, self.user.settings.max_turns)

    def start_of(self, question: Question, params: SamplingParams) -> EpisodeStart | None:
        """For a prompt that no stage has tokenised. None if it leaves no room for a reply."""
        conversation = question.conversation
        if self.user and self.user.tools:
            tools = tools_of_row(question.columns, self.user.tools, self.user.settings.verl_agent)
            conversation = replace(conversation, tools=tools or None)
        text, reply_start = self.chat.prompt(conversation)
        ids = self.chat.encoder.encode(text, most=self.limits.prompt + 1)
        if not 0 < len(ids) <= self.limits.prompt:
            return None
        prompt = Prompt(Sequence.of(ids), conversation, dict(question.columns), reply_start)
        return EpisodeStart(
            prompt, replace(params, temperature=question.temperature), question.seed, question.task_seed
        )

    def are_enough(self, episodes: list[Episode]) -> bool:
        """Whether some have not failed, and the others are within `env.max_failure_share`."""
        failed = sum(bool(episode.error) for episode in episodes)
        most_share = self.user.settings.max_failure_share if self.user else 1
        return failed < len(episodes) and failed <= most_share * len(episodes)

    def require_working(self, episodes: list[Episode]) -> None:
        """Raises if so many of them failed that the environment must be down."""
        if self._outages and episodes:
            self._outages.check(episodes)


def group_starts(
    prompts: Iterable[Prompt], n: int, params: SamplingParams, seed: tuple[int, ...], version: int
) -> list[EpisodeStart]:
    """`n` episodes for each prompt. Each is seeded by its place, so the rank count does not change it."""
    return [
        EpisodeStart(prompt, params, (*seed, group * n + member), (*seed, group), group, version)
        for group, prompt in enumerate(prompts)
        for member in range(n)
    ]
