"""What only a GPU runs: flash attention, CUDA graphs, compiled log-probs, and bf16 as the default."""

from unittest.mock import patch

import pytest
import torch

from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.models.attention import Window, packed_attention
from dsrlhf.models.log_probs import HeadQuery, chunked_log_probs
from dsrlhf.rollout import continuous_batch
from dsrlhf.rollout.builtin import BuiltinSampler, DecodeMode
from tests.helpers import plain, running, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_matches_the_cpu_path(window):
    torch.manual_seed(0)
    sequences = [Tokens.of(range(length)) for length in (1, 40, 7, 200)]
    states = [torch.randn(1, heads, 248, 64).bfloat16() for heads in (4, 2, 2)]
    upstream, results = torch.randn(1, 248, 4, 64), []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float32)):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in states]
        batch = PackedBatch.pack(sequences, range(4), torch.device(device))
        output, _ = packed_attention(None, *inputs, Window(window), packed_batch=batch, scaling=0.1)
        results.append([t.float().cpu() for t in (output, *torch.autograd.grad(output, inputs, upstream.to(output)))])
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2", "qwen3_moe"])
def test_the_default_is_packed_bf16(family, sft, ppo, out, tmp_path):
    model = tiny.save_model(tmp_path / family, family, stops_early=True)
    changes = {"model.path": model, "engine.dtype": "auto"}
    output = running.run("sft", sft | changes) + running.run("ppo", ppo | changes | {"trainer.output_dir": out / "ppo"})
    assert output.count("bf16, 1 x cuda") == 2
    assert "does not suit" not in output
    assert "unfused" not in output
    expected = plain.sft(model, tiny.CHATS, steps=1).log[0]["train/loss"]
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(expected, rel=0.02)
    assert running.metrics(out / "ppo")[0]["rollout/logprob_gap"] < 0.1


def test_cuda_graphs_change_no_sample(ppo, out, monkeypatch):
    monkeypatch.setattr(continuous_batch, "GROWTH", 5)
    settings = ppo | {"rollout.name": "builtin", "rollout.n": 4, "rollout.max_new_tokens": 16, "trainer.max_steps": 2}
    settings |= {"rollout.max_num_seqs": 8}
    for eager, mode in ((False, DecodeMode.GRAPHED), (True, DecodeMode.PACKED)):
        with patch.object(BuiltinSampler, "sleep", autospec=True, side_effect=BuiltinSampler.sleep) as sleep:
            running.run("ppo", settings | {"rollout.enforce_eager": eager, "trainer.output_dir": out / mode.name})
        assert sleep.call_args.args[0].mode is mode
    graphed, packed = ([row["response"] for row in running.responses(out / name)] for name in ("GRAPHED", "PACKED"))
    assert graphed == packed


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_bf16_decodes_with_flash_attention_in_a_graph(family, ppo, out, tmp_path):
    settings = ppo | {
        "model.path": tiny.save_model(tmp_path / family, family, stops_early=True),
        "engine.dtype": "bf16",
    }
    settings |= {"rollout.name": "builtin", "rollout.n": 8, "rollout.max_num_seqs": 16, "rollout.max_new_tokens": 40}
    with patch.object(BuiltinSampler, "sleep", autospec=True, side_effect=BuiltinSampler.sleep) as sleep:
        running.run("ppo", settings | {"rollout.top_p": 0.9})
    assert sleep.call_args.args[0].mode is DecodeMode.FLASH
    assert running.metrics(out)[0]["rollout/logprob_gap"] < 0.05


def test_offload_and_tiles_lower_the_peak_and_change_no_gradient(sft, out, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 16, "max_position_embeddings": 2**15}
    rows = [{"messages": [tiny.user("one"), tiny.assistant(tiny.words(16000))]}]
    settings = sft | {"model.path": tiny.save_model(tmp_path / "deep", **sizes, initializer_range=0.02)}
    settings |= {"data.train_files": tiny.write(tmp_path / "long.parquet", rows), "data.max_length": 2**15}
    settings |= {"model.gradient_checkpointing": True, "engine.dtype": "bf16"}
    found = []
    for more in (
        {},
        {"engine.activation_offload": True},
        {"engine.activation_offload": True, "engine.mlp_tile_tokens": 1024},
    ):
        torch.cuda.reset_peak_memory_stats()
        running.run("sft", settings | more | {"trainer.output_dir": out / str(len(more))})
        found += running.metrics(out / str(len(more)))
    peaks = [row["perf/max_memory_allocated_gb"] for row in found]
    assert peaks[0] > peaks[1] > peaks[2]
    assert [row["train/grad_norm"] for row in found] == pytest.approx([found[0]["train/grad_norm"]] * 3, rel=0.02)


@pytest.mark.filterwarnings("error:Some operations run unfused")
@pytest.mark.parametrize(("temperature", "with_entropy", "cap"), [(1, False, None), (0.7, True, None), (1, True, 3.0)])
def test_compiled_log_probs_match_the_cpu_path(temperature, with_entropy, cap):
    torch.manual_seed(0)
    tensors, targets = (
        (torch.randn(37, 64).bfloat16(), torch.randn(20000, 64).bfloat16() / 8),
        torch.randint(20000, (37,)),
    )
    upstream, results = torch.randn(2, 37), []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float32)):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
        output = chunked_log_probs(*inputs, None, HeadQuery(targets.to(device), temperature, with_entropy, cap=cap))
        results.append([t.float().cpu() for t in (output, *torch.autograd.grad(output, inputs, upstream.to(device)))])
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


def test_qlora_samples_from_the_4_bit_weights_that_it_trains_on(ppo, out, tmp_path):
    model = tiny.save_model(tmp_path / "model", hidden_size=128, intermediate_size=256, initializer_range=0.06)
    changes = {"model.path": model, "model.quantization": "nf4", "engine.dtype": "bf16", "trainer.max_steps": 2}
    assert "Sampler: builtin" in running.run("ppo", ppo | changes | {"actor.optim.lr": 0.01})
    assert max(row["rollout/logprob_gap"] for row in running.metrics(out)) < 0.05
