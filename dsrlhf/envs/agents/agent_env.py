"""The trainer's side of `env.agent`: a worker for each episode, and the requests that wait for a reply."""

import asyncio
import json
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from dsrlhf.config.env import EnvSettings
from dsrlhf.data.sequence import Sequence
from dsrlhf.envs.agents import program
from dsrlhf.envs.agents.endpoint import Endpoint, Pending, wrong_key
from dsrlhf.envs.agents.program import Address, Returned
from dsrlhf.envs.agents.protocol import MODEL, AgentReply, AgentRequest, Refusal
from dsrlhf.envs.agents.responses import Store
from dsrlhf.envs.agents.tree import Exchange, ReplyTree, chains, digest, sequence_of
from dsrlhf.envs.arguments import Arguments
from dsrlhf.envs.packing import Callables
from dsrlhf.envs.protocol import Call, CallRecord, CallResult, Description, End, Ending, Transcript, Turn
from dsrlhf.envs.user_env import UserEnvs, for_worker
from dsrlhf.errors import InputError
from dsrlhf.node import free_host_bytes_per_rank
from dsrlhf.sampling.sampler import Completion, SamplingParams
from dsrlhf.workers.pool import Pool
from dsrlhf.workers.worker import NoResult, Worker

_MEMORY_SHARE = 4  # by default, workers take one part in so many of what is free
_BYTES_IN_USE = 24 * 2**20  # that a worker gains as it plays
_SETTLING_SECONDS = 0.25  # in lockstep, requests that follow each other so closely count as sent together


class Agents(UserEnvs):
    """No two episodes share a process, as agent libraries keep their client in a global."""

    def __init__(
        self, settings: EnvSettings, say: Callable[[str], None] = print, callables: Callables | None = None
    ) -> None:
        self.endpoint = Endpoint(settings.agent_host or "127.0.0.1")
        self._said: set[str] = set()
        try:
            super().__init__(settings, say, callables)
        except BaseException:
            self.endpoint.close()
            raise

    def _new_pool(self, packed: bytes | None) -> Pool:
        make = partial(program.AgentProgram, self.settings, packed, self.endpoint.host)
        return Pool(make, program.__name__, f"env.agent={self.settings.agent}", shares=False)

    def _describe(self) -> Description:
        description: Description = self.pool.ask("describe")
        return description

    def _size_pool(self) -> None:
        if self.settings.workers != 1 and (preload := self.pool.ask("preload")):
            self.pool.restart(preload)
        size, reason = self._pool_size()
        self.at_once = min(size, self.settings.concurrency)
        self._why_few = (
            f", as {reason}. env.workers sets their number" if reason and size < self.settings.concurrency else ""
        )

    def _size_by_memory(self) -> tuple[int, int]:
        memory = self.pool.ask("own_memory") + _BYTES_IN_USE
        return max(1, free_host_bytes_per_rank() // _MEMORY_SHARE // memory), memory

    @property
    def summary(self) -> str:
        settings = self.settings
        return (
            f"the agent {settings.agent}, at {self.endpoint.base_url()}. Up to {settings.max_turns} replies, "
            f"{settings.timeout_seconds:g} seconds between them, and {self.at_once} episodes at once{self._why_few}."
        )

    def say_once(self, topic: str, line: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(line)

    def close(self) -> None:
        super().close()
        self.endpoint.close()


class Played(NamedTuple):
    turns: list[Turn]
    sequences: list[Sequence]
    end: End
    transcript: Transcript | None  # unless it got no reply
    renormalised: bool


class _Asked(NamedTuple):
    exchanges: list[Exchange]
    pending: Pending
    at: float
    replies: list[AgentReply]  # so far


class AgentEnv:
    """One episode. Its requests are answered one at a time, while other episodes' fill the sampler's batches."""

    def __init__(self, agents: Agents, tree: ReplyTree, params: SamplingParams, lockstep: bool) -> None:
        self._agents = agents
        self._settings = agents.settings
        self._tree = tree
        self._limits = tree.limits
        self._params = params
        self._lockstep = lockstep
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._key = ""
        self._worker: Worker | None = None
        self._call: Future[Returned] | None = None
        self._round: deque[tuple[_Asked, Exchange]] = deque()  # those whose turn has come
        self._answered_at: dict[Exchange, float] = {}

        # The endpoint's thread has these too.
        self.max_length = tree.limits.total
        self.store = Store()
        self._lock = threading.Lock()
        self._is_over = False
        self._asked: list[_Asked] = []
        self._by_request: dict[str, list[Pending]] = defaultdict(list)
        self._taken = 0  # of `_asked`, into a round
        self._turns = 0
        self._refusal: Refusal | None = None  # unless a request was taken after it
        self._limits_met: dict[str, Ending] = {}  # by the refusal's code

    # In the endpoint's thread.

    def admit(self, request: AgentRequest, is_retry: bool) -> Pending:
        """A retry gets the first try's replies."""
        with self._lock:
            if self._is_over:
                raise wrong_key()
            same = self._by_request[digest([repr(request), request.conversation.variables])]
            unheard = [pending for pending in same if not pending.is_delivered]
            if earlier := [each for each in unheard if not each.listeners] or (is_retry and (unheard or same[-1:])):
                return earlier[0]
            if self._turns + request.n > (most := self._settings.max_turns):
                message = f"The episode has reached its limit of {most} replies, env.max_turns."
                raise Refusal(message, "max_turns_exceeded", limit="max_turns")
            self._asked.append(_Asked(self._tree.add(request), Pending(), time.monotonic(), []))
            same.append(self._asked[-1].pending)
            self._turns += request.n
            self._refusal = None
            self._wake()
        self._say_overruled(request)
        return same[-1]

    def note(self, refusal: Refusal) -> None:
        self._refusal = refusal
        if refusal.limit:
            self._limits_met = self._limits_met | {refusal.code: refusal.limit}  # the other thread may be reading it
        elif refusal.status != 401:
            self._agents.say_once(f"refusal {refusal.code}", f"An agent's request is refused: {refusal}")

    def _say_overruled(self, request: AgentRequest) -> None:
        ours = {"temperature": self._params.temperature, "top_p": self._params.top_p, "top_k": self._params.top_k}
        theirs = {name: value for name, value in request.sampling.items() if value != ours.get(name)}
        if (request.max_tokens or 0) > self._limits.reply:
            theirs["max_tokens"] = request.max_tokens
        if request.reasoning_effort and not self._tree.chat.template.reads("reasoning_effort"):
            theirs["reasoning_effort"] = request.reasoning_effort
        if asked := ", ".join(f"{name}={value!s:.30}" for name, value in theirs.items()):
            line = f"The agent asks for {asked}. The run's own sampling settings win."
            self._agents.say_once(" ".join(theirs), line)

    def _wake(self, *_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._has_news.set)

    # In the episode's.

    async def start(self, columns: Mapping[str, Any], seed: int) -> None:
        endpoint = self._agents.endpoint
        await asyncio.to_thread(self._take_worker)
        assert self._worker
        self._key = key = endpoint.grant(self)
        address = Address(endpoint.base_url(), endpoint.base_url(key), key, MODEL)
        cells = {name: for_worker(name, cell) for name, cell in columns.items()}
        self._call = self._worker.call("play", address, cells, seed, seconds=math.inf)
        self._call.add_done_callback(self._wake)

    def _take_worker(self) -> None:
        worker = self._agents.pool.take()
        with self._lock:
            if self._is_over:
                self._agents.pool.give_back(worker)
            else:
                self._worker = worker

    async def next(self) -> Exchange | None:
        """None once the agent has ended, or has been silent for too long. Its waits for a reply do not count."""
        assert self._call
        deadline = time.monotonic() + self._settings.timeout_seconds
        while not self._call.done():
            if self._round:
                return self._round[0][1]
            self._has_news.clear()
            if new := self._asked[self._taken :]:
                # Where the order shows, it must not be the one in which they happened to arrive.
                if self._lockstep and (left := new[-1].at + _SETTLING_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                    continue
                self._taken += len(new)
                new.sort(key=lambda asked: asked.exchanges[0].place)
                self._round += [(asked, exchange) for asked in new for exchange in asked.exchanges]
            elif time.monotonic() >= deadline:
                break
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_news.wait(), deadline - time.monotonic())
        return None

    def answer(self, context: list[int], completion: Completion, versions: list[int]) -> None:
        """To what `next` has given."""
        asked, exchange = self._round.popleft()
        asked.replies.append(self._tree.answer(exchange, context, completion, versions))
        self._answered_at[exchange] = time.monotonic()
        if exchange is asked.exchanges[-1]:
            asked.pending.replies.set_result(asked.replies)

    def finish(self) -> Played:
        """A reply that never reached the agent is left out."""
        returned = self._returned()
        self.close()
        delivered = [asked for asked in self._asked if asked.pending.is_delivered]
        trained = [exchange for asked in delivered for exchange in asked.exchanges]
        if not trained:
            why = returned.error or "it has asked the policy nothing. Give its client `base_url` and `api_key`"
            if self._refusal and str(self._refusal) not in why:
                why = f"its request was refused: {self._refusal}"
            return Played([], [], End(returned.failure or "error", why), None, False)

        # Of several that were under way at the end, timing must not choose.
        last_wave = [exchange for exchange in trained if self._answered_at[exchange] >= delivered[-1].at]
        last = max(last_wave, key=lambda exchange: (-exchange.choice, exchange.place))
        followers: dict[Exchange | None, tuple[Exchange, float]] = {}
        for asked in sorted(self._asked, key=lambda asked: asked.exchanges[0].place):
            followers.setdefault(asked.exchanges[0].parent, (asked.exchanges[0], asked.at))
        lines = chains(trained)
        in_order = [exchange for chain in lines for exchange in chain]
        turns = [
            self._turn(exchange, followers.get(exchange), (returned.reward or 0.0) * (exchange is in_order[-1]))
            for exchange in in_order
        ]
        continued = {exchange.parent for exchange in trained}
        end = self._end(returned, last, last_wave)
        transcript = Transcript(
            messages=last.messages,
            tools=last.request.conversation.tools,
            others=[each.messages for each in in_order if each not in continued and each is not last],
            last_turn=in_order.index(last),
            last_sequence=next(index for index, chain in enumerate(lines) if last in chain),
            answer=returned.answer,
            forfeits=bool(returned.failure) and not end.error,
        )
        renormalised = any(exchange.completion.renormalised for exchange in trained)
        return Played(turns, list(map(sequence_of, lines)), end, transcript, renormalised)

    def close(self) -> None:
        """An agent that still runs ends with its worker."""
        self._agents.endpoint.revoke(self._key)
        with self._lock:
            self._is_over = True
            worker, self._worker = self._worker, None
        for asked in self._asked:
            if not asked.pending.replies.done():
                asked.pending.replies.set_result(None)
        if worker:
            call = self._call
            if call and (not call.done() or call.exception() or call.result().has_strays):
                worker.end()
            self._agents.pool.give_back(worker)

    def _returned(self) -> Returned:
        assert self._call
        if not self._call.done():
            seconds = self._settings.timeout_seconds
            return Returned("timeout", error=f"it neither asked nor ended within env.timeout_seconds={seconds:g}")
        try:
            return self._call.result()
        except NoResult:
            return Returned("crash", error="its process has ended, by a crash or an exit")

    def _end(self, returned: Returned, last: Exchange, last_wave: list[Exchange]) -> End:
        limit = self._refusal.limit if self._refusal else None
        # Other branches may have gone on asking since one was refused.
        named = next((met for code, met in self._limits_met.items() if code in returned.error), None)
        # The Agents SDK raises on a reply that was cut, or on an unknown tool. Left out, those would cost nothing.
        at_fault = [self._ending_of(each) for each in last_wave if _is_faulty(each)]
        if returned.failure == "error" and (cause := named or limit or min(at_fault, default=None)):
            what = "made a malformed call" if cause == "stop" else f"reached a limit ({cause})"
            self._agents.say_once(
                cause,
                f"An episode has {what}, and the agent raised {returned.error:.300}. Such episodes are scored as they "
                "stand, with the batch's lowest for the agent's own reward, and at most 0.",
            )
            return End(cause)
        if returned.failure:
            return End(returned.failure, returned.error)
        if returned.reward is None and self._agents.is_only_reward:
            return End("error", "it returned no reward, and no reward.* is set")
        if returned.reward is not None and not self._agents.description.gives_rewards:
            raise InputError(f"env.agent={self._settings.agent} returned a reward. Annotate it with `-> float`.")
        return End(limit or self._ending_of(last))

    def _ending_of(self, exchange: Exchange) -> Ending:
        is_full = exchange.context_length + len(exchange.completion.ids) >= self._limits.total
        reason = exchange.completion.finish_reason
        return "max_length" if reason == "length" and is_full else reason

    def _turn(self, exchange: Exchange, follower: tuple[Exchange, float] | None, reward: float) -> Turn:
        """Its calls' results are those in the request that went on from it."""
        later = follower[0].request.conversation.messages if follower else []
        results = {message.get("tool_call_id"): message["content"] for message in later}
        seconds = follower[1] - self._answered_at[exchange] if follower else 0.0
        parsed, completion = exchange.parsed, exchange.completion
        tools = exchange.request.conversation.tools or []
        calls = [
            CallRecord(call, CallResult("ok" if _fits(call, tools) else "malformed", results.get(call.id, "")), seconds)
            for call in parsed.calls
        ]
        return Turn(
            parsed.text, len(completion.ids), completion.finish_reason, reward, calls, seconds, parsed.thinking_tag
        )


def _is_faulty(exchange: Exchange) -> bool:
    tools = exchange.request.conversation.tools or []
    is_cut = exchange.completion.finish_reason == "length"
    return is_cut or not all(_fits(call, tools) for call in exchange.parsed.calls)


def _fits(call: Call, tools: list[dict[str, Any]]) -> bool:
    for function in (tool["function"] for tool in tools if tool["function"]["name"] == call.name and not call.problem):
        try:
            _arguments_of(json.dumps(function.get("parameters"))).converted(call.arguments)
        except ValueError:
            continue
        except Exception:  # the schema is no JSON schema, which servers and agents let pass
            pass
        return True
    return False


@lru_cache(maxsize=256)
def _arguments_of(schema: str) -> Arguments:
    return Arguments(json.loads(schema))
