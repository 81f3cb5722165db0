"""`dsrlhf plan`: each stage's estimate and the advice on it, for people and as JSON."""

import importlib.util
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsrlhf.errors import InputError, printable

if TYPE_CHECKING:
    from dsrlhf.cli.inspection import ImageCount
    from dsrlhf.config.stages import StageSettings
    from dsrlhf.memory.advice import Advice, GpuSplit
    from dsrlhf.memory.estimate import Machine, Plan

_STAGES = {"sft": "sft", "train-rm": "rm", "dpo": "dpo", "kto": "kto", "ppo": "ppo"}
_UNTRAINED = "<reward model>"  # a placeholder of the policy's size, for PPO settings that name no reward
_NAMES_REWARD = re.compile(
    r"reward.*(\.model|\.rule|\.function|\.judge|\.path|\.enable|_manager)$|^(teacher\.model|env\.factory|env\.agent)$"
)


@click.command(
    short_help="Say whether a run fits in GPU memory, and what would make it fit.",
    epilog="\b\nExamples:\n  dsrlhf plan ppo model.path=Qwen/Qwen2.5-7B --gpus 8\n  dsrlhf plan --recipe qwen2.5-72b",
)
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE.yaml", help="A stage's settings as YAML.")
@click.option("--recipe", metavar="NAME_OR_FILE", help="Plan each stage of a recipe.")
@click.option("--gpus", type=click.IntRange(1), help="Over all nodes. Default: what the settings ask for, or 1.")
@click.option("--gpu-memory", type=click.FloatRange(1, 4096), metavar="GIB", help="Default: this machine's, or 80.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON line for each stage, in bytes.")
@click.argument("words", nargs=-1, metavar="[sft|train-rm|dpo|kto|ppo] [KEY=VALUE]...")
def plan(
    config: Path | None,
    recipe: str | None,
    gpus: int | None,
    gpu_memory: float | None,
    as_json: bool,
    words: Sequence[str],
) -> None:
    """Estimate each GPU's memory and traffic in a stage (by default ppo), from the models' configs alone.

    It needs no GPU, no weights and no data. Given local data, it counts the images.
    The exit status is 1 if the run does not fit.
    """
    command = words[0] if words and words[0] in _STAGES else None
    overrides = words[1:] if command else words
    if recipe and config:
        raise InputError("Give --config or --recipe, not both.")

    stages = _of_recipe(recipe, overrides) if recipe else [_of_stage(_STAGES[command or "ppo"], config, overrides)]
    chosen = [settings for settings in stages if command in (None, settings.command)]
    if not chosen:
        raise InputError(f"{recipe} has no {command} stage.")

    from dsrlhf.cli.inspection import count_images
    from dsrlhf.memory.advice import advise, better_layout, divide_gpus, planner_of

    stand_ins, bases = _unwritten_models(stages) if recipe else ({_UNTRAINED: stages[0].model.path}, {})
    all_fit = True
    for settings in chosen:
        planner = planner_of(settings, stand_ins, bases)
        machine = _machine(gpus or settings.trainer.ranks or 1, gpu_memory)
        if settings.trainer.nnodes > 1:
            machine = replace(machine, per_node=settings.trainer.n_gpus_per_node or machine.per_node)
        _, estimate = planner(machine, {})
        advice = None if estimate.fits or estimate.obstacles else advise(planner, machine)
        layout = better_layout(planner, estimate, {}) if estimate.fits else None
        split = divide_gpus(planner, estimate)
        all_fit &= estimate.fits
        prefix = f"{settings.stage}." if recipe else ""
        images = count_images(settings, stand_ins.get(settings.model.path, settings.model.path))
        text = "\n".join(_as_text(settings, estimate, advice or layout, split, images, prefix))
        click.echo(printable(_as_json(settings, estimate, advice or layout, split, images) if as_json else text))
    click.get_current_context().exit(0 if all_fit else 1)


def _of_stage(stage: str, config: Path | None, overrides: Sequence[str]) -> "StageSettings":
    from dsrlhf.config.adapter import settle_adapter
    from dsrlhf.config.loading import build_settings, read_config
    from dsrlhf.config.stages import STAGES
    from dsrlhf.config.syntax import parse_overrides

    kind = STAGES[stage]
    layers = [{"data.train_files": "unread"}, *read_config(kind, config), parse_overrides(overrides)]
    if stage == "ppo" and not any(_NAMES_REWARD.search(key) for flat in layers for key in flat):
        layers.append({"reward.model": _UNTRAINED})
    settings = build_settings(kind, *layers)
    settle_adapter(settings.model, ask_hub=False)
    return settings


def _of_recipe(recipe: str, overrides: Sequence[str]) -> list["StageSettings"]:
    from dsrlhf.config.recipe import load_recipe, recipe_name

    return load_recipe(recipe, Path("outputs", recipe_name(recipe)), overrides).stages


def _unwritten_models(stages: Sequence["StageSettings"]) -> tuple[dict[str, str], dict[str, str]]:
    """By each stage's final/: a model of the same shape, and its base if it trains with LoRA."""
    stand_ins: dict[str, str] = {}
    bases: dict[str, str] = {}
    for settings in stages:
        final = str(settings.output_dir / "final")
        stand_ins[final] = stand_ins.get(settings.model.path, settings.model.path)
        if settings.model.lora_rank:
            bases[final] = settings.model.path
    return stand_ins, bases


def _machine(ranks: int, gib: float | None) -> "Machine":
    import torch

    from dsrlhf.memory.estimate import GIB, Machine

    if gib or not torch.cuda.is_available():
        return Machine(ranks, (gib or 80) * GIB)
    memory = torch.cuda.get_device_properties(0).total_memory
    return Machine(ranks, memory, has_vllm=bool(importlib.util.find_spec("vllm")))


def _as_json(
    settings: "StageSettings",
    plan: "Plan",
    advice: "Advice | None",
    split: "GpuSplit | None",
    images: "ImageCount | None",
) -> str:
    record: dict[str, Any] = {
        "stage": settings.command,
        "gpus": plan.machine.ranks,
        "fits": plan.fits,
        "phases": plan.phases,
        "at_rest": plan.at_rest,
        "host": plan.host,
        "vllm_need": plan.vllm_need,
        "obstacles": plan.obstacles,
        "updates": {role: update._asdict() for role, update in plan.updates.items()},
        "slots": plan.slots,
        "images": images._asdict() if images else None,
        "split": split._asdict() if split else None,
        "sent": plan.traffic.sent,
        "sent_between_nodes": plan.traffic.between_nodes,
        "sent_to_each_server": plan.to_servers,
        "advice": None,
        "layout": None,
    }
    if advice:
        record["layout" if plan.fits else "advice"] = {"gpus": advice.plan.machine.ranks, "settings": advice.changes}
    return json.dumps(record)


def _as_text(
    settings: "StageSettings",
    plan: "Plan",
    advice: "Advice | None",
    split: "GpuSplit | None",
    images: "ImageCount | None",
    prefix: str,
) -> Iterator[str]:
    """`prefix` goes before each advised key: in a recipe, the stage's name."""
    yield _title(settings)
    yield from _memory_lines(plan)
    yield from _traffic_lines(plan)
    if images:
        yield (
            f"  The data's first {images.rows} rows have {images.images} image(s), of {images.mean_tokens:.0f} tokens "
            f"on average. Those of one row take up to {images.most_in_a_row} of its {settings.data.max_length} tokens."
        )
        yield "  The figures above leave out the tower's activations and, under ZeRO-3, a whole copy of a frozen tower."
    if split:
        yield (
            f"  If those are all your GPUs, give {split.trainer_gpus} to the trainer and {split.sampler_gpus} to "
            f"servers. Estimated speed-up over synchronous training: {split.speedup:.1f}x. "
            "Tune the split with timing_s/wait_for_sampler and timing_s/wait_for_trainer."
        )
    elif plan.step_cost and plan.machine.ranks > 1:
        yield "  The trainer and a server do not both fit on these GPUs, so the servers need others."
    if _UNTRAINED in settings.model_paths().values():
        yield "  No reward is set, so this counts a reward model of the policy's size."
    for obstacle in plan.obstacles:
        yield f"  {obstacle} Change it."
    if advice:
        yield from _advice_lines(plan, advice, prefix)
    elif not plan.obstacles:
        yield "  It fits." if plan.fits else "  It does not fit on any number of these GPUs. Lower data.max_length."


def _title(settings: "StageSettings") -> str:
    model = settings.model
    method = f"LoRA rank {model.lora_rank}" if model.lora_rank else "full fine-tuning"
    if model.quantization:
        method += " on a 4-bit base"
    return f"{settings.command}: {model.path}, {method}, sequences of up to {settings.data.max_length} tokens"


def _memory_lines(plan: "Plan") -> Iterator[str]:
    machine = plan.machine
    usable = machine.usable_memory / machine.memory
    yield f"  On each of {machine.ranks} GPU(s) of {_gib(machine.memory)}, of which tensors may take {usable:.0%}:"
    for phase, peak in plan.phases.items():
        line = f"    {phase:<10}{_gib(peak):>11}"
        if peak > machine.usable_memory:
            line += "  too much"
        if phase == "generate" and plan.vllm_need:
            link = "too little, as it" if plan.vllm_need > plan.vllm_share else "and it"
            line += f"  (vLLM's share is {_gib(plan.vllm_share)}, {link} needs {_gib(plan.vllm_need)})"
        yield line
    resident = ", ".join(f"{role} {_gib(size)}" for role, size in plan.at_rest.items())
    yield f"  Resident in every phase: {resident}."
    for role, (tokens, recomputed, blocks) in plan.updates.items():
        yield f"  The {role} trains on {tokens} tokens at a time, and recomputes {recomputed} of {blocks} blocks."
    if plan.slots:
        yield f"  The built-in sampler decodes {plan.slots} responses at once."
    if plan.host:
        yield f"  In host memory: {_gib(plan.host)} for each GPU."


def _traffic_lines(plan: "Plan") -> Iterator[str]:
    if plan.traffic.sent:
        parts = ", ".join(f"{kind} {_gib(size)}" for kind, size in plan.traffic.sent.items())
        yield f"  In a step each GPU sends {_sent(plan)}: {parts}."
    if plan.to_servers:
        yield f"  Each server gets {_gib(plan.to_servers)} in a step, from rank 0."


def _sent(plan: "Plan") -> str:
    between = plan.traffic.between_nodes
    return _gib(plan.traffic.total) + (f" ({_gib(between)} to other nodes)" if between else "")


def _advice_lines(plan: "Plan", advice: "Advice", prefix: str) -> Iterator[str]:
    ranks = advice.plan.machine.ranks
    more_gpus = f" on {ranks} GPUs" if ranks > plan.machine.ranks else ""
    peak = _gib(max(advice.plan.phases.values()))
    host = f", and {_gib(advice.plan.host)} of host memory for each GPU" if advice.plan.host else ""
    if plan.fits:
        yield f"  It fits. Another layout would be faster, sending {_sent(advice.plan)}, with a peak of {peak}:"
    else:
        yield f"  It does not fit. It would{more_gpus}, with a peak of {peak}{host}:"
    overrides = " ".join(f"{prefix}{key}={_as_override(value)}" for key, value in advice.changes.items())
    yield f"    {overrides or '(the same settings)'}"


def _as_override(value: object) -> str:
    """Without quotes or spaces, so that it can be pasted as one word."""
    return re.sub('[" ]', "", json.dumps(value))


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
