"""The reward model and the critic on the actor's frozen weights, against plain PyTorch with a copy for each."""

import gc
import json
import shutil
import weakref
from functools import cache
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsrlhf.engine.engine import Engine
from dsrlhf.models.source import ModelSource
from tests.helpers import faults, plain, plain_ppo, running, tiny
from tests.helpers.layouts import Layout, assert_matches, settings_of

SHARES = "shares its frozen weights"
LAYOUTS = {
    Layout(1, 4, 100, False): 2,
    Layout(1, 4, 4096, True, "sharded"): 2,
    Layout(1, 0, 100, True): 1,  # the reward model, with the reference
    Layout(2, 4, 100, True, "sharded"): 2,
    Layout(2, 4, 100, False): 2,
    Layout(2, 4, 1, True, "zero2"): 2,
    Layout(2, 0, 100, False, "sharded"): 1,
    Layout(2, 4, 100, True, "offload"): 0,
}


def train_reward(policy, files, folder, **more):
    settings = {"model.path": policy, "data.train_files": files.pairs, "trainer.output_dir": folder, "optim.lr": 0.02}
    settings |= {"model.lora_rank": 3, "model.lora_alpha": 5, "trainer.max_steps": 3, "engine.dtype": "fp32"}
    running.run("train-rm", settings | {"trainer.logger": "console", "trainer.report": False} | more)
    return folder / "final"


@pytest.fixture(scope="module")
def reward(files, tmp_path_factory):
    return train_reward(files.policy, files, tmp_path_factory.mktemp("rm"))


@pytest.fixture(scope="module")
def two_rank_runs(files, reward, tmp_path_factory):
    folder, layouts = tmp_path_factory.mktemp("shared"), [layout for layout in LAYOUTS if layout.ranks == 2]
    jobs = [
        running.arguments("ppo", settings_of("ppo", each, files, folder) | {"reward.model": reward}) for each in layouts
    ]
    outputs = running.on_ranks(2, jobs, folder).split("ppo finished")
    return folder, dict(zip(layouts, outputs, strict=False))


truth = cache(lambda policy, reward, lora: plain_ppo.ppo(policy, reward, tiny.PROMPTS, lora))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.sweep(1)
def test_run_matches_plain_pytorch(layout, files, reward, tmp_path, request):
    folder, outputs = request.getfixturevalue("two_rank_runs") if layout.ranks == 2 else (tmp_path, {})
    settings = settings_of("ppo", layout, files, folder) | {"reward.model": reward}
    assert (outputs.get(layout) or running.run("ppo", settings)).count(SHARES) == LAYOUTS[layout]
    assert_matches(settings["trainer.output_dir"], truth(files.policy, reward, layout.lora))


@pytest.mark.parametrize("zero", ["zero3", "sharded"])
@pytest.mark.sweep(1)
def test_the_other_copies_are_freed(zero, files, reward, tmp_path):
    loaded, load, alive = [], ModelSource.load, []

    def record(*arguments):
        model, missing = load(*arguments)
        loaded.append([weakref.ref(parameter) for parameter in model.base_model.parameters()])
        return model, missing

    def count():
        gc.collect()
        alive.extend(sum(reference() is not None for reference in references) for references in loaded)

    with patch.object(ModelSource, "load", record), faults.after_step(1, count):
        running.run(
            "ppo", settings_of("ppo", Layout(1, 4, 100, True, zero), files, tmp_path) | {"reward.model": reward}
        )
    assert alive == [20, 0, 0]


def rewrite(file, name, change):
    tensors = load_file(file)
    (key,) = (key for key in tensors if name in key)
    save_file(tensors | {key: change(tensors[key])}, file, metadata={"format": "pt"})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: rewrite(run / "final/model.safetensors", "1.mlp.up_proj", lambda weight: weight * 1.01),
        lambda run: rewrite(run / "final/model.safetensors", "model.norm", lambda weight: weight * 2),
        lambda run: rewrite(run / "adapter/adapter_model.safetensors", "0.mlp.up_proj.lora_B", torch.neg),
        lambda run: rewrite(run / "adapter/adapter_model.safetensors", "0.mlp.up_proj.lora_B", lambda up: up[:5]),
        lambda run: (run / "adapter/adapter_model.safetensors").write_bytes(b"cut short"),
        lambda run: shutil.rmtree(run / "adapter"),
    ],
)
@pytest.mark.sweep(1)
def test_final_decides_where_its_adapter_disagrees(spoil, files, reward, tmp_path):
    spoil(copy := shutil.copytree(reward.parent, tmp_path / "rm"))
    settings = settings_of("ppo", Layout(1, 4, 100, False), files, tmp_path) | {"reward.model": copy / "final"}
    running.run("ppo", settings)
    assert_matches(settings["trainer.output_dir"], truth(files.policy, copy / "final", 4))


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", "fp32"), ("bloom", "fp32"), ("qwen3_moe", "fp32"), ("qwen2", "bf16")]
)
@pytest.mark.sweep(1)
def test_other_families_and_bf16_score_and_value_as_a_copy_does(family, dtype, ppo, files, out, tmp_path):
    policy = tiny.save_model(tmp_path / family, family, stops_early=True)
    final = train_reward(policy, files, tmp_path / "rm", **{"engine.dtype": dtype})
    settings = ppo | plain.optim_settings("critic.optim") | {"model.path": policy, "engine.dtype": dtype}
    with patch.object(Engine, "close", autospec=True, side_effect=Engine.close) as close:
        running.run("ppo", settings | {"reward.model": final})
    assert sorted(call.args[0].borrowed for call in close.call_args_list)[1] > 0.7
    copy = shutil.copytree(final, tmp_path / "alone" / "final")
    running.run("ppo", settings | {"reward.model": copy, "trainer.output_dir": tmp_path / "apart"})
    names = ("reward/model/raw", "critic/values/mean", "critic/grad_norm", "actor/grad_norm")
    shared, apart = ([running.metrics(folder)[0][name] for name in names] for folder in (out, tmp_path / "apart"))
    assert shared == pytest.approx(apart, *((1e-4, 1e-6) if dtype == "fp32" else (0.1, 0.05)))


def test_a_critic_from_the_actor_shares_and_resumes_exactly(ppo, reward_function, out, tmp_path):
    settings = ppo | reward_function("def reward(responses): return list(map(len, responses))")
    assert running.run("ppo", settings | {"trainer.max_steps": 3}).count(SHARES) == 1
    for steps in (2, 3):
        running.run("ppo", settings | {"trainer.max_steps": steps, "trainer.output_dir": tmp_path / "parts"})
    assert running.results(tmp_path / "parts") == running.results(out)


def test_a_plan_counts_the_base_once(files, reward):
    def at_rest(path, *more):
        words = (f"model.path={files.policy}", f"reward.model={path}", "model.lora_rank=3", *more)
        return json.loads(running.invoke("plan", "--json", *words).stdout)["at_rest"]

    shared, apart = at_rest(reward), at_rest(files.reward)
    base = 2 * sum(parameter.numel() for parameter in plain.load(files.policy).parameters())
    tensors = load_file(reward.parent / "adapter/adapter_model.safetensors")
    adapter = 2 * sum(tensor.numel() for name, tensor in tensors.items() if "lora" in name)
    assert shared == {"actor": apart["actor"], "critic": apart["critic"] - base, "reward": adapter}
    assert at_rest(reward, "engine.optimizer_offload=all")["reward"] == adapter
    assert at_rest(reward, "engine.param_offload=actor")["reward"] == base
