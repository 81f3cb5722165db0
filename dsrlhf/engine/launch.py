"""Joins the job that a launcher started, or starts a job of one rank."""

import atexit
import ctypes
import gc
import os
import platform
import socket
import time
import warnings
from datetime import timedelta
from functools import cache
from pathlib import Path
from uuid import uuid4

import deepspeed
import torch
import torch.distributed as dist
import transformers

from dsrlhf.engine.world import World
from dsrlhf.errors import DsrlhfError, InputError
from dsrlhf.models.attention import avoid_cudnn_attention
from dsrlhf.node import local_ranks, threads_per_rank

_LOOPBACK = "127.0.0.1"
_DEVICE_FILES = Path("/dev")
_joined: list[tuple[dist.Store, timedelta]] = []  # empty where the caller made the process group


def start(timeout_minutes: float = 60) -> World:
    """Safe to call again: the stages of a pipeline share one process group."""
    if not dist.is_initialized():
        timeout = timedelta(minutes=timeout_minutes)
        _joined.append((_join(timeout), timeout))
    if dist.get_world_size() == 1:  # it has no other device to take by mistake
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    return _world()


def _join(timeout: timedelta) -> dist.Store:
    accelerator = deepspeed.get_accelerator()
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if alone:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    ranks = int(os.environ["WORLD_SIZE"])
    choose_gloo_interface()
    share_cores()

    on_cpu = accelerator.device_name() == "cpu"
    if on_cpu:
        refuse_unusable_gpus()
        _tune_cpu()
    else:
        local_rank = int(os.environ["LOCAL_RANK"])
        gpus = accelerator.device_count()
        if local_rank >= gpus:
            raise InputError(f"{local_ranks()} ranks were started on a node with {gpus} GPU(s). Start fewer.")
        accelerator.set_device(local_rank)
    backend = "gloo" if on_cpu else accelerator.communication_backend_name()
    rank = int(os.environ["RANK"])
    # A single rank needs no rendezvous, and so no port.
    store = dist.HashStore() if alone else _fresh_store(rank, ranks, timeout)
    _set_default_timeout(timeout)
    # As in DeepSpeed's own start-up, a single rank is not bound to its GPU: NCCL would split each new group from it.
    device = None if on_cpu or alone else torch.device(accelerator.current_device_name())
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=ranks, device_id=device)
    atexit.register(_destroy_process_group)
    return store


def _set_default_timeout(timeout: timedelta) -> None:
    """DeepSpeed reduces gradients over a group that it makes without a timeout, which under NCCL means 10 minutes.

    torch has no setter for these two.
    """
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout


def _destroy_process_group() -> None:
    has_other_ranks = dist.is_initialized() and dist.get_world_size() > 1
    if dist.is_initialized():
        dist.destroy_process_group()
    if has_other_ranks:
        # A native thread needs the GIL to drop the last collective's tensors. If the interpreter is gone by then, the
        # process aborts, and a job that succeeded looks failed.
        time.sleep(0.5)


def _fresh_store(rank: int, ranks: int, timeout: timedelta) -> dist.Store:
    """The launcher's store, under a key prefix that no earlier attempt of this job has used.

    torchrun keeps its store over a restart, with the addresses of the dead ranks in it. Its restart count cannot be the
    prefix, as nodes count differently. So rank 0 draws one and sends it to each rank that asks.
    """
    shared = _launchers_store(rank, ranks, timeout)
    shared.set_timeout(timeout)
    name = uuid4().hex
    deadline = time.monotonic() + timeout.total_seconds()
    if rank:
        shared.set(f"dsrlhf/asks/{rank}", name)
        name = shared.get(f"dsrlhf/told/{name}").decode()
    shared.add(f"dsrlhf/joined/{name}", 1)
    while rank == 0 and shared.add(f"dsrlhf/joined/{name}", 0) < ranks:
        if time.monotonic() > deadline:
            raise DsrlhfError(f"Not all {ranks} ranks joined within engine.timeout_minutes. Check the others' output.")
        for key in (f"dsrlhf/asks/{other}" for other in range(1, ranks)):
            if shared.check([key]):
                shared.set(f"dsrlhf/told/{shared.get(key).decode()}", name)
        time.sleep(0.05)
    return dist.PrefixStore(name, shared)


def _launchers_store(rank: int, ranks: int, timeout: timedelta) -> dist.Store:
    """The store has no authentication, and torch would serve it on every interface, even for a job on loopback."""
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"  # torchrun serves its own
    if not hosts or os.environ.get("MASTER_ADDR") != _LOOPBACK or "MASTER_PORT" not in os.environ:
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    port = int(os.environ["MASTER_PORT"])
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"The ranks cannot meet on port {port}: {os.strerror(error.errno or 0)}. Give the launcher another "
            "--master_port, or set trainer.n_gpus_per_node and no launcher, which takes a free one."
        ) from None
    return dist.TCPStore(
        _LOOPBACK, port, ranks, is_master=True, timeout=timeout, multi_tenant=True, master_listen_fd=listener.detach()
    )


def skip_process_group_shutdown() -> None:
    """After a failure, closing an NCCL group could wait for ranks that are still waiting for this one."""
    if dist.get_backend() != "gloo":
        atexit.unregister(_destroy_process_group)


@cache
def _world() -> World:
    device = torch.device(deepspeed.get_accelerator().current_device_name())
    if device.type == "cpu":
        skip_shared_memory_op()
    avoid_cudnn_attention()
    deepspeed.init_distributed(dist_backend=dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    # Loading reports list the heads that a stage adds on purpose; the real problems among them become errors.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # DeepSpeed collects garbage often, and would walk the libraries' permanent objects each time.
    gc.freeze()
    return World(dist.get_rank(), dist.get_world_size(), device, *(_joined[0] if _joined else ()))


def is_one_node() -> bool:
    return local_ranks() == int(os.environ["WORLD_SIZE"])


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would compile an optional op for over a minute. Only this private table turns that off.

    DeepSpeed reads it for no other op. It is replaced whole, since the first read spends seconds probing every op.
    """
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def refuse_unusable_gpus() -> None:
    """DeepSpeed takes the CPU whenever torch sees no GPU, and a large model would then train for months."""
    asked_for_cpu = os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    gpus = list(_DEVICE_FILES.glob("nvidia[0-9]*"))
    if asked_for_cpu or not gpus:
        return
    if torch.version.cuda:
        fix = (
            f"It is built for CUDA {torch.version.cuda}: check that `nvidia-smi` shows that version or a later one "
            "(CUDA 13 needs driver R580), and that this job was given a GPU."
        )
    else:
        fix = "It is built for CPUs alone: install a CUDA build."
    raise InputError(
        f"This machine has {len(gpus)} NVIDIA GPU(s), but torch {torch.__version__} cannot use them. {fix} "
        "To run on the CPU, set DS_ACCELERATOR=cpu."
    )


def choose_gloo_interface() -> None:
    """Gloo takes the address of the host's name, which other nodes often cannot reach. vLLM uses it on GPUs too."""
    if platform.system() != "Linux":
        return
    if is_one_node():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return
    # NCCL also takes lists, prefixes and exclusions. Only a plain name means the same to both.
    interface = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    if interface in (name for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def share_cores() -> None:
    """Divides the CPU cores among the ranks, on GPUs too, where an offloaded optimizer needs them.

    OMP_NUM_THREADS wins, except for the 1 that torchrun sets where the user has not set it.
    """
    threads = os.environ.get("OMP_NUM_THREADS")
    is_torchruns = threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ and local_ranks() > 1
    if threads is None or is_torchruns:
        torch.set_num_threads(threads_per_rank())


def _tune_cpu() -> None:
    # In bf16, oneDNN and torch's wrapper of it each keep what they built for the last 1,024 shapes. Nearly every packed
    # micro-batch has a new length, so that only doubles the memory. One micro-batch needs a few dozen.
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "64")
    if platform.libc_ver()[0] == "glibc":
        # By default every large tensor is mapped afresh and returned when freed, and the page faults can take
        # 40% of a step.
        m_trim_threshold = -1  # mallopt's parameter numbers, from malloc.h
        m_mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_threshold, 2**30)
        libc.mallopt(m_trim_threshold, 2**31 - 1)
