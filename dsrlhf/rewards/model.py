"""A reward model as a reward. It reads text, through its own template and tokenizer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsrlhf.data.image_tokens import spans_of
from dsrlhf.data.images import keys_in
from dsrlhf.data.sequence import Sequence
from dsrlhf.engine.engine import Engine
from dsrlhf.errors import DsrlhfError, InputError
from dsrlhf.models.scorer import Scorer, ScoreScale
from dsrlhf.rewards.reward import Sample, Scores

_MAX_CHARS_PER_TOKEN = 64  # an upper bound
_TEXT_ALONE = "Use a reward model that reads images, or set its input=response."


class ModelReward:
    """Collective: every rank calls it with the same samples."""

    def __init__(
        self,
        engine: Engine[Scorer],
        scale: ScoreScale | None,
        clip: float | None,
        reads: str = "conversation",
        probability: bool = False,
    ) -> None:
        """Without a scale the scores stay raw and unclipped, since `clip` is in standard deviations."""
        self.engine = engine
        self.scale = scale
        self._clip = clip
        self._reads = reads
        self._probability = probability
        self._source = engine.network.source
        self._pad_id = self._source.config.get_text_config().pad_token_id

    @property
    def can_seed_critic(self) -> bool:
        return self._reads == "conversation" and not self._probability and self.engine.network.has_values

    def __call__(self, samples: list[Sample]) -> Scores:
        world = self.engine.world
        local_ids: list[Tensor] = []

        def encode(sample: Sample) -> bool:
            ids, is_truncated = self._encode(sample)
            local_ids.append(torch.tensor(ids))
            return is_truncated

        truncated = world.map(encode, samples)
        raw = self._raw_scores(world.gather_rows(local_ids, torch.int32))
        if not raw.isfinite().all():
            raise DsrlhfError(f"{self._source} gave a score that is not finite. Check its weights.")
        scores = raw
        if self._probability:
            scores = raw.sigmoid()
        elif self.scale:
            scores = self.scale.standardise(raw)
        if self.scale and self._clip:
            scores = scores.clamp(-self._clip, self._clip)
        return Scores(scores.tolist(), {"raw": raw.tolist(), "truncated": list(map(float, truncated))})

    def _raw_scores(self, sequences: list[Tensor]) -> Tensor:
        """Equal sequences are scored once. Rounding depends on the place in a batch, and would rank them."""
        batch: list[Sequence] = []
        row_of: dict[bytes, int] = {}
        rows = []
        for ids in sequences:
            key = ids.numpy().tobytes()
            if key not in row_of:
                row_of[key] = len(batch)
                batch.append(Sequence.of(ids.numpy()))
            rows.append(row_of[key])
        return self.engine.infer(batch, self.engine.network.scores, per="sequence")[rows]

    def _encode(self, sample: Sample) -> tuple[list[int], bool]:
        """The token ids, and whether they were truncated."""
        limit = self._source.context_length
        if self._reads == "pair" and sample.prompt.images:
            raise InputError(f"{self._source} reads pairs of texts, and a prompt has an image. {_TEXT_ALONE}")
        if self._reads == "trl" and isinstance(prompt := sample.columns.get("prompt"), str):
            response = sample.completion if isinstance(sample.completion, str) else sample.response
            return self._fitted(prompt + response, limit)
        if self._reads == "trl" and isinstance(sample.completion, list):
            sample = replace(sample, turns=sample.completion)
        if self._reads in ("conversation", "trl"):
            return self._conversation(sample, limit)
        ids = self._texts(sample)
        if limit is None or len(ids) <= limit:
            return ids, False
        return self._texts(sample, truncation=True, max_length=limit), True

    def _texts(self, sample: Sample, **options: Any) -> list[int]:
        tokenizer = self._source.chat.tokenizer
        context = self._source.context_length
        max_chars = context and _MAX_CHARS_PER_TOKEN * context  # tokenising more would only take memory
        question = sample.prompt.last_user_text[:max_chars]
        response = sample.response.strip()[:max_chars]
        # As a batch, in which an empty second text still makes a pair.
        texts = ([question], [response]) if self._reads == "pair" else ([response],)
        ids: list[int] = tokenizer(*texts, verbose=False, split_special_tokens=True, **options)["input_ids"][0]
        return self._unpadded(ids) or self._source.chat.stop_ids[:1] or [0]

    def _conversation(self, sample: Sample, limit: int | None) -> tuple[list[int], bool]:
        chat = self._source.chat
        if chat.why_blind and sample.conversation.images:
            raise InputError(f"A conversation has an image, and {chat.why_blind}. {_TEXT_ALONE}")
        try:
            turns = [turn if turn["role"] == "assistant" else chat.spelled.as_text(turn) for turn in sample.turns]
            text = chat.render(replace(sample, turns=turns).conversation)
        except InputError as error:
            raise InputError(f"{self._source}: {error}") from None
        return self._fitted(text, limit)

    def _fitted(self, text: str, limit: int | None) -> tuple[list[int], bool]:
        chat = self._source.chat
        try:
            ids = self._unpadded(
                chat.encoder.encode(text, most=None if keys_in(text) else limit and 2 * limit, from_end=True)
            )
        except InputError as error:
            raise InputError(f"{self._source}: {error}") from None
        if limit is None or len(ids) <= limit:
            return ids, False
        if spans := spans_of(ids):  # it then loses what follows its last image
            if (room := limit - spans[-1].end) <= 0:
                raise InputError(
                    f"A conversation's images do not fit the {limit} tokens of {self._source}. Lower data.max_length."
                )
            return ids[: spans[-1].end] + ids[-room:], True
        # Too long a conversation loses the start of its prompt, but not its first token (BOS or CLS).
        return chat.encoder.encode(text, most=1) + ids[1 - limit :], True

    def _unpadded(self, ids: list[int]) -> list[int]:
        # A model from elsewhere may pad with its EOS. transformers then scores the token before, as in its training.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        return ids
