"""Whether a setting names a model, as far as its files show without torch or the network."""

import re
from pathlib import Path

from dsrlhf.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def is_hub_name(path: str) -> bool:
    return bool(_HUB_NAME.fullmatch(path))


def check_model_folder(key: str, path: str, config_will_do: bool = False) -> None:
    folder = Path(path)
    if config_will_do and path.endswith(".json"):
        if not folder.is_file():
            raise InputError(f"{key}: there is no file {path}. The current folder is {Path.cwd()}.")
        return
    if (folder / "config.json").is_file():
        if config_will_do and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
            raise InputError(f"{key}={path} has no weights. To start from random ones, name {folder / 'config.json'}.")
        return
    if (folder / "final").is_dir():
        raise InputError(f"{key}={path} is a run folder. Its model is {folder / 'final'}.")
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{key}={path} is only an adapter. Merge it with: dsrlhf export {path} --out DIR")
    if folder.exists():
        raise InputError(f"{key}={path} has no config.json. Name a Hugging Face model folder.")
    if not is_hub_name(path):
        raise InputError(f"{key}: there is no folder {path}. The current folder is {Path.cwd()}.")
