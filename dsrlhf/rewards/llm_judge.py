"""A language model as a judge, local or behind an endpoint, and as a reward."""

import hashlib
import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from dsrlhf.config.reward_sections import Part
from dsrlhf.data.conversations import Conversation, Message, Question
from dsrlhf.data.fingerprint import model_fingerprint
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.world import World
from dsrlhf.errors import DsrlhfError
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from dsrlhf.rewards.endpoint import Endpoint
from dsrlhf.rewards.reward import Sample, Scores
from dsrlhf.rewards.verdicts import ReplyCache, as_text, filled, rating_prompt, read_rating
from dsrlhf.rollout.generator import Generator, LengthLimits

Prompts = Mapping[str, list[Message]]  # by their key in the cache


class LLMJudge:
    """Its methods are collective. Rank 0 alone keeps the cache and talks to an endpoint."""

    def __init__(
        self, part: Part, source: ModelSource | None, world: World, engine: Callable[[Any], Engine[Any]], folder: Path
    ) -> None:
        """`source` is the model of a local judge. The cache goes in `folder`, unless the settings name another."""
        options, self._world, self._template = part.options, world, rating_prompt(part)
        self._options = options
        self._cache = ReplyCache(Path(options.judge_cache or folder) / "verdicts.jsonl")
        who = model_fingerprint(part.value) if source else [options.judge_url, part.value]
        self._identity = [who, options.judge_max_tokens, options.judge_temperature]
        self._ask: Callable[[Prompts], None]
        if source:
            limits = LengthLimits.of(
                source, source.context_length, options.judge_max_tokens, f"{part.prefix}.judge_max_tokens"
            )
            self._ask = partial(self._ask_model, Generator.builtin(engine(partial(Policy, source)), limits))
        else:
            endpoint = Endpoint(part)
            self._ask = lambda prompts: world.on_main(lambda: self._ask_endpoint(endpoint, prompts))

    def replies(self, prompts: Sequence[list[Message]], ask: bool = True) -> list[str]:
        """An empty reply is no verdict, so a later call asks for it again. Without `ask`, only the cache answers."""
        keys = [hashlib.sha256(json.dumps([self._identity, prompt]).encode()).hexdigest()[:32] for prompt in prompts]
        by_key = dict(zip(keys, prompts, strict=True))
        if ask and (missing := self._world.on_main(lambda: [key for key in by_key if key not in self._cache.known])):
            self._ask({key: by_key[key] for key in missing})
        return self._world.on_main(lambda: [self._cache.known.get(key, "") for key in keys])

    def rating_replies(self, samples: Sequence[Sample], ask: bool = True) -> list[str]:
        texts = (filled(self._template, {"question": as_text(s.prompt), "answer": s.response}) for s in samples)
        return self.replies([[{"role": "user", "content": text}] for text in texts], ask)

    def __call__(self, samples: Sequence[Sample]) -> Scores:
        """Ratings of 1 to 10 become 0 to 1. Without a readable one the score is NaN, which callers leave out."""
        ratings = list(map(read_rating, self.rating_replies(samples)))
        scores = [math.nan if rating is None else (rating - 1) / 9 for rating in ratings]
        return Scores(scores, {"raw": ratings})

    def _keep(self, key: str, reply: str | None) -> None:
        if reply and reply.strip():
            self._cache.add(key, reply)

    def _ask_model(self, generator: Generator, prompts: Prompts) -> None:
        temperature = self._options.judge_temperature or 0.0
        replies = generator.reply(
            [Question(Conversation(p), temperature, (int(k[:8], 16),)) for k, p in prompts.items()]
        )

        def keep() -> None:
            for key, reply in zip(prompts, replies, strict=True):
                self._keep(key, reply.text)

        self._world.on_main(keep)

    def _ask_endpoint(self, endpoint: Endpoint, prompts: Prompts) -> None:
        errors: list[DsrlhfError] = []
        lock = threading.Lock()

        def ask(key: str) -> None:
            """After a failure no new request starts, and those under way are still kept."""
            try:
                reply = None if errors else endpoint.reply(prompts[key])
                with lock:
                    self._keep(key, reply)
            except DsrlhfError as error:
                errors.append(error)

        with ThreadPool(self._options.judge_concurrency) as threads:
            threads.map(ask, prompts, chunksize=1)
        if errors:
            raise errors[0]
