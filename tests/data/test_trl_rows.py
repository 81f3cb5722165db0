"""data.convention=trl, token for token and batch for batch beside TRL's own trainers."""

import json
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

import datasets
import pytest
from transformers import AutoTokenizer, GenerationConfig

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.trl_rows import reward_row, sft_row
from dsrlhf.errors import InputError
from dsrlhf.train.data import StageData
from tests.helpers import running, tiny
from tests.helpers.preparing import jsonl
from tests.helpers.tiny import assistant, user, words

TEMPLATES = running.ROOT / ".peers/trl-1.20.0/trl/chat_templates"
COMMANDS = {"SFT": "sft", "DPO": "dpo", "KTO": "kto", "Reward": "train-rm", "GRPO": "ppo"}
TRL = {"data.convention": "trl"}
SEED = 7
TOOLS = [{"type": "function", "function": {"name": "cat", "description": "red", "parameters": {"type": "object"}}}]
MARKED = tiny.CHATML.replace(
    "{{ m.content }}<|im_end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}",
)


def rows_of(make, count=11):
    """Prompts and replies of many lengths, so that a limit of 24 tokens keeps some, cuts some and drops some."""
    return [make(words(1 + 7 * n % 30, n), words(1 + 5 * n % 13, 100 + n), words(3, 200 + n), n) for n in range(count)]


def with_tools(row, n):
    return row | {"tools": json.dumps(TOOLS * (n % 2)), "chat_template_kwargs": {"enable_thinking": n % 3 == 0}}


TEXTS = rows_of(lambda p, a, b, n: {"text": p + "<eos>" * (n == 2)})
COMPLETIONS = rows_of(lambda p, a, b, n: {"prompt": p + " " * (n % 2), "completion": a})
CHATS = rows_of(lambda p, a, b, n: with_tools({"messages": [user(b), assistant(a), user(p), assistant(b)]}, n))
CHAT_COMPLETIONS = rows_of(
    lambda p, a, b, n: with_tools({"prompt": [user(p), assistant(b), user(b)], "completion": [assistant(a)]}, n)
)
SHAREGPT = rows_of(lambda p, a, b, n: {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": a}]})
IDS = {"input_ids": [9, 10, 11]}
COMPLETION = {"data.loss_on": "completion"}
TOKENISED = [{"input_ids": [*range(9, 40 - n)], "completion_mask": [0] * 20 + [1] * (11 - n)} for n in range(9)]
LABELLED = [{"input_ids": [*range(9, 14 + n)], "labels": [-100, -100, *range(11, 14 + n)]} for n in range(5)]
TEXT_PAIRS = rows_of(lambda p, a, b, n: {"prompt": p, "chosen": f" {a}", "rejected": f" {a if n == 1 else b}"})
WHOLE_TEXTS = rows_of(lambda p, a, b, n: {"chosen": f"{p} {a}", "rejected": f"{p} {f'{a} {b}' if n == 1 else b}"})
CHAT_PAIRS = rows_of(
    lambda p, a, b, n: with_tools({"prompt": [user(p)], "chosen": [assistant(a)], "rejected": [assistant(b)]}, n)
)
WHOLE_CHATS = rows_of(lambda p, a, b, n: {"chosen": [user(p), assistant(a)], "rejected": [user(p), assistant(b)]})
OVER_A_THOUSAND = rows_of(lambda p, a, b, n: {"text": a, "chosen": f"{b} yes", "rejected": f"{b} no"}, 1010)


class Case(NamedTuple):
    trainer: str
    model: str
    rows: list
    theirs: Mapping = {}
    ours: Mapping = {}
    limit: int = 24
    batch: int = 4


ASSISTANT = ({"assistant_only_loss": True}, {"data.loss_on": "assistant"})
PACKING = ({"packing": True}, {"data.packing": True})
CASES = {
    "text": Case("SFT", "base", TEXTS),
    "text in order, with another column and EOS": Case(
        "SFT",
        "base",
        [{"Story": row["text"]} for row in TEXTS],
        {"dataset_text_field": "Story", "eos_token": "<|im_end|>", "train_sampling_strategy": "sequential"},
        {"data.text_key": "Story", "data.eos_token": "<|im_end|>", "data.shuffle": False},
    ),
    "completions": Case("SFT", "base", COMPLETIONS),
    "prompts too": Case("SFT", "chat", COMPLETIONS, {"completion_only_loss": False}, {"data.loss_on": "all"}),
    "chats": Case("SFT", "chat", CHATS, limit=60),
    "chat completions": Case("SFT", "chat", CHAT_COMPLETIONS, limit=60),
    "ShareGPT": Case("SFT", "chat", SHAREGPT),
    "marked replies": Case("SFT", "marked", CHATS, *ASSISTANT, limit=60),
    "marked completions": Case("SFT", "marked", CHAT_COMPLETIONS, *ASSISTANT, limit=60),
    "Qwen3's replies": Case("SFT", "qwen3", CHATS, *ASSISTANT, limit=1000),
    "tokenised": Case("SFT", "base", TOKENISED, {"completion_only_loss": True}, {"data.loss_on": "completion"}),
    "labelled": Case("SFT", "base", LABELLED),
    "packed": Case(
        "SFT", "base", COMPLETIONS, PACKING[0] | {"max_steps": 3, "learning_rate": 1e-2}, PACKING[1], batch=3
    ),
    "many packed": Case("SFT", "base", [{"text": row["text"]} for row in OVER_A_THOUSAND], *PACKING, batch=64),
    "DPO on text": Case("DPO", "base", TEXT_PAIRS),
    "DPO on whole texts": Case("DPO", "base", WHOLE_TEXTS),
    "DPO on chats": Case("DPO", "chat", CHAT_PAIRS, limit=30),
    "DPO on whole chats": Case("DPO", "chat", WHOLE_CHATS, limit=30),
    "KTO on text": Case("KTO", "base", [row | {"label": n % 3 == 0} for n, row in enumerate(COMPLETIONS)]),
    "KTO on whole chats": Case("KTO", "chat", WHOLE_CHATS, limit=30),
    "KTO on many pairs": Case("KTO", "base", OVER_A_THOUSAND, batch=64),
    "rewards on text": Case("Reward", "base", TEXT_PAIRS),
    "rewards on chats": Case("Reward", "chat", CHAT_PAIRS, limit=40),
    "rewards on whole chats": Case("Reward", "chat", WHOLE_CHATS, limit=40),
    "text prompts": Case("GRPO", "base", COMPLETIONS, limit=200, batch=12),
    "chat prompts": Case("GRPO", "chat", CHAT_PAIRS, limit=200, batch=12),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    switched = tiny.CHATML.replace("assistant\n", "assistant\n{% if enable_thinking is false %}no no{% endif %}")
    templates = {"base": None, "chat": switched, "marked": MARKED}
    templates |= {"qwen3": (TEMPLATES / "qwen3.jinja").read_text()} if TEMPLATES.exists() else {}
    return {
        name: tiny.save_model(
            folder / name, tokenizer=tiny.make_tokenizer(template, adds="<bos> $A"), max_position_embeddings=1024
        )
        for name, template in templates.items()
    }


@pytest.fixture(scope="module")
def from_trl(models, tmp_path_factory):
    if not TEMPLATES.exists():
        pytest.skip("TRL is missing: make test-peers")
    folder = tmp_path_factory.mktemp("trl")
    jobs = {}
    for number, (name, case) in enumerate(CASES.items()):
        config = {"seed": SEED, "per_device_train_batch_size": case.batch, "lr_scheduler_type": "constant"}
        config |= {"num_generations": 2} if case.trainer == "GRPO" else {"max_length": case.limit}
        data = str(jsonl(folder / f"{number}.jsonl", case.rows))
        jobs[name] = {
            "trainer": case.trainer,
            "model": models[case.model],
            "data": data,
            "config": config | case.theirs,
        }
    (file := folder / "jobs.json").write_text(json.dumps(jobs))
    script = running.ROOT / "tests/helpers/trl_batches.py"
    status, output = running.launch(sys.executable, script, file)  # without the rank that an earlier run has set
    assert status == 0, output[-4000:]
    return json.loads(file.read_text())


def settings_of(case, models, tmp_path):
    settings = {
        "model.path": models[case.model],
        "data.train_files": jsonl(tmp_path / "rows.jsonl", case.rows),
        "data.max_length": case.limit,
        "data.train_batch_size": case.batch,
        "trainer.seed": SEED,
        "trainer.max_steps": "null",
        "trainer.total_epochs": 2,
    }
    if case.trainer == "GRPO":
        settings |= {"reward.rule": "format", "rollout.max_new_tokens": 8}
        settings |= {"data.shuffle": False, "trainer.total_epochs": 1}
    return settings | TRL | case.ours


@pytest.fixture
def batches_of(monkeypatch):
    """Starts a stage, and stops it once its data is ready. Gives the sequences of each step."""
    load = StageData.examples

    def start(command, settings):
        batches = []

        def record(data, *given, **options):
            examples = load(data, *given, **options)
            order, steps = data.batch_order(examples)
            labels = examples.labels.tolist()
            for step in range(1, steps + 1):
                batches.append([
                    [one.ids.tolist(), one.loss_mask.nonzero()[0].tolist(), *[labels[row]] * (command == "kto")]
                    for row in order.batch(step)
                    for one in examples[row]
                ])  # fmt: skip
            raise InputError("The data is ready.")

        monkeypatch.setattr(StageData, "examples", record)
        assert "The data is ready." in running.refusal(command, settings)
        return batches

    return start


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_step_has_trls_tokens_and_masks(name, from_trl, models, batches_of, sft, tmp_path):
    case = CASES[name]
    assert batches_of(COMMANDS[case.trainer], sft | settings_of(case, models, tmp_path)) == from_trl[name]["batches"]


@pytest.mark.slow
def test_packed_steps_have_trls_losses(from_trl, models, sft, out, tmp_path):
    training = {"model.lora_rank": 0, "trainer.max_steps": 3}
    training |= {"optim.lr": 1e-2, "optim.schedule": "constant", "optim.warmup_ratio": 0}
    running.run("sft", sft | settings_of(CASES["packed"], models, tmp_path) | training)
    losses = [row["train/loss"] for row in running.metrics(out) if "train/loss" in row]
    assert losses == pytest.approx(from_trl["packed"]["losses"], abs=1e-4)


@pytest.mark.skipif(not TEMPLATES.exists(), reason="TRL is missing: make test-peers")
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_6", "llama3", "phi3", "gptoss", "glm4moe"])
def test_replies_under_an_unmarked_template_are_those_that_trls_own_marks(name):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>", template))), special_tokens=True)
    chat = ChatFormat(tokenizer, tokenizer.encode("<|user|>") if name == "glm4moe" else [])
    marked = (TEMPLATES / f"{name}_training.jinja").read_text()
    for turns in (tiny.CHATS[0], tiny.CHATS[-1]):
        theirs = tokenizer.apply_chat_template(turns, chat_template=marked, return_assistant_tokens_mask=True)
        (ours,) = sft_row({"messages": turns}, chat, 1000, True, "assistant", "text", packing=False).sequences
        assert (ours.ids.tolist(), ours.loss_mask.tolist()) == (theirs["input_ids"], theirs["assistant_masks"])


def test_a_score_is_read_where_transformers_reads_it_if_eos_pads():
    chat = ChatFormat(tiny.make_tokenizer(None, pad="<eos>"))
    chosen, _ = reward_row({"chosen": "yes", "rejected": "no"}, chat, 9, truncate=False).sequences
    assert chosen.ids.tolist() == chat.tokenizer.encode("yes")


def test_a_reward_gets_a_plain_prompt_with_its_columns_as_in_the_file(ppo, models, reward_function, out, tmp_path):
    data = jsonl(tmp_path / "rows.jsonl", [{"prompt": "the cat", "Extra": {"a": None, "b": n}} for n in (3, 3)])
    reward = reward_function("def reward(Extra, **_):\n    return [e['b'] + (e['a'] is None) for e in Extra]\n")
    more = {"model.path": models["base"], "data.train_files": data, "algorithm.adv_estimator": "grpo", "rollout.n": 2}
    running.run("ppo", ppo | TRL | reward | more)
    assert {response["score"] for response in running.responses(out)} == {4}


def test_the_export_has_the_chosen_eos_token(models, sft, out, tmp_path):
    data = jsonl(tmp_path / "rows.jsonl", TEXTS)
    more = {"model.path": models["base"], "data.train_files": data, "data.val_files": data}
    running.run("sft", sft | TRL | more | {"data.eos_token": "<|im_end|>"})
    tokenizer = AutoTokenizer.from_pretrained(out / "final")
    assert tokenizer.eos_token == "<|im_end|>"
    assert tokenizer.eos_token_id in GenerationConfig.from_pretrained(out / "final").eos_token_id


def test_packing_our_own_examples_draws_each_once_in_full_packs(batches_of, sft, tmp_path):
    data = jsonl(tmp_path / "rows.jsonl", COMPLETIONS)
    more = {"data.train_files": data, "data.max_length": 80, "data.train_batch_size": 1, "trainer.max_steps": "null"}
    alone = batches_of("sft", sft | more)
    packs = batches_of("sft", sft | more | {"data.packing": True, "trainer.resume": False})
    assert sorted(one for pack in packs for one in pack) == sorted(one for (one,) in alone)
    lengths = sorted(sum(len(ids) for ids, _ in pack) for pack in packs)
    assert lengths[-1] <= 80 < lengths[0] + lengths[1]


@pytest.mark.parametrize("saved", ["files", "save_to_disk"])
def test_a_folder_gives_the_split_that_is_named(saved, batches_of, sft, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    splits = {"train": TEXTS[:2], "train_sft": TEXTS[2:7]}
    if saved == "files":
        (folder / "data").mkdir(parents=True)
        for name, rows in splits.items():
            tiny.write(folder / "data" / f"{name}-00000-of-00001.parquet", rows)
    else:
        datasets.DatasetDict({k: datasets.Dataset.from_list(rows) for k, rows in splits.items()}).save_to_disk(folder)
    assert "train_sft" in running.refusal("sft", sft | TRL | {"data.train_files": f"{folder}:test"})
    (batch,) = batches_of("sft", sft | TRL | {"data.train_files": f"{folder}:train_sft", "data.shuffle": False})
    decode = AutoTokenizer.from_pretrained(sft["model.path"]).decode
    assert [decode(ids, skip_special_tokens=True) for ids, _ in batch] == [
        row["text"].removesuffix("<eos>") for row in splits["train_sft"]
    ]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (TEXTS, {"data.convention": "native", "data.loss_on": "all"}, "data.loss_on=all needs data.convention=trl"),
        (TEXTS, {"data.convention": "native", "data.text_key": "a"}, "data.text_key needs data.convention=trl"),
        (TOKENISED, {"data.convention": "native"}, "To train on those, set data.convention=trl"),
        (TEXTS, {"data.prompt_key": "text"}, "data.prompt_key does nothing"),
        (TEXTS, {"data.packing": True, "data.train_weights": "[1]"}, "data.packing draws packs"),
        (TEXTS, {"data.eos_token": "<end>"}, "data.eos_token=<end> is no token"),
        (TEXTS, {"data.loss_on": "assistant"}, "row 1: data.loss_on=assistant (assistant_only_loss) needs chats"),
        (CHATS, {"data.loss_on": "completion"}, "needs the columns `prompt` and `completion`"),
        ([{"question": "a", "answer": "b"}], {}, "row 1: TRL's trainer reads messages, or prompt with completion"),
        ([TEXTS[0], {"text": 5}], {}, "row 2: `text` must be text"),
        ([{"prompt": "a", "completion": [assistant("b")]}], {}, "one is text and one a list of turns"),
        ([{"input_ids": [9, 10], "labels": [10, 11]}] * 2, {}, "unshifted"),
        ([{"input_ids": [9, 10**6]}] * 2, {}, "an id that the tokenizer lacks"),
        ([IDS | {"loss_mask": [0, 0, 1]}] * 2, {}, "ignore its `loss_mask`"),
        ([IDS | {"attention_mask": [1, 1, 0]}] * 2, {}, "ignore its `attention_mask`"),
        ([IDS | {"attention_mask": [0, 1, 1], "labels": [-100, -100, 11]}] * 2, {}, "ignore its `attention_mask`"),
        ([IDS | {"completion_mask": [0, 0, 1], "labels": [9, 10, 11]}] * 2, COMPLETION, "reads `labels` alone"),
        ([IDS | {"assistant_masks": [0, 0, 1], "labels": [9, 10, 11]}] * 2, {}, "reads `labels` alone"),
        (
            [IDS | {"completion_mask": [0, 0, 1], "assistant_masks": [0, 1, 1]}] * 2,
            {"data.loss_on": "assistant"},
            "ignore its `completion_mask`",
        ),
        ([IDS | {"completion_mask": [-100, -100, 1]}] * 2, COMPLETION, "0 or 1 for each token, but has -100"),
        ([{"text": "cat", "assistant_masks": [0, 1]}] * 2, {}, "has no `input_ids`"),
        ([{"text": "cat", "labels": [-100, 9]}] * 2, {}, "has no `input_ids`"),
    ],
)
def test_what_cannot_act_is_refused(rows, settings, message, sft, tmp_path):
    data = jsonl(tmp_path / "rows.jsonl", rows)
    assert message in running.refusal("sft", sft | TRL | {"data.train_files": data} | settings)


@pytest.mark.parametrize("key", ["data.train_files", "data.val_files"])
def test_labels_on_first_tokens_alone_are_refused(key, sft, tmp_path):
    rows = {"data.train_files": LABELLED, key: [{"input_ids": [9, 10, n], "labels": [9, -100, -100]} for n in (11, 12)]}
    files = {name: jsonl(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()}
    assert f"{key}: no token is trained" in running.refusal("sft", sft | TRL | files)


@pytest.mark.parametrize(
    ("columns", "loss_on", "trained"),
    [
        ({"completion_mask": [0, 1, 1]}, "auto", [1, 2]),
        ({"completion_mask": [0, 0, 1]}, "all", [1, 2]),
        ({"completion_mask": [False, True, False], "attention_mask": [1, 1, 1]}, "completion", [1]),
        ({"labels": [-100, 10, -100], "loss_mask": [0, 1, 0], "attention_mask": [1, 1, 0]}, "auto", [1]),
    ],
)
def test_a_mask_that_acts_or_changes_nothing_is_taken(columns, loss_on, trained, batches_of, sft, tmp_path):
    data = {"data.train_files": jsonl(tmp_path / "rows.jsonl", [IDS | columns] * 2), "data.loss_on": loss_on}
    assert batches_of("sft", sft | TRL | data) == [[[IDS["input_ids"], trained]] * 2]
