"""Which sampler a run gets, and what it is sent. Both need no weights, so `dsrlhf plan` decides by them too."""

from dsrlhf.config.adapter import Adapter
from dsrlhf.config.model import ModelSettings
from dsrlhf.config.rollout import SERVERS, RolloutSettings
from dsrlhf.memory.shape import Shape


def choose_sampler(settings: RolloutSettings, on_gpu: bool, has_vllm: bool, is_quantized: bool) -> tuple[str, str]:
    """The sampler's name, and the reason if `auto` chose it."""
    if settings.name != "auto":
        return settings.name, ""
    if not on_gpu:
        return "builtin", "there is no GPU"
    if settings.max_staleness:
        return "builtin", "it can generate during training; rollout.name=vllm-server on other GPUs is much faster"
    if is_quantized:
        return "builtin", "it shares the 4-bit weights; with room for a bf16 copy, rollout.name=vllm is much faster"
    if not has_vllm:
        return "builtin", "vLLM is not installed; it is much faster: pip install 'dsrlhf[vllm]'"
    return "vllm", "it is installed and there is a GPU"


def sends_adapter(
    rollout: RolloutSettings, model: ModelSettings, shape: Shape, in_fp32_on_gpu: bool, start: Adapter | None = None
) -> bool:
    """Whether vLLM or a server keeps the base weights, and is sent only the adapter. `start` is `model.adapter`."""
    if not model.lora_rank or rollout.merge_lora or rollout.sleep_level == 2:  # that level discards the base
        return False
    if rollout.weight_sync == "direct":  # a server reads an adapter only from a folder
        return False
    if in_fp32_on_gpu and rollout.name not in SERVERS:  # vLLM has no such kernels for adapters
        return False
    # They have no place for token rows, and have ignored adapters on fused experts and on multimodal models.
    has_token_rows = model.add_tokens or (start and start.token_ids())
    adapts_experts = start.expert_targets if start else shape.adapts_experts(model)
    return shape.is_plain and not (model.quantization or has_token_rows or adapts_experts)
