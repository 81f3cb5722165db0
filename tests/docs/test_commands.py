"""Every command in the docs runs on tiny stand-ins for the files and models that it names. Training is dry-run."""

import json
import os
import re
import runpy
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from deepspeed.launcher import runner
from mlflow.cli import cli as mlflow
from torch.distributed import run as torchrun

from dsrlhf.cli.main import main
from dsrlhf.data.tables import write_table
from tests.helpers import judge_mock, own_agents, pictures, plain, preparing, running, tiny

PAGES = [running.ROOT / "README.md", *sorted(running.ROOT.glob("docs/*.md"))]
TRAINING = ("sft", "train-rm", "dpo", "kto", "grpo", "ppo", "pipeline")
# Other projects' programs, which need a GPU, a cluster or the network. tests/vllm runs `vllm serve`.
FOREIGN = ("vllm", "scontrol", "pip", "hf", "source")
# With no program to be found, bash expands each command line and hands it to this function.
RECORDER = """set -e; PATH=/none; SLURM_NNODES=4 SLURM_JOB_ID=1
command_not_found_handle() { printf '%s\\0' "$@" $'\\n' >> commands; }
source() { :; }; head() { command -p head "$@"; }; tail() { command -p tail "$@"; }
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def example(page, name):
    """The Python block whose first line names that file."""
    (source,) = (block for block in blocks(running.ROOT / "docs" / page, "python") if block.startswith(f"# {name}\n"))
    return source


def expanded(script):
    """The words of each command that the script runs in the current folder."""
    subprocess.run(["bash", "-c", RECORDER + script], check=True, timeout=60)
    return [line.split("\0") for line in Path("commands").read_text().split("\0\n\0")[:-1]]


def write_policy(folder):
    """It answers with a few tokens, and now and then rightly."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["#### 7 "])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    model = plain.load(tiny.save_model(folder, "phi", tokenizer=tokenizer, **sizes))
    with torch.no_grad():
        model.lm_head.bias[[0, -1]] = 5.5
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("docs")):
        for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
            write_policy(f"HuggingFaceTB/{name}")
        for name in ("gsm8k", "sharegpt", "pandalm"):
            (folder / name).mkdir()
        questions = [tiny.words(4, seed) for seed in range(8)]
        for file in ("gsm8k/train.jsonl", "gsm8k/test.jsonl", "prompts.jsonl"):
            preparing.jsonl(folder / file, [{"question": each, "answer": "So\n#### 7"} for each in questions])
        for file in ("prompts.parquet", "test.parquet"):
            tiny.write(file, [{"prompt": each, "ground_truth": "7"} for each in questions])
        preparing.jsonl(folder / "tasks.jsonl", [{"prompt": each, "ground_truth": "7"} for each in questions])
        write_table(folder / "chats.parquet", chats := [{"messages": chat} for chat in tiny.CHATS])
        (folder / "sharegpt/dummy_conversation.json").write_text(json.dumps(chats))
        (folder / "pandalm/testset-v1.json").write_text(json.dumps(tiny.PAIRS))
        write_table(folder / "pairs.parquet", tiny.PAIRS)  # as our own, which a command may replace
        tiny.write("val.parquet", tiny.PAIRS[:1])
        (folder / "votes.csv").write_text(
            "prompt,response_a,response_b,label\n" + "".join(f"{n},yes,no,a\n{n},yes,no,b\n" for n in range(9))
        )
        (folder / "answers.csv").write_text("prompt,response,ground_truth\nx,#### 7,7\n")
        preparing.jsonl(folder / "answers.jsonl", [{"response": "#### 7", "ground_truth": 7}])
        (folder / "sft.yaml").write_text("model.path: outputs/sft/final\ndata.train_files: chats.parquet\n")
        (folder / "ppo.yaml").write_text((folder / "sft.yaml").read_text() + "reward.model: outputs/rm/final")
        (folder / "grpo.yaml").write_text(*blocks(running.ROOT / "docs/trl.md", "yaml"))
        (folder / "mine.yaml").write_text(*blocks(running.ROOT / "docs/index.md", "yaml"))
        (folder / "mix.yaml").write_text("reward: {model: outputs/rm/final, rule: gsm8k}")
        for page, name in (("rl.md", "reward.py"), ("agents.md", "agent.py"), ("evaluation.md", "cheer.py")):
            (folder / name).write_text(example(page, name))
        (folder / "mine.py").write_text(example("training-reference.md", "mine.py"))
        (folder / "my_agent.py").write_text(example("own-agent.md", "my_agent.py"))
        write_policy("Qwen/Qwen2.5-0.5B-Instruct")
        write_policy("ibm-granite/granite-4.0-350m")
        pictures.save("qwen2_5_vl", folder / "Qwen/Qwen2.5-VL-3B-Instruct")
        (folder / "rows.jsonl").write_text(blocks(running.ROOT / "docs/images.md", "json")[0])
        (folder / "photos").mkdir()
        for seed, name in enumerate(("photos/circles.jpg", "a.png", "b.png")):
            pictures.picture(seed).save(name)
        judge_mock.write_mt_bench(folder / "mt_bench")

        short = ("common.trainer.max_steps=1", "common.trainer.logger=console", "common.trainer.report=false")
        result = running.invoke("pipeline", "--recipe", "mine.yaml", "--out", "outputs/demo", *short)
        assert result.exit_code == 0, result.output
        for stage in ("sft", "rm", "ppo"):
            shutil.copytree(f"outputs/demo/{stage}", f"outputs/{stage}")
        for copy in ("OTHER_REWARD_MODEL", "TEACHER"):
            shutil.copytree("outputs/rm/final", copy)
        for copy in ("outputs/a", "outputs/b", "outputs/grpo", "outputs/sweep/a", "outputs/vision-demo/ppo"):
            shutil.copytree("outputs/ppo", copy)
        shutil.copy("outputs/ppo/metrics.jsonl", ".")
        shutil.copytree("outputs/ppo", "outputs/instructions/ppo")
        shutil.copy("prompts.jsonl", "input_data.jsonl")
        (folder / "outputs/instructions/data").mkdir()
        constrained = [{"prompt": each, "constraints": '{"punctuation:no_comma": {}}'} for each in questions]
        tiny.write("outputs/instructions/data/validation.parquet", constrained)
    return folder


class HandedOver(Exception):
    pass


def run_dsrlhf(words):
    words = tuple(word for word in words if word != "--watch")  # it would never end; tests/report runs it
    if words and words[0] in TRAINING and "--dry-run" not in words:
        words = [*words, "--dry-run"]
    if words[:1] == ("doctor",) and words[1:]:
        # It would become a launcher, unless earlier runs had left their variable in this process.
        with patch.dict(os.environ), patch.object(os, "execv", side_effect=HandedOver), pytest.raises(HandedOver):
            os.environ.pop("WORLD_SIZE", None)
            running.invoke(*words)
        return ""
    result = running.invoke(*words or ["--help"])
    assert result.exit_code == 0 or "It does not fit" in result.output, result.output
    return result.output


def run_script(file, words):
    if file.startswith("stages/"):
        assert (running.ROOT / file).is_file()
        return run_dsrlhf([file.removeprefix("stages/").removesuffix(".py").replace("_", "-"), *words])
    assert runpy.run_path(str(running.ROOT / file))["__doc__"], "a benchmark takes minutes, so it is only imported"
    return ""


def run_command(program, *words):
    """Returns what dsrlhf printed."""
    match program:
        case "dsrlhf":
            return run_dsrlhf(words)
        case "srun":
            return run_command(*words)
        case "deepspeed":
            parsed = runner.parse_args(words)
            assert not parsed.module or parsed.user_script == "dsrlhf"
            return run_dsrlhf(parsed.user_args) if parsed.module else run_script(parsed.user_script, parsed.user_args)
        case "torchrun":
            parsed = torchrun.parse_args(words)
            assert not parsed.module or parsed.training_script == "dsrlhf"
            rest = parsed.training_script_args
            return run_dsrlhf(rest) if parsed.module else run_script(parsed.training_script, rest)
        case "python" if words[:2] == ("-m", "tests.simulated_gpu"):
            return run_command(*words[4:])
        case "python" if words[:2] != ("-m", "sglang.launch_server"):
            return run_script(words[0], words[1:])
        case "make":
            assert running.launch("make", "--dry-run", *words)[0] == 0
        case "mlflow":
            mlflow.get_command(None, words[0]).make_context(words[0], list(words[1:]))
        case _:
            assert program in (*FOREIGN, "python")
    return ""


# The commands of recipes.md need each other's models. tests/eval trains them.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "bash") and page.name != "recipes.md"], ids=lambda page: page.name
)
@pytest.mark.sweep(1)
def test_commands(page, stand_ins, tmp_path, monkeypatch, subtests):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "here"))
    monkeypatch.syspath_prepend(running.ROOT / "benchmarks")
    with judge_mock.judging(lambda text: "[[7]] [[A]]") as judge:
        script = "".join(blocks(page, "bash")).replace(".venv/bin/", "").replace("https://HOST/v1", judge.url)
        printed = ""
        for words in expanded(script):
            with subtests.test(" ".join(words)):
                printed += run_command(*words)
    for shown in re.findall(r"^```text\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_within_sentences_exist(page):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in (re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings)
    for command, inner in re.findall(r"`dsrlhf ([a-z][\w-]*) ?([a-z]*)", text):
        assert command in main.commands and (command != "data" or not inner or inner in main.commands["data"].commands)
    targets = re.search(r"^\.PHONY:(.*)", (running.ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)
    assert all((running.ROOT / file).is_file() for file in re.findall(r"(?:benchmarks|tests)/[\w/]+\.py", text))


def test_the_example_of_a_mixed_reward(tmp_path):
    (tmp_path / "mix.yaml").write_text(*blocks(running.ROOT / "docs/rewards.md", "yaml"))
    words = ("ppo", "--config", str(tmp_path / "mix.yaml"), "model.path=a", "data.train_files=b")
    assert "copy_penalty" in run_dsrlhf(words)


def test_the_example_of_an_estimator_and_a_loss_trains(ppo, out, tmp_path):
    (tmp_path / "mine.py").write_text(example("training-reference.md", "mine.py"))
    own = {"algorithm.adv_estimator": "above_median", "actor.loss_mode": "reinforce"}
    running.run("ppo", ppo | {key: f"{tmp_path}/mine.py:{name}" for key, name in own.items()})
    assert running.metrics(out)[0]["actor/grad_norm"] > 0


@pytest.mark.parametrize("page", ["rl.md", "agents.md", pytest.param("own-agent.md", marks=own_agents.needs_libraries)])
@pytest.mark.sweep(1)
def test_the_first_example_trains(page, stand_ins, tmp_path, monkeypatch):
    """With the page's own files and command, shortened to one step."""
    page = running.ROOT / "docs" / page
    monkeypatch.chdir(tmp_path)
    for maker in ("HuggingFaceTB", "ibm-granite"):
        shutil.copytree(stand_ins / maker, maker)
    source = blocks(page, "python")[0]
    Path(re.match(r"# (\S+)", source)[1]).write_text(source)
    row = json.loads(re.search(r'[`\n](\{"prompt".*?\})[`\n]', page.read_text(encoding="utf-8"))[1])
    # The stand-in model cannot multiply, but now and then it says 7.
    for file in ("prompts.jsonl", "tasks.jsonl"):
        preparing.jsonl(tmp_path / file, [row] + [row | {"ground_truth": "7"}] * 4)
    (words,) = (words[1:] for words in expanded(blocks(page, "bash")[0]) if words[1] in ("ppo", "grpo"))

    result = running.invoke(*words, "trainer.max_steps=1", "trainer.logger=console", "trainer.report=false")
    assert result.exit_code == 0, result.output
    (step,) = running.metrics("outputs/ppo")
    assert 0 < step["critic/score/mean"] < 1
    assert step["actor/grad_norm"] > 0
    assert ("episode/turns" in step) == ("agent" in page.name)
    assert Path("outputs/ppo/final/config.json").is_file()


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8") for page in PAGES[1:])
