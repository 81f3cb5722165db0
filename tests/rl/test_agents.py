"""Training on the episodes of `env.agent`."""

import json
from statistics import fmean

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import dsrlhf
from dsrlhf.report import viewer
from dsrlhf.report.record import Record
from dsrlhf.rl import critic
from dsrlhf.sampling.generator import Generator
from dsrlhf.train import ppo as ppo_stage
from tests.helpers import evaluating, faults, layouts, own_agents, plain, running, tiny
from tests.rl.test_episodes import ESTIMATORS, players, without_gap  # noqa: F401 (a fixture)

LIMIT, GAMMA = 6, 0.9


@pytest.fixture
def team(ppo, players, tmp_path):  # noqa: F811
    settings = {"model.path": players[False], "rollout.max_new_tokens": LIMIT}
    return ppo | own_agents.parallel_settings(tmp_path) | settings


def plain_training(path, steps, seeds):
    """REINFORCE++ on own_agents.PARALLEL, from their definitions. `seeds` has each context's, by episode."""
    actor, tokenizer = plain.Trained(plain.load(path), 4), AutoTokenizer.from_pretrained(path)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")

    def asking(text):
        return tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")

    def reply_to(context, episode):
        reply = plain.sample(actor.model, context, seeds[episode, tuple(context)], 1, LIMIT, [end, 0])
        said = [token for token in reply if token not in (end, 0)]
        return (context, reply), said, tokenizer.decode(said)

    def log_probs(context, reply):
        logits = actor.model(input_ids=torch.tensor([context + reply])).logits[0, len(context) - 1 : -1]
        return logits.log_softmax(-1)[range(len(reply)), reply]

    for step in range(1, steps + 1):
        terms, scores = [], []
        for index, (question,) in enumerate(tiny.PROMPTS):
            episode = (0, 1, step, index)
            first, said, _ = reply_to(asking(question["content"]), episode)
            helpers = [reply_to(asking(task + question["content"]), episode) for task in ("red ", "one ")]
            told = tokenizer.encode("\n") + asking(" ".join(text for *_, text in helpers))
            last, _, text = reply_to(first[0] + said + [end] + told, episode)
            scores.append(len(text + helpers[0][2]) / 10)
            # A reply that ended with another token than the template's is not what the next one follows.
            main = [[first], [last]] if first[1][-1] == 0 else [[first, last]]
            for trajectory in [*main, *([turn] for turn, *_ in helpers)]:
                new = torch.cat([log_probs(*turn) for turn in trajectory])
                terms.append(-scores[-1] * GAMMA ** torch.arange(len(new)).flip(0) * (new - new.detach()).exp())
        log = {"critic/score/mean": fmean(scores), "episode/turns": 4}
        actor.log.append(log | {"actor/grad_norm": actor.step(torch.cat(terms).mean())})
    return actor.finish()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_gradients_match_a_plain_computation(ranks, team, out, tmp_path, monkeypatch):
    seeds, generate = {}, Generator.generate

    def noting_seeds(self, requests):
        seeds.update({(request.seed[:4], request.prompt): request.seed for request in requests})
        return generate(self, requests)

    monkeypatch.setattr(Generator, "generate", noting_seeds)
    settings = team | plain.optim_settings("actor.optim") | {"data.shuffle": False, "trainer.max_steps": 2}
    settings |= {"algorithm.adv_estimator": "reinforce_plus_plus", "algorithm.normalize_advantages": False}
    settings |= {"algorithm.gamma": GAMMA, "algorithm.use_kl_in_reward": False, "actor.use_kl_loss": False}
    running.run("ppo", settings | {"env.lockstep": True})
    if ranks == 2:
        settings |= layouts.sharded(tmp_path) | {"trainer.output_dir": (out := tmp_path / "sharded")}
        running.on_ranks(2, [running.arguments("ppo", settings)], tmp_path)
    layouts.assert_matches(out, plain_training(team["model.path"], 2, seeds))
    assert max(row["rollout/logprob_gap"] for row in running.metrics(out)) < 1e-3
    assert {len(json.loads(row["other_conversations"])) for row in running.responses(out)} == {2}


def test_under_gae_each_sequence_leads_to_the_score(team, out, monkeypatch):
    seen, update, make = {}, critic.Critic.update, ppo_stage.make_experience
    monkeypatch.setattr(critic.Critic, "update", lambda *given: seen.setdefault("values", update(*given)))
    monkeypatch.setattr(ppo_stage, "make_experience", lambda *given: seen.setdefault("experience", make(*given)))
    settings = {"algorithm.gamma": GAMMA, "algorithm.lam": 0.8, "algorithm.normalize_advantages": False}
    running.run("ppo", team | settings)
    values, expected = seen["values"].tolist(), []
    for episode in seen["experience"].rollout.episodes:
        for sequence in episode.sequences:
            own, values = values[: sequence.loss_count], values[sequence.loss_count :]
            deltas = np.array([GAMMA * value for value in own[1:]] + [episode.env_reward]) - own
            expected += [sum((GAMMA * 0.8) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(own))]
    assert seen["experience"].advantages.tolist() == pytest.approx(expected, abs=1e-4)
    returns = fmean(expected) + seen["values"].mean().item()
    assert running.metrics(out)[0]["critic/returns/mean"] == pytest.approx(returns, abs=1e-4)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator(estimator, team, out):
    settings = {"algorithm.adv_estimator": estimator, "rollout.n": 2, "actor.ppo_mini_batch_size": 2}
    running.run("ppo", team | settings | ({"algorithm.gdpo_parts": "env"} if estimator == "gdpo" else {}))
    assert all(row["actor/grad_norm"] > 0 and row["rollout/logprob_gap"] < 1e-4 for row in running.metrics(out))


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"engine.dtype": "bf16", "env.lockstep": True},
        {"rollout.max_staleness": 1, "algorithm.adv_estimator": "grpo"},
        {"rollout.partial_tokens": 7, "algorithm.adv_estimator": "grpo"},
    ],
    ids=["fp32", "bf16-lockstep", "stale", "partial"],
)
def test_neither_the_order_of_parallel_requests_nor_a_resume_changes_a_bit(more, team, out, tmp_path):
    settings = team | more | {"rollout.n": 2, "trainer.max_steps": 3, "actor.optim.lr": 0.01}
    running.run("ppo", settings)
    delay = 0.05 if more.keys() & {"env.lockstep", "rollout.partial_tokens"} else 0.4
    slow = settings | own_agents.parallel_settings(tmp_path, delay) | {"trainer.output_dir": tmp_path / "slow"}
    with faults.signal_after(1):
        running.refusal("ppo", slow, exit_code=1)
    running.run("ppo", slow)
    resumed, alone = (without_gap(running.results(folder)) for folder in (tmp_path / "slow", out))
    for row in [*resumed[2], *alone[2]]:
        row.pop("rollout/probe_gap", None)  # the trainer no longer has the versions that a checkpoint brings
    assert resumed == alone
    if "rollout.partial_tokens" in more:
        assert running.metrics(out)[0]["rollout/unfinished_prompts"] > 0


@pytest.mark.slow
def test_an_outage_pauses_the_run_and_no_key_is_stored(team, out, tmp_path):
    source = f"""
    def agent(base_url, api_key, prompt):
        ask(base_url.replace("/v1", f"/{{api_key}}/v1"), [*prompt, user(api_key)], max_tokens=1)
        print("my key is", api_key)
        with open("{tmp_path}/keys", "a") as keys:
            print(api_key[-32:], file=keys)
        if os.path.exists("{tmp_path}/down") or prompt[0]["content"] == "{tiny.PROMPTS[0][0]["content"]}":
            raise ConnectionError(api_key)
        return api_key
    """
    settings = team | {"env.agent": own_agents.write(tmp_path, source), "reward.rule": "length_penalty"}
    settings |= {"trainer.max_steps": 2, "trainer.report": True, "rollout.n": 2}
    with faults.after_step(1, (tmp_path / "down").touch):
        assert "The environment is down" in running.refusal("ppo", settings, exit_code=3)
    (tmp_path / "down").unlink()
    running.run("ppo", settings)
    rows = running.responses(out)
    assert {row["response"] for row in rows if not row["error"]} == {"<hidden>"} and any(row["error"] for row in rows)
    stored = json.dumps(rows).encode() + b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert not [key for key in (tmp_path / "keys").read_bytes().split() if key in stored]


def test_something_must_give_a_reward(team, tmp_path):
    def refusal(source, exit_code=2):
        return running.refusal("ppo", team | {"env.agent": own_agents.write(tmp_path, source)}, exit_code)

    assert "Nothing gives a reward" in refusal("def agent(base_url, prompt):\n ask(base_url, prompt)")
    assert "takes `level`, but" in refusal("def agent(base_url, level): return 1")
    assert "it returned no reward" in refusal("def agent(base_url, prompt): return ask(base_url, prompt)['content']", 3)


def test_env_check(team):
    result = running.invoke("env", *running.arguments("check", team), "--prompts=1")
    assert result.exit_code == 0, result.output
    assert "trains as a sequence of its own" in result.output and "Rewards differ within 1 of 1" in result.output


@pytest.mark.slow
def test_rewards_validation_eval_and_the_report(team, files, reward_function, out, tmp_path):
    settings = team | reward_function("def reward(responses, messages): return [float(len(each)) for each in messages]")
    settings |= {"reward.model": files.reward, "data.val_files": files.prompts, "trainer.report": True}
    running.run("ppo", settings)
    assert {row["reward/function"] for row in running.responses(out, "validation")} == {4}
    assert (out / "report.html").exists()
    for shown in next(viewer._read_columns(viewer._step_files(Record.read(out, "run"))[0]))["episode"]:
        assert [turn.role for turn in shown[4:]] == ["another conversation", "user", "assistant"] * 2

    found = evaluating.evaluate(tmp_path / "eval", out, "--max-new-tokens", LIMIT)
    assert f"env.agent={team['env.agent']}" in found.output
    assert {(row["reward/function"], len(json.loads(row["messages"]))) for row in found.rows} == {(4, 4)}
    assert "env check" in running.invoke("chat", out, f"env.agent={team['env.agent']}").stderr


@own_agents.needs_libraries
def test_a_function_from_a_script(team, files, out, tmp_path):
    import openai

    weight = 0.5

    async def agent(base_url, api_key, model, prompt):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        return weight * len(
            (await client.chat.completions.create(model=model, messages=prompt)).choices[0].message.content
        )

    settings = {key: value for key, value in team.items() if key not in ("env.agent", "reward.model")}
    result = dsrlhf.grpo(settings | {"rollout.n": 2}, agent=agent)
    assert all(row["score"] == weight * len(row["response"]) for row in running.responses(out))
    scored = dsrlhf.evaluate(result, {"eval.max_new_tokens": 4}, data=files.prompts, agent=agent, out=tmp_path / "eval")
    assert all(row["score"] == weight * len(row["response"]) for row in scored.rows)
