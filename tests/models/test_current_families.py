"""Multimodal checkpoints, hybrids, sinks, shared keys, fused experts and stored formats, against plain transformers."""

import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer
from transformers.models.lfm2 import modeling_lfm2

from dsrlhf.models.mixers import SeparateLayers
from tests.helpers import architectures, layouts, plain, running, tiny
from tests.helpers.evaluating import evaluate
from tests.helpers.few_bits import in_fp8, in_mxfp4, rewrite

FAMILIES = {
    "qwen3_5": "multimodal, with linear attention",
    "qwen3_5_moe": "the same, with fused experts",
    "qwen3_vl": "multimodal",
    "gemma3": "multimodal",
    "gemma4": "multimodal, with shared keys and values, and head sizes by layer",
    "qwen3_next": "linear attention, fused experts",
    "bamba": "state spaces",
    "lfm2": "convolutions",
    "gpt_oss": "sinks, and fused experts that are transposed",
    "qwen3_moe": "fused experts",
}
IDS = torch.tensor([[5, 80, 200, 9, 33]])


def assert_packed(output):
    assert output.count(" runs with ") == output.count(" runs with packed sequences") > 0, output


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return lambda family: folder / family if (folder / family).exists() else architectures.save(family, folder / family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep(1)
def test_it_trains_packed_samples_and_exports_whole(family, saved, tmp_path):
    model = saved(family)
    assert_packed(running.run("sft", architectures.sft_settings(model, tmp_path / "sft")))
    architectures.check_sft(model, tmp_path / "sft")
    assert_packed(running.run("ppo", architectures.ppo_settings(model, tmp_path / "ppo")))
    architectures.check_ppo(model, tmp_path / "ppo")
    adapted = PeftModel.from_pretrained(architectures.load(model), tmp_path / "ppo/adapter")
    exported = architectures.load(tmp_path / "ppo/final")
    torch.testing.assert_close(exported(input_ids=IDS).logits, adapted(input_ids=IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@running.two_ranks
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.at_most(4)
def test_the_same_under_zero_3_on_two_ranks(family, saved, tmp_path):
    model, sharded = saved(family), layouts.sharded(tmp_path)
    sft = running.arguments("sft", architectures.sft_settings(model, tmp_path / "sft") | sharded)
    ppo = running.arguments("ppo", architectures.ppo_settings(model, tmp_path / "ppo") | sharded)
    assert_packed(running.on_ranks(2, [sft, ppo], tmp_path))
    architectures.check_sft(model, tmp_path / "sft")
    architectures.check_ppo(model, tmp_path / "ppo")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "bamba", "gpt_oss", "qwen3_moe"])
def test_the_other_stages_and_commands(family, saved, rm, files, tmp_path):
    settings = rm | {"model.path": saved(family), "data.val_files": files.val_pairs, "optim.lr": 0.01}
    running.run("dpo", settings | {"trainer.output_dir": tmp_path / "dpo"})
    assert running.metrics(tmp_path / "dpo")[0]["train/loss"] == pytest.approx(math.log(2), rel=1e-4)
    assert_packed(running.run("train-rm", settings | {"trainer.output_dir": tmp_path / "rm"}))
    assert running.invoke("export", tmp_path / "rm", "--out", tmp_path / "export").exit_code == 0
    trained = running.metrics(tmp_path / "rm")[-1]["val/loss"]
    for model in ("rm/final", "export"):
        running.run(
            "train-rm", settings | {"model.path": tmp_path / model, "trainer.output_dir": tmp_path / "on" / model}
        )
        assert running.metrics(tmp_path / "on" / model)[0]["val_start/loss"] == pytest.approx(trained, rel=1e-4)

    ppo = architectures.ppo_settings(saved(family), tmp_path / "ppo") | {"reward.model": tmp_path / "rm/final"}
    assert "The reward model shares its frozen weights" in running.run("ppo", ppo)
    shutil.copytree(tmp_path / "rm/final", tmp_path / "apart")  # with no adapter beside it, it shares little
    running.run("ppo", ppo | {"reward.model": tmp_path / "apart", "trainer.output_dir": tmp_path / "unshared"})
    for shared, own in zip(running.metrics(tmp_path / "ppo"), running.metrics(tmp_path / "unshared"), strict=True):
        names = ("critic/score/mean", "critic/grad_norm")
        assert [shared[name] for name in names] == pytest.approx([own[name] for name in names], rel=1e-3)
    assert running.invoke("plan", "--gpu-memory", 8, *running.arguments("ppo", ppo)).exit_code == 0
    models = (tmp_path / "ppo/adapter", tmp_path / "ppo/final", "--data", files.prompts, "--rule", "length_penalty")
    replies = [row["response"] for row in evaluate(tmp_path / "eval", *models, "--max-new-tokens", 4).rows]
    assert replies[:5] == replies[5:]


def test_an_export_keeps_the_encoder_the_processor_and_tensors_that_no_module_loads(saved, out, tmp_path):
    model = shutil.copytree(saved("qwen3_5"), tmp_path / "model")
    stored = load_file(model / "model.safetensors") | {"mtp.fc.weight": torch.rand(3, 2)}
    save_file(stored, model / "model.safetensors", metadata={"format": "pt"})
    (model / "preprocessor_config.json").write_text('{"patch_size": 16}')
    running.run("sft", architectures.sft_settings(model, out))
    assert running.invoke("export", out, "--out", tmp_path / "export").exit_code == 0

    for folder in (out / "final", tmp_path / "export"):
        exported = load_file(folder / "model.safetensors")
        unchanged = {name for name in stored if exported[name].equal(stored[name])}
        assert unchanged == {name for name in stored if name.startswith(("mtp.", "model.visual."))}
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"patch_size": 16}


def test_the_language_model_can_be_taken_alone(saved, out):
    running.run("sft", architectures.sft_settings(saved("qwen3_5"), out) | {"model.language_model_only": True})
    assert json.loads((out / "final/config.json").read_text())["architectures"] == ["Qwen3_5ForCausalLM"]


def test_a_model_without_its_processor_is_not_given_a_row_without_its_image(saved, out, tmp_path):
    file = tiny.write(tmp_path / "rows.parquet", [{"messages": tiny.CHATS[0], "images": [{"bytes": b"x"}]}])
    message = running.refusal("sft", architectures.sft_settings(saved("gemma3"), out) | {"data.train_files": file})
    assert "row 1: `images` holds an image" in message and "has no preprocessor_config.json" in message


def test_a_template_that_prints_only_typed_parts(sft, files, out):
    parts = "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
    (template := out.parent / "parts.jinja").write_text(tiny.CHATML.replace("{{ m.content }}", parts))
    running.run("sft", sft | {"model.chat_template": template})
    expected = plain.sft_loss(plain.load(files.policy), AutoTokenizer.from_pretrained(files.policy), tiny.CHATS)
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_kernel_that_takes_boundaries_gets_the_whole_row(saved, out, monkeypatch):
    convolve, rows = modeling_lfm2.causal_conv1d_fn, []

    def kernel(hidden_states, *args, seq_idx=None, **kwargs):
        if seq_idx is None:
            return convolve(hidden_states, *args, **kwargs)
        lengths = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        rows.append(len(lengths))
        return torch.cat([convolve(part, *args, **kwargs) for part in hidden_states.split(lengths, -1)], -1)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", kernel)
    monkeypatch.delattr(SeparateLayers, "add")
    assert_packed(running.run("sft", architectures.sft_settings(saved("lfm2"), out)))
    assert max(rows) == len(tiny.CHATS)
    architectures.check_sft(saved("lfm2"), out)


def test_a_leak_below_rounding_error_is_found(sft, tmp_path, monkeypatch):
    # With small weights the convolutions carry little across a boundary: less than bf16's tolerance.
    model, add, kept_apart = tiny.save_model(tmp_path / "faint", "lfm2", initializer_range=0.01), SeparateLayers.add, []
    monkeypatch.setattr(SeparateLayers, "add", lambda self, kind: (kept_apart.append(kind), add(self, kind)))
    running.run("sft", sft | {"model.path": model, "engine.dtype": "bf16"})
    assert kept_apart == [modeling_lfm2.Lfm2ShortConv]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_trains_fused_experts_as_peft_does_and_goes_on_from_its_adapter(family, sft, out, tmp_path):
    model = tiny.save_model(tmp_path / family, family)
    settings = sft | plain.optim_settings() | {"model.path": model, "model.router_aux_loss_coef": 0}
    running.run("sft", settings | {"trainer.max_steps": 2, "trainer.output_dir": tmp_path / "first"})
    running.run("sft", settings | {"model.path": tmp_path / "first/adapter"})

    adapted = PeftModel.from_pretrained(plain.load(model), tmp_path / "first/adapter", is_trainable=True).eval()
    expected = plain.Trained(adapted)
    loss = plain.sft_loss(adapted, AutoTokenizer.from_pretrained(model), tiny.CHATS)
    (found,) = running.metrics(out)
    assert (found["train/loss"], found["train/grad_norm"]) == pytest.approx(
        (loss.item(), expected.step(loss)), rel=1e-4
    )
    before, after = plain.load(model).state_dict(), plain.load(out / "final").state_dict()
    assert not any(before[name].equal(after[name]) for name in before if name.endswith("experts.down_proj"))


@pytest.mark.parametrize("family", ["mamba", "cohere"])
@pytest.mark.sweep(1)
def test_a_family_without_a_classifier_makes_a_reward_model_and_a_critic(family, rm, ppo, files, out, tmp_path):
    model = tiny.save_model(tmp_path / family, family)
    running.run("train-rm", rm | {"model.path": model, "data.val_files": files.val_pairs, "optim.lr": 0.01})
    backbone, tokenizer = AutoModel.from_pretrained(out / "final"), AutoTokenizer.from_pretrained(out / "final")
    head = load_file(out / "final/score.safetensors")["score.weight"]

    def score(messages):
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        return (backbone(ids).last_hidden_state[0, -1] @ head[0]).item()

    scores = [[score(pair["prompt"] + pair[side]) for side in ("chosen", "rejected")] for pair in tiny.PAIRS[:3]]
    assert running.metrics(out)[-1]["val/loss"] == pytest.approx(plain.pair_loss(torch.tensor(scores)).item(), rel=1e-4)

    running.run(
        "ppo", ppo | {"model.path": model, "reward.model": out / "final", "trainer.output_dir": tmp_path / "rl"}
    )
    assert running.metrics(tmp_path / "rl")[0]["critic/grad_norm"] > 0
    as_policy = {"model.path": out / "final", "trainer.output_dir": tmp_path / "refused"}
    assert "is a reward model" in running.refusal("ppo", ppo | as_policy)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.slow, running.two_ranks])])
@pytest.mark.parametrize(("family", "name", "encode"), [("qwen3", "FP8", in_fp8), ("gpt_oss", "MXFP4", in_mxfp4)])
def test_a_checkpoint_in_few_bits_trains_as_its_dequantised_weights(family, name, encode, ranks, tmp_path):
    original = tiny.save_model(tmp_path / family, family, intermediate_size=64)
    stored, meant, quantization = encode(load_file(f"{original}/model.safetensors"))
    model = rewrite(original, tmp_path / "stored", stored, quantization)
    sft, ppo = architectures.sft_settings(model, tmp_path / "sft"), architectures.ppo_settings(model, tmp_path / "ppo")
    if ranks == 1:
        output = running.run("sft", sft) + running.run("ppo", ppo)
    else:
        jobs = [
            running.arguments(stage, own | layouts.sharded(tmp_path)) for stage, own in (("sft", sft), ("ppo", ppo))
        ]
        output = running.on_ranks(2, jobs, tmp_path)
    assert f"is stored in {name}" in " ".join(output.split())
    dequantised = rewrite(original, tmp_path / "meant", meant)
    architectures.check_sft(dequantised, tmp_path / "sft")
    architectures.check_ppo(dequantised, tmp_path / "ppo")
    assert "quantization_config" not in json.loads((tmp_path / "sft/final/config.json").read_text())


def test_another_format_is_refused_by_name(sft, files, tmp_path):
    model = rewrite(files.policy, tmp_path / "awq", {}, {"quant_method": "awq"})
    assert "is quantised with awq" in running.refusal("sft", sft | {"model.path": model})
