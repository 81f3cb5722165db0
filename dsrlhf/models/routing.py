"""Routing replay (Ma et al., 2025): each token goes to the experts that the sampler chose for it.

A router still computes those experts' weights, and so still trains. Families differ in how they score and normalise,
and all end in a top-k. So a replay changes the result of that one call, and leaves the rest to the model's own code.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsrlhf.data.sequence import PackedBatch, Routing
from dsrlhf.models.fallback import Unsupported
from dsrlhf.models.quantization import expert_weights

OWN_CHOICE = -1  # in place of an expert, for a token that the sampler never read
_ROUTER = re.compile("Router|Gate$|Gating")  # in a class's name


class Mixture(NamedTuple):
    block: int
    routers: list[nn.Module]
    experts: nn.Module  # it is called with hidden states, the chosen experts and their weights


def mixtures_in(blocks: dict[str, nn.Module]) -> list[Mixture]:
    return [
        Mixture(index, [child for child in parent.children() if _ROUTER.search(type(child).__name__)], experts)
        for index, block in enumerate(blocks.values())
        for parent in block.modules()
        for experts in filter(expert_weights, parent.children())
    ]


@contextmanager
def watching(mixtures: list[Mixture]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """The list gets what each call of experts is given: which ones, and their weights, both [tokens, top k]."""
    calls: list[tuple[Tensor, Tensor]] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        routing = (*args, *kwargs.values())[1:]
        if len(routing) != 2 or routing[0].is_floating_point():
            raise Unsupported("its experts are not told the routing in transformers' common way")
        calls.append((routing[0].flatten(0, -2), routing[1].flatten(0, -2)))

    with ExitStack() as hooks:
        for mixture in mixtures:
            hooks.enter_context(mixture.experts.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


@dataclass(frozen=True)
class RoutingForm:
    """What a model's `Routing` looks like."""

    mixtures: tuple[int, ...]  # the blocks that have one
    blocks: int
    experts: int
    top_k: int

    @property
    def dtype(self) -> type[np.integer]:
        return np.uint8 if self.experts <= 256 else np.int16

    def read(self, reported: NDArray[np.integer] | None, tokens: int) -> Routing:
        """From a sampler's array, which may be flat and may have the dense blocks too. A ValueError has a clause."""
        if reported is None:
            raise ValueError("it reports none")
        layers, rest = divmod(reported.size, tokens * self.top_k)
        is_shaped = reported.ndim == 1 or reported.shape == (tokens, layers, self.top_k)
        if rest or layers not in (self.blocks, len(self.mixtures)) or not is_shaped or reported.dtype.kind not in "iu":
            wanted = [tokens, self.blocks, self.top_k]
            raise ValueError(f"they are {reported.dtype} of the shape {list(reported.shape)}, and not ids of {wanted}")
        routing = reported.reshape(tokens, layers, self.top_k)
        routing = np.sort(routing[:, self.mixtures] if layers == self.blocks else routing)
        if routing.min() < 0 or routing.max() >= self.experts:
            raise ValueError(f"one is not among the model's {self.experts}")
        if (routing[..., 1:] == routing[..., :-1]).any():
            raise ValueError("a token has the same one twice, as where the sampler has recorded nothing")
        return np.ascontiguousarray(routing, self.dtype)


class RoutingReplay:
    """What is set for a forward pass stays until the next, so that a recomputed block takes the same experts."""

    def __init__(self, mixtures: list[Mixture], form: RoutingForm) -> None:
        self.form = form
        self.forced: Tensor | None = None  # [computed tokens, mixtures, top k]
        self._overruled: dict[int, Tensor] = {}  # by mixture, [computed tokens]
        for index, mixture in enumerate(mixtures):
            for router in mixture.routers:
                router.forward = partial(self._route, index, router.forward)

    def table_of(self, batch: PackedBatch) -> Tensor | None:
        """[tokens, mixtures, top k]. None for sequences without a routing."""
        routings = [sequence.routing for sequence in batch.sequences if sequence.routing is not None]
        if not routings:
            return None
        last = np.full((1, *routings[0].shape[1:]), OWN_CHOICE, np.int16)
        table = np.concatenate([part for routing in routings for part in (routing, last)], dtype=np.int16)
        assert len(table) == len(batch.input_ids), "every token but a sequence's last has its experts"
        return torch.from_numpy(table).to(batch.input_ids.device, non_blocking=True)

    @property
    def overruled(self) -> Tensor:
        """[computed tokens]: in how many mixtures of the latest pass the router would have chosen other experts."""
        return torch.stack(list(self._overruled.values())).sum(0)

    def _route(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.forced is None:
            return forward(*args, **kwargs)
        with _ForcedTopK(self.forced[:, index].long(), self.form.experts) as choice:
            routed = forward(*args, **kwargs)
        if choice.overruled is not None:
            self._overruled[index] = choice.overruled
        return routed


class _ForcedTopK(TorchFunctionMode):
    def __init__(self, forced: Tensor, experts: int) -> None:
        super().__init__()
        self._forced = forced  # [tokens, top k]
        self._experts = experts
        self._masked: tuple[Tensor, Tensor] | None = None  # scores with some groups of experts left out, and with all
        self.overruled: Tensor | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill):
            self._masked = result, args[0]
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, own = args[0], result.indices
        if scores.shape[-1] != self._experts or own.numel() != self._forced.numel():
            return result  # a choice of groups, or within them
        forced = self._forced.view_as(own)
        own = own.sort().values
        chosen = torch.where(forced == OWN_CHOICE, own, forced)
        self.overruled = (chosen != own).any(-1).flatten()
        if self._masked and self._masked[0] is scores:  # DeepSeek-V2 would weigh another group's expert with 0
            scores = self._masked[1]
        return type(result)((scores.gather(-1, chosen), chosen))
