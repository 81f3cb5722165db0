"""Time and memory of one step on many pairs in JSON Lines: at the first start, and on resuming.

Usage: python benchmarks/data_scale.py [PAIRS] [SCRATCH_FOLDER]

The pairs are random words, 1.4 kB a row. Ten times PAIRS are tried too, which takes 15 GB of disk. It downloads
nothing: the model is tiny and random. It exits with 1 if a target is missed.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

WORDS = [f"w{number}" for number in range(5000)]
MODEL = """
import sys
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast
words = ["<eos>", "<pad>", "<unk>", *(f"w{number}" for number in range(5000))]
backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>").save_pretrained(sys.argv[1])
shape = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
LlamaConfig(vocab_size=len(words), **shape).save_pretrained(sys.argv[1])
"""


def write_pairs(file: Path, count: int) -> None:
    chance = random.Random(0)
    pool = chance.choices(WORDS, k=1_000_000)

    def text(least: int, most: int) -> str:
        start = chance.randrange(len(pool) - most)
        return " ".join(pool[start : start + chance.randint(least, most)])

    with file.open("w") as stream:
        for _ in range(count):
            stream.write(
                json.dumps({"prompt": text(10, 60), "chosen": text(20, 180), "rejected": text(20, 180)}) + "\n"
            )


def measure(*words: object) -> tuple[float, float]:
    """Seconds, and the peak GiB of its largest process. This one stays small, as a child inherits its peak."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed")
    return time.monotonic() - started, usage.ru_maxrss / 2**20


def main(pairs: int, scratch: Path) -> int:
    measure("-c", MODEL, scratch / "model")
    print("| Pairs | First start, seconds | Its peak GiB | Resume, seconds | Its peak GiB |\n" + "| --- " * 5 + "|")
    starts, resumes = [], []
    for count in (100, pairs, 10 * pairs):
        write_pairs(scratch / "in.jsonl", count)
        settings = {"model.path": scratch / "model/config.json", "data.train_files": scratch / "in.jsonl"}
        words = ["-m", "dsrlhf", "train-rm", *(f"{key}={value}" for key, value in settings.items())]
        words += [f"trainer.output_dir={scratch / str(count)}", "trainer.logger=console", "trainer.report=false"]
        starts.append(measure(*words, "trainer.max_steps=1"))
        resumes.append(measure(*words, "trainer.max_steps=2"))
        cells = (f"{seconds:.0f} | {memory:.2f}" for seconds, memory in (starts[-1], resumes[-1]))
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)
    is_linear = all(tenfold <= 10 * figure for figure, tenfold in zip(starts[1], starts[2], strict=True))
    return 0 if is_linear and resumes[1][0] - resumes[0][0] < 15 else 1


if __name__ == "__main__":
    with TemporaryDirectory(dir=sys.argv[2] if len(sys.argv) > 2 else None) as folder:
        sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 200_000, Path(folder)))
