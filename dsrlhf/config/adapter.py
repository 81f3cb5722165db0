"""A peft adapter as far as its files show without torch, and how a run starts from it."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from dsrlhf.config.model import PEFT_DEFAULT, PROCESSOR_KWARGS, ModelSettings
from dsrlhf.config.model_paths import FULL_WEIGHTS, is_hub_name, is_in_checkpoint, is_run_folder, weights_folder
from dsrlhf.config.syntax import Flat, read_yaml
from dsrlhf.errors import InputError, first_line

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
START = "start"  # in a run folder: the model that it starts from, where that had to be merged
CRITIC_START = "critic_start"  # likewise, for its critic
PREFIX = "base_model.model."  # of each tensor's name in that file
BASE_QUANTIZATION = "dsrlhf_base_quantization"  # in that file's metadata
BASE_WEIGHTS = "dsrlhf_base_weights"  # likewise
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"

# peft's options under which an adapter still computes as plain LoRA does. With any other, peft merges it.
_PLAIN_OPTIONS = """auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout megatron_core
modules_to_save peft_type peft_version qalora_group_size r revision target_modules target_parameters task_type
trainable_token_indices use_rslora""".split()
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_OTHER_MODALITY = re.compile("vision|visual|audio|projector|connector")
_RENAMED = re.compile(r"\.experts\.\d|^language_model\.|block_sparse_moe\.gate\.")  # as transformers 4 had them
_HEAD = re.compile("score|classifier|pooler")
_LORA_MATRIX = re.compile(r"(.+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    shapes: dict[str, list[int]]  # by tensor, without PREFIX
    quantization: str | None  # of the base that it was fitted to, where dsrlhf did that
    base_digest: str | None  # of that base's weights, likewise

    @classmethod
    def read(cls, name: str) -> Self:
        """From a folder, or from the hub."""
        folder = Path(name) if Path(name).exists() or not is_hub_name(name) else _download(name)
        if not (folder / CONFIG).is_file():
            inner = [path.parent for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}/{CONFIG}")]
            hint = f"Did you mean {min(inner)}?" if inner else f"The current folder is {Path.cwd()}."
            raise InputError(f"{name} is no peft adapter: it has no {CONFIG}. {hint}")
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"{name} has no {WEIGHTS}. Save the adapter in that format.")
        try:
            config = dict(json.loads((folder / CONFIG).read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{folder / CONFIG} is not valid JSON: {error}.") from None
        try:
            with safe_open(folder / WEIGHTS, "numpy") as file:
                shapes = {key.removeprefix(PREFIX): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise InputError(f"{folder / WEIGHTS} is damaged: {first_line(error)}") from None
        return cls(folder, config, shapes, metadata.get(BASE_QUANTIZATION), metadata.get(BASE_WEIGHTS))

    @property
    def base(self) -> str | None:
        return self.config.get("base_model_name_or_path") or None

    def require_main_revision(self, base: str) -> None:
        """peft loads a hub model at the adapter's `revision`."""
        revision = self.config.get("revision") or "main"
        if base == self.base and revision != "main" and not Path(base).exists():
            raise InputError(
                f"{self.folder} is for revision {revision} of {base}. Get it with `hf download {base} --revision "
                f"{revision}`, and give that folder as model.path, or to `dsrlhf export` as --base."
            )

    @property
    def is_checkpoint(self) -> bool:
        return is_in_checkpoint(self.folder)

    @property
    def has_other_modalities(self) -> bool:
        return any(map(_OTHER_MODALITY.search, self.shapes))

    @property
    def is_scorer(self) -> bool:
        base_class = (self.config.get("auto_mapping") or {}).get("base_model_class", "")  # where it has no task_type
        return self.config.get("task_type") == "SEQ_CLS" or base_class.endswith("ForSequenceClassification")

    @property
    def labels(self) -> int | None:
        """How many outputs its score head has, if it holds one."""
        heads = [shape[0] for name, shape in self.whole_matrices.items() if _HEAD.search(name)]
        return min(heads, default=None)

    @property
    def tokenizer(self) -> str | None:
        return str(self.folder) if (self.folder / "tokenizer_config.json").is_file() else None

    @property
    def rank(self) -> int:
        return int(self.config["r"])

    @property
    def alpha(self) -> float:
        """The alpha for which its scale is alpha / rank. rsLoRA divides by the square root of the rank."""
        return float(self.config["lora_alpha"]) * (math.sqrt(self.rank) if self.config.get("use_rslora") else 1)

    @property
    def layers(self) -> list[str]:
        """The linear layers that it adapts."""
        adapted = {match[1] for name in self.shapes if (match := _LORA_MATRIX.fullmatch(name))}
        fused = tuple(target.rpartition(".")[0] for target in self.expert_targets)
        return sorted(layer for layer in adapted if not layer.replace(".base_layer", "").endswith(fused))

    @property
    def embeddings(self) -> list[str]:
        """The embedding layers that it adapts."""
        return [name.removesuffix(".lora_embedding_A") for name in self.shapes if name.endswith(".lora_embedding_A")]

    @property
    def expert_targets(self) -> list[str]:
        return list(self.config.get("target_parameters") or ())

    @property
    def kinds(self) -> list[str]:
        return sorted({layer.rpartition(".")[2] for layer in (*self.layers, *self.expert_targets)})

    def token_ids(self, layer: str | None = None) -> list[int]:
        """Those whose rows it holds for that layer, in the order of the rows. Without a layer, for any."""
        given = self.config.get("trainable_token_indices") or []
        if isinstance(given, list):
            return given
        return [token for name, ids in given.items() if layer is None or layer.endswith(name) for token in ids]

    @property
    def whole_matrices(self) -> dict[str, list[int]]:
        """The shapes of those outside the blocks, by layer."""
        return {
            re.sub(r"(\.token_adapter)?(\.base_layer)?\.weight$", "", name): shape
            for name, shape in self._other_tensors().items()
            if len(shape) == 2 and not _IN_A_BLOCK.search(name)
        }

    def _other_tensors(self) -> dict[str, list[int]]:
        return {name: shape for name, shape in self.shapes.items() if ".lora_" not in name and TOKEN_ROWS not in name}

    @property
    def _has_only_a_head(self) -> bool:
        return all(_HEAD.search(name) for name in self._other_tensors())

    @property
    def obstacle(self) -> str | None:
        """Why it cannot go on training as it is."""
        config = self.config
        if config.get("peft_type") != "LORA":
            return f"it is of the type {config.get('peft_type')}"
        if config.get("init_lora_weights", True) not in _PLAIN_INITS:
            return f"it was started with {config['init_lora_weights']}"
        if options := [name for name, value in config.items() if value and name not in _PLAIN_OPTIONS]:
            return f"it has {options[0]}"
        if not all("experts." in target for target in self.expert_targets):
            return "it adapts weights other than layers and experts"
        if isinstance(rows := config.get("trainable_token_indices"), dict) and not _are_alike(rows):
            return "its trainable_token_indices differ by layer"
        if self.is_scorer and self.labels not in (None, 1):
            return f"it has {self.labels} labels"
        others = [] if self.is_scorer and self._has_only_a_head else list(self._other_tensors())
        others += [name for name in self.shapes if ".lora_" in name and not _is_plain_matrix(name)]
        return f"it holds {others[0]}" if others else None


def _is_plain_matrix(name: str) -> bool:
    is_in_the_text = _IN_A_BLOCK.search(name) and not _OTHER_MODALITY.search(name)
    return bool(_LORA_MATRIX.fullmatch(name) and is_in_the_text) and not _RENAMED.search(name)


def _are_alike(rows: dict[str, list[int]]) -> bool:
    """Whether they are of the embedding, or of the same tokens there and in the head, as in our own adapters."""
    is_of_the_embedding = len(rows) == 2 or all(name.endswith("embed_tokens") for name in rows)
    return is_of_the_embedding and len(set(map(tuple, rows.values()))) <= 1


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [CONFIG, WEIGHTS, "tokenizer*", "*_tokens*.json", "chat_template.*", "vocab.*", "merges.txt"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except OSError as error:
        raise InputError(f"There is no folder {name} in {Path.cwd()}, and the hub says: {first_line(error)}") from None


def is_adapter_folder(path: str) -> bool:
    """Some tools save the base's config.json beside an adapter, so the weights decide."""
    folder = Path(path)
    has_model = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / CONFIG).is_file() and not has_model


def adapter_beside_4bit_merge(path: str) -> str | None:
    """If `path` is the final/ of a run that quantised its base, that run's adapter."""
    beside = Path(path).resolve().parent / "adapter"
    is_merge = Path(path).resolve().name == "final" and (beside / WEIGHTS).is_file()
    return str(beside) if is_merge and Adapter.read(str(beside)).quantization else None


def is_4bit_merge(path: str) -> bool:
    """Quantised again, such weights would return to the codes that they came from, and so forget their training."""
    with suppress(OSError, SafetensorError):  # loading the model reports it
        for weights in sorted(Path(path).glob("model*.safetensors"))[:1]:
            with safe_open(weights, "numpy") as file:
                if BASE_QUANTIZATION in (file.metadata() or {}):
                    return True
    return bool(adapter_beside_4bit_merge(path))  # earlier releases did not mark them


def is_adapter_on_hub(name: str) -> bool:
    """The network is asked only about a name that is not in the cache."""
    if Path(name).exists() or "/" not in name or not is_hub_name(name):
        return False
    from huggingface_hub import file_exists, try_to_load_from_cache

    for file, answer in ((CONFIG, True), ("config.json", False)):
        if isinstance(try_to_load_from_cache(name, file), str):
            return answer
    with suppress(Exception):  # of the hub's client or its network library; loading the model then reports it
        return file_exists(name, CONFIG)
    return False


def changes_of(name: str) -> Path | None:
    """The folder of the adapter or the checkpoint's weights that the name stands for. None for a whole model."""
    if is_adapter_on_hub(name):
        return Adapter.read(name).folder
    folder = weights_folder(name) if Path(name).is_dir() else None
    return folder if folder and (is_adapter_folder(str(folder)) or (folder / FULL_WEIGHTS).is_file()) else None


def plain_model(name: str) -> str:
    """The whole model that the name stands for, or that its adapter or checkpoint was trained from."""
    changes = changes_of(name) if Path(name).is_dir() else None
    if changes is None:
        return str(weights_folder(name)) if Path(name).is_dir() else name
    start = is_in_checkpoint(changes) and kept_start(changes, changes.resolve().parents[2])
    base = start or critic_base(changes) or adapted_base(name) or settings_of_checkpoint(changes).get("model.path")
    if not base:
        raise InputError(f"{name} does not say what model it was trained from. Keep it in its run folder.")
    return str(base)


def critic_base(weights: Path) -> str | None:
    """If they are a checkpoint's critic: what that started from, which need not be the policy's model."""
    if weights.resolve().name != "critic" or not is_in_checkpoint(weights):
        return None
    if (weights / CONFIG).is_file():
        return Adapter.read(str(weights)).base
    with suppress(OSError, ValueError, AttributeError):  # the checkpoint is checked before it is loaded
        return json.loads((weights.resolve().parent / "checkpoint.json").read_bytes()).get("critic_base") or None
    return None


def kept_start(weights: Path, run: Path) -> str | None:
    """The model that they were trained from, if the run keeps that in its folder, which may have moved since."""
    name = Path(critic_base(weights) or START).name
    return str(run / name) if name in (START, CRITIC_START) and (run / name).is_dir() else None


def adapted_base(name: str) -> str | None:
    """The model that a local one is an adapter on, merged or not."""
    if not Path(name).is_dir():
        return None
    folder = Path(str(weights_folder(name))).resolve()
    adapter = folder.with_name("adapter") if folder.name == "final" else folder
    return Adapter.read(str(adapter)).base if is_adapter_folder(str(adapter)) else None


def settings_of_checkpoint(weights: Path) -> Flat:
    file = weights.resolve().parent.parent.parent / "config.yaml"
    return read_yaml(file) if is_in_checkpoint(weights) and file.is_file() else {}


def settle_adapter(model: ModelSettings, ask_hub: bool = True) -> Adapter | None:
    """Reads the adapter that the settings name, if any, and completes them from it.

    `model.path` becomes its base. Where it goes on training, the LoRA settings become its own; else it is merged.
    A run folder becomes what it stands for.
    """
    with model.unfrozen():
        _look_inside(model)
        return _settle(model, ask_hub)


def _look_inside(model: ModelSettings) -> None:
    """Of runs and checkpoints. A checkpoint as model.path keeps its name, and is merged as the run starts."""
    if model.adapter and (is_run_folder(given := Path(model.adapter)) or (given / "checkpoint.json").is_file()):
        inner = str(weights_folder(model.adapter, f"model.adapter={given}", prefers_adapter=True))
        model.path = inner if model.path == model.adapter else model.path
        model.adapter = inner
    if model.path == model.adapter or not Path(model.path).is_dir():
        return
    folder = weights_folder(model.path, f"model.path={model.path}")
    if folder is None or folder == Path(model.path):
        return
    is_adapter = is_adapter_folder(str(folder))
    would_lose_training = model.quantization and is_adapter and Adapter.read(str(folder)).quantization
    model.path = str(folder.parent if is_in_checkpoint(folder) and not would_lose_training else folder)


def _settle(model: ModelSettings, ask_hub: bool) -> Adapter | None:
    if model.quantization and not model.adapter:
        model.path = adapter_beside_4bit_merge(model.path) or model.path
        if is_4bit_merge(model.path):
            raise InputError(
                f"model.path={model.path} has an adapter merged into 4-bit weights, and quantising it again would undo "
                "that training. Name its run's adapter/, or remove model.quantization."
            )
    path_is_adapter = model.path == model.adapter or is_adapter_folder(model.path)
    if path_is_adapter or (ask_hub and is_adapter_on_hub(model.path)):
        if model.adapter not in (None, model.path):
            raise InputError("model.path and model.adapter name two adapters. Merge the first with `dsrlhf export`.")
        adapter = Adapter.read(model.path)
        if not adapter.base or not (Path(adapter.base).exists() or is_hub_name(adapter.base)):
            raise InputError(
                f"{model.path} was trained on {adapter.base or 'a model that it does not name'}, which is not here. "
                f"Set model.path to that model, and model.adapter={model.path}."
            )
        model.adapter = model.path
        model.path = adapter.base
    elif model.adapter:
        if Path(model.path).is_dir() and changes_of(model.path):
            raise InputError(f"model.adapter needs a whole model under it. Merge {model.path} with `dsrlhf export`.")
        adapter = Adapter.read(model.adapter)
    else:
        return None
    adapter.require_main_revision(model.path)
    if reason := adapter.obstacle or _conflict_with_settings(model, adapter):
        if model.quantization and adapter.quantization:
            raise InputError(
                f"{model.adapter} cannot go on training: {reason}. Merged and quantised again, it would be lost. "
                "Use its LoRA settings, or remove model.quantization."
            )
        model.merge_adapter_first(reason)
        return adapter
    stored = settings_of_checkpoint(adapter.folder)
    if (template := stored.get("model.chat_template")) and not model.chat_template:
        raise InputError(f"{model.adapter} holds no tokenizer. Repeat its run's model.chat_template={template:.200}.")
    of_processor = [f"{key}={value}" for key, value in stored.items() if key.startswith(f"{PROCESSOR_KWARGS}.")]
    if of_processor and not model.processor_kwargs:
        raise InputError(f"{model.adapter} holds no processor. Repeat its run's {' '.join(of_processor)}.")
    if "quantization" not in model.model_fields_set and adapter.quantization:
        model.quantization = "nf4"
    model.lora_rank = adapter.rank
    model.lora_alpha = adapter.alpha
    model.lora_targets = adapter.kinds
    return adapter


def _conflict_with_settings(model: ModelSettings, adapter: Adapter) -> str | None:
    if "lora_rank" in model.model_fields_set and model.lora_rank != adapter.rank:
        return f"its rank is {adapter.rank}, and model.lora_rank={model.lora_rank}"
    if model.lora_alpha and not math.isclose(model.lora_alpha, adapter.alpha):
        return f"its alpha is {adapter.alpha:g}, and model.lora_alpha={model.lora_alpha:g}"
    if model.lora_targets not in ([], [PEFT_DEFAULT]) and sorted(model.lora_targets) != adapter.kinds:
        return f"it adapts {', '.join(adapter.kinds)}, and model.lora_targets names others"
    return None


def why_blind(*names: str) -> str | None:
    """Why one of those models reads no image, by its config alone. Loading explains one that cannot be read."""
    from huggingface_hub import hf_hub_download

    for name in names:
        with suppress(Exception):  # also of the hub's client or its network library
            folder = weights_folder(name)
            if (folder and not (folder / "config.json").is_file()) or is_adapter_on_hub(name):
                stored = settings_of_checkpoint(folder) if folder else {}
                reason = why_blind(stored.get("model.path") or str(Adapter.read(str(folder or name)).base))
            else:
                config = Path(folder / "config.json" if folder else hf_hub_download(name, "config.json")).read_bytes()
                reason = None if b"vision_config" in config else f"{name} reads only text"
            if reason:
                return reason
    return None
