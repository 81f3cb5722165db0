"""Models that cannot be had, and models that bring code along."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import hub_mock, plain, running, tiny


@pytest.mark.slow
def test_the_hub_and_then_its_cache(sft, files, tmp_path, monkeypatch):
    """In processes of their own, as the hub's client reads its variables once."""

    def job(name, path, exit_code=0):
        settings = sft | {"model.path": path, "trainer.output_dir": tmp_path / name}
        return {"command": running.arguments("sft", settings), "exit": exit_code}

    def run(*jobs):
        exit_code, output = running.launch(
            sys.executable, "tests/helpers/many_runs.py", running.write_jobs(jobs, tmp_path)
        )
        assert exit_code == 0, output
        assert "Traceback" not in output
        return [line for line in output.splitlines() if line.startswith("Error:")]

    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with hub_mock.serving({"us/tiny": files.policy}, gated=["us/gated"]) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        missing, gated = run(job("a", "us/missing", 2), job("b", "us/gated", 2), job("online", "us/tiny"))
    assert "us/missing" in missing and "Check its spelling" in missing
    assert "us/gated" in gated and "HF_TOKEN" in gated and "no such folder" not in gated

    run(job("offline", "us/tiny"))
    assert running.results(tmp_path / "offline") == running.results(tmp_path / "online")


def test_no_network_and_a_cold_cache(sft, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "the hub cannot be reached" in running.refusal("sft", sft | {"model.path": "us/uncached"})


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


@pytest.fixture
def model(files, tmp_path):
    yield Path(shutil.copytree(files.policy, tmp_path / "model"))
    assert not (tmp_path / "ran").exists()


def test_a_pickled_checkpoint_gives_its_tensors_and_nothing_else(sft, model, files, tmp_path, out):
    tensors, file = load_file(Path(files.policy, "model.safetensors")), model / "pytorch_model.bin"
    (model / "model.safetensors").unlink()
    torch.save(tensors, file)
    whole = file.read_bytes()
    torch.save(tensors | {"more": Touch(tmp_path / "ran")}, file)
    for content in (file.read_bytes(), pickle.dumps(Touch(tmp_path / "ran"), protocol=2), whole[:999], b""):
        file.write_bytes(content)
        message = running.refusal("sft", sft | {"model.path": model})
        assert f"Cannot load the weights of model.path={model}" in message
        assert "weights_only" not in message, "that would advise running the file's code"

    file.write_bytes(whole)
    running.run("sft", sft | {"model.path": model})
    wanted = plain.sft(files.policy, tiny.CHATS, 1).log[0]["train/loss"]
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(wanted)


def test_code_beside_a_known_architecture_is_left_alone(ppo, model, tmp_path):
    (model / "custom_generate").mkdir()
    for file in ("mine.py", "custom_generate/generate.py"):
        (model / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "mine.A", "AutoModelForCausalLM": "mine.B", "AutoTokenizer": [None, "mine.C"]}
    for file in (model / "config.json", model / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": classes}))
    assert "ppo finished" in running.run("ppo", ppo | {"model.path": model})


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@pytest.mark.sweep(1)
def test_a_config_cannot_ask_for_a_kernel_from_the_hub(ppo, rm, model, key, monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *name, **_: asked.append(name))
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: "someone/kernel"}))
    running.run("ppo", ppo | {"model.path": model})
    running.run("train-rm", rm | {"model.path": file, "model.lora_rank": 0, "trainer.output_dir": tmp_path / "rm"})
    running.run("plan", {"model.path": model})
    assert asked == []


def test_a_chat_template_cannot_leave_its_sandbox(sft, model, tmp_path):
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r}) }}}}"
    (model / "chat_template.jinja").write_text(escape + tiny.CHATML)
    assert "the chat template fails" in running.refusal("sft", sft | {"model.path": model})


def test_a_pickle_is_not_data(sft, tmp_path):
    for name in ("rows.pkl", "rows.parquet", "rows.json"):
        (tmp_path / name).write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
        assert name in running.refusal("sft", sft | {"data.train_files": tmp_path / name})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_file_of_the_model_that_was_cut_off(sft, model, name):
    (model / name).write_bytes((model / name).read_bytes()[:30])
    assert str(model) in running.refusal("sft", sft | {"model.path": model})


def test_weights_of_another_shape_than_the_config(sft, model):
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"intermediate_size": 64}))
    assert "do not fit" in running.refusal("sft", sft | {"model.path": model})
