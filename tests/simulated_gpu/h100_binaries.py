"""Takes each of dsrlhf's compiled functions through real Inductor and Triton, to binaries for an H100 that never run.

    python -m tests.simulated_gpu.h100_binaries FILE

It needs the simulated GPU, and Triton on the path. FILE gets, by function, the architecture of each binary.
"""

import copy
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from dsrlhf.models import fused_layers, log_probs

kernels = []  # that Triton has made since this was last cleared
targets = defaultdict(list)


def pass_for_an_h100():
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton_helpers.set_driver_to_gpu = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.cuda._is_compiled = lambda: True

    def compile_without_loading(autotuner, *args, **kwargs):
        autotuner.configs = autotuner.configs and autotuner.configs[:1]
        autotuner._precompile_worker()
        kernels.extend(result.kernel for result in autotuner.compile_results)

    CachingAutotuner.precompile = compile_without_loading


def compiling(function, compile=torch.compile, **options):
    """In torch.compile's place. The function then runs eagerly."""

    def backend(graph, inputs, options=None):
        kernels.clear()
        # These settings are per thread, and a backward pass has its own.
        with (
            config.patch(compile_threads=1, fx_graph_cache=False, use_static_cuda_launcher=False),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            compile_fx(copy.deepcopy(graph), inputs, config_patches=options)
        for kernel in kernels:
            assert kernel.asm["cubin"].startswith(b"\x7fELF")
            targets[function.__name__].append(re.search(r"\.target (\w+)", kernel.asm["ptx"])[1])
        return graph.forward

    return compile(function, backend=backend, fullgraph=True, **options)


def run_each_function():
    """Forwards and backwards, at Qwen2.5-7B's widths."""

    def noise(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    angles = noise(1, 5, 128).detach()
    query = log_probs.HeadQuery(torch.arange(5, device="cuda"), temperature=0.7, with_entropy=True)
    for output in (
        fused_layers.rms_norm(noise(1, 5, 3584), noise(3584), 1e-6, 0.0),
        fused_layers.rotate(noise(1, 28, 5, 128), angles.cos(), angles.sin()),
        fused_layers.gated(noise(1, 5, 18944), noise(1, 5, 18944), "silu"),
        log_probs.chunked_log_probs(noise(5, 8), noise(152064, 8), None, query),
    ):
        output.backward(torch.ones_like(output))


if __name__ == "__main__":
    pass_for_an_h100()
    torch.compile = compiling
    run_each_function()
    Path(sys.argv[1]).write_text(json.dumps(targets))
