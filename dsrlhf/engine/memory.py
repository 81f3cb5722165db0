"""Measuring memory, giving it back, and recovering from running out of it."""

import ctypes
import gc
import math
import platform
import resource
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from dsrlhf.engine.expert_parallel import groups_of_experts
from dsrlhf.engine.world import OWN_GROUP, World
from dsrlhf.errors import DsrlhfError
from dsrlhf.memory.role import USABLE
from dsrlhf.node import free_host_bytes_per_rank


def free_bytes(device: torch.device) -> int:
    """What this rank's tensors may still take. A host that runs out kills the process, so half is left there."""
    if device.type != "cuda":
        return free_host_bytes_per_rank() // 2
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    free += torch.cuda.memory_reserved(device) - allocated
    if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
        total = int(total * fraction)
        free = min(free, total - allocated)
    return max(0, int(free - total * (1 - USABLE)))


def free_memory() -> None:
    """Call it outside the `except` block, whose traceback still holds the activations."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # it would otherwise keep the pages


def move_from_files(model: torch.nn.Module, device: torch.device, moved: Iterable[torch.nn.Parameter]) -> None:
    """Copies the weights, except those already `moved`, out of their memory-mapped files.

    A mapped file stays in memory whole while any weight uses it, and someone may overwrite it.
    """
    for parameter in set(model.parameters()).difference(moved):
        parameter.data = parameter.data.to(device, copy=True)


def peak_memory(device: torch.device) -> dict[str, float]:
    """Of this process so far, in GiB."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    metrics = {"perf/max_host_memory_gb": host}
    if device.type == "cuda":
        metrics["perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated() / 2**30
    return metrics


ADVICE = "Lower data.max_length or use more devices. `dsrlhf plan` finds settings that fit."
_WAIT_FOR_OTHERS = timedelta(seconds=10)
_votes = count()


@dataclass
class MemoryLimit:
    """One for all of a run's engines, and the same on every rank."""

    tokens: int | None = None  # the budget, once running out of memory has lowered it
    activation_bytes: int | None = None  # likewise, the most that `model.gradient_checkpointing=auto` plans with
    stretched_tokens: int | None = None  # likewise, the most in a micro-batch that passes the budget for a long prefix
    # Takes the reason, whether these limits were lowered, and whether every rank is reporting the same.
    report: Callable[[str, bool, bool], None] = lambda reason, lowered, together: None

    @property
    def ceiling(self) -> float:
        """A budget that memory has forced down is not passed."""
        return 0 if self.tokens else self.stretched_tokens or math.inf

    def lower(self, world: World, budget: int, splittable: int, reducible: float = 0) -> None:
        """After running out of memory. `splittable` is the size of the largest micro-batch of several items, or 0.

        `reducible` is the bytes that the pass was planned to take, or 0 if it can recompute no more blocks.
        Returns if every rank can try again, and otherwise raises, so that the launcher ends the job.
        """
        if not (splittable or reducible):
            raise DsrlhfError(f"Out of memory with one sequence or pair per micro-batch. {ADVICE}")
        if splittable > budget:
            self.stretched_tokens = max(splittable // 2, budget)
            change = f"{self.stretched_tokens} tokens per micro-batch, however long their shared prefix"
        else:
            self._lower_budget(budget, splittable, reducible)
            change = f"{self.tokens} tokens per micro-batch" if splittable else "more blocks recomputed"
        together = _all_vote(world, "oom", collectives_started)
        reason = f"Out of memory with a budget of {budget} tokens per micro-batch"
        if together:
            self.report(f"{reason}. Trying again with {change}.", True, True)
            return
        self.report(f"{reason}, on rank {world.rank}. The next start uses {change}.", True, False)
        raise DsrlhfError(
            f"Rank {world.rank} ran out of memory, and the other ranks cannot retry the step with it. The same command "
            f"resumes with {change}; `torchrun --max-restarts` does that unattended."
        )

    def _lower_budget(self, budget: int, splittable: int, reducible: float) -> None:
        if reducible:
            self.activation_bytes = math.ceil(reducible / 2)
        if splittable:
            smaller = budget // 2
            while smaller >= splittable:  # such a budget would make the same micro-batches
                smaller //= 2
            self.tokens = max(smaller, 1)


def failed_together(world: World) -> bool:
    """Whether all ranks have met an error after the same collectives of their main threads, and so can still save."""
    return _all_vote(world, "error", partial(collectives_started, of_own_groups=False))


def _all_vote(world: World, topic: str, ballot: Callable[[], object]) -> bool:
    """Whether all ranks come here, with the same ballot. They vote in the store, as a collective may hang."""
    if world.size == 1 or world.store is None:
        return world.size == 1
    vote = next(_votes)
    keys = [f"{topic}/{vote}/{rank}" for rank in range(world.size)]
    with suppress(dist.DistError):
        world.store.set(keys[world.rank], str(ballot()))
        world.store.wait(keys, _WAIT_FOR_OTHERS)
        return len({world.store.get(key) for key in keys}) == 1
    return False


def collectives_started(of_own_groups: bool = True) -> list[int]:
    """How many, for each process group. torch lists its groups and counts collectives only under private names."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    # vLLM's groups for tensor parallelism each decode for as long as their own responses take.
    groups = [g for g in groups if (of_own_groups if g.group_desc == OWN_GROUP else g.size() == dist.get_world_size())]
    return [group._get_sequence_number_for_group() for group in groups + groups_of_experts()]


def forget_interrupted_pass(engine: Any) -> None:
    """Reset the bookkeeping of a DeepSpeed engine's unfinished forward or backward pass, without any collective.

    DeepSpeed has no call for this, so it resets internal attributes. Gradients that were already summed remain.
    """
    optimizer = engine.optimizer
    engine.zero_grad()
    for bucket in getattr(optimizer, "ipg_buckets", {}).values():
        getattr(bucket, "clear_params", bucket.clear)()
    reduced = getattr(optimizer, "params_already_reduced", [])
    for key in list(reduced) if isinstance(reduced, dict) else range(len(reduced)):
        reduced[key] = False
    if hasattr(optimizer, "exit_backward"):
        optimizer.exit_backward()
    if engine.zero_optimization_stage() == 3:
        discard_prefetch_trace(getattr(optimizer, "parameter_offload", optimizer).get_param_coordinator())


def discard_prefetch_trace(coordinator: Any) -> None:
    """ZeRO-3 prefetches in the order that it recorded, and ranks may have recorded different parts of a failed pass.

    Only a private method makes it record the order again.
    """
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
