"""The fused layers against transformers' own, under torch.compile on the CPU."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.models import fused_layers
from dsrlhf.models.fused_layers import FusedLayers
from dsrlhf.models.network import ForwardPath
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from tests.helpers import compiling, layouts, plain, running, tiny

CPU = torch.device("cpu")
FUSED = {"engine.fused_layers": True}


def fused_policy(family, folder, dtype=torch.float32):
    path = tiny.save_model(folder / family, family)
    model = plain.load(path)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # a new model's are all alike
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(path)
    policy = Policy(ModelSource("model.path", path), dtype)
    layers = FusedLayers(policy.model, CPU, dtype)
    layers.install()
    return policy, layers, model


def unfused(layers):
    return {type(module).__name__ for module, reason in layers.reasons.items() if reason}


def assert_same_gradients(policy, model, path, lengths, tolerance):
    sequences = [Sequence.of(range(9, 9 + length), [True] * length) for length in lengths]
    policy.use(path)
    found = policy.log_probs(PackedBatch.pack(sequences, range(len(lengths)), CPU)).log_probs
    rows = [torch.tensor(tokens.ids).long() for tokens in sequences]
    wanted = torch.cat([model(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]] for ids in rows])
    assert torch.dist(found, wanted) < tolerance * wanted.norm()
    ours = torch.autograd.grad(found.sum(), list(policy.model.parameters()))
    theirs = torch.autograd.grad(wanted.sum(), list(model.parameters()))
    for one, other in zip(ours, theirs, strict=True):
        assert torch.dist(one.float(), other) <= tolerance * other.norm() + 1e-5


@pytest.mark.parametrize(
    ("family", "fused", "mismatched"),
    [
        ("llama", 9, set()),
        ("qwen3", 13, set()),
        ("gemma3_text", 17, set()),
        ("qwen3_moe", 11, set()),
        ("cohere", 2, {"CohereAttention"}),  # it rotates neighbouring dimensions
        ("gpt2", 0, set()),
    ],
)
def test_values_and_gradients_match_transformers(family, fused, mismatched, tmp_path):
    with compiling.by(None):
        policy, layers, model = fused_policy(family, tmp_path)
        assert (len(layers.forwards), unfused(layers)) == (fused, mismatched)
        for path in (ForwardPath.PACKED, ForwardPath.PADDED):
            assert_same_gradients(policy, model, path, (5, 21), 1e-4)


def test_each_kernel_is_one_graph_for_any_number_of_tokens(tmp_path):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    with compiling.by(counting):
        policy, layers, model = fused_policy("llama", tmp_path)
        assert_same_gradients(policy, model, ForwardPath.PACKED, (7, 12), 1e-4)
        compiled = len(graphs)
        for lengths in ((32,), (4, 44), (3, 5, 90)):  # some are equal to a width
            assert_same_gradients(policy, model, ForwardPath.PACKED, lengths, 1e-4)
    layers.require_compiled()
    assert len(graphs) == compiled == len(fused_layers.KERNELS) + 2  # keys have fewer heads than queries


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [("qwen2", torch.float32, 1e-4), ("gemma2", torch.bfloat16, 0.1)]
)
def test_inductors_kernels_match_transformers(family, dtype, tolerance, tmp_path):
    with compiling.by("inductor"):
        policy, layers, model = fused_policy(family, tmp_path, dtype)
        assert_same_gradients(policy, model, ForwardPath.PACKED, (5, 21), tolerance)
        layers.require_compiled()
        assert not unfused(layers)


@pytest.mark.parametrize(
    ("command", "layout"),
    [
        ("sft", layouts.Layout(1, 0, 64, True, "sharded")),
        ("train-rm", layouts.Layout(1, 4, 64, False, "offload")),
        ("ppo", layouts.Layout(1, 4, 64, "auto")),
    ],
    ids=str,
)
@pytest.mark.sweep(2)
def test_a_fused_run_matches_plain_pytorch(command, layout, files, tmp_path):
    settings = layouts.settings_of(command, layout, files, tmp_path) | FUSED
    with compiling.by(None) as calls:
        assert "runs with packed sequences, fused layers.\n" in running.run(command, settings)
    assert calls["_gate_grads"] > 10
    layouts.assert_matches(
        settings["trainer.output_dir"], layouts.truth(command, files.policy, files.reward, layout.lora)
    )


@pytest.mark.filterwarnings("ignore:Some operations run unfused")
@pytest.mark.parametrize("command", ["sft", "ppo"])
def test_a_missing_compiler_is_said_and_the_run_goes_on(command, sft, ppo):
    """Under ZeRO-3, where it is the last start-up check that fails."""

    def missing(*_):
        raise RuntimeError("no C compiler")

    with compiling.by(missing):
        output = running.run(command, {"sft": sft, "ppo": ppo}[command] | FUSED | {"model.lora_rank": 0})
    assert "packed sequences. No fused layers: torch.compile failed (RuntimeError: no C compiler)." in output


def test_a_layer_that_computes_something_else_is_named_and_left(sft, tmp_path, monkeypatch):
    def clamped(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x).clamp(-7, 7))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamped)
    with compiling.by(None):
        output = running.run("sft", sft | FUSED | {"model.path": tiny.save_model(tmp_path / "model", "llama")})
    assert "fused layers. No fused layers in LlamaMLP: its values or gradients differ" in output


def test_the_whole_model_is_compared_too(sft, out, monkeypatch):
    install = FusedLayers.install

    def spoiled(layers):
        install(layers)
        monkeypatch.setattr(fused_layers, "gated", lambda gate, up, activation: gate * up)

    monkeypatch.setattr(FusedLayers, "install", spoiled)
    with compiling.by(None):
        assert "No fused layers: with fused ones, its hidden states differ by" in running.run("sft", sft | FUSED)
    running.run("sft", sft | {"trainer.output_dir": out / "plain"})
    assert running.results(out) == running.results(out / "plain")
