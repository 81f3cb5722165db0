"""Odd paths, folders that take nothing, Ctrl-C, and neighbours."""

import json
import os
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager
from itertools import count
from pkgutil import resolve_name
from unittest.mock import patch

import mlflow
import psutil
import pytest
from filelock import FileLock

from tests.helpers import evaluating, preparing, running, tiny
from tests.helpers.running import two_ranks


@pytest.mark.slow
def test_paths_with_spaces_chinese_and_signs(files, tmp_path, monkeypatch):
    here = tmp_path / "我的 实验 [1] 50%20 #a?"
    model = shutil.copytree(files.policy, here / "模型 一")
    (here / "奖励 函数.py").write_text("def 长度(solution_str): return len(solution_str)")
    prompts = preparing.jsonl(here / "提示 词.jsonl", [{"prompt": "猫 cat"}, {"prompt": "狗"}])
    recipe = {
        "common": {"model.path": str(model), "model.lora_rank": 4, "trainer.max_steps": 1},
        "sft": {"data.train_files": str(preparing.jsonl(here / "对 话.jsonl", [{"prompt": "你好", "response": "好"}]))},
        "rm": {"data.train_files": tiny.write(here / "偏 好.parquet", tiny.PAIRS)},
        "ppo": {"data.train_files": str(prompts), "rollout.max_new_tokens": 4, "reward.function": "奖励 函数.py:长度"},
    }
    (here / "配 方.yaml").write_text(json.dumps(recipe, ensure_ascii=False))
    monkeypatch.chdir(here)
    monkeypatch.setattr("dsrlhf.run.tracking.CLOSING_SECONDS", 200)
    command = ("pipeline", "--recipe", "配 方.yaml", "--out", here / "输 出")
    result = running.invoke(*command)
    assert result.exit_code == 0, result.output
    assert running.invoke(*command).output.count("already finished") == 3
    assert (
        len(evaluating.evaluate(here / "评 估", "输 出/ppo/adapter", "--data", prompts, "--rule", "format").rows) == 2
    )

    assert list(tmp_path.iterdir()) == [here]
    assert "failed" not in result.output
    store = mlflow.MlflowClient(f"sqlite:///{shutil.copy(here / 'mlflow.db', tmp_path)}")
    runs = store.search_runs([store.get_experiment_by_name("dsrlhf").experiment_id])
    assert {run.info.run_name for run in runs} == {"输 出", "sft", "rm", "ppo"}
    assert list(here.glob("mlartifacts/*/artifacts/rollouts/*.json"))


def test_a_folder_that_cannot_be_written(ppo, files, tmp_path):
    """Permissions do not bind root, so a file stands where the folder should be."""
    (tmp_path / "file").touch()
    out = tmp_path / "file/out"
    answers = preparing.jsonl(tmp_path / "answers.jsonl", [{"prompt": "a", "response": "b"}])
    for words in (
        running.arguments("ppo", ppo | {"trainer.output_dir": out}),
        ("pipeline", "--recipe", "demo", "--until", "sft", "--out", out, f"common.model.path={files.policy}"),
        ("data", "prepare", files.pairs, "--kind", "preference", "--out", out / "a.parquet"),
        ("score", answers, "--rule", "format", "--out", out / "a.parquet"),
        ("eval", files.policy, "--data", files.prompts, "--rule", "format", "--out", out),
        ("recipes", "demo", "--out", out),
    ):
        result = running.invoke(*words)
        assert result.exit_code and result.stderr.startswith("Error: Cannot write") and str(out) in result.stderr


@contextmanager
def ctrl_c_in(name, call):
    original, calls = resolve_name(name), count(1)

    def interrupted(*args, **kwargs):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGINT)
        return original(*args, **kwargs)

    with patch(name, interrupted):
        yield


PHASES = {
    "converting": ("dsrlhf.data.importing.prepare.write_rows", 1),
    "tokenising": ("dsrlhf.data.chat.ChatFormat.prompt", 2),
    "loading": ("dsrlhf.models.source.ModelSource.load", 2),
    "the first checkpoint": ("dsrlhf.run.checkpoints.save_state", 2),
    "the first validation": ("dsrlhf.workers.pool.Pool._map", 1),
    "generating": ("dsrlhf.sampling.builtin.BuiltinSampler.generate", 4),
    "scoring": ("dsrlhf.rewards.model.ModelReward.__call__", 3),
    "updating": ("dsrlhf.engine.engine.Engine.update", 2),
    "validating": ("dsrlhf.rl.validation.Validation.__call__", 2),
    "evaluating": ("dsrlhf.train.evaluating.score_answers", 2),
    "saving": ("dsrlhf.run.checkpoints.save_state", 4),
    "exporting": ("dsrlhf.models.model_folder.save_weights", 1),
}


@pytest.mark.slow
def test_ctrl_c_in_each_phase(ppo, files, tmp_path, subtests):
    (tmp_path / "mine.py").write_text("def reward(solution_str): return len(solution_str) / 10")
    prompts = preparing.jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS])
    settings = ppo | {"data.train_files": prompts, "data.val_files": files.prompts, "trainer.max_steps": 2}
    settings |= {"reward.function": f"{tmp_path}/mine.py:reward", "reward.workers": 1}
    settings |= {"eval.files": files.prompts, "eval.rule": "format"}
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "whole"})
    others = set(psutil.Process().children())
    for phase, moment in PHASES.items():
        with subtests.test(phase):
            own = settings | {"trainer.output_dir": (out := tmp_path / phase)}
            with ctrl_c_in(*moment):
                message = running.refusal("ppo", own, exit_code=1)
            assert "same command" in message
            assert (running.status(out)["state"], running.status(out)["reason"]) == ("stopped", "interrupted")
            assert set(psutil.Process().children()) <= others
            running.run("ppo", own)
            assert running.results(out) == running.results(tmp_path / "whole")


@two_ranks
@pytest.mark.slow
def test_two_jobs_at_once_on_loopback_and_ctrl_c_for_one(sft, tmp_path):
    def command(name, steps):
        own = {"trainer.output_dir": tmp_path / name, "trainer.max_steps": steps, "trainer.n_gpus_per_node": 2}
        return sys.executable, "-m", "dsrlhf", *running.arguments("sft", sft | own)

    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        long = stack.enter_context(running.started(*command("很 长", 10**6), output=log))
        exit_code, output = running.launch(*command("short", 2))
        assert exit_code == 0, output
        running.wait_until(lambda: len(running.checkpoints(tmp_path / "很 长")) > 1)
        ranks = psutil.Process(long.pid).children(recursive=True)
        sockets = [connection for rank in ranks for connection in rank.net_connections()]
        assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {"127.0.0.1"}
        os.killpg(long.pid, signal.SIGINT)
        assert long.wait(100) == 1
    assert len(ranks) >= 2 and psutil.wait_procs(ranks, timeout=20)[1] == []
    assert running.status(tmp_path / "很 长")["step"] == running.checkpoints(tmp_path / "很 长")[-1]
    assert "Traceback" not in (tmp_path / "log").read_text()


@two_ranks
@pytest.mark.slow
def test_a_launchers_port_that_is_taken(sft):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        exit_code, output = running.deepspeed("--module", "dsrlhf", *running.arguments("sft", sft), port=port)
    assert exit_code == 2 and "Traceback" not in output, output
    assert output.count(f"cannot meet on port {port}: Address already in use") == 1


def test_two_evaluations_cannot_share_a_folder(files, tmp_path):
    with FileLock(tmp_path / ".lock"):
        message = evaluating.evaluate(tmp_path, files.policy, "--data", files.prompts, "--rule", "format", exit_code=2)
    assert f"Another run is using {tmp_path}" in message
