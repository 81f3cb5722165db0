"""Tokens per second and peak GPU memory of each stage, on a randomly initialised model. It downloads nothing.

Usage: python benchmarks/stage_speed.py [0.5b|tiny]
"""

import json
import random
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from dsrlhf.cli.main import main as dsrlhf
from dsrlhf.data.tables import write_table

_SHAPE_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {"0.5b": (151936, 896, 4864, 24, 14, 2), "tiny": (512, 32, 64, 2, 4, 2)}  # the first is Qwen2.5-0.5B's
ROWS, PROMPT_WORDS, REPLY_WORDS, STEPS = 64, 128, 128, 4


def write_inputs(folder: Path, shape: str) -> None:
    sizes = dict(zip(_SHAPE_KEYS.split(), SHAPES[shape], strict=True))
    config = LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    words = ["<eos>", "<unk>", *(f"w{index}" for index in range(2, config.vocab_size))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder / "model")

    rng, ordinary = random.Random(0), words[2:]

    def turn(role: str, mean_words: int) -> list[dict[str, str]]:
        count = rng.randint(mean_words // 2, mean_words * 3 // 2)
        return [{"role": role, "content": " ".join(rng.choices(ordinary, k=count))}]

    rows = []
    for _ in range(ROWS):
        prompt = turn("user", PROMPT_WORDS)
        chosen, rejected = turn("assistant", REPLY_WORDS), turn("assistant", REPLY_WORDS)
        rows.append({"messages": prompt + chosen, "prompt": prompt, "chosen": chosen, "rejected": rejected})
    write_table(folder / "rows.parquet", rows)


def main(shape: str) -> None:
    on_gpu, lines = torch.cuda.is_available(), []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder, shape)
        shared = [f"model.path={folder}/model", f"data.train_files={folder}/rows.parquet"]
        shared += [f"data.train_batch_size={ROWS}", f"trainer.max_steps={STEPS}"]
        ppo = [f"reward.model={folder}/train-rm/final", f"rollout.max_new_tokens={REPLY_WORDS}"]
        for command, own in (("sft", []), ("train-rm", []), ("ppo", ppo)):
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            if exit_code := dsrlhf(
                [command, *shared, *own, f"trainer.output_dir={folder / command}"], standalone_mode=False
            ):
                sys.exit(exit_code)
            # The first step pays for warming up.
            steps = [json.loads(line) for line in (folder / command / "metrics.jsonl").read_text().splitlines()[1:]]
            speed, seconds = (median(step[name] for step in steps) for name in ("perf/throughput", "timing_s/step"))
            memory = f", peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if on_gpu else ""
            lines.append(f"{command}: {speed:.0f} tokens/s, {seconds:.2f} s a step{memory}")
    print(f"\n{shape} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}", *lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "0.5b")
