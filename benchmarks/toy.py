"""A model of two small layers and one token a word, which learns a toy task in seconds."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from dsrlhf.cli.main import main as dsrlhf

TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {{ '<reply>' if m.role == 'user' else '<eos>' }} {% endfor %}"  # one turn
)


def write_random_model(folder: Path, ordinary_words: Sequence[str], seed: int) -> None:
    words = ["<eos>", "<reply>", "<pad>", *ordinary_words]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(words), eos_token_id=0, bos_token_id=None, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def run(command: str, out: Path, settings: dict[str, Any]) -> int:
    """In this process, with its output in a log beside `out`. Returns the exit status."""
    common = {"model.lora_rank": 0, "model.gradient_checkpointing": False, "engine.dtype": "fp32"}
    common |= {"engine.max_tokens_per_rank": 4096, "trainer.logger": "console", "trainer.report": False}
    words = [f"{key}={value}" for key, value in (common | {"trainer.output_dir": out} | settings).items()]
    with out.with_suffix(".log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        exit_code = dsrlhf([command, *words], standalone_mode=False) or 0
    if exit_code == 2:
        sys.exit(out.with_suffix(".log").read_text())
    return exit_code


@torch.no_grad()
def replies(model: Any, tokenizer: Any, prompts: Sequence[str], new_tokens: int) -> list[str]:
    """Sampled by plain transformers. The prompts must be of one length."""
    ids = tokenizer([f"{prompt} <reply>" for prompt in prompts], return_tensors="pt")["input_ids"]
    torch.manual_seed(0)
    sampled = model.generate(ids, do_sample=True, top_k=0, max_new_tokens=new_tokens, pad_token_id=0)
    return [tokenizer.decode(row).split("<eos>")[0] for row in sampled[:, ids.shape[1] :]]
