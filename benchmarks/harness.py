"""What the speed benchmarks share: random models and text, and a stage in a process of its own."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, logging

from dsrlhf.config import shipped

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}Question: {{ m.content }}\nAnswer:"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
_OWN_SHAPES = {"tiny": (512, 64, 128, 2, 4, 2), "small": (8192, 256, 768, 4, 4, 2)}
SHAPES = [*_OWN_SHAPES, "0.5b", "7b"]  # the last are Qwen2.5's

logging.set_verbosity_error()
logging.disable_progress_bar()


def write_random_model(shape: str, folder: Path) -> list[str]:
    """Returns its ordinary words, each of which is one token."""
    if shape in _OWN_SHAPES:
        sizes, tied = _OWN_SHAPES[shape], True
    else:
        qwen = AutoConfig.from_pretrained(shipped.shapes()[f"Qwen/Qwen2.5-{shape.upper()}"])
        sizes, tied = tuple(getattr(qwen, name) for name in _SIZES), qwen.tie_word_embeddings
    # Llama is Qwen2 without three biases, and transformers lets it keep any tokenizer.
    settings = dict(zip(_SIZES, sizes, strict=True)) | {"tie_word_embeddings": tied, "eos_token_id": 0}
    settings["max_position_embeddings"] = 2**17
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(
            AutoConfig.for_model("llama", **settings), dtype=torch.bfloat16
        ).save_pretrained(folder)
    torch.cuda.empty_cache()
    words = ["<eos>", "<unk>", "<pad>", *(f"w{index}" for index in range(3, sizes[0]))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(folder)
    return words[3:]


def write_pretrained(model: str, folder: Path, never_stops: bool = False) -> None:
    """One that `never_stops` has a spare token for its end token, so that every reply takes the same work."""
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=TEMPLATE)
    *_, unused, padding = sorted(set(tokenizer.all_special_ids) - {tokenizer.eos_token_id})
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
    network = AutoModelForCausalLM.from_pretrained(model)
    if never_stops:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(unused)
        network.config.eos_token_id = network.generation_config.eos_token_id = unused
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train_reward_model(folder: Path, settings: Mapping[str, Any]) -> None:
    """From policy/ to rm/. TRL's PPO scores the sampled tokens as they are, so this adds no end token either."""
    (folder / "scoring.jinja").write_text(TEMPLATE.replace("{{ eos_token }}", ""))
    paths = {"model.path": folder / "policy", "model.chat_template": folder / "scoring.jinja"}
    metrics_of("train-rm", {**paths, "trainer.output_dir": folder / "rm", "trainer.report": False, **settings})


def row_of(question: str, chosen: str, rejected: str) -> dict[str, Any]:
    """With the columns of every stage."""
    prompt = [{"role": "user", "content": question}]
    good, bad = ([{"role": "assistant", "content": text}] for text in (chosen, rejected))
    return {"messages": prompt + good, "prompt": prompt, "chosen": good, "rejected": bad}


def random_rows(words: Sequence[str], count: int, prompt: int, reply: int) -> list[dict[str, Any]]:
    """Lengths are means, in words."""
    rng = random.Random(0)

    def text(mean: int) -> str:
        return " ".join(rng.choices(words, k=rng.randint(mean // 2, mean * 3 // 2)))

    return [row_of(text(prompt), text(reply), text(reply)) for _ in range(count)]


def quietly(*command: object, **environment: str) -> None:
    words = [sys.executable, *map(str, command)]
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(done.stdout[-3000:] + done.stderr[-3000:])


def metrics_of(
    command: str, settings: Mapping[str, Any], wrappers: Sequence[str] = (), **environment: str
) -> list[dict[str, float]]:
    """Each step's, from a run whose folder is not kept unless the settings name one. `wrappers` are scripts here."""
    with TemporaryDirectory() as scratch:
        given = {"trainer.output_dir": scratch, **settings}
        program = [str(Path(__file__).with_name(script)) for script in wrappers] or ["-m", "dsrlhf"]
        quietly(*program, command, *(f"{key}={value}" for key, value in given.items()), **environment)
        return [
            json.loads(line) for line in Path(given["trainer.output_dir"], "metrics.jsonl").read_text().splitlines()
        ]


def peak_gib(row: Mapping[str, float]) -> float:
    """Allocated on the GPU or, without one, resident."""
    return row.get("perf/max_memory_allocated_gb", row["perf/max_host_memory_gb"])


def profile_of(row: Mapping[str, float]) -> str:
    """Of a step that profiled.py has timed."""
    shares = sorted(((share, key) for key, share in row.items() if key.startswith("profile/")), reverse=True)
    return ", ".join(f"{key.removeprefix('profile/')} {share:.0%}" for share, key in shares)
