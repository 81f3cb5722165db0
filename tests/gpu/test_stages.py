"""Every stage and command with a GPU's defaults, on one rank and on two: its paths, and its results."""

import math
import re

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoTokenizer

from dsrlhf.cli.main import main
from dsrlhf.errors import printable
from tests import simulated_gpu
from tests.helpers import agents, evaluating, layouts, on_gpu, plain, running, tiny
from tests.helpers.running import recorded_job, run_jobs

FULL = {"model.lora_rank": 0}
FOUR_BITS = {"model.quantization": "nf4"}
OFFLOAD = {
    "engine.param_offload": "all",
    "engine.optimizer_offload": "all",
    "engine.activation_offload": True,
    "model.gradient_checkpointing": True,
}
SPLIT = {"engine.sequence_parallel_size": 2}
GRPO = {"algorithm.adv_estimator": "grpo", "rollout.n": 4}
STALE = {"rollout.max_staleness": 1, "trainer.max_steps": 3}
AS_TRL = {
    "model.lora_dropout": 0.05,
    "actor.mask_truncated_completions": True,
    "actor.kl_loss_by_ratio": True,
    "actor.loss_mode": "sequence",
}
# The command, and what it changes. A function of the inputs stands for settings that name a file.
CASES = {
    "sft": ("sft", {}),
    "sft-full": ("sft", FULL),
    "sft-4bit": ("sft", FOUR_BITS),
    "sft-offload": ("sft", FULL | OFFLOAD),
    "sft-split": ("sft", SPLIT),
    "rm": ("train-rm", {}),
    "rm-full": ("train-rm", FULL),
    "dpo": ("dpo", {}),
    "dpo-full": ("dpo", FULL),
    "orpo": ("dpo", {"algorithm.loss": "orpo"}),
    "kto": ("kto", {}),
    "kto-full": ("kto", FULL),
    "ppo": ("ppo", {}),
    "ppo-full": ("ppo", FULL),
    "ppo-offload": ("ppo", OFFLOAD),
    "ppo-split": ("ppo", SPLIT),
    "ppo-new-token": ("ppo", {"model.add_tokens": "[<new>]"}),
    "grpo-4bit": ("ppo", GRPO | FOUR_BITS | {"rollout.top_p": 0.9}),
    "grpo-stale": ("ppo", GRPO | STALE),
    "grpo-partial": ("ppo", GRPO | {"rollout.partial_tokens": 6, "trainer.max_steps": 3, "actor.use_kl_loss": False}),
    "grpo-as-trl": ("ppo", GRPO | AS_TRL),
    "ppo-stale-full": ("ppo", FULL | STALE),
    "agent": ("ppo", lambda folder: GRPO | agents.game_settings(folder)),
    "teacher": ("ppo", lambda folder: {"reward.model": "null", "teacher.model": folder / "teacher"}),
}
RUNS = [(name, ranks) for ranks in (1, 2) for name, case in CASES.items() if ranks == 2 or "split" not in name]
EXTRA = [(name, 2) for name in ("rm-full", "dpo-full", "orpo", "kto-full", "grpo-as-trl", "ppo-new-token")]
EXTRA += [(name, 2) for name in ("sft-4bit", "sft-split", "sft-offload", "kto", "ppo-stale-full")]
RUNS = [run for run in RUNS if running.ALL_CASES or run not in EXTRA]


def settings_of(name, files, folder):
    command, changes = CASES[name]
    inputs = {"model.path": files.policy, "data.train_files": files.pairs} | plain.optim_settings()
    if command == "sft":
        inputs["data.train_files"] = files.chats
    elif command == "train-rm":
        inputs["model.path"] = files.reward
    elif command == "ppo":
        inputs = {"model.path": files.policy, "data.train_files": files.prompts, "reward.model": files.reward}
        inputs |= {"rollout.name": "builtin", "rollout.max_new_tokens": 8, "actor.optim.lr": 0.01}
    short = {"model.lora_rank": 4, "trainer.max_steps": 2, "trainer.logger": "console", "trainer.report": False}
    return inputs | short | (changes(folder) if callable(changes) else changes)


@pytest.fixture(scope="module")
def run(files, tmp_path_factory):
    """Gives a case's run folder. The cases on two ranks start together, when the first is asked for."""
    folder, logs = tmp_path_factory.mktemp("stages"), {}
    tiny.save_model(folder / "teacher", seed=5, hidden_size=64)

    def job_of(name, ranks):
        sharded = layouts.sharded(folder) if ranks == 2 else {}
        return recorded_job(CASES[name][0], settings_of(name, files, folder) | sharded, folder / f"{name}-{ranks}")

    def of(name, ranks):
        running.require_gpus(ranks)
        together = [name] if ranks == 1 else [each for each, count in RUNS if count == 2]
        if (name, ranks) not in logs:
            logs.update({(each, ranks): "the launch failed" for each in together})
            log = run_jobs(ranks, [job_of(each, ranks) for each in together], folder)
            logs.update({(each, ranks): log for each in together})
        assert not re.search("warning|failed", logs[name, ranks], re.IGNORECASE) or not simulated_gpu.IS_ON
        return folder / f"{name}-{ranks}"

    return of


@pytest.mark.parametrize(("name", "ranks"), RUNS)
def test_a_stage_takes_the_fastest_paths_and_trains(name, ranks, run, files):
    out, command = run(name, ranks), CASES[name][0]
    sampler = "decodes packed. Not in a CUDA graph" if "stale" in name else on_gpu.FASTEST_SAMPLER
    output = on_gpu.assert_fastest_paths(f"{out}.record", ranks, sampler if command == "ppo" else None)
    assert f"bf16, {ranks} x cuda" in output
    steps = running.metrics(out)
    if command == "ppo":
        assert all(0 < step["actor/grad_norm"] < math.inf for step in steps)
        gaps = [step.get("rollout/probe_gap", step["rollout/logprob_gap"]) for step in steps]
        assert max(gaps) < 0.03
        if "stale" in name:  # an update moves the policy further than that, so a sampler that missed it would show
            assert max(step["rollout/logprob_gap"] for step in steps) > 0.04
    elif command in ("dpo", "kto"):
        if name == "orpo":
            assert 0 < steps[0]["train/loss"] - steps[0]["train/sft_loss"] < 0.2
        else:
            assert steps[0]["train/loss"] == pytest.approx(0.5 if command == "kto" else math.log(2), rel=0.01)
        assert steps[1]["train/loss"] < steps[0]["train/loss"] - 0.01
    else:
        lora = 0 if name.endswith(("full", "offload")) else 4
        expected = layouts.truth(command, files.policy, files.reward, lora).log
        for found, wanted in zip(steps, expected[:2], strict=True):
            assert found["train/loss"] == pytest.approx(wanted["train/loss"], rel=0.03, abs=0.01)
            assert found["train/grad_norm"] == pytest.approx(
                wanted["train/grad_norm"], rel=0.2 if "4bit" in name else 0.05
            )


@pytest.mark.parametrize("ranks", [1, 2])
def test_in_fp32_ppo_matches_plain_pytorch(ranks, files, tmp_path):
    layout = layouts.Layout(ranks, 4 if ranks == 1 else 0, 100, "auto", "sharded")
    settings = layouts.settings_of("ppo", layout, files, tmp_path) | {"rollout.name": "builtin"}
    run_jobs(ranks, [recorded_job("ppo", settings, tmp_path / "run")], tmp_path)
    output = on_gpu.record_of(tmp_path / "run.record")["output"]
    assert "decodes in a CUDA graph. Not in a CUDA graph with flash attention: it attends in fp32." in output
    layouts.assert_matches(tmp_path / "run", layouts.truth("ppo", files.policy, files.reward, layout.lora))


@pytest.mark.parametrize(("name", "ranks"), [("sft-full", 1), ("ppo", 1), ("grpo-stale", 1), ("ppo", 2)])
def test_a_resumed_run_ends_on_the_same_weights(name, ranks, run, files, out, tmp_path):
    command = CASES[name][0]
    settings = settings_of(name, files, tmp_path) | (layouts.sharded(tmp_path) if ranks == 2 else {})
    stopped = recorded_job(command, settings, out) | {"fault": ["signal_after", 1], "exit": 1}
    run_jobs(ranks, [stopped, recorded_job(command, settings, out)], tmp_path)
    assert running.events(out, "resume")
    whole, resumed = running.metrics(run(name, ranks)), running.metrics(out)
    norm = "actor/grad_norm" if command == "ppo" else "train/grad_norm"
    assert resumed[-1][norm] == pytest.approx(whole[-1][norm], rel=0.02)
    if simulated_gpu.IS_ON:  # a real GPU's flash attention sums its gradients in no fixed order
        (weights, *_, responses), wanted = running.results(out), running.results(run(name, ranks))
        assert (weights, responses) == (wanted[0], wanted[-1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_eval(ranks, run, files, out, tmp_path):
    models = (run("ppo", 1) / "adapter", files.policy)
    options = ("--data", files.prompts, "--model", files.reward, "--max-new-tokens", 8, "rollout.name=builtin")
    words = [str(word) for word in ("eval", *models, *options, "--out", out)]
    run_jobs(ranks, [{"command": words, "record": str(tmp_path / "record")}], tmp_path)
    on_gpu.assert_fastest_paths(tmp_path / "record", ranks, on_gpu.FASTEST_SAMPLER)
    rows = evaluating.results(out).rows[len(tiny.PROMPTS) :]
    reward, tokenizer = plain.load(files.reward, classifier=True), AutoTokenizer.from_pretrained(files.reward)
    for prompt, row in zip(tiny.PROMPTS, rows, strict=True):
        wanted = plain.score(reward, tokenizer, [*prompt, tiny.assistant(row["response"].removeprefix(" "))])
        assert row["score"] == pytest.approx(wanted.item(), abs=0.1)


def test_chat_replies_as_transformers_does_and_without_cudnn(run):
    final, before = run("sft", 1) / "final", simulated_gpu.calls["cuDNN attention"]
    torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
    words = ["chat", str(final), "--temperature", "0", "--max-new-tokens", "6"]
    result = CliRunner().invoke(main, words, input="one\n", catch_exceptions=False)
    assert simulated_gpu.calls["cuDNN attention"] == before

    tokenizer = AutoTokenizer.from_pretrained(final)
    prompt = tokenizer.apply_chat_template([tiny.user("one")], add_generation_prompt=True, return_tensors="pt")
    ids = plain.load(final).to("cuda", torch.bfloat16).generate(**prompt.to("cuda"), max_new_tokens=6, do_sample=False)
    reply = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert reply and printable(reply) in result.output


@pytest.mark.parametrize(("name", "ranks"), [("sft-4bit", 1), ("ppo", 2)])
def test_an_export_of_a_checkpoint_is_the_final_model(name, ranks, run, out):
    result = running.invoke("export", run(name, ranks) / "checkpoints/global_step_2", "--out", out)
    assert result.exit_code == 0, result.output
    exported, final = (plain.load(folder).state_dict() for folder in (out, run(name, ranks) / "final"))
    torch.testing.assert_close(exported, final, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_scores_that_are_near_each_other_do_not_tie(family, ppo, out, tmp_path):
    """bf16 has no value between 100 and 100.5."""
    reward = plain.load(path := tiny.save_model(tmp_path / family, family, labels=1), classifier=True)
    if family == "llama":  # it has no bias, so one coordinate of its states stands in
        reward.model.embed_tokens.weight.data[:, 0] = 50
        reward.score.weight.data[0, 0] = 100 / 32**0.5
    else:
        reward.classifier.bias.data += 100
    reward.save_pretrained(path)
    running.run("ppo", ppo | GRPO | {"reward.model": path})
    rows = running.responses(out)
    assert len({row["score"] for row in rows}) >= 0.8 * len({row["response"] for row in rows}) > 10
