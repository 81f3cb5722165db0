"""The time and size of the report on a long run, and the speed of its rollout viewer.

Usage: python benchmarks/report_scale.py PPO_RUN_FOLDER
       python benchmarks/report_scale.py --rollouts 1000000

The first repeats the run's last row of metrics, with noise, for 10,000 steps, with two rollbacks. It exits with 1 over
10 seconds or 5 MB. The second makes a run with that many responses, writes its report twice, and uses it in Chromium.
Its texts are words drawn by Zipf's law, so no two are alike, and they compress a little worse than English.
"""

import argparse
import json
import os
import random
import shutil
import string
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from playwright.sync_api import Page, sync_playwright

STEPS, ROLLBACKS = 10_000, {3000: 2700, 7000: 6500}
GROUP_SIZE = 8
MEAN_WORDS = {"prompt": 50, "response": 170}  # about 300 and 1,000 characters
SOURCES = ("maths", "code", "chat", "safety")
RARE_TEXT = "needle in a haystack"  # in the first response of the run alone
OFFLINE = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


def stretch(run: Path, folder: Path) -> None:
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoints", "final", "adapter"), dirs_exist_ok=True)
    last, noise = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]), random.Random(0)
    spans = zip((0, *ROLLBACKS.values()), (*ROLLBACKS, STEPS), strict=True)
    with (folder / "metrics.jsonl").open("w") as file:
        for attempt, (first, end) in enumerate(spans):
            for step in range(first + 1, end + 1):
                row = {name: value * (step / STEPS + noise.random() / 5) for name, value in last.items()}
                print(json.dumps(row | {"step": step, "attempt": attempt}), file=file)
    with (folder / "events.jsonl").open("w") as file:
        for attempt, (step, to_step) in enumerate(ROLLBACKS.items()):
            event = {"step": step, "action": "rollback", "reason": "Planted.", "attempt": attempt, "to_step": to_step}
            print(json.dumps(event), file=file)


class Texts:
    def __init__(self) -> None:
        letters = random.Random(0)
        lengths = [2 + int(np.log(rank) * letters.uniform(0.2, 0.9)) for rank in range(1, 30_000)]
        self.words = pa.array("".join(letters.choices(string.ascii_lowercase, k=length)) for length in lengths)
        self.random = np.random.default_rng(0)

    def draw(self, count: int, mean_words: int) -> pa.Array:
        lengths = self.random.gamma(4, mean_words / 4, count).astype(int) + 1
        ranks = (len(self.words) ** self.random.random(lengths.sum())).astype(int) - 1
        offsets = np.concatenate([[0], lengths.cumsum()])
        return pc.binary_join(pa.ListArray.from_arrays(offsets, self.words.take(ranks)), " ")


def write_rollouts(folder: Path, steps: int, step_rows: int) -> None:
    texts = Texts()
    noise = np.random.default_rng(1)
    groups = np.arange(step_rows) // GROUP_SIZE
    (folder / "rollouts").mkdir()
    with (folder / "metrics.jsonl").open("w") as metrics:
        for step in range(1, steps + 1):
            scores = noise.normal(step / steps, 1, step_rows)
            responses = texts.draw(step_rows, MEAN_WORDS["response"]).to_pylist()
            if step == 1:
                responses[0] += f" {RARE_TEXT}"
            columns = {
                "group": groups,
                "source": pa.array(SOURCES).take(groups % len(SOURCES)),
                "prompt": texts.draw(groups[-1] + 1, MEAN_WORDS["prompt"]).take(groups),
                "response": responses,
                "finish_reason": ["stop"] * step_rows,
                "score": scores,
                "advantage": scores - scores.mean(),
                "reward/model": scores,
                "reward/model/raw": 3 * scores + 1,
            }
            pq.write_table(pa.table(columns), folder / "rollouts" / f"step_{step:06}.parquet")
            print(json.dumps({"step": step, "attempt": 0, "critic/score/mean": scores.mean()}), file=metrics)


def write_report(folder: Path) -> tuple[float, float]:
    """Returns the command's seconds, and its peak memory in GB."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "dsrlhf", "report", str(folder)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("dsrlhf report failed.")
    return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9


def megabytes(*files: Path) -> float:
    return sum(file.stat().st_size for file in files) / 1e6


def use_viewer(page: Page, report: Path, steps: int) -> None:
    def timed(label: str, action: Callable[[], object], until: str = '.viewer[aria-busy="false"]') -> None:
        started = time.monotonic()
        action()
        page.wait_for_function("selector => document.querySelector(selector) !== null", arg=until, polling=10)
        print(f"{label}: {time.monotonic() - started:.2f} s ({page.get_by_role('status').inner_text()})")

    def enter(name: str, text: str) -> None:
        page.fill(f"[name={name}]", text)
        page.press(f"[name={name}]", "Enter")

    page.set_default_timeout(600_000)
    timed("Open", lambda: page.goto(report.as_uri()))
    timed("Filter by score", lambda: enter("scoreFrom", "2"))
    timed("Filter by source too", lambda: page.select_option("[name=source]", label=SOURCES[0]))
    timed("Sort by score", lambda: page.select_option("[name=order]", "highest"))
    timed("Open a group", lambda: page.click(".viewer summary"), until=".reply")
    page.reload()
    common_text = page.locator(".preview").last.inner_text().split()[1]
    timed("First hits of a word", lambda: enter("text", common_text), until="mark")
    timed("Stop", lambda: enter("text", ""))
    timed("Search every row", lambda: enter("text", RARE_TEXT))
    largest = max(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    print(f"The browser's largest process then holds {largest / 1e9:.2f} GB")
    timed("Search the first tenth of the steps", lambda: enter("stepTo", str(steps // 10)))


def measure_viewer(folder: Path, rows: int, step_rows: int) -> None:
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        sys.exit("Neither chromium nor google-chrome is on PATH.")
    steps = rows // step_rows
    write_rollouts(folder, steps, step_rows)
    print(f"{steps} steps of {step_rows} responses: {megabytes(*folder.glob('rollouts/*')):.0f} MB of Parquet")
    for label in ("Write", "Write again"):
        seconds, memory = write_report(folder)
        print(f"{label}: {seconds:.1f} s, with a peak of {memory:.2f} GB")
    blocks = list(folder.glob("report_rollouts/*"))
    print(f"Page: {megabytes(folder / 'report.html'):.2f} MB. Folder: {megabytes(*blocks):.0f} MB, {len(blocks)} files")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        use_viewer(browser.new_page(), folder / "report.html", steps)


def measure_long_run(folder: Path, run: Path) -> None:
    stretch(run, folder)
    seconds, _ = write_report(folder)
    size = megabytes(folder / "report.html")
    print(f"{STEPS} steps: {seconds:.1f} s, {size:.2f} MB")
    sys.exit(seconds > 10 or size > 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("run", nargs="?", type=Path)
    choice.add_argument("--rollouts", type=int, metavar="RESPONSES")
    parser.add_argument("--step-rows", type=int, default=1000, help="responses in a step")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if arguments.run:
            measure_long_run(Path(scratch), arguments.run)
        else:
            measure_viewer(Path(scratch), arguments.rollouts, arguments.step_rows)
