"""Checks that a sampler has the trainer's weights: on what it has sampled, or on a probe where it lags by design."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsrlhf.algorithms.advantages import masked_mean
from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.data.image_tokens import without_images
from dsrlhf.data.sequence import Sequence
from dsrlhf.engine.engine import Engine
from dsrlhf.errors import DsrlhfError
from dsrlhf.models.policy import Policy
from dsrlhf.sampling.generator import Generator
from dsrlhf.sampling.sampler import Request


class _Gaps(NamedTuple):
    usual: float  # rounding seldom explains more
    limit: float  # and never this much


# Mean absolute differences per token, at a temperature of 1.
_BY_PRECISION = {torch.float32: _Gaps(1e-3, 0.01), torch.bfloat16: _Gaps(0.05, 0.3)}
ENOUGH_TOKENS = 64  # for a mean that one odd token does not decide


@dataclass(frozen=True)
class GapCheck:
    temperature: float
    dtype: torch.dtype
    max_gap: float | None  # rollout.max_logprob_gap

    @classmethod
    def of(cls, settings: RolloutSettings, dtype: torch.dtype) -> "GapCheck":
        return cls(settings.temperature, dtype, settings.max_logprob_gap)

    def __call__(self, sampler: Tensor, actor: Tensor, reference: Tensor, has_reference: Tensor, ranks: Tensor) -> None:
        """Raises where the gap is too large to be rounding.

        All are [tokens]: three log-probs, whether the reference has scored the token, and which rank sampled it.
        """
        drift = masked_mean((actor - reference).abs(), has_reference).item()
        if not actor.isfinite().all():
            return  # the policy is at fault, which is the guard's business
        # Rounding errors grow with the logits: at a low temperature, and in a policy that has blown up.
        scale = max(1.0, drift) / min(1.0, self.temperature)
        usual, limit = (gap * scale for gap in _BY_PRECISION[self.dtype])
        if self.max_gap:
            usual = limit = self.max_gap

        # One rank's stale copy would be diluted in the mean of all.
        shares = {f"Rank {rank}'s sampler": ranks == rank for rank in ranks.unique().tolist()}
        large_shares = {who: share for who, share in shares.items() if share.sum() >= ENOUGH_TOKENS}
        for who, share in ({"The sampler": torch.ones_like(has_reference)} | large_shares).items():
            gap = _mean_gap(sampler, actor, share)
            compared = share & has_reference
            from_start = _mean_gap(sampler, reference, compared)
            is_nearer_to_start = from_start < _mean_gap(sampler, actor, compared) / 2
            found = f"{who} and the trainer differ by {gap:.3g} per token in their log-probs"
            if gap > (usual if compared.sum() >= ENOUGH_TOKENS else limit) and is_nearer_to_start:
                raise _stop(
                    f"{found}, while it is within {from_start:.3g} of the starting model. Its weights are stale: "
                    "the updates do not reach it."
                )
            if not gap <= limit:
                raise _stop(
                    f"{found}, where rounding explains at most {limit:.3g}. Its weights are stale or only partly "
                    "updated, or it runs another model. If it only computes in another precision, raise "
                    "rollout.max_logprob_gap."
                )


def _mean_gap(one: Tensor, other: Tensor, mask: Tensor) -> float:
    return masked_mean((one - other).abs(), mask).item()


def _stop(diagnosis: str) -> DsrlhfError:
    return DsrlhfError(f"{diagnosis} Nothing is kept from these responses, and the same command resumes.")


@dataclass
class Probe:
    """Stale episodes differ from the trainer's policy by design, and so prove nothing.

    But while the trainer has a version, it can note its next-token distributions on a fixed text. A sampler that has
    truly loaded that version must agree.
    """

    tokens: Sequence  # the sampler is asked for one token in the place of each that its loss mask marks
    check_gap: GapCheck
    _first: Tensor | None = None  # of the weights that this process started with

    @classmethod
    def on(cls, prompt: Sequence, max_length: int, check_gap: GapCheck) -> "Probe":
        """The end of a real prompt, repeated if it is short."""
        length = min(ENOUGH_TOKENS + 1, max_length - 1)
        return cls(Sequence.of(np.resize(without_images(prompt.ids)[-length:], length), [True] * length), check_gap)

    def expected(self, actor: Engine[Policy]) -> Tensor:
        """Collective. [places, vocabulary], under the actor's weights as they are now."""
        network = actor.network
        temperature = self.check_gap.temperature
        table = actor.infer([self.tokens], lambda batch: network.all_log_probs(batch, temperature))
        if self._first is None:
            self._first = table
        return table

    def check(self, generator: Generator, expected: Tensor) -> float:
        """Collective. Returns the mean gap, and raises where rounding does not explain it."""
        assert self._first is not None
        ids = tuple(self.tokens.ids.tolist())
        places = range(len(expected))
        temperature = self.check_gap.temperature
        requests = [Request(ids[: place + 1], (place,), temperature, max_new_tokens=1) for place in places]
        of_ranks = generator.world.on_each(lambda: generator.generate(requests))
        completions = [completion for of_rank in of_ranks for completion in of_rank]
        chosen = torch.tensor([completion.ids[0] for completion in completions])
        sampler = torch.tensor([completion.log_probs[0] for completion in completions])
        index = torch.arange(len(completions))
        actor, start = (table[index % len(places), chosen] for table in (expected, self._first))
        self.check_gap(sampler, actor, start, torch.ones_like(chosen, dtype=torch.bool), index // len(places))
        return (sampler - actor).abs().mean().item()
