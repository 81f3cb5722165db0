"""Gloo in NCCL's place, for vLLM's CPU build. The rest of its NCCL engine runs as it is, on both sides."""

from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common


class Communicator:
    """Like NCCL, it waits long for a side that has died."""

    disabled = False

    def __init__(self, address, port, rank, size, device):
        self._met = StatelessProcessGroup.create(host=address, port=port, rank=rank, world_size=size)
        self._gloo = dist.ProcessGroupGloo(self._met.store, rank, size, timedelta(seconds=300))

    def broadcast(self, tensor, src, stream=None):
        assert src == 0 and tensor.is_contiguous()
        self._gloo.broadcast([tensor]).wait()

    def destroy(self):
        self._gloo = self._met = None


@contextmanager
def in_place_of_nccl():
    with ExitStack() as patches:
        if not torch.cuda.is_available():
            patches.enter_context(patch.object(nccl_common, "stateless_init_process_group", Communicator))
            patches.enter_context(patch.object(torch.accelerator, "current_device_index", lambda: 0))
        yield


def repack_experts(model):
    """On a CPU, vLLM packs experts for its kernel at the start and not after a reload, from files or direct."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight") and layer.w13_weight.is_cpu:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def install_in_a_worker():
    from vllm.v1.worker.gpu_worker import Worker

    nccl_common.stateless_init_process_group = Communicator
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = torch.cuda.current_stream = lambda *_: None
    finish = Worker.finish_weight_update

    def finish_and_repack(worker):
        finish(worker)
        repack_experts(worker.model_runner.get_model())

    Worker.finish_weight_update = finish_and_repack
