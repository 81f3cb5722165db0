"""`dsrlhf chat`: one model, or two side by side, each with its own history."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers
from rich.table import Table
from rich.text import Text

from dsrlhf.data.conversations import Conversation, Message
from dsrlhf.errors import printable
from dsrlhf.models.saved import SavedModel
from dsrlhf.rollout.generator import LengthLimits
from dsrlhf.runs.console import Console


class _Streamer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


class _Partner:
    def __init__(self, saved: SavedModel, temperature: float, max_new_tokens: int | None) -> None:
        on_gpu, self.name, self._chat = torch.cuda.is_available(), saved.name, saved.base.chat
        self._limits = LengthLimits.of(saved.base, saved.base.context_length, max_new_tokens, "--max-new-tokens")
        self._model = saved.load(torch.bfloat16 if on_gpu else torch.float32).to("cuda" if on_gpu else "cpu")
        sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        stops = self._chat.stop_ids
        # As in training, none of the checkpoint's own sampling preferences apply.
        self._model.generation_config = transformers.GenerationConfig(
            max_new_tokens=self._limits.reply,
            eos_token_id=stops or None,
            pad_token_id=min(stops, default=0),
            **sampling,
        )

    def reply(self, history: list[Message], streams: bool) -> str | None:
        """None if the conversation has become too long."""
        ids = self._chat.encoder.encode(self._chat.prompt(Conversation(history)).text)
        if len(ids) > self._limits.total - self._limits.reply:
            return None
        prompt = torch.tensor([ids], device=self._model.device)
        streamer = _Streamer(self._chat.tokenizer, skip_prompt=True, skip_special_tokens=True) if streams else None
        output = self._model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=streamer)
        return self._chat.decode_reply(output[0, len(ids) :].tolist()).removeprefix(" ")


def chat(
    models: Sequence[SavedModel], system: str | None, temperature: float, max_new_tokens: int | None, console: Console
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    partners = [_Partner(model, temperature, max_new_tokens) for model in models]
    fresh: list[list[Message]] = [[{"role": "system", "content": system}] if system else [] for _ in partners]
    histories = fresh
    console.say("/reset starts again, Ctrl-C cuts a reply off, and /quit or Ctrl-D ends.")
    for line in iter(_reader(), "/quit"):
        if line == "/reset":
            histories = fresh
        elif line:
            asked = [[*history, {"role": "user", "content": line}] for history in histories]
            try:
                replies = [p.reply(history, len(partners) == 1) for p, history in zip(partners, asked, strict=True)]
            except KeyboardInterrupt:
                console.say("\nThat turn is left out.")
                continue
            if None in replies:
                console.say("The conversation is too long for the model. Type /reset, or something shorter.")
                continue
            histories = [[*h, {"role": "assistant", "content": text}] for h, text in zip(asked, replies, strict=True)]
            if len(partners) > 1:
                console.show(_side_by_side([partner.name for partner in partners], list(map(str, replies))))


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
