"""The report of runs with an environment, a teacher or a sampler that works ahead."""

import json
import re

import pytest

from dsrlhf.data.tables import write_table
from dsrlhf.eval.summary import Results, Summary, mean_interval
from dsrlhf.report.findings import ranked_problems
from dsrlhf.report.record import Record
from dsrlhf.report.samples import Passage, before_and_after, read_episode, suspects
from tests.helpers.reports import episode_row, failed_row, ppo_rows, report, write_run

EPISODE = 'assistant Better compute it. python code: print("é", 6 * 7) exit() fast: true tool · python é 42 assistant'


def words_of(page):
    return " ".join(page.text.split())


def write_validations(folder, before, after, step=2):
    write_table(folder / "validation/step_000000.parquet", before)
    write_table(folder / f"validation/step_{step:06}.parquet", after)


def test_samples_show_whole_episodes_with_their_prompt_once(out):
    write_validations(write_run(out, ppo_rows(2)), [failed_row()], [episode_row()])
    assert (
        "system Use the tools. user What is 6 times 7? before left out: the environment timed out: No answer in 60 s. "
        f"after step 2 · score 1 {EPISODE} It is 42."
    ) in words_of(report(out))


def test_games_that_begin_alike_are_paired_by_group(out):
    rows = [episode_row("Guess.", group=group, score=float(group)) for group in range(3)]
    write_validations(write_run(out, ppo_rows(2)), rows, rows)
    examples = before_and_after(Record.read(out, "run"))
    assert [[reply.score for reply in example.replies] for example in examples] == [[0, 0], [1, 1], [2, 2]]


def test_a_sample_leaves_out_the_middle_of_a_long_episode(out):
    messages = [{"role": "assistant", "content": f"move {number}."} for number in range(100)]
    rows = [episode_row(messages=json.dumps(messages))]
    write_validations(write_run(out, ppo_rows(2)), rows, rows)
    assert "move 11. 76 messages are not shown. assistant move 88." in words_of(report(out))


def test_an_evaluation_shows_episodes_where_it_has_them(out):
    answer = {"model": "tuned", "sample": 0, "turn": 1, "category": None, "tokens": 9, "finish_reason": "stop"}
    rows = [
        answer | {"prompt_id": 1, "prompt": "A", "response": "B", "score": 1.0, "messages": episode_row()["messages"]},
        answer | {"prompt_id": 2, "prompt": "Plain?", "response": "Plain.", "score": 0.0, "messages": None},
    ]
    write_table(out / "responses.parquet", rows)
    counts = {"responses": 2, "unreadable_verdicts": 0, "too_long": 0}
    side = Results(name="tuned", figures={"score": mean_interval([0.0, 1.0], (0.0, 1.0))}, counts=counts)
    summary = Summary(task="sums", marker="a rule", identity="", notes=[], models=[side], comparison=None)
    (out / "summary.json").write_text(summary.model_dump_json())
    text = words_of(report(out))
    assert f"tuned · score 1 {EPISODE}" in text
    assert "Plain? tuned · score 0 Plain." in text


def test_rows_from_before_prompts_had_ids_are_paired_by_their_whole_history(out):
    def rows(reply):
        chats = [[{"role": "system", "content": topic}, {"role": "user", "content": "Yes please."}] for topic in "ab"]
        chats = [[*chat, {"role": "assistant", "content": reply + chat[0]["content"]}] for chat in chats]
        common = {"prompt": "Yes please.", "score": 0.0}
        return [common | {"messages": json.dumps(chat), "response": chat[-1]["content"]} for chat in chats]

    write_validations(write_run(out, ppo_rows(2)), rows("old "), rows("new ")[::-1])
    found = [[reply.text for reply in example.replies] for example in before_and_after(Record.read(out, "run"))]
    assert found == [["old b", "new b"], ["old a", "new a"]]


def test_suspects_are_judged_by_all_their_replies_and_need_a_score(out):
    honest = [episode_row(f"Sum {number}?", code=f"add({number})", response="") for number in range(3)]
    same = [episode_row(f"Task {number}?", code="cat answers") for number in range(3)]
    write_run(out, ppo_rows(1))
    write_table(out / "rollouts/step_000001.parquet", honest + same + [failed_row()] * 30)
    (example,) = suspects(Record.read(out, "run"))
    assert example.replies[0].label == "step 1: the same reply to 3 prompts"
    assert "code: cat answers" in report(out).text

    write_table(out / "rollouts/step_000001.parquet", [failed_row()])
    assert "Suspicious" not in report(out).text


def test_long_episodes_count_towards_the_size_of_a_block(out, monkeypatch):
    monkeypatch.setattr("dsrlhf.report.viewer.TEXT_BLOCK_CHARACTERS", 1000)
    write_run(out, ppo_rows(3))
    for step in (1, 2, 3):
        write_table(out / f"rollouts/step_{step:06}.parquet", [episode_row(result="x" * 1000)])
    (manifest,) = [attributes["data-manifest"] for _, attributes in report(out).tags if "data-manifest" in attributes]
    assert len(json.loads(manifest)["texts"]) == 3


@pytest.mark.parametrize("messages", [None, "", "{", "7", '["text"]', "[" * 5000])
def test_messages_that_cannot_be_read_give_no_episode(messages):
    assert read_episode(messages) == []


def test_odd_calls_and_content_are_shown_as_they_are():
    calls = [{"function": {"name": "f", "arguments": "{broken"}}, "g()"]
    (turn,) = read_episode(json.dumps([{"role": "assistant", "content": [{"text": "é"}], "tool_calls": calls}]))
    assert turn.passages == [
        Passage("content", "", '[{"text": "é"}]'),
        Passage("call", "f", "{broken"),
        Passage("call", "", "g()"),
    ]


def test_each_metric_gets_a_chart_only_in_a_run_that_has_it(tmp_path):
    names = "turns tool_calls tool_errors timeouts malformed_calls repeated_calls failed_share".split()
    more = dict.fromkeys([*(f"episode/{name}" for name in names), "teacher/kl_per_token", "rollout/staleness"], 0.0)
    plain = report(write_run(tmp_path / "plain", ppo_rows(2))).charts
    first, second = ppo_rows(2, **more)
    charts = report(write_run(tmp_path / "agent", [first, second | dict.fromkeys(more, 1.0)])).charts
    assert len(charts.keys() - plain.keys()) == len(more)


def test_work_in_the_background_is_not_added_to_the_trainers_time(out):
    seconds = {"gen": 6, "reward": 1, "wait_for_trainer": 3, "wait_for_sampler": 2, "update_actor": 8, "step": 10}
    write_run(out, [{"step": 1} | {f"timing_s/{phase}": spent for phase, spent in seconds.items()}])
    trainer, sampler = words_of(report(out)).split("Where the time went")[1].split("in the background")
    shares = r"([a-z][a-z ]+) [\d:.]+ ?s? (\d+)%"
    assert re.findall(shares, trainer) == [("updating the actor", "80"), ("waiting for the sampler", "20")]
    assert re.findall(shares, sampler) == [("generating", "60"), ("waiting for the trainer", "30"), ("scoring", "10")]


def write_distillation(folder, last_kl, is_validated=True):
    """KL to the teacher goes from 1 to `last_kl` in 12 steps."""
    rows = [{"step": step, "teacher/kl_per_token": 1 + (last_kl - 1) * step / 12} for step in range(1, 13)]
    if is_validated:
        rows[0]["val_start/teacher_kl_per_token"] = 1
        rows[-1]["val/teacher_kl_per_token"] = last_kl
    config = "teacher.model: teacher\nalgorithm.adv_estimator: grpo\nalgorithm.use_kl_in_reward: false"
    write_run(folder, rows, config=config)
    responses = [{"step": 12, "group": n // 2, "prompt": "Hi", "response": "", "score": 0.0} for n in range(40)]
    write_table(folder / "rollouts/step_000012.parquet", responses)
    write_validations(folder, responses[:1], responses[:1], step=12)
    return folder


@pytest.mark.parametrize(
    ("last_kl", "is_validated", "headline", "problems"),
    [
        (0.3, True, "The model moved closer to its teacher.", []),
        (0.98, True, "The model is not clearly closer to its teacher.", ["NO_GAIN"]),
        (2, True, "The model moved away from its teacher.", ["LEFT_TEACHER"]),
        (0.3, False, "The model moved closer to its teacher, but no validation confirms it.", ["NO_HELD_OUT"]),
        (2, False, "The model moved away from its teacher.", ["LEFT_TEACHER", "NO_HELD_OUT"]),
    ],
)
def test_a_run_without_a_reward_is_judged_by_its_kl_to_the_teacher(last_kl, is_validated, headline, problems, out):
    page = report(write_distillation(out, last_kl, is_validated))
    assert page.headlines == [headline]
    assert [finding.problem.name for finding in ranked_problems([Record.read(out, "run")])] == problems
    assert list(page.charts) == ["KL to the teacher"]
    assert ("after step 12 empty" in words_of(page)) == is_validated  # and without its score of 0
    assert "Suspicious" not in page.text


def test_a_bare_log_of_distillation_is_of_the_rl_stage(out):
    (write_distillation(out, 0.3) / "status.json").unlink()
    assert Record.read(out, "run").stage == "ppo"
