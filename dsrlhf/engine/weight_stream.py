"""A stream of gathered weights, of which rank 0 gets copies."""

from collections import deque
from collections.abc import Callable, Iterable

from torch import Tensor

from dsrlhf.engine.world import World
from dsrlhf.models.model_folder import Stream


def consume_on_main(world: World, named_tensors: Iterable[tuple[str, Tensor]], use: Callable[[Stream], None]) -> None:
    """Collective. Rank 0's `use` gets copies in host memory."""
    stream = iter(named_tensors)

    def consume() -> None:
        try:
            if world.is_main:
                use((name, tensor.detach().to("cpu", copy=True).contiguous()) for name, tensor in stream)
        finally:
            deque(stream, maxlen=0)  # every rank must take part in every gather

    world.on_each(consume)
