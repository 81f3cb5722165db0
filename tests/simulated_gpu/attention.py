"""The attention kernels that only a GPU has: flash attention and cuDNN's, with their refusals."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.simulated_gpu import calls

_kernels = torch.library.Library("aten", "IMPL")


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_arguments(query, key, value, query_starts, key_starts, used):
    """What `mha_varlen_fwd` in torch's flash_api.cpp refuses."""
    require(torch.cuda.get_device_capability()[0] >= 8, "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query_starts.dtype == key_starts.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "the last dimension must be contiguous")
    require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "the head size must be a multiple of 8, at most 256")
    require(key.shape == value.shape and key.shape[2] == query.shape[2], "the head sizes must be equal")
    require(query.shape[1] % key.shape[1] == 0, "the number of key heads must divide that of query heads")
    if used is not None:
        require(used.dtype == torch.int32, "seqused_k must have dtype int32")
        require(used.shape == (len(query_starts) - 1,), "seqused_k must have an entry for each sequence")


def attend(query, key, value, query_starts, key_starts, max_q, max_k, is_causal, options):
    """Tensors are [tokens, heads, head size]. A sequence's last query stands at its last key."""
    used = options.get("seqused_k")
    check_arguments(query, key, value, query_starts, key_starts, used)
    left, right = options.get("window_size_left"), 0 if is_causal else options.get("window_size_right")
    key_lengths = key_starts.diff() if used is None else used
    queries = query.split(query_starts.diff().tolist())
    outputs = []
    for own, start, length in zip(queries, key_starts[:-1].tolist(), key_lengths.tolist(), strict=True):
        require(len(own) <= max_q and length <= max_k and start + length <= len(key), "a sequence is too long")
        ages = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        visible = torch.ones_like(ages, dtype=torch.bool)
        if left is not None and left >= 0:
            visible &= ages <= left
        if right is not None and right >= 0:
            visible &= -ages <= right
        states = (part.transpose(0, 1)[None] for part in (own, key[start:][:length], value[start:][:length]))
        output = scaled_dot_product_attention(*states, visible, scale=options.get("scale"), enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def flash_forward(query, key, value, query_starts, key_starts, max_q, max_k, dropout, is_causal, debug, **options):
    calls["flash"] += 1
    has_mask = is_causal or options.get("window_size_left", -1) >= 0 or options.get("window_size_right", -1) >= 0
    require(options.get("seqused_k") is None or not has_mask, "with a mask, decoding is up to nine times as slow")
    output = attend(query, key, value, query_starts, key_starts, max_q, max_k, is_causal, options)
    log_sum_exp, random_state = torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)
    return output, log_sum_exp, random_state, torch.zeros(0), torch.zeros(0)


def flash_backward(grad, query, key, value, output, log_sum_exp, *layout, **options):
    require(grad.dtype == query.dtype, "query and dout must have the same dtype")
    query_starts, key_starts, max_q, max_k, _dropout, is_causal, *_ = layout
    # A kernel runs below autograd, and perhaps inside a checkpoint's hooks. This one needs a graph of its own.
    no_autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), no_autocast),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
    ):
        inputs = [states.detach().requires_grad_() for states in (query, key, value)]
        again = attend(*inputs, query_starts, key_starts, max_q, max_k, is_causal, options)
        return tuple(each.contiguous() for each in torch.autograd.grad(again, inputs, grad))


def noting_cudnn(query, *args, **kwargs):
    """On an H100, torch prefers cuDNN's kernel, which makes a plan for each new shape."""
    if query.is_cuda and query.dtype != torch.float32 and torch.backends.cuda.cudnn_sdp_enabled():
        calls["cuDNN attention"] += 1
    return scaled_dot_product_attention(query, *args, **kwargs)


def cudnn_forward(query, key, value, mask, compute_log_sumexp, dropout=0.0, is_causal=False, debug=False, scale=None):
    require(query.dtype in (torch.float16, torch.bfloat16), "cuDNN attention takes only fp16 and bf16")
    require(query.shape[2] == key.shape[2], "its causal mask starts at the first key, and not at the last")
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return output, None, None, None, 0, 0, None, None, None


def install():
    """Before the device, which gives each of the CPU's kernels a counterpart."""
    _kernels.impl("_flash_attention_forward", flash_forward, "CPU")
    _kernels.impl("_flash_attention_backward", flash_backward, "CPU")
    _kernels.impl("_scaled_dot_product_cudnn_attention", cudnn_forward, "AutogradCUDA")
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.nn.functional.scaled_dot_product_attention = noting_cudnn
