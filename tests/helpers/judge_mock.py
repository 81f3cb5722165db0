"""An OpenAI-compatible chat endpoint whose verdicts a test decides."""

import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from tests.helpers.loopback import QuietHandler, on_loopback


@contextmanager
def judging(decide):
    """`decide` takes the prompt's text. It returns a reply, (status, headers, body), or "drop" to hang up."""
    judge, lock = SimpleNamespace(decide=decide, asked=[], bodies=[], keys=set(), times=[]), threading.Lock()

    class Handler(QuietHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                judge.bodies.append(body)
                judge.asked.append(text := "\n".join(str(message["content"]) for message in body["messages"]))
                judge.keys.add(self.headers["Authorization"])
                judge.times.append(time.monotonic())
                reply = judge.decide(text) if self.path == "/v1/chat/completions" else (404, {}, "no such route")
            if reply == "drop":
                return
            completion = (200, {}, json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]}))
            status, headers, text = reply if isinstance(reply, tuple) else completion
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

    with on_loopback(Handler) as address:
        judge.url = f"{address}/v1"
        yield judge


def write_mt_bench(folder):
    """Four questions in the official files' form, with prompts of our own that a test can take apart."""
    folder.mkdir()
    questions = [
        {"question_id": 81, "category": "writing", "turns": ["one {answer}", "two"]},
        {"question_id": 82, "category": "writing", "turns": ["cat", "dog"]},
        {"question_id": 111, "category": "math", "turns": ["red", "blue"], "reference": ["R1", "R2"]},
        {"question_id": 112, "category": "math", "turns": ["good", "bad"]},
    ]
    prompts = []
    for stem, sides in (
        ("single-v1", [""]),
        ("single-math-v1", [""]),
        ("pair-v2", ["_a", "_b"]),
        ("pair-math-v1", ["_a", "_b"]),
    ):
        first = ["{question}", *(f"{{answer{side}}}" for side in sides), "{ref_answer_1}" * ("math" in stem)]
        second = ["{question_2}", *(f"{{answer{side}_2}}" for side in sides), "{ref_answer_2}" * ("math" in stem)]
        second += ["{question_1}", *(f"{{answer{side}_1}}" for side in sides)]
        for name, parts in ((stem, first), (f"{stem}-multi-turn", second)):
            prompts.append({"name": name, "system_prompt": name, "prompt_template": "§" + "§".join(parts)})
    for name, rows in (("question.jsonl", questions), ("judge_prompts.jsonl", prompts)):
        (folder / name).write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    return folder
