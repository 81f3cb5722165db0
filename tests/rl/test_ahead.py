"""Generating while training."""

import copy
import json
import threading

import pytest
import torch
from transformers import AutoTokenizer

from dsrlhf.rl.update import Actor
from tests.helpers import agents, faults, judge_mock, layouts, plain, running, sglang_mock, tiny

STEPS, N, LIMIT, CLIP, CAP = 5, 2, 8, 0.05, 1.05
LENGTH = "def reward(responses): return [len(text) / 10 for text in responses]"


@pytest.fixture
def ahead(ppo, reward_function):
    own = {"algorithm.adv_estimator": "reinforce", "algorithm.use_kl_in_reward": False, "data.shuffle": False}
    own |= {"rollout.n": N, "rollout.max_staleness": 2, "rollout.importance_cap": CAP, "trainer.max_steps": STEPS}
    own |= {"actor.ppo_epochs": 2, "actor.clip_ratio": CLIP, "guard.enabled": False}
    return ppo | reward_function(LENGTH) | plain.optim_settings("actor.optim") | own


@pytest.fixture
def server(files, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang_mock.ADMIN_KEY)
    with sglang_mock.serving(files.policy) as mock:
        mock.settings = {"rollout.name": "sglang", "rollout.url": mock.url}
        yield mock


def plain_decoupled_ppo(path, rank, staleness):
    """The clip is around the policy before the update, and each token is weighted by that policy over its sampler's."""
    actor, tokenizer = plain.Trained(plain.load(path), rank), AutoTokenizer.from_pretrained(path)
    stops = [4, *actor.model.generation_config.eos_token_id]

    def log_probs(model, batch):
        rows = []
        for prompt, reply in batch:
            logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            rows.append(logits.log_softmax(-1)[range(len(reply)), reply])
        return torch.cat(rows)

    versions, actor.texts = [], []
    for step in range(1, STEPS + 1):
        versions.append(copy.deepcopy(actor.model))
        version = max(step - 1 - staleness, 0)
        batch, advantages = [], []
        for index, chat in enumerate(chat for chat in tiny.PROMPTS for _ in range(N)):
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            reply = plain.sample(versions[version], prompt, (0, 1, step, index), 1, LIMIT, stops)
            actor.texts.append(tokenizer.decode(reply[:-1] if reply[-1] in stops else reply))
            batch.append((prompt, reply))
            advantages += [len(actor.texts[-1]) / 10] * len(reply)
        old = log_probs(actor.model, batch).detach()
        weights = (old - log_probs(versions[version], batch).detach()).exp().clamp(max=CAP)
        norms = []
        for _ in range(2):
            ratio = (log_probs(actor.model, batch) - old).exp()
            gain = torch.min(ratio, ratio.clamp(1 - CLIP, 1 + CLIP)) * torch.tensor(advantages)
            norms.append(actor.step(-(weights * gain).mean()))
        log = {"rollout/staleness": step - 1 - version, "rollout/importance_weight": weights.mean().item()}
        actor.log.append(log | {"actor/grad_norm": sum(norms) / 2})
    return actor.finish()


@pytest.mark.parametrize(
    ("ranks", "rank"), [(1, 4), (1, 0), *(pytest.param(2, r, marks=pytest.mark.slow) for r in (0, 4))]
)
@pytest.mark.sweep(1)
def test_the_schedule_and_the_gradient_match_a_plain_computation(ranks, rank, ahead, files, out, tmp_path):
    settings = ahead | {"model.lora_rank": rank, "data.val_files": files.prompts, "trainer.val_freq": 2}
    if ranks == 1:
        running.run("ppo", settings)
    else:
        running.on_ranks(2, [running.arguments("ppo", settings | layouts.sharded(tmp_path))], tmp_path)
    layouts.assert_matches(out, plain_decoupled_ppo(files.policy, rank, 2))
    last = running.metrics(out)[-1]
    assert last["rollout/probe_gap"] < 1e-5 < 0.01 < last["rollout/logprob_gap"]
    assert {"timing_s/wait_for_sampler", "timing_s/wait_for_trainer", "timing_s/gen"} <= last.keys()
    assert not (out / ".versions").exists()


def test_sampling_and_scoring_go_on_during_the_update(ahead, reward_function, tmp_path, monkeypatch):
    """The first update waits until the second step has been scored."""
    calls = tmp_path / "calls"
    source = (
        f"def reward(responses):\n    open('{calls}', 'a').write('.')\n    return [len(text) for text in responses]"
    )
    original = Actor.update

    def update(*arguments):
        running.wait_until(lambda: len(calls.read_text()) >= 2, seconds=30)
        return original(*arguments)

    monkeypatch.setattr(Actor, "update", update)
    running.run("ppo", ahead | reward_function(source) | {"rollout.max_staleness": 1, "trainer.max_steps": 2})
    assert calls.read_text() == ".."


def weights_and_texts(folder):
    tensors, _, _, texts = running.results(folder)
    return {name: digest for name, digest in tensors.items() if "/sampler/" not in name}, texts


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [pytest.param(1, marks=running.extra), 4])
def test_other_delays_and_a_kill_give_the_same_weights(staleness, ahead, out, tmp_path):
    settings = ahead | {"rollout.max_staleness": staleness, "trainer.max_steps": 7, "trainer.save_freq": 1}
    running.run("ppo", settings | agents.game_settings(tmp_path))
    other = tmp_path / "other"
    settings |= agents.game_settings(tmp_path, delay=0.3) | {"trainer.output_dir": other}
    with running.started(running.BIN / "dsrlhf", *running.arguments("ppo", settings)) as trainer:
        running.wait_until((other / "checkpoints" / "global_step_3").exists)
        trainer.kill()
    assert "Resuming from" in running.run("ppo", settings)
    assert weights_and_texts(other) == weights_and_texts(out)
    assert [row["rollout/staleness"] for row in running.metrics(other)] == [min(n, staleness) for n in range(7)]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.at_most(1)
def test_a_server_that_dies_gives_a_saved_run_that_resumes_exactly(rank, ahead, server, out, tmp_path):
    """The mock answers a prompt from the weights that first met it, until its cache is flushed."""
    settings = ahead | server.settings | {"rollout.max_staleness": 1, "rollout.retries": 0, "model.lora_rank": rank}
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "alone"})
    with faults.after_step(2, lambda: server.troubles.extend(["drop"] * 1000)):
        message = running.refusal("ppo", settings, exit_code=1)
    assert "did not answer /generate" in message and f"Step {running.checkpoints(out)[-1]} is saved" in message
    assert running.checkpoints(out)[-1] >= 2
    server.troubles.clear()
    running.run("ppo", settings)
    assert weights_and_texts(out) == weights_and_texts(tmp_path / "alone")
    assert not server.adapters and not [thread for thread in threading.enumerate() if thread.name == "dsrlhf-sampler"]


@pytest.mark.slow
def test_a_server_that_hangs_stops_both_ranks(ahead, server, out, tmp_path):
    server.troubles += [None] * 330 + [30.0] * 200
    settings = (
        ahead | server.settings | {"rollout.max_staleness": 1, "rollout.retries": 0, "rollout.timeout_seconds": 8}
    )
    output = running.under_deepspeed(2, [{"command": running.arguments("ppo", settings), "exit": 1}], tmp_path)
    assert "Raise rollout.timeout_seconds" in output and "Step 2 is saved" in output


@pytest.mark.slow
def test_weights_that_never_arrive_do_not_pass_for_staleness(ahead, server):
    first = []
    load = server.load_lora_adapter

    def load_the_first(lora_name, lora_path):
        answer = load(lora_name, lora_path)
        first.append(server.adapters[lora_name])
        server.adapters[lora_name] = first[0]
        return answer

    server.load_lora_adapter = load_the_first
    message = running.refusal("ppo", ahead | server.settings | {"rollout.max_staleness": 1}, exit_code=1)
    assert "the updates do not reach it" in message


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rollback_drops_the_episodes_of_the_abandoned_weights(ranks, ahead, out, tmp_path):
    """The third step ruins the weights. Episodes from the first attempt would repeat a healthy run's texts."""
    settings = ahead | {
        "guard.enabled": True,
        "guard.kl_limit": 100,
        "guard.importance_limit": 1,
        "trainer.save_freq": 1,
    }
    job = {"command": running.arguments("ppo", settings), "fault": ["nan_loss", [6], True]}
    healthy = tmp_path / "healthy"
    running.on_ranks(ranks, [job, running.arguments("ppo", settings | {"trainer.output_dir": healthy})], tmp_path)
    (rollback,) = running.events(out, "rollback")
    again = [row for row in running.metrics(out) if row["attempt"] == 1]
    assert [row["step"] for row in again] == list(range(rollback["to_step"] + 1, STEPS + 1))
    assert [row["rollout/staleness"] for row in again] == [min(row["step"] - 1, 2) for row in again]

    def texts(folder, step, attempt):
        found = [r["response"] for r in running.responses(folder) if (r["step"], r["attempt"]) == (step, attempt)]
        assert len(found) == 10
        return found

    assert texts(out, 3, 0) == texts(healthy, 3, 0)
    for step in range(3, STEPS + 1):
        assert texts(out, step, 1) != texts(healthy, step, 0)


def test_the_guard_lowers_the_staleness_when_the_weights_degrade(ahead, out):
    settings = {"guard.enabled": True, "guard.kl_limit": 100, "trainer.max_steps": 8, "actor.optim.lr": 0.03}
    running.run("ppo", ahead | settings | {"guard.collapse_noise": 100})
    events = running.events(out, "adjust", "rollback")
    assert [(event["rule"], event["changes"]) for event in events] == [("weights_degrade", {"staleness": 0.5})] * 2
    lags = [row["rollout/staleness"] for row in running.metrics(out)]
    assert [lags[event["step"]] for event in events] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=running.extra)])
def test_every_kind_of_reward_scores_as_it_does_on_demand(ranks, ahead, files, tmp_path):
    """In the first step, where both have the same episodes. With a critic, and with dynamic sampling."""
    rows = [{"prompt": prompt, "ground_truth": "x+1"} for prompt in tiny.PROMPTS]
    with judge_mock.judging(lambda text: f"[[{len(text) % 9 + 1}]]") as judge:
        shared = ahead | {
            "reward.rule": "math",
            "reward.judge": "j",
            "reward.judge_url": judge.url,
            "trainer.max_steps": 3,
        }
        shared |= {"data.train_files": tiny.write(tmp_path / "sums.parquet", rows), "trainer.report": True}
        cases = {
            "model": {"reward.model": files.reward, "algorithm.adv_estimator": "gae", "reward.final_weights.model": 2},
            "dapo": {"algorithm.adv_estimator": "grpo", "algorithm.filter_groups.enable": True},
        }
        jobs = [
            running.arguments(
                "ppo", shared | more | {"rollout.max_staleness": k, "trainer.output_dir": tmp_path / f"{name}{k}"}
            )
            for name, more in cases.items()
            for k in (0, 1)
        ]
        running.on_ranks(ranks, jobs, tmp_path)
    for name in cases:
        on_demand, early = ([r for r in running.responses(tmp_path / f"{name}{k}") if r["step"] == 1] for k in (0, 1))
        assert [row["score"] for row in early] == pytest.approx([row["score"] for row in on_demand], abs=1e-5)
        assert early[0].keys() == on_demand[0].keys()


def test_settings_that_cannot_work_are_refused(ahead, files):
    assert "start `vllm serve` on other GPUs" in running.refusal("ppo", ahead | {"rollout.name": "vllm"})
    assert "nothing would correct" in running.refusal("ppo", ahead | {"rollout.importance_cap": 0})
    dynamic = {"reward.model": files.reward, "algorithm.filter_groups.enable": True}
    assert "need scores while they sample" in running.refusal("ppo", ahead | dynamic)


def test_a_plan_gives_longer_replies_more_servers_and_counts_the_teacher():
    def planned(*more):
        words = (
            "model.path=Qwen/Qwen2.5-7B",
            "reward.rule=gsm8k",
            "algorithm.adv_estimator=grpo",
            "data.max_length=4096",
        )
        served = ("rollout.name=vllm-server", "rollout.url=http://127.0.0.1:1", "rollout.max_staleness=1")
        return json.loads(running.invoke("plan", "ppo", "--gpus=8", "--json", *words, *served, *more).stdout)

    short, long = (planned(f"rollout.max_new_tokens={tokens}")["split"] for tokens in (64, 4000))
    assert short["sampler_gpus"] < long["sampler_gpus"] == 8 - long["trainer_gpus"]
    assert planned("teacher.model=Qwen/Qwen2.5-72B")["at_rest"]["teacher"] == pytest.approx(72.7e9 * 2 / 8, rel=0.1)
