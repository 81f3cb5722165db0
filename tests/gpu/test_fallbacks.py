"""A fault of ours is an error. A model, a device or a torch that does not allow a path is told why."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.llama import modeling_llama

from dsrlhf.models import attention
from tests import simulated_gpu
from tests.helpers import architectures, faults, on_gpu, plain, running, tiny


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.host_tensor_in_a_layer, "same device"),
        (faults.wait_in_a_graph, "synchronizing CUDA operation"),
        (faults.fp32_into_flash, "fp16 and bf16"),
    ],
)
def test_a_planted_fault_fails_the_run(fault, message, ppo):
    with fault(), pytest.raises(RuntimeError, match=message):
        running.run("ppo", ppo)


@on_gpu.simulated_only
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("host_tensor_in_a_collective", "No backend type associated with device type cpu"),
        ("every_rank_on_the_first_gpu", "the rank of cuda:1 allocates on cuda:0"),
    ],
)
def test_a_planted_fault_fails_two_ranks(fault, message, ppo, tmp_path):
    with pytest.raises(AssertionError, match=message):
        running.on_ranks(2, [{"command": running.arguments("ppo", ppo), "fault": [fault]}], tmp_path)


def test_a_host_tensor_is_our_fault_even_where_the_models_code_meets_it(ppo):
    inputs = attention.packed_inputs
    with (
        patch("dsrlhf.sampling.decoders.packed_inputs", lambda ids, positions: inputs(ids, positions.cpu())),
        pytest.raises(RuntimeError, match="same device"),
    ):
        running.run("ppo", ppo)


def test_a_wait_in_the_models_own_code_costs_only_the_graph(ppo, out, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # it reads the longest position
    output = running.run("ppo", ppo | {"model.path": tiny.save_model(tmp_path / "dynamic", rope_parameters=rope)})
    assert (
        "decodes packed. Not in a CUDA graph with flash attention or in a CUDA graph: its code raises RuntimeError: "
        "called a synchronizing CUDA operation." in output
    )
    assert running.metrics(out)[0]["rollout/logprob_gap"] < 0.03


def test_a_capture_that_the_models_code_spoils_costs_only_the_graph(ppo, monkeypatch):
    rotate = modeling_llama.LlamaRotaryEmbedding.forward

    def copying(rotary, *args, **kwargs):
        torch.ones(1).to("cuda", non_blocking=True)  # no wait, and yet a graph cannot hold it
        return rotate(rotary, *args, **kwargs)

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", copying)
    assert (
        "decodes packed. Not in a CUDA graph with flash attention or in a CUDA graph: its code raises"
        in running.run("ppo", ppo)
    )


def test_a_graph_that_replays_wrongly_is_not_used(ppo, out):
    with faults.tokens_frozen_in_a_graph():
        assert "decodes packed. Not in a CUDA graph with flash attention" in running.run("ppo", ppo)
    assert running.metrics(out)[0]["rollout/logprob_gap"] < 0.03


@pytest.mark.parametrize(
    ("family", "model", "sampler"),
    [
        ("qwen3", on_gpu.FASTEST_MODEL, on_gpu.FASTEST_SAMPLER),
        ("mistral", on_gpu.FASTEST_MODEL, on_gpu.FASTEST_SAMPLER),
        ("gpt2", "runs with packed sequences, flash attention.\n", on_gpu.FASTEST_SAMPLER),
        ("qwen3_moe", on_gpu.FASTEST_MODEL, "decodes in a CUDA graph with flash attention"),
        ("gemma2", "No flash attention in Gemma2Attention: its attention has a soft cap", "decodes in a CUDA graph. "),
        ("mamba", "runs with packed sequences", "the model carries more state than keys and values"),
        ("bloom", "runs with padded batches. No packed sequences: ", "decodes in padded waves. "),
    ],
)
def test_a_family_says_its_paths_and_trains_on_them(family, model, sampler, sft, ppo, out, tmp_path):
    path = tiny.save_model(tmp_path / family, family, stops_early=True)
    changes = {"model.path": path, "model.router_aux_loss_coef": 0}
    before = simulated_gpu.calls["cuDNN attention"]
    assert model in running.run("sft", sft | changes)
    expected = plain.sft(path, tiny.CHATS, steps=1).log[0]["train/loss"]
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(expected, rel=0.02)
    own_critic = {"critic.model.path": path, "trainer.output_dir": out / "ppo"}
    assert sampler in running.run("ppo", ppo | changes | own_critic)
    assert running.metrics(out / "ppo")[0]["rollout/logprob_gap"] < 0.05
    assert simulated_gpu.calls["cuDNN attention"] == before


@pytest.mark.parametrize("changes", [{}, {"rollout.max_staleness": 1}], ids=str)
def test_weights_that_a_model_keeps_in_fp32_stay_so_under_lora(changes, tmp_path):
    model = architectures.save("inkling2_text", tmp_path / "model")
    running.run("ppo", architectures.ppo_settings(model, tmp_path / "run") | {"engine.dtype": "auto"} | changes)
    assert running.metrics(tmp_path / "run")[0]["rollout/logprob_gap"] < 0.1
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "run/final"))
    kept = [name for name, weight in after.items() if weight.dtype == torch.float32]
    assert any(after[name].equal(before[name]) and not after[name].equal(after[name].bfloat16()) for name in kept)


def test_sparse_attention_is_never_padded_on_the_left(tmp_path):
    """MiniMax-M3 picks blocks by their place in the cache, and in bf16 the error passes for rounding."""
    model = architectures.save("minimax_m3_vl_text", tmp_path / "model")
    output = running.run("ppo", architectures.ppo_settings(model, tmp_path / "run") | {"engine.dtype": "auto"})
    assert "decodes in waves of one length." in output
    architectures.check_ppo(model, tmp_path / "run", "bf16")


@pytest.mark.skipif(architectures.IS_OLDER, reason="this transformers cannot run DeepSeek-V4 in bf16")
def test_a_buffer_from_the_checkpoint_reaches_the_device_under_zero_3(tmp_path):
    model = architectures.save("deepseek_v4", tmp_path / "model")
    running.run("sft", architectures.sft_settings(model, tmp_path / "run") | {"engine.dtype": "auto"})
    architectures.check_sft(model, tmp_path / "run", "bf16")


def test_a_reward_model_with_fp32_states_and_no_classifier_class(rm, out, tmp_path, caplog):
    settings = rm | {"model.path": tiny.save_model(tmp_path / "mamba", "mamba"), "model.lora_rank": 0}
    with patch("deepspeed.runtime.zero.utils.warned", False), patch("deepspeed.runtime.zero.utils.logger") as logger:
        assert "ZeRO-3, bf16" in running.run("train-rm", settings)
    logger.warning.assert_not_called()
    running.run("train-rm", settings | {"engine.dtype": "fp32", "trainer.output_dir": out / "fp32"})
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(
        running.metrics(out / "fp32")[0]["train/loss"], rel=0.05
    )


@on_gpu.simulated_only
@pytest.mark.parametrize("dtype", ["auto", "bf16"])
def test_a_gpu_before_ampere_runs_packed_without_flash_attention(dtype, ppo, monkeypatch):
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "major", 7)
    output = running.run("ppo", ppo | {"engine.dtype": dtype})
    assert f"{'fp32' if dtype == 'auto' else dtype}, 1 x cuda" in output
    assert "No flash attention in LlamaAttention: it takes a GPU from Ampere on" in output
    assert "decodes in a CUDA graph. " in output
