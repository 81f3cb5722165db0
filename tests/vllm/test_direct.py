"""Direct transfer of a mixture to a real `vllm serve`. The tests share one server, and the last one kills it."""

import os
import signal
from unittest.mock import patch

import psutil
import pytest
import torch
import urllib3

from dsrlhf.sampling.vllm_server import VLLMServer
from tests.helpers import faults, layouts, running
from tests.vllm.serving import DTYPE, GAP, KEY, ON_GPU, serving

pytestmark = pytest.mark.skipif(0 < torch.cuda.device_count() < 3, reason="the server needs a GPU of its own")
DIRECT = {"rollout.weight_sync": "direct"}  # so that every transfer is a step's, and none a trial


@pytest.fixture(scope="module")
def url(models, tmp_path_factory):
    more = ("--weight-transfer-config", '{"backend": "nccl"}', "--load-format", "dummy")
    variables = {"CUDA_VISIBLE_DEVICES": 2} if ON_GPU else {}
    with serving(models.qwen3_moe, tmp_path_factory.mktemp("server"), *more, lora=False, **variables) as address:
        yield address


@pytest.fixture
def served(large_updates, models, url, out, monkeypatch):
    monkeypatch.setenv("DSRLHF_ROLLOUT_API_KEY", KEY)
    where = {"rollout.name": "vllm-server", "rollout.url": url, "trainer.output_dir": out, "data.val_files": "null"}
    return large_updates | where | {"model.path": models.qwen3_moe, "engine.dtype": DTYPE, "rollout.retries": 0}


def after_blocks(count, action):
    original, blocks = VLLMServer.receive, []

    def receive(server, *block):
        blocks.append(block)
        if len(blocks) == count:
            action()
        original(server, *block)

    return patch.object(VLLMServer, "receive", receive)


def test_from_divided_experts_by_default_and_with_no_file(served, out, tmp_path):
    settings = served | layouts.sharded(tmp_path) | {"engine.expert_parallel_size": 2}
    job = {"command": running.arguments("ppo", settings), "fault": ["gloo_for_nccl"]}
    assert "rank 0 broadcasts" in running.on_ranks(2, [job], tmp_path)
    rows = running.metrics(out)
    print("gaps", [row["rollout/logprob_gap"] for row in rows])
    assert max(row["rollout/logprob_gap"] for row in rows) < GAP
    assert rows[-1]["kl/per_token"] > 0.1, "the updates should be large"


def test_a_trainer_that_ends_in_mid_transfer_leaves_it_paused_and_then_resumes(served, url, out):
    settings = served | DIRECT | {"model.lora_rank": 0, "actor.optim.lr": 0.0005, "rollout.max_staleness": 1}
    original, ends = VLLMServer.end_update, []

    def end_update(server):
        ends.append(server)
        if len(ends) == 2:
            raise server.client.error("was cut off.")
        original(server)

    with faults.gloo_for_nccl():
        with patch.object(VLLMServer, "end_update", end_update):
            running.refusal("ppo", settings, exit_code=1)
        assert urllib3.request("GET", f"{url}/is_paused").json()["is_paused"]
        running.run("ppo", settings)
    rows = running.metrics(out)
    assert rows[-1]["rollout/probe_gap"] < GAP < rows[-1]["rollout/logprob_gap"]


def test_a_server_that_is_killed_in_mid_transfer_leaves_a_saved_run(served, url, out):
    port = url.rpartition(":")[2]
    (server,) = (child for child in psutil.Process().children() if port in child.cmdline())
    with faults.gloo_for_nccl(), after_blocks(9, lambda: os.killpg(server.pid, signal.SIGKILL)):
        assert "did not answer /update_weights" in running.refusal("ppo", served | DIRECT, exit_code=1)
    assert running.checkpoints(out)[-1] == 1
