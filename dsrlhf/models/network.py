"""What the policy and the scalar models share: a transformers model that is run on packed batches."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from dsrlhf.data.prefixes import rows_at
from dsrlhf.data.sequence import PackedBatch
from dsrlhf.models.attention import PACKED, packed_inputs
from dsrlhf.models.experts import RouterLoss
from dsrlhf.models.fallback import Unsupported
from dsrlhf.models.lora_linear import FixedAdapter
from dsrlhf.models.mixers import SeparateLayers, boundary_arguments
from dsrlhf.models.multimodal import (
    attention_implementation,
    decoder_of,
    holds,
    is_multimodal,
    models_of_text,
    set_attention,
)
from dsrlhf.models.quantization import unpacked_shape
from dsrlhf.models.routing import OWN_CHOICE, RoutingReplay
from dsrlhf.models.sequence_parallel import SequenceGroup
from dsrlhf.models.source import ModelSource
from dsrlhf.models.vision import ImageInputs, Tower, tower_modules

Part = slice | Tensor  # some of the positions that were asked for
# Takes [positions, width], and which part those are. Returns [..., positions].
Head = Callable[[Tensor, Part], Tensor]


class ForwardPath(Enum):
    """Ways to run a model, fastest first. The start-up check picks the first that matches the model's own forward."""

    PACKED = "packed sequences"
    PADDED = "padded batches"
    OWN = "its own forward pass on padded batches"


class Network:
    def __init__(self, source: ModelSource, model: Any, head: nn.Linear | None) -> None:
        self.source = source
        self.model = model
        self.backbone = backbone_of(model)  # the start-up check may settle on a multimodal model's decoder
        self.head = head  # the layer from hidden states to outputs; None where that is more than one linear layer
        self.blocks = find_blocks(model)
        self.own_attention = attention_implementation(model)
        self.path = ForwardPath.OWN
        self.tells_boundaries = False  # to layers whose kernels keep packed sequences apart
        self.separate_layers: SeparateLayers | None = None  # those that cannot
        self.is_causal = True
        self.is_fused = False  # its norms, rotary positions and gated MLPs
        self.heads_to_train: list[str] = []  # modules that LoRA leaves trainable
        self.lora: Any = None  # peft's config, once adapters are added
        # By layer, the adapter that training began with, where that is the reference.
        self.starting_adapter: dict[nn.Module, FixedAdapter] = {}
        self.sequence_group: SequenceGroup | None = None
        self.router_loss: RouterLoss | None = None
        self.replay: RoutingReplay | None = None  # for sequences that have a routing
        self.trains_vision = False
        self.tower: Tower | None = None  # from the first image on
        # Some models hand this argument on without naming it. A recomputed block would add to a cache twice.
        parts = (model, self.backbone, *(models_of_text(model) if is_multimodal(model.config) else ()))
        takes_cache = any("use_cache" in inspect.signature(part.forward).parameters for part in parts)
        self._no_cache = {"use_cache": False} if takes_cache else {}

    def use(self, path: ForwardPath) -> None:
        set_attention(self.model, PACKED if path is ForwardPath.PACKED else self.own_attention)
        self.path = path
        if self.separate_layers:
            self.separate_layers.lay_out(None)

    def freeze_other_modalities(self) -> None:
        if not is_multimodal(self.model.config):
            return
        heads = [part.get_output_embeddings() for part in models_of_text(self.model)]
        heads += map(self.model.get_submodule, self.heads_to_train)
        heads += tower_modules(self.model).values() if self.trains_vision else ()
        of_text = {weight for part in (decoder_of(self.model), *filter(None, heads)) for weight in part.parameters()}
        for weight in set(self.model.parameters()) - of_text:
            weight.requires_grad_(False)

    @property
    def shares_prefixes(self) -> bool:
        """Kernels that are told the boundaries need whole sequences, and so does a routers' loss over slices."""
        needs_whole = self.tells_boundaries or (self.sequence_group and self.router_loss)
        return self.path is ForwardPath.PACKED and not needs_whole

    def as_computed(self, batch: PackedBatch) -> PackedBatch:
        return batch if self.shares_prefixes else replace(batch, shared=None)

    def hidden_states(self, batch: PackedBatch) -> Tensor:
        """[distinct tokens, width], or in a sequence group this rank's slice of that."""
        batch = self.as_computed(batch)
        shared = batch.shared
        group = self.sequence_group
        router_loss = self.router_loss if self.router_loss and self.router_loss.terms is not None else None
        options: dict[str, Any] = self._no_cache | ({"output_router_logits": True} if router_loss else {})
        is_real: Tensor | slice = slice(None)  # of the tokens that the backbone computes
        images = ImageInputs.of([tokens.ids for tokens in batch.sequences], self.tower) if self.tower else None
        forced = self.replay.table_of(batch) if self.replay else None
        if self.path is ForwardPath.PACKED:
            if self.tells_boundaries:
                options |= boundary_arguments(batch)
            if self.separate_layers:
                self.separate_layers.lay_out(batch)

            def computed(row: Tensor) -> Tensor:
                row = shared.distinct(row) if shared else row
                return (group.my_slice(row) if group else row)[None]

            if images and images.both_ways:
                places = shared.sources.cpu().numpy() if shared else np.arange(len(batch.input_ids))
                by_sequence = np.split(places, np.cumsum(batch.lengths)[:-1])
                images = images.with_blocks(by_sequence, by_sequence, len(places))
            images = images and images.arranged(computed)
            inputs = packed_inputs(images.ids if images else computed(batch.input_ids), computed(batch.position_ids))
            inputs |= {"packed_batch": batch, "sequence_group": group}
            forced = None if forced is None else computed(forced)[0]
        else:
            ids, mask = batch.padded(self.pad_id)
            images = images and images.padded(mask)
            inputs = {"input_ids": images.ids if images else ids, "attention_mask": mask.long()}
            is_real = mask.flatten()
            if forced is not None:
                padded = forced.new_full((len(is_real), *forced.shape[1:]), OWN_CHOICE)
                forced = padded.masked_scatter(is_real[:, None, None], forced)
        if self.replay:
            self.replay.forced = forced
        with images.given_to(self.model) if images else nullcontext():
            output = self.backbone(**inputs, **options)
        if router_loss and getattr(output, "router_logits", None):
            logits = [of_layer.flatten(0, -2)[is_real] for of_layer in output.router_logits]
            router_loss.record(list(map(shared.whole, logits)) if shared else logits, batch, group)
        return output[0].flatten(0, 1)[is_real]

    def read(self, hidden: Tensor, batch: PackedBatch, positions: Tensor, head: Head) -> Tensor:
        """A head's outputs at positions of the batch's row, from what `hidden_states` gave."""
        assert self.head is not None
        hidden = hidden.to(self.head.weight.dtype)  # Mamba's are fp32 in a bf16 model
        if shared := self.as_computed(batch).shared:
            positions = shared.sources[positions]
        if self.sequence_group:
            return self.sequence_group.read(hidden, positions, head)
        return head(rows_at(hidden, positions), slice(None))

    def routing_mismatch(self, batch: PackedBatch) -> Tensor:
        """[loss tokens], after a replay: the share of mixtures whose router would have chosen other experts."""
        assert self.replay
        counts = self.replay.overruled
        if self.path is not ForwardPath.PACKED:
            counts = counts[batch.padded(self.pad_id)[1].flatten()]
        found = self.read(counts[:, None], batch, batch.loss_positions, lambda rows, _: rows.T.float())
        return found[0] / len(self.replay.form.mixtures)

    def own_logits(self, batch: PackedBatch) -> Tensor:
        """What the model's own forward returns for the right-padded batch."""
        ids, mask = batch.padded(self.pad_id)
        output = self.model(input_ids=ids, attention_mask=mask.long(), **self.more_inputs(ids), **self._no_cache)
        logits = getattr(output, "logits", None)
        if not isinstance(logits, Tensor) or logits.shape[:-1] not in (ids.shape, ids.shape[:1]):
            raise Unsupported("it returns no logits for each token or sequence")
        return logits

    def more_inputs(self, ids: Tensor) -> dict[str, Tensor]:
        return {}

    @property
    def pad_id(self) -> int:
        return max(getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0, 0)

    def outputs(self, batch: PackedBatch) -> Tensor:
        """The numbers that training depends on, by the current path, for the start-up check."""
        raise NotImplementedError

    def outputs_from(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        """The same, from given hidden states."""
        raise NotImplementedError


def count_weights(parameters: Iterable[Tensor]) -> int:
    return sum(unpacked_shape(parameter).numel() for parameter in parameters)


def backbone_of(model: Any) -> Any:
    """The model without its head. Some misname it, and `base_model` is then the whole model."""
    backbone = model.base_model
    head = model.get_output_embeddings()
    if backbone is model or (head is not None and holds(backbone, head)):
        return decoder_of(model)
    return backbone


def find_blocks(model: Any) -> dict[str, nn.Module]:
    """The language model's layers, by name: those that transformers marks as such, or else the members of lists."""
    of_text = set((decoder_of(model) if is_multimodal(model.config) else model).modules())
    modules = {name: module for name, module in model.named_modules() if module in of_text}
    blocks: dict[str, nn.Module] = {
        name: module for name, module in modules.items() if isinstance(module, GradientCheckpointingLayer)
    }
    if not blocks:
        for name, module in modules.items():
            if isinstance(module, nn.ModuleList):
                blocks |= {f"{name}.{index}": member for index, member in enumerate(module)}
    prefixes = tuple(f"{name}." for name in blocks)
    return {name: block for name, block in blocks.items() if not name.startswith(prefixes)}
