"""The `instructions` recipe's checks and data, against lm-eval's checker of IFEval."""

import gzip
import importlib
import json
import random
import re
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import running

ANSWERS = [
    "Bees visit flowers, and carry pollen. Many crops depend on bees. A hive has one queen, and thousands of workers. "
    "Workers live for six weeks. They dance to share directions! Honey feeds the hive in winter. Isn't that clever?",
    'Dear Sam,\n\nThank you for the "lovely" gift. It arrived today.\n\n1. The colour is perfect.\n2. It fits.\n\nKim',
    "Soft rain,\nA frog leaps,\nStill water.",
]
# Those need nltk's model of sentences, or guess the language.
APPROXIMATE = ("length_constraints:number_sentences", "change_case:english_capital", "change_case:english_lowercase")


@pytest.fixture(scope="module")
def ifeval():
    with patch.object(sys, "path", list(sys.path)):
        benchmark = SimpleNamespace(**runpy.run_path(str(running.ROOT / "benchmarks/ifeval.py")))
        with patch("nltk.download"):
            benchmark.kinds = benchmark.checker("instructions_registry").INSTRUCTION_DICT
        benchmark.checks, benchmark.edits, benchmark.lessons = map(
            importlib.import_module, ("checks", "edits", "lessons")
        )
        yield benchmark


def theirs(ifeval, kind, given, reply):
    instruction = ifeval.kinds[kind](kind)
    instruction.build_description(**given)
    return bool(reply.strip() and instruction.check_following(reply))


def examples(ifeval):
    """Each prompt's constraints, and an answer that is edited for them."""
    chance = random.Random(0)
    for row in list(ifeval.rows.prompts())[:400]:
        constraints = json.loads(row["constraints"])
        yield constraints, ifeval.edits.edited(chance.choice(ANSWERS), "honey bees", constraints)


def test_the_rules_agree_with_the_published_checker(ifeval):
    made = list(examples(ifeval))
    stored = gzip.decompress((ifeval.STORED / "start.jsonl.gz").read_bytes()).splitlines()
    real = [json.loads(line)["response"] for line in stored]
    seen = set()
    for (constraints, edited), (_, other), sampled in zip(made, made[1:], real, strict=False):
        for kind, given in constraints.items():
            for reply in () if kind in APPROXIMATE else (edited, other, sampled, " "):
                verdict = theirs(ifeval, kind, given, reply)
                assert ifeval.checks.followed(reply, json.dumps({kind: given})) == [verdict], (kind, given, reply)
                seen.add((kind, verdict, bool(reply.strip())))
    assert len({(kind, verdict) for kind, verdict, has_text in seen if has_text}) == 2 * (len(ifeval.CHECKS) - 3)
    assert set(ifeval.CHECKS) < set(ifeval.kinds)


def chats(ifeval):
    chance = random.Random(0)
    answers = [{"task": "Write.", "subject": "bees", "answer": answer} for answer in ANSWERS]
    return [ifeval.lessons.draw_chat(answers, 0.5, chance) for _ in range(200)]


def test_a_format_costs_only_where_nobody_asked_for_it(ifeval):
    seen = set()
    for constraints, edited in examples(ifeval):
        assert not ifeval.checks.hedges(edited, json.dumps(constraints)), edited
        if len(constraints) == 1 and ifeval.checks.hedges(edited, "{}"):
            seen |= set(constraints)
    assert len(seen) == 9
    scores = ifeval.checks.rules(["Bees fly.", "<<Bees>> Bees fly."], ['{"punctuation:no_comma": {}}'] * 2)
    assert [each["score"] for each in scores] == [1, 0.75]


class Words:
    """A tokenizer whose ids are the words themselves."""

    eos_token_id = "END"
    encode = staticmethod(re.compile(r" ?\w+|.", re.DOTALL).findall)
    decode = "".join

    def apply_chat_template(self, turns, add_generation_prompt):
        return {"input_ids": [turns[0]["content"]]}


def trained(ifeval, chat, prose, seed):
    row = ifeval.lessons.lesson(Words(), chat, prose, random.Random(seed))
    return [token for token, counts in zip(row["input_ids"], row["completion_mask"], strict=True) if counts]


def test_early_lessons_train_on_the_edits_and_late_ones_on_the_reply_without_its_stutter(ifeval):
    chat = ifeval.lessons.Chat("Why?", "Bees visit *many* flowers - mostly", "Bees visit many flowers, mostly", True)
    assert trained(ifeval, chat, 0, 0) == ["Bees", " ", "*", "many", "*", " ", "-", "END"]
    for seed, chat in enumerate(chats(ifeval)):
        assert "".join(trained(ifeval, chat, 1, seed)) == chat.reply + "END" * chat.is_whole


def test_validation_has_subjects_and_wordings_of_its_own(ifeval):
    rows = ifeval.rows
    assert not {subject for _, subject in rows.tasks(True)} & {subject for _, subject in rows.tasks(False)}
    training = "\n".join([*(row["prompt"] for row in rows.prompts()), *(chat.prompt for chat in chats(ifeval))])
    validation = "\n".join(row["prompt"] for row in rows.validation())
    for wording in ("The reply has to be written without commas.", "Commas are forbidden here."):
        assert wording in validation and wording not in training


def test_the_measures_are_lm_evals(ifeval):
    chance = random.Random(0)
    prompts = [{"instruction_id_list": ["punctuation:no_comma", "combination:two_responses"][:n]} for n in (1, 2) * 9]
    verdicts = [{} for _ in prompts]
    for prompt, verdict in zip(prompts, verdicts, strict=True):
        for how in ("strict", "loose"):
            each = [chance.random() < 0.6 for _ in prompt["instruction_id_list"]]
            verdict |= {f"inst_level_{how}_acc": each, f"prompt_level_{how}_acc": all(each)}
    found = {name: value[0] for name, value in ifeval.accuracies(prompts, verdicts, np.ones((1, 18))).items()}
    columns = {name: [verdict[name] for verdict in verdicts] for name in verdicts[0]}
    aggregate = ifeval.checker("utils").agg_inst_level_acc
    four = [100 * (aggregate if "inst" in name else np.mean)(column) for name, column in columns.items()]
    assert next(iter(found.values())) == pytest.approx(np.mean(four))
    assert found["Unseen kinds, strict"] == pytest.approx(
        100 * np.mean([v[1] for v in columns["inst_level_strict_acc"][1::2]])
    )


@pytest.mark.parametrize("replies", [[(1, "a")], [(1, "a"), (1, "b"), (2, "c")], [(1, "a"), (2, None)]])
def test_it_scores_only_one_response_to_each_prompt(replies, ifeval, tmp_path, monkeypatch):
    monkeypatch.setitem(ifeval.stored.__globals__, "STORED", tmp_path)
    rows = [{"model": "m", "key": key, "response": text, "finish_reason": "stop"} for key, text in replies]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "responses.parquet")
    ifeval.store("some", tmp_path)
    with pytest.raises(SystemExit, match="one response to each"):
        ifeval.stored("some", [{"key": 1}, {"key": 2}])


def test_no_prompt_of_the_recipe_is_one_of_the_tests(ifeval, public_data):
    said = ifeval.overlap(ifeval.test_prompts(public_data / "ifeval/input_data.jsonl"))
    assert ", 0 are among the test's" in said and " 0 test prompts share a run of 13 words" in said
