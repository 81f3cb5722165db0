"""The report as it is used: in Chromium and in Firefox, from a file and over HTTP."""

import base64
import json
import re
import shutil
import signal
from urllib.parse import quote

import pandas as pd
import pytest

from dsrlhf.data.tables import write_table
from dsrlhf.report.page import write_report
from tests.helpers import running, tabs, tiny
from tests.helpers.reports import ppo_rows, write_run
from tests.report.test_report_findings import FLAT, make_run
from tests.report.test_report_viewer import read_truth, responses, small_blocks, write_rolled_back_run

pytestmark = pytest.mark.slow
TOPICS = ("tea", "trains", "poems")
HACK = "so good " * 9
REWARD = """
def reward(responses):
    return [{"score": len(text) / 3, "letters": len(text), "spaces": text.count(" ")} for text in responses]
"""


def train_and_evaluate(files, root):
    """Its prompts end alike. One run finishes, and one that learns nothing runs out of patience."""
    history = [tiny.user("Hello"), tiny.assistant("More?"), tiny.user("Yes please.")]
    chats = [[{"role": "system", "content": f"Offer {topic}."}, *history] for topic in TOPICS]
    data = tiny.write(root / "alike.parquet", [{"prompt": chat} for chat in chats])
    (root / "reward.py").write_text(REWARD)
    settings = {"model.path": files.policy, "data.train_files": data, "data.val_files": data, "rollout.n": 2}
    settings |= {"reward.function": f"{root}/reward.py:reward", "rollout.max_new_tokens": 8, "trainer.val_freq": 1}
    settings |= {"trainer.logger": "console", "rollout.val_temperature": 1, "model.lora_rank": 4}
    running.run(
        "grpo", settings | {"trainer.max_steps": 3, "actor.optim.lr": 0.03, "trainer.output_dir": root / "real"}
    )
    patient = {"guard.patience": 2, "trainer.max_steps": 9, "actor.optim.lr": 1e-9}
    running.run("grpo", settings | patient | {"trainer.output_dir": root / "patient"})
    words = (
        "--data",
        data,
        "--function",
        settings["reward.function"],
        "--max-new-tokens",
        8,
        "--out",
        root / "evaluated",
    )
    result = running.invoke("eval", files.policy, root / "real/final", *words)
    assert result.exit_code == 0, result.output


def write_stopped_run(folder, settings=None):
    """Two rollbacks to the start, and then a stop. Its last attempt has found a hack."""
    hack = {"step": 4, "action": "rollback", "rule": "reward_hacking", "reason": "It repeats.", "to_step": 0}
    events = [hack | {"attempt": attempt, "changes": {"kl_coef": 5}} for attempt in (0, 1)]
    make_run(folder, settings=settings, events=[*events, hack | {"attempt": 2, "action": "stop"}], state="stopped")
    rows = [row | {"attempt": attempt} for attempt in range(3) for row in running.metrics(folder)[:4]]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    last = responses(4, 2)
    last[5] |= {"response": HACK, "score": 0.9}
    write_table(folder / "rollouts/step_000004_attempt_2.parquet", last)
    write_table(folder / "validation/step_000000.parquet", responses(0, 0, label="val"))
    (folder / "final").mkdir()
    return folder


@pytest.fixture(scope="module")
def root(files, tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    train_and_evaluate(files, root)
    write_report([write_stopped_run(root / "stopped")])
    write_report([make_run(root / "torn", curves=FLAT | {"kl/per_token": lambda t: 0.4})])

    long = responses(13, 1)
    long[21] |= {"response": "line\n" * 200 + "needle\n" + "line\n" * 200, "score": 2 / 3}
    write_table(write_rolled_back_run(root / "long run") / "rollouts/step_000013_attempt_1.parquet", long)
    with small_blocks(inline_bytes=0):
        write_report([root / "long run"])

    for number, gain in enumerate((0.1, 0.5, 0.48, 0.2, 0.3, 0.15, 0.05)):
        curves = {"val/score": lambda t, gain=gain: 0.2 + gain * t}
        make_run(root / f"sweep/lr{number}", curves=curves, settings={"actor.optim.lr": (number + 1) / 1000})
    write_stopped_run(root / "sweep/stopped", {"actor.optim.lr": 0.1})
    make_run(root / "sweep/other/maths", settings={"reward.rule": "math"})
    assert "lr1 has the best" in running.invoke("report", root / "sweep").output
    return root


@pytest.fixture(scope="module", params=["chromium-file", "chromium-http", "firefox-file", "firefox-http"])
def visit(request, root):
    name, scheme = request.param.split("-")
    browser = request.getfixturevalue(name)
    tab = tabs.FirefoxTab(browser) if name == "firefox" else tabs.ChromiumTab(browser.new_page())
    with tabs.serving(root) as server:
        base = server if scheme == "http" else root.as_uri()
        yield lambda folder: tab.open(f"{base}/{quote(folder)}/report.html") or tab
        tab.go("about:blank")


def charts(tab, title):
    return [base64.b64decode(url.partition(",")[2]).decode() for url in tab.all(f'img[alt="{title}"]', "element.src")]


def count(tab):
    return int(tab.text("[role=status]").split()[0])


def test_each_card_has_its_own_before_under_all_that_the_model_saw(visit, root):
    tab = visit("real")
    before, after = (pd.read_parquet(root / f"real/validation/step_00000{step}.parquet") for step in (0, 3))
    assert before.response.nunique() == len(TOPICS)
    cards = tab.all("body > .card:has(.replies > :nth-child(2)):not(.viewer)")
    for card, topic, old, new in zip(cards, TOPICS, before.score, after.score, strict=True):
        assert re.search(
            f"Offer {topic}.*Hello.*More.*Yes please.*before · score {old:.3g}.*3 · score {new:.3g}", card, re.S
        )
    tab.fill("text", "offer trains")
    tab.press(".viewer .previews")
    assert count(tab) == 3 * 2
    assert tab.all(".prefix .passage") == ["Offer trains.", "Hello", "More?", "Yes please."]


def test_each_part_of_the_reward_is_charted_and_nothing_that_is_flat(visit):
    titles = set(visit("real").all("figure > b"))
    assert {"Reward", "Reward: function/letters", "Reward: function/spaces"} <= titles
    assert "Policy loss" not in titles, "with one update for each batch"
    assert "Constant, and so not drawn: KL per token (0.4), Response length (100)." in visit("torn").text()


def test_a_stopped_run_tells_its_weights_the_values_in_force_and_the_hack(visit):
    tab = visit("stopped")
    assert "final/ holds the weights of step 0, not of step 4. That is the starting model" in tab.text(".overview")
    assert "kl_coef (now 0.025," in tab.text(".findings")
    assert tab.all(".offenders .replies .text")[0] == HACK.strip()
    assert tab.all("[name=kind]", "element.value") == ["Abandoned training"]


def test_an_early_stop_draws_the_validations_that_ended_it_and_advises_no_more_steps(visit):
    tab = visit("patient")
    assert "final/ and adapter/ hold the weights of step 0, not of step 2" in tab.text(".overview")
    (chart,) = charts(tab, "Reward")
    assert len(set(re.findall(r'<use [^>]* x="([\d.]+)"[^>]*fill: #ffffff; stroke: #b4bac2', chart))) == 3
    assert "max_steps" not in tab.text(".verdict, .findings")


def test_advice_agrees_with_itself(visit):
    findings = visit("torn").text(".findings").lower()
    assert "no clear gain" in findings and "kl went over its limit" in findings
    assert "lower actor.optim.lr" in findings and "raise actor.optim.lr" not in findings


def test_a_score_as_shown_and_a_range_of_steps_filter(visit, root):
    tab = visit("long run")
    tab.fill("stepFrom", "5-10")
    assert count(tab) == read_truth(root / "long run").step.between(5, 10).sum()
    tab.fill("stepFrom", "five")
    assert "a range such as 5-10" in tab.text("[role=alert]")
    for name, text in {"stepFrom": "", "scoreFrom": "0.667", "scoreTo": "0.667"}.items():
        tab.fill(name, text)
    assert tab.all("summary .score b") == ["0.667"]


def test_a_sweep_opens_with_its_ranking_and_each_run_has_its_colour(visit):
    tab = visit("sweep")
    assert tab.all("h1")[0] == "lr1 has the best held-out reward, but is not clearly ahead of lr2."
    assert tab.is_in_view(".ranking h1")
    header, *rows = tab.all(".ranking:first-of-type tr", "[...element.cells].map((cell) => cell.textContent.trim())")
    assert header[6:] == ["actor.optim.lr"]
    assert [row[1] for row in rows] == ["lr1", "lr2", "lr4", "lr3", "lr5", "lr0", "lr6", "stopped"]
    assert rows[2][2:] == ["0.5 (0.461 to 0.539)", "-0.2, clear", "step 30", "finished at step 30", "0.005"]
    assert rows[-1][4] == "step 0"

    colours = [style.split()[1][:7] for style in tab.all(".run .key", "element.getAttribute('style')")]
    together, apart = charts(tab, "Reward")
    assert len(set(colours)) == 9
    assert [colour in together for colour in colours] == [True] * 8 + [False] and colours[8] in apart
    assert re.search(f"stroke-dasharray[^>]*stroke: {colours[7]}; stroke-width: 0.9", together), "the stop"
    assert "charted apart where they differ in reward.rule" in tab.text()


def test_one_click_follows_a_prompt_and_back_undoes_it(visit):
    tab = visit("real")
    tab.press(".viewer .follow")
    assert [text.split(" · ")[0] for text in tab.all(".position")] == [f"step {step}" for step in (1, 1, 2, 2, 3, 3)]
    tab.back()
    tab.until(lambda: count(tab) == 18)


def test_the_address_holds_the_filters_and_the_open_response(visit):
    tab = visit("long run")
    tab.fill("stepFrom", "5-10")
    tab.press("[data-part=next]")
    tab.press(".viewer details:last-child .previews")
    chosen, link = tab.text(".chosen .text"), tab.url
    assert tab.is_in_view(".chosen .text")
    for again in (tab.reload, lambda: tab.open(link)):
        again()
        tab.settle()
        assert (count(tab), tab.text(".chosen .text"), tab.text("[data-part=range]")) == (240, chosen, "21 to 40")
        assert tab.is_in_view(".chosen .text")
    tab.fill("text", "needle")
    tab.back()
    tab.until(lambda: tab.text("details[open] .chosen .text") == chosen)


def test_a_hit_deep_in_a_long_response_is_in_view(visit):
    tab = visit("long run")
    tab.fill("text", "needle")
    tab.press(".viewer .previews")
    assert tab.is_in_view(".chosen mark")


def test_an_evaluation_has_the_viewer(visit, root):
    tab = visit("evaluated")
    truth = pd.read_parquet(root / "evaluated/responses.parquet")
    assert count(tab) == len(truth) == 2 * len(TOPICS)
    tab.fill("text", "offer poems")
    tab.press(".viewer .previews")
    wanted = truth[truth.prompt_id == 3].set_index("model").score
    shown = dict(zip(tab.all(".reply .model"), map(float, tab.all(".reply .score b")), strict=True))
    assert shown == pytest.approx(dict(wanted), rel=0.005)


def test_watch_keeps_an_open_page_current_and_ends_with_a_plain_one(visit, root):
    shutil.rmtree(folder := root / "live", ignore_errors=True)
    write_run(folder / "first", ppo_rows(1), state="running")
    write_table(folder / "first/rollouts/step_000001.parquet", responses(1, 0))
    with running.started(running.BIN / "dsrlhf", "report", folder, "--watch") as watch:
        running.wait_until((folder / "report.dsrlhf-watch.css").exists)
        tab = visit("live")
        tab.js("document.querySelectorAll('.viewer .previews')[3].click()")  # a real one would hold the reload back
        tab.until(lambda: tab.text(".chosen .text"))
        chosen = tab.text(".chosen .text")
        write_table(folder / "first/rollouts/step_000002.parquet", responses(2, 0))
        write_run(folder / "second", ppo_rows(2, gain=0.9))
        tab.until(lambda: count(tab) == 80 and tab.text(".chosen .text") == chosen and tab.is_in_view(".chosen .text"))
        assert "second has the best" in tab.text("h1")
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 0
    tab.until(lambda: "kept current" not in tab.text("header"))
    assert sorted(path.name for path in folder.iterdir()) == ["first", "report.html", "second"]
