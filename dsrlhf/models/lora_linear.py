"""A frozen linear layer and its adapter as one operation, whose products are added in place.

peft's forward makes three more tensors of the output's size, and its backward one more of the input's.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from dsrlhf.models.fixed_adapter import FixedAdapter, attached_to
from dsrlhf.models.nf4 import PackedLinear


def fuse_adapters(model: nn.Module) -> None:
    """The layers inside are then never called, so under ZeRO-3 their block must be gathered as a whole."""
    for layer in model.modules():
        is_linear = isinstance(layer, LoraLayer) and type(layer.base_layer) in (nn.Linear, PackedLinear)
        # peft's own forward casts for a layer that stays in fp32 in a bf16 model.
        if is_linear and len({weight.dtype for weight in layer.parameters()}) == 1:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    base = layer.base_layer
    (name,) = layer.active_adapters
    if layer.disable_adapters:
        return type(base).forward(base, inputs)
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    rows = inputs.flatten(0, -2)
    scale = layer.scaling[name]
    outputs: Tensor = _AdaptedLinear.apply(rows, base, base.bias, down, up, scale, attached_to(base))
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        base: nn.Linear,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
        fixed: FixedAdapter | None,
    ) -> Tensor:
        narrow = inputs @ down.T
        # Weights are not kept as saved tensors, so that ZeRO-3 can free them, and a packed one stays packed.
        ctx.parameters = (base, down, up)
        ctx.scale = scale
        ctx.fixed = fixed
        ctx.save_for_backward(inputs, narrow)
        # The narrow product goes first: it waits for memory, while the wide one can read the sum as it computes.
        scaled = narrow * scale
        outputs = scaled @ up.T if bias is None else torch.addmm(bias, scaled, up.T)
        if fixed:
            outputs.addmm_(inputs @ fixed.down.T, fixed.up.T, alpha=fixed.scale)
        return outputs.addmm_(inputs, base.weight.T)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        inputs, narrow = ctx.saved_tensors
        base, down, up = ctx.parameters
        narrow_grad = (grad @ up).mul_(ctx.scale)
        inputs_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = (narrow_grad @ down).addmm_(grad, base.weight)
            if fixed := ctx.fixed:
                inputs_grad.addmm_(grad @ fixed.up, fixed.down, alpha=fixed.scale)
        down_grad = narrow_grad.T @ inputs
        up_grad = (grad.T @ narrow).mul_(ctx.scale)
        return inputs_grad, None, None, down_grad, up_grad, None, None
