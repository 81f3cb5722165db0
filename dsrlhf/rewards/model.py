"""A reward model as a reward. It reads text, through its own template and tokenizer."""

from collections.abc import Sequence

from dsrlhf.data.tokens import Tokens
from dsrlhf.engine.engine import Engine
from dsrlhf.errors import DsrlhfError, InputError
from dsrlhf.models.scorer import Scorer, ScoreScale
from dsrlhf.rewards.reward import Sample, Scores


class ModelReward:
    """Collective: every rank calls it with the same samples."""

    def __init__(self, engine: Engine[Scorer], scale: ScoreScale | None, clip: float | None) -> None:
        """Without a scale the scores stay raw and unclipped, since a bound in deviations would mean nothing."""
        self.engine, self.scale, self._clip = engine, scale, clip
        self._source = engine.network.source
        self._pad_id = self._source.config.get_text_config().pad_token_id

    def __call__(self, samples: Sequence[Sample]) -> Scores:
        world = self.engine.world
        share = samples[world.rank :: world.size]
        encoded = world.interleave(world.on_each(lambda: [self._encode(sample) for sample in share]))
        limit = self._source.length_limit(max(map(len, encoded)))
        # Too long a conversation loses the start of its prompt, but not its first token (BOS or CLS).
        batch = [Tokens.of(ids if len(ids) <= limit else ids[:1] + ids[1 - limit :]) for ids in encoded]
        raw = self.engine.infer(batch, self.engine.network.scores, per="sequence")
        if not raw.isfinite().all():
            raise DsrlhfError(f"{self._source} gave a score that is not finite. Check its weights.")
        scores = self.scale.standardise(raw) if self.scale else raw
        if self.scale and self._clip:
            scores = scores.clamp(-self._clip, self._clip)
        return Scores(scores.tolist(), {"raw": raw.tolist(), "truncated": [float(len(ids) > limit) for ids in encoded]})

    def _encode(self, sample: Sample) -> list[int]:
        chat = self._source.chat
        try:
            ids = chat.encode(sample.prompt.followed_by([chat.as_message(sample.response)]))
        except InputError as error:
            raise InputError(f"{self._source}: {error}") from None
        # A model from elsewhere may pad with its EOS. transformers then scores the token before, as in its training.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        return ids
