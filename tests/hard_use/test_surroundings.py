"""Schedulers' signals, folders that move, servers and ranks that misbehave, and settings of absurd size."""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from unittest.mock import patch

import mlflow
import psutil
import pytest

from tests.helpers import faults, judge_mock, running, sglang_mock
from tests.helpers.loopback import QuietHandler, on_loopback
from tests.helpers.preparing import jsonl, written


@pytest.mark.parametrize(
    "setting",
    [
        "rollout.n=1000000",
        "model.lora_rank=1000000000",
        "reward.timeout_seconds=1e12",
        "rollout.timeout_seconds=1e12",
        "engine.timeout_minutes=1e15",
        "reward.workers=100000",
        "eval.n=1000000",
        "data.max_length=1000000000000",
        "actor.ppo_epochs=1000000000",
        "data.batch_ramp_steps=1000000000000",
    ],
)
def test_a_setting_past_its_limit_is_refused(setting, ppo, out):
    assert f"{setting} is over the limit of " in running.refusal("ppo", ppo | dict([setting.split("=")]))
    assert not out.exists()


def test_the_longest_time_limits_work(ppo, reward_function):
    function = reward_function("def reward(responses): return map(len, responses)")
    running.run("ppo", ppo | function | {"reward.timeout_seconds": 1e8, "engine.timeout_minutes": 1e6})


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGHUP"])
def test_a_warning_signal_saves_the_run_unless_it_is_ignored(name, sft, out):
    settings = sft | {"trainer.max_steps": 5}
    before = signal.signal(signal.Signals[name], signal.SIG_DFL)
    try:
        with faults.signal_after(3, name):
            assert f"Ended by {name}. Step 3 is saved" in running.refusal("sft", settings, 1)
        assert (running.status(out)["state"], running.checkpoints(out)[-1]) == ("stopped", 3)
        signal.signal(signal.Signals[name], signal.SIG_IGN)
        with faults.signal_after(4, name):
            running.run("sft", settings)
    finally:
        signal.signal(signal.Signals[name], before)


@pytest.mark.slow
@running.two_ranks
def test_the_launcher_passes_a_warning_on(sft, out):
    words = running.arguments("sft", sft | {"trainer.max_steps": 10**6, "trainer.n_gpus_per_node": 2})
    with running.started(sys.executable, "-m", "dsrlhf", *words) as job:
        running.wait_until(lambda: (out / "status.json").exists() and running.status(out)["step"])
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=100)
    status = running.status(out)
    assert (status["state"], running.checkpoints(out)[-1]) == ("stopped", status["step"])


@pytest.mark.slow
@pytest.mark.parametrize("make", [os.openpty, os.pipe], ids=["terminal", "pipe"])
def test_a_hang_up_that_takes_the_output_along_still_saves(make, sft, out):
    ours, theirs = make()
    words = running.arguments("sft", sft | {"trainer.max_steps": 10**6, "trainer.save_freq": 0})
    reset = "import signal, dsrlhf.cli.main as m; signal.signal(signal.SIGHUP, signal.SIG_DFL); m.main()"
    with running.started(sys.executable, "-c", reset, *words, output=theirs) as job:
        os.close(theirs)
        while not ((out / "status.json").exists() and running.status(out)["step"]):
            assert os.read(ours, 2**16)
        job.send_signal(signal.SIGSTOP)
        os.close(ours)
        for number in (signal.SIGHUP, signal.SIGCONT):
            job.send_signal(number)
        job.wait(100)
    status = running.status(out)
    assert (status["state"], running.checkpoints(out)[-1]) == ("stopped", status["step"])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_a_copied_folder_resumes_without_touching_the_original(ppo, out, tmp_path):
    settings = ppo | {"trainer.logger": "mlflow", "trainer.max_steps": 2, "data.val_files": ppo["data.train_files"]}
    (tmp_path / "mlflow.db").write_text("the user's, so the run keeps a store of its own")
    running.run("ppo", settings)
    before, copy = contents(out), shutil.copytree(out, tmp_path / "copy")
    running.run("ppo", settings | {"trainer.output_dir": copy, "trainer.max_steps": 3})
    assert contents(out) == before
    client = mlflow.MlflowClient(f"sqlite:///{copy}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("dsrlhf").experiment_id])
    names = [file.path for file in client.list_artifacts(run.info.run_id, "validation")]
    assert names == [f"validation/step_00000{step}_attempt_0.json" for step in (0, 2, 3)]


@pytest.mark.slow
def test_in_an_outside_store_a_copy_gets_its_own_run_and_a_moved_folder_keeps_its_run(sft, out, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    settings = sft | {"trainer.logger": "mlflow"}
    running.run("sft", settings)
    running.run(
        "sft", settings | {"trainer.output_dir": shutil.copytree(out, tmp_path / "copy"), "trainer.max_steps": 2}
    )
    running.run("sft", settings | {"trainer.output_dir": out.rename(tmp_path / "moved"), "trainer.max_steps": 3})
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/store.db")
    runs = client.search_runs([client.get_experiment_by_name("dsrlhf").experiment_id])
    steps = {
        run.data.tags["dsrlhf.folder"]: len(client.get_metric_history(run.info.run_id, "train/loss")) for run in runs
    }
    assert steps == {str(tmp_path / "copy"): 2, str(tmp_path / "moved"): 3}


@pytest.mark.parametrize(("pause", "least"), [("0.5", 0.5), ("soon", 0), ("nan", 0)])
def test_a_judge_that_asks_for_a_pause_is_asked_again(pause, least, tmp_path):
    replies = ["[[10]]", (429, {"Retry-After": pause}, "busy")]
    with judge_mock.judging(lambda text: replies.pop()) as judge:
        source = jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": "a"}])
        (row,) = written(tmp_path / "b.parquet", "score", source, "--judge", "j", "--judge-url", judge.url).rows
    assert (row["score"] > 0, judge.times[1] - judge.times[0] >= least) == (True, True)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"], ids=["headers", "body"])
def test_a_judge_that_trickles_bytes_meets_the_time_limit(start, tmp_path):
    class Trickling(QuietHandler):
        def do_POST(self):
            with suppress(OSError):
                self.wfile.write(start)
                for _ in range(400):
                    time.sleep(0.05)
                    self.wfile.write(b" ")

    with on_loopback(Trickling) as address:
        words = ("score", jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": "a"}]), "--judge", "j")
        words += ("--judge-url", address, "reward.timeout_seconds=0.3", "reward.judge_retries=1")
        result = running.invoke(*words, "--out", tmp_path / "b.parquet")
    assert (result.exit_code, "did not answer in 2 tries" in result.stderr, "timed out" in result.stderr) == (
        1,
        True,
        True,
    )


def generated(*triples):
    return {"meta_info": {"finish_reason": {"type": "stop"}, "output_token_logprobs": triples}}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (generated([-1.0, 320, None]), "the token id 320, and the model has 320 tokens"),
        (generated([-1.0, -1, None]), "the token id -1"),
        (generated([-1.0, "a", None]), "the token id 'a'"),
        (generated(["a", 5, None]), "a number as the log-prob"),
        (generated(*[[-1.0, 5, None]] * 9), "returned 9 tokens"),
        ("<html>", "an answer of an unknown form"),
        ([], "an answer of an unknown form"),
    ],
)
@pytest.mark.sweep(3)
def test_a_sampler_server_that_answers_nonsense_is_named(answer, cause, ppo, files, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang_mock.ADMIN_KEY)
    with sglang_mock.serving(files.policy) as server, patch.object(server, "generate", return_value=(200, answer)):
        where = {"rollout.name": "sglang", "rollout.url": server.url, "algorithm.adv_estimator": "grpo"}
        message = running.refusal("ppo", ppo | where, exit_code=1)
    assert server.url in message
    assert cause in message


@pytest.mark.slow
@running.two_ranks
def test_a_rank_that_is_stopped_is_reported(sft, out, tmp_path):
    words = running.arguments("sft", sft | {"trainer.max_steps": 10**6, "engine.timeout_minutes": 0.25})
    with running.started(*running.torchrun_words(), "-m", "dsrlhf", *words) as job:
        running.wait_until(lambda: (out / "status.json").exists() and running.status(out)["step"])
        (second,) = (rank for rank in psutil.Process(job.pid).children() if rank.environ().get("RANK") == "1")
        second.suspend()
        try:
            running.wait_until(lambda: running.status(out)["state"] == "failed", seconds=100)
            running.wait_until(lambda: sum(running.is_alive(r.pid) for r in psutil.Process(job.pid).children()) == 1)
        finally:
            second.kill()
        output, _ = job.communicate(timeout=100)
    assert "Error: Another rank did not answer within engine.timeout_minutes" in output
    assert "gloo" not in output
