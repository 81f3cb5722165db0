"""This rank's share of the machine that it runs on."""

import os
from pathlib import Path

import psutil

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def local_ranks() -> int:
    """torchrun and DeepSpeed's launcher name this differently."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or os.environ.get("WORLD_SIZE") or 1)


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks())


def threads_per_rank() -> int:
    """For arithmetic, which gains nothing from a core's second hardware thread."""
    physical = psutil.cpu_count(logical=False) or 1
    return max(1, min(cores_per_rank(), physical // local_ranks()))


def free_host_bytes_per_rank() -> int:
    free = psutil.virtual_memory().available // local_ranks()
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    if limit == "max":
        return int(free)
    # A container is ended at its own limit, whatever the machine has left.
    return int(max(0, min(free, int(limit) // local_ranks() - psutil.Process().memory_info().rss)))
