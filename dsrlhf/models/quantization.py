"""Frozen weights in 4 bits (QLoRA; Dettmers et al., 2023), by bitsandbytes' kernels, and checkpoints stored quantised.

A packed weight is one flat parameter, whose bytes are each block's scale and then its codes. It has the dtype of the
rest of the model, so ZeRO-3 shards, gathers and offloads it like any other, and roles and samplers share it alike.
Reading it from its module gives the dequantised weight.

Checkpoints in FP8 and MXFP4 load dequantised, and those in bitsandbytes' 4 bits as they are.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoQuantizationConfig

from dsrlhf.errors import InputError
from dsrlhf.models.sharding import full_shape

BYTES_PER_WEIGHT = 0.5 + 4 / 64  # a code, and a share of a block's fp32 scale
_NOT_PACKED = (".router", ".gate", "_gate", ".lora_A.default", ".lora_B.default")

FOUR_BITS = "4 bits"
_DEQUANTISED = {"fp8": "FP8", "mxfp4": "MXFP4", "compressed-tensors": "a compressed-tensors format"}
BY_THE_WEIGHT = ("FP8", "MXFP4")  # transformers dequantises each weight as it reads it


@dataclass(frozen=True)
class Packing:
    shape: torch.Size
    dtype: torch.dtype
    block_size: int = 64
    kind: str = "nf4"  # or fp4, from a checkpoint

    @property
    def _code_bytes(self) -> int:
        return math.ceil(self.shape.numel() / 2)

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The scales go first, where they are aligned."""
        parts = [scales.float().flatten().view(torch.uint8), codes.flatten().view(torch.uint8)]
        return nn.functional.pad(torch.cat(parts), (0, -self._code_bytes % 4)).view(self.dtype)

    def split(self, packed: Tensor) -> tuple[Tensor, Any]:
        """The codes, and bitsandbytes' `QuantState`."""
        from bitsandbytes.functional import QuantState

        content = packed.view(torch.uint8)
        scale_bytes = 4 * math.ceil(self.shape.numel() / self.block_size)
        scales = content[:scale_bytes].view(torch.float32)
        state = QuantState(scales, self.shape, blocksize=self.block_size, quant_type=self.kind, dtype=self.dtype)
        return content[scale_bytes : scale_bytes + self._code_bytes, None], state

    def pack(self, weight: Tensor) -> Tensor:
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(weight.contiguous(), blocksize=self.block_size, quant_type=self.kind)
        return self.join(codes, state.absmax)

    def unpack(self, packed: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        weight: Tensor = dequantize_4bit(*self.split(packed.detach()))
        return weight.view(self.shape)


def packing_of(parameter: Tensor) -> Packing | None:
    return getattr(parameter, "packing", None)


def packed_parameter(packed: Tensor, packing: Packing) -> nn.Parameter:
    parameter = nn.Parameter(packed, requires_grad=False)
    parameter.packing = packing  # type: ignore[attr-defined]
    return parameter


def stored_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, to read or to replace.

    This is torch's private table. Its public methods go through the attribute, which would dequantise a packed one.
    """
    return module._parameters


def set_weight(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """It may be packed or not, whatever it replaces."""
    stored_parameters(module)[name] = parameter
    kind: type = type(module)
    if packing_of(parameter) and not isinstance(getattr(kind, name, None), _Unpacking):
        module.__class__ = PackedLinear if kind is nn.Linear else _unpacking_class(kind, name)


def packable(blocks: Mapping[str, nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """The blocks' linear layers and fused experts, each with its weight's name. Routers are small and sensitive."""
    for prefix, block in blocks.items():
        for name, module in block.named_modules(prefix=prefix):
            is_linear = isinstance(module, nn.Linear | Conv1D)
            if is_linear and not name.removesuffix(".base_layer").endswith(_NOT_PACKED):
                yield module, "weight"
            yield from ((module, leaf) for leaf in expert_weights(module))


def expert_weights(module: nn.Module) -> list[str]:
    """The names of those that hold a matrix for each expert."""
    if "expert" not in type(module).__name__.lower():
        return []
    return [name for name, weight in module.named_parameters(recurse=False) if len(unpacked_shape(weight)) == 3]


def unpacked_shape(parameter: Tensor) -> torch.Size:
    """Its shape before quantisation and sharding."""
    packing = packing_of(parameter)
    return packing.shape if packing else full_shape(parameter)


def pack_blocks(blocks: Mapping[str, nn.Module], device: torch.device) -> None:
    """One weight at a time reaches the device in full precision."""
    for module, name in list(packable(blocks)):
        weight = stored_parameters(module)[name]
        if not packing_of(weight):
            packing = Packing(weight.shape, weight.dtype)
            set_weight(module, name, packed_parameter(packing.pack(weight.detach().to(device)), packing))


def unpack_model(model: nn.Module) -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if packing := packing_of(weight):
                set_weight(module, name, nn.Parameter(packing.unpack(weight)))


def is_packed(model: nn.Module) -> bool:
    return any(map(packing_of, model.parameters()))


class _Unpacking:
    """A descriptor that dequantises a weight. It has no `__set__`, so an instance attribute of that name wins."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: nn.Module | None, _owner: type) -> Any:
        if module is None:
            return self
        weight = stored_parameters(module)[self._name]
        packing = packing_of(weight)
        return packing.unpack(weight) if packing else weight


@cache
def _unpacking_class(kind: type, name: str) -> Any:
    return type(kind.__name__, (kind,), {name: _Unpacking(name)})


class PackedLinear(nn.Linear):
    weight: Any = _Unpacking("weight")

    def forward(self, input: Tensor) -> Tensor:
        packed = stored_parameters(self)["weight"]
        packing = packing_of(packed)
        if not packing:
            return super().forward(input)
        if input.is_cuda and not torch.is_grad_enabled():
            from bitsandbytes import matmul_4bit

            outputs: Tensor = matmul_4bit(input, *packing.split(packed.detach()), bias=self.bias)
            return outputs  # for a few rows, without unpacking
        outputs = _Product.apply(input, self)
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):
    """It unpacks the weight again in the backward pass, and so keeps no copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(inputs, layer.weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] @ ctx.layer.weight, None


def format_of(stored: Mapping[str, Any], label: str) -> str:
    """`stored` is a config's `quantization_config`."""
    method = stored.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and stored.get("load_in_4bit"):
        return FOUR_BITS
    if method not in _DEQUANTISED:
        name = "bitsandbytes in 8 bits" if method == "bitsandbytes" else method
        raise InputError(
            f"{label} is quantised with {name}. Use its original weights, "
            "with model.quantization=nf4 to save memory. FP8, MXFP4 and bitsandbytes' 4 bits load too."
        )
    return _DEQUANTISED[method]


def loading_options(stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """For `from_pretrained`."""
    if not stored or stored.get("quant_method") not in _DEQUANTISED:
        return {}
    return {"quantization_config": AutoQuantizationConfig.from_dict({**stored, "dequantize": True})}


def make_plain(model: Any, dtype: torch.dtype) -> None:
    """Leaves no trace of transformers' quantiser: what is saved from the model is in floating point."""
    for name, layer in list(model.named_modules()):
        if getattr(getattr(layer, "weight", None), "quant_state", None) is not None:
            model.set_submodule(name, _as_packed(layer, dtype))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)  # some quantisers give bf16, whatever is asked for
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    vars(model).pop("is_loaded_in_4bit", None)
    forget_weight_conversions(model)


def forget_weight_conversions(model: Any) -> None:
    """Saving undoes the conversions of loading, which here would quantise the weights again.

    transformers keeps them only in a private attribute. With that unset, it takes the family's usual conversions.
    """
    model._weight_conversions = None


def _as_packed(layer: Any, dtype: torch.dtype) -> nn.Linear:
    """With the same codes. Scales that were quantised themselves are expanded."""
    from bitsandbytes.functional import dequantize_blockwise

    state = layer.weight.quant_state
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    packing = Packing(torch.Size(state.shape), dtype, state.blocksize, state.quant_type)
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.bias = layer.bias
    set_weight(plain, "weight", packed_parameter(packing.join(layer.weight.data, scales), packing))
    return plain
