"""Inputs on which an export was once another model, or not fit to share. Each goes through a command."""

import json
import os
import stat

import pytest
import torch
from peft import PeftModel

from tests.helpers import evaluating, plain, running, tiny

IDS = torch.tensor([[5, 80, 200, 9, 33]])


def export(name, folder):
    result = running.invoke("export", name, "--out", folder)
    assert result.exit_code == 0, result.output
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["qwen2_moe", "glm4_moe"])
def test_peft_loads_the_adapter_of_a_deep_mixture_with_shared_experts(family, sft, out, tmp_path):
    sizes = {"num_hidden_layers": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes |= (
        {"n_routed_experts": 4} if family == "glm4_moe" else {"num_experts": 4, "shared_expert_intermediate_size": 16}
    )
    model = tiny.save_model(tmp_path / family, family, **sizes)
    running.run("sft", sft | {"model.path": model, "optim.lr": 0.01})
    wanted = PeftModel.from_pretrained(plain.load(model), out / "adapter")(input_ids=IDS).logits
    assert not torch.allclose(wanted, plain.load(model)(IDS).logits, atol=0.01)

    # As an earlier version stored it, with only the endings of the layers' names.
    config = json.loads((file := out / "adapter/adapter_config.json").read_text())
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in config["target_modules"]})
    file.write_text(json.dumps(config))
    for folder in (out / "final", export(out, tmp_path / "new"), export(out / "adapter", tmp_path / "earlier")):
        torch.testing.assert_close(plain.load(folder)(IDS).logits, wanted, rtol=1e-4, atol=1e-4)


def test_no_earlier_export_passes_for_the_last_step(sft, out):
    running.run("sft", sft)
    running.run("sft", sft | {"trainer.max_steps": 2, "trainer.export_merged": False})
    assert (out / "adapter").is_dir() and not (out / "final").exists()


def test_an_adapter_does_not_go_onto_a_base_that_has_trained_on(sft, files, out, tmp_path):
    first = sft | {"trainer.output_dir": tmp_path / "first", "optim.lr": 0.01}
    running.run("sft", first)
    running.run("sft", sft | {"model.path": tmp_path / "first/final", "trainer.export_merged": False})
    options = ("--data", files.prompts, "--rule", "length_penalty", "--max-new-tokens", 2)
    evaluating.evaluate(tmp_path / "before", out, *options)
    running.run("sft", first | {"trainer.max_steps": 2})
    for name in (out, out / "checkpoints/global_step_1"):
        assert "has changed since" in evaluating.evaluate(tmp_path / "after", name, *options, exit_code=2)
    assert "has changed since" in running.invoke("chat", out).stderr


@pytest.mark.parametrize("status", ["", '{"format_version": 1, "state": "finished"}'])
def test_an_adapter_whose_base_cannot_be_checked_is_refused(sft, out, tmp_path, status):
    running.run("sft", sft | {"trainer.export_merged": False})
    (out / "status.json").write_text(status)
    for command in (("chat", out / "adapter"), ("export", out / "adapter", "--out", tmp_path / "export")):
        result = running.invoke(*command)
        assert result.exit_code == 2
        assert "status.json is damaged" in result.stderr


def test_an_export_is_fit_to_publish(ppo, reward_function, files, out, tmp_path):
    reward = reward_function("def reward(responses): return [len(text) for text in responses]")
    umask = os.umask(0o022)
    try:
        running.run("ppo", ppo | reward)
        folder = export(out, tmp_path / "export")
    finally:
        os.umask(umask)
    written = [*folder.iterdir(), *out.rglob("*.safetensors")]
    assert {stat.S_IMODE(file.stat().st_mode) for file in written} == {0o644}
    assert not [file for file in folder.iterdir() if str(tmp_path.parent).encode() in file.read_bytes()]
    assert "function: my_reward.py:reward" in (folder / "README.md").read_text()
