"""Where a reward model's score is read, on a GPU."""

import pytest

from tests.helpers import plain, running, tiny
from tests.helpers.losses import pair_loss


def test_a_trained_head_is_read_before_an_eos_that_is_its_pad_token(rm, files, out, tmp_path):
    tokenizer = tiny.make_tokenizer(tiny.CHATML.replace("<|im_end|>\n", "<eos>"), pad="<eos>")
    model = tiny.save_model(tmp_path / "reward", labels=1, tokenizer=tokenizer, pad_token_id=0)
    running.run("train-rm", rm | {"model.path": model, "data.val_files": files.val_pairs, "engine.dtype": "fp32"})
    wanted = pair_loss(plain.load(model, classifier=True), model)
    assert running.metrics(out)[0]["val_start/loss"] == pytest.approx(wanted, abs=1e-3)
