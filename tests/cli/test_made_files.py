"""`dsrlhf data make`, and the `files` of a recipe."""

import json
import random
import shutil
from itertools import zip_longest
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
import yaml

from dsrlhf.data.fingerprint import contents_digest
from dsrlhf.data.tables import write_rows
from dsrlhf.data.user_fingerprint import function_fingerprint
from tests.helpers import running, tiny

ROWS = f"""
import random
def prompts():
    return [{{"prompt": text, "draw": random.random()}} for text in {tiny.PROMPTS!r}]
def chats(rows):
    for row in rows:
        yield {{"prompt": row["prompt"], "response": {tiny.words(3, 0)!r}}}
def length(responses):
    return [float(sum(map(ord, text)) % 97) for text in responses]
def nothing():
    return []
def forgets():
    pass
def fails():
    yield {{"prompt": "a"}}
    yield {{}}["column"]
def texts():
    return ["a"]
def tokens():
    return [{{"input_ids": [9, 10, 11 + n], "completion_mask": [0, n, 1]}} for n in (0, 1)]
def one_row():
    return tokens()[:1]
"""


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(ROWS)


@pytest.fixture
def pipeline(files, tmp_path):
    common = {"model.path": str(files.policy), "model.lora_rank": 4, "engine.dtype": "fp32"}
    recipe = {
        "files": {
            "prompts": "dsrlhf data make mine.py:prompts --kind prompt",
            "chats": "dsrlhf data make mine.py:chats made:prompts --kind sft --val-share 0.3",
            "pairs": "dsrlhf data pairs made:prompts --policy=made:sft --max-new-tokens 12 --function mine.py:length",
            "unread": "dsrlhf data make mine.py:fails --kind prompt",
        },
        "common": common | {"trainer": {"max_steps": 1, "logger": "console", "report": False}},
        "sft": {"data.train_files": "made:chats", "data.val_files": "made:chats-val", "optim.lr": 0.1},
        "rm": {"data.train_files": ["made:pairs"]},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return "pipeline", "--recipe=recipe.yaml", "--out=out"


def table(file):
    return pq.read_table(file).to_pylist()


def test_a_function_makes_rows_from_nothing_or_from_a_file(tmp_path):
    assert (
        running.invoke("data", "make", "mine.py:prompts", "--kind=prompt", "--seed=3", "--out=a.parquet").exit_code == 0
    )
    chance = random.Random(3)
    assert [row["draw"] for row in table("a.parquet")] == [chance.random() for _ in tiny.PROMPTS]

    (tmp_path / "b.csv").write_text("\ufeffprompt\r\nwhy\r\nhow\r\n")
    running.invoke("data", "make", "mine.py:chats", "b.csv", "--kind=sft", "--out=c.parquet")
    assert [row["messages"][0]["content"] for row in table("c.parquet")] == ["why", "how"]


def test_tokens_keep_their_mask_and_no_stage_ignores_it_unasked(files, tmp_path):
    making = ("data", "make", "mine.py:tokens", "--kind=sft", "--convention=trl", "--out=a.parquet")
    assert "add --convention trl" in running.invoke(*making, "--convention=native").stderr
    assert "keeps every row" in running.invoke(*making, "--val-share=0.5").stderr
    assert running.invoke(*making).exit_code == 0
    assert table("a.parquet") == [{"input_ids": [9, 10, 11 + n], "completion_mask": [0, n, 1]} for n in (0, 1)]

    settings = {"model.path": str(files.policy), "data.train_files": "a.parquet", "data.convention": "trl"}
    assert "data.loss_on=completion" in running.refusal("sft", settings | {"trainer.output_dir": "out"})


def test_a_lone_row_of_tokens_is_not_taken_for_a_table():
    running.invoke("data", "make", "mine.py:one_row", "--kind=sft", "--convention=trl", "--out=a.parquet")
    assert table("a.parquet") == [{"input_ids": [9, 10, 11], "completion_mask": [0, 0, 1]}]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nothing", "made no rows"),
        ("forgets", "gave None"),
        ("fails", "KeyError: 'column' (line 16)"),
        ("texts", "row 1 is 'a'"),
        ("chats", "one argument for each INPUT, here 0"),
    ],
)
def test_a_faulty_function_is_named_and_nothing_is_written(name, message, tmp_path):
    result = running.invoke("data", "make", f"mine.py:{name}", "--kind=prompt", "--out=a.parquet")
    assert (result.exit_code, f"mine.py:{name}" in result.stderr, message in result.stderr) == (2, True, True)
    assert not list(tmp_path.glob("*a.parquet*"))


def test_a_pipeline_makes_what_the_commands_make_and_only_once(pipeline, tmp_path):
    assert running.invoke(*pipeline, "--until=sft").exit_code == 0
    assert {file.stem for file in tmp_path.glob("out/data/*.parquet")} == {"prompts", "chats", "chats-val"}
    result = running.invoke(*pipeline)
    assert (result.exit_code, result.stdout.count("is already made")) == (0, 2), result.output
    assert running.status("out/rm")["state"] == "finished"

    sampling = ("--policy=out/sft/final", "--max-new-tokens=12", "--function=mine.py:length")
    running.invoke("data", "pairs", "out/data/prompts.parquet", *sampling, "--out=pairs.parquet")
    assert table("out/data/pairs.parquet") == table("pairs.parquet")

    (tmp_path / "out").rename("moved")
    assert running.invoke(*pipeline, "--out=moved", "--until=sft").stdout.count("is already made") == 2


@pytest.mark.parametrize("change", ["command", "function", "input"])
def test_a_file_of_another_origin_is_neither_used_nor_replaced(change, pipeline, tmp_path):
    running.invoke(*pipeline, "--until=sft")
    before = (tmp_path / "out/data/chats.parquet").read_bytes()
    words = ["files.chats=dsrlhf data make mine.py:chats made:prompts --kind sft --val-share 0.5"] * (
        change == "command"
    )
    if change == "function":
        (tmp_path / "mine.py").write_text(ROWS.replace("random.random()", "1"))
    if change == "input":
        tiny.write("out/data/prompts.parquet", [{"prompt": "another"}])
    result = running.invoke(*pipeline, *words)
    assert result.exit_code == 2
    assert f"{'prompts' if change == 'function' else 'chats'}.parquet was made by another command" in result.stderr
    assert (tmp_path / "out/data/chats.parquet").read_bytes() == before


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("rm.data.train_files=made:pair", "Did you mean pairs?"),
        ("sft.data.train_files=made:pairs", "made:sft is needed before any sft stage has run"),
        ("files.prompts=dsrlhf data make mine.py:chats made:chats --kind sft", "chats from prompts from chats"),
        ("files.pairs=rm -r out", "starts with `dsrlhf data`"),
        ("files.pairs=dsrlhf data inspect a.csv", "makes no file"),
        ("files.pairs=dsrlhf data prepare a.csv --kind sft --out b.parquet", "Remove --out"),
        ("files.pairs=dsrlhf data pairs made:prompts --policy made:sft --max-tokens 3", "--max-tokens"),
        ("files.pairs=dsrlhf data make gone.py:rows --kind sft", "there is no file gone.py"),
        ("files.pair=dsrlhf data prepare a.csv --kind sft", "no stage of recipe.yaml reads made:pair"),
        ("files.../up=dsrlhf data prepare a.csv --kind sft", "name it with letters"),
        ("rm.data.val_files=gone.parquet", "gone.parquet"),
        ("sft.eval.files=[made:prompts,gone.parquet]", "gone.parquet"),
        ("files.pairs=dsrlhf data prepare gone.csv --kind preference", "files.pairs: INPUT: found no"),
        ("files.pairs=dsrlhf data pairs made:prompts --policy ./gone --rule exact", "there is no folder ./gone"),
        ("files.pairs=dsrlhf data pairs made:prompts --policy made:sft", "Name a reward"),
        ("files.pairs=dsrlhf data pairs made:prompts --policy made:sft --rule exact rollout.tpo_p=1", "rollout.tpo_p"),
        ("files.pairs=dsrlhf data pairs made:prompts --policy made:sft --config gone.yaml", "gone.yaml"),
        ("files.chats=dsrlhf data make mine.py:prompts --kind sft --val-share=0", "made:chats-val"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_made(word, message, pipeline, tmp_path):
    result = running.invoke(*pipeline, word)
    assert (result.exit_code, message in result.stderr) == (2, True), result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_ranks_make_the_same_files(pipeline, files, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps(yaml.safe_load(recipe.read_text())).replace("mine.py", f"{tmp_path}/mine.py"))
    cleaning = (
        f"files.clean=dsrlhf data clean made:pairs reward.model={files.reward}",
        "rm.data.train_files=made:clean",
    )
    running.on_ranks(2, [[*pipeline, f"--recipe={recipe}", f"--out={tmp_path}/out", *cleaning]], tmp_path)
    assert json.loads((tmp_path / "out/rm/status.json").read_text())["state"] == "finished"
    running.invoke(*pipeline, "--out=alone", "--until=sft")
    assert table("out/data/chats.parquet") == table("alone/data/chats.parquet")


@pytest.fixture
def making(pipeline, monkeypatch):
    """Runs a pipeline whose one file has that command, without its stage."""
    monkeypatch.setattr("dsrlhf.train.dispatch.run_stage", lambda *_: None)
    return lambda command, *words: running.invoke(
        *pipeline, f"files.chats=dsrlhf data {command}", "sft.data.val_files=null", "--until=sft", *words
    )


def write_chat(file, reply):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps({"prompt": "why", "response": reply}))


def test_the_record_names_each_word_with_its_digest(making):
    making("make mine.py:chats made:prompts --kind sft")
    digests = [None, function_fingerprint("mine.py:chats"), contents_digest([Path("out/data/prompts.parquet")])]
    words = ["make", "mine.py:chats", "made:prompts", "--kind", "sft"]
    assert Path("out/data/.chats.origin").read_text() == json.dumps(list(zip_longest(words, digests)))


@pytest.mark.parametrize("name", ["lang=en/a.jsonl", "memory://chats/a.jsonl"])
def test_a_changed_input_is_noticed_wherever_it_lies(name, making):
    for reply, exit_code in (("so", 0), ("so", 0), ("no", 2)):
        with fsspec.open(name, "w") as file:
            json.dump({"prompt": "why", "response": reply}, file)
        assert making(f"prepare {name} --kind sft").exit_code == exit_code


def test_code_may_lie_in_a_folder_with_an_equals_sign(making):
    Path("v=1").mkdir()
    shutil.copy("mine.py", "v=1")
    assert making("make v=1/mine.py:chats made:prompts --kind sft", "--out=lr=1").exit_code == 0
    tiny.write("lr=1/data/prompts.parquet", [{"prompt": "another"}])
    assert "another command" in making("make v=1/mine.py:chats made:prompts --kind sft", "--out=lr=1").stderr


@pytest.mark.parametrize(
    "words",
    ["--prompt " + "x" * 300, "--prompt '~nobody says'", "--prompt '*'", "--val-share 0", "\\\n  --seed 1"],
    ids=["long", "tilde", "star", "no share", "two lines"],
)
def test_a_value_that_names_no_input_is_not_read_as_one(words, making):
    write_chat("a.jsonl", "so")
    assert making(f"prepare a.jsonl --kind sft {words}").exit_code == 0
    write_chat("sft/b.jsonl", "no")
    write_chat("c.jsonl", "no")
    assert "is already made" in making(f"prepare a.jsonl --kind sft {words}").output


@pytest.mark.parametrize("words", ["--config=./a.yaml", "reward.function=[mine.py:length]", "--policy=run"])
def test_what_a_setting_or_a_run_folder_stands_for_is_an_input(words, making, files, monkeypatch):
    monkeypatch.setattr("dsrlhf.cli.data._sample", lambda *_: tiny.write("out/data/chats.parquet", [{"a": 1}]))
    Path("a.yaml").write_text("reward: {function: 'mine.py:length'}")
    shutil.copytree(files.policy, "run/final")
    Path("run/status.json").write_text("{}")
    command = f"best {files.prompts} --policy {files.policy} --rule length_penalty {words}"
    assert making(command).exit_code == 0
    Path("run/metrics.jsonl").write_text("{}")
    assert "is already made" in making(command).output
    Path("mine.py").write_text(ROWS.replace("97", "89"))
    shutil.copy(Path(files.reward, "model.safetensors"), "run/final")
    assert "another command" in making(command).stderr


def test_a_file_that_was_prepared_by_hand_is_kept(making):
    write_chat("a.jsonl", "so")
    running.invoke("data", "prepare", "a.jsonl", "--kind=sft", "--out=out/data/chats.parquet")
    assert "another command" in making("make mine.py:chats made:prompts --kind sft").stderr
    assert len(table("out/data/chats.parquet")) == 1


def test_a_command_that_is_cut_short_between_its_files_runs_again(making, monkeypatch):
    def write_one(*arguments, **options):
        if written:
            raise KeyboardInterrupt
        written.append(write_rows(*arguments, **options))

    written = []
    command = "make mine.py:chats made:prompts --kind sft --val-share 0.3"
    making(f"{command} --seed 1")
    Path("out/data/chats.parquet").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("dsrlhf.data.importing.prepare.write_rows", write_one)
        assert "Interrupted" in making(command).stderr
    assert making(command).exit_code == making(command, "--out=whole").exit_code == 0
    for name in ("chats", "chats-val"):
        assert table(f"out/data/{name}.parquet") == table(f"whole/data/{name}.parquet")


def test_the_secrets_of_an_address_are_neither_shown_nor_stored(making):
    for password in ("first-Pa55word", "second-Pa55word"):
        address = f"memory://me:{password}@host/a.jsonl"
        with fsspec.open(address, "w") as file:
            json.dump({"prompt": "why", "response": "so"}, file)
        dry, real = (making(f"prepare {address} --kind sft", *words) for words in (["--dry-run"], []))
        assert real.exit_code == 0, real.output
        assert password not in dry.output + real.output + Path("out/data/.chats.origin").read_text()


def test_a_stage_is_evaluated_on_a_made_file(pipeline):
    evaluation = ("sft.eval.files=made:prompts", "sft.eval.function=mine.py:length", "sft.eval.max_new_tokens=2")
    assert running.invoke(*pipeline, "--until=sft", *evaluation).exit_code == 0
    assert list(Path("out/sft").rglob("responses.parquet"))
    assert running.invoke("report", "out").exit_code == 0


def test_the_seed_covers_what_a_file_draws_when_it_is_imported():
    Path("mine.py").write_text("import random\nROWS = [{'prompt': str(random.random())}]\ndef rows(): return ROWS")
    for name in "ab":
        running.invoke("data", "make", "mine.py:rows", "--kind=prompt", f"--out={name}.parquet")
    assert table("a.parquet") == table("b.parquet")
