"""PPO against a real `vllm serve` on loopback. The tests share one server, and run in this order."""

import shutil
from unittest.mock import patch

import pytest
import urllib3

from dsrlhf.sampling.server import Client
from tests.helpers import agents, faults, own_agents, running, truncating
from tests.helpers.evaluating import evaluate
from tests.helpers.judge_mock import write_mt_bench
from tests.vllm.serving import DTYPE, GAP, KEY, ON_GPU, serving

FULL = {"model.lora_rank": 0, "actor.optim.lr": 0.0005}


@pytest.fixture(scope="module")
def url(models, tmp_path_factory):
    with serving(models.qwen2, tmp_path_factory.mktemp("server")) as address:
        yield address


@pytest.fixture
def served(large_updates, url, out, monkeypatch):
    monkeypatch.setenv("DSRLHF_ROLLOUT_API_KEY", KEY)
    where = {"rollout.name": "vllm-server", "rollout.url": url, "trainer.output_dir": out}
    return large_updates | where | {"engine.dtype": DTYPE}


def assert_follows_large_updates(out):
    rows = running.metrics(out)
    assert max(row["rollout/logprob_gap"] for row in rows) < GAP
    assert rows[-1]["kl/per_token"] > 0.1, "the updates should be large"
    assert {row["finish_reason"] for row in running.responses(out)} == {"stop", "length"}


def test_lora(served, url, out):
    assert "Each sync sends the adapter" in running.run("ppo", served)
    assert_follows_large_updates(out)
    listed = urllib3.request("GET", f"{url}/v1/models", headers={"Authorization": f"Bearer {KEY}"}).json()["data"]
    assert len(listed) == 1, "no adapter is left on the server"
    assert not any(KEY.encode() in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_episodes_ahead_of_training(served, out, tmp_path):
    running.run("ppo", served | agents.game_settings(tmp_path) | {"rollout.max_staleness": 1, "trainer.max_steps": 4})
    rows = running.metrics(out)
    assert [row["rollout/staleness"] for row in rows] == [0, 1, 1, 1]
    assert max(rows[0]["rollout/logprob_gap"], *(row["rollout/probe_gap"] for row in rows)) < GAP
    assert rows[-1]["rollout/logprob_gap"] > 0.1 and rows[-1]["episode/turns"] > 1


def test_an_agent(served, out, tmp_path):
    running.run("ppo", served | own_agents.parallel_settings(tmp_path) | {"trainer.max_steps": 2})
    assert all(row["rollout/logprob_gap"] < GAP and row["episode/turns"] == 4 for row in running.metrics(out))


def test_it_serves_as_a_teacher(large_updates, url, models, tmp_path, monkeypatch):
    monkeypatch.setenv("DSRLHF_TEACHER_API_KEY", KEY)
    settings = large_updates | {"teacher.model": models.qwen2, "rollout.name": "builtin", "rollout.temperature": 1}
    settings |= {"data.max_length": 255, "trainer.max_steps": 2}
    for name, more in {"local": {}, "served": {"teacher.url": url}}.items():
        running.run("ppo", settings | more | {"trainer.output_dir": tmp_path / name})
    local, served = (running.metrics(tmp_path / name)[-1]["teacher/kl_per_token"] for name in ("local", "served"))
    assert local > 0.02 and served == pytest.approx(local, abs=GAP)


def test_top_k_top_p_and_stop_strings(served, out):
    running.run("ppo", served | truncating.SETTINGS)
    truncating.assert_acted(out, GAP)


def test_a_stale_adapter_is_caught_and_the_run_then_resumes(served, out):
    with faults.stale_weights():
        assert "the updates do not reach it" in running.refusal("ppo", served | {"trainer.save_freq": 1}, exit_code=1)
    assert "Resuming from" in running.run("ppo", served)
    assert_follows_large_updates(out)


def test_a_server_that_cannot_serve_the_run_is_named(served, monkeypatch):
    message = running.refusal("ppo", served | {"model.lora_rank": 12}, exit_code=1)
    assert "takes no adapter of rank 12" in message
    assert "--enable-lora --max-lora-rank 16" in message
    assert "/model_info" in running.refusal("ppo", served | {"rollout.name": "sglang"}, exit_code=1)
    monkeypatch.setenv("DSRLHF_ROLLOUT_API_KEY", "another")
    assert "Put its key in DSRLHF_ROLLOUT_API_KEY" in running.refusal("ppo", served, exit_code=1)


def test_it_judges_mt_bench(url, models, out, tmp_path, monkeypatch):
    monkeypatch.setenv("DSRLHF_JUDGE_API_KEY", KEY)
    judge = ("--judge", models.qwen2, "--judge-url", f"{url}/v1", "eval.judge_max_tokens=8", "rollout.name=builtin")
    found = evaluate(out, models.llama, "--mt-bench", write_mt_bench(tmp_path / "bench"), "--max-new-tokens", 4, *judge)
    assert any(row["verdict"] for row in found.rows)
    assert found.counts[0]["unreadable_verdicts"] == 8, "random words hold no rating"


def test_two_ranks_with_lora_and_then_in_full(served, tmp_path):
    folders = {tmp_path / "lora": {}, tmp_path / "full": FULL}
    jobs = [running.arguments("ppo", served | more | {"trainer.output_dir": out}) for out, more in folders.items()]
    running.under_deepspeed(2, jobs, tmp_path)
    for out in folders:
        assert_follows_large_updates(out)


def test_full_weights_and_what_they_leave_on_the_server(served, out):
    with patch.object(Client, "ask", autospec=True, side_effect=Client.ask) as ask:
        assert "Each sync sends all weights" in running.run("ppo", served | FULL)
    routes = [call.args[1] for call in ask.call_args_list if call.args[1] != "/update_weight_version"]
    around = {tuple(routes[at - 1 : at + 2]) for at, route in enumerate(routes) if route == "/collective_rpc"}
    assert around == {("/pause?clear_cache=true", "/collective_rpc", "/resume")}
    assert_follows_large_updates(out)
    shutil.rmtree(out)
    # The server now has trained weights under any adapter.
    assert "holds the weights of an earlier run" in running.refusal("ppo", served, exit_code=1)
    running.run("ppo", served | {"rollout.merge_lora": True})
    assert_follows_large_updates(out)


@pytest.mark.skipif(ON_GPU, reason="the server runs in bf16 there, and so words its replies differently")
def test_an_evaluation_gets_the_same_replies_from_every_sampler(served, url, models, out, tmp_path):
    running.run("ppo", served | {"rollout.name": "builtin", "rollout.url": "null"})
    words = (models.qwen2, out / "adapter", "--data", models.prompts, "--rule", "length_penalty", "--max-new-tokens", 8)
    samplers = (["rollout.name=builtin"], ["rollout.name=vllm"], ["rollout.name=vllm-server", f"rollout.url={url}"])
    builtin, *others = ([row["response"] for row in evaluate(tmp_path / "e", *words, *more).rows] for more in samplers)
    assert builtin[:5] != builtin[5:]
    assert others == [builtin, builtin]
