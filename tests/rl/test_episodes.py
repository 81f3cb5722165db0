"""Training on episodes of several turns."""

import json
import math
from statistics import fmean

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from dsrlhf.rl import critic
from tests.helpers import agents, evaluating, faults, layouts, plain, running, tiny

STEPS, N, LIMIT, GAMMA, KL_COEF = 2, 2, 6, 0.9, 0.1


def plain_episode(model, tokenizer, chat, seed, rewrites):
    """The game of helpers/agents.py under ChatML, from their definitions: each turn's context, reply and reward."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def observation(reply_text):
        told = encode(f"{len(reply_text)} <") + encode("|im_end|>")
        return encode("\n<|im_start|>user\n") + told + encode("<|im_end|>\n<|im_start|>assistant\n")

    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    context = encode(f"<|im_start|>user\n{chat[0]['content']}\n\ngo<|im_end|>\n<|im_start|>assistant\n")
    turns = []
    for turn in range(1 + len(chat[0]["content"]) % 3):
        reply = plain.sample(model, context, (*seed, turn) if turn else seed, 1, LIMIT, [end, 0])
        text = tokenizer.decode(reply[:-1] if reply[-1] in (end, 0) else reply).removeprefix(" ")
        turns.append((context, reply, len(text) / 10))
        said = encode(f"...{text}") if rewrites else [token for token in reply if token not in (end, 0)]
        context = context + said + [end] + observation(text)
    return turns


def plain_training(path, rank, rewrites):
    """REINFORCE++ with a KL loss, one turn at a time."""
    actor, reference, tokenizer = (
        plain.Trained(plain.load(path), rank),
        plain.load(path),
        AutoTokenizer.from_pretrained(path),
    )

    def log_probs(model, context, reply):
        logits = model(input_ids=torch.tensor([context + reply])).logits[0, len(context) - 1 : -1]
        return logits.log_softmax(-1)[range(len(reply)), reply]

    for step in range(1, STEPS + 1):
        chats = [chat for chat in tiny.PROMPTS for _ in range(N)]
        episodes = [plain_episode(actor.model, tokenizer, c, (0, 1, step, i), rewrites) for i, c in enumerate(chats)]
        losses = []
        for turns in episodes:
            rewards = [reward * (at == len(reply) - 1) for _, reply, reward in turns for at in range(len(reply))]
            returns = torch.tensor([sum(GAMMA**k * r for k, r in enumerate(rewards[t:])) for t in range(len(rewards))])
            new = torch.cat([log_probs(actor.model, context, reply) for context, reply, _ in turns])
            ref = torch.cat([log_probs(reference, context, reply) for context, reply, _ in turns]).detach()
            losses.append((-returns * (new - new.detach()).exp() + KL_COEF * (new - ref) ** 2 / 2).mean())
        log = {"critic/score/mean": fmean(sum(turn[2] for turn in turns) for turns in episodes)}
        log["episode/turns"] = fmean(map(len, episodes))
        log["response_length/mean"] = fmean(sum(len(turn[1]) for turn in turns) for turns in episodes)
        actor.log.append(log | {"actor/grad_norm": actor.step(torch.stack(losses).mean())})
    return actor.finish()


@pytest.fixture(scope="module")
def players(tmp_path_factory):
    """By whether the template rewrites. They write only letters, so the plain computation can ignore bytes."""
    found = {}
    for rewrites, template in enumerate([tiny.CHATML, agents.REWRITING]):
        tokenizer = tiny.make_tokenizer(template)
        path = tiny.save_model(tmp_path_factory.mktemp("player"), "phi", tokenizer=tokenizer)
        model = plain.load(path)
        with torch.no_grad():
            model.lm_head.bias[tokenizer.convert_tokens_to_ids([*"qjxzk", "<|im_end|>", "<eos>"])] = 25
        model.save_pretrained(path)
        found[bool(rewrites)] = path
    return found


@pytest.fixture
def game(ppo, players, tmp_path):
    return ppo | agents.game_settings(tmp_path) | {"model.path": players[False], "rollout.max_new_tokens": LIMIT}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.sweep(1)
def test_gradients_match_a_plain_computation(rewrites, ranks, game, players, out, tmp_path):
    settings = game | plain.optim_settings("actor.optim") | {"model.path": players[rewrites], "data.shuffle": False}
    settings |= {"algorithm.adv_estimator": "reinforce_plus_plus", "algorithm.normalize_advantages": False}
    settings |= {"algorithm.gamma": GAMMA, "actor.kl_loss_coef": KL_COEF, "actor.kl_loss_type": "k2", "rollout.n": N}
    settings |= {
        "actor.loss_agg_mode": "seq-mean-token-mean",
        "trainer.max_steps": STEPS,
        "engine.max_tokens_per_rank": 150,
    }
    if ranks == 1:
        running.run("ppo", settings)
    else:
        running.on_ranks(2, [running.arguments("ppo", settings | layouts.sharded(tmp_path))], tmp_path)
    layouts.assert_matches(out, plain_training(players[rewrites], 4, rewrites))
    assert max(row["rollout/logprob_gap"] for row in running.metrics(out)) < 1e-3
    rows = running.responses(out)
    assert {row["turns"] for row in rows} == {2, 3}
    assert all(json.loads(row["messages"])[-1]["content"].endswith(" <|im_end|>") for row in rows)


@pytest.mark.parametrize("rewrites", [False, True])
def test_the_critic_values_each_action_in_its_context_and_gae_steps_over_observations(
    rewrites, game, players, out, monkeypatch
):
    seen = {}
    original = critic.Critic.update

    def update(self, rollout, rewards, *arguments):
        seen.update(rollout=rollout, rewards=rewards, values=original(self, rollout, rewards, *arguments))
        return seen["values"]

    monkeypatch.setattr(critic.Critic, "update", update)
    scorer = tiny.save_model(out.parent / "critic", labels=1)
    settings = {"model.path": players[rewrites], "critic.model.path": scorer, "algorithm.normalize_advantages": False}
    running.run("ppo", game | settings | {"algorithm.gamma": GAMMA, "algorithm.lam": 0.8})
    model = plain.load(scorer, classifier=True)
    for index, (episode, row) in enumerate(zip(seen["rollout"].episodes, running.responses(out), strict=True)):
        assert len(episode.sequences) == (len(episode.turns) if rewrites else len(episode.sequences))
        values = []
        for tokens in episode.sequences:
            every = model.score(model.model(torch.tensor(tokens.ids).long()[None])[0])[0, :, 0].detach().numpy()
            values += every[np.flatnonzero(tokens.loss_mask) - 1].tolist()
        rewards = [r for turn in episode.turns for r in [0] * (turn.length - 1) + [turn.reward]]
        deltas = np.array(rewards) + GAMMA * np.array([*values[1:], 0]) - values
        advantages = [sum((GAMMA * 0.8) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
        assert seen["rollout"].by_episode.padded(seen["values"])[index, : len(values)].tolist() == pytest.approx(
            values, abs=1e-4
        )
        assert row["advantage"] == pytest.approx(fmean(advantages), abs=1e-4)


ESTIMATORS = ["gae", "grpo", "rloo", "reinforce_plus_plus_baseline", "reinforce", "remax", "gpg", "opo", "gdpo"]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("ranks", [1])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_trains_on_split_episodes(estimator, ranks, game, players, out):
    settings = {
        "algorithm.adv_estimator": estimator,
        "rollout.n": 2,
        "actor.ppo_mini_batch_size": 2,
        "rollout.top_k": 5,
    }
    settings |= {"algorithm.gdpo_parts": "env"} if estimator == "gdpo" else {}
    running.run("ppo", game | settings | {"model.path": players[True], "trainer.max_steps": 2})
    assert all(row["actor/grad_norm"] > 0 and row["rollout/logprob_gap"] < 1e-4 for row in running.metrics(out))


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("shift", "asked", "weight"),
    [
        (0.005, {}, 1),
        (0.005, {"rollout.importance_floor": 0.999}, 0),
        (0.3, {"rollout.max_logprob_gap": 2}, math.exp(-0.3)),
        (0.005, {"rollout.importance_cap": 3}, math.exp(-0.005)),
    ],
)
def test_in_fp32_episodes_get_importance_weights_once_a_setting_asks_for_them(shift, asked, weight, game, out):
    with faults.shifted_log_probs(shift):
        running.run("ppo", game | asked)
    (found,) = running.metrics(out)
    assert found["rollout/importance_weight"] == pytest.approx(weight, abs=1e-4)
    assert (found["actor/grad_norm"] > 1e-6) == (weight > 0)


def without_gap(results):
    tensors, config, metrics, texts = results
    return tensors, config, [{k: v for k, v in row.items() if k != "rollout/logprob_gap"} for row in metrics], texts


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"engine.dtype": "bf16", "env.lockstep": True}], ids=["fp32", "bf16-lockstep"])
def test_neither_timing_nor_a_resume_changes_a_bit(more, game, out, tmp_path):
    settings = game | more | {"rollout.n": 3, "trainer.max_steps": 3, "actor.optim.lr": 0.01}
    running.run("ppo", settings)
    slow = settings | agents.game_settings(tmp_path, delay=0.4) | {"trainer.output_dir": tmp_path / "slow"}
    with faults.signal_after(1):
        running.refusal("ppo", slow, exit_code=1)
    running.run("ppo", slow)
    assert without_gap(running.results(tmp_path / "slow")) == without_gap(running.results(out))


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return agents.save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def calling(ppo, caller, reward_function, tmp_path):
    """Takes a statement for `echo` to start with, and the score of an episode's messages."""

    def settings(statement="pass", score="float('tool' in [m['role'] for m in episode])"):
        source = "import os, random, time\n" + agents.ECHO.replace("    return", f"    {statement}\n    return")
        reward = reward_function(f"def reward(responses, messages): return [{score} for episode in messages]")
        prompts = tiny.write(tmp_path / "asks.parquet", [{"prompt": tiny.words(2, seed)} for seed in range(8)])
        own = {"model.path": caller, "env.tools": f"{agents.write(tmp_path, source)}:echo", "data.train_files": prompts}
        return ppo | reward | own | {"algorithm.adv_estimator": "grpo", "rollout.n": 5, "env.max_turns": 4}

    return settings


@pytest.mark.slow
def test_a_run_outlives_hanging_calls_and_leaves_no_process(calling, out, tmp_path):
    settings = calling("time.sleep(999 * (random.random() < 0.05))") | {
        "env.timeout_seconds": 1,
        "trainer.max_steps": 4,
    }
    running.run("ppo", settings)
    assert 0 < fmean(row["episode/timeouts"] for row in running.metrics(out)) < 0.2
    assert sum("no result within 1 seconds" in row["messages"] for row in running.responses(out)) > 1
    assert not agents.env_processes(tmp_path / "mine.py")


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["SIGKILL", "SIGTERM"])
def test_a_trainer_that_is_ended_amid_hanging_calls_leaves_no_process(signal, calling, tmp_path):
    words = running.arguments("ppo", calling(f"open('{tmp_path}/called', 'w'); time.sleep(999)"))
    with running.started(running.BIN / "dsrlhf", *words) as trainer:
        running.wait_until((tmp_path / "called").exists)
        trainer.send_signal(getattr(running.signal, signal))
        trainer.wait(30)
    running.wait_until(lambda: not agents.env_processes(tmp_path / "mine.py"), seconds=30)


@pytest.mark.slow
def test_an_outage_pauses_the_run_and_teaches_nothing(calling, out, tmp_path):
    flag = tmp_path / "down"
    settings = calling(f"if os.path.exists('{flag}'): raise ConnectionError('refused')") | {"trainer.max_steps": 2}
    with faults.after_step(1, flag.touch):
        message = running.refusal("ppo", settings, exit_code=3)
    assert "paused the run at step 1: The environment is down" in message and "ConnectionError: refused" in message
    assert (running.status(out)["state"], running.checkpoints(out)[-1], len(running.metrics(out))) == ("paused", 1, 1)
    flag.unlink()
    running.run("ppo", settings)
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "alone"})
    assert without_gap(running.results(out)) == without_gap(running.results(tmp_path / "alone"))


@pytest.mark.slow
def test_an_outage_gives_no_score_in_validation_eval_or_env_check(calling, caller, out, tmp_path):
    settings = calling("raise ConnectionError('refused')")
    prompts = settings["data.train_files"]
    assert "The environment is down" in running.refusal("ppo", settings | {"data.val_files": prompts}, exit_code=3)
    assert not list(out.glob("validation/*"))

    tools = f"env.tools={settings['env.tools']}"
    words = ("--data", prompts, "--max-new-tokens", 8, "-n", 4, "--function", settings["reward.function"], tools)
    assert "The environment is down" in evaluating.evaluate(tmp_path / "eval", caller, *words, exit_code=1)

    checked = running.invoke("env", *running.arguments("check", settings))
    assert checked.exit_code == 1
    assert "The environment is down" in checked.stderr


@pytest.mark.slow
def test_failed_episodes_are_shown_and_not_scored(calling, out):
    settings = calling("if word == 'cat': raise ConnectionError('refused')")
    running.run(
        "ppo",
        settings
        | {"data.val_files": settings["data.train_files"], "trainer.report": True, "trainer.logger": "tensorboard"},
    )
    (metrics,), rows = running.metrics(out), running.responses(out)
    failed = [row for row in rows if row["error"]]
    assert {(row["finish_reason"], row["score"], row["advantage"]) for row in failed} == {("unavailable", None, None)}
    assert metrics["episode/failed_share"] == len(failed) / 40 > 0
    assert metrics["critic/score/mean"] == pytest.approx(fmean(row["score"] for row in rows if not row["error"]))
    assert metrics["episode/tool_calls"] == pytest.approx(
        fmean(row["messages"].count('"role": "tool"') for row in rows)
    )
    assert "val/episode/turns" in metrics and (out / "report.html").exists()


@pytest.mark.slow
def test_the_guard_catches_tool_use_dying_out(calling, out):
    """A loss with a flaw pushes calls down, while the score is noise."""
    estimator = "def shorter(mask): return (6.0 - mask.sum(1, keepdim=True)) * mask"
    file = agents.write(out.parent, estimator, "flawed.py")
    settings = calling(score="len(episode[0]['content']) % 2") | {"algorithm.adv_estimator": f"{file}:shorter"}
    settings |= {"actor.optim.lr": 0.01, "trainer.max_steps": 10, "guard.kl_limit": 100, "guard.max_rollbacks": 0}
    assert "Tool use is dying out" in running.refusal("ppo", settings, exit_code=3)
    (stop,) = running.events(out, "stop")
    calls = [row["episode/tool_calls"] for row in running.metrics(out)]
    assert calls[stop["step"] - 1] < 0.3 < 0.6 < calls[stop["to_step"]]


def test_env_check(calling, out):
    result = running.invoke("env", *running.arguments("check", calling()), "--show=8")
    assert result.exit_code == 0, result.output
    assert '"name": "echo"' in result.output and "Warning: the template" not in result.output
    assert f"{agents.CALL_END}<|im_end|>⟧\n<|im_start|>tool\n" in result.output
    assert "Rewards differ within" in result.output and "longest s" in result.output
    assert not out.exists()


@pytest.mark.slow
def test_eval_and_chat_take_the_same_environment(calling, caller, players, files, out, tmp_path):
    settings = calling()
    words = ("--data", settings["data.train_files"], "--max-new-tokens", 8, "-n", 4)
    tools = f"env.tools={settings['env.tools']}"
    found = evaluating.evaluate(out, caller, *words, "--function", settings["reward.function"], tools)
    assert [row["score"] for row in found.rows] == [float('"role": "tool"' in row["messages"]) for row in found.rows]
    assert 0 < fmean(row["score"] for row in found.rows) < 1

    game = f"env.factory={agents.game_settings(tmp_path)['env.factory']}"
    for row in evaluating.evaluate(out, players[False], "--data", files.prompts, "--max-new-tokens", 8, game).rows:
        replies = [message["content"] for message in json.loads(row["messages"]) if message["role"] == "assistant"]
        assert row["score"] == pytest.approx(sum(map(len, replies)) / 10)

    chatted = running.CliRunner().invoke(running.main, ["chat", caller, "--temperature=0", tools], input="yes no\n")
    assert chatted.exit_code == 0 and "[echo] " in chatted.output, chatted.output


def test_settings_that_cannot_work_are_refused(game, ppo, tmp_path):
    assert "does nothing without env.tools" in running.refusal("ppo", ppo | {"env.max_turns": 3})
    assert "there is no file" in running.refusal("ppo", ppo | {"env.tools": "missing.py:search"})
    assert "is none of FILE.py:NAME" in running.refusal("ppo", ppo | {"env.tools": "search"})
    file = agents.write(
        tmp_path, "class A:\n def reset(self): pass\nclass B:\n def reset(self, level): pass\n def step(s, r): pass"
    )
    assert "Nothing gives a reward" in running.refusal("ppo", game | {"env.factory": f"{file}:A"})
    assert "`reset` takes `level`, but" in running.refusal("ppo", game | {"env.factory": f"{file}:B"})


@pytest.mark.slow
def test_a_verl_script_with_a_tool_trains(caller, out, tmp_path):
    source = """
        from verl.tools.base_tool import BaseTool

        class Echo(BaseTool):
            async def create(self, instance_id=None, create_kwargs=None):
                return create_kwargs["greeting"], None

            async def execute(self, instance_id, parameters, **kwargs):
                return f"{instance_id} {parameters['word']}", 0.25, {}
    """
    agents.write(tmp_path, source, "verl_echo.py")
    schema = {"type": "function", "function": {"name": "echo", "description": "Echoes."}}
    tools = {"tools": [{"class_name": "verl_echo.Echo", "config": {"type": "native"}, "tool_schema": schema}]}
    reward = agents.write(tmp_path, "def compute_score(solution_str): return float('hi yes' in solution_str)")
    extra = {"tools_kwargs": {"echo": {"create_kwargs": {"greeting": "hi"}}}}
    rows = [
        {"prompt": [tiny.user(tiny.words(2, n))], "extra_info": extra, "agent_name": "tool_agent"} for n in range(4)
    ]
    prompts, rollout = tiny.write(tmp_path / "verl.parquet", rows), "actor_rollout_ref.rollout"
    words = f"""data.train_files={prompts} data.val_files={prompts} data.train_batch_size=4 data.max_prompt_length=64
        data.max_response_length=64 algorithm.adv_estimator=grpo actor_rollout_ref.model.path={caller} {rollout}.n=6
        actor_rollout_ref.actor.ppo_mini_batch_size=4 {rollout}.multi_turn.enable=True rollout.name=builtin
        {rollout}.multi_turn.tool_config_path={agents.write(tmp_path, json.dumps(tools), "tools.yaml")}
        {rollout}.tensor_model_parallel_size=1 custom_reward_function.path={reward} trainer.logger=console
        trainer.n_gpus_per_node=1 trainer.total_training_steps=1 trainer.default_local_dir={out}"""
    result = running.invoke("verl", "ppo", *words.split())
    assert result.exit_code == 0, result.output
    rows = running.responses(out)
    wanted = [float('"hi yes"' in row["messages"]) for row in rows]  # as in verl, the tool's reward is not added
    assert [row["score"] for row in rows] == wanted and len(set(wanted)) == 2
