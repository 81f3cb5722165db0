"""A model on the hub or on disk: its config, its tokenizer and, when asked for, its weights."""

import copy
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from json import JSONDecodeError
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file, find_adapter_config_file

from dsrlhf.config.adapter import CONFIG, Adapter
from dsrlhf.config.model import PROCESSOR_KWARGS, ModelSettings
from dsrlhf.config.model_paths import is_on_hub, snapshot
from dsrlhf.config.syntax import is_jinja
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.fingerprint import model_fingerprint, sample_digest
from dsrlhf.data.image_tokens import ImageFormat
from dsrlhf.errors import InputError, described, first_line
from dsrlhf.models import processor, quantization
from dsrlhf.models.multimodal import is_multimodal, names_a_wrapper, whole_class
from dsrlhf.models.sharding import is_sharded
from dsrlhf.models.token_rows import vocabulary_layers
from dsrlhf.models.weight_files import with_even_scales

# By what the hub's client raised; the first that fits applies.
_HUB_TROUBLES = {
    GatedRepoError: "it is gated. Ask for access on its page on the hub, and give your token in HF_TOKEN.",
    RepositoryNotFoundError: "the hub has no such model, and {here} no such folder. Check its spelling or, if it is "
    "private, give your token in HF_TOKEN.",
    LocalEntryNotFoundError: "the hub cannot be reached, the cache lacks it, and {here} has no such folder. Download "
    "it where there is a network, with `hf download`.",
}
_BAD_WEIGHTS = re.compile("PytorchStreamReader|ignore_mismatched_sizes")


def cached_folder(name: str) -> str | None:
    """None for a local path, and unless the cache has the config, the tokenizer and every weight."""
    folder = snapshot(name) if is_on_hub(name) else None
    return str(folder) if folder else None


class ModelSource:
    def __init__(
        self,
        key: str,
        path: str,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        tokenizer: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`path` may be a config file, with the tokenizer beside it unless `tokenizer` says where else."""
        self.key = key  # the setting that names it, for messages
        self.path = path
        self.name = path  # as the user gave it
        self.weights = cached_folder(path) or path  # where it is read from
        self._folder = str(Path(path).parent) if Path(path).is_file() else self.weights
        self._tokenizer_path = (cached_folder(tokenizer) or tokenizer) if tokenizer else self._folder
        self.trust_remote_code = trust_remote_code
        self.chat_template = chat_template
        self.template_variables = dict(template_variables or {})
        self.eos_token: str | None = None  # in place of the tokenizer's; set it before `chat` is first used
        self.has_tools = False  # whether it is trained with any
        self.has_images = False  # whether any may be shown to it
        self.processor_changes: dict[str, Any] = {}  # model.processor_kwargs
        self.config_changes: dict[str, Any] = {}  # where its config.json is wrong, or a setting overrules it
        self.added_tokens: list[str] = []  # those of model.add_tokens
        self.fresh_rows: set[int] = set()  # of the embedding: the checkpoint has nothing for their tokens
        self.adapter: Adapter | None = None  # to go on training
        self.head_adapter: Adapter | None = None  # one that brings a trained score head
        self.weights_digest: str | None = None  # as they were loaded
        self.stored_tokenizer_config: dict[str, Any] = {}  # as its file has it, once the tokenizer is loaded
        self.language_model_only = False  # of a multimodal checkpoint
        self.adapter_is_reference = False  # as it is at the start
        with self._loading("config"):
            self.config: Any = AutoConfig.from_pretrained(
                self.weights, trust_remote_code=trust_remote_code, **_attention(None)
            )
            file = self.weights if Path(path).is_file() else cached_file(self.weights, "config.json")
            self.stored_config: dict[str, Any] = json.loads(Path(file).read_bytes())
        self._quantization = vars(self.config).pop("quantization_config", None)
        self.stored_format = quantization.format_of(self._quantization, str(self)) if self._quantization else None
        self._stored_rows = self.embedding_rows

    @classmethod
    def of_settings(
        cls, model: ModelSettings, variables: Mapping[str, Any], adapter: Adapter | None = None, path: str | None = None
    ) -> Self:
        """The model that a run trains, with the tokens of the adapter that goes on it. `path` replaces model.path."""
        tokenizer = (adapter and adapter.tokenizer) or getattr(model, "tokenizer", None)
        source = cls(
            "model.path", path or model.path, model.trust_remote_code, model.chat_template, tokenizer, variables
        )
        if adapter:
            source.make_room_for(adapter)
        source.apply(model)
        return source

    def apply(self, model: ModelSettings) -> None:
        """The settings that change the model itself. Call it before `chat` is first used."""
        self.language_model_only |= model.language_model_only
        self.processor_changes = model.processor_kwargs
        if model.max_position_embeddings:
            self._set_context_length(model.max_position_embeddings)
        if model.add_tokens:
            self._add_tokens(model.add_tokens)

    def _set_context_length(self, tokens: int) -> None:
        if not getattr(self.config, "rope_parameters", None):
            raise InputError(f"{self} has no rotary positions to extend. Remove model.max_position_embeddings.")
        self.config.max_position_embeddings = self.config_changes["max_position_embeddings"] = tokens

    def _add_tokens(self, tokens: Sequence[str]) -> None:
        known = len(self._tokenizer)
        self._tokenizer.add_tokens(list(tokens), special_tokens=True)
        self.added_tokens = list(tokens)
        self.fresh_rows.update(range(known, len(self._tokenizer)))
        self._resize(max(self.embedding_rows, len(self._tokenizer)))

    def make_room_for(self, adapter: Adapter) -> None:
        self.language_model_only |= not names_a_wrapper(adapter.shapes) and not adapter.has_other_modalities
        if adapter.is_scorer and not adapter.is_checkpoint:
            self.head_adapter = adapter
        self._resize(self._rows_in(adapter) or max(self.embedding_rows, max(adapter.token_ids(), default=0) + 1))

    def _rows_in(self, adapter: Adapter) -> int | None:
        """The vocabulary size, if it holds a whole embedding or output head, which may have been resized."""
        if not adapter.whole_matrices:
            return None
        is_backbone = adapter.is_scorer and type(self.config) in MODEL_MAPPING
        with self._loading("config"), torch.device("meta"):
            auto = AutoModel if is_backbone else self.language_class
            model = auto.from_config(copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code)
        vocabulary = vocabulary_layers(model)
        rows = {name.rpartition(".")[2]: len(one.weight) for name, one in model.named_modules() if one in vocabulary}
        added = [
            shape[0] - rows[leaf]
            for name, shape in adapter.whole_matrices.items()
            if (leaf := name.rpartition(".")[2]) in rows
        ]
        return self.embedding_rows + max(added) if added else None

    def _resize(self, rows: int) -> None:
        self.config.get_text_config().vocab_size = rows
        self.fresh_rows.update(range(self._stored_rows, rows))

    @property
    def overrides(self) -> dict[str, Any]:
        """For a program that builds the model from its folder, and is then sent all the weights."""
        overrides = self.config_changes | ({"quantization_config": None} if self.stored_format else {})
        if self.is_resized:
            size = {"vocab_size": self.embedding_rows}
            overrides |= {"text_config": size} if is_multimodal(self.config) else size
        return overrides

    @property
    def language_class(self) -> Any:
        """The auto class that loads it as a language model."""
        if getattr(self.config, "is_encoder_decoder", False) and is_multimodal(self.config):
            raise InputError(f"{self} is an encoder-decoder model. Use one that is a decoder alone.")
        has_text_class = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        return AutoModelForCausalLM if self.language_model_only and has_text_class else whole_class(self.config)

    @property
    def is_resized(self) -> bool:
        return self.embedding_rows != self._stored_rows

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    @cached_property
    def _tokenizer(self) -> Any:
        with self._loading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self._tokenizer_path, trust_remote_code=self.trust_remote_code)
        with suppress(OSError):  # the file is optional
            self.stored_tokenizer_config = json.loads(self.tokenizer_file("tokenizer_config.json").read_bytes())
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{self} has no tokenizer. Save one into {self._tokenizer_path}.")
        if is_multimodal(self.config) and not (tokenizer.chat_template and self._loads_text_alone):
            tokenizer.chat_template = self._processors_template() or tokenizer.chat_template
        return tokenizer

    def _processors_template(self) -> str | None:
        """Beside an older processor's, tokenizer_config.json may have the language model's, which prints no image."""
        with suppress(OSError):
            self.tokenizer_file("chat_template.jinja")
            return None  # both read that one
        with suppress(OSError, ValueError, KeyError):
            file = Path(cached_file(self._tokenizer_path, "chat_template.json"))
            return str(json.loads(file.read_bytes())["chat_template"])
        return None

    def tokenizer_file(self, name: str) -> Path:
        """Raises an OSError unless it is on this machine."""
        return Path(cached_file(self._tokenizer_path, name, local_files_only=True))

    @cached_property
    def chat(self) -> ChatFormat:
        tokenizer = self._tokenizer
        template = self.chat_template
        if self.eos_token:
            tokenizer.eos_token = self.eos_token
        image_format = self.image_format
        try:
            if template:
                tokenizer.chat_template = template if is_jinja(template) else Path(template).read_text("utf-8-sig")
            return ChatFormat(tokenizer, self._eos_ids(), self.embedding_rows, self.template_variables, image_format)
        except (InputError, UnicodeDecodeError) as error:
            culprit = f"model.chat_template={template:.200}" if template else self
            raise InputError(f"{culprit}: {error}") from None

    @cached_property
    def processor_files(self) -> processor.Files:
        """With the user's changes. Empty for a model of text alone."""
        is_whole = is_multimodal(self.config) and not self._loads_text_alone
        files = processor.processor_files(self._tokenizer_path, self._folder) if is_whole else {}
        if not self.processor_changes:
            return files
        if not files:
            raise InputError(f"{self} has no processor for images. Remove {PROCESSOR_KWARGS}.")
        return processor.changed(files, self.config, self.processor_changes)

    @cached_property
    def image_format(self) -> ImageFormat | str:
        """Or a clause that says why it has none."""
        if not (files := self.processor_files):
            lacks_files = is_multimodal(self.config) and not self._loads_text_alone
            return f"{self} {'has no preprocessor_config.json' if lacks_files else 'is loaded for text alone'}"
        try:
            return processor.load_format(files, self.config, self._tokenizer)
        except Exception as error:  # a run on text must not fail for it
            return f"the processor of {self} does not load: {described(error).removesuffix('.')}"

    @property
    def placeholder_ids(self) -> list[int]:
        """Those that a sampler must not give."""
        return (
            [token for token in self.chat.images.placeholder_ids if token < self.embedding_rows]
            if self.chat.images
            else []
        )

    @property
    def _loads_text_alone(self) -> bool:
        is_text_export = any(name.endswith("ForCausalLM") for name in self.config.architectures or ())
        return (self.language_model_only or is_text_export) and type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING

    def _eos_ids(self) -> list[int]:
        eos = getattr(self.config.get_text_config(), "eos_token_id", None)
        for folder in dict.fromkeys((self._folder, self._tokenizer_path)):
            try:
                eos = GenerationConfig.from_pretrained(folder).eos_token_id
            except OSError as error:  # the file is optional
                if isinstance(error.__context__, JSONDecodeError):
                    raise InputError("its generation_config.json, which names the stop tokens, is damaged.") from None
        return [] if eos is None else [eos] if isinstance(eos, int) else list(eos)

    @property
    def embedding_rows(self) -> int:
        """Often more than the tokenizer has tokens, and now and then fewer."""
        return int(self.config.get_text_config().vocab_size)

    @property
    def token_count(self) -> int:
        """Ids below this have both a spelling and an embedding."""
        return min(self.embedding_rows, len(self.chat.tokenizer))

    @property
    def is_classifier(self) -> bool:
        names = self.config.architectures or ()
        return has_scalar_head(self.config) or any(name.endswith("ForSequenceClassification") for name in names)

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence may have, if the model has such a limit."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length, one long sequence would switch the rotary frequencies of its whole micro-batch.
            return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        if not positions or positions < 0:
            return None
        # RoBERTa and its kin spend two positions on padding, which only their tokenizer knows.
        return int(positions - 2 if self.chat.tokenizer.model_max_length == positions - 2 else positions)

    def length_limit(self, wanted: int) -> int:
        return min(wanted, self.context_length or wanted)

    def load(self, auto_class: Any, dtype: torch.dtype) -> tuple[Any, set[str]]:
        """The model in evaluation mode, and the names of the parameters that the checkpoint lacks.

        Its `fresh_rows` are still to be filled.
        """
        # Only eager attention caps attention scores as Gemma 2 defines it.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        _import_parts(self.config)
        block = (self._quantization or {}).get("weight_block_size")
        with self._loading("weights"), with_even_scales(block) if block else nullcontext():
            if find_adapter_config_file(self.weights):  # transformers would put that adapter on by itself
                raise ValueError(
                    f"it has an {CONFIG}. If it is an adapter, merge it with `dsrlhf export`. If the weights beside "
                    "that file are the whole model, move the adapter's files out."
                )
            model, report = auto_class.from_pretrained(
                self.weights,
                dtype=dtype,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **_attention("eager" if capped else None),
                **self.config_changes,
                **quantization.loading_options(self._quantization),
            )
        self.weights_digest = weights_digest(self.path)
        _forget_unused_conversions(model)
        if self.stored_format:
            quantization.make_plain(model, dtype)
        if "tie_word_embeddings" not in self.config_changes and _has_own_head(model, self.weights):
            self.config_changes["tie_word_embeddings"] = False
            set_tied(self.config, False)
            del model
            return self.load(auto_class, dtype)
        if report["error_msgs"]:
            raise InputError(f"{self}: the weights do not fit the config: {next(iter(report['error_msgs']))}")
        parameters = dict(model.named_parameters(remove_duplicate=False))
        loaded = {id(parameter) for name, parameter in parameters.items() if name not in report["missing_keys"]}
        missing = {name for name, parameter in parameters.items() if id(parameter) not in loaded}
        # Where the output head is tied to the embedding, a classifier's files lack nothing that a language model has.
        is_for_text = auto_class is not AutoModelForSequenceClassification and not has_scalar_head(self.config)
        if is_for_text and self.is_classifier and not missing:
            raise InputError(f"{self} is a reward model or a critic, and writes no replies. Name a language model.")
        if self.is_resized:
            model.resize_token_embeddings(self.embedding_rows, mean_resizing=False)
        # Evaluation mode is for good: dropout would make the gradient depend on how a batch is split, and PPO's
        # first probability ratio differ from 1.
        return model.eval(), missing

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError, UnpicklingError, EOFError, ImportError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _BAD_WEIGHTS.search(str(error)):
                raise  # such as running out of memory
            raise InputError(f"Cannot load the {part} of {self}: {self._trouble(part, error)}") from None

    def _trouble(self, part: str, error: Exception) -> str:
        for kind, trouble in _HUB_TROUBLES.items():
            if isinstance(error.__cause__, kind):
                return trouble.format(here=Path.cwd())
        if "ignore_mismatched_sizes" in str(error):
            return "their shapes do not fit its config.json."
        if isinstance(error, UnpicklingError | EOFError | RuntimeError):
            return "its .bin file is damaged, or holds more than tensors, and that is never run. Use safetensors."
        if part == "tokenizer" and Path(self.path).is_file():
            return f"{first_line(error)} Name one with model.tokenizer."
        if isinstance(error, OSError) and not Path(self.path).exists():
            return f"{first_line(error)} There is no such folder in {Path.cwd()}, so it was taken for a hub name."
        if "trust_remote_code" in str(error):
            return f"{first_line(error)} To allow that, set model.trust_remote_code=true."
        return first_line(error)


def weights_digest(path: str) -> str:
    """Of samples of a folder's weights, which is quick. A hub model is known by its commit."""
    folder = Path(path)
    if not folder.is_dir():
        return model_fingerprint(path)
    return sample_digest(sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]))


def has_scalar_head(config: Any) -> bool:
    """Whether it is a reward model of a family that transformers has no classifier for."""
    return bool(getattr(config, "dsrlhf_scalar_head", False))


def _import_parts(config: Any) -> None:
    """A class that is first imported while ZeRO-3 builds a model loses its decorators' constructor afterwards."""
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        MODEL_MAPPING.get(type(part), None)
        _import_parts(part)


def _forget_unused_conversions(model: Any) -> None:
    """Saving undoes the renamings of loading. Under ZeRO-3 transformers also keeps, and would undo, those not made."""
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]


def _attention(name: str | None) -> dict[str, Any]:
    """Overrules the config, which may name a kernel on the hub that building the model would fetch and run.

    transformers 5.17 reads either key from the file.
    """
    return {"attn_implementation": name, "_attn_implementation": name}


def _has_own_head(model: Any, path: str) -> bool:
    """Whether a checkpoint holds an output head of its own, though its config ties that to the embedding.

    transformers keeps such a head once it has compared the two, which it cannot do while they are sharded. `model` has
    just been loaded from `path`, so that a hub model's files are at hand.
    """
    head = model.get_output_embeddings()
    if head is None or not any(getattr(part, "tie_word_embeddings", False) for part in _configs(model.config)):
        return False
    embedding = model.get_input_embeddings()
    if head.weight is not embedding.weight:
        return True
    if not is_sharded(head.weight):
        return False
    stored = stored_tensors(path)
    names = [name for name, layer in model.named_modules() if layer is head or layer is embedding]
    endings = [f".{name.rpartition('.')[2]}.weight" for name in names]  # a checkpoint may lack the backbone's prefix
    loaders = [load for name, load in stored.items() if f".{name}".endswith(tuple(endings))]
    return len(loaders) == 2 and not torch.equal(loaders[0](), loaders[1]())


def set_tied(config: Any, tied: bool) -> None:
    for part in _configs(config):
        part.tie_word_embeddings = tied


def _configs(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config()


def stored_tensors(path: str) -> dict[str, Callable[[], Tensor]]:
    """By name, a function that reads it. A hub model must have been loaded."""
    folder = Path(cached_file(path, "config.json")).parent
    stored: dict[str, Callable[[], Tensor]] = {}
    for file in folder.glob("model*.safetensors"):
        opened = safe_open(file, "pt")
        stored |= {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
    if stored:
        return stored
    for file in folder.glob("pytorch_model*.bin"):
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        stored |= {name: tensor.detach for name, tensor in tensors.items()}
    return stored
