"""The adapter that a finished run merged into its final/, put back on that run's base as a part that never trains."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from dsrlhf.config.adapter import CONFIG, PREFIX, WEIGHTS


class FixedAdapter(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float

    def attach(self, layer: nn.Module) -> None:
        layer.fixed_adapter = self  # type: ignore[assignment]
        layer.register_forward_hook(self.add)

    def add(self, _layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        """A forward hook."""
        down, up = self.down.to(outputs.dtype), self.up.to(outputs.dtype)  # the layer may be in fp32 in a bf16 model
        narrow = inputs[0].flatten(0, -2) @ down.T  # [tokens, rank]
        add = Tensor.addmm if outputs.requires_grad else Tensor.addmm_
        return add(outputs.flatten(0, -2), narrow, up.T, alpha=self.scale).view_as(outputs)


def attached_to(layer: Any) -> FixedAdapter | None:
    return vars(layer).get("fixed_adapter")


def _folder_beside(path: str) -> Path:
    return Path(path).resolve().parent / "adapter"


def base_beside(path: str) -> str | None:
    """What the adapter/ next to a model folder says that it was trained on."""
    try:
        return str(json.loads((_folder_beside(path) / CONFIG).read_bytes())["base_model_name_or_path"])
    except (OSError, ValueError, KeyError):
        return None


def adapters_beside(path: str, dtype: torch.dtype, device: torch.device) -> dict[str, FixedAdapter]:
    """By layer name, from the adapter/ next to a model folder. The caller must check that they were merged into it."""
    folder = _folder_beside(path)
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        tensors = {key: tensor.to(device, dtype) for key, tensor in load_file(folder / WEIGHTS).items()}
        adapters = {}
        for key, down in tensors.items():
            if key.endswith(".lora_A.weight"):
                layer = key.removeprefix(PREFIX).removesuffix(".lora_A.weight")
                up = tensors[key.replace(".lora_A.", ".lora_B.")]
                adapters[layer] = FixedAdapter(down, up, config["lora_alpha"] / config["r"])
        return adapters
    except (OSError, ValueError, KeyError, SafetensorError):
        return {}
