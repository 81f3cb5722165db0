"""A language model as a judge, local or behind an OpenAI-compatible endpoint, and as a reward."""

import hashlib
import json
import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import urllib3

from dsrlhf.config.reward import JUDGE_KEY, Part
from dsrlhf.connections import Connections
from dsrlhf.data import images
from dsrlhf.data.chat import as_text_for_a_server
from dsrlhf.data.conversations import Conversation, Message
from dsrlhf.data.fingerprint import model_fingerprint, unfinished_work
from dsrlhf.data.ownership import require_own
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.world import World
from dsrlhf.errors import DsrlhfError, InputError, JudgeUnavailable, first_line
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from dsrlhf.redaction import redact, redact_data
from dsrlhf.rewards.reward import Sample, Scores
from dsrlhf.rewards.verdicts import Case, ReplyCache, Verdict, judge_prompt
from dsrlhf.sampling.generator import Generator, LengthLimits
from dsrlhf.sampling.sampler import SamplingParams

_READ_SECONDS = 600
_MAX_RETRY_AFTER_SECONDS = 600
_THIS_PROMPT_ONLY = re.compile(
    r"context.{0,20}(length|size|window)|too long|content.?(filter|policy)|invalid.?prompt", re.IGNORECASE
)


class Endpoint:
    def __init__(self, part: Part) -> None:
        self._part = part
        options = part.options
        self._url = str(options.judge_url).rstrip("/").removesuffix("/chat/completions")
        seconds = options.timeout_seconds or _READ_SECONDS
        self._pool = Connections(
            JUDGE_KEY, options.judge_concurrency, seconds, options.judge_retries, _MAX_RETRY_AFTER_SECONDS
        )

    def reply(self, messages: list[Message]) -> Verdict:
        """Its text is empty where the judge says nothing, or refuses this one prompt."""
        options = self._part.options
        body: dict[str, object] = {
            "model": options.judge,
            "messages": list(map(_with_image_urls, as_text_for_a_server(messages))),
            "max_completion_tokens": options.judge_max_tokens or 1024,
        }
        if options.judge_temperature is not None:
            body["temperature"] = options.judge_temperature
        try:
            response = self._pool.request("POST", f"{self._url}/chat/completions", json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = first_line(getattr(error, "reason", error))
            raise self._error(f"did not answer in {options.judge_retries + 1} tries: {cause}") from None
        text = " ".join(redact(response.data.decode(errors="replace")).split())
        if response.status == 400 and _THIS_PROMPT_ONLY.search(text):
            return Verdict("", refusal=text[:300])
        if response.status != 200:
            key = f"Put its key in {JUDGE_KEY}."
            fix = {401: key, 403: key, 404: "Check the model's name, and that the address ends in /v1."}
            if "temperature" in body and "temperature" in text.lower():
                fix[400] = f"Set {self._part.prefix}.judge_temperature=null, which sends none."
            raise self._error(f"answered with status {response.status}: {text[:300]}", fix.get(response.status, ""))
        try:
            choices = response.json()["choices"] if text else []
            if not choices:
                return Verdict("")
            # JSON can hold half a surrogate pair.
            content = redact_data(choices[0]["message"].get("content") or "").encode(errors="replace").decode()
            return Verdict(content, is_truncated=choices[0].get("finish_reason") == "length")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._error(f"gave an answer that is no chat completion: {text[:300]}") from None

    def _error(self, problem: str, fix: str = "") -> JudgeUnavailable:
        kept = "The verdicts so far are cached, and the same command resumes from them."
        return JudgeUnavailable(f"The judge at {self._part.prefix}.judge_url={self._url} {problem}\n{fix or kept}")


def _with_image_urls(turn: Message) -> Message:
    if not images.keys_in(turn["content"]):
        return turn
    parts = [
        {"type": "image_url", "image_url": {"url": images.url_of(part["image"])}} if "image" in part else part
        for part in images.as_parts(turn["content"])
    ]
    return turn | {"content": parts}


Prompts = Mapping[str, list[Message]]  # by their key in the cache
TRUNCATED = "verdict_truncated"  # a component of its scores
_MOST_UNREADABLE = 0.2
# That share is taken over this many calls or more, which hold at least so many verdicts, and if they can so many.
_FEWEST_CALLS, _FEWEST_VERDICTS, _ENOUGH_VERDICTS = 3, 40, 200


def are_too_many_unreadable(unreadable: int, total: int) -> bool:
    return total >= _FEWEST_VERDICTS and unreadable >= _MOST_UNREADABLE * total


class LLMJudge:
    """Its methods are collective. Rank 0 alone keeps the cache and talks to an endpoint."""

    def __init__(
        self,
        part: Part,
        source: ModelSource | None,
        world: World,
        engine: Callable[[Any, ModelSource], Engine[Any]],
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        """`source` is the model of a local judge. The cache goes in `folder`, unless the settings name another."""
        options = part.options
        self._options = options
        self._world = world
        self._prompt = judge_prompt(part)
        self._prefix = part.prefix
        self._empty: dict[str, Verdict] = {}  # the latest call's. They are not cached, so that they are asked again
        self._truncated: set[str] = set()
        self._refusals: dict[str, str] = {}  # the endpoint's words, by key
        self._recent: list[tuple[int, int]] = []  # of each call: its unreadable verdicts, and all
        file = Path(options.judge_cache or folder) / "verdicts.jsonl"
        world.on_main(partial(require_own, [file], f"Or name another folder in {part.prefix}.judge_cache."))
        self._cache = ReplyCache(file)
        if source:
            model_id: Any = model_fingerprint(part.value)
        else:  # other weights may take its name at any time
            model_id = [options.judge_url, part.value, world.on_main(partial(unfinished_work, folder))]
        self._identity = [model_id, options.judge_max_tokens, options.judge_temperature]
        self._ask: Callable[[Prompts], None]
        if source:
            limits = LengthLimits.of(
                source, source.context_length, options.judge_max_tokens, f"{part.prefix}.judge_max_tokens"
            )
            self._ask = partial(self._ask_model, Generator.builtin(engine(Policy, source), limits, say))
        else:
            endpoint = Endpoint(part)
            self._ask = lambda prompts: world.on_main_without_timeout(partial(self._ask_endpoint, endpoint, prompts))

    def replies(self, prompts: Sequence[list[Message]], ask: bool = True) -> list[str]:
        """An empty reply is no verdict, so a later call asks for it again. Without `ask`, only the cache answers."""
        return [verdict.text for verdict in self._verdicts(prompts, ask)]

    def rating_replies(self, samples: list[Sample], ask: bool = True) -> list[str]:
        """For each sample, all the replies that decide its score."""
        replies = [""] * len(samples)
        for case, verdicts in self._judged(samples, ask):
            for row in case.rows:
                replies[row] = "\n\n".join(verdict.text for verdict in verdicts)
        return replies

    def __call__(self, samples: list[Sample]) -> Scores:
        """Without a readable verdict the score is NaN, which callers leave out."""
        scores = [math.nan] * len(samples)
        raw: list[float | None] = [None] * len(samples)
        truncated: list[float | None] = [0.0] * len(samples)
        unreadable = []
        judged = self._judged(samples, ask=True)
        for case, verdicts in judged:
            for row in case.rows:
                truncated[row] = float(any(verdict.is_truncated for verdict in verdicts))
            readings = list(map(case.read, verdicts))
            if None in readings:
                unreadable.append(verdicts[readings.index(None)])
                continue
            for row, result in zip(case.rows, case.score(readings), strict=True):
                scores[row], raw[row] = result
        self._require_readable(unreadable, sum(bool(verdicts) for _, verdicts in judged))
        return Scores(scores, {"raw": raw, TRUNCATED: truncated})

    def _require_readable(self, unreadable: Sequence[Verdict], count: int) -> None:
        """What is left out is seldom a random share, so a run that leaves out much trains on the wrong thing."""
        if len(unreadable) == count > 0 and all(verdict.refusal for verdict in unreadable):
            raise JudgeUnavailable(f"{self._prefix}.judge refused all {count} prompts: {unreadable[0].refusal}")
        recent = self._recent
        recent.append((len(unreadable), count))
        while len(recent) > _FEWEST_CALLS and sum(size for _, size in recent[1:]) >= _ENOUGH_VERDICTS:
            del recent[0]
        failed, total = map(sum, zip(*recent, strict=True))
        if unreadable and len(recent) >= _FEWEST_CALLS and are_too_many_unreadable(failed, total):
            raise JudgeUnavailable(
                f"{failed} of the last {total} verdicts of {self._prefix}.judge could not be read. "
                f"{self._trouble_with(unreadable[-1])}"
            )

    def _trouble_with(self, verdict: Verdict) -> str:
        if verdict.refusal:
            return f"Its endpoint answered: {verdict.refusal}"
        if verdict.is_truncated:
            return f"The last was cut short. Raise {self._prefix}.judge_max_tokens."
        scale = f"{self._prefix}.judge_scale or " if self._options.judge_mode == "score" else "the judge or "
        return (
            f"The last ends in {verdict.text[-100:]!r}, and must hold {self._prompt.wanted}. "
            f"Change {scale}{self._prefix}.judge_prompt."
        )

    def notices(self) -> list[str]:
        notices = []
        if self._truncated:
            notices.append(f"{len(self._truncated)} verdict(s) were truncated. Raise {self._prefix}.judge_max_tokens.")
        if refusals := list(self._refusals.values()):
            notices.append(f"The judge refused {len(refusals)} prompt(s), the first with: {refusals[0]}")
        return notices

    def _judged(self, samples: list[Sample], ask: bool) -> list[tuple[Case, list[Verdict]]]:
        cases = self._prompt.cases(samples)
        prompts = [[{"role": "user", "content": prompt}] for case in cases for prompt in case.prompts]
        verdicts = iter(self._verdicts(prompts, ask))
        return [(case, list(islice(verdicts, len(case.prompts)))) for case in cases]

    def _verdicts(self, prompts: Sequence[list[Message]], ask: bool) -> list[Verdict]:
        keys = [hashlib.sha256(json.dumps([self._identity, prompt]).encode()).hexdigest()[:32] for prompt in prompts]
        by_key = dict(zip(keys, prompts, strict=True))
        self._empty.clear()
        if ask:
            missing = self._world.on_main(lambda: [key for key in by_key if key not in self._cache.known])
            if missing:
                self._ask({key: by_key[key] for key in missing})

        def look_up() -> list[Verdict]:
            return [self._cache.known.get(key) or self._empty.get(key, Verdict("")) for key in keys]

        verdicts = self._world.on_main(look_up)
        self._truncated.update(key for key, verdict in zip(keys, verdicts, strict=True) if verdict.is_truncated)
        self._refusals |= {key: each.refusal for key, each in zip(keys, verdicts, strict=True) if each.refusal}
        return verdicts

    def _keep(self, key: str, verdict: Verdict) -> None:
        if verdict.text.strip():
            self._cache.add(key, verdict)
        else:
            self._empty[key] = verdict._replace(text="")

    def _ask_model(self, generator: Generator, prompts: Prompts) -> None:
        """A prompt that leaves no room for a reply gets no verdict."""
        chat = generator.source.chat
        world = self._world
        params = SamplingParams(self._options.judge_temperature or 0.0)
        requests = {}
        for key, messages in prompts.items():
            if chat.why_blind and Conversation(messages).images:
                raise InputError(
                    f"The judge's prompt has an image, and {chat.why_blind}. Use a judge that reads images, or a "
                    f"{self._prefix}.judge_prompt without the question."
                )
            text = chat.prompt(Conversation(chat.spelled.as_text(messages))).text
            ids = chat.encoder.encode(text, most=generator.limits.prompt + 1)
            if len(ids) <= generator.limits.prompt:
                # Seeded by the cache key, so that a verdict does not depend on what else is in the batch.
                requests[key] = params.request(ids, seed=(int(key[:8], 16),))
        every = list(requests.values())
        mine = [every[index] for index in world.share(len(every))]
        with generator.awake():
            shares = world.on_each(lambda: generator.generate(mine))

        def keep() -> None:
            for key, done in zip(requests, chain(*shares), strict=True):
                self._keep(key, Verdict(chat.decode_reply(done.ids).removeprefix(" "), done.finish_reason == "length"))

        world.on_main(keep)

    def _ask_endpoint(self, endpoint: Endpoint, prompts: Prompts) -> None:
        errors: list[DsrlhfError] = []
        lock = threading.Lock()

        def ask(key: str) -> None:
            """After a failure no new request starts, and those under way are still kept."""
            if errors:
                return
            try:
                verdict = endpoint.reply(prompts[key])
                with lock:
                    self._keep(key, verdict)
            except DsrlhfError as error:
                errors.append(error)

        with ThreadPool(self._options.judge_concurrency) as threads:
            threads.map(ask, prompts, chunksize=1)
        if errors:
            raise errors[0]
