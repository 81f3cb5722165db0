"""The bytes that the built-in sampler takes. It sizes itself by these, and `dsrlhf plan` counts the same."""

from dataclasses import dataclass

from dsrlhf.config.sections import ModelSettings
from dsrlhf.models.shape import Shape

_MERGED_SHARE = 0.25  # of the free memory, at most. The rest does more good as slots


@dataclass(frozen=True)
class SamplerMemory:
    shape: Shape
    size: int  # bytes of a weight or an activation

    def merged(self, model: ModelSettings) -> int:
        """The adapted layers' weights."""
        return self.size * sum(inputs * outputs for inputs, outputs in self.shape.adapted(model))

    def should_merge(self, model: ModelSettings, free: float) -> bool:
        return self.merged(model) <= _MERGED_SHARE * free

    def prefill(self, tokens: float) -> float:
        return self.size * self.shape.forward(tokens)

    def slot(self, tokens: float, sorts: bool) -> float:
        """Its cache, its logits and three fp32 tensors of their size, and what top-p takes to sort them."""
        return self.size * self.shape.cache(tokens) + self.shape.vocabulary * (self.size + 12 + 32 * sorts)

    def slots(self, free: float, prefill_tokens: float, tokens: float, sorts: bool) -> int:
        return max(1, int((free - self.prefill(prefill_tokens)) / self.slot(tokens, sorts)))
