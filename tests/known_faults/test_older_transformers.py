"""Whatever read the base reads the export alike, transformers 4.57 included."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.helpers import architectures, older_transformers, running, tiny

PEER = running.ROOT / ".peers" / "transformers-4.57.6"
THINKS = tiny.CHATML.replace(
    "assistant\n{% endif %}",
    "assistant\n{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}",
)
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}


def read_json(file):
    return json.loads(Path(file).read_text())


def released_model(folder, family="llama", rope_scaling=None, **changes):
    """With the files that transformers 4 wrote, as most models on the hub have."""
    tiny.save_model(folder, family, tokenizer=tiny.make_tokenizer(THINKS), **changes)
    config = read_json(folder / "config.json")
    del config["rope_parameters"]
    config |= {"rope_theta": 1e6, "rope_scaling": rope_scaling, "torch_dtype": config.pop("dtype")}
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "4.45.0"}))
    added = read_json(folder / "tokenizer.json")["added_tokens"]
    tokenizer = read_json(folder / "tokenizer_config.json") | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": THINKS,
        "padding_side": "left",
        "additional_special_tokens": ["<|im_start|>", "<|im_end|>"],
        "added_tokens_decoder": {str(token.pop("id")): token for token in added},
    }
    del tokenizer["backend"]
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").unlink()
    return folder


def released_llava(folder):
    """transformers 4 had one more level in the names of the tower's tensors."""
    tensors = load_file(file := architectures.save("llava", folder) / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in tensors.items()}
    save_file(renamed, file, {"format": "pt"})
    return folder


def export(name, folder, *options):
    result = running.invoke("export", name, "--out", folder, *options)
    assert result.exit_code == 0, result.output
    return folder


def test_an_export_changes_only_the_keys_that_it_must(sft, out, tmp_path):
    base = released_model(tmp_path / "base", rope_scaling=YARN)
    running.run("sft", sft | {"model.path": base, "model.max_position_embeddings": 512})
    config = read_json(base / "config.json") | {"max_position_embeddings": 512}
    assert read_json(out / "final/config.json") == config
    in_bf16 = export(out, tmp_path / "export", "--dtype", "bf16")
    assert read_json(in_bf16 / "config.json") == config | {"torch_dtype": "bfloat16", "dtype": "bfloat16"}
    for folder in (out / "final", out / "adapter", in_bf16):
        assert read_json(folder / "tokenizer_config.json") == read_json(base / "tokenizer_config.json")


def test_the_template_defaults_to_what_it_was_trained_with(sft, out, tmp_path):
    base = released_model(tmp_path / "base")
    original = AutoTokenizer.from_pretrained(base)

    def prompt(tokenizer, **variables):
        return tokenizer.apply_chat_template([tiny.user("hi")], add_generation_prompt=True, tokenize=False, **variables)

    assert prompt(original) != prompt(original, enable_thinking=False)
    for thinks in (False, True):  # the second run starts from the first one's export
        run = out / str(thinks)
        more = {"model.path": base, "data.chat_template_kwargs.enable_thinking": thinks, "trainer.output_dir": run}
        running.run("sft", sft | more)
        for folder in (run / "final", run / "adapter", export(run, tmp_path / f"export-{thinks}")):
            tokenizer = AutoTokenizer.from_pretrained(folder)
            assert prompt(tokenizer) == prompt(original, enable_thinking=thinks)
            assert prompt(tokenizer, enable_thinking=not thinks) == prompt(original, enable_thinking=not thinks)
            assert read_json(folder / "tokenizer_config.json")["chat_template"] == tokenizer.chat_template
        base = run / "final"


@pytest.mark.slow
@pytest.mark.skipif(not PEER.is_dir(), reason="run `make test-peers`")
def test_transformers_4_gives_the_same_outputs(sft, rm, out, tmp_path):
    def saved_now(family, **changes):
        return tiny.save_model(tmp_path / family, family, **changes)

    by_layer = {
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    released = released_model(tmp_path / "released", rope_scaling=YARN)
    changes = {"model.add_tokens": "<n>", "data.chat_template_kwargs.enable_thinking": False}
    runs = [
        ("sft", sft | changes | {"model.path": released}),
        ("train-rm", rm | {"model.path": released}),
        ("sft", sft | {"model.path": released_model(tmp_path / "mixture", "mixtral")}),
        ("sft", sft | changes | {"model.path": saved_now("qwen2", rope_parameters=YARN | {"rope_theta": 300.0})}),
        ("sft", sft | {"model.path": saved_now("gemma3_text", rope_parameters=by_layer), "model.lora_rank": 0}),
        ("sft", sft | {"model.path": saved_now("qwen3_moe", rope_parameters={"rope_theta": 300.0})}),
        ("sft", sft | {"model.path": saved_now("gpt_neox", rotary_pct=0.5, rotary_emb_base=300)}),
        ("sft", sft | changes | {"model.path": released_llava(tmp_path / "llava")}),
    ]
    folders = []
    for number, (command, settings) in enumerate(runs):
        run = out / str(number)
        running.run(command, settings | {"trainer.output_dir": run, "optim.lr": 0.01})
        folders += [run / "final", export(run, run / "export")]

    script = [sys.executable, "-P", older_transformers.__file__, *folders, tmp_path / "results.pt"]
    done = subprocess.run(
        script, env=os.environ | {"PYTHONPATH": str(PEER)}, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr[-3000:]
    version, results = torch.load(tmp_path / "results.pt")
    assert version.startswith("4.57")
    for folder, older in zip(folders, results, strict=True):
        newer = older_transformers.read(folder)
        torch.testing.assert_close(older.pop("logits"), newer.pop("logits"), rtol=1e-4, atol=1e-4, msg=str(folder))
        assert older == newer, folder
    assert results[0]["prompt"].endswith("<think></think>")
