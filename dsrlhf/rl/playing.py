"""Many episodes at once, whose requests share the sampler's batches."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from dsrlhf.envs.protocol import EpisodeLost
from dsrlhf.rl.episode import Envs, EpisodeSampler, EpisodeStart, with_forfeits
from dsrlhf.rl.types import Episode
from dsrlhf.sampling.generator import Generator
from dsrlhf.sampling.sampler import Completion, Request

Interruptible = Callable[[], AbstractContextManager[None]]
Key = tuple[int, ...]  # of an episode. A batch has its requests in their order
# A batch of one costs the sampler nearly as much as a full one. So a request that is ready waits for others: for this
# many seconds or, where none can join a batch that is under way, for this share of the last batch's time.
_PATIENCE_SECONDS = 0.05
_PATIENCE_SHARE = 0.5
_SIGNAL_SECONDS = 1  # a signal that another thread takes, or that comes just before a wait, does not end that wait


def play(
    generator: Generator,
    envs: Envs,
    starts: list[EpisodeStart],
    interruptible: Interruptible = nullcontext,
    amend: Callable[[Episode], Episode] = lambda episode: episode,
) -> list[Episode]:
    """Collective, with the sampler awake. Each rank plays and amends its share, and gets all the episodes, in order."""
    world = generator.world
    mine: dict[Key, EpisodeStart] = {(index,): starts[index] for index in world.share(len(starts))}
    with closing(EpisodeLoop(generator, envs)) as loop:
        samplers = {key: EpisodeSampler(start, partial(loop.generate, key)) for key, start in mine.items()}
        ended = loop.run(samplers, interruptible)
    played = [amend(replace(ended[key], group=start.group, sampled_by=world.rank)) for key, start in mine.items()]
    return with_forfeits([episode for share in world.gather(played) for episode in share])


class _Asked(NamedTuple):
    key: Key
    request: Request
    answer: asyncio.Future[Completion]


class _Stopped(NamedTuple):
    key: Key
    episode: Episode | None  # None if it has only paused


class EpisodeLoop:
    """Runs episodes in an event loop, and the sampler on their requests.

    The sampler stays in the caller's thread, which signals and the device belong to. The event loop gets a thread of
    its own, as the caller's may have one already, such as a notebook's. The two talk through a `SimpleQueue`: a signal
    that raises inside an executor or a future can leave its lock held, and `close` would then hang.
    """

    def __init__(self, generator: Generator, envs: Envs, lockstep: bool = False) -> None:
        """In `lockstep`, no clock decides what shares a batch."""
        settings = envs.user.settings if envs.user else None
        self._generator = generator
        self._envs = envs
        self._is_lockstep = lockstep or settings is None or settings.lockstep
        self._has_turns = bool(settings and settings.max_turns > 1)
        self._concurrency = envs.user.at_once if envs.user else 2**31
        self._events: SimpleQueue[_Asked | _Stopped | BaseException] = SimpleQueue()

        # Of the caller's thread.
        self._patience = _PATIENCE_SECONDS
        self._playing = 0  # episodes that have neither ended nor paused
        self._asked: dict[Key, _Asked] = {}  # that the sampler has yet to see
        self._ended: dict[Key, Episode] = {}

        # Of the loop's thread.
        self._lanes = asyncio.Semaphore(self._concurrency)  # first come, first served
        self._paused: dict[Key, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(self._concurrency))  # for the environments' calls
        self._thread = threading.Thread(target=self._run_loop, name="dsrlhf-episodes", daemon=True)
        self._thread.start()

    # In the caller's thread.

    def run(self, samplers: Mapping[Key, EpisodeSampler], interruptible: Interruptible) -> dict[Key, Episode]:
        """Collective. Starts or wakes these episodes, until each ends or pauses. Returns those that have ended."""
        world = self._generator.world
        self._playing = len(samplers)
        self._loop.call_soon_threadsafe(self._begin, samplers)

        def play_alone() -> None:
            answers = self._answers()
            while True:
                with interruptible():
                    if not next(answers, False):
                        return

        if self._generator.sampler.is_collective:
            while any(world.on_each(self._collect)):
                world.on_each(self._answer_together)
        else:
            world.on_each(play_alone)
        ended, self._ended = self._ended, {}
        return ended

    def close(self) -> None:
        """Ends the episodes under way, which closes their environments."""
        self._loop.call_soon_threadsafe(self._is_closed.set)
        self._thread.join()

    def _answers(self) -> Iterator[bool]:
        """Yields whenever it has handed some over, or waited."""
        while self._playing:
            if not self._asked:
                with suppress(Empty):
                    self._note(self._events.get(timeout=_SIGNAL_SECONDS))
                yield True
                continue
            self._collect()
            if self._generator.sampler.admits_requests and not self._is_lockstep:
                yield from self._answer_as_they_come()
            else:
                self._answer_together()
                yield True

    def _collect(self) -> bool:
        """Until every episode waits for the sampler, or one has waited long enough. Returns whether any goes on."""
        deadline = time.monotonic() + self._patience
        with suppress(Empty):
            while len(self._asked) < min(self._playing, self._concurrency):
                self._note(self._events.get(timeout=None if self._is_lockstep else max(deadline - time.monotonic(), 0)))
        return bool(self._playing)

    def _note(self, event: _Asked | _Stopped | BaseException) -> None:
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, _Asked):
            self._asked[event.key] = event
            return
        self._playing -= 1
        if event.episode:
            self._ended[event.key] = event.episode
            self._generator.sampler.forget(event.key)

    def _batch(self) -> list[_Asked]:
        return [self._asked.pop(key) for key in sorted(self._asked)]

    def _answer_together(self) -> None:
        batch = self._batch()
        started = time.monotonic()
        completions = self._generator.generate([asked.request for asked in batch])
        if batch:
            self._patience = max(_PATIENCE_SECONDS, _PATIENCE_SHARE * (time.monotonic() - started))
        self._loop.call_soon_threadsafe(_deliver, [asked.answer for asked in batch], completions)

    def _answer_as_they_come(self) -> Iterator[bool]:
        answers: list[asyncio.Future[Completion]] = []  # as the sampler numbers them

        def arrivals() -> list[Request]:
            while not self._events.empty():
                self._note(self._events.get())
            batch = self._batch()
            answers.extend(asked.answer for asked in batch)
            return [asked.request for asked in batch]

        at_once = min(self._playing, self._concurrency)
        for number, completion in self._generator.sampler.stream(arrivals(), arrivals, at_once):
            self._loop.call_soon_threadsafe(_deliver, [answers[number]], [completion])
            yield True

    # In the loop's thread.

    async def generate(self, key: Key, request: Request) -> Completion:
        answer: asyncio.Future[Completion] = self._loop.create_future()
        self._events.put(_Asked(key, replace(request, episode=key) if self._has_turns else request, answer))
        return await answer

    async def pause(self, key: Key) -> None:
        """Until a later `run` names the episode. It keeps its environment, and gives up its lane."""
        woken = self._paused[key] = self._loop.create_future()
        self._lanes.release()
        self._events.put(_Stopped(key, None))
        await woken
        await self._lanes.acquire()

    def _run_loop(self) -> None:
        with self._runner:  # which cancels the episodes as it closes
            self._runner.run(self._is_closed.wait())

    def _begin(self, samplers: Mapping[Key, EpisodeSampler]) -> None:
        """Episodes get a lane in their order, as their environments may draw tasks in that order."""
        for key, sampler in samplers.items():
            if key in self._paused:
                self._paused.pop(key).set_result(None)
            else:
                task = self._loop.create_task(self._play(key, sampler))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.remove)

    async def _play(self, key: Key, sampler: EpisodeSampler) -> None:
        await self._lanes.acquire()
        episode = None
        try:
            while episode is None:
                with suppress(EpisodeLost):  # the same seeds play again
                    episode = await self._envs.play(sampler, self._is_lockstep)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._events.put(error)
        else:
            self._lanes.release()
            self._events.put(_Stopped(key, episode))


def _deliver(answers: list[asyncio.Future[Completion]], completions: list[Completion]) -> None:
    """In the loop's thread, where no signal can raise between setting a result and waking its episode."""
    for answer, completion in zip(answers, completions, strict=True):
        answer.set_result(completion)
