"""From a command line or a recipe to each stage's settings, and a planner that can try changes to them."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dsrlhf.config.adapter import settle_adapter
from dsrlhf.config.loading import build_settings, flatten, read_config
from dsrlhf.config.recipe import load_recipe, recipe_name
from dsrlhf.config.stages import STAGES, StageSettings
from dsrlhf.config.syntax import Flat, parse_overrides
from dsrlhf.planning.advice import Planner
from dsrlhf.planning.estimate import Machine, Plan, estimate

UNTRAINED = "<reward model>"  # stands in where none is named
_NAMES_REWARD = re.compile(r"reward.*(\.model|\.rule|\.function|\.judge|\.path|\.enable|_manager)$")


def of_stage(stage: str, config: Path | None, overrides: Sequence[str]) -> tuple[StageSettings, Planner]:
    kind = STAGES[stage]
    layers = [{"data.train_files": "unread"}, *read_config(kind, config), parse_overrides(overrides)]
    if stage == "ppo" and not any(_NAMES_REWARD.search(key) for flat in layers for key in flat):
        layers.append({"reward.model": UNTRAINED})
    settings = build_settings(kind, *layers)
    settle_adapter(settings.model, ask_hub=False)
    return settings, partial(_plan, kind, flatten(settings, given_only=True), {UNTRAINED: settings.model.path}, {})


def of_recipe(recipe: str, overrides: Sequence[str]) -> list[tuple[StageSettings, Planner]]:
    stages, stand_ins = load_recipe(recipe, Path("outputs", recipe_name(recipe)), overrides), dict[str, str]()
    for settings in stages:
        stand_ins[str(settings.output_dir / "final")] = stand_ins.get(settings.model.path, settings.model.path)
    bases = {str(stage.output_dir / "final"): stage.model.path for stage in stages if stage.model.lora_rank}
    return [(stage, partial(_plan, type(stage), flatten(stage, given_only=True), stand_ins, bases)) for stage in stages]


def _plan(
    kind: type[StageSettings],
    flat: Flat,
    stand_ins: dict[str, str],
    bases: dict[str, str],
    machine: Machine,
    changes: Flat,
) -> tuple[StageSettings, Plan]:
    ranks = {"trainer.n_gpus_per_node": machine.ranks, "trainer.nnodes": 1, "trainer.hostfile": None}
    settings = build_settings(kind, flat | changes | ranks)
    return settings, estimate(settings, machine, stand_ins, bases)
