"""A plan and its advice, for people and as JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dsrlhf.config.stages import StageSettings
from dsrlhf.models.role import USABLE
from dsrlhf.planning.advice import Advice
from dsrlhf.planning.estimate import GIB, Plan
from dsrlhf.planning.planners import UNTRAINED


def as_json(settings: StageSettings, found: Plan, advice: Advice | None) -> str:
    record: dict[str, Any] = {"stage": settings.command, "gpus": found.machine.ranks, "fits": found.fits}
    record |= {name: getattr(found, name) for name in ("phases", "at_rest", "host", "vllm_need", "obstacles")}
    record |= {"updates": {role: update._asdict() for role, update in found.updates.items()}, "slots": found.slots}
    return json.dumps(record | {"advice": advice and {"gpus": advice.plan.machine.ranks, "settings": advice.changes}})


def as_text(settings: StageSettings, found: Plan, advice: Advice | None, prefix: str) -> Iterator[str]:
    def gib(amount: float) -> str:
        return f"{amount / GIB:.1f} GiB"

    machine, rank = found.machine, settings.model.lora_rank
    method = f"LoRA rank {rank}" if rank else "full fine-tuning"
    method += " on a 4-bit base" * bool(settings.model.quantization)
    yield f"{settings.command}: {settings.model.path}, {method}, sequences of up to {settings.data.max_length} tokens"
    yield f"  On each of {machine.ranks} GPU(s) of {gib(machine.memory)}, of which tensors may take {USABLE:.0%}:"
    for phase, peak in found.phases.items():
        line = f"    {phase:<10}{gib(peak):>11}" + ("  too much" if peak > machine.memory * USABLE else "")
        if phase == "generate" and found.vllm_need:
            short = "too little, as it" if found.vllm_need > found.vllm_share else "and it"
            line += f"  (vLLM's share is {gib(found.vllm_share)}, {short} needs {gib(found.vllm_need)})"
        yield line
    yield f"  Held throughout: {', '.join(f'{role} {gib(amount)}' for role, amount in found.at_rest.items())}."
    for role, (tokens, recomputed, blocks) in found.updates.items():
        yield f"  The {role} trains on {tokens} tokens at a time, and recomputes {recomputed} of {blocks} blocks."
    if found.slots:
        yield f"  The built-in sampler decodes {found.slots} responses at once."
    if found.host:
        yield f"  In host memory: {gib(found.host)} for each GPU."
    if UNTRAINED in settings.model_paths().values():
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
