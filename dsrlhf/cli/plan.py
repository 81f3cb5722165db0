"""`dsrlhf plan`."""

import importlib.util
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsrlhf.errors import InputError

if TYPE_CHECKING:
    from dsrlhf.config.loading import Flat
    from dsrlhf.config.stages import StageSettings
    from dsrlhf.planning.advice import Advice, Planner
    from dsrlhf.planning.estimate import Machine, Plan

_STAGES = {"sft": "sft", "train-rm": "rm", "dpo": "dpo", "ppo": "ppo"}
_UNTRAINED = "<reward model>"
_NAMES_REWARD = re.compile(r"reward.*(\.model|\.rule|\.function|\.judge|\.path|\.enable|_manager)$")


@click.command(
    short_help="Say whether a run fits in GPU memory, and what would make it fit.",
    epilog="\b\nExamples:\n  dsrlhf plan ppo model.path=Qwen/Qwen2.5-7B --gpus 8\n  dsrlhf plan --recipe qwen2.5-72b",
)
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE.yaml", help="A stage's settings as YAML.")
@click.option("--recipe", metavar="NAME_OR_FILE", help="Plan each stage of a recipe.")
@click.option("--gpus", type=click.IntRange(1), help="Over all nodes. Default: what the settings ask for, or 1.")
@click.option("--gpu-memory", type=click.FloatRange(1, 4096), metavar="GIB", help="Default: this machine's, or 80.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON line for each stage, in bytes.")
@click.argument("words", nargs=-1, metavar="[sft|train-rm|dpo|ppo] [KEY=VALUE]...")
def plan(
    config: Path | None,
    recipe: str | None,
    gpus: int | None,
    gpu_memory: float | None,
    as_json: bool,
    words: Sequence[str],
) -> None:
    """Estimate the memory per GPU in each phase of a stage (by default ppo), from the models' configs alone.

    It needs no GPU, no weights and no data. The exit status is 1 if the run does not fit.
    """
    command, overrides = (words[0], words[1:]) if words and words[0] in _STAGES else (None, words)
    if recipe and config:
        raise InputError("Give --config or --recipe, not both.")
    stages = _of_recipe(recipe, overrides) if recipe else [_of_stage(_STAGES[command or "ppo"], config, overrides)]
    if not (stages := [(settings, planner) for settings, planner in stages if command in (None, settings.command)]):
        raise InputError(f"{recipe} has no {command} stage.")

    from dsrlhf.planning.advice import advise
    from dsrlhf.runs.console import printable

    all_fit = True
    for settings, planner in stages:
        machine = _machine(gpus or settings.trainer.ranks or 1, gpu_memory)
        found = planner(machine, {})[1]
        advice = None if found.fits or found.obstacles else advise(planner, machine)
        all_fit &= found.fits
        prefix = f"{settings.stage}." if recipe else ""
        lines = [_as_json(settings, found, advice)] if as_json else _as_text(settings, found, advice, prefix)
        click.echo(printable("\n".join(lines)))
    click.get_current_context().exit(not all_fit)


def _of_stage(stage: str, config: Path | None, overrides: Sequence[str]) -> tuple["StageSettings", "Planner"]:
    from dsrlhf.config.loading import build_settings, flatten, parse_overrides, read_config
    from dsrlhf.config.stages import STAGES

    kind = STAGES[stage]
    layers = [{"data.train_files": "unread"}, *read_config(kind, config), parse_overrides(overrides)]
    if stage == "ppo" and not any(_NAMES_REWARD.search(key) for flat in layers for key in flat):
        layers.append({"reward.model": _UNTRAINED})
    settings = build_settings(kind, *layers)
    return settings, partial(_plan, kind, flatten(settings, given_only=True), {_UNTRAINED: settings.model.path}, {})


def _of_recipe(recipe: str, overrides: Sequence[str]) -> list[tuple["StageSettings", "Planner"]]:
    from dsrlhf.config.loading import flatten
    from dsrlhf.config.recipe import load_recipe, recipe_name

    stages, stand_ins = load_recipe(recipe, Path("outputs", recipe_name(recipe)), overrides), dict[str, str]()
    for settings in stages:
        stand_ins[str(settings.output_dir / "final")] = stand_ins.get(settings.model.path, settings.model.path)
    bases = {str(stage.output_dir / "final"): stage.model.path for stage in stages if stage.model.lora_rank}
    return [(stage, partial(_plan, type(stage), flatten(stage, given_only=True), stand_ins, bases)) for stage in stages]


def _plan(
    kind: type["StageSettings"],
    flat: "Flat",
    stand_ins: dict[str, str],
    bases: dict[str, str],
    machine: "Machine",
    changes: "Flat",
) -> tuple["StageSettings", "Plan"]:
    from dsrlhf.config.loading import build_settings
    from dsrlhf.planning.estimate import estimate

    ranks = {"trainer.n_gpus_per_node": machine.ranks, "trainer.nnodes": 1, "trainer.hostfile": None}
    settings = build_settings(kind, flat | changes | ranks)
    return settings, estimate(settings, machine, stand_ins, bases)


def _machine(ranks: int, gib: float | None) -> "Machine":
    import torch

    from dsrlhf.planning.estimate import GIB, Machine

    if gib or not torch.cuda.is_available():
        return Machine(ranks, (gib or 80) * GIB)
    return Machine(
        ranks, torch.cuda.get_device_properties(0).total_memory, has_vllm=bool(importlib.util.find_spec("vllm"))
    )


def _as_json(settings: "StageSettings", found: "Plan", advice: "Advice | None") -> str:
    record: dict[str, Any] = {"stage": settings.command, "gpus": found.machine.ranks, "fits": found.fits}
    record |= {name: getattr(found, name) for name in ("phases", "at_rest", "host", "vllm_need", "obstacles")}
    return json.dumps(record | {"advice": advice and {"gpus": advice.plan.machine.ranks, "settings": advice.changes}})


def _as_text(settings: "StageSettings", found: "Plan", advice: "Advice | None", prefix: str) -> Iterator[str]:
    from dsrlhf.planning.estimate import GIB, USABLE

    def gib(amount: float) -> str:
        return f"{amount / GIB:.1f} GiB"

    machine, rank = found.machine, settings.model.lora_rank
    method = f"LoRA rank {rank}" if rank else "full fine-tuning"
    yield f"{settings.command}: {settings.model.path}, {method}, sequences of up to {settings.data.max_length} tokens"
    yield f"  On each of {machine.ranks} GPU(s) of {gib(machine.memory)}, of which tensors may take {USABLE:.0%}:"
    for phase, peak in found.phases.items():
        line = f"    {phase:<10}{gib(peak):>11}" + ("  too much" if peak > machine.memory * USABLE else "")
        if phase == "generate" and found.vllm_need:
            short = "too little, as it" if found.vllm_need > found.vllm_share else "and it"
            line += f"  (vLLM's share is {gib(found.vllm_share)}, {short} needs {gib(found.vllm_need)})"
        yield line
    yield f"  Held throughout: {', '.join(f'{role} {gib(amount)}' for role, amount in found.at_rest.items())}."
    if found.host:
        yield f"  In host memory: {gib(found.host)} for each GPU."
    if _UNTRAINED in settings.model_paths().values():
        yield "  No reward is set, so this counts a reward model of the policy's size."
    yield from (f"  {obstacle} Change it." for obstacle in found.obstacles)
    if advice:
        shown = {key: re.sub('[" ]', "", json.dumps(value)) for key, value in advice.changes.items()}
        words = " ".join(f"{prefix}{key}={value}" for key, value in shown.items())
        ranks = advice.plan.machine.ranks
        more = f" on {ranks} GPUs" if ranks > machine.ranks else ""
        host = f", and {gib(advice.plan.host)} of host memory for each GPU" if advice.plan.host else ""
        yield f"  It does not fit. It would{more}, with a peak of {gib(max(advice.plan.phases.values()))}{host}:"
        yield f"    {words or '(the same settings)'}"
    elif not found.obstacles:
        yield "  It fits." if found.fits else "  It does not fit on any number of these GPUs. Lower data.max_length."
