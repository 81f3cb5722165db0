"""`torch.cuda` for the device of device.cpp, which passes for an H100."""

import ctypes
import importlib
import os
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.simulated_gpu import attention, calls, nccl

PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
    uuid="0",
    gcnArchName="",
)

HAS_WARNED = []  # as torch does once in a process
_kernels = torch.library.Library("aten", "IMPL")
native = ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"])
native.get_allocated.restype = native.get_peak.restype = native.end_capture.restype = ctypes.c_int64
native.set_limit.argtypes = native.free_graph.argtypes = [ctypes.c_int64]


def returning(value):
    return lambda *args, **kwargs: value


def synchronize(device=None):
    if native.get_sync_debug_mode() == 1 and not native.is_capturing():  # torch.ops would not pass the warning on
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    else:
        torch.ops.simulated_gpu.synchronize()


class Event:
    """Each operation is over when its call returns, so every event has happened."""

    __init__ = record = wait = synchronize = returning(None)
    query = returning(True)
    elapsed_time = returning(1.0)


class Stream(torch.Stream):
    cuda_stream = 0
    wait_stream = wait_event = returning(None)
    synchronize = synchronize

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, "cuda")

    def record_event(self, event=None):
        return event or Event()


class CUDAGraph:
    """A replay runs the recorded kernels on the recorded addresses, with the recorded scalars, and no Python."""

    handle = None

    def replay(self):
        calls["graph replay"] += 1
        torch.ops.simulated_gpu.replay(self.handle)

    def __del__(self):
        if self.handle:
            native.free_graph(self.handle)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    native.begin_capture()
    try:
        yield
    except RuntimeError as error:
        if "stream is capturing" not in str(error):
            raise
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture") from error
    finally:
        cuda_graph.handle = native.end_capture()


def device_count():
    count = int(os.environ["SIMULATED_GPUS"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if visible is None else sum(name.isdigit() and int(name) < count for name in visible.split(","))


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 0:
        native.set_device(index)


def exchange_device(index):
    old = native.get_device()
    set_device(index)
    return old


def device_functions():
    return {
        "init": returning(None),
        "_lazy_init": returning(None),
        "is_available": lambda: device_count() > 0,
        "is_initialized": returning(True),
        "device_count": device_count,
        "current_device": lambda: native.get_device(),
        "set_device": set_device,
        # Dynamo wants a function of its own under each name.
        "_exchange_device": lambda index: exchange_device(index),
        "_maybe_exchange_device": lambda index: exchange_device(index),
        "get_device_properties": returning(PROPERTIES),
        "_get_device_properties": returning(PROPERTIES),  # for those who already hold the public function
        "get_device_name": returning(PROPERTIES.name),
        "get_device_capability": lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or PROPERTIES.major >= 8,
    }


def set_sync_debug_mode(mode):
    if not HAS_WARNED:
        HAS_WARNED.append(True)
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)
    native.set_sync_debug_mode({"default": 0, "warn": 1, "error": 2}.get(mode, mode))


def stream_functions():
    return {
        "Stream": Stream,
        "Event": Event,
        "stream": lambda stream: nullcontext(),
        "set_stream": returning(None),
        "current_stream": lambda device=None: Stream(),
        "default_stream": lambda device=None: Stream(),
        "synchronize": synchronize,
        "get_sync_debug_mode": lambda: native.get_sync_debug_mode(),
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "is_current_stream_capturing": lambda: bool(native.is_capturing()),
    }


def memory_functions():
    """Nothing is cached, so what is reserved is what is allocated."""
    total = PROPERTIES.total_memory
    allowed = SimpleNamespace(fraction=1.0)

    def set_fraction(fraction, device=None):
        allowed.fraction = fraction
        native.set_limit(int(total * fraction))

    set_fraction(1.0)
    return {
        "empty_cache": returning(None),
        "memory_stats": returning({}),
        "memory_allocated": lambda device=None: native.get_allocated(),
        "memory_reserved": lambda device=None: native.get_allocated(),
        "max_memory_allocated": lambda device=None: native.get_peak(),
        "max_memory_reserved": lambda device=None: native.get_peak(),
        "reset_peak_memory_stats": lambda device=None: native.reset_peak(),
        "mem_get_info": lambda device=None: (total - native.get_allocated(), total),
        "get_per_process_memory_fraction": lambda device=None: allowed.fraction,
        "set_per_process_memory_fraction": set_fraction,
    }


def random_functions():
    generator = torch.ops.simulated_gpu.default_generator()
    return {
        "default_generators": (generator,) * device_count(),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "manual_seed": lambda seed: generator.manual_seed(seed),
        "manual_seed_all": lambda seed: generator.manual_seed(seed),
    }


def run_eagerly(traced, inputs, options=None):
    """torch.compile's backend. Dynamo's tracing, guards and limits are real, and no kernel is generated."""

    def run(*args):
        calls["compiled"] += 1
        return traced(*args)

    return run


def add_gpu_only_kernels():
    """Products with an `out_dtype`, and a histogram of integers."""
    for name in ("mm", "bmm"):
        _kernels.impl(f"{name}.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    histc = torch.histc
    torch.histc = lambda x, *a, **k: histc(x.float(), *a, **k).to(x.dtype) if x.is_cuda else histc(x, *a, **k)


def install():
    importlib.import_module("dsrlhf")  # which keeps the next from fetching a kernel
    importlib.import_module("bitsandbytes")  # while there is no GPU, so that it takes its CPU kernels

    attention.install()
    add_gpu_only_kernels()
    native.install(device_count())
    vars(torch.cuda).update(device_functions() | stream_functions() | memory_functions() | random_functions())
    vars(torch.cuda.nvtx).update(range_push=returning(0), range_pop=returning(0))
    torch._C._cuda_getDevice = lambda: native.get_device()
    nccl.install(on_joining=lambda: native.set_own_device(int(os.environ.get("LOCAL_RANK", 0))))

    compile = torch.compile
    torch.compile = lambda model=None, **options: compile(model, **{"backend": run_eagerly} | options)
