"""A model as a user names it (a model or run folder, a hub name, an adapter or a checkpoint), as one plain model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import GenerationConfig

from dsrlhf.config.syntax import read_yaml
from dsrlhf.config.template_variables import KEY, typed
from dsrlhf.data.fingerprint import model_fingerprint
from dsrlhf.errors import InputError, first_line
from dsrlhf.models.lora import round_without_bias
from dsrlhf.models.policy import load_language_model
from dsrlhf.models.source import ModelSource


@dataclass(frozen=True)
class SavedModel:
    name: str  # as given
    base: ModelSource
    changes: Path | None = None  # a folder with an adapter, or with a checkpoint's weights

    @classmethod
    def find(cls, name: str, trust_remote_code: bool = False, variables: Mapping[str, Any] | None = None) -> Self:
        """No weights load yet. Its template gets the variables of the run that made it, and over those `variables`."""
        given = Path(name).expanduser()
        within = (given / inner for inner in ("", "final", "adapter", "actor", "model"))
        marks = ("config.json", "adapter_config.json", "model-00001.safetensors")
        folder = next((path for path in within if any((path / mark).is_file() for mark in marks)), None)
        if folder is None and given.exists():
            raise InputError(f"{name} holds no model. Name a final/, adapter/ or checkpoints/global_step_N/ folder.")
        if folder is None or (folder / "config.json").is_file():
            found = cls(name, ModelSource("MODEL", str(folder or name), trust_remote_code))
        else:
            found = cls(name, _base_of(folder, trust_remote_code), folder)
        found.base.template_variables = (_variables_of_run(folder) if folder else {}) | dict(variables or {})
        if found.base.is_classifier:
            raise InputError(f"{name} is a reward model, and writes no replies. Name a language model.")
        return found

    @property
    def fingerprint(self) -> list[str]:
        weights = [self.base.path, *([str(self.changes)] if self.changes else [])]
        return [*map(model_fingerprint, weights), self.base.chat.identity]

    def load(self, dtype: torch.dtype) -> Any:
        """On the CPU. Changes are applied in fp32."""
        if not self.changes:
            return load_language_model(self.base, dtype)
        model = load_language_model(self.base, torch.float32)
        try:
            if (self.changes / "adapter_config.json").is_file():
                model = PeftModel.from_pretrained(model, str(self.changes), torch_device="cpu").merge_and_unload()
                for parameter in model.parameters() if dtype == torch.bfloat16 else ():
                    parameter.data = round_without_bias(parameter.data)
            else:
                _load_trained(model, self.changes)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{self.changes} is damaged, or not for {self.base.path}: {first_line(error)}") from None
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)  # buffers, such as rotary frequencies, stay in fp32
        return model

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        model = self.load(dtype)
        model.generation_config = GenerationConfig(eos_token_id=self.base.chat.stop_ids)
        model.save_pretrained(folder)
        self.base.chat.tokenizer.save_pretrained(folder)


def _variables_of_run(folder: Path) -> dict[str, Any]:
    run = next((parent for parent in folder.resolve().parents[:3] if (parent / "status.json").is_file()), None)
    settings = read_yaml(run / "config.yaml") if run and (run / "config.yaml").is_file() else {}
    return {key.removeprefix(f"{KEY}."): typed(value) for key, value in settings.items() if key.startswith(f"{KEY}.")}


def _base_of(folder: Path, trust_remote_code: bool) -> ModelSource:
    run_config = folder.resolve().parent.parent.parent / "config.yaml"
    is_checkpoint = (folder.resolve().parent / "checkpoint.json").is_file() and run_config.is_file()
    settings = read_yaml(run_config) if is_checkpoint else {}
    path = settings.get("model.path")
    if (file := folder / "adapter_config.json").is_file():
        try:
            adapter = json.loads(file.read_bytes())
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}.") from None
        if adapter.get("task_type") == "SEQ_CLS":
            raise InputError(f"{folder} is a reward model or a critic, and writes no replies. Name a language model.")
        if not (folder / "adapter_model.safetensors").is_file():
            raise InputError(f"{folder} has no adapter_model.safetensors. Save the adapter in that format.")
        path = adapter.get("base_model_name_or_path")
    if not path:
        raise InputError(f"{folder} does not say what model it was trained from. Keep it in its run folder.")
    tokenizer = str(folder) if (folder / "tokenizer_config.json").is_file() else None
    return ModelSource(f"{folder}'s base", path, trust_remote_code, settings.get("model.chat_template"), tokenizer)


def _load_trained(model: Any, folder: Path) -> None:
    waiting = dict(model.named_parameters())
    for file in sorted(folder.glob("model-*.safetensors")):
        tensors = load_file(file)
        model.load_state_dict(tensors, strict=False)
        waiting = {name: parameter for name, parameter in waiting.items() if name not in tensors}
    if waiting:
        raise ValueError(f"it lacks {min(waiting)}")
