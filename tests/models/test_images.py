"""Images through each family's packed path, against its processor and its own forward pass in plain transformers."""

import math
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from dsrlhf.models import vision
from tests.helpers import layouts, pictures, plain, running, tiny
from tests.helpers.pictures import FAMILIES

FULL = {"model.lora_rank": 0}
VISION = {"model.train_vision": True}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return cache(lambda family: pictures.save(family, folder / family))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("data") / "chats.parquet", pictures.stored(pictures.CHATS))


def assert_one_step_is_plain(path, out, trains_vision):
    model = pictures.load(path)
    tower = {weight for name, weight in model.named_parameters() if not any(map(name.count, ("language", "text", "lm_")))}
    for weight in () if trains_vision else tower:
        weight.requires_grad_(False)
    expected = plain.Trained(model)
    loss = pictures.sft_loss(model, pictures.processor_of(path))
    (found,) = running.metrics(out)
    assert found["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert found["train/grad_norm"] == pytest.approx(expected.step(loss), rel=1e-4)

    exported = pictures.load(out / "final").state_dict()
    for part in (tower, set(model.parameters()) - tower):
        reached = {name: weight for name, weight in model.named_parameters() if weight in part and weight.grad is not None}
        error = math.hypot(*((exported[name] - weight).norm().item() for name, weight in reached.items()))
        change = math.hypot(*((expected.start[name] - weight).norm().item() for name, weight in reached.items()))
        assert error <= 1e-3 * change
        assert bool(change) == (trains_vision or part is not tower)
    frozen = (name for name, weight in model.named_parameters() if not weight.requires_grad)
    assert all(exported[name].equal(expected.start[name]) for name in frozen)


@pytest.mark.parametrize("trains_vision", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_packed_loss_and_gradient_are_plain_transformers(family, trains_vision, model_of, chats, sft, out):
    own = {"model.path": model_of(family), "data.train_files": chats, "model.train_vision": trains_vision}
    assert "runs with packed sequences" in running.run("sft", sft | FULL | plain.optim_settings() | own)
    assert_one_step_is_plain(model_of(family), out, trains_vision)


@pytest.mark.slow
@running.two_ranks
def test_under_zero_3_a_rank_without_an_image_keeps_step(model_of, chats, sft, tmp_path):
    """Each micro-batch is one row, so one has no image and one is a dummy. The last runs split their rows."""
    cases = [(family, trains, {"engine.micro_batch_size": 1}) for family in FAMILIES for trains in (False, True)]
    cases += [(family, True, {"engine.sequence_parallel_size": 2}) for family in ("qwen3_vl", "gemma3")]
    common = sft | FULL | plain.optim_settings() | layouts.sharded(tmp_path) | {"data.train_files": chats}
    jobs = [
        {"model.path": model_of(family), "model.train_vision": trains, "trainer.output_dir": tmp_path / str(number)} | more
        for number, (family, trains, more) in enumerate(cases)
    ]
    output = running.on_ranks(2, [{"command": running.arguments("sft", common | job)} for job in jobs], tmp_path)
    assert output.count("ZeRO-3, fp32, 2 x") == len(cases)
    for number, (family, trains, _) in enumerate(cases):
        assert_one_step_is_plain(model_of(family), tmp_path / str(number), trains)
