"""The start-up check: run a few tokens through the model's own forward, and use the fastest path that agrees."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dsrlhf.data.image_tokens import spans_of
from dsrlhf.data.images import MARKER, open_image
from dsrlhf.data.sequence import PackedBatch, Routing, Sequence
from dsrlhf.errors import InputError
from dsrlhf.models.experts import RouterLoss, recording
from dsrlhf.models.fallback import Expected, Unsupported, last_bits_changed, random_ids
from dsrlhf.models.fused_layers import FusedLayers
from dsrlhf.models.mixers import SeparateLayers
from dsrlhf.models.multimodal import decoder_of, is_multimodal
from dsrlhf.models.network import ForwardPath, Network
from dsrlhf.models.policy import Policy
from dsrlhf.models.quantization import expert_weights, stored_parameters, unpacked_shape
from dsrlhf.models.routing import RoutingForm, RoutingReplay, mixtures_in, watching
from dsrlhf.models.sequence_parallel import SequenceGroup
from dsrlhf.models.vision import for_model, probe_keys, probe_prompt

# `fallback.why_not` on every rank, with the model's weights available.
WhyNot = Callable[[Callable[[], object]], str | None]

# The test sequences: a whole one, a prefix of it, one whose embeddings are replaced by NaN, and some more, since a
# scorer has only one output for each.
_WHOLE, _PREFIX, _POISONED = 0, 1, 2
_LENGTHS = (16, 9, 5, 3, 4, 6, 7, 8)
_ALL = range(len(_LENGTHS))


def choose_path(
    network: Network, why_not: WhyNot, device: torch.device, dtype: torch.dtype, gathers_each_layer: bool = False
) -> dict[ForwardPath, str]:
    """Sets `network.path`, and returns why each faster path failed."""
    check = _PathCheck(network, device, dtype)
    network.use(ForwardPath.OWN)
    if reason := why_not(check.record_own_forward):
        fix = "Use a text model" + (", or try engine.dtype=fp32" if dtype != torch.float32 else "")
        raise InputError(f"{network.source} cannot run on token ids alone: {reason}. {fix}.")
    reason = why_not(check.is_causal)
    network.is_causal = reason is None
    if reason and isinstance(network, Policy):
        raise InputError(f"{network.source} lets a token see later ones, so it cannot learn to predict them: {reason}.")

    faster = (ForwardPath.PACKED, ForwardPath.PADDED)
    failures: dict[ForwardPath, str] = {}
    if reason := why_not(check.head_agrees):
        failures = dict.fromkeys(faster, reason)
    else:
        own = network.backbone
        backbones = dict.fromkeys([own, decoder_of(network.model)] if is_multimodal(network.model.config) else [own])
        for path in faster:
            for backbone in backbones:
                network.use(path)
                network.backbone = backbone
                reason = why_not(check.backbone_agrees)
                if reason and path is ForwardPath.PACKED:
                    reason = _keep_mixers_apart(network, check, why_not, gathers_each_layer, reason)
                if not reason:
                    return failures
            failures[path] = str(reason)
        network.backbone = own
    network.use(ForwardPath.OWN)
    if reason := why_not(check.padding_is_harmless):
        raise InputError(f"{network.source} cannot be batched: {reason}.")
    return failures


def _keep_mixers_apart(
    network: Network, check: "_PathCheck", why_not: WhyNot, one_call: bool, failure: str
) -> str | None:
    """Tries to stop layers from leaking state between packed sequences. Returns why packing still fails."""
    layers = network.separate_layers or SeparateLayers(network.blocks, one_call)
    spreading: list[type] = []

    def find_a_new_leak() -> None:
        spreading[:] = [kind for kind in check.leaking_layers(layers)[:1] if kind not in layers.kinds]
        if not spreading:
            raise Unsupported("no layer leaks")

    if not layers.kinds and why_not(find_a_new_leak):
        return failure
    network.tells_boundaries = not layers.kinds
    if network.tells_boundaries and not why_not(check.backbone_agrees):
        return None
    network.tells_boundaries = False
    network.separate_layers = layers
    while not why_not(find_a_new_leak):
        layers.add(spreading[0])
    return why_not(check.backbone_agrees)


def fuse_layers(
    network: Network, layers: FusedLayers, why_not: WhyNot, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Turn the fused layers on, or return why they stay off."""
    if network.path is ForwardPath.OWN:
        return "it needs its own forward pass"
    if reason := why_not(layers.require_compiled):
        return reason
    batch = _PathCheck(network, device, dtype).batch(*_ALL)
    states = partial(network.hidden_states, batch)
    expected: list[Expected] = []
    if reason := why_not(lambda: expected.append(Expected.of(states, network.model, dtype))):
        return reason
    layers.install()
    reason = why_not(lambda: expected[0].require(states(), "with fused ones, its hidden states"))
    network.is_fused = reason is None
    if reason:
        layers.remove()
    return reason


def split_sequences(
    network: Network, group: SequenceGroup, why_not: WhyNot, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Turn sequence parallelism on, or return why the model does not support it."""
    heads = getattr(network.model.config.get_text_config(), "num_attention_heads", 1)
    if network.path is not ForwardPath.PACKED:
        return "it does not support packed sequences"
    if network.tells_boundaries or network.separate_layers:
        return "some of its layers carry a state from token to token"
    if heads % group.size:
        return f"{group.size} ranks cannot share its {heads} attention heads"
    check = _PathCheck(network, device, dtype)
    expected: list[Expected] = []
    if reason := why_not(lambda: expected.append(check.expected_outputs())):
        return reason
    network.sequence_group = group
    reason = why_not(lambda: expected[0].require(check.outputs(*_ALL), "when a sequence is split, its outputs"))
    if reason:
        network.sequence_group = None
    return reason


def check_images(network: Network, why_not: WhyNot, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why its tower and its path do not give what the processor and the model's own forward do for two images."""
    if network.path is ForwardPath.OWN:
        return "it needs its own forward pass"
    chat = network.source.chat
    keys = probe_keys()
    text = probe_prompt(chat, keys)
    ids = chat.encoder.encode(text)
    form = chat.require_images()
    processed = form.process(
        MARKER.sub(lambda _: form.placeholder, text), list(map(open_image, keys)), return_tensors="pt"
    )
    if processed["input_ids"][0].tolist() != form.model_ids(ids).tolist():
        return "its processor's tokens for an image depend on the text around it"
    expected: list[Expected] = []

    def own_states() -> Tensor:
        states: list[Tensor] = []
        with decoder_of(network.model).register_forward_hook(lambda _, __, output: states.append(output[0][0])):
            network.model(**for_model(processed, device, dtype), use_cache=False)
        return states[-1]

    path = network.path
    network.use(ForwardPath.OWN)
    reason = why_not(lambda: expected.append(Expected.of(own_states, network.model, dtype)))
    network.use(path)

    # After a neighbour without an image, and one from which it borrows its first image.
    first, second = spans_of(ids)
    sequences = [Sequence.of(part) for part in (random_ids(network.source, 5), ids[: first.end + 1], ids)]
    batch = PackedBatch.pack(sequences, [0, 1, 2], device)

    def agrees() -> None:
        hidden = network.hidden_states(batch)
        if group := network.sequence_group:
            hidden = group.read(
                hidden, torch.arange(len(hidden) * group.size, device=device), lambda states, _: states.T
            ).T
        shared = network.as_computed(batch).shared
        hidden = shared.whole(hidden) if shared else hidden[: len(batch.input_ids)]
        parts = [first.end, second.end - first.end, len(ids) - second.end]
        expected[0].require(hidden[-len(ids) :], "with images, its hidden states", parts)

    return reason or why_not(agrees)


def repeats_a_block(network: Network, why_not: WhyNot, device: torch.device) -> bool:
    batch = _three_tokens(device)
    calls: Counter[nn.Module] = Counter()

    def count_calls() -> None:
        with ExitStack() as hooks:
            for block in network.blocks.values():
                hooks.enter_context(block.register_forward_pre_hook(lambda module, _: calls.update([module])))
            network.outputs(batch)

    return not why_not(count_calls) and max(calls.values(), default=0) > 1


def add_router_loss(network: Network, loss: RouterLoss, why_not: WhyNot, device: torch.device) -> str | None:
    """Set `network.router_loss`, or return why the model trains without it."""
    batch = _three_tokens(device)

    def record_once() -> None:
        with recording(loss) as terms:
            network.outputs(batch)
        if len(terms) != 1:
            raise Unsupported("it does not report its routers' logits")

    network.router_loss = loss
    reason = why_not(record_once)
    if reason:
        network.router_loss = None
    return reason


def add_replay(network: Network, why_not: WhyNot, device: torch.device, dtype: torch.dtype) -> str | None:
    """Set `network.replay`, or return why the model's experts cannot be chosen for it."""
    mixtures = mixtures_in(network.blocks)
    if not mixtures:
        return "it has no experts in transformers' fused form"
    if network.path is ForwardPath.OWN:
        return "it needs its own forward pass"
    ids = random_ids(network.source, _LENGTHS[_WHOLE])
    alone = Sequence.of(ids, [True] * len(ids))

    def routed(routing: Routing | None) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, and the experts and their weights as they would stand in a `Routing`."""
        with watching(mixtures) as calls:
            outputs = network.outputs(PackedBatch.pack([replace(alone, routing=routing)], [0], device))
        if len(calls) != len(mixtures) or len({experts.shape for experts, _ in calls}) > 1:
            raise Unsupported("its mixtures do not each route every token once, and to as many experts")
        experts, weights = (torch.stack(parts, 1)[:-1].cpu() for parts in zip(*calls, strict=True))
        return outputs, experts.sort().values, weights

    def replays() -> None:
        expected = Expected.of(lambda: routed(None)[0], network.model, dtype, are_log_probs=True)
        own = routed(None)[1]
        fused = stored_parameters(mixtures[0].experts)[expert_weights(mixtures[0].experts)[0]]
        count = unpacked_shape(fused)[0]
        form = RoutingForm(tuple(mixture.block for mixture in mixtures), len(network.blocks), count, own.shape[2])
        network.replay = RoutingReplay(mixtures, form)
        same = routed(own.numpy())[0]
        others = ((own + max(1, count // 2)) % count).sort().values  # in other groups, where experts have any
        _, experts, weights = routed(others.numpy())
        if not experts.equal(others) or not weights.isfinite().all() or not weights.all():
            raise Unsupported("its routers do not choose by a top-k over all experts")
        expected.require(same, "with its own choice of experts replayed, its outputs")

    group, network.sequence_group = network.sequence_group, None  # each rank takes the whole sequence
    reason = why_not(replays)
    network.sequence_group = group
    if network.replay:
        network.replay.forced = None
    if reason:
        network.replay = None
    return reason


def _three_tokens(device: torch.device) -> PackedBatch:
    return PackedBatch.pack([Sequence.of([0, 0, 0], [False, True, True])], [0], device)


class _PathCheck:
    """A test raises `Unsupported` if it fails."""

    # Of the model's own forward, on the whole sequence and then on its prefix.
    own_outputs: Expected
    own_hidden: Expected | None  # what it fed its head, if that is one linear layer

    def __init__(self, network: Network, device: torch.device, dtype: torch.dtype) -> None:
        self.network = network
        self.device = device
        self.dtype = dtype
        self.is_policy = isinstance(network, Policy)
        ids = random_ids(network.source, sum(_LENGTHS), excluded=[network.pad_id])
        parts = [ids[start:end] for start, end in pairwise([0, *accumulate(_LENGTHS)])]
        parts[_PREFIX] = ids[: _LENGTHS[_PREFIX]]
        # Some classifiers look for the end-of-sequence token to pool at.
        ending = [] if self.is_policy or network.head else network.source.chat.closing_ids
        self.sequences = [Sequence.of(part + ending, [True] * len(part + ending)) for part in parts]

    def batch(self, *indices: int) -> PackedBatch:
        return PackedBatch.pack(self.sequences, list(indices), self.device)

    def outputs(self, *indices: int) -> Tensor:
        return self.network.outputs(self.batch(*indices))

    def expected_outputs(self) -> Expected:
        return Expected.of(partial(self.outputs, *_ALL), self.network.model, self.dtype, self.is_policy)

    def record_own_forward(self) -> None:
        outputs, hidden = self._own_forward(_WHOLE, _PREFIX)
        noisy_outputs = noisy_hidden = None
        if self.dtype != torch.float32:
            with last_bits_changed(self.network.model):
                noisy_outputs, noisy_hidden = self._own_forward(_WHOLE, _PREFIX)
        self.own_outputs = Expected(outputs, noisy_outputs, self.is_policy)
        self.own_hidden = None if hidden is None else Expected(hidden, noisy_hidden)

    def _own_forward(self, *indices: int) -> tuple[Tensor, Tensor | None]:
        fed: list[Tensor] = []
        with ExitStack() as hooks:
            if head := self.network.head:
                hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0])))
            outputs = torch.cat([self.outputs(index) for index in indices])
        if not outputs.isfinite().all():
            raise InputError(f"{self.network.source} gives outputs that are not finite. Check its weights.")
        states = [each.flatten(0, -2) for each in fed]
        is_by_token = list(map(len, states)) == [_LENGTHS[index] for index in indices]
        return outputs, torch.cat(states) if is_by_token else None

    def is_causal(self) -> None:
        if not (self.own_hidden or self.is_policy):
            raise Unsupported("it has no output for each token")
        own = self.own_hidden or self.own_outputs
        count = _LENGTHS[_PREFIX] - (self.own_hidden is None)  # the first token has no log-prob
        # The whole sequence's first rows, and the prefix's.
        first = Expected(own.values[:count], None if own.noisy is None else own.noisy[:count], own.are_log_probs)
        first.require(own.values[-count:], "with and without them, its outputs")

    def head_agrees(self) -> None:
        """The model's own forward is given its logits in fp32, so that whatever it does to them adds no rounding."""
        head = self.network.head
        if head is None or self.own_hidden is None:
            raise Unsupported("its head is not one linear layer over its hidden states")
        with head.register_forward_hook(lambda _module, _inputs, logits: logits.float()):
            own, hidden = self._own_forward(_WHOLE)
        assert hidden is not None
        expected = Expected(own, None if self.dtype == torch.float32 else own, self.is_policy)
        expected.require(
            self.network.outputs_from(hidden, self.batch(_WHOLE)), "its outputs and its last linear layer's"
        )

    def backbone_agrees(self) -> None:
        """A neighbour made of NaNs exposes any leak between sequences, however far below rounding error it is."""
        assert self.own_hidden
        hidden = self._poisoned_states(self.batch(_POISONED, _WHOLE, _PREFIX))[_LENGTHS[_POISONED] :]
        if hidden.isnan().any():
            raise Unsupported("one sequence affects its neighbours")
        self.own_hidden.require(hidden, "its hidden states", _LENGTHS[:_POISONED])

    def leaking_layers(self, layers: SeparateLayers) -> list[type]:
        batch = self.batch(_POISONED, _WHOLE)
        with layers.watching(len(batch.input_ids), _LENGTHS[_POISONED]) as spreading:
            self._poisoned_states(batch)
        return spreading

    def _poisoned_states(self, batch: PackedBatch) -> Tensor:
        def poison(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
            embeddings = embeddings.clone()
            embeddings[0, : _LENGTHS[_POISONED]] = torch.nan
            return embeddings

        with self.network.model.get_input_embeddings().register_forward_hook(poison):
            hidden = self.network.hidden_states(batch)
        shared = self.network.as_computed(batch).shared
        return shared.whole(hidden) if shared else hidden

    def padding_is_harmless(self) -> None:
        alone = torch.cat([self.outputs(index) for index in _ALL])
        self.expected_outputs().require(alone, "its outputs in a padded batch and alone")
