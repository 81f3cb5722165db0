"""Mixtures in bf16: divided experts, a replay of what a CUDA graph chose, and weights that are broadcast."""

from unittest.mock import Mock

import pytest
import torch.distributed as dist

from tests import simulated_gpu
from tests.helpers import faults, layouts, mixtures, on_gpu, plain, running, sglang_mock, tiny

SHORT = {"trainer.max_steps": 2, "trainer.logger": "console", "trainer.report": False}
LARGE_UPDATES = {"model.lora_rank": 0, "actor.optim.lr": 0.003, "trainer.max_steps": 3}
DIVIDED = {"engine.expert_parallel_size": 2}


@pytest.fixture(scope="module")
def runs(files, tmp_path_factory):
    """The folder of SFT in full and of PPO under LoRA, for each family, on two ranks."""
    folder, jobs = tmp_path_factory.mktemp("experts"), []
    for family in mixtures.FAMILIES:
        shared = SHORT | DIVIDED | layouts.sharded(folder) | {"model.path": mixtures.save(folder / family, family)}
        sft = {"data.train_files": files.chats, "model.lora_rank": 0, "model.router_aux_loss_coef": 0}
        ppo = {"data.train_files": files.prompts, "reward.model": files.reward, "model.lora_rank": 4}
        ppo |= {"rollout.name": "builtin", "rollout.max_new_tokens": 8, "actor.optim.lr": 0.01}
        jobs.append(running.recorded_job("sft", shared | sft | plain.optim_settings(), folder / f"sft-{family}"))
        jobs.append(running.recorded_job("ppo", shared | ppo, folder / f"ppo-{family}"))
    running.run_jobs(2, jobs, folder)
    return folder


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_divided_experts_train_as_in_plain_pytorch(family, runs):
    assert "experts divided among 2 ranks" in on_gpu.record_of(runs / f"sft-{family}.record")["output"]
    expected = plain.sft(runs / family, tiny.CHATS, 2).log
    for found, wanted in zip(running.metrics(runs / f"sft-{family}"), expected, strict=True):
        assert found["train/loss"] == pytest.approx(wanted["train/loss"], rel=0.03)
        assert found["train/grad_norm"] == pytest.approx(wanted["train/grad_norm"], rel=0.1)


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_an_update_replays_what_a_cuda_graph_chose(family, runs):
    record = on_gpu.record_of(runs / f"ppo-{family}.record")
    assert "Updates replay the sampler's experts." in record["output"] and "in a CUDA graph" in record["output"]
    assert record["warnings"] == []
    for step in running.metrics(runs / f"ppo-{family}"):
        assert step["rollout/logprob_gap"] < 0.03 and step["rollout/routing_mismatch"] < 0.1


@pytest.mark.skipif(not simulated_gpu.IS_ON, reason="the mock of SGLang has no GPU of its own")
def test_sglang_gets_its_weights_directly_by_default(ppo, files, out, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang_mock.ADMIN_KEY)
    with faults.no_weight_files(), sglang_mock.serving(files.policy) as server:
        where = {"rollout.name": "sglang", "rollout.url": server.url}
        running.run("ppo", ppo | where | LARGE_UPDATES)
    assert [body["backend"] for route, body in server.requests if route == "/init_weights_update_group"] == ["nccl"]
    last = running.metrics(out)[-1]
    assert last["rollout/logprob_gap"] < 0.03 < last["kl/per_token"]


def test_a_server_on_the_trainers_own_gpu_gets_its_weights_through_files(ppo, files, out, monkeypatch):
    """NCCL lets the two join, and refuses the first broadcast."""
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang_mock.ADMIN_KEY)
    if simulated_gpu.IS_ON:
        refusal = 400, {"success": False, "message": "Duplicate GPU detected"}
        monkeypatch.setattr(sglang_mock.SGLang, "update_weights_from_distributed", lambda *_, **__: refusal)
        monkeypatch.setattr(dist.ProcessGroupNCCL, "broadcast", Mock(side_effect=dist.DistBackendError()))
    with sglang_mock.serving(files.policy) as server:
        where = {"rollout.name": "sglang", "rollout.url": server.url}
        output = running.run("ppo", ppo | where | LARGE_UPDATES)
    assert "Not directly: " in output and "Duplicate GPU" in output
    assert not (server.is_paused or server.groups)
    assert [route for route, _ in server.requests].count("/update_weights_from_disk") == 3
    assert running.metrics(out)[-1]["rollout/logprob_gap"] < 0.03
