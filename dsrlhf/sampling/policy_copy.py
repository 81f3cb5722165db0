"""The plain model that the built-in sampler decodes on. It holds weights only between `load` and `unload`.

A weight that needs neither gathering nor merging is the trainer's own tensor, and takes no memory.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dsrlhf.models import lora
from dsrlhf.models.experts import LORA_MATRIX, Experts
from dsrlhf.models.fused_layers import FusedLayers
from dsrlhf.models.lora_linear import FixedAdapter
from dsrlhf.models.multimodal import set_attention
from dsrlhf.models.policy import Policy
from dsrlhf.models.quantization import packed_parameter, packing_of, set_weight, stored_parameters

_IS_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
# MKL has a kernel of its own for up to eight rows, but uses it only on Intel's CPUs.
_FEW_ROWS = range(2 if _IS_AMD else 9, 49)


class PolicyCopy:
    def __init__(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> None:
        """Packed weights stay packed in it, so it takes them only with the adapter beside them."""
        self._device = device
        self._lora_scale = policy.lora.lora_alpha / policy.lora.r if policy.lora else 0.0
        self._adapters: list[RemovableHandle] = []
        with init_empty_weights(include_buffers=False):
            self.model = policy.source.language_class.from_config(
                copy.deepcopy(policy.source.config),
                dtype=dtype,
                attn_implementation=None,
                trust_remote_code=policy.source.trust_remote_code,
            ).eval()
        set_attention(self.model, policy.own_attention)
        named = policy.model.named_parameters(remove_duplicate=False)
        self._packings = {lora.plain_name(name): packing_of(weight) for name, weight in named if packing_of(weight)}
        for name, trained in Experts.within(policy.model):
            Experts.of(self.model.get_submodule(name)).adapted = trained.adapted
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            self._assign(name, buffer.to(device))
        if policy.is_fused:
            FusedLayers(self.model, device, dtype).install()
        self._by_columns: list[nn.Linear] = []  # where merged. Intel's MKL multiplies a few rows faster by those
        if device.type == "cpu" and dtype == torch.float32:
            adapted = set(policy.lora.target_modules) if policy.lora and not _IS_AMD else set()
            for name, module in self.model.named_modules():
                if type(module) is nn.Linear and f"{name}.weight" not in self._packings:
                    module.forward = partial(_few_rows_linear, module)  # type: ignore[method-assign]
                    self._by_columns += [module] if name in adapted else []

    def load(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """An adapter among them is applied beside its layer."""
        self.unload()
        downs = {}
        ups = {}
        of_experts: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        for name, stored in named_tensors:
            tensor = stored.to(self._device)
            if ".lora_A." in name:
                downs[name.partition(".lora_A.")[0]] = tensor
            elif ".lora_B." in name:
                ups[name.partition(".lora_B.")[0]] = tensor
            elif found := LORA_MATRIX.fullmatch(name):
                of_experts[found["module"], int(found["depth"])][found["side"]] = tensor
            else:
                self._assign(name, tensor)
        for (module, depth), sides in of_experts.items():
            experts = Experts.of(self.model.get_submodule(module))
            experts.fixed[experts.adapted[depth]] = FixedAdapter(sides["A"], sides["B"], self._lora_scale)
        for layer, down in downs.items():
            adapter = FixedAdapter(down, ups[layer], self._lora_scale)
            self._adapters.append(self.model.get_submodule(layer).register_forward_hook(adapter.add))
        for merged in () if downs else self._by_columns:  # a copy in any case, which this one replaces
            merged.weight.data = merged.weight.T.contiguous().T

    def unload(self) -> None:
        for name, parameter in list(self.model.named_parameters(remove_duplicate=False)):
            if not parameter.is_meta:
                self._assign(name, parameter.to("meta"))
        while self._adapters:
            self._adapters.pop().remove()
        for _, experts in Experts.within(self.model):
            experts.fixed.clear()

    def _assign(self, name: str, tensor: Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        module = self.model.get_submodule(owner)
        if packing := self._packings.get(name):
            set_weight(module, leaf, packed_parameter(tensor, packing))
        elif leaf in stored_parameters(module):
            set_weight(module, leaf, nn.Parameter(tensor, requires_grad=False))
        else:
            setattr(module, leaf, tensor)


def _few_rows_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """For a few rows, a CPU's fp32 matrix product is up to three times as fast with the weight on the left."""
    if inputs.shape[:-1].numel() not in _FEW_ROWS or not layer.weight.is_contiguous():
        return nn.Linear.forward(layer, inputs)
    outputs = layer.weight.mm(inputs.flatten(0, -2).t()).t().contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias
