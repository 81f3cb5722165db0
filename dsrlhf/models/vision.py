"""The vision tower, and how what it makes of images reaches the language model in a packed or a padded batch.

Families differ in how they cut an image up, place its tokens and let them attend. None of that is written here. The
model's own code runs on the images alone, up to the call of its language model, and what it would pass is noted: the
embeddings, positions and masks, and any features for later layers. A batch then runs as text, with those put in.
"""

import copy
import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self
from unittest.mock import patch
from weakref import WeakValueDictionary

import numpy as np
import torch
import xxhash
from accelerate import init_empty_weights
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from dsrlhf.data import images
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation
from dsrlhf.data.image_tokens import AnyIds, spans_of
from dsrlhf.data.prefixes import Places, Segments, on_device, rows_at
from dsrlhf.errors import InputError
from dsrlhf.models.attention import ImageBlocks, Window
from dsrlhf.models.fallback import Unsupported
from dsrlhf.models.multimodal import attention_implementation, decoder_of, set_attention, wrapper_of

CACHE_BYTES = 4 * 2**30  # of a frozen tower's features, in each rank's host memory
_TEXT = 2**-10  # each coordinate of a text token's embedding while the images run alone
_TOWERS: "WeakValueDictionary[str, FrozenTower]" = WeakValueDictionary()  # by a digest of their weights


@dataclass(frozen=True)
class Features:
    """What the language model gets for one image."""

    is_feature: NDArray[np.bool_]  # [tokens]; the others are ordinary tokens, such as those between its tiles
    embeddings: Tensor  # [features, width]
    deep: Mapping[str, list[Tensor]]  # by argument, [features, width] for each of some early layers
    kinds: Mapping[str, NDArray[Any]]  # by argument, [tokens]; where a token of text has 0
    # [axes, tokens + 1], from 0 and with the next token's. None where positions only count the tokens.
    positions: NDArray[np.int64] | None
    both_ways: frozenset[str]  # the types of layer in which neighbouring features all see each other

    @property
    def tensors(self) -> list[Tensor]:
        return [self.embeddings, *(layer for layers in self.deep.values() for layer in layers)]

    def on_host(self) -> Self:
        deep = {name: [layer.to("cpu", copy=True) for layer in layers] for name, layers in self.deep.items()}
        return replace(self, embeddings=self.embeddings.to("cpu", copy=True), deep=deep)


class _Noted(BaseModelOutputWithPast):
    """In place of a language model's output, with whatever further fields its family has."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _processed(chat: ChatFormat, keys: Sequence[str]) -> tuple[dict[str, Any], list[slice]]:
    """The processor's inputs for those images with a letter around each, and where their tokens are."""
    form = chat.require_images()
    before, after = chat.template.around_an_image
    text = "a" + f"{before}{form.placeholder}{after}a" * len(keys)
    inputs = dict(form.process(text, list(map(images.open_image, keys)), return_tensors="pt"))
    ids = inputs["input_ids"][0].numpy()
    spans = []
    start = 1
    for key in keys:
        own = form.expansion(key).ids
        start += int((ids[start:] == own[0]).argmax())
        if not np.array_equal(ids[start : start + len(own)], own):
            raise InputError("The model's processor gives images of one size different tokens. Use another model.")
        spans.append(slice(start, start + len(own)))
        start += len(own)
    return inputs, spans


def for_model(inputs: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking=True)

    return {name: moved(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def own_inputs(chat: ChatFormat, ids: AnyIds, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """For the model's own forward pass over one sequence, which runs the tower."""
    spans = spans_of(ids)
    inputs: dict[str, Any] = {}
    if spans:
        inputs, theirs = _processed(chat, [span.key for span in spans])
        shape = inputs["input_ids"].shape
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == shape and not value.is_floating_point():
                inputs[name] = value.new_zeros(1, len(ids))
                for span, place in zip(spans, theirs, strict=True):
                    inputs[name][0, span.start : span.end] = value[0, place]
    tokens = torch.as_tensor(chat.require_images().model_ids(ids) if spans else np.array(ids, np.int64))[None]
    mask = {"attention_mask": torch.ones_like(tokens)} if spans else {}
    return for_model(inputs | mask | {"input_ids": tokens}, device, dtype)


class Tower:
    """The part of a multimodal model that comes before its language model. This one runs in place, with a gradient."""

    def __init__(self, model: Any, chat: ChatFormat, own_attention: str, device: torch.device) -> None:
        self.chat = chat
        self.device = device
        self.images_run = 0
        self._wrapper = wrapper_of(model)
        self._own_attention = own_attention

    def features(self, keys: Sequence[str]) -> dict[str, Features]:
        """It runs once, even for no image, as the ranks must all use the same weights."""
        keys = keys or [probe_keys()[0]]
        return dict(zip(keys, self._run(keys), strict=True))

    def _run(self, keys: Sequence[str]) -> list[Features]:
        inputs, spans = _processed(self.chat, keys)
        dtype = decoder_of(self._wrapper).get_input_embeddings().weight.dtype
        with self._noting(dtype) as given:
            self._wrapper(**for_model(inputs, self.device, dtype), use_cache=False)
        self.images_run += len(keys)
        return _split(given, spans)

    @contextmanager
    def _noting(self, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
        """The language model does not run. Yields the arguments that it is given."""
        decoder = decoder_of(self._wrapper)
        given: dict[str, Any] = {}

        def note(*args: Any, **kwargs: Any) -> Any:
            if args or kwargs.get("inputs_embeds") is None:
                raise Unsupported("its language model is not given an image as embeddings")
            given.update(kwargs)
            return _Noted(last_hidden_state=kwargs["inputs_embeds"].detach())

        def embed(layer: nn.Embedding, ids: Tensor) -> Tensor:
            return torch.full((*ids.shape, layer.embedding_dim), _TEXT, dtype=dtype, device=ids.device)

        with ExitStack() as changes:
            if (attention := attention_implementation(self._wrapper)) != self._own_attention:
                set_attention(self._wrapper, self._own_attention)  # so that its masks are tensors
                changes.callback(set_attention, self._wrapper, attention)
            changes.enter_context(patch.object(decoder, "forward", note))
            for layer in decoder.modules():
                if isinstance(layer, nn.Embedding):
                    changes.enter_context(patch.object(layer, "forward", partial(embed, layer)))
            yield given


def _split(given: Mapping[str, Any], spans: list[slice]) -> list[Features]:
    """By image, from the language model's arguments for one row."""
    embeddings = given["inputs_embeds"][0]
    is_feature = (embeddings != _TEXT).any(1).cpu().numpy()
    counts = [int(is_feature[span].sum()) for span in spans]
    if not all(counts) or sum(counts) != is_feature.sum():
        raise Unsupported("its images do not take the place of their tokens' embeddings")
    by_image = embeddings[on_device(np.flatnonzero(is_feature), embeddings.device)].split(counts)
    deep = {
        name: [layer.split(counts) for layer in value]
        for name, value in given.items()
        if isinstance(value, list | tuple) and all(isinstance(one, Tensor) and len(one) == sum(counts) for one in value)
    }
    kinds = {
        name: value[0].cpu().numpy()
        for name, value in given.items()
        if isinstance(value, Tensor) and value.shape == (1, len(embeddings)) and not value.is_floating_point()
        if name != "position_ids" and not value[0, 0]  # else it is the ids or a mask, which a batch has already
    }
    positions = given.get("position_ids")
    axes = positions[:, 0].cpu().numpy() if positions is not None and positions.ndim == 3 else None
    both_ways = _seeing_ahead(given.get("attention_mask"), int(is_feature.argmax()))
    return [
        Features(
            is_feature[span],
            by_image[index],
            {name: [layer[index] for layer in layers] for name, layers in deep.items()},
            {name: values[span] for name, values in kinds.items()},
            None if axes is None else axes[:, span.start : span.stop + 1] - axes[:, span.start - 1, None] - 1,
            both_ways,
        )
        for index, span in enumerate(spans)
    ]


def _seeing_ahead(masks: Any, token: int) -> frozenset[str]:
    """The types of layer in which that token sees the next."""

    def sees_next(mask: Any) -> bool:
        if not isinstance(mask, Tensor) or mask.ndim != 4:
            return False
        return bool(mask[0, 0, token, token + 1] == (mask.dtype == torch.bool))  # else 0 is added to its score

    return frozenset(
        name for name, mask in (masks if isinstance(masks, dict) else {"": masks}).items() if sees_next(mask)
    )


class FrozenTower(Tower):
    """A whole copy on each rank, so that a rank runs it alone. Roles with equal towers share one, and its results."""

    @classmethod
    def shared(cls, model: Any, chat: ChatFormat, own_attention: str, weights: Mapping[str, Tensor]) -> "FrozenTower":
        """`weights` has those of `tower_weights`, whole and on the device."""
        wrapper = wrapper_of(model)
        vision = {name: part.to_json_string() for name, part in vars(wrapper.config).items() if "vision_config" in name}
        digest = xxhash.xxh3_128(repr([type(wrapper), vision, chat.require_images().identity]).encode())
        for name, weight in sorted(weights.items()):
            digest.update(
                name.encode() + weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            )
        digest.update(repr([chat.require_images().placeholder_ids, next(iter(weights.values())).device]).encode())
        tower = _TOWERS.get(digest.hexdigest()) or cls(model, chat, own_attention, weights)
        _TOWERS[digest.hexdigest()] = tower
        return tower

    def __init__(self, model: Any, chat: ChatFormat, own_attention: str, weights: Mapping[str, Tensor]) -> None:
        wrapper = wrapper_of(model)
        device = next(iter(weights.values())).device
        zero = torch.zeros((), dtype=model.get_input_embeddings().weight.dtype, device=device)
        with init_empty_weights(include_buffers=False):
            own = type(wrapper)(copy.deepcopy(wrapper.config)).eval()
        set_attention(own, own_attention)
        for name, empty in list(own.named_parameters(remove_duplicate=False)):
            layer, _, leaf = name.rpartition(".")
            weight = weights.get(name, zero.expand(empty.shape))  # the language model's take no memory
            setattr(own.get_submodule(layer), leaf, nn.Parameter(weight, requires_grad=False))
        for name, buffer in wrapper.named_buffers(remove_duplicate=False):
            layer, _, leaf = name.rpartition(".")
            if not name.startswith(_decoder_prefix(wrapper)):
                setattr(own.get_submodule(layer), leaf, buffer.to(device))
        super().__init__(own, chat, own_attention, device)
        self._cache: OrderedDict[str, Features] = OrderedDict()  # the least recently used first
        self._bytes = 0
        self._lock = threading.Lock()  # the sampler may have a thread of its own

    @torch.inference_mode(False)
    def features(self, keys: Sequence[str]) -> dict[str, Features]:
        """Each image runs by itself, so its features do not depend on its neighbours."""
        found = {}
        with self._lock, torch.no_grad():
            for key in keys:
                if key not in self._cache:
                    self._cache[key] = self._run([key])[0].on_host()
                    self._bytes += sum(tensor.nbytes for tensor in self._cache[key].tensors)
                self._cache.move_to_end(key)
                found[key] = self._cache[key]
            while self._bytes > CACHE_BYTES:
                self._bytes -= sum(tensor.nbytes for tensor in self._cache.popitem(last=False)[1].tensors)
        return found


def _decoder_prefix(wrapper: Any) -> str:
    decoder = decoder_of(wrapper)
    return next(f"{name}." for name, module in wrapper.named_modules() if module is decoder)


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """By their names in the model: all around the language model but what is for sound."""
    wrapper = wrapper_of(model)
    others = {wrapper, *decoder_of(model).modules()}
    of_wrapper = set(wrapper.modules()) - others
    return {name: module for name, module in model.named_modules() if module in of_wrapper and "audio" not in name}


def tower_weights(model: Any) -> dict[str, nn.Parameter]:
    """By their names in the wrapper."""
    wrapper = wrapper_of(model)
    prefix = _decoder_prefix(wrapper)
    named = wrapper.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in named if not name.startswith(prefix) and "audio" not in name}


@dataclass(frozen=True)
class ImageInputs:
    """For the tokens of one forward pass. At first those are whole sequences, end to end."""

    ids: Tensor  # [tokens], as the model knows them
    rows: Tensor  # [tokens]; of the features, or -1
    kinds: Mapping[str, Tensor]  # [tokens]
    positions: Tensor | None  # [axes, tokens]
    features: Tensor  # [features, width]
    deep: Mapping[str, list[Tensor]]
    both_ways: frozenset[str]
    runs: list[list[range]]  # for each sequence, its runs of features
    blocks: ImageBlocks | None = None

    @classmethod
    def of(cls, sequences: Sequence[AnyIds], tower: Tower) -> Self | None:
        """None if the tower has nothing to do."""
        spans = list(map(spans_of, sequences))
        by_key = tower.features(list(dict.fromkeys(span.key for own in spans for span in own)))
        if not by_key:
            return None
        every = list(by_key.values())
        firsts = dict(zip(by_key, np.cumsum([0, *(len(each.embeddings) for each in every)]), strict=False))
        like = every[0]
        rows, positions, runs = [], [], []
        kinds: dict[str, list[NDArray[Any]]] = {name: [] for name in like.kinds}
        ids = [tower.chat.require_images().model_ids(own) for own in sequences]
        for own, length in zip(spans, map(len, sequences), strict=True):
            rows.append(np.full(length, -1))
            places = np.tile(np.arange(length + 1), (1 if like.positions is None else len(like.positions), 1))
            for name, values in kinds.items():
                values.append(np.zeros(length, like.kinds[name].dtype))
            for start, end, key in own:
                image = by_key[key]
                rows[-1][start:end][image.is_feature] = firsts[key] + np.arange(len(image.embeddings))
                for name, values in kinds.items():
                    values[-1][start:end] = image.kinds[name]
                if image.positions is not None:
                    places[:, end + 1 :] += image.positions[:, -1:] - (end - start)
                    places[:, start : end + 1] = places[:, start, None] + image.positions
            positions.append(places[:, :-1])
            edges = np.flatnonzero(np.diff(rows[-1] >= 0, prepend=False, append=False))
            runs.append([range(*pair) for pair in edges.reshape(-1, 2)])

        def joined(parts: Iterable[Tensor]) -> Tensor:
            return torch.cat([part.to(tower.device, non_blocking=True) for part in parts])

        return cls(
            on_device(np.concatenate(ids), tower.device),
            on_device(np.concatenate(rows), tower.device),
            {name: joined(map(torch.from_numpy, values)) for name, values in kinds.items()},
            None if like.positions is None else on_device(np.concatenate(positions, axis=1), tower.device),
            joined(each.embeddings for each in every),
            {name: list(map(joined, zip(*(each.deep[name] for each in every), strict=True))) for name in like.deep},
            like.both_ways,
            runs,
        )

    def arranged(self, arrange: Callable[[Tensor], Tensor]) -> Self:
        """`arrange` takes a value for each token, and gives them as the model gets the tokens. Any padding is 0."""
        positions = None if self.positions is None else torch.stack(list(map(arrange, self.positions)))
        kinds = {name: arrange(values) for name, values in self.kinds.items()}
        return replace(self, ids=arrange(self.ids), rows=arrange(self.rows + 1) - 1, kinds=kinds, positions=positions)

    def padded(self, mask: Tensor) -> Self:
        """`mask` is [sequences, longest], and true for their tokens."""
        return self.arranged(lambda values: values.new_zeros(mask.shape).masked_scatter(mask, values))

    def with_blocks(self, query_places: Sequence[Places], key_places: Sequence[Places], tokens: int) -> Self:
        """For packed attention: where each sequence's tokens lie. One that is not computed has the query -1."""
        blocks = {
            int(queries[run.start]): (queries[run.start : run.stop], keys[: run.stop])
            for runs, queries, keys in zip(self.runs, query_places, key_places, strict=True)
            for run in runs
            if queries[run.start] >= 0
        }
        if not blocks:
            return replace(self, both_ways=frozenset())
        queries, keys = zip(*blocks.values(), strict=True)
        segments = Segments.in_calls(list(map(len, queries)), list(keys), tokens, self.ids.device)
        return replace(self, blocks=ImageBlocks(on_device(np.concatenate(queries), self.ids.device), segments))

    @contextmanager
    def given_to(self, model: Any) -> Iterator[None]:
        """Around its forward pass over `ids`, once those are arranged as [rows, tokens]."""
        with decoder_of(model).register_forward_pre_hook(self._put_in, with_kwargs=True):
            yield

    def _put_in(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        text = kwargs.get("inputs_embeds")
        if text is None:
            text = decoder.get_input_embeddings()(self.ids)
        is_feature = self.rows >= 0
        features = rows_at(self.features, self.rows.clamp(min=0).flatten()).view_as(text)
        given: dict[str, Any] = {"inputs_embeds": torch.where(is_feature[..., None], features.to(text.dtype), text)}
        given |= dict(self.kinds) | ({"input_ids": None} if "input_ids" in kwargs else {})
        if self.deep:
            rows = self.rows[is_feature]
            given |= {name: [rows_at(layer, rows) for layer in layers] for name, layers in self.deep.items()}
        if self.positions is not None:
            given["position_ids"] = self.positions
        if self.both_ways:
            given["attention_mask"] = self._both_ways(kwargs.get("attention_mask"))
        return args, kwargs | given

    def _both_ways(self, masks: Any) -> Any:
        by_type = masks if isinstance(masks, dict) else {"": masks}
        if not (self.blocks and all(isinstance(by_type.get(name), Window) for name in self.both_ways)):
            raise Unsupported("an image's tokens attend both ways, which takes packed sequences")
        by_type = by_type | {name: replace(by_type[name], blocks=self.blocks) for name in self.both_ways}
        return by_type if isinstance(masks, dict) else by_type[""]


def next_position(ids: AnyIds, tower: Tower) -> int:
    """Of the token that follows those."""
    spans = spans_of(ids)
    by_key = tower.features([span.key for span in spans])
    positions = ((by_key[key].positions, end - start) for start, end, key in spans)
    return len(ids) + sum(int(own[-1, -1]) - tokens for own, tokens in positions if own is not None)


@cache
def _probe_files() -> list[bytes]:
    """Two smooth patterns of different shapes. Processors that cut images into tiles give narrow ones few."""
    files = []
    for seed, size in enumerate(((192, 64), (56, 168))):
        colours = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
        stream = io.BytesIO()
        Image.fromarray(colours).resize(size).save(stream, "PNG")
        files.append(stream.getvalue())
    return files


def probe_keys() -> list[str]:
    return list(map(images.add, _probe_files()))


def probe_prompt(chat: ChatFormat, keys: Collection[str]) -> str:
    """For a start-up check."""
    content = "".join(f"Look at this:{images.marker(key)}" for key in keys) + "What do you see in it?"
    return chat.prompt(Conversation([{"role": "user", "content": content}])).text
