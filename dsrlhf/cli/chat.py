"""`dsrlhf chat`: one model, or two side by side, each with its own history."""

import asyncio
import math
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.table import Table
from rich.text import Text

from dsrlhf.cli.transcripts import turns_as_text
from dsrlhf.data import images
from dsrlhf.data.conversations import Conversation, Message, Question
from dsrlhf.envs.user_env import UserEnvs
from dsrlhf.errors import InputError, printable
from dsrlhf.models.attention import avoid_cudnn_attention
from dsrlhf.models.saved import SavedModel
from dsrlhf.models.vision import own_inputs
from dsrlhf.rl.episode import Envs, EpisodeSampler, run_episode
from dsrlhf.run.console import Console
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import Completion, Request, SamplingParams


class _Streamer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


class _ChatModel:
    def __init__(
        self, saved: SavedModel, temperature: float, max_new_tokens: int | None, envs: UserEnvs | None
    ) -> None:
        self.name = saved.name
        self._chat = saved.base.chat
        on_gpu = torch.cuda.is_available()
        self._limits = LengthLimits.of(saved.base, saved.base.context_length, max_new_tokens, "--max-new-tokens")
        self._model = saved.load(torch.bfloat16 if on_gpu else torch.float32).to("cuda" if on_gpu else "cpu")
        sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        stops = self._chat.stop_ids
        # As in training, the model's own generation_config.json is ignored.
        self._model.generation_config = transformers.GenerationConfig(
            max_new_tokens=self._limits.reply,
            eos_token_id=stops or None,
            pad_token_id=min(stops, default=0),
            suppress_tokens=saved.base.placeholder_ids or None,
            **sampling,
        )
        self._envs = Envs(self._chat, self._limits, envs)

    def answered(self, history: list[Message], streams: bool) -> list[Message] | None:
        """The history with the model's reply, or its whole episode. None if the conversation has become too long."""
        seed = (random.randrange(2**32),)
        start = self._envs.start_of(Question(Conversation(history), seed=seed, task_seed=seed), SamplingParams())
        if start is None:
            return None
        shown = len(history)  # of the episode's messages

        def show_observation() -> None:
            nonlocal shown
            added = env.prompt.conversation.last_user_text.removeprefix(start.prompt.conversation.last_user_text)
            if streams and shown == len(history) and added:
                print(printable(f"[environment] {added.strip()}"))
            if streams and env.messages[shown:]:
                print(printable(turns_as_text(env.messages[shown:])))
            shown = len(env.messages) + 1  # the reply that follows shows itself

        async def generate(request: Request) -> Completion:
            show_observation()
            return self._generate(request, streams)

        # `Runner.run` would hold Ctrl-C back until the reply is whole.
        with asyncio.Runner() as runner, closing(self._envs.make(start)) as env:
            episode = runner.get_loop().run_until_complete(run_episode(EpisodeSampler(start, generate), env))
        show_observation()
        if self._envs.user and (episode.error or episode.finish_reason != "stop"):
            print(printable(f"[{self.name}: the episode ended with {episode.finish_reason}] {episode.error}"))
        return episode.messages if episode.turns else history[:-1]

    def _generate(self, request: Request, streams: bool) -> Completion:
        inputs = own_inputs(self._chat, request.prompt, self._model.device, self._model.dtype)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        streamer = _Streamer(self._chat.tokenizer, skip_prompt=True, skip_special_tokens=True) if streams else None
        limit = request.limit(self._limits.reply)
        output = self._model.generate(**inputs, streamer=streamer, max_new_tokens=limit)
        ids = output[0, len(request.prompt) :].tolist()
        return Completion(ids, [math.nan] * len(ids), "stop" if ids[-1] in self._chat.stop_ids else "length")


def chat(
    models: Sequence[SavedModel],
    system: str | None,
    temperature: float,
    max_new_tokens: int | None,
    console: Console,
    envs: UserEnvs | None = None,
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    avoid_cudnn_attention()
    bots = [_ChatModel(model, temperature, max_new_tokens, envs) for model in models]
    fresh: list[list[Message]] = [[{"role": "system", "content": system}] if system else [] for _ in bots]
    streams = len(bots) == 1
    histories = fresh
    shown = ""  # the images for the next message
    console.say("/reset starts again, Ctrl-C cuts a reply off, and /quit or Ctrl-D ends.")
    if all(model.base.chat.images for model in models):
        console.say("/image FILE puts an image before your next message.")
    for line in iter(_reader(), "/quit"):
        if line == "/reset":
            histories, shown = fresh, ""
        elif line.startswith("/image "):
            shown += _marker_of(line.removeprefix("/image "), models, console)
        elif line:
            asked = [[*history, {"role": "user", "content": shown + line}] for history in histories]
            shown = ""
            try:
                answered = [bot.answered(history, streams) for bot, history in zip(bots, asked, strict=True)]
            except KeyboardInterrupt:
                console.say("\nThat turn is discarded.")
                continue
            if None in answered:
                console.say("The conversation is too long for the model. Type /reset, or something shorter.")
                continue
            histories = [history for history in answered if history is not None]
            if not streams:
                replies = [turns_as_text(now[len(before) :]) for before, now in zip(asked, histories, strict=True)]
                console.show(_side_by_side([bot.name for bot in bots], replies))


def _marker_of(typed: str, models: Sequence[SavedModel], console: Console) -> str:
    """Empty if it cannot be shown. A terminal may have quoted a file that was dropped on it."""
    try:
        if reason := next(filter(None, (model.base.chat.why_blind for model in models)), None):
            raise InputError(f"{reason}.")
        return images.marker(images.add(Path(typed.strip(" '\"")).expanduser()))
    except InputError as error:
        console.say(f"No image is added: {error}")
        return ""


def _reader() -> Callable[[], str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() its line editing)

    def read() -> str:
        try:
            return input("\n> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return "/quit"

    return read


def _side_by_side(names: Sequence[str], replies: Sequence[str]) -> Table:
    table = Table(expand=True)
    for name in names:
        table.add_column(Text(printable(name)), ratio=1, overflow="fold")
    table.add_row(*(Text(printable(reply)) for reply in replies))
    return table
