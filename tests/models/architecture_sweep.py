"""Which of transformers' causal and image-text architectures train, sample and export as plain transformers does.

    python -m tests.models.architecture_sweep FOLDER [MODEL_TYPE ...] [--dtype bf16]

Each gets a tiny random model, one step of full fine-tuning, and two of PPO with LoRA and a critic. One that takes
images does both again on those, with its own processor. FOLDER keeps the models and a result for each, and a second
call goes on where the first stopped.
"""

import argparse
import json
import logging
import multiprocessing
import os
import re
import shutil
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import transformers

from benchmarks import tiny_architectures
from tests.helpers import architectures, pictures, running, tiny


def on_images(settings, rows, model, out):
    return settings(model, out) | {"data.train_files": tiny.write(model / "images.parquet", pictures.stored(rows))}


def check_images(model, out, dtype):
    if dtype == "fp32":
        return pictures.assert_one_step_is_plain(model, out, trains_vision=False)
    loss = pictures.sft_loss(pictures.load(model), pictures.processor_of(model)).item()
    assert abs(running.metrics(out)[0]["train/loss"] / loss - 1) < architectures.TOLERANCES[dtype]["loss"], "loss"


STAGES = {
    "sft": (architectures.sft_settings, architectures.check_sft),
    "ppo": (architectures.ppo_settings, architectures.check_ppo),
    "sft on images": (partial(on_images, architectures.sft_settings, pictures.CHATS), check_images),
    "ppo on images": (partial(on_images, architectures.ppo_settings, pictures.PROMPTS), architectures.check_ppo),
}


def try_stage(stage: str, model: Path, out: Path, dtype: str) -> tuple[str, str]:
    """The verdict, and the ways in which the model ran or else the reason."""
    settings, check = STAGES[stage]
    stage = stage.split()[0]
    shutil.rmtree(out, ignore_errors=True)
    try:
        result = running.invoke(*running.arguments(stage, settings(model, out) | {"engine.dtype": dtype}))
    except Exception:
        return "crashed", traceback.format_exc(limit=-4)
    if result.exit_code:
        return "refused" if result.exit_code == 2 else "stopped", result.stderr.strip()[-600:]
    try:
        check(model, out, dtype)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"[:400]
    shutil.rmtree(out)
    return "passed", re.findall(r"(?:runs with|sampler decodes) (.*)", result.output)[-1]


def try_images(model_type: str, model: Path, dtype: str) -> tuple[str, str]:
    try:
        pictures.save(model_type, model)
        assert pictures.sft_loss(pictures.load(model), pictures.processor_of(model)).isfinite()
    except Exception as error:  # plain transformers does not run this tiny model with its processor
        return "untried", f"{type(error).__name__}: {error}"[:200]
    for stage in ("sft on images", "ppo on images"):
        verdict, detail = try_stage(stage, model, Path(f"{model}-run"), dtype)
        if verdict != "passed":
            return verdict, f"{stage}: {detail}"
    return verdict, detail


def try_architecture(folder: Path, dtype: str, model_type: str) -> dict[str, str]:
    record, model = folder / f"{model_type}.json", folder / model_type
    if record.is_file():
        return dict(json.loads(record.read_text()))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    reason = None if (model / "config.json").is_file() else tiny_architectures.save_tiny(model_type, model)
    result = {"verdict": "untrainable", "detail": reason or ""}
    if reason is None:
        architectures.add_tokenizer(model)
        verdict, detail = try_stage("sft", model, folder / f"{model_type}-sft", dtype)
        result = {"verdict": verdict, "detail": detail}
    if result["verdict"] == "passed":
        verdict, detail = try_stage("ppo", model, folder / f"{model_type}-ppo", dtype)
        result |= {"sampler": detail} if verdict == "passed" else {"verdict": verdict, "detail": f"PPO: {detail}"}
    if result["verdict"] == "passed" and model_type in tiny_architectures.IMAGE_TEXT:
        result["images"], result["on images"] = try_images(model_type, folder / f"{model_type}-images", dtype)
    record.write_text(json.dumps(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model_types", nargs="*", default=tiny_architectures.MODEL_TYPES)
    parser.add_argument("--dtype", choices=architectures.TOLERANCES, default="fp32")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}  # for the workers. Some configs name a hub model
    counts: Counter[str] = Counter()
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(
            partial(try_architecture, arguments.folder.resolve(), arguments.dtype), arguments.model_types
        )
        for model_type, result in zip(arguments.model_types, results, strict=True):
            counts[result["verdict"]] += 1
            if result["verdict"] == "passed":  # the ways, without the reasons against others
                counts.update(f"passed, with {way}" for way in result["detail"].partition(".")[0].split(", "))
                counts[f"passed, decoding {result['sampler'].partition('.')[0]}"] += 1
            else:
                print(f"{model_type}: {result['verdict']}: {result['detail']}", flush=True)
            if verdict := result.get("images"):
                counts[f"on images, {verdict}"] += 1
                if verdict != "passed":
                    print(f"{model_type}: on images, {verdict}: {result['on images']}", flush=True)
    print(f"transformers {transformers.__version__}:", json.dumps(dict(sorted(counts.items())), indent=2))


if __name__ == "__main__":
    main()
