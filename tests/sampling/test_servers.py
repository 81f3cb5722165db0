"""PPO over HTTP, against a mock of SGLang. tests/vllm has the same against a real vLLM server."""

from unittest.mock import patch

import pytest
from peft import LoraConfig

from dsrlhf.engine.engine import Engine
from tests.helpers import faults, running, sglang_mock, tiny, truncating

FULL = {"model.lora_rank": 0, "actor.optim.lr": 0.003}
FILES = {"rollout.weight_sync": "files"}  # a GPU would first try to send them directly


@pytest.fixture
def server(files):
    with sglang_mock.serving(files.policy) as mock:
        yield mock


@pytest.fixture
def served(ppo, server, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang_mock.ADMIN_KEY)
    where = {"rollout.name": "sglang", "rollout.url": server.url}
    return ppo | where | {"trainer.max_steps": 3, "actor.optim.lr": 0.03, "rollout.temperature": 0.7, "rollout.n": 3}


@pytest.mark.parametrize(
    "changes", [{}, FULL | FILES, {"rollout.merge_lora": True} | FILES], ids=["adapter", "full", "merged"]
)
@pytest.mark.sweep(1)
def test_the_server_follows_large_updates(changes, served, server, out):
    running.run("ppo", served | changes)
    rows, routes = running.metrics(out), [route for route, _ in server.requests]
    assert rows[-1]["kl/per_token"] > 0.05
    assert max(row["rollout/logprob_gap"] for row in rows) < 1e-4
    assert {row["finish_reason"] for row in running.responses(out)} == {"stop", "length"}
    assert (routes.count("/update_weights_from_disk"), routes.count("/load_lora_adapter")) == (
        (3, 0) if changes else (0, 3)
    )
    assert not server.adapters
    assert not (out / ".sampler").exists()


def test_each_route_gets_its_own_key(served, server, out, monkeypatch):
    server.api_key = "a-users-key"
    monkeypatch.setenv("DSRLHF_ROLLOUT_API_KEY", server.api_key)
    output = running.run("ppo", served | FULL | {"trainer.max_steps": 1})
    megabytes = (out / "final/model.safetensors").stat().st_size / 1e6
    assert float(output.partition("rank 0 writes ")[2].split()[0]) * 1000 == pytest.approx(megabytes, rel=0.05)
    assert not any(sglang_mock.ADMIN_KEY.encode() in file.read_bytes() for file in out.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("admin_key", "message"),
    [(None, "It must run as: SGLANG_ADMIN_API_KEY=KEY python -m"), ("another", "Put its key in SGLANG_ADMIN_API_KEY")],
)
def test_a_server_that_would_refuse_the_weights_is_found_before_a_model_loads(admin_key, message, served, server):
    server.admin_key = admin_key
    with patch.object(Engine, "__init__") as loading:
        assert message in running.refusal("ppo", served, exit_code=1)
    loading.assert_not_called()


def test_a_reload_that_may_still_run_is_not_sent_again(served, server):
    server.reload_seconds = 1.5
    message = running.refusal("ppo", served | FULL | {"rollout.timeout_seconds": 1}, exit_code=1)
    assert "did not answer /update_weights_from_disk: " in message
    assert sum(route == "/update_weights_from_disk" for route, _ in server.requests) == 1


@pytest.mark.slow
def test_top_k_top_p_and_stop_strings_reach_the_server(served, server, out):
    running.run("ppo", served | truncating.SETTINGS)
    truncating.assert_acted(out, gap=1e-4)
    asked = [body["sampling_params"] for route, body in server.requests if route == "/generate"]
    assert {(each["top_k"], each["top_p"], *each["stop"]) for each in asked} == {(40, 0.6, *truncating.STOP)}


def test_a_cache_that_outlives_the_weights_is_caught(served):
    with patch("dsrlhf.sampling.sglang_server.SGLangServer.clear_cache"):
        assert "Its weights are stale" in running.refusal("ppo", served | FULL, exit_code=1)


@pytest.mark.slow
def test_several_servers_each_get_the_weights_and_a_share_of_the_requests(served, server, files, out):
    with sglang_mock.serving(files.policy) as other:
        running.run("ppo", served | {"rollout.url": f"[{server.url},{other.url}/v1/]"})
    assert [sum(route == "/generate" for route, _ in each.requests) for each in (server, other)] == [24, 21]
    assert max(row["rollout/logprob_gap"] for row in running.metrics(out)) < 1e-4


@pytest.mark.slow
def test_passing_trouble_changes_nothing(served, server, out, tmp_path):
    running.run("ppo", served | {"trainer.output_dir": tmp_path / "calm"})
    server.troubles += [503, "drop", 429, 9.0, 500]
    running.run("ppo", served | {"rollout.timeout_seconds": 8})
    assert not server.troubles
    assert running.results(out) == running.results(tmp_path / "calm")


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (503, "answered /generate with status 503"),
        ("drop", "did not answer /generate in 2 tries"),
        (4.0, "Raise rollout.timeout_seconds"),
        (401, "Put its key in DSRLHF_ROLLOUT_API_KEY"),
    ],
)
@pytest.mark.slow
def test_lasting_trouble_ends_the_run_and_it_then_resumes(trouble, message, served, server, out):
    running.run("ppo", served | {"trainer.max_steps": 1})
    server.troubles += [trouble] * 100
    impatient = {"rollout.retries": 1, "rollout.timeout_seconds": 3, "rollout.max_num_seqs": 1}
    found = running.refusal("ppo", served | impatient, exit_code=1)
    assert message in found
    assert server.url in found
    assert "\x1b" not in found
    assert 100 - len(server.troubles) == (1 if trouble == 401 else 2), "no request should follow the one that failed"
    server.troubles.clear()
    assert "Resuming from" in running.run("ppo", served)
    assert running.status(out)["state"] == "finished"


def test_no_server_or_the_wrong_kind(served):
    nobody = {"rollout.url": f"http://127.0.0.1:{running.free_port()}", "rollout.retries": 0}
    assert "python -m sglang.launch_server --model-path" in running.refusal("ppo", served | nobody, exit_code=1)
    assert "vllm serve" in running.refusal("ppo", served | {"rollout.name": "vllm-server"}, exit_code=1)


def test_a_stale_adapter_is_caught(served):
    with faults.stale_weights():
        assert "the updates do not reach it" in running.refusal("ppo", served, exit_code=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.name": "sglang"}, "needs rollout.url"),
        ({"rollout.url": "http://127.0.0.1:1"}, "rollout.url does nothing with rollout.name=auto"),
        ({"rollout.name": "sglang", "rollout.url": "127.0.0.1:1"}, "is not an address"),
        ({"rollout.name": "sglang", "rollout.url": "http://me:secret@127.0.0.1:1"}, "has a login"),
        ({"rollout.name": "builtin", "rollout.gpu_memory_utilization": 0.4}, "Remove it, or use vllm"),
        ({"rollout.merge_lora": True, "model.lora_rank": 0}, "does nothing with model.lora_rank=0"),
        ({"rollout.tensor_model_parallel_size": 2}, "does not divide the job's 1 rank(s)"),
    ],
)
def test_settings_that_cannot_act_are_refused(changes, message, ppo):
    found = running.refusal("ppo", ppo | changes)
    assert message in found
    assert "secret" not in found


@pytest.mark.parametrize(
    ("family", "changes", "sends_adapter"),
    [
        ("qwen3_moe", {}, False),
        ("qwen3_moe", {"model.lora_targets": "[q_proj,up_proj]"}, False),
        ("qwen3_moe", {"model.lora_targets": "[q_proj,v_proj]"}, True),
        ("qwen3_moe", {"model.lora_experts": False}, True),
        ("llama", {"model.add_tokens": "[<new>]"}, False),
    ],
)
@pytest.mark.sweep(2)
def test_a_server_is_asked_to_take_adapters_only_if_peft_would_save_plain_ones(
    family, changes, sends_adapter, served, server, out, tmp_path
):
    settings = served | changes | {"model.path": tiny.save_model(tmp_path / "model", family), "trainer.max_steps": 1}
    server.admin_key = None
    assert ("--enable-lora" in running.refusal("ppo", settings, exit_code=1)) == sends_adapter
    running.run("ppo", {key: value for key, value in settings.items() if key not in ("rollout.name", "rollout.url")})
    saved = LoraConfig.from_pretrained(out / "adapter")
    assert (not saved.target_parameters and not saved.trainable_token_indices) == sends_adapter
