"""Whether a model suits a faster path. A fault of dsrlhf's must not pass for a reason against it, nor must rounding.

In bf16 no one tolerance suits all models, as rounding moves the outputs of some far more than those of others. So each
model's noise is measured, by changing the last bit of its embeddings. Every later operation then rounds otherwise, as
it would in another kernel.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dsrlhf.errors import DsrlhfError, described, is_out_of_memory, raised_by
from dsrlhf.models.source import ModelSource

_MODELS_CODE = ("transformers", "transformers_modules")  # the second is remote code
# Where tensors lie is dsrlhf's business. After a CUDA error, other than a refused capture, the device is lost.
_OF_THE_DEVICE = re.compile(r"on the same device|should be the same|CUDA error(?!.*captur)")
# A model's function that takes other arguments raises before any of its code has run.
_OTHER_ARGUMENTS = re.compile(r"(\.forward|apply_rotary_pos_emb)\(\) (got|missing|takes) ")

SEED = 0  # of the start-up checks' inputs. It is not the run's, so that a model always takes the same path
_FP32_TOLERANCE = 3e-4  # relative
_LAST_BIT = torch.finfo(torch.bfloat16).eps
_TIMES_THE_NOISE = 3


class Unsupported(Exception):
    """The model, the device or torch does not allow a path. The message is a clause that says why."""


def why_not(attempt: Callable[[], object]) -> str | None:
    """None if it succeeds. Only `Unsupported` and an error in the model's own code are reasons; any other is raised."""
    try:
        attempt()
    except Unsupported as reason:
        return str(reason)
    except Exception as error:
        if not _is_the_models(error):
            raise
        return f"its code raises {described(error)}"
    return None


def reasons_against(word: str, ways: Mapping[str, str]) -> str:
    """A sentence for each reason, which starts with that word and names the ways that the reason rules out."""
    by_reason = defaultdict(list)
    for way, reason in ways.items():
        by_reason[reason].append(way)
    return "".join(f" {word} {' or '.join(alike)}: {reason}." for reason, alike in by_reason.items())


def _is_the_models(error: Exception) -> bool:
    if isinstance(error, DsrlhfError) or is_out_of_memory(error) or _OF_THE_DEVICE.search(str(error)):
        return False
    if isinstance(error, TypeError) and _OTHER_ARGUMENTS.search(str(error)):
        return True
    return raised_by(error, ("dsrlhf", *_MODELS_CODE)) in _MODELS_CODE


def random_ids(source: ModelSource, count: int, excluded: Collection[int] = ()) -> list[int]:
    added = source.chat.tokenizer.added_tokens_decoder  # a multimodal model treats some of them apart
    ordinary = np.setdiff1d(np.arange(source.token_count), [*excluded, *added])
    ids: list[int] = np.random.default_rng(SEED).choice(ordinary, count).tolist()
    return ids


@contextmanager
def last_bits_changed(model: nn.Module) -> Iterator[None]:
    random = torch.Generator().manual_seed(SEED)

    def change(_module: nn.Module, _inputs: Any, embeddings: Any) -> Tensor | None:
        if not isinstance(embeddings, Tensor):
            return None
        factors = torch.empty(embeddings.shape).uniform_(1 - _LAST_BIT, 1 + _LAST_BIT, generator=random)
        return (embeddings * factors.to(embeddings.device)).to(embeddings.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(change))
        yield


@dataclass(frozen=True)
class Expected:
    """Hidden states, [tokens, width], or one number for each token or sequence."""

    values: Tensor
    noisy: Tensor | None  # the same under `last_bits_changed`. None in fp32
    are_log_probs: bool = False

    @classmethod
    def of(
        cls, compute: Callable[[], Tensor], model: nn.Module, dtype: torch.dtype, are_log_probs: bool = False
    ) -> Self:
        values = compute()
        if dtype == torch.float32:
            return cls(values, None, are_log_probs)
        with last_bits_changed(model):
            return cls(values, compute(), are_log_probs)

    def require(self, found: Tensor, what: str, parts: Sequence[int] = ()) -> None:
        """Raises `Unsupported` unless rounding explains the difference. `parts` are the sizes of groups of rows."""
        if found.shape != self.values.shape:
            raise Unsupported(f"{what} have the shape {list(found.shape)}, and not {list(self.values.shape)}")
        if not found.isfinite().all():
            raise Unsupported(f"{what} are not finite")
        error, limit = self.error_and_limit(found, parts)
        if not error <= limit:
            raise Unsupported(f"{what} differ by {error:.2g}, where rounding explains {limit:.2g}")

    def error_and_limit(self, found: Tensor, parts: Sequence[int] = ()) -> tuple[float, float]:
        values = self.values.float()
        # Log-probs are measured by their spread: their common offset would hide a wrong scale.
        sizes = _row_norms(values - values.mean() if self.are_log_probs else values)
        errors = _row_norms(found.float() - values)
        if self.noisy is None:
            return errors.norm().item(), _FP32_TOLERANCE * sizes.norm().item() + 1e-5
        # Medians, as now and then rounding alone sends one token to another expert, or changes it wholly. A fault
        # that reaches only one part still shows.
        error = max(part.median().item() for part in errors.split(list(parts) or len(errors)))
        noise = _row_norms(self.noisy.float() - values).quantile(0.75).item()
        return error, _TIMES_THE_NOISE * noise + _LAST_BIT * sizes.median().item()


def _row_norms(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).norm(dim=1)
