"""The log-probs of whole replies under the reference of DPO and KTO."""

import hashlib
from collections import abc
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import pyarrow.parquet as pq
import torch
from torch import Tensor

from dsrlhf.algorithms.losses import sequence_sums
from dsrlhf.config.stages import PreferenceSettings
from dsrlhf.data.fingerprint import is_intact, result_name, seal
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.data.tables import write_table
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.memory import free_memory
from dsrlhf.files import writing
from dsrlhf.models.lora import as_reference
from dsrlhf.models.policy import Policy
from dsrlhf.train.stage import Stage

_CHUNK = 2048  # sequences, which is also the most work that an interruption loses


def reply_log_probs(engine: Engine[Policy], sequences: list[Sequence]) -> Tensor:
    """[sequences], without a gradient."""

    def of_replies(batch: PackedBatch) -> Tensor:
        return sequence_sums(engine.network.log_probs(batch).log_probs, batch.loss_counts)

    return engine.infer(sequences, of_replies, per="sequence")


def log_probs_without_adapter(stage: Stage, engine: Engine[Policy], sequences: list[Sequence]) -> Tensor:
    """[sequences], where the reference is the model that trains with its adapter off, or as that started."""
    with stage.run.timed("ref"), as_reference(engine.network):
        return reply_log_probs(engine, sequences)


def stored_log_probs(settings: PreferenceSettings, stage: Stage, *sets: abc.Sequence[Sequence]) -> list[Tensor]:
    """[sequences] for each set. The reference is loaded only for those that the run folder lacks, and then unloaded."""
    source = stage.models.reference_source(settings.other_reference)
    weights = stage.run.folder.inputs["ref.model.path" if settings.other_reference else "model.path"]
    changes = [source.config_changes, source.added_tokens, source.language_model_only, source.processor_changes]
    identity = result_name(weights, changes, stage.setup.dtype, settings.quantizes("reference"))
    tables = [torch.empty(len(sequences)) for sequences in sets]
    with stage.briefly() as brief:
        engine = cache(lambda: brief.models.engine(Policy, source, role="reference"))
        for table, sequences in zip(tables, sets, strict=True):
            for start in range(0, len(sequences), _CHUNK):
                end = min(start + _CHUNK, len(sequences))
                table[start:end] = _cached(stage, identity, [sequences[index] for index in range(start, end)], engine)
                stage.run.console.say(f"Reference log-probs: {end} of {len(sequences)} replies")
        engine.cache_clear()
    free_memory()
    return tables


def _cached(stage: Stage, identity: str, sequences: list[Sequence], engine: Callable[[], Engine[Policy]]) -> Tensor:
    digest = hashlib.sha256(identity.encode())
    for tokens in sequences:
        digest.update(len(tokens).to_bytes(8) + tokens.ids.tobytes() + tokens.loss_mask.tobytes())
    world = stage.run.world
    file = stage.settings.output_dir / "reference" / f"{digest.hexdigest()[:16]}.parquet"

    def write(log_probs: Tensor) -> None:
        with writing(file):
            write_table(file, [{"log_prob": value} for value in log_probs.tolist()])
        seal(file)

    if (stored := world.on_main(partial(_read, file))) is not None:
        return torch.tensor(stored)
    log_probs = reply_log_probs(engine(), sequences)
    world.on_main(partial(write, log_probs))
    return log_probs


def _read(file: Path) -> list[float] | None:
    return [row["log_prob"] for row in pq.read_table(file).to_pylist()] if is_intact(file) else None
