"""What only a device with memory of its own shows: offload frees it, and a run recovers when it is used up."""

import gc
from contextlib import contextmanager

import pytest
import torch

from tests.helpers import running, tiny

PEAK, NORM = "perf/max_memory_allocated_gb", "train/grad_norm"


@pytest.fixture
def long(sft, tmp_path):
    """A run whose activations far outweigh its model."""
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 6, "initializer_range": 0.02}
    rows = [{"messages": [tiny.user(tiny.words(180, seed)), tiny.assistant("yes")]} for seed in range(24)]
    files = {"model.path": tiny.save_model(tmp_path / "deep", **sizes)}
    return sft | files | {"data.train_files": tiny.write(tmp_path / "long.parquet", rows), "engine.fused_layers": False}


def measured(settings, out):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    output = running.run("sft", settings | {"trainer.output_dir": out})
    return running.metrics(out)[0], output


@contextmanager
def only(gib):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_offload_and_tiles_lower_the_peak_and_change_no_gradient(long, out):
    recomputed = long | {"model.gradient_checkpointing": True}
    offloaded = recomputed | {"engine.activation_offload": True}
    tiled = offloaded | {"engine.mlp_tile_tokens": 256}
    steps = [measured(settings, out / str(len(settings)))[0] for settings in (recomputed, offloaded, tiled)]
    assert steps[0][PEAK] > steps[1][PEAK] > steps[2][PEAK]
    assert [step[NORM] for step in steps] == pytest.approx([steps[0][NORM]] * 3, rel=0.02)


def test_a_run_that_fills_the_device_goes_on_with_less_at_a_time(long, out):
    keeping = long | {"model.gradient_checkpointing": False}
    roomy, _ = measured(keeping, out / "roomy")
    held = torch.cuda.memory_allocated() / 2**30
    with only(limit := held + 0.6 * (roomy[PEAK] - held)):
        tight, output = measured(keeping, out / "tight")
        planned, _ = measured(long, out / "planned")
    assert "Trying again with 4096 tokens per micro-batch" in output
    assert not running.events(out / "planned", "oom")
    assert max(tight[PEAK], planned[PEAK]) <= limit
    assert [tight[NORM], planned[NORM]] == pytest.approx([roomy[NORM]] * 2, rel=0.02)
