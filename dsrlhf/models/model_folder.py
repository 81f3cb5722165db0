"""Writes a model's folder: weights from a stream, and the base's own config and tokenizer files.

transformers would write them in its newest form, which its older versions and other programs misread or refuse.
"""

import json
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig

from dsrlhf.config.adapter import BASE_QUANTIZATION
from dsrlhf.models.multimodal import is_multimodal
from dsrlhf.models.processor import save_processor
from dsrlhf.models.scorer import SCORE_FILE
from dsrlhf.models.source import ModelSource, has_scalar_head, stored_tensors
from dsrlhf.models.token_rows import vocabulary_layers

Entries = dict[str, Any]

_OF_THE_WRITER = ("_name_or_path", "transformers_version")
_END_OF_DEFAULT = " %}{%- endif %}{# as in training #}\n"  # Jinja drops a newline that follows a tag
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt")
# transformers 4's keys, for those of its families whose rotary frequencies differ by the kind of layer.
_THETA_BY_LAYER = {
    "gemma3_text": {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    "gemma3n_text": {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    "modernbert": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
    "modernbert-decoder": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
    "olmo3": {"full_attention": "rope_theta"},
}
_OLDER_KEYS = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "qwen3_vl_moe_text": {"num_local_experts": "num_experts"},
}

Stream = Iterator[tuple[str, Tensor]]

FILE_BYTES = 2 * 2**30  # also about the most that is held in host memory
_DERIVED = ("inv_freq", "attn.bias", "attention.bias", "masked_bias", "position_ids")  # old checkpoints store these


def _save_config(config: Any, source: ModelSource, folder: Path) -> None:
    """`config` is that of a model that was loaded from `source`."""
    file = folder / "config.json"
    stored = source.stored_config
    if is_multimodal(source.config) and not is_multimodal(config):
        stored = stored.get("text_config") or json.loads(config.to_json_string())
    stored = {key: value for key, value in stored.items() if key != "_name_or_path"} | {"model_type": config.model_type}
    _write(file, stored)
    as_read = type(config).from_pretrained(folder)
    _write(file, _with_older_names(_changed(stored, _entries(as_read), _entries(config))))


def _entries(config: Any) -> Entries:
    return dict(json.loads(config.to_json_string(use_diff=False)))


def _changed(stored: Entries, as_read: Entries, wanted: Entries) -> Entries:
    """`stored`, which transformers takes to mean `as_read`, so that it means `wanted`."""
    changed = {key: value for key, value in stored.items() if key in wanted or key not in as_read}
    for key, value in wanted.items():
        if key in _OF_THE_WRITER or (key in as_read and as_read[key] == value):
            continue
        is_part = key.endswith("_config") and isinstance(value, dict) and isinstance(as_read.get(key), dict)
        if is_part and stored.get(key):
            changed[key] = _changed(stored[key], as_read[key], value)
        elif is_part and key == "text_config" and "vocab_size" in stored:  # its entries lie at the top, as Qwen2-VL's
            changed |= _changed({}, as_read[key], value)
        else:
            changed[key] = value
    if "num_labels" in changed:  # transformers reads it, but writes only the labels
        changed["num_labels"] = len(wanted["id2label"])
    return changed


def _with_older_names(config: Entries) -> Entries:
    """For a base that transformers 5 wrote. Version 4 ignores its new keys, and would run with its defaults."""
    config = {
        key: _with_older_names(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
    }
    if "torch_dtype" in config and "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    rope = config.get("rope_parameters") or {}
    older = {}
    if (names := _THETA_BY_LAYER.get(config.get("model_type", ""))) and "full_attention" in rope:
        older = {name: rope[kind]["rope_theta"] for kind, name in names.items() if rope.get(kind)}
        rope = rope["full_attention"] or {}
    elif "rope_theta" in rope:
        older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if older and (rope.get("rope_type", "default") != "default" or "mrope_section" in rope):
        older["rope_scaling"] = rope
    config = older | config
    renamed = _OLDER_KEYS.get(config.get("model_type", ""), {})
    return {name: config[key] for key, name in renamed.items() if key in config} | config


def save_tokenizer(source: ModelSource, folder: Path) -> None:
    """Its template defaults to the variables that the model was trained with, and prints the tools that it saw."""
    save_processor(source.processor_files, folder)
    tokenizer = source.chat.tokenizer
    own = template = tokenizer.chat_template
    if source.has_tools and isinstance(own, str):
        template = source.chat.template.for_tools() + own
    template = tokenizer.chat_template = _with_defaults(template, source.template_variables)
    try:
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = own
    for name in _VOCABULARIES:  # for readers that do without tokenizer.json
        if not (folder / name).exists():
            with suppress(OSError):
                shutil.copyfile(source.tokenizer_file(name), folder / name)

    file = folder / "tokenizer_config.json"
    saved = json.loads(file.read_bytes())
    config = dict(source.stored_tokenizer_config or saved)
    for key in (
        "name_or_path",
        "special_tokens_map_file",
        "tokenizer_file",
        "chat_template",
        "additional_special_tokens",
    ):
        config.pop(key, None)
    config |= {
        key: saved[key] for key in (*tokenizer.special_tokens_map, "tokenizer_class", "auto_map") if key in saved
    }
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # its name in transformers 4, which 5 knows too
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only named ones there
        del config["extra_special_tokens"]
    if tokenizer.extra_special_tokens:
        config["additional_special_tokens"] = list(map(str, tokenizer.extra_special_tokens))
    if "added_tokens_decoder" in config:
        added = tokenizer.added_tokens_decoder
        config["added_tokens_decoder"] = {str(number): token.__getstate__() for number, token in added.items()}
    if config.get("padding_side", type(tokenizer).padding_side) != tokenizer.padding_side:
        config["padding_side"] = tokenizer.padding_side
    if "chat_template" in source.stored_tokenizer_config and isinstance(template, str):
        config["chat_template"] = template
    _write(file, config)


def _with_defaults(template: Any, variables: Mapping[str, Any]) -> Any:
    """A tokenizer may have several templates by name, or none."""
    if isinstance(template, dict):
        return {name: _with_defaults(one, variables) for name, one in template.items()}
    for name, value in variables.items():
        if template and name.isidentifier() and re.search(rf"\b{name}\b", template):
            start = f"{{%- if {name} is not defined %}}{{%- set {name} = "
            template = re.sub(rf"(?m)^{re.escape(start)}.*{re.escape(_END_OF_DEFAULT)}", "", template)
            literal = json.dumps(value) if isinstance(value, bool) else repr(value)
            template = start + literal + _END_OF_DEFAULT + template
    return template


def _write(file: Path, entries: Entries) -> None:
    file.write_text(json.dumps(entries, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def write_model(
    model: Any, source: ModelSource, stream: Stream, folder: Path, is_scorer: bool, quantization: str | None
) -> None:
    """`stream` has its weights under the checkpoint's names. A language model keeps whatever else that came with.

    `quantization` is that of the weights which an adapter was merged into.
    """
    metadata = {"format": "pt"} | ({BASE_QUANTIZATION: quantization} if quantization else {})
    generation = None if is_scorer else model.generation_config
    if model.can_generate():
        # transformers loads generation configs that it refuses to save, such as a temperature without do_sample.
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder, state_dict={})  # completes its config, and copies any code of its own
    _save_config(model.config, source, folder)
    if generation is None:
        save_weights(
            _without_scalar_head(stream, folder) if has_scalar_head(model.config) else stream, folder, metadata
        )
        return
    model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    is_whole = is_multimodal(model.config) == is_multimodal(source.config)
    if is_whole and not source.stored_format:
        stream = _with_unloaded(stream, model, source)
    save_weights(stream, folder, metadata)


def _without_scalar_head(stream: Stream, folder: Path) -> Stream:
    for name, tensor in stream:
        if name == "score.weight":
            save_tensors({name: tensor}, folder / SCORE_FILE)
        else:
            yield name, tensor


def _with_unloaded(stream: Stream, model: Any, source: ModelSource) -> Stream:
    """The stream, and then the checkpoint's tensors that transformers has no module for, such as a multi-token head."""
    written = set()
    for name, tensor in stream:
        written.add(name)
        yield name, tensor
    stored = stored_tensors(source.weights)
    if not written <= stored.keys():
        return  # they are named otherwise, and a stale weight could pass for an unloaded one
    tied = tuple(
        f"{name.rpartition('.')[2]}.weight"
        for name, layer in model.named_modules()
        if layer in vocabulary_layers(model)
    )
    first_parts = {name.partition(".")[0] for name in written}
    for name in sorted(stored.keys() - written):
        is_unloaded = name.partition(".")[0] not in first_parts or _matches(name, ignored_key_patterns(model))
        if is_unloaded and not name.endswith((*tied, *_DERIVED)):
            yield name, stored[name]()


def ignored_key_patterns(model: nn.Module) -> Collection[str]:
    """Only a private attribute says which of a checkpoint's tensors a class skips on purpose."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def save_tensors(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    """With the permissions of any new file. safetensors alone would let only the owner read it."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, metadata or {"format": "pt"})
    file.chmod(mode)


def save_weights(stream: Stream, folder: Path, metadata: dict[str, str] | None = None) -> None:
    """Laid out as transformers does it: one file, or several with an index."""
    parts: dict[Path, list[str]] = {}
    total = 0
    for shard in _shards(stream):
        part = folder / f"part-{len(parts)}"
        save_tensors(shard, part, metadata)
        parts[part] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(parts) == 1:
        next(iter(parts)).rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, (part, names) in enumerate(parts.items(), start=1):
        file = part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        places |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(stream: Stream) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in stream:
        shard[name] = tensor
        size += tensor.nbytes
        if size >= FILE_BYTES:
            yield shard
            shard = {}
            size = 0
    if shard:
        yield shard
