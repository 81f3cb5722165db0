"""Gloo under NCCL's name, and with its refusals."""

import threading
from datetime import timedelta

import torch
import torch.cuda.nccl
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu import calls

COLLECTIVES = (
    "allreduce",
    "allgather",
    "all_gather",
    "alltoall",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)


def is_nccl(group):
    return c10d._world.pg_map.get(group or c10d._get_default_group(), [""])[0] == "nccl"


def checked(collective):
    def call(group, *args, **kwargs):
        if is_nccl(group):
            calls["collective"] += 1
            # Two threads' collectives may reach the ranks in different orders, and hang. Autograd's thread, which
            # Python knows as a dummy, runs only while the main one waits for it.
            thread = threading.current_thread()
            if thread is not threading.main_thread() and not thread.name.startswith("Dummy"):
                raise RuntimeError(f"NCCL error: a collective from the thread {thread.name}")
            for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
                if not tensor.is_cuda:
                    raise RuntimeError("No backend type associated with device type cpu")
                if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
                    raise ValueError("Tensors must be contiguous")
        return collective(group, *args, **kwargs)

    return call


class ProcessGroupNCCL:
    """A backend that is built by itself. Its other side came through `new_group`, and so has Gloo's prefix."""

    Options = dict

    def __init__(self, store, rank, size, options):
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("cpu/", store.underlying_store), rank, size)
        self.abort = self._gloo.abort

    def broadcast(self, tensors):
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Tensors must be contiguous and on a GPU")
        return self._gloo.broadcast([tensor.cpu() for tensor in tensors])


def install(on_joining):
    make_group, device_for_objects = c10d._new_process_group_helper, c10d._get_object_coll_device

    def new_group(size, rank, ranks, backend, *args, device_id=None, **kwargs):
        if backend != "nccl":
            return make_group(size, rank, ranks, backend, *args, **kwargs)
        on_joining()
        group, store = make_group(size, rank, ranks, dist.Backend("gloo"), *args, **kwargs)
        if group in c10d._world.pg_map:  # or this rank is no member
            c10d._world.pg_map[group] = (backend, store)
            group.bound_device_id = device_id
        return group, store

    c10d._new_process_group_helper = new_group
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._get_split_source = lambda group: None  # Gloo makes each group afresh
    c10d._get_object_coll_device = lambda group=None: "cuda" if is_nccl(group) else device_for_objects(group)
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    torch.cuda.nccl.version = lambda: (2, 28, 0)  # torch asks as it logs a failed collective
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(COLLECTIVES):
            setattr(dist.ProcessGroup, name, checked(getattr(dist.ProcessGroup, name)))
