"""Checkpoints in FP8 and MXFP4, written from the formats' definitions."""

import json
import shutil

import torch
from safetensors.torch import save_file


def rewrite(source, folder, tensors, quantization=None):
    shutil.copytree(source, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def in_fp8(tensors, block=16):
    """DeepSeek's format, with a scale for each block. Returns what is stored, and what that stands for."""
    stored, meant = dict(tensors), dict(tensors)
    for name in (name for name in tensors if name.endswith(("_proj.weight", "_mqa.weight"))):
        rows, columns = tensors[name].shape
        scales = 2.0 ** torch.randint(-8, -4, [-(-rows // block), -(-columns // block)])
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
        stored[name], stored[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
        meant[name] = stored[name].float() * spread
    return stored, meant, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block] * 2}


def in_mxfp4(tensors):
    """gpt-oss's format: two E2M1 codes in a byte, and a power of two for each 32."""
    stored, meant = dict(tensors), dict(tensors)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in (name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:3])
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        meant[name] = (torch.cat([sizes, -sizes])[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    return stored, meant, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
