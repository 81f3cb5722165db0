"""Images through each family's packed path, against its processor and its own forward pass in plain transformers."""

from functools import cache

import pytest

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


@pytest.mark.parametrize("trains_vision", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_packed_loss_and_gradient_are_plain_transformers(family, trains_vision, model_of, chats, sft, out):
    own = {"model.path": model_of(family), "data.train_files": chats, "model.train_vision": trains_vision}
    assert "runs with packed sequences" in running.run("sft", sft | FULL | plain.optim_settings() | own)
    pictures.assert_one_step_is_plain(model_of(family), out, trains_vision)


@pytest.mark.slow
@running.two_ranks
def test_under_zero_3_a_rank_without_an_image_keeps_step(model_of, chats, sft, tmp_path):
    """Each micro-batch is one row, so one has no image and one is a dummy. The last runs split their rows."""
    cases = [(family, trains, {"engine.micro_batch_size": 1}) for family in FAMILIES for trains in (False, True)]
    cases += [(family, True, {"engine.sequence_parallel_size": 2}) for family in ("qwen3_vl", "gemma3")]
    common = sft | FULL | plain.optim_settings() | layouts.sharded(tmp_path) | {"data.train_files": chats}
    jobs = [
        {"model.path": model_of(family), "model.train_vision": trains, "trainer.output_dir": tmp_path / str(number)}
        | more
        for number, (family, trains, more) in enumerate(cases)
    ]
    output = running.on_ranks(2, [{"command": running.arguments("sft", common | job)} for job in jobs], tmp_path)
    assert output.count("ZeRO-3, fp32, 2 x") == len(cases)
    for number, (family, trains, _) in enumerate(cases):
        pictures.assert_one_step_is_plain(model_of(family), tmp_path / str(number), trains)
