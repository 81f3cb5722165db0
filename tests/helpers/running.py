"""Running stages in this process or under a launcher, and reading what they wrote."""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from dsrlhf.cli.main import main
from tests import simulated_gpu
from tests.helpers import forked, many_runs

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# Further combinations of what other cases cover one by one. With them, CI would take over an hour.
ALL_CASES = bool(os.environ.get("ALL_CASES"))

extra = pytest.mark.skipif(not ALL_CASES, reason="only with ALL_CASES=1")
two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")


def arguments(command, settings):
    return [command, *(f"{key}={value}" for key, value in settings.items())]


def invoke(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def run(command, settings):
    """Run a stage that must succeed. Returns what it printed."""
    result = invoke(*arguments(command, settings))
    assert result.exit_code == 0, result.output
    return result.output


def refusal(command, settings, exit_code=2):
    """Run a stage that must be refused, or end with that other status. Returns the message."""
    result = invoke(*arguments(command, settings))
    assert result.exit_code == exit_code, result.output
    return result.stderr


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def events(folder, *actions):
    found = [json.loads(line) for line in (Path(folder) / "events.jsonl").read_text().splitlines()]
    return [event for event in found if event["action"] in actions or not actions]


def checkpoints(folder):
    return sorted(
        int(path.name.removeprefix("global_step_")) for path in Path(folder).glob("checkpoints/global_step_*")
    )


def results(folder):
    """What a run computed: its exports and last checkpoint as bytes, its responses, and its metrics without timings."""
    folder = Path(folder)
    last = folder / "checkpoints" / f"global_step_{checkpoints(folder)[-1]}"
    files = [*folder.glob("final/*.safetensors"), *folder.glob("adapter/*.safetensors"), *last.glob("*/*.safetensors")]
    tensors = {
        f"{file.relative_to(folder)}:{name}": hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()
        for file in files
        for name, tensor in load_file(file).items()
    }
    figures = [{k: v for k, v in row.items() if not k.startswith(("timing_s/", "perf/"))} for row in metrics(folder)]
    texts = responses(folder) if (folder / "rollouts").exists() else []
    return tensors, (folder / "final" / "config.json").read_text(), figures, texts


def status(folder):
    return json.loads((Path(folder) / "status.json").read_text())


def responses(folder, kind="rollouts"):
    return pq.read_table(Path(folder) / kind).to_pylist()


def python_path(folder):
    """For a program that must find the tests' helpers and that folder's modules."""
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(folder)]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(*command, cwd=ROOT, output=subprocess.PIPE):
    """A program in a process group of its own, all of which is ended on leaving if it still runs."""
    environment = {k: v for k, v in os.environ.items() if k not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    with subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=environment | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"},
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)  # a launcher passes this on to its ranks


def launch(*command, timeout=500, cwd=ROOT):
    with started(*command, cwd=cwd) as process:
        output, _ = process.communicate(timeout=timeout)
    return process.returncode, output


def wait_until(condition, seconds=200, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def torchrun_words():
    return BIN / "torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"


def write_jobs(jobs, folder):
    (folder / "jobs.json").write_text(json.dumps(jobs))
    return folder / "jobs.json"


def under_torchrun(jobs, folder, *options):
    """Two ranks; see many_runs.py. Returns the output."""
    exit_code, output = launch(*torchrun_words(), *options, "tests/helpers/many_runs.py", write_jobs(jobs, folder))
    assert exit_code == 0, output[-6000:]
    return output


def deepspeed_words(ranks=2, port=None):
    return BIN / "deepspeed", f"--num_gpus={ranks}", "--master_addr=127.0.0.1", f"--master_port={port or free_port()}"


def deepspeed(*command, ranks=2, port=None):
    return launch(*deepspeed_words(ranks, port), *command)


def require_gpus(ranks):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"{ranks} ranks need {ranks} GPUs, or none")


def on_ranks(ranks, jobs, folder):
    """See many_runs.py. Returns the output."""
    if torch.cuda.is_available() and not simulated_gpu.IS_ON:  # a real GPU does not survive the imports and a fork
        return under_deepspeed(ranks, jobs, folder)
    return forked.on_ranks(ranks, free_port(), folder / "ranks.log", many_runs.run_jobs, jobs)


def recorded_job(command, settings, out):
    """On a GPU. Its record lies beside the run folder."""
    return {"command": arguments(command, settings | {"trainer.output_dir": out}), "record": f"{out}.record"}


def run_jobs(ranks, jobs, folder):
    """One rank is this process. Returns the output of more."""
    require_gpus(ranks)
    return many_runs.run_jobs(jobs) or "" if ranks == 1 else on_ranks(ranks, jobs, folder)


def under_deepspeed(ranks, jobs, folder):
    require_gpus(ranks)
    exit_code, output = deepspeed(
        "--no_local_rank", "tests/helpers/many_runs.py", write_jobs(jobs, folder), ranks=ranks
    )
    assert exit_code == 0, output[-6000:]
    return output
