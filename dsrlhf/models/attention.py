"""Causal attention over a packed row, each sequence attending to itself alone.

Stock attention would build a mask for the whole row and take time quadratic in it. A sequence that shares a prefix has
queries only for the tokens that it adds, and reads the prefix's keys and values where they lie.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from dsrlhf.data.prefixes import Segments, rows_at
from dsrlhf.data.sequence import PackedBatch
from dsrlhf.errors import described, is_out_of_memory
from dsrlhf.models.checkpointing import recomputing
from dsrlhf.models.fallback import Unsupported
from dsrlhf.models.sequence_parallel import SequenceGroup

PACKED = "dsrlhf_packed"
# Up to about this length, torch's CPU attention is faster in fp32 than in bf16: its backward pass by up to six times.
_FP32_LENGTH = 256
# From this length on, cuDNN's kernel repays the 0.1 s in which it plans a shape. On Hopper it is 1.7 times as fast.
_CUDNN_LENGTH = 4096
_MASK_ELEMENTS = 2**24  # in one call. torch copies a mask to floats, and keeps that for the backward pass
# Tensors that models pass to their attention function, and that do not change its result.
_IGNORED = ("position_ids", "cache_position", "logits_to_keep", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")


@dataclass(frozen=True, eq=False)
class ImageBlocks:
    """Runs of tokens that all see each other, and what came before them."""

    queries: Tensor  # [tokens of the runs]; their places in the row
    segments: list[Segments]  # a sequence for each run, which ends with it


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask. A token sees this many tokens, itself included; None means all before it."""

    size: int | None
    blocks: ImageBlocks | None = None

    def __getitem__(self, parts: tuple[slice, ...]) -> "Window":
        """Gemma 4 cuts its masks to the queries that it needs."""
        if not isinstance(parts, tuple) or not all(isinstance(part, slice) for part in parts):
            raise Unsupported("it reads its attention mask")
        return self


def packed_inputs(ids: Tensor, positions: Tensor) -> dict[str, Any]:
    # Without a mask, transformers would search the positions for boundaries, and wait for a GPU to tell it.
    return {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}


def _describe_mask(*, local_size: int | None = None, config: Any = None, use_vmap: bool = False, **_: Any) -> Window:
    # Taking the window from the mask covers the models that do not pass it to their attention function.
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        raise Unsupported("it attends within chunks")
    if use_vmap:  # which transformers sets for a model that adds rules of its own to the mask
        raise Unsupported("its attention mask is more than a window")
    return Window(local_size)


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: Window,
    *,
    packed_batch: PackedBatch,
    **options: Any,
) -> tuple[Tensor, None]:
    """Returns [1, tokens, heads, head size]."""
    if query.ndim != 4 or len(query) != 1 or key.shape[2] != query.shape[2]:
        raise Unsupported("its attention is not from each token to the same tokens")
    # An index in place of `squeeze` would cost two copies in the backward pass.
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attend(module, query, key, value, attention_mask, packed_batch.segments, **options)[None], None


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Window,
    segments: list[Segments],
    *,
    sequence_group: SequenceGroup | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Tensors are [tokens, heads, head size]."""
    _require_plain_inputs(window, options)
    if not query.dtype == key.dtype == value.dtype:
        raise Unsupported("its attention mixes precisions")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    reason = vars(module)["why_not_flash"] = why_not_flash(query, value, softcap, s_aux)
    kernel = partial(_sequence_by_sequence, cap=softcap) if reason else flash_attention
    kernel = partial(kernel, scale=scale, window=window.size)
    if s_aux is not None:
        # Each head's attention sink is appended to its queries, so that it follows the head to another rank.
        query = torch.cat([query, (s_aux / scale).to(query.dtype).expand(len(query), -1)[..., None]], dim=2)
        kernel = partial(kernel, has_sinks=True)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = _in_calls(kernel, segments, query, key, value)
        if not (blocks := window.blocks):
            return output
        both_ways = _in_calls(partial(kernel, both_ways=True), blocks.segments, query[blocks.queries], key, value)
        return output.index_copy(0, blocks.queries, both_ways)

    if sequence_group:
        tokens = sum(sum(part.query_lengths) for part in segments)
        return checked_output(sequence_group.attend(attention, query, key, value, tokens), query, value)
    return checked_output(attention(query, key, value), query, value)


def _in_calls(
    kernel: Callable[..., Tensor], segments: list[Segments], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    if len(segments) == 1:
        return _with_their_keys(kernel, segments[0], query, key, value)
    parts = zip(segments, query.split([sum(part.query_lengths) for part in segments]), strict=True)
    return torch.cat([_with_their_keys(kernel, part, queries, key, value) for part, queries in parts])


def _with_their_keys(
    kernel: Callable[..., Tensor], segments: Segments, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    places = segments.key_places
    if places is None:
        if len(key) > len(query):  # even a slice of everything costs a copy in the backward pass
            key, value = key[: len(query)], value[: len(query)]
        return kernel(query, key, value, segments=segments)

    def gathering(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return kernel(query, rows_at(key, places), rows_at(value, places), segments=segments)

    # Otherwise every layer would keep a copy of the prefix's keys and values for each sequence.
    return recomputing(gathering, query, key, value)


def checked_output(output: Tensor, query: Tensor, value: Tensor) -> Tensor:
    """A wrong one would fail in the model's next layer, and pass for the model's fault."""
    assert (output.shape, output.dtype) == ((*query.shape[:2], value.shape[-1]), value.dtype)
    return output


def _require_plain_inputs(mask: object, options: Mapping[str, Any]) -> None:
    """An unknown input, such as sparse attention's indices, may matter only past the start-up check's length."""
    if not isinstance(mask, Window):
        raise Unsupported("it makes its own attention mask")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _IGNORED:
            raise Unsupported(f"its attention takes {name}")


def _sequence_by_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    cap: float | None,
    has_sinks: bool = False,
    both_ways: bool = False,
) -> Tensor:
    """Tensors are [tokens, heads, head size]. Neighbours of equal length share one call."""
    shapes = zip(segments.query_lengths, segments.key_lengths, strict=True)
    runs = [(len(list(same)), *shape) for shape, same in groupby(shapes)]
    queries = query.split([count * length for count, length, _ in runs])
    keys, values = (states.split([count * length for count, _, length in runs]) for states in (key, value))
    kernel: Callable[..., Tensor] = _attend_with_sinks if has_sinks else _attend
    if both_ways and has_sinks:
        raise Unsupported("its attention has sinks, and looks both ways within an image")
    if both_ways:
        kernel = partial(_attend_by_mask, sees_first=False, both_ways=True)
    outputs = []
    for (count, _, _), *parts in zip(runs, queries, keys, values, strict=True):
        q, k, v = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in parts)
        outputs.append(kernel(q, k, v, scale, window, cap).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def why_not_flash(query: Tensor, value: Tensor, cap: float | None, sinks: Tensor | None) -> str | None:
    size = query.shape[-1]
    if not (query.is_cuda and _has_flash(query.device)):
        return "it takes a GPU from Ampere on, and a torch that is built with it"
    if query.dtype != torch.bfloat16:
        return "it attends in fp32"
    if cap is not None or sinks is not None:
        return "its attention has a soft cap or sinks"
    if size != value.shape[-1] or size % 8 or size > 256:
        return "its head sizes are not one multiple of 8, up to 256"
    return None


def _has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def flash_by_layer(model: torch.nn.Module) -> dict[torch.nn.Module, str | None]:
    """For each layer that has attended to a packed row, why it did so without flash attention."""
    return {layer: vars(layer)["why_not_flash"] for layer in model.modules() if "why_not_flash" in vars(layer)}


def avoid_cudnn_attention() -> None:
    """On an H100 torch prefers cuDNN's attention, which takes 0.1 s or more to plan each new shape.

    Nearly every micro-batch and decoded token has a new one. The switch holds for the whole process.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    both_ways: bool = False,
) -> Tensor:
    if window is None and not both_ways and _suits_cudnn(query, segments):
        keys, values = (states.split(segments.key_lengths) for states in (key, value))
        sequences = zip(query.split(segments.query_lengths), keys, values, strict=True)
        outputs = [_cudnn_attention(*states, scale) for states in sequences]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    starts = segments.query_starts, segments.key_starts
    longest = max(segments.query_lengths), max(segments.key_lengths)
    sees = -1 if window is None else window - 1, longest[0] if both_ways else 0
    return flash_kernel(query, key, value, starts, longest, scale, sees)


def flash_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    sees: tuple[int, int] = (-1, -1),
    key_lengths: Tensor | None = None,
) -> Tensor:
    """One CUDA kernel, which puts a sequence's last query at its last key. Tensors are [tokens, heads, head size].

    `starts` and `longest` are the queries' and the keys'. A query `sees` so many keys before and after its own, or with
    -1 all. `key_lengths` is for sequences with room between them. torch's public `varlen_attn` calls this operator, but
    before 2.13 passes it neither grouped keys nor those lengths.
    """
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *(states.contiguous() for states in (query, key, value)),
        *starts,
        *longest,
        dropout_p=0.0,
        is_causal=sees == (-1, 0),
        return_debug_mask=False,
        scale=scale,
        window_size_left=sees[0],
        window_size_right=sees[1],
        seqused_k=key_lengths,
    )[0]
    return output


def _suits_cudnn(query: Tensor, segments: Segments) -> bool:
    """It computes a borrowed prefix again, so that must be short."""
    lengths = zip(segments.query_lengths, segments.key_lengths, strict=True)
    return (
        all(queries >= max(_CUDNN_LENGTH, 0.875 * keys) for queries, keys in lengths)
        and query.shape[-1] in (64, 128)
        and _has_cudnn(query.device, query.shape[-1])
    )


@cache
def _has_cudnn(device: torch.device, size: int) -> bool:
    """It compiles its kernels as it runs, with a library that some installations lack."""
    is_hopper = torch.cuda.get_device_capability(device) == (9, 0) and not torch.version.hip
    if not is_hopper or os.environ.get("DSRLHF_CUDNN_ATTENTION") == "0":
        return False
    query, key = (torch.zeros(_CUDNN_LENGTH, heads, size, dtype=torch.bfloat16, device=device) for heads in (6, 2))
    try:
        _cudnn_attention(query, key, key, scale=1.0)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        warnings.warn(f"Long sequences take flash attention, as cuDNN's failed: {described(error)}", stacklevel=1)
        return False
    return True


def _cudnn_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Of one sequence, [tokens, heads, head size]. Blank tokens at its end leave 16 shapes to each doubling of length.

    The public function obeys a switch that all threads share, so this calls its operator.
    """
    length = len(key)
    blanks = -length % 2 ** max(length.bit_length() - 5, 0)
    padded = [pad(states, (0, 0, 0, 0, length - len(states), blanks)) for states in (query, key, value)]
    output: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *(states.contiguous()[None].transpose(1, 2) for states in padded),
        attn_bias=None,
        compute_log_sumexp=True,
        is_causal=True,
        scale=scale,
    )[0]
    return output.squeeze(0).transpose(0, 1)[length - len(query) : length]


def _attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
) -> Tensor:
    """A sink is a logit that takes weight and gives no value. Here it is a first token, which every kernel can take.

    Only that token's key has the queries' last coordinate. Head sizes stay a multiple of 8.
    """
    if cap is not None:
        raise Unsupported("its attention has both sinks and a soft cap")
    size, value_size = key.shape[-1], value.shape[-1]
    query = pad(query, (0, 7, 1, 0))
    key, value = pad(key, (0, 8, 1, 0)), pad(value, (0, 8, 1, 0))
    key[:, :, 0, size] = 1
    return _attend(query, key, value, scale, window, cap, sees_first=True)[:, :, 1:, :value_size]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
    sees_first: bool = False,
) -> Tensor:
    """Tensors are [sequences, heads, length, head size], and the queries are those of the last tokens.

    With `sees_first`, the first token is in every window.
    """
    count, length = query.shape[2], key.shape[2]
    before = length - count  # tokens without a query
    repeats = query.shape[1] // key.shape[1]  # query heads for each key head
    dtype = query.dtype
    if query.is_cpu and count <= _FP32_LENGTH:
        query, key, value = query.float(), key.float(), value.float()
    if cap is None and (window is None or length <= window) and before < count:
        # A causal kernel skips half of the square, and so is the faster even with blank queries in front.
        query = pad(query, (0, 0, before, 0)) if before else query
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=repeats > 1)
        return (output[:, :, before:] if before else output).to(dtype)

    kernel = partial(_attend_by_mask, scale=scale, window=window, cap=cap, sees_first=sees_first)
    at_once = max(1, _MASK_ELEMENTS // (repeats * length))  # queries
    if count <= at_once:
        return kernel(query, key, value).to(dtype)
    outputs = []
    end = before
    for queries in query.split(at_once, dim=2):
        start = 0 if window is None or sees_first else max(0, end + 1 - window)
        end += queries.shape[2]
        outputs.append(recomputing(kernel, queries, key[:, :, start:end], value[:, :, start:end]))
    return torch.cat(outputs, dim=2).to(dtype)


def _attend_by_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
    sees_first: bool,
    both_ways: bool = False,
) -> Tensor:
    count, length = query.shape[2], key.shape[2]
    before = length - count
    repeats = query.shape[1] // key.shape[1]
    visible = torch.ones(count, length, dtype=torch.bool, device=query.device)
    visible = (visible if both_ways else visible.tril(before)).triu(before + 1 - (window or length))
    if sees_first:
        visible[:, 0] = True
    if before < count:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        return masked_attention(query, key, value, visible, scale, cap)
    # For few queries it is cheaper to repeat the mask: the heads that share a key head pass for more tokens.
    grouped = query.reshape(*key.shape[:2], repeats * count, -1)
    output = masked_attention(grouped, key, value, visible.repeat(repeats, 1), scale, cap)
    return output.reshape(*query.shape[:3], -1)


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """torch's kernels lack `cap`, a soft bound on the scores, and `sinks`, a further logit for each query."""
    if cap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, attn_mask=visible, scale=scale)
    scores = query @ key.mT * scale if cap is None else torch.tanh(query @ key.mT * (scale / cap)) * cap
    scores = scores.masked_fill(~visible, -torch.inf).float()
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
    return weights.to(value.dtype) @ value


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, _describe_mask)
