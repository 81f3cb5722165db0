"""Runs are read back through each tracker's own reader."""

import json
import os
import shutil
import signal
import socket
import threading
from contextlib import contextmanager
from unittest.mock import patch

import mlflow
import pytest
import torch
import yaml
from hypothesis import given, strategies
from mlflow.utils.validation import _validate_metric_name
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from dsrlhf.engine.flops import peak_flops
from dsrlhf.run import trackers, tracking
from dsrlhf.run.trackers import MLflow, clean_name
from tests.helpers import faults, plain, running, tiny

TRACKED = {"trainer.logger": "[console,mlflow]", "trainer.max_steps": 6, "trainer.save_freq": 2}
ODD_NAMES = (
    'def reward(responses): return [{"score": len(r), "a//b@1": 1, "a/b_at_1": 2, "../é": 3} for r in responses]'
)


def runs_in(uri):
    client = mlflow.MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name("dsrlhf").experiment_id])


def curve(client, run, name):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))


def logged(folder, name):
    return sorted((row["step"], row[name]) for row in running.metrics(folder))


@pytest.mark.slow
def test_sqlite_holds_settings_metrics_events_and_samples(ppo, reward_function, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    out = tmp_path / "my 运行"
    settings = ppo | TRACKED | reward_function(ODD_NAMES) | {"trainer.output_dir": out}
    with faults.nan_loss([4]):
        assert "mlflow ui --backend-store-uri" in running.run("ppo", settings)
    client, (run,) = runs_in(f"sqlite:///{out.parent}/mlflow.db")
    assert (run.info.status, run.info.run_name, run.data.params["rollout.max_new_tokens"]) == (
        "FINISHED",
        "my 运行",
        "8",
    )
    assert curve(client, run, "critic/score/mean") == logged(out, "critic/score/mean")
    assert sorted(v for name, v in run.data.metrics.items() if name.startswith("reward/function/")) == [1, 2, 3]

    def artifact(name):
        return mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/{name}")

    assert artifact("events.json")["events"] == running.events(out)
    assert running.events(out, "rollback")
    best = max(
        (row for row in running.responses(out) if (row["step"], row["attempt"]) == (1, 0)), key=lambda r: r["score"]
    )
    assert artifact("rollouts/step_000001_attempt_0.json")["data"][0] == [
        best["prompt"],
        best["response"],
        best["score"],
    ]
    assert not list((tmp_path / "elsewhere").iterdir())


@given(strategies.text(max_size=300) | strategies.text("./a@ ", max_size=8))
def test_mlflow_takes_any_cleaned_name(name):
    _validate_metric_name(clean_name(name))
    assert clean_name("critic/score/mean") == "critic/score/mean"


@pytest.mark.slow
def test_a_pipeline_is_a_parent_and_resumed_stages_continue_their_runs(files, out, tmp_path):
    sections = {
        "common": {"model.path": files.policy, "model.lora_rank": 4, "trainer.max_steps": 4, "trainer.save_freq": 2},
        "sft": {"data.train_files": files.chats},
        "rm": {"data.train_files": files.pairs},
        "ppo": {"data.train_files": files.prompts, "rollout.max_new_tokens": 8},
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(sections))
    command = ("pipeline", "--recipe", tmp_path / "mine.yaml", "--out", out)
    with faults.after_step(3, faults.crash), pytest.raises(faults.Crash):
        running.invoke(*command)
    running.wait_until(lambda: not any(thread.name.startswith("dsrlhf-") for thread in threading.enumerate()))
    assert {run.info.status for run in runs_in(f"sqlite:///{out.parent}/mlflow.db")[1]} == {"FAILED"}
    assert running.invoke(*command).exit_code == 0
    assert running.invoke(*command, "ppo.trainer.max_steps=5").exit_code == 0

    client, runs = runs_in(f"sqlite:///{out.parent}/mlflow.db")
    by_name = {run.info.run_name: run for run in runs}
    assert (len(runs), {run.info.status for run in runs}) == (4, {"FINISHED"})
    assert {by_name[stage].data.tags["mlflow.parentRunId"] for stage in ("sft", "rm", "ppo")} == {
        by_name["run"].info.run_id
    }
    assert curve(client, by_name["sft"], "train/loss") == logged(out / "sft", "train/loss")
    assert curve(client, by_name["ppo"], "kl/per_token") == logged(out / "ppo", "kl/per_token")
    assert by_name["ppo"].data.tags["changed.trainer.max_steps"] == "5"


@contextmanager
def server(folder, port):
    options = ("--host=127.0.0.1", f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{folder}/server.db")

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "server.log").open("a") as log,
        running.started("mlflow", "server", *options, cwd=folder, output=log) as process,
    ):
        running.wait_until(lambda: listening() or process.poll() is not None, pause=0.2)
        assert process.poll() is None, (folder / "server.log").read_text()
        yield process


@pytest.mark.slow
def test_a_real_server_that_is_stopped_mid_run(sft, out, tmp_path, monkeypatch):
    port = running.free_port()
    uri = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("//", "//me:secret@"))
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    receipt = out / ".tracking/mlflow.json"

    with server(tmp_path, port) as process:

        def stop():
            running.wait_until(lambda: receipt.exists() and json.loads(receipt.read_text())["step"] == 3)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        with faults.after_step(3, stop):
            output = running.run("sft", sft | TRACKED)
    assert "MLflow logging is incomplete" in output
    assert "secret" not in output
    assert running.status(out).items() >= {"state": "finished", "step": 6}.items()

    with server(tmp_path, port):
        client, (run,) = runs_in(uri)
        assert curve(client, run, "train/loss") == logged(out, "train/loss")[:3]
        running.run("sft", sft | TRACKED | {"trainer.max_steps": 8})
        client, (run,) = runs_in(uri)
        assert curve(client, run, "train/loss") == logged(out, "train/loss")
        assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["events.json"]


def test_a_server_that_never_answers_stalls_nothing(sft, out, monkeypatch):
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "MLflow logging is incomplete (too slow)" in running.run("sft", sft | TRACKED)
        assert any(thread.name == "dsrlhf-MLflow" for thread in threading.enumerate()), "it should still be waiting"
    assert running.status(out)["state"] == "finished"


def test_a_tracker_that_comes_back_catches_up(sft, out, monkeypatch):
    monkeypatch.setattr(tracking, "RETRY_SECONDS", 0.05)
    original, failures = MLflow.log_points, []

    def log_points(tracker, points):
        if running.status(out)["step"] < 5:
            failures.append(1)
            raise ConnectionError("down")
        original(tracker, points)

    with (
        patch.object(MLflow, "log_points", log_points),
        faults.after_step(4, lambda: running.wait_until(lambda: len(failures) > 1)),
    ):
        assert running.run("sft", sft | TRACKED).count("MLflow failed: ConnectionError: down") == 1
    client, (run,) = runs_in(f"sqlite:///{out.parent}/mlflow.db")
    assert curve(client, run, "train/loss") == logged(out, "train/loss")


def test_tensorboard(ppo, out):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    running.run("ppo", ppo | {"trainer.logger": "tensorboard", "trainer.max_steps": 2})
    events = reader.EventAccumulator(str(out / "tensorboard")).Reload()
    assert [point.value for point in events.Scalars("critic/vf_loss")] == pytest.approx(
        [v for _, v in logged(out, "critic/vf_loss")]
    )
    assert {"settings/text_summary", "rollouts/text_summary"} <= set(events.Tags()["tensors"])
    assert not (out.parent / "mlflow.db").exists()


@pytest.mark.slow
def test_wandb_offline(ppo, out, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for steps in (2, 3):
        assert "W&B has not" not in running.run("ppo", ppo | {"trainer.logger": "wandb", "trainer.max_steps": steps})
    wandb.teardown()

    records = [record for file in sorted(out.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(file)]
    starts = [record.run for record in records if record.HasField("run")]
    assert len({run.run_id for run in starts}) == 1
    assert {item.key: item.value_json for item in starts[0].config.update}["rollout.max_new_tokens"] == "8"
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    assert sorted((row["step"], row["critic/vf_loss"]) for row in rows if "critic/vf_loss" in row) == logged(
        out, "critic/vf_loss"
    )
    assert {"events", "rollouts"} == {
        file.name.split("_")[0] for file in out.glob("wandb/offline*/files/media/table/*")
    }


@pytest.mark.slow
def test_a_copied_folder_gets_a_wandb_run_of_its_own(sft, out, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    running.run("sft", sft | {"trainer.logger": "wandb"})
    copy = shutil.copytree(out, tmp_path / "copy", symlinks=True)
    running.run("sft", sft | {"trainer.logger": "wandb", "trainer.max_steps": 2, "trainer.output_dir": copy})
    wandb.teardown()
    assert len({file.name for file in copy.glob("wandb/offline-run-*/*.wandb")}) == 2


def wandb_records(file):
    """A 7-byte header, then LevelDB's log format: pieces of records, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 2**15) and room < 7:
            at += room
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_a_missing_extra_is_refused_at_once(sft):
    with patch("importlib.util.find_spec", return_value=None):
        assert "pip install 'dsrlhf[wandb]'" in running.refusal("sft", sft | {"trainer.logger": "wandb"})


@pytest.mark.parametrize(("lora", "copies"), [(0, 1), (4, 1), (4, 2)])
@pytest.mark.sweep(1)
def test_mfu_counts_what_pytorch_counts(lora, copies, sft, out, tmp_path):
    """A second copy of a conversation shares its opening with the first, and adds little to the work."""
    model = tiny.save_model(tmp_path / "wide", hidden_size=256, intermediate_size=512, num_hidden_layers=8)
    chats = [{"messages": [tiny.user("cat"), tiny.assistant(tiny.words(30))]}] * copies
    inputs = {"model.path": model, "data.train_files": tiny.write(tmp_path / "chats.parquet", chats)}
    running.run("sft", sft | inputs | {"model.lora_rank": lora, "engine.peak_tflops": 2})
    (row,) = running.metrics(out)

    network = plain.load(model)
    network.set_attn_implementation("eager")
    if lora:
        network = get_peft_model(network, LoraConfig(r=lora, target_modules="all-linear"))
    with FlopCounterMode(display=False) as counter:
        ids = torch.zeros(1, row["perf/total_num_tokens"] // copies, dtype=torch.long)
        network(input_ids=ids).logits.sum().backward()
    assert row["perf/mfu/model"] * row["timing_s/update_model"] * 2e12 == pytest.approx(
        counter.get_total_flops(), rel=0.06
    )
    assert 0.1 < row["perf/max_host_memory_gb"] < 100


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's peak may be known")
def test_no_mfu_where_the_peak_is_unknown(sft, out):
    running.run("sft", sft)
    assert not [name for name in running.metrics(out)[0] if "mfu" in name]
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000")
    assert [peak_flops(name, torch.bfloat16) for name in names] == [989e12, 756e12, 312e12, None]


@pytest.mark.slow
def test_runs_under_one_folder_share_a_store_unless_anyone_may_write_there(sft, tmp_path):
    for name in ("sweep/a", "sweep/b", "public/c"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).parent.chmod(0o1777 if "public" in name else 0o755)
        running.run("sft", sft | {"trainer.logger": "mlflow", "trainer.output_dir": tmp_path / name})
    stores = {str(file.relative_to(tmp_path)): runs_in(f"sqlite:///{file}")[1] for file in tmp_path.rglob("mlflow.db")}
    names = {store: sorted(run.info.run_name for run in runs) for store, runs in stores.items()}
    assert names == {"sweep/mlflow.db": ["a", "b"], "public/c/mlflow.db": ["c"]}

    client, (run, _) = runs_in(f"sqlite:///{tmp_path}/sweep/mlflow.db")
    client.delete_experiment(run.info.experiment_id)
    running.run("sft", sft | {"trainer.logger": "mlflow", "trainer.output_dir": tmp_path / "sweep/d"})
    assert len(client.search_runs([client.get_experiment_by_name("dsrlhf-2").experiment_id])) == 1


def test_a_run_that_is_closed_to_others_keeps_its_store_to_itself(out):
    out.mkdir()
    out.parent.chmod(0o755)
    for mode, home in ((0o755, out.parent), (0o700, out)):
        out.chmod(mode)
        assert trackers._store_for(out) == home.resolve() / "mlflow.db"
