"""The commands of docs/recipes.md, as they stand there, on a tiny model in place of the one that they name."""

from pathlib import Path

import pytest

from tests.docs.test_commands import blocks, expanded, write_policy
from tests.helpers import evaluating, preparing, running, tiny

pytestmark = pytest.mark.slow
QUICK = ("trainer.logger=console", "trainer.report=false")


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_policy("Qwen/Qwen2.5-0.5B-Instruct")
    Path("gsm8k").mkdir()
    for name, seeds in (("train", range(6)), ("test", range(6, 9))):
        rows = [{"question": tiny.words(4, seed), "answer": "So\n#### 7"} for seed in seeds]
        preparing.jsonl(Path(f"gsm8k/{name}.jsonl"), rows)


def follow(command):
    """The recipe that has this command."""
    (script,) = (block for block in blocks(running.ROOT / "docs/recipes.md", "bash") if command in block)
    assert len(script.splitlines()) <= 24
    for program, *words in expanded(script):
        assert program == "dsrlhf"
        result = running.invoke(*words, *(QUICK if words[0] in ("sft", "dpo") else ()))
        assert result.exit_code == 0, result.output


def test_rejection_sampling():
    follow("data best gsm8k")
    chats = preparing.table("best.parquet")
    assert chats and all("#### 7" in row["messages"][-1]["content"] and row["score"] == 1 for row in chats)
    assert running.status("outputs/best")["state"] == "finished"
    assert "accuracy_gain" in evaluating.results(Path("outputs/eval")).metrics[2]


def test_iterated_dpo():
    follow("data pairs")
    for number in (1, 2, 3):
        assert running.status(f"outputs/dpo-{number}")["state"] == "finished"
    assert "outputs/dpo-2/final" in Path("outputs/dpo-3/config.yaml").read_text()
    assert preparing.table("pairs-1.parquet") != preparing.table("pairs-2.parquet")
    assert len({row["model"] for row in evaluating.results(Path("outputs/eval")).rows}) == 4


def test_prompts_worth_training_on():
    follow("data filter")
    rows = preparing.table("hard.parquet")
    assert rows and all(0 < row["pass_rate"] <= 0.75 for row in rows)
