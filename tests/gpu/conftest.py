"""These tests run on a real GPU (`make test-gpu`) and on the simulated one (`make test-simulated`)."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, real or simulated")


@pytest.fixture
def sft(sft):
    """With a GPU's default precision."""
    return {key: value for key, value in sft.items() if key != "engine.dtype"}


@pytest.fixture
def ppo(ppo):
    return ppo | {"rollout.name": "builtin"}
