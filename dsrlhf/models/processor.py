"""A model's processor, which turns an image into tokens and pixels: loading it, and saving it with an export."""

import copy
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from transformers.utils import cached_file

from dsrlhf.config.model import PROCESSOR_KWARGS
from dsrlhf.data.image_tokens import ImageFormat
from dsrlhf.errors import InputError, did_you_mean

_OWN, _OF_IMAGES, _OF_VIDEOS = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_PLACEHOLDERS = [f"{kind}_token_{ending}" for kind in ("image", "video", "audio") for ending in ("id", "index")]

Files = dict[str, dict[str, Any]]  # by name


def processor_files(*folders: str) -> Files:
    """Those of the first of these models that has any."""
    for folder in folders:
        files = {}
        for name in (_OWN, _OF_IMAGES, _OF_VIDEOS):
            with suppress(OSError):  # few have them all
                file = cached_file(folder, name)
                try:
                    files[name] = dict(json.loads(Path(file).read_bytes()))
                except (ValueError, TypeError):
                    raise InputError(f"{file} is damaged. Copy it again.") from None
        if files:
            return files
    return {}


def save_processor(files: Files, folder: Path) -> None:
    for name, entries in files.items():
        (folder / name).write_text(json.dumps(entries, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def changed(files: Files, config: Any, changes: Mapping[str, Any]) -> Files:
    """With the user's settings, each where the processor reads it."""
    files = copy.deepcopy(files)
    own = files.setdefault(_OWN, {})
    of_images = own.get("image_processor") or files.setdefault(_OF_IMAGES, {})
    image_processor = _image_processor(files, config)
    takes = _plain_arguments(_class_of(files, config))
    takes_for_images = {*getattr(image_processor.valid_kwargs, "__annotations__", ()), *of_images}
    for name, value in changes.items():
        if name not in takes | takes_for_images:
            hint = did_you_mean(name, takes | takes_for_images)
            raise InputError(f"{PROCESSOR_KWARGS}.{name}: the model's processor has no such setting.{hint}")
        if name in takes:
            own[name] = value
        if name in takes_for_images:
            stored = of_images.get(name)
            of_images[name] = stored | value if isinstance(stored, dict) and isinstance(value, dict) else value
    # Qwen's have two spellings of their limits, and programs differ in which they prefer.
    for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if name in changes and edge in (of_images.get("size") or {}):
            of_images["size"][edge] = changes[name]
        elif name in of_images and edge in (changes.get("size") or {}):
            of_images[name] = changes["size"][edge]
    return {name: entries for name, entries in files.items() if entries}


def load_format(files: Files, config: Any, tokenizer: Any) -> ImageFormat:
    """Without the parts for video and sound, some of which need packages that nothing else here does."""
    kind = _class_of(files, config)
    for_images = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(kind.get_attributes())
    parts |= {
        "image_processor": _image_processor(files, config),
        "tokenizer": copy.deepcopy(tokenizer),
    }  # it adds tokens
    settings = {name: value for name, value in files.get(_OWN, {}).items() if name in _plain_arguments(kind)}
    processor = for_images(**parts, **settings)
    if str(getattr(processor, "image_token", None)) not in tokenizer.get_vocab():
        raise ValueError("it has no token for an image")
    named = (getattr(config, name, None) for name in _PLACEHOLDERS)
    identity = json.dumps([files, type(processor.image_processor).__name__], sort_keys=True)
    return ImageFormat(processor, [token for token in named if isinstance(token, int) and token >= 0], identity)


def _class_of(files: Files, config: Any) -> Any:
    names = (entries.get("processor_class") for entries in files.values())
    name = next(filter(None, names), None)
    return getattr(transformers, name) if name else transformers.PROCESSOR_MAPPING[type(config)]


def _plain_arguments(kind: Any) -> set[str]:
    names = set(inspect.signature(kind.__init__).parameters)
    return names - {"self", "kwargs", "chat_template", *kind.get_attributes()}


def _image_processor(files: Files, config: Any) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor  # which needs no torchvision

    with TemporaryDirectory(prefix="dsrlhf-") as folder:
        save_processor({name: entries for name, entries in files.items() if entries}, Path(folder))
        return AutoImageProcessor.from_pretrained(folder, config=config, trust_remote_code=False)
