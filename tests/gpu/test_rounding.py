"""A few seeds of rounding_sweep.py. Tiny random models round far less than real ones."""

import pytest
from huggingface_hub import is_offline_mode

from tests.gpu import rounding_sweep


@pytest.mark.skipif(is_offline_mode(), reason="it downloads real models")
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_each_check_passes_a_healthy_real_model_and_fails_its_planted_fault(model):
    results = rounding_sweep.sweep(model, seeds=[0], checks=rounding_sweep.CHECKS)
    assert len(results) >= 10
    assert rounding_sweep.wrong(results) == []
