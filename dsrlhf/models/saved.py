"""A model as a user names it (a folder, a run, a hub name, an adapter or a checkpoint), and its merged weights."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification
from transformers.core_model_loading import revert_weight_conversion

from dsrlhf.config.adapter import CONFIG, START, Adapter, critic_base, is_adapter_folder, is_adapter_on_hub, kept_start
from dsrlhf.config.model import PROCESSOR_KWARGS, RewardModelModelSettings
from dsrlhf.config.model_paths import AT, FULL_WEIGHTS, pinned, run_of, weights_folder
from dsrlhf.config.sections import TEMPLATE_KWARGS, as_list, typed
from dsrlhf.config.syntax import Flat, read_yaml
from dsrlhf.data.fingerprint import is_same_input, model_fingerprint
from dsrlhf.data.tables import column_names
from dsrlhf.errors import InputError, first_line
from dsrlhf.models.lora import merge_adapter
from dsrlhf.models.model_folder import save_tokenizer, write_model
from dsrlhf.models.multimodal import decoder_of, is_multimodal, names_a_wrapper
from dsrlhf.models.network import find_blocks
from dsrlhf.models.policy import load_language_model
from dsrlhf.models.quantization import pack_blocks, unpack_model
from dsrlhf.models.scorer import Scorer, prepare_tokenizer
from dsrlhf.models.source import ModelSource, weights_digest
from dsrlhf.models.token_rows import fill_with_mean


@dataclass(frozen=True)
class SavedModel:
    name: str  # as given
    base: ModelSource
    changes: Path | None = None  # a folder with an adapter, or with a checkpoint's weights
    is_scorer: bool = False

    @classmethod
    def find(cls, name: str, trust_remote_code: bool = False, variables: Mapping[str, Any] | None = None) -> Self:
        """A language model. Its template gets the variables of the run that made it, and over those `variables`."""
        found = cls.of_any_kind(name, trust_remote_code)
        if found.is_scorer:
            raise InputError(f"{name} is a reward model or a critic, and writes no replies. Name a language model.")
        found.base.template_variables |= dict(variables or {})
        return found

    @classmethod
    def of_any_kind(cls, name: str, trust_remote_code: bool = False, base: str | None = None) -> Self:
        """No weights load yet. `base` replaces the model that an adapter or a checkpoint says it was trained from."""
        folder = _model_folder(name)
        if folder and (is_adapter_folder(str(folder)) or (folder / FULL_WEIGHTS).is_file()):
            source, is_scorer = _base_of(folder, trust_remote_code, base)
            found = cls(name, source, folder, is_scorer)
        else:
            source = ModelSource("MODEL", str(folder or name), trust_remote_code)
            found = cls(name, source, is_scorer=source.is_classifier)
        stored = stored_settings(run_of(folder) if folder else None)
        source.template_variables = {
            key.removeprefix(f"{TEMPLATE_KWARGS}."): typed(value)
            for key, value in stored.items()
            if key.startswith(f"{TEMPLATE_KWARGS}.")
        }
        return found

    @property
    def fingerprint(self) -> list[str]:
        weights = [self.base.path, *([str(self.changes)] if self.changes else [])]
        return [*map(model_fingerprint, weights), self.base.chat.identity]

    @property
    def _adapter(self) -> Adapter | None:
        return Adapter.read(str(self.changes)) if self.changes and (self.changes / CONFIG).is_file() else None

    def load(self, dtype: torch.dtype) -> Any:
        """On the CPU."""
        model = self._load_base(dtype)
        adapter = self._adapter
        if adapter and adapter.quantization:
            pack_blocks(find_blocks(model), torch.device("cpu"))
        unpack_model(model)
        if self.base.fresh_rows:
            fill_with_mean(model, self.base.fresh_rows)
        try:
            if adapter:
                model = merge_adapter(model, adapter, dtype)
            elif self.changes:
                _load_trained(model, self.changes)
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{self.changes} is damaged, or not for {self.base.path}: {first_line(error)}") from None
        return model

    def _load_base(self, dtype: torch.dtype) -> Any:
        if not self.is_scorer:
            return load_language_model(self.base, dtype)
        if not self.changes:
            return Scorer.trained(self.base, dtype).model
        prepare_tokenizer(self.base)
        if not Path(self.base.path).is_file():
            labels = self.base.head_adapter and self.base.head_adapter.labels
            return Scorer.to_train(self.base, dtype, seed=0, labels=labels or 1).model
        config = copy.deepcopy(self.base.config)  # it had no weights to start from
        config.num_labels = 1
        config.pad_token_id = self.base.chat.tokenizer.pad_token_id
        trust = self.base.trust_remote_code
        return AutoModelForSequenceClassification.from_config(config, dtype=dtype, trust_remote_code=trust)

    def save(self, folder: Path, dtype: torch.dtype, config: Mapping[str, Any] | None = None) -> None:
        """`config` has further entries for its config.json."""
        adapter = self._adapter
        reads_plain_text = self.base.head_adapter and not self.base.chat.has_own_template
        model = self.load(dtype)
        model.config.update(dict(config or {}))
        if not self.is_scorer:
            model.generation_config.eos_token_id = self.base.chat.stop_ids or None
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
        stream = (
            (name, tensor.contiguous().clone()) for name, tensor in revert_weight_conversion(model, state).items()
        )
        write_model(model, self.base, stream, folder, self.is_scorer, adapter.quantization if adapter else None)
        if reads_plain_text:  # with a template, it would be given conversations
            self.base.chat.tokenizer.chat_template = None
        save_tokenizer(self.base, folder)


def stored_settings(run: Path | None) -> Flat:
    """By dotted key. Values are strings, as in config.yaml."""
    return read_yaml(run / "config.yaml") if run and (run / "config.yaml").is_file() else {}


def _below(stored: Flat, section: str) -> dict[str, Any]:
    """Its settings, as a tree."""
    names = {key.removeprefix(f"{section}.").partition(".")[0] for key in stored if key.startswith(f"{section}.")}
    return {
        name: stored.get(f"{section}.{name}") or _below(stored, f"{section}.{name}") or None for name in sorted(names)
    }


def _manifest_of(folder: Path) -> Path | None:
    """None unless the folder holds a checkpoint's weights."""
    file = folder.resolve().parent / "checkpoint.json"
    return file if file.is_file() else None


def _run_that_wrote(folder: Path) -> Path | None:
    """If it is a checkpoint's weights, or a run's adapter/."""
    return run_of(folder) if _manifest_of(folder) or folder.resolve().name == "adapter" else None


def _model_folder(name: str) -> Path | None:
    """None for a model on the hub."""
    return Adapter.read(name).folder if is_adapter_on_hub(name) else weights_folder(name)


def _base_of(folder: Path, trust_remote_code: bool, base: str | None) -> tuple[ModelSource, bool]:
    """The base model, and whether the result is a scorer. A checkpoint's tokenizer comes from its run's settings."""
    manifest = _manifest_of(folder)
    run = _run_that_wrote(folder)
    stored = stored_settings(run)
    adapter = Adapter.read(str(folder)) if (folder / CONFIG).is_file() else None
    merged_start = kept_start(folder, run) if run else None
    path = base or merged_start or critic_base(folder) or (adapter.base if adapter else stored.get("model.path"))
    if not path:
        raise InputError(f"{folder} does not say what model it was trained from. Keep it in its run folder.")

    if adapter:
        adapter.require_main_revision(path)

    kept = ["max_position_embeddings"]
    if manifest:
        kept += ["chat_template", "add_tokens", "tokenizer"]
    given = {name: stored[f"model.{name}"] for name in kept if stored.get(f"model.{name}")}
    given["processor_kwargs"] = _below(stored, PROCESSOR_KWARGS)
    settings = RewardModelModelSettings(path=path, trust_remote_code=trust_remote_code, **given)
    with_tokenizer = adapter if adapter and adapter.tokenizer else None
    if not (with_tokenizer or merged_start) and stored.get("model.adapter"):
        with_tokenizer = Adapter.read(stored["model.adapter"])
    known = _run_inputs(run) + ([adapter.base_digest] if adapter and adapter.base_digest else [])
    with pinned(one for one in known if one.startswith(f"{path}{AT}")):
        source = ModelSource.of_settings(settings, {}, with_tokenizer)
        if adapter and not (base or merged_start):
            require_same_base(adapter)
    source.key = f"{folder}'s base"
    source.eos_token = stored.get("data.eos_token")
    source.has_tools = manifest is not None and run is not None and _trains_with_tools(run, stored)
    if adapter:
        source.make_room_for(adapter)
        return source, adapter.is_scorer
    with safe_open(folder / FULL_WEIGHTS, "pt") as file:
        source.language_model_only = not names_a_wrapper(file.keys())
    is_reward_model = manifest is not None and json.loads(manifest.read_bytes())["stage"] == "rm"
    return source, is_reward_model or folder.name == "critic"


def _trains_with_tools(run: Path, stored: Flat) -> bool:
    files = [*map(Path, as_list(stored.get("data.train_files") or [])), *run.glob("prepared/*.parquet")]
    tables = (file for file in files if file.suffix == ".parquet" and file.is_file())
    has_env = any(map(stored.get, ("env.tools", "env.factory", "env.agent")))
    return has_env or any("tools" in column_names(table) for table in tables)


def require_same_base(adapter: Adapter) -> None:
    """Refuses it if the model that it names as its base is no longer the one that it was trained on."""
    path = str(adapter.base)
    run = _run_that_wrote(adapter.folder)
    is_same = not adapter.base_digest or is_same_input(adapter.base_digest, weights_digest(path))
    inputs = _run_inputs(run)
    if run and not inputs and "trainer.output_dir" in stored_settings(run):  # else it is not one of our runs
        raise InputError(
            f"{run / 'status.json'} is damaged, so {path} cannot be checked. Restore it, or use the run's final/."
        )
    if is_same and run and inputs and not (run / START).is_dir():
        now = model_fingerprint(path)
        is_same = any(is_same_input(stored, now) for stored in inputs)
    if not is_same:
        fix = "Give the right one to `dsrlhf export` with --base"
        if not Path(path).exists():
            fix = "Merge it with `dsrlhf export`, which takes the commit that it was trained on"
        raise InputError(f"{path} has changed since {adapter.folder} was trained on it. {fix}.")


def _run_inputs(run: Path | None) -> list[str]:
    """The fingerprints of the models that its policy or critic may have started from. Empty if it does not say."""
    try:
        inputs = json.loads((run / "status.json").read_bytes())["inputs"] if run else {}
        return [inputs["model.path"], *(inputs[key] for key in ("critic.model.path", "reward.model") if key in inputs)]
    except (ValueError, LookupError, TypeError):
        return []


def _load_trained(model: Any, folder: Path) -> None:
    trained = set((decoder_of(model) if is_multimodal(model.config) else model).parameters())
    missing = {name: parameter for name, parameter in model.named_parameters() if parameter in trained}
    for file in sorted(folder.glob("model-*.safetensors")):
        tensors = load_file(file)
        model.load_state_dict(tensors, strict=False)
        missing = {name: parameter for name, parameter in missing.items() if name not in tensors}
    if missing:
        raise ValueError(f"it lacks {min(missing)}")
