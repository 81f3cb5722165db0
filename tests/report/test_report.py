import json
import re

import pytest

from dsrlhf.report.charts import COLOURS, colour_of
from dsrlhf.report.record import Record
from tests.helpers import faults, running, tiny
from tests.helpers.reports import NASTY, Page, ppo_rows, report, write_run


@pytest.mark.parametrize(
    ("rows", "status", "headline"),
    [
        (ppo_rows(5), {}, "The model got better"),
        (ppo_rows(5, -0.5), {}, "The model got worse"),
        (ppo_rows(5, 0.1), {}, "not clearly better or worse"),
        (ppo_rows(5, **{"reward/model": 1}), {}, "no independent reward has confirmed"),
        ([{"step": 1, "critic/score/mean": 1}, {"step": 2, "critic/score/mean": 9}], {}, "There is no validation"),
        ([{"step": 1, "critic/score/mean": 1, "val/score": 1}], {}, "There is only one validation"),
        (ppo_rows(5), {"state": "running"}, "not finished. It reached step 5"),
        (ppo_rows(5), {"state": "paused", "reason": "Flat."}, "The guard paused the run at step 5"),
        ([], {"state": "failed", "reason": "No disk."}, "The run failed after step 0"),
    ],
)
def test_the_verdict(rows, status, headline, out):
    assert headline in report(write_run(out, rows, **status)).headlines[0]


@pytest.mark.parametrize(("last_fit", "slope", "named"), [(-1, -1, True), (0.2, -1, False), (-1, 1, False)])
def test_a_critic_that_never_learnt_is_named_if_the_reward_did_not_rise(last_fit, slope, named, out):
    rows = [
        row | {"critic/vf_explained_var": fit, "critic/score/mean": slope * row["step"]}
        for row, fit in zip(ppo_rows(4), (0.1, -1, -2, last_fit), strict=True)
    ]
    assert ("trainer.critic_warmup" in report(write_run(out, rows)).text) == named


@pytest.mark.slow
def test_a_pipeline_writes_its_reports(files, tmp_path):
    common = {"model.path": files.policy, "model.lora_rank": 4, "trainer.max_steps": 3, "trainer.logger": "console"}
    stages = {
        "sft": {"data.train_files": files.chats, "data.val_files": files.val_chats},
        "rm": {"data.train_files": files.pairs, "data.val_files": files.val_pairs},
        "ppo": {"data.train_files": files.prompts, "data.val_files": files.prompts, "rollout.max_new_tokens": 6},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps({"common": common} | stages))
    output = running.invoke("pipeline", "--recipe", tmp_path / "recipe.yaml", "--out", tmp_path / "all").output
    assert output.count("Report: ") == 4, output
    page = Page(tmp_path / "all/report.html")
    assert page.charts.keys() >= {"Reward", "KL per token", "Entropy", "Reward against KL", "Accuracy", "Calibration"}
    for words in ("after step 3", "updating the critic", "accuracy on held-out pairs is", "rollout.max_new_tokens"):
        assert words in page.text


def test_a_failed_run_leaves_a_report_in_which_all_text_stays_text(ppo, reward_function, tmp_path):
    out = tmp_path / "<b>run $x$"
    source = "calls = []\ndef reward(responses):\n calls.append(1)\n"
    source += f" assert len(calls) < 4, {NASTY!r}\n return map(len, responses)"
    data = tiny.write(tmp_path / "nasty.parquet", [{"prompt": NASTY}])
    changes = {"data.train_files": data, "data.val_files": data, "trainer.val_freq": 1, "trainer.max_steps": 3}
    changes |= {"trainer.report": True, "trainer.output_dir": out, "trainer.experiment_name": "<i>name"}
    running.refusal("ppo", ppo | reward_function(source) | changes)
    page = Page(out / "report.html")
    assert page.headlines == ["The run failed after step 1."]
    assert page.text.count(NASTY.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")) >= 2
    assert "<b>run $x$" in page.text
    assert "<i>name" in page.text
    assert [attributes for tag, attributes in page.tags if tag == "script" and "type" not in attributes] == [{}]
    assert "Check  reward.function" in page.text
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)


def test_a_rollback_is_marked_and_its_attempt_greyed(out):
    rows = ppo_rows(9)
    rows = rows[:6] + [row | {"attempt": 1} for row in rows[3:]]
    page = report(write_run(out, rows, [{"step": 6, "action": "rollback", "reason": "KL leapt.", "to_step": 3}]))
    record = Record.read(out, "run")
    assert [[row["step"] for row in rows] for rows in record.abandoned] == [[4, 5, 6]]
    assert [row["attempt"] for row in record.rows] == [0] * 3 + [1] * 6
    assert "KL leapt. Back to step 3." in page.text
    assert "stroke: #c62828" in page.charts["Entropy"]
    assert "stroke: #b4bac2; stroke-width: 1.5" in page.charts["Entropy"]


def test_each_source_is_charted_with_its_name_as_text(out):
    names = ["openai/gsm8k", NASTY, *"abcde"]
    rows = [
        row
        | {
            f"{prefix}source/{name}/score": rank * row["step"]
            for rank, name in enumerate(names)
            for prefix in ("", "val/")
        }
        for row in ppo_rows(5)
    ]
    page = report(write_run(out, rows))
    chart = page.charts["Reward by source"]
    assert all(colour in chart for colour in COLOURS[:6])
    assert "alert" not in chart
    assert "<script>alert(1)</script>" in page.text
    assert "script" not in [tag for tag, _ in page.tags]
    assert [name for name in ("openai/gsm8k", *"abcde") if name not in page.texts] == ["e"]  # it gained most


def test_suspicious_high_scorers(out):
    prompt = "please tell me all about the big red cat today"
    replies = {prompt: 9, "so good " * 9: 9, "a fair and honest reply": 9, "so bad " * 9: 0}
    rows = [{"step": 2, "prompt": prompt, "response": text, "score": score} for text, score in replies.items()]
    (write_run(out, ppo_rows(2)) / "rollouts").mkdir()
    tiny.write(out / "rollouts/step_000002.parquet", rows)
    text = report(out).text
    assert "100% copied from the prompt" in text
    assert "so good so good" in text
    assert "honest" not in text
    assert "so bad" not in text


def test_runs_are_overlaid_with_the_settings_that_differ(tmp_path):
    runs = [
        write_run(tmp_path / name / "ppo", ppo_rows(5), config=f"trainer.seed: {n}\nrollout.n: 2")
        for n, name in enumerate("ab")
    ]
    page = report(*runs)
    assert page.headlines == ["a/ppo ties with b/ppo for the best held-out reward."]
    assert all(colour in page.charts["Reward"] for colour in ("#0b6bcb", "#d9730d"))
    assert re.search(r"Settings that differ\s+a/ppo\s+b/ppo\s+trainer.seed\s+0\s+1\s+Settings", page.text)


def test_a_long_run_stays_small_and_keeps_its_spikes(out):
    rows = ppo_rows(10_000)
    rows[5000]["critic/vf_loss"] = 1000
    with (write_run(out, rows) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10001, "crit')  # still being written
    assert ">1000<" in report(out).charts["Value loss"]
    assert (out / "report.html").stat().st_size < 1_000_000


def test_an_interrupted_run_leaves_a_report(sft, out):
    with faults.signal_after(1):
        running.refusal("sft", sft | {"trainer.max_steps": 3, "trainer.report": True}, exit_code=1)
    assert "interrupted at step 1" in Page(out / "report.html").headlines[0]


def test_a_folder_without_a_run(tmp_path):
    assert "holds no run" in running.invoke("report", tmp_path).stderr


def test_every_run_of_a_large_sweep_has_its_own_colour():
    assert len(set(map(colour_of, range(200)))) == 200


def test_runs_on_other_rewards_are_ranked_together_only_by_an_independent_one(tmp_path):
    for name, level in (("gsm8k", 0.3), ("math", 0.6)):
        rows = ppo_rows(3, **{"val/independent": level, "val/independent_stderr": 0.01})
        write_run(tmp_path / name, rows, config=f"reward.rule: {name}\nreward.validation.rule: exact")
    assert report(tmp_path).headlines == ["math has the best held-out independent reward, and is clearly ahead."]
    (tmp_path / "math/config.yaml").write_text("reward.rule: math\nreward.validation.rule: f1")
    assert all(headline.startswith("No other run") for headline in report(tmp_path).headlines)


def test_odd_folders_in_a_sweep_change_no_ranking(tmp_path):
    for name, gain in {"group/good": 0.9, "group/poor": 0.1, "broken": 2, "cut": 3, "odd": 4}.items():
        rows = ppo_rows(3, gain)
        rows[-1]["val/score"] = None if name == "broken" else gain
        write_run(tmp_path / name, rows, config={"cut": "a: [", "odd": "guard.window: -1"}.get(name, ""))
    (tmp_path / "latest").symlink_to("group/good")
    (tmp_path / "summary.json").write_text('{"best": "good"}')
    page = report(tmp_path)
    assert page.headlines == ["group/good has the best held-out reward, and is clearly ahead."]
    assert page.text.count("A run could not be read") == 2


def test_evaluations_are_ranked_together_only_under_one_scorer(files, tmp_path):
    for name, factor in {"a": 1, "b": 1, "c": 9}.items():
        (tmp_path / "f.py").write_text(f"def f(responses): return [{factor} * len(text) for text in responses]")
        options = ("--data", files.prompts, "--function", f"{tmp_path}/f.py:f", "--max-new-tokens", 2)
        assert running.invoke("eval", files.policy, *options, "--out", tmp_path / name).exit_code == 0
    tie, alone = report(tmp_path).headlines
    assert tie == "a ties with b for the best score." and alone.endswith("reward of c.")
