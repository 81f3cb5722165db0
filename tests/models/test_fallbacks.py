"""A slower path is for a model that does not suit the faster one. A fault of ours is raised as it is."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Cache
from transformers.models.llama import modeling_llama

from dsrlhf.data.importing import sources
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.models import attention, fused_layers, policy, source
from dsrlhf.models.network import ForwardPath
from dsrlhf.models.scorer import NewCritic
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling import kv_cache
from dsrlhf.sampling.decoders import PackedDecoder
from tests.helpers import compiling, faults, running, tiny


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (source, "_has_own_head"),  # in a sharded load
        (policy, "rows_of"),  # in the model's own forward
        (attention, "_attend"),  # below the model's code, on the packed path
        (fused_layers, "gated"),
        (kv_cache.KVCache, "write"),  # in the sampler
    ],
)
def test_a_fault_of_ours_is_raised(owner, name, ppo):
    settings = ppo | {"engine.fused_layers": True, "model.lora_rank": 0}
    with compiling.by(None), patch.object(owner, name, None), pytest.raises(TypeError, match="callable") as raised:
        running.run("ppo", settings)
    assert "why_not" in [entry.name for entry in raised.traceback]


@pytest.mark.parametrize(("owner", "name"), [(attention, "_attend"), (kv_cache.Bags, "attend")])
def test_a_wrong_result_of_ours_is_not_left_for_the_models_code_to_fail_on(owner, name, ppo):
    original = getattr(owner, name)
    with patch.object(owner, name, lambda *args: original(*args).double()), pytest.raises(AssertionError) as raised:
        running.run("ppo", ppo | {"model.lora_rank": 0})
    assert raised.traceback[-1].name == "checked_output"


def test_a_cache_that_cannot_be_reordered_is_done_without(ppo, out, tmp_path, monkeypatch):
    monkeypatch.delattr(Cache, "reorder_cache")
    output = running.run("ppo", ppo | {"model.path": tiny.save_model(tmp_path / "bloom", "bloom")})
    assert "decodes without a cache, slowly." in output
    assert "it has no cache whose rows can be reordered" in output
    assert running.metrics(out)[0]["rollout/logprob_gap"] < 1e-5


def test_a_model_that_gives_every_tokens_logits_samples_padded(ppo, monkeypatch):
    forward = modeling_llama.LlamaForCausalLM.forward
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", lambda *a, logits_to_keep=0, **k: forward(*a, **k))
    assert "Not packed: it cannot give the logits of chosen tokens alone." in running.run("ppo", ppo)


def test_running_out_of_host_memory_is_no_reason_to_run_padded(sft):
    with (
        patch.object(modeling_llama, "apply_rotary_pos_emb", lambda *_: faults.exhaust_memory()),
        pytest.raises(RuntimeError, match="DefaultCPUAllocator"),
    ):
        running.run("sft", sft)


@contextmanager
def failing_with(argument):
    forward = modeling_llama.LlamaAttention.forward

    def picky(*args, **kwargs):
        if argument in kwargs:
            raise ValueError(f"Unknown {argument}.")
        return forward(*args, **kwargs)

    with patch.object(modeling_llama.LlamaAttention, "forward", picky):
        yield


def test_an_error_in_the_models_code_is_named(ppo, out):
    with failing_with("packed_batch"):
        output = running.run("ppo", ppo)
    assert "padded batches. No packed sequences: its code raises ValueError: Unknown packed_batch." in output
    assert "decodes in padded waves. Not packed: the model does not run with packed sequences." in output
    with failing_with("decoding"):
        output = running.run("ppo", ppo | {"trainer.output_dir": out / "again"})
    assert "decodes in padded waves. Not packed: its code raises ValueError: Unknown decoding." in output


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_sampler_whose_first_tokens_alone_are_wrong_is_not_used(dtype, ppo):
    prefill = PackedDecoder.prefill
    with patch.object(PackedDecoder, "prefill", lambda *args: prefill(*args).roll(1, 0)):
        output = running.run("ppo", ppo | {"engine.dtype": dtype})
    assert "Not packed: its log-probs and a plain forward pass's differ by" in output


def test_weights_that_are_not_finite_are_called_that(sft, tmp_path):
    model = tiny.save_model(tmp_path / "ruined")
    weights = load_file(f"{model}/model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, f"{model}/model.safetensors", {"format": "pt"})
    assert "gives outputs that are not finite" in running.refusal("sft", sft | {"model.path": model})


def test_a_fault_of_ours_is_not_blamed_on_a_file_system(sft, files):
    with patch.object(sources, "data_files_among", None), pytest.raises(TypeError):
        running.run("sft", sft | {"data.train_files": f"file://{files.policy}"})


def test_a_critic_scores_fp32_states_alike_on_every_path(tmp_path):
    """A difference of rounding could refuse it, as the check allows a score near 0 next to none."""
    critic = NewCritic(ModelSource("model.path", tiny.save_model(tmp_path / "mamba", "mamba")), torch.bfloat16, seed=0)
    batch = PackedBatch.pack([Sequence.of(list(range(5, 25)))], [0], torch.device("cpu"))
    scores = []
    for path in (ForwardPath.OWN, ForwardPath.PADDED):
        critic.use(path)
        scores.append(critic.scores(batch).item())
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)
