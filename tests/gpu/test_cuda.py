"""What only a GPU runs: flash attention, and bf16 as the default."""

import pytest
import torch

from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.models.attention import Window, packed_attention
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
    expected = plain.sft(model, tiny.CHATS, steps=1).log[0]["train/loss"]
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(expected, rel=0.02)
    assert running.metrics(out / "ppo")[0]["rollout/logprob_gap"] < 0.1
