"""An image as tokens: those that the model's processor gives it, and the negative ids that stand for them."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dsrlhf.data import images
from dsrlhf.errors import InputError, first_line

# Half of a key is in an image's first id, which is below -_HALF. The other half is in each of its other ids.
_HALF = 2**30
AnyIds = Sequence[int] | NDArray[np.integer]


class Span(NamedTuple):
    """Of one image's tokens."""

    start: int
    end: int
    key: str


def has_images(ids: AnyIds) -> bool:
    return bool(len(ids)) and bool((ids.min() if isinstance(ids, np.ndarray) else min(ids)) < 0)


def without_images(ids: AnyIds) -> list[int]:
    array = np.asarray(ids, np.int64)
    return list(array[array >= 0].tolist())


def is_within_an_image(ids: AnyIds, place: int) -> bool:
    """Whether a cut before that token would part an image."""
    return place < len(ids) and bool(-_HALF <= ids[place] < 0)


def spans_of(ids: AnyIds) -> list[Span]:
    array = np.asarray(ids, np.int64)
    starts = np.flatnonzero(array < -_HALF)
    others = np.append(np.flatnonzero((array < -_HALF) | (array >= 0)), len(array))
    ends = others[others.searchsorted(starts, side="right")]
    return [
        Span(int(start), int(end), f"{(array[start] + 2 * _HALF) * _HALF - 1 - array[end - 1]:015x}")
        for start, end in zip(starts, ends, strict=True)
    ]


def _ids_of(key: str, count: int) -> list[int]:
    high, low = divmod(int(key, 16), _HALF)
    return [high - 2 * _HALF, *[-1 - low] * (count - 1)]


class Expansion(NamedTuple):
    """What a processor puts in the place of one image's placeholder."""

    before: str  # ordinary text, which may merge with its neighbour into one token
    ids: tuple[int, ...]  # from its first special token to its last
    after: str


class ImageFormat:
    """A model's processor."""

    def __init__(self, processor: Any, placeholder_ids: Collection[int], identity: str) -> None:
        """`placeholder_ids` are those that the config names, and `identity` has all the processor's settings."""
        self._processor = processor
        self._tokenizer = tokenizer = processor.tokenizer
        self.identity = identity
        self.placeholder = str(processor.image_token)  # what a chat template prints
        self._placeholder_id = tokenizer.convert_tokens_to_ids(self.placeholder)
        # They mean something only beside the features of an image, a video or a sound.
        self.placeholder_ids = sorted({self._placeholder_id, *placeholder_ids})
        spellings = filter(
            None, tokenizer.convert_ids_to_tokens([i for i in self.placeholder_ids if i < len(tokenizer)])
        )
        self.spelled = re.compile("|".join(map(re.escape, spellings)))
        self.expansion_at = lru_cache(maxsize=2**12)(self._expand)

    def process(self, text: str, pictures: list[Image.Image], **options: Any) -> Any:
        """`text` has a placeholder for each."""
        try:
            return self._processor(text=[text], images=[pictures], add_special_tokens=False, **options)
        except Exception as error:  # such as for a shape that it does not take
            sizes = ", ".join(f"{picture.width} x {picture.height}" for picture in pictures[:4])
            raise InputError(f"the model's processor fails on an image of {sizes}: {first_line(error)}") from None

    def expansion(self, key: str) -> Expansion:
        return self.expansion_at(images.size_of(key))

    def _expand(self, size: tuple[int, int]) -> Expansion:
        """An image's size decides. The tower checks that against each image's own tokens."""
        processed = self.process(self.placeholder, [Image.new("RGB", size, "gray")], return_tensors="pt")
        ids = processed["input_ids"][0].tolist()
        added = self._tokenizer.added_tokens_decoder
        special = [place for place, token in enumerate(ids) if token in added and added[token].content.strip()]
        if len(special) < 2:
            raise InputError("the model's processor does not give an image tokens of its own. Use another model.")
        before, after = (self._tokenizer.decode(part) for part in (ids[: special[0]], ids[special[-1] + 1 :]))
        return Expansion(before, tuple(ids[special[0] : special[-1] + 1]), after)

    def with_placeholders(self, text: str) -> str:
        """For the tokenizer: each marker as one placeholder, between the ordinary text of its expansion."""

        def placeholder(marker: re.Match[str]) -> str:
            before, _, after = self.expansion(marker[1])
            return before + self.placeholder + after

        return images.MARKER.sub(placeholder, text)

    def expanded(self, ids: list[int], keys: list[str]) -> list[int]:
        """From the ids of such a text."""
        if ids.count(self._placeholder_id) != len(keys):
            raise InputError(f"the tokenizer does not keep {self.placeholder} as one token. Use the model's own.")
        waiting = iter(keys)
        expanded: list[int] = []
        for token in ids:
            if token == self._placeholder_id:
                key = next(waiting)
                expanded += _ids_of(key, len(self.expansion(key).ids))
            else:
                expanded.append(token)
        return expanded

    def model_ids(self, ids: AnyIds) -> NDArray[np.int64]:
        """With each image's tokens as the processor gives them."""
        own = np.array(ids, np.int64)
        for start, end, key in spans_of(ids):
            tokens = self.expansion(key).ids
            if len(tokens) != end - start:
                raise InputError(
                    f"It gives an image {len(tokens)} tokens, and the model whose tokens it must read {end - start}. "
                    "Use models with one processor."
                )
            own[start:end] = tokens
        return own

    def unexpanded(self, ids: AnyIds) -> list[int]:
        """With one placeholder for each image, for a program that expands it again."""
        spans = spans_of(ids)
        expansions = [self.expansion(span.key) for span in spans]
        result: list[int] = []
        starts = [0, *(span.end for span in spans)]
        for index, (start, end) in enumerate(zip(starts, [*(span.start for span in spans), len(ids)], strict=True)):
            text = [int(token) for token in ids[start:end]]
            if index and (after := expansions[index - 1].after):
                text = self._without(text, after, at_end=False)
            if index < len(spans) and (before := expansions[index].before):
                text = self._without(text, before, at_end=True)
            result += [*text, self._placeholder_id] if index < len(spans) else text
        return result

    def _without(self, ids: list[int], text: str, at_end: bool) -> list[int]:
        """Only the tokens that spell that text are made anew, as others may have been sampled."""
        for count in range(1, len(ids) + 1):
            spelled = self._tokenizer.decode(ids[-count:] if at_end else ids[:count])
            if len(spelled) >= len(text):
                rest = spelled.removesuffix(text) if at_end else spelled.removeprefix(text)
                anew: list[int] = self._tokenizer.encode(rest, add_special_tokens=False)
                return ids[:-count] + anew if at_end else anew + ids[count:]
        return ids
