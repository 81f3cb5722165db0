"""On-policy distillation: a teacher's log-probs of the tokens that the student has sampled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsrlhf.config.ppo import TEACHER_KEY, PolicyTeacherSettings
from dsrlhf.connections import ask_each
from dsrlhf.data.image_tokens import has_images
from dsrlhf.data.sequence import Sequence
from dsrlhf.engine.frozen_base import FrozenBase
from dsrlhf.engine.world import World
from dsrlhf.errors import InputError
from dsrlhf.models.policy import Policy
from dsrlhf.models.saved import SavedModel
from dsrlhf.models.source import ModelSource
from dsrlhf.rl.types import Rollout
from dsrlhf.run.model_loader import ModelLoader
from dsrlhf.sampling.server import Client
from dsrlhf.sampling.vllm_server import generate_after_images

# For a token that the teacher rules out, or has no row for, as the student's embedding may be padded further.
_LOWEST_LOG_PROB = -30.0
_SERVERS_MINUS_INFINITY = -9999.0  # as JSON has none
_REQUESTS_AT_ONCE = 32  # for each rank


@dataclass(frozen=True)
class Teacher:
    read: Callable[[list[Sequence]], Tensor]  # collective. Gives their actions' log-probs
    embedding_rows: int
    settings: PolicyTeacherSettings

    def log_probs(self, rollout: Rollout) -> Tensor:
        """[actions]"""
        sequences = rollout.sequences
        rows = self.embedding_rows
        log_probs = self.read([replace(each, ids=np.where(each.ids < rows, each.ids, 0)) for each in sequences])
        is_unknown = torch.from_numpy(np.concatenate([each.ids[each.loss_mask] >= rows for each in sequences]))
        return log_probs.masked_fill(is_unknown | (log_probs <= _SERVERS_MINUS_INFINITY), _LOWEST_LOG_PROB)

    def gain(self, teacher: Tensor, student: Tensor) -> Tensor:
        """As advantages, these give in expectation the gradient of each token's reverse KL (Agarwal et al., 2024)."""
        gain = teacher - student
        if clip := self.settings.clip:
            gain = gain.clamp(-clip, clip)
        return self.settings.weight * gain


class ServedTeacher:
    """A `vllm serve`, which reads each sequence as a prompt. Each rank asks for its own share."""

    def __init__(self, settings: PolicyTeacherSettings, source: ModelSource, max_length: int, world: World) -> None:
        assert settings.url and settings.model
        self._source = source
        self._world = world
        self._command = f"vllm serve {settings.model} --max-model-len {max_length + 1}"
        self._command += " --enable-scale-out" if source.chat.images else ""
        self._client = Client(
            settings.url,
            "teacher",
            TEACHER_KEY,
            self._command,
            _REQUESTS_AT_ONCE,
            settings.timeout_seconds,
            settings.retries,
        )
        self._name = world.on_each(partial(self._served_name, settings.model, max_length))[0]

    def _served_name(self, model: str, max_length: int) -> str:
        """Refuses a server of another model, whose log-probs would pass for the teacher's."""
        with self._client.parsing_response():
            served = self._client.ask("/v1/models").json["data"]
            names = {model, model.rstrip("/"), str(Path(model).resolve())}
            for entry in served:
                if names & {entry["id"], entry.get("root")}:
                    if (entry.get("max_model_len") or max_length + 1) <= max_length:
                        raise self._client.error(f"reads only {entry['max_model_len']} tokens.")
                    return str(entry["id"])
            raise self._client.error(
                f"serves {', '.join(entry['id'] for entry in served):.200}, and not teacher.model."
            )

    def log_probs(self, sequences: list[Sequence]) -> Tensor:
        world = self._world
        rows: list[Tensor] = []

        def ask_for_share() -> None:
            mine = [sequences[index] for index in world.share(len(sequences))]
            rows.extend(ask_each(self._ask, mine, _REQUESTS_AT_ONCE))

        world.on_each(ask_for_share)
        return torch.cat(world.gather_rows(rows, torch.float32))

    def _ask(self, tokens: Sequence) -> Tensor:
        ids = tokens.ids.tolist()
        sampling = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        with self._client.parsing_response():
            if has_images(ids):
                found = generate_after_images(self._client, self._source, ids, sampling, self._name)["prompt_logprobs"]
            else:
                (choice,) = self._client.ask("/v1/completions", {"model": self._name, "prompt": ids} | sampling).json[
                    "choices"
                ]
                found = choice["prompt_logprobs"]
            return torch.tensor([float(found[at][str(ids[at])]["logprob"]) for at in np.flatnonzero(tokens.loss_mask)])


class TeacherLoader:
    def __init__(self, settings: PolicyTeacherSettings, models: ModelLoader) -> None:
        """Collective. Refuses a teacher that cannot read the student's tokens, before any weights load."""
        assert settings.model
        self._settings = settings
        self._models = models
        self._saved = SavedModel.find(settings.model, models.settings.model.trust_remote_code)
        student = models.source
        teacher = self._saved.base
        teacher.processor_changes = student.processor_changes  # it reads the student's tokens
        _require_same_vocabulary(student, teacher, settings.model)
        longest = student.length_limit(models.settings.data.max_length)
        if not models.long_enough(teacher):
            raise InputError(
                f"teacher.model={settings.model} reads {teacher.context_length} tokens. Lower data.max_length to that."
            )
        self._served = ServedTeacher(settings, teacher, longest, models.setup.world) if settings.url else None

    def load(self, base: FrozenBase, temperature: float) -> Teacher:
        """It takes from `base` the weights that they have in common."""
        settings = self._settings
        models = self._models
        rows = self._saved.base.embedding_rows
        if self._served:
            return Teacher(self._served.log_probs, rows, settings)
        source = models.resolver.source("teacher.model", self._saved.name) if self._saved.changes else self._saved.base
        source.processor_changes = models.source.processor_changes
        # Borrowing weights of another precision would change the teacher's.
        lender = base if settings.quantization == models.settings.model.quantization else None
        engine = models.engine(Policy, source, role="teacher", base=lender)
        engine.network.ban_placeholders(engine.world.device)

        def read(sequences: list[Sequence]) -> Tensor:
            return engine.infer(sequences, lambda batch: engine.network.log_probs(batch, temperature).log_probs)

        return Teacher(read, rows, settings)


def _require_same_vocabulary(student: ModelSource, teacher: ModelSource, name: str) -> None:
    """Of their tokenizers. Rows that only pad an embedding are no tokens."""
    ours, theirs = (source.chat.tokenizer.get_vocab() for source in (student, teacher))
    differing = sorted({token for token, _ in ours.items() ^ theirs.items()})
    if differing:
        token = differing[0]
        raise InputError(
            f"teacher.model={name} has another vocabulary than the student: {len(differing)} token(s) differ, such as "
            f"{token!r}, which is {theirs.get(token, 'missing')} there and {ours.get(token, 'missing')} in the "
            "student's. Choose a teacher of the same family."
        )
