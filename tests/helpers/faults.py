"""Real failures at chosen moments, planted from outside the package. Each is a context manager."""

import json
import os
import signal
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from dsrlhf.engine.engine import Engine
from dsrlhf.engine.world import World
from dsrlhf.models import attention, fused_layers, weight_files
from dsrlhf.models.source import ModelSource
from dsrlhf.rl.update import Actor
from dsrlhf.run import checkpoints
from dsrlhf.run.run import Run
from dsrlhf.sampling.builtin import BuiltinSampler
from dsrlhf.sampling.continuous_batch import Slots
from dsrlhf.sampling.decoders import CudaGraph, PackedDecoder
from dsrlhf.sampling.generator import Generator
from dsrlhf.sampling.weight_sync import WeightSync


def this_rank():
    return int(os.environ.get("RANK", 0))


@contextmanager
def after_step(step, action):
    original = Run.end_step

    def end_step(run, number, *args, **kwargs):
        original(run, number, *args, **kwargs)
        if number == step:
            action()

    with patch.object(Run, "end_step", end_step):
        yield


def signal_after(step, name="SIGTERM", ranks=(0,)):
    return after_step(step, lambda: this_rank() in ranks and os.kill(os.getpid(), signal.Signals[name]))


def shifted_log_probs(by):
    """The sampler reports each log-prob off by that much."""
    answers = BuiltinSampler._answers

    def shifted(*args):
        return ((n, replace(c, log_probs=[value + by for value in c.log_probs])) for n, c in answers(*args))

    return patch.object(BuiltinSampler, "_answers", shifted)


@contextmanager
def replies_from(generate):
    """`generate(generator, requests)` gives the completions, in place of any sampler."""
    with patch.object(Generator, "generate", generate), patch.object(BuiltinSampler, "admits_requests", False):
        yield


@contextmanager
def computed_tokens():
    """No fault: yields, for each micro-batch, its kind of pass and how many tokens went through the first MLP."""
    original, passes = Engine.__init__, []

    def init(engine, *args):
        original(engine, *args)

        def note(module, inputs):
            passes.append(("update" if torch.is_grad_enabled() else "forward", inputs[0].shape[:-1].numel()))

        next(iter(engine.network.blocks.values())).mlp.register_forward_pre_hook(note)

    with patch.object(Engine, "__init__", init):
        yield passes


def rounding_in_inference():
    """As if each result were rounded in its own way, which it is on some processors."""
    infer = Engine.infer
    generator = torch.Generator().manual_seed(0)

    def rounded(*args, **kwargs):
        table = infer(*args, **kwargs)
        return table * (1 + 1e-6 * torch.randn(table.shape, generator=generator))

    return patch.object(Engine, "infer", rounded)


class Crash(BaseException):
    """Like a kill, it gets past every `except Exception`."""


def crash():
    raise Crash


@contextmanager
def between_roles(step, action):
    """While that step's checkpoint has the actor's files and not yet the critic's."""
    original = checkpoints.save_state

    def save_state(engine, folder):
        if folder.name == "critic" and f"_{step}." in folder.parent.name:
            assert list(folder.parent.glob("actor/*.safetensors"))
            action()
        return original(engine, folder)

    with patch.object(checkpoints, "save_state", save_state):
        yield


@contextmanager
def nan_loss(updates, ruin=False):
    """In those updates, counted from 1 over all engines. With `ruin` the model's own weights turn to NaN instead."""
    original, calls = Engine.update, count(1)

    def update(engine, batch, loss_fn, *args, **kwargs):
        if next(calls) not in updates:
            return original(engine, batch, loss_fn, *args, **kwargs)
        if ruin:
            for parameter in engine.network.model.parameters():
                if parameter.requires_grad:
                    getattr(parameter, "ds_tensor", parameter).data.fill_(torch.nan)
            return original(engine, batch, loss_fn, *args, **kwargs)

        def spoiled(packed):
            output = loss_fn(packed)
            return output._replace(losses=output.losses * torch.nan)

        return original(engine, batch, spoiled, *args, **kwargs)

    with patch.object(Engine, "update", update):
        yield


def exhaust_memory(device="cpu"):
    torch.empty(2**50, dtype=torch.uint8, device=device)


@contextmanager
def small_memory(tokens, where="forward", spare=0, ranks=None):
    """The allocator refuses while a model's first or last MLP works on more tokens than that, after `spare` times.

    `where` is "forward" or "backward" in training, or "infer". Either way, other blocks have had their turn by then.
    """
    original, seen = Engine.__init__, count()

    def strike(tensor):
        if tensor.shape[:-1].numel() > tokens and (ranks is None or this_rank() in ranks) and next(seen) >= spare:
            exhaust_memory(tensor.device)

    def hook(module, inputs, output):
        if where == "backward" and output.requires_grad:
            output.register_hook(strike)
        elif where == ("forward" if torch.is_grad_enabled() else "infer"):
            strike(output)

    def init(engine, *args):
        original(engine, *args)
        list(engine.network.blocks.values())[0 if where == "backward" else -1].mlp.register_forward_hook(hook)

    with patch.object(Engine, "__init__", init):
        yield


def host_tensor_in_a_layer():
    norm = fused_layers.rms_norm
    return patch.object(fused_layers, "rms_norm", lambda x, weight, *a, **k: norm(x, weight.cpu(), *a, **k))


def host_tensor_in_a_collective():
    gather = World.gather_rows
    return patch.object(World, "gather_rows", lambda world, *args: gather(replace(world, device="cpu"), *args))


def wait_in_a_graph():
    sample = Slots.sample

    def sample_and_look(slots, *args, **kwargs):
        sample(slots, *args, **kwargs)
        slots.active.any().item()

    return patch.object(Slots, "sample", sample_and_look)


@contextmanager
def tokens_frozen_in_a_graph():
    """Each replay reads the tokens that the step before the capture has sampled."""
    step, capture, frozen = PackedDecoder.step, CudaGraph._capture, {}

    def noting(decoder, tokens, *args):
        is_capturing = torch.cuda.is_current_stream_capturing()
        frozen["live"] = tokens
        return step(decoder, frozen["copy"] if is_capturing else tokens, *args)

    def copying(graph):
        frozen["copy"] = frozen["live"].clone()
        capture(graph)

    with patch.object(PackedDecoder, "step", noting), patch.object(CudaGraph, "_capture", copying):
        yield


def every_rank_on_the_first_gpu():
    return patch.object(torch.cuda, "set_device")


def fp32_into_flash():
    flash = attention.flash_attention
    return patch.object(attention, "flash_attention", lambda *states, **k: flash(*(s.float() for s in states), **k))


@contextmanager
def stale_weights(part="", ranks=None):
    """Every sync delivers the first one's tensors, for the names that hold `part`."""
    original, first = WeightSync._tensors, {}

    def tensors(sync):
        return ((name, first.setdefault(name, t.clone()) if part in name else t) for name, t in original(sync))

    with patch.object(WeightSync, "_tensors", tensors) if ranks is None or this_rank() in ranks else nullcontext():
        yield


@contextmanager
def experiences():
    """No fault: yields a list of what each of the actor's updates learns from."""
    seen, update = [], Actor.update
    with patch.object(Actor, "update", lambda actor, found, *rest: seen.append(found) or update(actor, found, *rest)):
        yield seen


def kept_prefix_cache():
    return patch("vllm.LLM.reset_prefix_cache", return_value=True)


@contextmanager
def discarding_sleep(level=None):
    """On a CPU, sleep keeps the weights. This wipes them at level 2, as a GPU does. `level` overrules the one asked."""
    from vllm import LLM

    original = LLM.sleep

    def sleep(llm, asked):
        if (level or asked) == 2:
            llm.apply_model(lambda model: [parameter.data.zero_().shape for parameter in model.parameters()])
        original(llm, level or asked)

    with patch.object(LLM, "sleep", sleep):
        yield


@contextmanager
def repacked_experts():
    """The cure for a fault of vLLM's CPU build."""
    from vllm import LLM

    from tests.vllm.gloo import repack_experts

    original = LLM.reset_prefix_cache
    with patch.object(LLM, "reset_prefix_cache", lambda llm: llm.apply_model(repack_experts) and original(llm)):
        yield


def no_weights():
    return patch.object(ModelSource, "load", side_effect=AssertionError("weights were loaded"))


@contextmanager
def noting_reads(file):
    """Which tensors this rank reads from a checkpoint, and how many weights of blocks it holds unsharded at once."""
    noted, opened, set_parameter = (
        {"read": [], "most_unsharded": 0},
        weight_files.safe_open,
        torch.nn.Module.__setattr__,
    )
    loaded = []

    class Slice:
        def __init__(self, name, stored):
            self.name, self.stored, self.get_shape, self.get_dtype = name, stored, stored.get_shape, stored.get_dtype

        def __getitem__(self, part):
            noted["read"].append(self.name)
            return self.stored[part]

    def safe_open(*args, **options):
        real = opened(*args, **options)
        return SimpleNamespace(keys=real.keys, get_slice=lambda name: Slice(name, real.get_slice(name)))

    def setattr_(module, name, value):
        if noted["read"] and isinstance(value, torch.nn.Parameter) and value.ndim == 3:
            loaded.append(value)
            noted["most_unsharded"] = max(noted["most_unsharded"], len({id(each) for each in loaded if each.numel()}))
        set_parameter(module, name, value)

    with patch.object(weight_files, "safe_open", safe_open), patch.object(torch.nn.Module, "__setattr__", setattr_):
        yield
    Path(f"{file}-{this_rank()}.json").write_text(json.dumps(noted))


@contextmanager
def gloo_for_nccl():
    from tests.vllm import gloo

    with gloo.in_place_of_nccl(), no_weight_files():
        yield


def no_weight_files():
    return patch.object(WeightSync, "_write", side_effect=AssertionError("weights were written for the sampler"))
