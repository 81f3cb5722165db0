"""Wherever a model is named, a run, a checkpoint and an adapter give what the exported model gives."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import dsrlhf
from dsrlhf.cli.main import main
from dsrlhf.config.model_paths import weights_folder
from tests.helpers import running, tiny

SHORT = {"engine.dtype": "fp32", "trainer.logger": "console", "trainer.report": False, "trainer.max_steps": 1}
# Each is the run's method, and a path in its folder.
KINDS = {
    "run": ("lora", ""),
    "checkpoint": ("lora", "checkpoints/global_step_2"),
    "adapter": ("lora", "adapter"),
    "full checkpoint": ("full", "checkpoints/global_step_1"),
}
ANSWERS = [{"prompt": "the cat", "response": text} for text in ("yes", "no dog")]


@pytest.fixture(scope="module")
def runs(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for method, rank in (("lora", 4), ("full", 0)):
        settings = SHORT | {"model.path": files.policy, "model.lora_rank": rank, "optim.lr": 0.01}
        settings |= {"trainer.max_steps": 2, "trainer.save_freq": 1}
        dsrlhf.sft(settings | {"trainer.output_dir": folder / method / "sft"}, data=files.chats)
        dsrlhf.train_rm(settings | {"trainer.output_dir": folder / method / "rm"}, data=files.pairs)
    return folder


def models_at(runs, method, path):
    return SimpleNamespace(policy=runs / method / "sft" / path, scorer=runs / method / "rm" / path)


@pytest.fixture(scope="module")
def expected(runs, files):
    """By place and method: what the exported models give."""

    @cache
    def exported(method):
        named = models_at(runs, method, KINDS["run" if method == "lora" else "full checkpoint"][1])
        return SimpleNamespace(**{role: dsrlhf.export(at, runs / method / role) for role, at in vars(named).items()})

    return cache(lambda place, method: place(exported(method), files, runs / method / place.__name__))


def first_step(train, settings, data, out):
    (row,) = train(SHORT | settings | {"trainer.output_dir": out}, data=data).metrics
    assert not (out / ".merged").exists()
    # An adapter that goes on training has other gradients than a new one.
    return {name: row[name] for name in row if not name.startswith(("timing_s/", "perf/")) and "grad_norm" not in name}


def command(*words):
    result = running.invoke(*words)
    assert result.exit_code == 0, result.output
    return result.output


def as_the_model_to_train(models, files, out):
    return first_step(dsrlhf.sft, {"model.path": models.policy}, files.chats, out)


def as_reward_model_to_train_and_its_teacher(models, files, out):
    return first_step(dsrlhf.train_rm, {"model.path": models.scorer, "teacher.model": models.scorer}, files.pairs, out)


def as_dpos_reference(models, files, out):
    return first_step(dsrlhf.dpo, {"model.path": files.policy, "ref.model.path": models.policy}, files.pairs, out)


def as_ppos_other_roles(models, files, out):
    settings = dict.fromkeys(("ref.model.path", "teacher.model"), models.policy)
    settings |= dict.fromkeys(("critic.model.path", "reward.model", "reward.parts.second.model"), models.scorer)
    return first_step(
        dsrlhf.ppo, settings | {"model.path": files.policy, "rollout.max_new_tokens": 4}, files.prompts, out
    )


def as_a_judge(models, files, out):
    settings = {"reward.judge": models.policy, "reward.judge_max_tokens": 4, "reward.judge_cache": out}
    out.mkdir()
    (out / "prompt.txt").write_text("{answer}")
    dsrlhf.score(ANSWERS, settings | {"reward.judge_prompt": out / "prompt.txt", "engine.dtype": "fp32"})
    return [json.loads(line)["reply"] for line in (out / "verdicts.jsonl").read_text().split("\n") if line]


def in_eval(models, files, out):
    settings = {"eval.model": models.scorer, "eval.max_new_tokens": 4, "engine.dtype": "fp32"}
    rows = dsrlhf.evaluate(models.policy, settings, data=files.prompts, out=out).rows
    return {f"{number} {row['response']}": row["score"] for number, row in enumerate(rows)}


def in_score(models, files, out):
    rows = dsrlhf.score(ANSWERS, {"reward.model": models.scorer, "engine.dtype": "fp32"}, standardise=True)
    return [row["score"] for row in rows]


def in_data_pairs(models, files, out):
    file = out.with_suffix(".parquet")
    options = ("--policy", models.policy, "--model", models.scorer, "--max-new-tokens", 4, "--out", file)
    command("data", "pairs", files.prompts, *options, "engine.dtype=fp32")
    return {str(row["chosen"]): row["chosen_score"] for row in pq.read_table(file).to_pylist()}


def in_chat(models, files, out):
    words = ["chat", str(models.policy), "--temperature", "0", "--max-new-tokens", "8"]
    result = CliRunner().invoke(main, words, input="the cat\n", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output.replace(str(models.policy), "")


def in_data_inspect(models, files, out):
    return command("data", "inspect", files.chats, "--model", models.policy).replace(str(models.policy), "")


def in_plan(models, files, out):
    keys = (f"model.path={models.policy}", f"ref.model.path={models.policy}/", f"reward.model={models.scorer}")
    return json.loads(command("plan", "ppo", *keys, "model.lora_rank=0", "--json"))["at_rest"]["actor"]


PLACES = [
    as_the_model_to_train,
    as_reward_model_to_train_and_its_teacher,
    as_dpos_reference,
    as_ppos_other_roles,
    as_a_judge,
    in_eval,
    in_score,
    in_data_pairs,
    in_chat,
    in_data_inspect,
    in_plan,
]


@pytest.mark.sweep(8)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.at_most(18)
def test_each_kind_in_each_place_gives_what_its_export_gives(place, kind, runs, expected, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    method, path = KINDS[kind]
    found = place(models_at(runs, method, path), files, tmp_path / "out")
    assert found
    assert found == pytest.approx(expected(place, method), abs=2e-4)
    assert not list(tmp_path.glob(".dsrlhf-merged*"))


def test_the_two_trained_models_and_their_base_can_be_told_apart(expected, files, out):
    base = as_the_model_to_train(files, files, out)
    losses = [row["train/loss"] for row in (base, *(expected(as_the_model_to_train, one) for one in ("lora", "full")))]
    assert len({round(loss, 2) for loss in losses}) == 3


def test_what_a_run_folder_stands_for(runs, tmp_path):
    run = shutil.copytree(runs / "lora/sft", tmp_path / "run")
    assert weights_folder(str(run)) == run / "final"
    status = running.status(run)
    (run / "status.json").write_text(json.dumps(status | {"state": "running"}))
    assert weights_folder(str(run)) == run / "checkpoints/global_step_2/model"
    (run / "status.json").write_text(json.dumps(status))
    shutil.rmtree(run / "final")
    assert weights_folder(str(run)) == run / "adapter"
    for name in ("adapter", "checkpoints/global_step_1", "checkpoints/global_step_2"):
        shutil.rmtree(run / name)
    with pytest.raises(dsrlhf.InputError, match="has saved no step"):
        weights_folder(str(run))
    with pytest.raises(dsrlhf.InputError, match=r"several runs\. Name one: .*rm, .*sft"):
        weights_folder(str(runs / "lora"))


def test_a_run_from_a_checkpoint_keeps_its_template_and_tokens_and_can_itself_be_exported(sft, tmp_path):
    template = tiny.CHATML.replace("\n{{ m.content", "\nred {{ m.content")
    first = dsrlhf.sft(sft | {"model.chat_template": template, "model.add_tokens": "<new>", "optim.lr": 0.01})
    checkpoint = first.folder / "checkpoints/global_step_1"
    ours, theirs = (
        dsrlhf.sft(sft | {"model.path": path, "trainer.output_dir": tmp_path / name})
        for name, path in (("ours", checkpoint), ("theirs", first.model))
    )
    assert ours.metrics[0]["train/loss"] == pytest.approx(theirs.metrics[0]["train/loss"], abs=1e-5)
    with pytest.raises(dsrlhf.InputError, match=r"Repeat its run's model\.chat_template"):
        dsrlhf.sft(sft | {"model.path": None, "model.adapter": checkpoint, "trainer.output_dir": tmp_path / "no"})
    shutil.rmtree(first.folder)
    exported = dsrlhf.export(ours, tmp_path / "exported")
    assert (exported / "chat_template.jinja").read_text() == template
    assert "<new>" in (exported / "tokenizer.json").read_text()


def test_a_checkpoint_keeps_its_runs_eos_token(sft, tmp_path):
    first = dsrlhf.sft(sft | {"data.eos_token": "</think>"})
    exported = dsrlhf.export(first, tmp_path / "exported")
    for name in ("tokenizer_config.json", "generation_config.json"):
        assert (exported / name).read_text() == (first.model / name).read_text()
    adapter = {"model.adapter": first.folder / "checkpoints/global_step_1", "trainer.output_dir": tmp_path / "no"}
    with pytest.raises(dsrlhf.InputError, match=r"had data\.eos_token=</think>"):
        dsrlhf.sft(sft | adapter)


def test_a_reward_model_is_no_policy_even_with_tied_embeddings(runs, sft):
    with pytest.raises(dsrlhf.InputError, match="is a reward model or a critic"):
        dsrlhf.sft(sft | {"model.path": runs / "full/rm"})


@pytest.mark.parametrize(("start", "rank"), [("adapter", 2), ("another shape", 0), ("policy", 0)])
def test_a_critic_is_exported_on_the_model_that_it_started_from(start, rank, runs, ppo, tmp_path):
    scorer = {
        "adapter": runs / "lora/rm/adapter",
        "another shape": tiny.save_model(tmp_path / "deep", labels=1, num_hidden_layers=3),
        "policy": runs / "full/sft/checkpoints/global_step_1",
    }[start]
    key = "critic.model.path" if start == "policy" else "reward.model"
    policy = runs / "lora/sft/checkpoints/global_step_1"
    run = dsrlhf.ppo(ppo | {"model.path": policy, "model.lora_rank": rank, key: scorer}).folder.rename(
        tmp_path / "moved"
    )
    before, after, wanted = (
        load_file(dsrlhf.export(model, tmp_path / f"out-{number}") / "model.safetensors")
        for number, model in enumerate([*(run / f"checkpoints/global_step_{step}/critic" for step in (0, 1)), scorer])
    )
    assert all(torch.allclose(before[name], wanted[name], atol=1e-6) for name in wanted)
    assert not all(torch.equal(before[name], after[name]) for name in before)


@running.two_ranks
@pytest.mark.slow
def test_two_ranks_share_one_merge(runs, expected, files, out, tmp_path):
    reference = runs / "full/sft/checkpoints/global_step_1"
    settings = SHORT | {"model.path": files.policy, "ref.model.path": reference, "data.train_files": files.pairs}
    running.run_jobs(2, [running.arguments("dpo", settings | {"trainer.output_dir": out})], tmp_path)
    wanted = expected(as_dpos_reference, "full")["train/loss"]
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(wanted, abs=1e-4)
