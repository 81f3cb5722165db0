"""Inputs on which an evaluation, the guard or the report once misled."""

import json
import math

import numpy as np
import pytest

from tests.helpers import agents, evaluating, preparing, running, tiny
from tests.helpers.judge_mock import judging
from tests.helpers.reports import report


def figures(folder):
    summary = json.loads((folder / "summary.json").read_text())
    return [side["figures"] for side in (*summary["models"], summary["comparison"])]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("other") / "model", seed=3)


@pytest.mark.parametrize("scores", [(0, 1), (-1, 1), (0, 0), (0.5, 0.5), (2, 7)], ids=str)
def test_equal_scores_leave_an_interval(scores, files, other, reward_function, tmp_path):
    data = preparing.jsonl(tmp_path / "a.jsonl", [{"prompt": f"{number}"} for number in range(18)])
    reward = reward_function(f"def reward(responses): return [{scores}[text == 'right'] for text in responses]")
    with evaluating.scripted(lambda path, question: "wrong" if question.seed[-1] else "right"):
        words = ("--data", data, "--function", reward["reward.function"], "-n", 4, "--max-new-tokens", 2)
        found = evaluating.evaluate(tmp_path / "eval", files.policy, other, *words)
    first, _, comparison = figures(tmp_path / "eval")
    assert first["score"]["low"] < first["score"]["high"]
    # None of 18 prompts gains or loses. By the rule of three, a sixth of all prompts may.
    gain, span = comparison["score_gain"], max(scores[1] - scores[0], 1)
    assert gain["value"] == 0 and -span / 6 < gain["low"] < -span / 18 and span / 18 < gain["high"] < span / 6
    assert "+0.000 to +0.000" not in found.output and "+0.0 to +0.0" not in found.output
    rates = {name: value for name, value in found.metrics[0].items() if name.startswith("pass@")}
    right = {(0, 1): 0.25, (-1, 1): 0.25, (0, 0): 0}
    assert rates == ({f"pass@{k}": k * right[scores] for k in (1, 2, 4)} if scores in right else {})


GAME = """
class Game:
    def reset(self, reward):
        self.reward = reward

    def step(self, reply):
        return "", self.reward + 0, True  # None raises
"""


def game_words(folder, rewards):
    rows = [{"prompt": tiny.words(1 + at), "reward": reward} for at, reward in enumerate(rewards)]
    data = preparing.jsonl(folder / "a.jsonl", rows)
    return "--data", data, "--max-new-tokens", 2, f"env.factory={agents.write(folder, GAME)}:Game"


@pytest.mark.parametrize(("lost", "mean"), [(0, 0.3), (-1, -0.4)])
def test_failing_an_evaluated_episode_never_pays(lost, mean, files, tmp_path):
    words = game_words(tmp_path, [1, lost] * 3 + [None] * 4)
    found = evaluating.evaluate(tmp_path / "eval", files.policy, *words, "-n", 2)
    assert (found.metrics[0]["score"], found.metrics[0]["pass@2"]) == pytest.approx((mean, 0.3))
    assert found.counts[0]["failed_episodes"] == 8 and "8 episode(s) of" in found.output


@pytest.mark.parametrize("has_judge", [False, True])
def test_a_model_that_breaks_the_environment_loses(has_judge, files, other, tmp_path):
    words = game_words(tmp_path, [1] * 4)
    # The first model's episodes are played first, and the second's fail on the last prompt.
    agents.write(
        tmp_path,
        f"""
        from pathlib import Path

        class Game:
            def reset(self, prompt):
                self.seen = Path({str(tmp_path)!r}, "seen") if len(prompt.split()) == 4 else None

            def step(self, reply):
                if self.seen:
                    self.seen.touch(exist_ok=False)
                return "", 1, True
        """,
    )
    with judging(lambda text: "[[C]]" if "[[C]]" in text else "[[1]]") as judge:
        scorer = ("--judge", "j", "--judge-url", judge.url) if has_judge else ()
        found = evaluating.evaluate(tmp_path / "eval", files.policy, other, *words, *scorer)
    assert [found.metrics[2][name] for name in ("score_gain", "win_rate")] == [-0.25, 0.375]


def test_eval_says_which_rows_it_could_not_use(files, tmp_path):
    data = preparing.jsonl(tmp_path / "a.jsonl", [{"prompt": "cat"}, {"prompt": ""}])
    found = evaluating.evaluate(tmp_path / "eval", files.policy, "--data", data, "--rule=format", "--max-new-tokens=2")
    assert "1 kept, 1 rejected" in found.output and "row 2: empty prompt" in found.output


DYING = """
from pathlib import Path

def steady(responses):
    return [len(text) % 2 for text in responses]

def dying(responses):
    calls = Path(__file__).with_name("calls")
    calls.write_text(calls.read_text() + "." if calls.exists() else ".")
    is_dead = len(calls.read_text()) >= 15 and not calls.with_name("mended").exists()
    return [0.0 if is_dead else 2 + len(text) % 3 for text in responses]
"""


@pytest.mark.slow
def test_a_reward_part_that_dies_pauses_the_run(ppo, out, tmp_path):
    file = agents.write(tmp_path, DYING)
    parts = {f"reward.parts.{name}.function": f"{file}:{name}" for name in ("steady", "dying")}
    settings = ppo | parts | {"reward.model": "null", "algorithm.adv_estimator": "grpo", "rollout.n": 4}
    settings |= {"trainer.max_steps": 24, "rollout.max_new_tokens": 3, "data.train_batch_size": 4}
    assert "reward/dying has been 0 at every step since step 15" in running.refusal("ppo", settings, 3)
    text = " ".join(report(out).text.split())
    assert "A part of the reward stopped working" in text and "reward.parts.dying.function" in text
    (tmp_path / "mended").touch()
    running.run("ppo", settings)
    assert [(event["action"], event["step"]) for event in running.events(out, "pause", "rollback")] == [("pause", 17)]


def diagnosed(folder, steps, seed, rate, kl=lambda step: 0.001, weight=1):
    """What the guard does over steps of 16 responses, of which one part pays a half and the other `rate(step)`."""
    random, rows = np.random.default_rng(seed), []
    for step in range(1, steps + 1):
        first, second = random.random(16) < 0.5, random.random(16) < rate(step)
        total = first * 1.0 + weight * second
        row = {"step": step, "reward/a": first.mean(), "reward/b": second.mean(), "kl/per_token": kl(step)}
        spread = {"mean": total.mean(), "std": total.std(), "stderr": total.std(ddof=1) / 4}
        rows.append(row | {f"critic/score/{name}": value for name, value in spread.items()} | {"rollout/prompts": 16})
    result = running.invoke("diagnose", preparing.jsonl(folder / "metrics.jsonl", rows), "--json")
    return [e for e in map(json.loads, result.stdout.splitlines()) if e["action"] not in ("warn", "adjust")]


@pytest.mark.parametrize(("rate", "latest"), [(0.3, 25), (0.7, 21), (1, 17)])
def test_the_pause_comes_soon_and_before_any_rollback(rate, latest, tmp_path):
    for seed in range(10):
        first, *_ = diagnosed(tmp_path, 30, seed, lambda step: rate * (step < 15))
        assert (first["action"], first["step"] <= latest, first["reason"].split()[0]) == ("pause", True, "reward/b")


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.2])
def test_a_part_that_seldom_pays_is_not_dead(rate, tmp_path):
    assert not any(diagnosed(tmp_path, 200, seed, lambda step: rate) for seed in range(3))


@pytest.mark.parametrize("weight", [-0.1, 0.1])
def test_a_part_that_fades_is_not_dead(weight, tmp_path):
    for seed in range(4):
        assert not diagnosed(tmp_path, 120, seed, lambda step: 0.4 * math.exp(-step / 15), weight=weight)


def test_a_part_that_the_policy_lost_is_rolled_back(tmp_path):
    events = diagnosed(tmp_path, 30, 0, lambda step: step < 15, kl=lambda step: 0.02 if step < 15 else 0.15)
    assert {event["action"] for event in events} == {"rollback"}
