"""What a sampler is: token ids in, token ids and log-probs out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    seed: tuple[int, ...]  # decides this sample's draws, wherever and beside whatever it is generated
    temperature: float  # 0 is greedy


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # ends with the stop token, if one came
    log_probs: list[float]  # of each id, at the request's temperature
    finish_reason: FinishReason


class Sampler(Protocol):
    def sync(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take the policy's current weights, a layer at a time."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Answer this rank's requests, in order. There may be none."""

    def sleep(self) -> None:
        """Free memory for training, until the next sync."""
