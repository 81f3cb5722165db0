"""Direct weight transfer, to a mock of SGLang that joins as its source does. tests/vllm has a real vLLM server."""

import pytest

from dsrlhf.sampling.broadcast import Meeting
from dsrlhf.sampling.generator import GeneratorLoader
from tests.helpers import faults, layouts, running, sglang_mock

FULL = {"model.lora_rank": 0, "actor.optim.lr": 0.003}


@pytest.fixture
def server(files):
    with sglang_mock.serving(files.policy) as mock:
        yield mock


@pytest.fixture
def direct(ppo, server, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang_mock.ADMIN_KEY)
    where = {"rollout.name": "sglang", "rollout.url": server.url, "rollout.weight_sync": "direct"}
    return ppo | where | {"trainer.max_steps": 3, "actor.optim.lr": 0.03, "rollout.n": 2, "guard.enabled": False}


def test_every_server_follows_large_updates_and_no_file_is_written(direct, server, files, out):
    with faults.no_weight_files(), sglang_mock.serving(files.policy) as other:
        running.run("ppo", direct | {"rollout.url": f"[{server.url},{other.url}]"})
    rows = running.metrics(out)
    assert rows[-1]["kl/per_token"] > 0.05
    assert max(row["rollout/logprob_gap"] for row in rows) < 1e-4
    blocks = [body["names"] for route, body in server.requests if route == "/update_weights_from_distributed"]
    assert all(len({name.split(".")[2] for name in names if ".layers." in name}) <= 1 for names in blocks)
    assert not (server.groups or server.is_paused or other.groups)
    adapter = direct | {"rollout.weight_sync": "auto", "trainer.output_dir": out / "next"}
    assert "holds the weights of an earlier run" in running.refusal("ppo", adapter, exit_code=1)


@pytest.mark.slow
@pytest.mark.parametrize(("staleness", "changes"), [(1, FULL), (2, {})])
def test_with_staleness_it_trains_as_through_files_and_resumes_exactly(staleness, changes, direct, out, tmp_path):
    settings = direct | changes | {"rollout.max_staleness": staleness, "trainer.max_steps": 5}
    through_files = {"rollout.weight_sync": "files", "trainer.output_dir": tmp_path / "files"}
    running.run("ppo", settings | through_files | ({} if changes else {"rollout.merge_lora": True}))
    with faults.no_weight_files():
        with faults.signal_after(3):
            running.refusal("ppo", settings, exit_code=1)
        running.run("ppo", settings)
    found, wanted = (running.results(each) for each in (out, tmp_path / "files"))
    assert (found[0], found[-1]) == (wanted[0], wanted[-1])
    assert max(row["rollout/staleness"] for row in found[2]) == staleness


@pytest.mark.slow
@running.two_ranks
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_server_that_dies_in_mid_transfer_leaves_a_saved_run(staleness, direct, server, out, tmp_path):
    settings = direct | FULL | layouts.sharded(tmp_path) | {"rollout.max_staleness": staleness, "rollout.retries": 0}
    server.blocks_to_live = (2 - staleness) * 4 + 3  # in the sync for step 3
    output = running.on_ranks(2, [{"command": running.arguments("ppo", settings), "exit": 1}], tmp_path)
    assert "did not answer /update_weights_from_distributed" in output
    assert running.checkpoints(out)[-1] == 2 - staleness
    assert server.is_paused and len(server.received) > 0, "half a model must not be served"

    # It comes back as it was left, and the run on another layout.
    server.blocks_to_live = None
    running.run("ppo", settings)
    last = running.metrics(out)[-1]
    assert (last["step"], last["rollout/staleness"] if staleness else 0) == (3, staleness)
    assert staleness or last["rollout/logprob_gap"] < 1e-4


def test_a_server_that_does_not_offer_it(direct, server, ppo):
    server.info["dp_size"] = 2
    with faults.no_weights():
        assert "takes no weights directly" in running.refusal("ppo", direct, exit_code=1)
    assert "does nothing with rollout.name=auto" in running.refusal("ppo", ppo | {"rollout.weight_sync": "direct"})


def test_where_the_two_cannot_meet_auto_goes_through_files(direct, monkeypatch):
    """A GPU's trainer would try. An address without IPv4 is one cause, and a firewall another."""
    monkeypatch.setattr(GeneratorLoader, "_check_offers", lambda *_: None)
    meet = Meeting.with_server
    monkeypatch.setattr(Meeting, "with_server", lambda _, workers: meet("http://[::1]:1", workers))
    settings = direct | FULL | {"trainer.max_steps": 1}
    assert "no IPv4 address leads to it" in running.refusal("ppo", settings, exit_code=1)
    assert "Not directly: The server" in running.run("ppo", settings | {"rollout.weight_sync": "auto"})


def test_a_first_transfer_that_gets_no_answer_is_not_followed_by_files(direct, server, monkeypatch):
    monkeypatch.setattr(GeneratorLoader, "_check_offers", lambda *_: None)
    server.blocks_to_live = 1
    settings = direct | FULL | {"rollout.weight_sync": "auto", "rollout.retries": 0}
    with faults.no_weight_files():
        assert "did not answer" in running.refusal("ppo", settings, exit_code=1)
