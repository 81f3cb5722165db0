"""Starting ranks on one node and on two, and resuming on another number of them. A "node" is a launcher on loopback."""

import os
import shutil
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.helpers import faults, running
from tests.helpers.layouts import Layout, assert_matches, settings_of, truth

pytestmark = running.two_ranks

STAGES = ("sft", "train-rm", "ppo")
MANY_RUNS = running.ROOT / "tests/helpers/many_runs.py"
# Both run their command on this machine. pdsh does so through a shell, once for each host.
SSH = "#!/bin/sh\necho 127.0.0.1\n"
PDSH = """#!{python}
import subprocess, sys
hosts, *words = sys.argv[sys.argv.index("-w") + 1 :]
assert "GLOO_SOCKET_IFNAME" in " ".join(words)
line = " ".join(words).replace("--master_port=29500", "--master_port={port}")
nodes = [subprocess.Popen(line.replace("%n", str(n)), shell=True) for n in range(len(hosts.split(",")))]
sys.exit(max([node.wait() for node in nodes]))
"""


def stopped_after(step, command, settings):
    return {"command": running.arguments(command, settings), "fault": ["signal_after", step], "exit": 1}


def resumed_steps(out):
    return [event["step"] for event in running.events(out, "resume")]


@pytest.mark.slow
def test_resume_from_two_ranks_to_one_and_back(files, tmp_path):
    cases = [(command, Layout(2, lora, 100, True, "sharded")) for command in STAGES for lora in (0, 4)]
    runs = [(command, settings_of(command, layout, files, tmp_path)) for command, layout in cases]
    running.on_ranks(2, [stopped_after(1, *run) for run in runs], tmp_path)
    for run in runs:
        with faults.signal_after(2):
            running.refusal(*run, exit_code=1)
    running.on_ranks(2, [running.arguments(*run) for run in runs], tmp_path)
    for (command, layout), (_, settings) in zip(cases, runs, strict=True):
        assert resumed_steps(settings["trainer.output_dir"]) == [1, 2]
        assert_matches(settings["trainer.output_dir"], truth(command, files.policy, files.reward, layout.lora))


@pytest.fixture
def hostfile(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    (tmp_path / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    return tmp_path / "hostfile"


def with_deepspeed(hostfile):
    # With GPUs, the two nodes must not take the same one.
    hostfile.write_text("first slots=2\nsecond slots=2\n")
    return lambda node, port: (
        *(running.BIN / "deepspeed", f"--hostfile={hostfile}", "--include=first:0@second:1", "--no_ssh"),
        *(f"--node_rank={node}", "--master_addr=127.0.0.1", f"--master_port={port}", "--no_local_rank"),
    )


def with_torchrun(node, port):
    return (
        *("env", f"CUDA_VISIBLE_DEVICES={node}", running.BIN / "torchrun", "--nnodes=2", "--nproc_per_node=1"),
        *(f"--node_rank={node}", "--master_addr=127.0.0.1", f"--master_port={port}"),
    )


def on_two_nodes(launcher, jobs, folders):
    """Each node works in its own folder. Returns what the first printed."""
    port, listed = running.free_port(), running.write_jobs(jobs, folders[0])
    with ExitStack() as stack:
        logs = [folder / f"node{node}.log" for node, folder in enumerate(folders)]
        nodes = [
            stack.enter_context(
                running.started(
                    *launcher(node, port), MANY_RUNS, listed, cwd=log.parent, output=stack.enter_context(log.open("w"))
                )
            )
            for node, log in enumerate(logs)
        ]
        assert [node.wait(400) for node in nodes] == [0, 0], [log.read_text()[-4000:] for log in logs]
    return logs[0].read_text()


@pytest.mark.slow
def test_two_nodes_train_and_resume(files, hostfile, tmp_path):
    runs = {command: settings_of(command, Layout(2, 4, 100, True, "sharded"), files, tmp_path) for command in STAGES}
    on_two_nodes(with_deepspeed(hostfile), [stopped_after(2, *run) for run in runs.items()], [tmp_path] * 2)
    output = on_two_nodes(with_torchrun, [running.arguments(*run) for run in runs.items()], [tmp_path] * 2)
    assert output.count(", 2 x c") == len(runs)
    for command, settings in runs.items():
        assert resumed_steps(settings["trainer.output_dir"]) == [2]
        assert_matches(settings["trainer.output_dir"], truth(command, files.policy, files.reward, 4))


@pytest.mark.slow
def test_nodes_must_share_the_run_folder_and_the_inputs(sft, files, hostfile, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder, data in zip(folders, (files.chats, files.val_chats), strict=True):
        folder.mkdir()
        shutil.copy(data, folder / "chats.parquet")
    mistakes = ({"trainer.output_dir": "local"}, {"data.train_files": "chats.parquet"})
    jobs = [{"command": running.arguments("sft", sft | mistake), "exit": 2} for mistake in mistakes]
    output = on_two_nodes(with_deepspeed(hostfile), jobs, folders)
    assert "does not see rank 0's local" in output
    assert "finds other contents at data.train_files" in output


@pytest.mark.parametrize("nodes", [pytest.param(1, marks=running.extra), 2])
@pytest.mark.slow
def test_the_settings_start_the_launcher(nodes, files, hostfile, tmp_path, monkeypatch):
    layout = {"trainer.n_gpus_per_node": 2}
    if nodes == 2:
        if torch.cuda.is_available():
            pytest.skip("both nodes would take the first GPU")
        layout = {"trainer.n_gpus_per_node": 1, "trainer.nnodes": 2, "trainer.hostfile": hostfile}
        pdsh = PDSH.format(python=sys.executable, port=running.free_port())
        for name, text in (("ssh", SSH), ("pdsh", pdsh)):
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    out = tmp_path / "a 'run' $HOME; 运行"  # no shell may read this
    settings = settings_of("sft", Layout(2, 4, 100, True), files, tmp_path) | layout | {"trainer.output_dir": out}
    exit_code, output = running.launch(running.BIN / "dsrlhf", *running.arguments("sft", settings))
    assert (exit_code, output.count(", 2 x c")) == (0, 1), output
    assert_matches(out, truth("sft", files.policy, files.reward, 4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trainer.n_gpus_per_node": 2, "data.train_files": "missing.parquet"}, "missing.parquet"),
        ({"trainer.n_gpus_per_node": 2, "trainer.nnodes": 2, "trainer.hostfile": "hosts"}, "there is no hosts"),
        ({"trainer.nnodes": 2}, "needs trainer.n_gpus_per_node"),
        ({"trainer.n_gpus_per_node": 3, "engine.sequence_parallel_size": 2}, "does not divide the job's 3 rank(s)"),
    ],
)
def test_a_mistake_is_reported_before_any_rank_starts(changes, message, sft):
    exit_code, output = running.launch(running.BIN / "dsrlhf", *running.arguments("sft", sft | changes))
    assert (exit_code, output.count(message)) == (2, 1), output


def test_the_settings_must_agree_with_a_launcher_that_is_running(sft):
    running.run("sft", sft)  # this process is now a job of one rank
    changes = {"trainer.n_gpus_per_node": 2, "trainer.max_steps": 2}
    assert "ask for 2 rank(s), but the launcher started 1" in running.refusal("sft", sft | changes)
