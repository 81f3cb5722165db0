"""The settings that a run folder holds, and which folder a command resumes from."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dsrlhf.config.syntax import Flat, read_yaml
from dsrlhf.user_code import names_a_function

AS_WRITTEN = ".dsrlhf-settings.yaml"  # a copy of config.yaml, since a user may edit that one and run it
AT_CHECKPOINT = ".dsrlhf-checkpoint-settings.yaml"  # the settings before a resume, until that saves a checkpoint
GIVEN_KEYS = "given_keys"  # in those two files: the keys that the command gave
FUNCTION_CHOICES = ("algorithm.adv_estimator", "actor.loss_mode")  # a built-in one's name, or FILE.py:NAME

# The migration: what a run did before each of these keys existed. A new key belongs here if its default does
# something else. A default that merely changes does not, as a run has stored its own value.
BEFORE_THE_KEY_EXISTED: Flat = {
    "model.train_token_rows": False,
    "model.lora_experts": False,
    "model.language_model_only": True,
    "model.train_vision": False,
    "engine.fused_layers": False,
    "algorithm.kl_sample_size": 0,
    "rollout.routing_replay": False,
    "rollout.weight_sync": "files",
}


def settings_file(folder: Path) -> Path:
    return folder / (AS_WRITTEN if (folder / AS_WRITTEN).exists() else "config.yaml")


def trained_settings_file(folder: Path) -> Path:
    """A resume that was refused, or failed before it saved, must not pass its settings on to the next."""
    if (folder / AT_CHECKPOINT).exists() and not is_finished(folder):
        return folder / AT_CHECKPOINT
    return settings_file(folder)


def read_stored(file: Path, known: Collection[str]) -> Flat:
    """A run's settings, migrated to the `known` keys. The user's functions are left out, as resolving imports them."""
    stored = read_yaml(file)
    stored.pop(GIVEN_KEYS, None)
    for key in FUNCTION_CHOICES:
        if names_a_function(str(stored.get(key))):
            del stored[key]
    return {key: value for key, value in BEFORE_THE_KEY_EXISTED.items() if key in known} | stored


def given_keys(file: Path) -> list[str]:
    """Earlier releases recorded none, so each of their values may have been a default."""
    return read_yaml(file).get(GIVEN_KEYS) or []


def run_to_resume(stage: str, output_dir: Path, resume_from_path: str | None) -> Path | None:
    """The folder of the run that a command goes on with, if that has trained a step."""
    has_own_run = _has_trained(output_dir, stage)
    if not resume_from_path:
        return output_dir if has_own_run else None
    checkpoint = Path(resume_from_path).expanduser()
    if has_own_run:
        is_own = len(checkpoint.parts) == 1 and not checkpoint.exists()
        is_copied_in = read_yaml(settings_file(output_dir)).get("trainer.resume_from_path") == str(resume_from_path)
        if is_own or is_copied_in:
            return output_dir
    holder = checkpoint.resolve().parent
    return holder.parent if holder.name == "checkpoints" and _has_trained(holder.parent, stage) else None


def is_finished(folder: Path) -> bool:
    return _status(folder).get("state") == "finished"


def _has_trained(folder: Path, stage: str) -> bool:
    status = _status(folder)
    if status.get("stage") != stage or not status.get("step") or not settings_file(folder).exists():
        return False
    # Without a checkpoint after step 0, an unfinished run starts over.
    return is_finished(folder) or any(folder.glob("checkpoints/global_step_[1-9]*"))


def _status(folder: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged, which the run reports as it starts."""
    try:
        status = json.loads((folder / "status.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return status if isinstance(status, dict) else {}
