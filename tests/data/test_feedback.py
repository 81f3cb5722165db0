"""Completions with a thumb up or down: importing them, and the examples that KTO gets."""

from pathlib import Path

import numpy as np
import pytest

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.examples import Dropped, kto_example
from dsrlhf.data.importing import direct
from dsrlhf.data.tables import read_batches
from dsrlhf.data.token_cache import Examples, read_index, write_index, write_share
from tests.helpers import running, tiny
from tests.helpers.preparing import jsonl, prepare, refusal
from tests.helpers.tiny import assistant, user


def row(prompt, completion, label):
    return {"prompt": [user(prompt)], "completion": [assistant(completion)], "label": label}


def csv(file, labels):
    file.write_text("Prompt,Completion,Label\n" + "".join(f"q{n},a{n},{label}\n" for n, label in enumerate(labels)))
    return file


def test_labels_as_people_save_them(tmp_path):
    labels = ["TRUE", "False", "1", "0", "1.0", "0.0", "Yes", " no", "thumbs_up", "Thumbs down", "good", "bad", ""]
    written = prepare(csv(tmp_path / "a.csv", labels), "feedback")
    assert written.rows == [row(f"q{n}", f"a{n}", n % 2 == 0) for n in range(12)]
    assert written.reasons == [(14, "no label")]
    assert "6 completions are desirable, and 6 are not" in written.printed


def test_a_rating_is_no_label_unless_its_values_are_named(tmp_path):
    file = csv(tmp_path / "a.csv", [1, 5, 3, 4])
    assert "a.csv, row 3: its label is '5'" in refusal(file, "feedback")
    written = prepare(file, "feedback", "--labels", "5,1,3")
    assert written.rows == [row("q0", "a0", False), row("q1", "a1", True)]
    assert written.reasons == [(4, "a tie"), (5, "an unknown label")]


@pytest.mark.parametrize(
    "given",
    [
        row("q", "a", False),
        {"prompt": "q", "completion": "a", "label": 0},
        {"messages": [user("q"), assistant("a")], "label": False},
        {"instruction": "q", "output": "a", "kto_tag": False},
    ],
)
def test_layouts_are_known_without_their_kind(given, tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [given])
    assert prepare(file, "feedback").rows == [row("q", "a", False)]
    assert "Kind: feedback" in running.invoke("data", "inspect", file).output


def test_a_class_number_does_not_make_chats_feedback(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": "a", "label": 1}])
    assert "Kind: sft" in running.invoke("data", "inspect", file).output


def test_a_pair_makes_two_rows_and_opposite_labels_are_found(tmp_path):
    pairs = [
        {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")], "id": 1},
        {"prompt": "q", "chosen": "b", "rejected": "c", "id": 2},
    ]
    written = prepare(jsonl(tmp_path / "a.jsonl", pairs), "feedback", "--drop", "contradictions")
    assert written.rows == [row("q", "a", True) | {"id": 1}, row("q", "c", False) | {"id": 2}]
    assert "They make 4 completions: 2 kept, 2 dropped" in written.printed


def test_parquet_in_the_schema_is_read_as_it_is(tmp_path):
    tiny.write(file := tmp_path / "a.parquet", [row("q", "a", False)])
    assert direct.is_ready(file, direct.stage_choices("feedback", {}))


def test_only_the_completion_has_loss(files, tmp_path):
    given = {"prompt": [user("one"), assistant("two"), user("red")], "completion": "blue", "label": "no"}
    printed = running.invoke("data", "inspect", jsonl(tmp_path / "a.jsonl", [given]), "--model", files.policy).output
    assert "which is undesirable" in printed
    assert printed.count("«") == 2  # one is in the legend
    assert "«blue<|im_end|>»" in printed


def test_labels_follow_their_examples_through_the_cache(tmp_path):
    chat = ChatFormat(tiny.make_tokenizer())
    rows = [row(tiny.words(40 if n == 1 else 1), tiny.words(n + 1), n % 3 == 0) for n in range(5)]
    assert isinstance(kto_example(rows[1], chat, 30, truncate=True), Dropped)
    batches = read_batches([Path(tiny.write(tmp_path / "a.parquet", rows))])
    folder = tmp_path / "cache"
    share = write_share(
        folder / "0.arrow", batches, lambda row: (kto_example(row.values, chat, 30, True), row.values), False, 1
    )
    write_index(folder, [share])
    examples = Examples(folder, read_index(folder))
    assert examples.labels.tolist() == [True, False, True, False]
    assert examples.only(np.array([1, 2])).labels.tolist() == [False, True]
    assert Examples.empty().labels.dtype == bool
