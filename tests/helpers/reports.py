"""Made-up run folders, and their reports as a browser without JavaScript reads them."""

import base64
import json
import math
import random
import re
from html.parser import HTMLParser

from tests.helpers import running

NASTY = '<script>alert(1)</script><img src="http://127.0.0.1:1/x">{{ 7*7 }}\x1b[2J\u202e'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.charts = [], [], {}
        self.feed(source := file.read_text(encoding="utf-8"))
        self.text, self.headlines = " ".join(self.texts), re.findall("<h1>(.*?)</h1>", source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, found := dict(attributes)))
        if tag == "img":
            self.charts[found["alt"]] = base64.b64decode(found["src"].partition(",")[2]).decode()

    def handle_data(self, text):
        self.texts.append(text)


def report(*folders):
    result = running.invoke("report", *folders)
    assert result.exit_code == 0, result.output
    return Page(folders[0] / ("report.html" if len(folders) == 1 else "comparison.html"))


def write_run(folder, rows, events=(), state="finished", reason=None, config="", stage="ppo"):
    folder.mkdir(parents=True)
    for name, objects in (("metrics.jsonl", rows), ("events.jsonl", events)):
        (folder / name).write_text("".join(json.dumps(entries) + "\n" for entries in objects))
    (folder / "status.json").write_text(
        json.dumps({"state": state, "step": len(rows), "reason": reason, "stage": stage})
    )
    (folder / "config.yaml").write_text(config)
    return folder


def ppo_rows(steps, gain=0.5, **more):
    noise = random.Random(0)
    names = "critic/score/mean kl/per_token kl/per_sequence actor/pg_loss critic/vf_loss actor/entropy timing_s/gen"
    rows = [
        {"step": step, "attempt": 0, "val/score": gain * step / steps, "val/score_stderr": 0.05, **more}
        | {name: math.sqrt(step / steps) + noise.random() / 9 for name in [*names.split(), "response_length/mean"]}
        for step in range(1, steps + 1)
    ]
    rows[0] |= {"val_start/score": 0, "val_start/score_stderr": 0.05}
    return rows
