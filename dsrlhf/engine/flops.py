"""The arithmetic that an update needs, and what a device can do, for model FLOPs utilisation (MFU)."""

import math
import re

import numpy as np
import torch

from dsrlhf.data.sequence import PackedBatch
from dsrlhf.memory.shape import EXPERT_COUNTS, size_in
from dsrlhf.models.network import Network
from dsrlhf.models.quantization import unpacked_shape

# Dense bf16 TFLOP/s, from the makers' data sheets. The first pattern that matches a device's name applies.
_PEAKS = {
    r"\bH100 PCIe": 756,
    r"\bH[12]00 NVL": 835,
    r"\b(H100|H200|GH200)\b": 989,
    r"\bB200\b": 2250,
    r"\bA100\b": 312,
    r"\bL40S\b": 362,
    r"\bMI300X\b": 1307,
}


def peak_flops(device_name: str, dtype: torch.dtype) -> float | None:
    known = (tflops * 1e12 for pattern, tflops in _PEAKS.items() if re.search(pattern, device_name))
    return next(known, None) if dtype == torch.bfloat16 else None


class FlopCounter:
    """Counts matrix products in the blocks, attention and the head. Recomputation and padding are not useful work."""

    def __init__(self, network: Network) -> None:
        config = network.model.config.get_text_config()
        experts = size_in(config, *EXPERT_COUNTS)
        active_experts = size_in(config, "num_experts_per_tok", "top_k_experts", default=experts)
        active_share = active_experts / experts if experts else 1

        def weights(parameter: torch.Tensor) -> np.ndarray:
            """How many take part in products, and how many of those train."""
            shape = unpacked_shape(parameter)
            return np.array([1, parameter.requires_grad]) * (math.prod(shape) if len(shape) > 1 else 0)

        self._network = network
        self._of_blocks = np.zeros(2) + sum(
            weights(parameter) * (active_share if "experts." in name and "shared" not in name else 1)
            for block in network.blocks.values()
            for name, parameter in block.named_parameters()
        )
        self._of_head = weights(network.head.weight) if network.head else np.zeros(2)
        heads = size_in(config, "num_attention_heads")
        head_size = size_in(config, "head_dim", default=size_in(config, "hidden_size") // heads) if heads else 0
        self._per_attended_pair = 4 * len(network.blocks) * heads * head_size

    def of(self, batch: PackedBatch, has_backward: bool) -> float:
        """A weight takes two operations for the output, two for the input's gradient, and two for its own."""
        tokens = 0
        pairs = 0.0
        for segments in self._network.as_computed(batch).segments:
            for queries, keys in zip(segments.query_lengths, segments.key_lengths, strict=True):
                tokens += queries
                pairs += queries * (keys - queries / 2 if self._network.is_causal else keys)
        every, trained = tokens * self._of_blocks + sum(batch.loss_counts) * self._of_head
        attention = pairs * self._per_attended_pair
        return float(4 * every + 2 * trained + 3 * attention if has_backward else 2 * every + attention)
