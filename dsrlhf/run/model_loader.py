"""Starts a stage's engines, and checks that other models can read the trained one's tokens."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from dsrlhf.config.adapter import CRITIC_START, Adapter
from dsrlhf.config.sections import OptimSettings
from dsrlhf.config.stages import StageSettings
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.frozen_base import FrozenBase
from dsrlhf.engine.loading import Kind
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError
from dsrlhf.models.network import Network
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from dsrlhf.models.token_rows import rows_of
from dsrlhf.run.checkpoint_files import checkpoint_path, saved_steps
from dsrlhf.run.console import Console
from dsrlhf.run.resolver import ModelResolver

N = TypeVar("N", bound=Network)
_IMAGE_SIZES = ((40, 30), (640, 480), (1500, 2000))  # at which two processors are compared


@dataclass(frozen=True)
class ModelLoader:
    settings: StageSettings
    setup: EngineSetup
    source: ModelSource  # model.path
    console: Console
    closing: ExitStack  # closes the engines
    resolver: ModelResolver  # for every other model that a setting names

    def reference_source(self, path: str | None) -> ModelSource:
        """The model at ref.model.path or, without one, at model.path."""
        if not path:
            return self.source
        return self.reader_of_tokens("ref.model.path", path)

    def reader_of_tokens(self, key: str, path: str) -> ModelSource:
        """Another model that is given the trained one's ids. It gets the same new tokens and context length."""
        source = self.resolver.source(key, path)
        source.apply(self.settings.model)
        self.require_same_tokens(source)
        return source

    def same_tokens(self, source: ModelSource) -> bool:
        """Whether every id that the trained model can produce means the same to this one."""
        same_vocabulary = source.chat.tokenizer.get_vocab() == self.source.chat.tokenizer.get_vocab()
        return (
            same_vocabulary and self._same_image_tokens(source) and source.embedding_rows >= self.source.embedding_rows
        )

    def _same_image_tokens(self, source: ModelSource) -> bool:
        ours, theirs = self.source.chat.images, source.chat.images
        if not (ours and self.source.has_images):
            return True
        return bool(theirs and all(ours.expansion_at(size) == theirs.expansion_at(size) for size in _IMAGE_SIZES))

    def long_enough(self, source: ModelSource) -> bool:
        longest = self.source.length_limit(self.settings.data.max_length)
        return source.length_limit(longest) == longest

    def require_same_tokens(self, source: ModelSource) -> None:
        if not self._same_image_tokens(source):
            raise InputError(f"{source} does not give an image the tokens that the policy does. Unset it.")
        if not self.same_tokens(source):
            raise InputError(f"{source} has another vocabulary than the policy, whose tokens it must read. Unset it.")
        if not self.long_enough(source):
            raise InputError(f"{source} reads {source.context_length} tokens. Lower data.max_length to that.")

    def policy(self, targets: Collection[int], optim: OptimSettings, role: str = "model") -> Engine[Policy]:
        """The model that trains. `targets` are the tokens that it is to learn to write."""
        saved = self._saved_adapter(role) if self.settings.model.lora_rank else None
        trained = saved.token_ids() if saved else []  # a branch's new data may no longer have these
        engine = self.engine(Policy, self.source, optim, role, targets={*targets, *trained})
        rows = rows_of(engine.network.model.get_input_embeddings())
        if saved and rows and (further := sorted(set(rows.ids.tolist()) - set(trained))):
            names = ", ".join(self.source.chat.tokenizer.convert_ids_to_tokens(further[:8]))
            checkpoint = self.settings.trainer.resume_from_path or saved.folder.parent
            raise InputError(
                f"The data needs the embeddings of {names} to train, and the adapter of {checkpoint} has no rows for "
                "them. To start a new run from those weights, give that checkpoint as model.path."
            )
        return engine

    def _saved_adapter(self, role: str) -> Adapter | None:
        """Of the checkpoint that the run goes on from."""
        folder = self.settings.output_dir
        for step in saved_steps(folder)[-1:]:
            with suppress(InputError):  # the loop reports a damaged checkpoint
                return Adapter.read(str(checkpoint_path(folder, step).resolve() / role))
        return None

    def engine(
        self,
        kind: Kind[N],
        source: ModelSource,
        optim: OptimSettings | None = None,
        role: str = "model",
        base: FrozenBase | None = None,
        targets: Collection[int] = (),
    ) -> Engine[N]:
        settings = self.settings
        budget = settings.token_budget(role, self.setup.world.device.type)
        size = settings.micro_batch_size(role)
        setup = self.setup.for_role(role, settings.engine)
        model = settings.model_of(role)
        if model.train_vision == "auto" and not self.source.has_images:
            model = model.model_copy(update={"train_vision": False})
        setup = replace(setup, token_budget=budget, micro_batch_size=size, model=model)
        setup = replace(setup, quantizes=settings.quantizes(role))
        engine = Engine(setup, kind, source, optim, base, targets)
        self.at_end(engine.close)
        if role == "critic":  # its checkpoints name this as their base
            engine.network.source = self.resolver.lasting(engine.network.source, settings.output_dir / CRITIC_START)
        if engine.borrowed > 0.5:
            self.console.say(f"The {role} model shares its frozen weights ({engine.borrowed:.0%} of them).")
        for note in engine.notes:
            self.console.say(note)
        return engine

    def at_end(self, close: Callable[[], None]) -> None:
        self.closing.callback(close)
