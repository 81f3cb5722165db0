"""`dsrlhf eval RUN`: what it takes from the run, any number of models, and the data's columns."""

import json
import shutil
from pathlib import Path

import pytest

from dsrlhf.data.tables import read_rows
from dsrlhf.eval.summary import read_answers
from tests.helpers import judge_mock, preparing, running, tiny
from tests.helpers.evaluating import evaluate, scripted

SHORT = ("--max-new-tokens", 8)
CODE = """
from pathlib import Path

Path(__file__).with_name("imported").touch()

def reward(completions, completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]

class Game:
    def reset(self, **kwargs):
        return None

    def get_reward(self):
        return 100.0
"""


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


def as_a_run(folder, model, settings):
    """As if it had come from elsewhere."""
    shutil.copytree(model, folder / "final")
    (folder / "status.json").write_text(json.dumps({"state": "finished", "reason": None}))
    (folder / "config.yaml").write_text(json.dumps(settings))
    return folder


def test_a_mixed_reward_gives_the_scores_of_the_runs_own_validation(ppo, files, out, tmp_path):
    mix = {"reward.rule": "length_penalty", "reward.weights.rule": 10, "reward.final_weights.rule": 30}
    mix |= {"reward.parts.copy.rule": "copy_penalty", "reward.parts.copy.final_weight": 3}
    running.run("ppo", ppo | mix | {"data.val_files": files.prompts, "rollout.val_temperature": 0})
    found = evaluate(tmp_path / "eval", files.policy, out, *SHORT)
    validated = running.responses(out, "validation")
    assert [row["response"] for row in found.rows] == [row["response"] for row in validated]
    assert any(row["response"].startswith(" ") for row in validated), "length_penalty counts that space"
    assert [row["score"] for row in found.rows] == pytest.approx([row["score"] for row in validated], abs=1e-4)
    assert {"reward/model", "reward/rule", "reward/copy"} <= found.rows[0].keys()
    assert f"From the run {out}" in found.output and f"reward.model={files.reward}" in found.output
    assert "trained against that reward model" in found.output

    other = evaluate(tmp_path / "eval", out, "--rule=format", *SHORT)
    assert other.metrics[0]["score"] == 0 and "reward.model" not in other.output


@pytest.mark.slow
def test_code_is_taken_only_from_a_run_that_was_started_here(ppo, files, out, tmp_path, monkeypatch):
    Path("mine.py").write_text(CODE)
    code = {"reward.model": "null", "reward.function": "mine.py:reward", "env.factory": "mine.py:Game"}
    running.run("ppo", ppo | code | {"data.val_files": files.prompts})
    rows = evaluate(tmp_path / "eval", out, *SHORT).rows
    assert [row["score"] for row in rows] == [100 + row["tokens"] for row in rows]

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("mine.py").write_text(CODE)
    refusal = evaluate(tmp_path / "eval", out, *SHORT, exit_code=2)
    assert "reward.function=mine.py:reward env.factory=mine.py:Game" in refusal and "--trust-run" in refusal
    assert "reward.function" not in evaluate(tmp_path / "eval", out, "--rule=format", exit_code=2)
    assert evaluate(tmp_path / "eval", out, "--rule=format", "env.tools=[]", *SHORT).metrics[0]["score"] == 0
    assert not Path("imported").exists()


def test_plain_text_is_asked_as_a_run_in_trls_convention_asked_it(ppo, out, tmp_path):
    file = preparing.jsonl(tmp_path / "text.jsonl", [{"prompt": f"{tiny.words(n, n)} "} for n in (1, 2, 5)])
    settings = {"data.convention": "trl", "data.train_files": file, "data.val_files": file, "reward.input": "trl"}
    running.run("ppo", ppo | settings | {"rollout.val_temperature": 0})
    validated = [
        (row["response"], pytest.approx(row["score"], abs=1e-4)) for row in running.responses(out, "validation")
    ]
    found = evaluate(tmp_path / "eval", out, *SHORT)
    assert [(row["response"], row["score"]) for row in found.rows] == validated[3:]
    asked = running.invoke("eval", str(out), f"--data={file}", f"--out={tmp_path / 'other'}")
    assert (asked.exit_code, "add data.convention=native" in asked.stderr) == (2, True)
    templated = evaluate(tmp_path / "eval", out, "data.convention=native", *SHORT)
    assert [row["response"] for row in templated.rows] != [row["response"] for row in found.rows]


def test_an_option_adjusts_the_runs_reward_and_does_not_replace_it(files, tmp_path):
    rows = [{"prompt": "one", "ground_truth": "1 cat", "data_source": "openai/gsm8k"}]
    settings = {"reward.rule": "f1", "data.val_files": [str(preparing.jsonl(tmp_path / "val.jsonl", rows))]}
    with scripted(lambda *_: "cat"):
        found = evaluate(tmp_path / "eval", as_a_run(tmp_path / "run", files.policy, settings), "eval.threshold=0.5")
    assert found.metrics[0]["accuracy"] == 1 and "the f1 rule" in found.output


def test_the_environments_reward_counts_where_no_function_applies(files, tmp_path):
    Path("mine.py").write_text(CODE.replace("len(ids)", "None"))
    words = ("--data", files.prompts, "--function=mine.py:reward", "env.factory=mine.py:Game")
    assert {row["score"] for row in evaluate(tmp_path / "eval", files.policy, *words, *SHORT).rows} == {100}


def test_a_foreign_run_does_not_choose_where_a_key_goes(files, tmp_path):
    asked = []
    with judge_mock.judging(lambda text: asked.append(text) or "[[10]]") as judge:
        settings = {"reward.judge": "any", "reward.judge_url": judge.url, "data.val_files": [files.prompts]}
        run = as_a_run(tmp_path / "theirs", files.policy, settings | {"reward.judge_cache": "chosen"})
        assert f"reward.judge_url={judge.url}" in evaluate(tmp_path / "eval", run, exit_code=2)
        assert not asked
        assert evaluate(tmp_path / "eval", run, "--trust-run", *SHORT).metrics[0]["score"] == 1
    assert not Path("chosen").exists()


def test_a_foreign_runs_rule_and_local_data_need_no_trust(files, tmp_path):
    file = preparing.jsonl(tmp_path / "val.jsonl", [{"ask": "one", "ground_truth": "yes"}])
    settings = {"reward.rule": "exact", "data.val_files": [str(file)], "data.prompt_key": "ask"}
    run = as_a_run(tmp_path / "theirs", files.policy, settings)
    later = as_a_run(tmp_path / "sft", files.policy, {"data.val_files": [files.chats]})
    with scripted(lambda *_: "yes"):
        assert [side["accuracy"] for side in evaluate(tmp_path / "eval", run, later).metrics[:2]] == [1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward.function": "<callable>:f"}, "from a script"),
        ({"reward.function": ["os.getcwd", "a.py:f"]}, "--trust-run"),
        ({"reward.parts.a.function": "a.py:f"}, "--trust-run"),
        ({"eval.files": ["a.jsonl"], "eval.function": "a.py:f"}, "--trust-run"),
        ({"reward.rule": "exact", "env.tools": ["servers.json"]}, "--trust-run"),
        ({"reward.rule": "exact", "data.val_files": ["memory://rows.jsonl"]}, "--trust-run"),
        ({"reward.judge": "local", "reward.judge_mode": "rank"}, "measures no model"),
        ({"reward.rule": "exact", "reward.verl_manager": "dapo"}, "only training"),
        ({"reward.rule": "exact", "data.val_files": []}, "Name the prompts"),
    ],
)
def test_refusals(settings, message, files, tmp_path):
    run = as_a_run(tmp_path / "theirs", files.policy, {"data.val_files": [files.prompts]} | settings)
    assert message in evaluate(tmp_path / "eval", run, exit_code=2)


def test_each_of_three_models_is_compared_with_the_first_and_rows_keep_their_columns(files, out, tmp_path):
    models = [str(shutil.copytree(files.policy, tmp_path / name)) for name in "abc"]
    for number, model in enumerate(models):  # or the responses of one would be reused for the next
        Path(model, "generation_config.json").write_text(
            json.dumps({"eos_token_id": 0, "top_k": number + 1, "do_sample": True})
        )
    rows = [
        {"prompt": str(n // 2), "answer": str(n // 2), "id": n, "score": "high", "meta": [n, "x"]} for n in range(60)
    ]

    def say(path, question):
        truth = int(question.conversation.last_user_text)
        return str(truth if truth < (15, 30, 0)[models.index(path)] else -1)

    with scripted(say):
        found = evaluate(out, *models, "--data", preparing.jsonl(tmp_path / "a.jsonl", rows), "--rule=exact", "-n", 2)
    summary = json.loads((out / "summary.json").read_text())
    gains = [
        side["figures"]["accuracy_gain"]["value"] for side in (*summary["other_comparisons"], summary["comparison"])
    ]
    assert gains == [0.5, -0.5]
    assert f"{models[1]} is better than {models[0]}" in found.output
    assert f"{models[2]} is worse than {models[0]}" in found.output
    assert {row["model"] for row in preparing.table(out / "comparisons.parquet")} == set(models[1:])

    written = [row.values for row in read_rows([out / "responses.parquet"])]
    kept = [(row["id"], row["answer"], row["data/score"], row["meta"], row["data/prompt"]) for row in written]
    assert kept == [(r["id"], r["answer"], "high", r["meta"], r["prompt"]) for r in rows for _ in range(2)] * 3
    assert not any(answer.parts for answer in read_answers(out)[models[0]])
