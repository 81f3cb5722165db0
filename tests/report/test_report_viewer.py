"""The rollout viewer: its files, and then the page in Chromium, against pandas on the same Parquet files."""

import json
import random
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest

from dsrlhf.data.tables import write_table
from dsrlhf.report.page import write_report
from tests.helpers import running
from tests.helpers.reports import NASTY, Page, episode_row, failed_row, ppo_rows, report, write_run

WORDS = [f"{first}{second}" for first in ("al", "Be", "ça", "Дo", "e.") for second in ("x", "(y", "z*", "語", "😀")]
SOURCES = ("maths", "code", "openai/gsm8k")
STEPS = 12
IDLE = '.viewer[aria-busy="false"]'


def responses(step, attempt, groups=10, label="train"):
    """Each response begins with a name of its own."""
    draw = random.Random(f"{label} {step} {attempt}")
    rows = []
    for group in range(groups):
        prompt = f"question {draw.randrange(20)}? {' '.join(draw.choices(WORDS, k=2))}"
        scores = [draw.randrange(-10, 11) / 10 for _ in range(4)]
        for reply, score in enumerate(scores):
            row = {"step": step, "attempt": attempt, "group": group, "source": SOURCES[group % 3], "prompt": prompt}
            row["response"] = f"{label}-{step}-{attempt}-{group}-{reply} {' '.join(draw.choices(WORDS, k=5))}"
            row |= {"finish_reason": "stop", "score": score, "advantage": score - sum(scores) / 4}
            rows.append(row | {"reward/rule": score - 1, "reward/rule/format": 1.0})
    return rows


def write_rolled_back_run(folder):
    """Steps 4 to 6 of the first attempt were abandoned."""
    rows = ppo_rows(STEPS)
    rows = rows[:6] + [row | {"attempt": 1} for row in rows[3:]]
    write_run(folder, rows, [{"step": 6, "action": "rollback", "reason": "KL leapt.", "to_step": 3}])
    for row in rows:
        step, attempt = row["step"], row["attempt"]
        name = f"step_{step:06}{'_attempt_1' if attempt else ''}.parquet"
        write_table(folder / "rollouts" / name, responses(step, attempt))
        if step % 5 == 0:
            write_table(folder / "validation" / name, responses(step, attempt, groups=2, label="val"))
    return folder


def read_truth(folder, kind="rollouts", abandoned=False):
    table = pd.concat(map(pd.read_parquet, sorted((folder / kind).iterdir())), ignore_index=True)
    return table[((table.attempt == 0) & (table.step > 3)) == abandoned]


def names(table):
    return [response.split()[0] for response in table.response]


@contextmanager
def small_blocks(inline_bytes):
    """Blocks then end within steps and within groups."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dsrlhf.report.viewer._SLICE_ROWS", 7)
        patch.setattr("dsrlhf.report.viewer.TEXT_BLOCK_CHARACTERS", 1000)
        patch.setattr("dsrlhf.report.viewer.INDEX_BLOCK_ROWS", 150)
        patch.setattr("dsrlhf.report.viewer.MAX_INLINE_BYTES", inline_bytes)
        yield


def test_a_later_report_reuses_the_blocks_and_removes_only_its_stale_ones(out):
    folder = write_rolled_back_run(out) / "report_rollouts"
    with small_blocks(inline_bytes=0):
        write_report([out])
        before = {file.name: file.stat().st_ino for file in folder.iterdir()}
        (folder / "mine.css").write_text("a user's")
        write_table(out / "rollouts/step_000013_attempt_1.parquet", responses(13, 1))
        write_report([out])
    after = {file.name: file.stat().st_ino for file in folder.iterdir()}
    assert len(before.items() & after.items()) > len(before) / 2
    page = (out / "report.html").read_text()
    assert [name for name in after if name.removesuffix(".css") not in page] == ["mine.css"]

    (folder / "mine.css").unlink()
    write_report([out])
    assert not folder.exists()


def test_a_damaged_file_is_named_and_the_others_are_shown(out):
    (write_rolled_back_run(out) / "rollouts/step_000012_attempt_1.parquet").write_bytes(b"PAR1")
    page = report(out)
    assert "1 file(s) could not be read, such as rollouts/step_000012_attempt_1.parquet" in page.text
    assert any("data-manifest" in attributes for _, attributes in page.tags)


def test_a_report_without_responses_has_no_script(out):
    assert "script" not in [tag for tag, _ in report(write_run(out, ppo_rows(3))).tags]
    assert "script-src 'none'" in (out / "report.html").read_text()


class Viewer:
    def __init__(self, page):
        self.page = page

    def wait(self):
        self.page.wait_for_selector(IDLE)

    def set(self, **values):
        for name, value in values.items():
            if name in ("kind", "source", "order"):
                self.page.select_option(f"[name={name}]", label=value)
            else:
                self.page.fill(f"[name={name}]", str(value))
        self.page.press("[name=text]", "Enter")
        self.wait()

    def texts(self, selector):
        return self.page.locator(f".viewer {selector}").all_text_contents()

    def open_group(self, position=0):
        self.page.locator(".viewer summary").nth(position).click()
        self.page.wait_for_selector("details[open] .reply")

    def names(self):
        """Of every result, page by page. A preview may begin at a match, so each name is read from the open group."""
        return self.page.evaluate(
            """async () => {
                const until = async (ready) => { while (!ready()) await new Promise((done) => setTimeout(done)); };
                const next = document.querySelector("[data-part=next]");
                const found = [];
                while (true) {
                    const items = [...document.querySelectorAll(".viewer details")];
                    for (const item of items) item.open = true;
                    await until(() => items.every((item) => item.querySelector(".chosen")));
                    found.push(...items.map((item) => item.querySelector(".chosen .text").textContent.split(" ")[0]));
                    if (next.disabled) return found;
                    next.click();
                    await until(() => document.querySelector(".viewer").getAttribute("aria-busy") === "false");
                }
            }"""
        )

    @property
    def status(self):
        return self.texts("[role=status]")[0]

    @property
    def error(self):
        return self.texts("[role=alert]")[0]


@pytest.fixture
def visit(chromium):
    """Opens a report from the disk. The test fails if the page throws, opens a dialog or asks for anything remote."""
    trouble = []
    contexts = []

    def open_report(file, **options):
        contexts.append(chromium.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        page.goto(file.as_uri())
        viewer = Viewer(page)
        if options.get("java_script_enabled", True):
            viewer.wait()
        return viewer

    yield open_report
    for context in contexts:
        context.close()
    assert trouble == []


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The same run twice, by where its blocks are."""
    found = {}
    for place, inline_bytes in (("page", 10**9), ("folder", 5000)):
        found[place] = write_rolled_back_run(tmp_path_factory.mktemp(place) / "run")
        with small_blocks(inline_bytes):
            write_report([found[place]])
        assert (found[place] / "report_rollouts").exists() == (place == "folder")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("place", ["page", "folder"])
def test_filters_and_search_find_what_pandas_does(place, runs, visit):
    viewer = visit(runs[place] / "report.html")
    truth = read_truth(runs[place])
    assert viewer.status == "480 responses"
    assert viewer.names() == names(truth)[::-1]

    def containing(text):
        return (truth.prompt + "\n" + truth.response).str.lower().str.contains(text.lower(), regex=False)

    cleared = {"stepFrom": "", "stepTo": "", "scoreFrom": "", "scoreTo": "", "text": "", "source": "All"}
    cases = [
        ({"stepFrom": 3, "stepTo": 4}, truth.step.between(3, 4)),
        ({"scoreFrom": -0.1, "scoreTo": 0}, truth.score.between(-0.1, 0)),
        ({"source": "openai/gsm8k", "stepFrom": 10}, (truth.source == "openai/gsm8k") & (truth.step >= 10)),
        ({"text": "E.(Y"}, containing("e.(y")),
        ({"text": "question 7?"}, containing("question 7?")),
        (
            {"text": "дO😀", "source": "code", "scoreFrom": 0, "stepTo": 9},
            containing("дo😀") & (truth.source == "code") & (truth.score >= 0) & (truth.step <= 9),
        ),
        ({"text": "train-1-0-0-0 "}, containing("train-1-0-0-0 ")),
    ]
    for values, chosen in cases:
        viewer.set(**cleared | values)
        assert 0 < chosen.sum() < len(truth)
        assert viewer.names() == names(truth[chosen])[::-1], values
        assert viewer.status.split()[0] == str(chosen.sum())
    viewer.set(text=".*")
    assert (viewer.status, viewer.names()) == ("0 responses", [])


@pytest.mark.slow
def test_the_orders(runs, visit):
    viewer = visit(runs["page"] / "report.html")
    truth = read_truth(runs["page"]).query("step >= 11")
    viewer.set(stepFrom=11, order="Earliest first")
    assert viewer.names() == names(truth)
    for order, ascending in (("Highest score", False), ("Lowest score", True)):
        viewer.set(order=order)
        assert viewer.names() == names(truth[::-1].sort_values("score", ascending=ascending, kind="stable"))


@pytest.mark.slow
def test_abandoned_and_validation_rows_are_kept_apart(runs, visit):
    viewer = visit(runs["page"] / "report.html")
    warning = viewer.page.locator("[data-part=abandoned]")
    for kind, truth in {
        "Validation (16)": read_truth(runs["page"], "validation"),
        "Abandoned training (120)": read_truth(runs["page"], abandoned=True),
        "Abandoned validation (8)": read_truth(runs["page"], "validation", abandoned=True),
    }.items():
        viewer.set(kind=kind)
        assert viewer.names() == names(truth)[::-1]
        assert warning.is_visible() == kind.startswith("Abandoned")


@pytest.mark.slow
def test_a_group_stands_side_by_side_with_its_advantages_and_reward_parts(runs, visit):
    viewer = visit(runs["folder"] / "report.html")
    group = read_truth(runs["folder"]).query("step == 5 and group == 1")  # it spans two blocks, and was sampled twice
    group = group.sort_values("score", ascending=False, kind="stable")
    viewer.set(text="train-5-1-1-2")
    viewer.open_group()
    assert viewer.texts(".group .prompt") == [group.prompt.iloc[0]]
    assert viewer.texts(".reply .text") == list(group.response)
    assert viewer.texts(".chosen mark") == ["train-5-1-1-2"]
    assert list(map(float, viewer.texts(".reply .score b"))) == list(group.score)
    assert list(map(float, viewer.texts(".reply .advantage b"))) == pytest.approx(list(group.advantage), abs=0.005)
    assert viewer.texts(".reply .parts") == [f"rule {part:.3g}rule/format 1" for part in group["reward/rule"]]
    boxes = [reply.bounding_box() for reply in viewer.page.locator(".reply").all()]
    assert len({box["y"] for box in boxes}) == 1


@pytest.mark.slow
def test_a_search_shows_its_first_hits_and_can_be_stopped_or_replaced(runs, visit):
    viewer = visit(runs["folder"] / "report.html")
    # From here on, a search gets one block and then waits.
    viewer.page.evaluate(
        """() => {
            const read = readBlock;
            const gate = new Promise((open) => (window.release = open));
            let reads = 0;
            readBlock = (name) => (reads++ ? gate.then(() => read(name)) : read(name));
        }"""
    )
    viewer.page.fill("[name=text]", "train-")
    viewer.page.wait_for_selector("mark")
    assert "so far" in viewer.status
    viewer.page.click("[data-part=stop]")
    viewer.page.evaluate("release()")
    viewer.wait()
    assert "The search stopped at" in viewer.status
    assert 0 < len(viewer.names()) < 40

    viewer.page.press("[name=text]", "Enter")
    viewer.set(text="train-2-0-3")
    assert viewer.names() == [f"train-2-0-3-{reply}" for reply in (3, 2, 1, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("inline_bytes", [10**9, 0])
def test_text_stays_text(inline_bytes, visit, tmp_path):
    text = f"{NASTY}</script><!--\"'`${{x}}\\ &amp; \u2028\u2066\x00😀"
    shown = text.translate({0x1B: "\\x1b", 0x202E: "\\u202e", 0x2066: "\\u2066", 0: "\\x00"})
    out = write_run(tmp_path / "<b>'run", ppo_rows(1), state="failed", reason="Half a character: \ud83d")
    row = {"group": 0, "score": 1.0, f"reward/{text}": 2.0}
    row |= dict.fromkeys(("prompt", "response", "source", "finish_reason"), text)
    write_table(out / "rollouts/step_000001.parquet", [row, row | {"score": float("nan"), "response": None}])
    with small_blocks(inline_bytes):
        viewer = visit(write_report([out], tmp_path / "a #1 '100%\"?.html"))
    viewer.set(text="</SCRIPT><")
    viewer.open_group()
    assert viewer.texts(".group .text") == [shown, shown, "empty"]
    assert viewer.texts(".reply .score b") == ["1", "none"]
    assert viewer.texts(".parts") == [f"{shown} 2"] * 2
    assert viewer.texts("[name=source] option") == ["All", shown]
    assert viewer.texts("mark")[0] == "</script><"
    assert viewer.texts(":is(script, img)") == []
    assert "Half a character: \\ud83d" in viewer.page.inner_text(".findings")


def episode_report(out):
    """Step 1 is from before the run had an environment."""
    write_run(out, ppo_rows(2))
    game = [
        {"role": "user", "content": "Guess."},
        {"role": "assistant", "content": "5", "thinking": "Halve the range."},
        {"role": "user", "content": "Higher."},
    ]
    other_game = [{"role": "user", "content": "Guess again."}, {"role": "assistant", "content": ""}]
    rows = [
        episode_row("Guess.", group=1, messages=json.dumps(game), response="5", turns=1, finish_reason="max_turns"),
        episode_row("Guess.", group=1, messages=json.dumps(other_game), response="", turns=1, score=0.5),
        failed_row(),
        episode_row(code="1 / 0", result="ZeroDivisionError", score=-1.0),
        episode_row(),
    ]
    write_table(out / "rollouts/step_000001.parquet", responses(1, 0, groups=1))
    write_table(out / "rollouts/step_000002.parquet", rows)
    return write_report([out])


@pytest.mark.slow
def test_an_episode_is_shown_turn_by_turn(out, visit):
    viewer = visit(episode_report(out), viewport={"width": 390, "height": 800})
    viewer.open_group()
    assert viewer.texts(".position")[0] == "step 2 · group 0 · 2\xa0turns"
    assert viewer.texts(".prefix .turn") == ["systemUse the tools.", "userWhat is 6 times 7?"]
    assert viewer.texts(".chosen .role") == ["assistant", "tool · python", "assistant"]
    call = 'pythoncode: print("é", 6 * 7)\nexit()\nfast: true'
    assert viewer.texts(".chosen .passage") == ["Better compute it.", call, "é 42", "It is 42."]
    assert viewer.texts(".reply .score b") == ["1", "-1", "none"]
    assert viewer.texts(".reply .notes") == ["", "", "left out: the environment timed out"]
    assert viewer.texts(".reply .ending") == ["No answer in 60 s."]
    assert viewer.page.evaluate("document.documentElement.scrollWidth") == 390

    viewer.set(text="higher")
    viewer.open_group()
    assert viewer.texts(".prefix") == []  # the two games began differently
    assert viewer.texts(".reply .passage") == ["Guess.", "Halve the range.", "5", "Higher.", "Guess again."]
    assert viewer.texts(".chosen .notes") == ["out of turns"]


@pytest.mark.slow
def test_a_search_covers_the_whole_episode_and_a_failure_is_no_low_score(out, visit):
    viewer = visit(episode_report(out))
    hits = {'print("é"': 1, "ZeroDivision": 1, "compute it": 2, "python": 2, "Use the tools": 3, "60 s": 1, "train-": 4}
    for text, count in hits.items():
        viewer.set(text=text)
        assert viewer.texts("summary mark") == [text] * count
    viewer.set(text="tool_calls")
    assert viewer.status == "0 responses"

    viewer.set(text="", stepFrom=2, order="Lowest score")
    assert viewer.texts("summary .score b") == ["-1", "0.5", "1", "1", "none"]
    viewer.set(scoreTo=0)
    assert viewer.status == "1 response"


@pytest.mark.slow
def test_an_episodes_text_stays_text(out, visit):
    text = f"{NASTY}\ud83d"
    shown = text.translate({0x1B: "\\x1b", 0x202E: "\\u202e", 0xD83D: "\\ud83d"})
    call = {"function": {"name": text, "arguments": {text: text}}}
    messages = [{"role": text, "name": text, "content": text, "thinking": text, "tool_calls": [call]}]
    row = episode_row(messages=json.dumps(messages), error=NASTY, finish_reason="constructor")
    write_run(out, ppo_rows(1))
    for step in (0, 1):
        write_table(out / f"validation/step_{step:06}.parquet", [row])
    viewer = visit(write_report([out]))
    viewer.open_group()
    expected = [f"{shown} · {shown}", shown, shown, f"{shown}{shown}: {shown}"]
    assert viewer.texts(":is(.role, .passage)") == expected
    assert viewer.texts(".notes") == ["ended by constructor"]
    assert viewer.page.locator(".passage").all_text_contents() == expected[1:] * 2  # the sample, then the viewer
    assert viewer.page.locator(".card :is(script, img)").count() == 0


@pytest.mark.slow
def test_the_policy_lets_no_other_script_run_and_nothing_connect(runs, visit):
    page = visit(runs["folder"] / "report.html").page
    refused = page.evaluate(
        """() => new Promise((done) => {
            const refused = [];
            document.onsecuritypolicyviolation = (event) => {
                if (refused.push(event.effectiveDirective) === 2) done(refused.sort());
            };
            document.body.append(Object.assign(document.createElement("script"), { text: "window.ran = true" }));
            fetch("data:,").catch(() => {});
        })"""
    )
    assert refused == ["connect-src", "script-src-elem"]
    assert page.evaluate("window.ran") is None


@pytest.mark.slow
def test_the_page_says_when_its_folder_is_missing_or_damaged(runs, visit, tmp_path):
    shutil.copy(runs["folder"] / "report.html", tmp_path)
    assert "report_rollouts, which has the responses, is missing" in visit(tmp_path / "report.html").error

    folder = shutil.copytree(runs["folder"] / "report_rollouts", tmp_path / "report_rollouts")
    viewer = visit(tmp_path / "report.html")
    assert viewer.error == ""
    for file in folder.iterdir():
        file.write_text(file.read_text().replace('"H4sI', '"AAAA'))
    viewer.set(text="train-1-")
    assert "damaged" in viewer.error
    assert "The search stopped at" in viewer.status


@pytest.mark.slow
def test_runs_of_earlier_versions_each_get_a_viewer(visit, tmp_path):
    folders = sorted((running.ROOT / "tests/compatibility/stored").glob("*/ppo"))
    viewer = visit(write_report(folders, tmp_path / "all.html"))
    viewer.page.wait_for_selector('[aria-busy="true"]', state="detached")
    tables = [pd.concat(map(pd.read_parquet, sorted((folder / "rollouts").iterdir()))) for folder in folders]
    assert viewer.texts("[role=status]") == [f"{len(table)} responses" for table in tables]
    scores = [score for table in tables for score in table.score[::-1]]
    assert list(map(float, viewer.texts("summary .score b"))) == pytest.approx(scores, rel=0.005)


@pytest.mark.slow
def test_the_report_of_a_real_run(ppo, out, visit):
    grpo = {"algorithm.adv_estimator": "grpo", "rollout.n": 3, "trainer.report": True}
    running.run("ppo", ppo | grpo)
    truth = pd.read_parquet(out / "rollouts/step_000001.parquet")
    group = truth[truth.group == truth.group.max()].sort_values("score", ascending=False, kind="stable")
    viewer = visit(out / "report.html")
    viewer.open_group()
    assert viewer.status == f"{len(truth)} responses"
    assert list(map(float, viewer.texts(".reply .score b"))) == pytest.approx(list(group.score), rel=0.005)
    assert list(map(float, viewer.texts(".reply .advantage b"))) == pytest.approx(list(group.advantage), rel=0.005)


@pytest.mark.slow
def test_the_page_fits_a_phone_and_reads_without_javascript(runs, visit):
    file = runs["page"] / "report.html"
    viewer = visit(file, viewport={"width": 390, "height": 800})
    viewer.open_group()
    assert viewer.page.evaluate("document.documentElement.scrollWidth") == 390

    text = visit(file, java_script_enabled=False).page.inner_text("body")
    assert Page(file).headlines[0] in text
    assert "KL leapt." in text
    assert "Loading" not in text
