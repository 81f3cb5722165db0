"""Partial rollouts: in each step an episode may sample only so many tokens, and a group trains once it is whole.

What counts is the record of each unfinished group's replies, which every rank has and a checkpoint holds. An episode
that has paused also keeps its environment, on its own rank. Where that is lost, as after a restart, the episode is
played again from its seeds, and each recorded reply serves for as long as it meets the context that it was sampled for.
"""

import hashlib
import io
import json
from collections import abc, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.examples import Prompt
from dsrlhf.data.sequence import Routing, joined_routing
from dsrlhf.envs.protocol import Observation
from dsrlhf.files import writing
from dsrlhf.rl.episode import Envs, EpisodeSampler, EpisodeStart, Generate, with_forfeits
from dsrlhf.rl.playing import EpisodeLoop, Interruptible
from dsrlhf.rl.types import Episode
from dsrlhf.run.checkpoint_files import UNFINISHED
from dsrlhf.sampling.generator import Generator
from dsrlhf.sampling.sampler import Completion, SamplingParams, Seed, cut_at_stop

_LEAST_BATCH = 0.25  # of the prompts that a step draws. Adam takes a full step on however few


class _Recorded(NamedTuple):
    """One reply, or its beginning."""

    context: str  # a digest
    completion: Completion
    versions: list[int]
    is_whole: bool


Replies = dict[int, _Recorded]  # by turn


class _PausingSampler(EpisodeSampler):
    def __init__(
        self,
        start: EpisodeStart,
        generate: Generate,
        pause: Callable[[], Awaitable[None]],
        chat: ChatFormat,
        replies: Replies,
    ) -> None:
        super().__init__(start, generate)
        self._pause = pause
        self._chat = chat
        self.replies = dict(replies)
        self.tokens_left: int | None = None  # in this step
        self.version = start.policy_version

    async def sample(self, observation: Observation, turn: int, read: int) -> tuple[Completion, list[int]]:
        routing_from = [read] if self.start.params.with_routing else []
        seen = np.array([observation.max_new_tokens, *observation.context, *routing_from], np.int64)
        context = hashlib.sha256(seen.tobytes()).hexdigest()
        if turn not in self.replies or self.replies[turn].context != context:
            self.replies[turn] = _Recorded(context, Completion([], [], "length"), [], is_whole=False)
        while not self.replies[turn].is_whole:
            if self.tokens_left == 0:
                await self._pause()
            self.replies[turn] = await self._continued(self.replies[turn], observation, turn, read)
        return self.replies[turn].completion, self.replies[turn].versions

    async def _continued(self, reply: _Recorded, observation: Observation, turn: int, read: int) -> _Recorded:
        before = reply.completion
        room = observation.max_new_tokens - len(before.ids)
        asked = min(room, self.tokens_left or room)
        context = observation.context + before.ids
        request = self._request(
            Observation(context, asked, observation.stop), turn, len(context) - 1 if before.ids else read
        )
        more = await self._generate(replace(request, offset=len(before.ids)))
        renormalised = before.renormalised or more.renormalised
        joined = Completion(before.ids + more.ids, before.log_probs + more.log_probs, more.finish_reason, renormalised)
        joined = replace(joined, routing=joined_routing([before.routing, more.routing]))
        joined = cut_at_stop(self._chat, joined, request.stop)  # which may have begun before the pause
        added = len(joined.ids) - len(before.ids)
        if self.tokens_left:
            self.tokens_left -= added
        goes_on = joined.finish_reason == "length" and added == asked < room
        return _Recorded(reply.context, joined, reply.versions + [self.version] * added, not goes_on)


@dataclass(frozen=True)
class _Member:
    """An episode of a group that is not whole yet."""

    start: EpisodeStart  # its `task_seed` names the group
    row: int  # of the training prompts
    rank: int  # that plays it
    replies: Replies
    episode: Episode | None = None  # once it has ended


class PartialRollouts:
    """Under staleness the sampler's thread plays, and may be steps ahead of the checkpoint that the trainer's saves."""

    def __init__(
        self, generator: Generator, envs: Envs, prompts: abc.Sequence[Prompt], params: SamplingParams, lockstep: bool
    ) -> None:
        self._generator = generator
        self._envs = envs
        self._prompts = prompts
        self._params = params
        self._lockstep = lockstep
        self._members: list[_Member] = []  # oldest first
        self._after: dict[int, list[_Member]] = {}  # by step
        self._restored: list[_Member] = []  # from a checkpoint, whose step has no entry there
        self._step: int | None = None  # at whose end the paused episodes stand
        self._loop: EpisodeLoop | None = None
        self._paused: dict[Seed, _PausingSampler] = {}  # this rank's

    @property
    def unfinished_groups(self) -> int:
        return len({member.start.task_seed for member in self._members})

    @contextmanager
    def during(self, step: int) -> Iterator[None]:
        """Around a step's sampling. It may have been tried before, or have been cancelled with later ones."""
        if self._step != step - 1:
            self.close()
        self._step = None
        self._members = self._after.get(step - 1, self._restored)
        yield
        self._after[step] = self._members
        self._step = step

    def forget_before(self, step: int) -> None:
        for earlier in [key for key in list(self._after) if key < step]:
            del self._after[earlier]

    def play(
        self, starts: list[EpisodeStart], rows: list[int], tokens: int | None, interruptible: Interruptible
    ) -> tuple[list[EpisodeStart], list[Episode]]:
        """Collective. Adds those groups, lets every episode go on, and gives up the groups that are whole.

        A step needs enough to train on, so until there is, they all get that many tokens more. Failed episodes end
        first, so the same holds while their share would make a working environment look down.
        """
        world = self._generator.world
        version = starts[0].policy_version
        ranks = [rank for rank in range(world.size) for _ in replace(world, rank=rank).share(len(starts))]
        new = [_Member(start, rows[start.group], rank, {}) for start, rank in zip(starts, ranks, strict=True)]
        self._members = self._members + new
        while True:
            self._advance(tokens, version, interruptible)
            groups: dict[Seed, list[_Member]] = defaultdict(list)
            for member in self._members:
                groups[member.start.task_seed].append(member)
            whole = {seed: group for seed, group in groups.items() if all(member.episode for member in group)}
            ended = [member.episode for group in whole.values() for member in group if member.episode]
            if len(whole) == len(groups) or (len(whole) >= _LEAST_BATCH * len(rows) and self._envs.are_enough(ended)):
                break
        self._members = [member for member in self._members if member.start.task_seed not in whole]
        numbered = [replace(member.start, group=n) for n, group in enumerate(whole.values()) for member in group]
        grouped = [replace(each, group=start.group) for each, start in zip(ended, numbered, strict=True)]
        return numbered, with_forfeits(grouped)

    def _advance(self, tokens: int | None, version: int, interruptible: Interruptible) -> None:
        world = self._generator.world
        loop = self._loop = self._loop or EpisodeLoop(self._generator, self._envs, self._lockstep)
        for member in self._members:
            seed = member.start.seed
            if not member.episode and member.rank % world.size == world.rank and seed not in self._paused:
                generate, pause = partial(loop.generate, seed), partial(loop.pause, seed)
                self._paused[seed] = _PausingSampler(member.start, generate, pause, self._envs.chat, member.replies)
        samplers = dict(self._paused)
        for sampler in samplers.values():
            sampler.tokens_left, sampler.version = tokens, version

        ended = loop.run(samplers, interruptible)
        self._paused = {seed: sampler for seed, sampler in samplers.items() if seed not in ended}
        ended = {seed: replace(episode, sampled_by=world.rank) for seed, episode in ended.items()}
        mine = {seed: (dict(sampler.replies), ended.get(seed)) for seed, sampler in samplers.items()}
        progress = {seed: found for of_rank in world.gather(mine) for seed, found in of_rank.items()}

        def advanced(member: _Member) -> _Member:
            replies, episode = progress.get(member.start.seed, (member.replies, member.episode))
            return replace(member, replies=replies, episode=episode)

        self._members = list(map(advanced, self._members))

    def close(self) -> None:
        """Ends the paused episodes. Their record stays."""
        loop, self._loop = self._loop, None
        self._paused = {}
        if loop:
            loop.close()

    def save_files(self, checkpoint: Path, step: int) -> list[Path]:
        """For rank 0 alone."""
        if not (members := self._after.get(step, self._restored)):
            return []
        with writing(checkpoint):
            pq.write_table(pa.Table.from_pylist(list(map(_as_row, members))), checkpoint / UNFINISHED)
        return [checkpoint / UNFINISHED]

    def load_files(self, checkpoint: Path) -> None:
        """No step may be under way."""
        file = checkpoint / UNFINISHED
        self._restored = list(map(self._from_row, pq.read_table(file).to_pylist())) if file.exists() else []
        self._after = {}
        self._step = None

    def _from_row(self, row: dict[str, Any]) -> _Member:
        seed, task_seed = (tuple(json.loads(row[name])) for name in ("seed", "task_seed"))
        start = EpisodeStart(self._prompts[row["row"]], self._params, seed, task_seed)
        replies = {
            reply.get("turn", index): _Recorded(
                reply["context"],
                Completion(
                    reply["ids"], reply["log_probs"], reply["finish_reason"], reply["renormalised"], _routing(reply)
                ),
                reply["policy_versions"],
                reply["is_whole"],
            )
            for index, reply in enumerate(row["replies"])
        }
        return _Member(start, row["row"], row["rank"], replies)


def _as_row(member: _Member) -> dict[str, Any]:
    replies = [
        {
            "turn": turn,
            "context": reply.context,
            "ids": reply.completion.ids,
            "log_probs": reply.completion.log_probs,
            "policy_versions": reply.versions,
            "finish_reason": reply.completion.finish_reason,
            "renormalised": reply.completion.renormalised,
            "is_whole": reply.is_whole,
            "routing": _as_npy(reply.completion.routing),
        }
        for turn, reply in member.replies.items()
    ]
    seeds = {"seed": json.dumps(member.start.seed), "task_seed": json.dumps(member.start.task_seed)}
    return {"row": member.row, "rank": member.rank, **seeds, "replies": replies}


def _as_npy(routing: Routing | None) -> bytes | None:
    if routing is None:
        return None
    np.save(file := io.BytesIO(), routing)
    return file.getvalue()


def _routing(reply: dict[str, Any]) -> Routing | None:
    return np.load(io.BytesIO(reply["routing"])) if reply.get("routing") else None
