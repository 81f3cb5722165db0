"""What a command did on a GPU, real or simulated: the paths that it took, and its waits for the device."""

import io
import json
import os
import warnings
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest
import torch

from dsrlhf.cli.main import main
from tests import simulated_gpu

FASTEST_MODEL = "runs with packed sequences, flash attention, fused layers.\n"
FASTEST_SAMPLER = "decodes in a CUDA graph with flash attention.\n"
WAIT = "called a synchronizing CUDA operation"

simulated_only = pytest.mark.skipif(not simulated_gpu.IS_ON, reason="needs the simulated GPU")


@contextmanager
def recording(folder):
    """Writes this rank's output, warnings and waits for the device, and the simulated device's counts."""
    before = simulated_gpu.calls.copy()
    with redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", DeprecationWarning)  # as Python does outside pytest
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", WAIT)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    record = {
        "output": output.getvalue(),
        "warnings": [str(each.message) for each in caught if WAIT not in str(each.message)],
        "waits": Counter(f"{each.filename}:{each.lineno}" for each in caught if WAIT in str(each.message)),
        "calls": simulated_gpu.calls - before,
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(record))


def record_of(folder, rank=0):
    return json.loads(Path(folder, f"{rank}.json").read_text())


def assert_fastest_paths(folder, ranks, sampler=None):
    """By rank 0's words and, where the device counts, by what each rank ran. Returns the output."""
    records = [record_of(folder, rank) for rank in range(ranks)]
    output = records[0]["output"]
    assert output.count(" runs with ") == output.count(FASTEST_MODEL) > 0, output
    assert sampler in output if sampler else " decodes " not in output, output
    for record in records:
        assert record["warnings"] == []
        if simulated_gpu.IS_ON:
            expected = {"flash", "compiled"} | ({"graph replay"} if sampler == FASTEST_SAMPLER else set())
            assert record["calls"].keys() - {"collective"} == expected
    return output


def print_timeouts_after(words):
    """Of each process group, once that command has run."""
    main(words, standalone_mode=False)
    for group in torch.distributed.distributed_c10d._world.pg_map:
        print(f"timeout {group._get_backend(torch.device('cuda')).options._timeout};", flush=True)
