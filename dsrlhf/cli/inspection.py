"""The data as a stage would tokenise it, for `dsrlhf data inspect` and `dsrlhf plan`."""

from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from statistics import fmean
from typing import NamedTuple

import numpy as np

from dsrlhf.cli.transcripts import tokens_as_text
from dsrlhf.config.adapter import plain_model, why_blind
from dsrlhf.config.stages import StageSettings
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import with_variable_columns
from dsrlhf.data.examples import Dropped, Kept, kto_example, preference_example, prompt_example, sft_example
from dsrlhf.data.image_rows import ImageRules, with_images
from dsrlhf.data.image_tokens import spans_of
from dsrlhf.data.images import keys_in, marker, size_of
from dsrlhf.data.importing.conversion import Conversion, open_source
from dsrlhf.data.importing.direct import stage_choices
from dsrlhf.data.importing.layouts import Layouts
from dsrlhf.data.importing.readers import Reading, Unusable
from dsrlhf.data.importing.sources import find_files
from dsrlhf.data.rows import IMAGE_COLUMNS, Values, naming_row
from dsrlhf.data.token_cache import Tally
from dsrlhf.errors import InputError
from dsrlhf.models.scorer import prepare_tokenizer
from dsrlhf.models.source import ModelSource

_SAMPLE = 20_000  # rows
_MAX_COUNTED = 2**17  # tokens: a row's length is measured up to this, or up to the limit if that is higher
_WITH_LOSS = ("sft", "feedback")
_HIGHLIGHTED = dict.fromkeys(_WITH_LOSS, "the tokens that carry loss") | {
    "preference": "the token where the score is read"
}
_MAKERS = {"sft": sft_example, "preference": preference_example, "feedback": kto_example}


def inspect(data: Conversion, source: ModelSource, max_length: int, new_tokens: int, shown: int) -> Iterator[str]:
    """`shown` is the row to print, counted from 1 among the kept rows."""
    if shown > len(data.rows):
        raise InputError(f"--row {shown} is past the {len(data.rows)} rows that are kept.")
    if data.kind == "preference":
        prepare_tokenizer(source)
    limit = source.length_limit(max_length) - (new_tokens if data.kind == "prompt" else 0)
    if limit <= 0:
        raise InputError(f"--max-new-tokens {new_tokens} leaves no room for a prompt. Lower it.")
    yield from source.chat.template.idle_variables()

    def tokenised(index: int, within: int) -> tuple[Kept | Dropped, str]:
        name, number, values = data.rows[index]
        with naming_row(name, number):
            return _example(data.kind, values, source.chat, within), f"{name}, row {number}"

    lengths = []
    loss_tokens = []
    image_tokens = []
    tally = Tally()
    for index in np.sort(np.random.default_rng(0).permutation(len(data.rows))[:_SAMPLE]):
        result, where = tokenised(index, max(limit, _MAX_COUNTED))
        if isinstance(result, Kept):
            lengths.append(max(map(len, result.sequences)))
            loss_tokens.append(sum(tokens.loss_count for tokens in result.sequences))
            image_tokens += [end - start for start, end, _ in spans_of(result.sequences[-1].ids)]
        if isinstance(result, Dropped) or lengths[-1] > limit:
            result, _ = tokenised(index, limit)
        tally.count(result, where)

    sample = f"a sample of {tally.rows} rows" if tally.rows < len(data.rows) else f"{tally.rows} rows"
    with_loss = loss_tokens if data.kind in _WITH_LOSS else []
    counts = {"whole row": lengths, "with loss": with_loss, f"{len(image_tokens)} image(s)": image_tokens}
    yield from _quantiles(sample, counts)
    yield from _outcomes(tally, limit)
    result, where = tokenised(shown - 1, limit)
    yield from _one_row(data.kind, result, where, source.chat)


def _quantiles(sample: str, token_counts: dict[str, list[int]]) -> Iterator[str]:
    yield f"\nTokens in {sample}:     min  median     90%     99%     max"
    for label, counts in token_counts.items():
        if counts:
            quantiles = np.quantile(counts, [0, 0.5, 0.9, 0.99, 1], method="higher")
            yield f"  {label:<{len(sample) + 9}}" + "".join(f"{value:>8.0f}" for value in quantiles)


def _outcomes(tally: Tally, limit: int) -> Iterator[str]:
    yield f"With a limit of {limit} tokens:"
    outcomes = {"kept whole": tally.kept - tally.cut, "truncated": tally.cut}
    outcomes |= {f"dropped: {reason}": count for reason, count in tally.dropped.items()}
    yield from (f"  {count:>7}  {outcome}" for outcome, count in outcomes.items() if count)
    yield from tally.warnings


def _example(kind: str, values: Values, chat: ChatFormat, limit: int) -> Kept | Dropped:
    values = with_images(values, None, ImageRules(lambda: chat.why_blind), claimed=IMAGE_COLUMNS)
    values = with_variable_columns(values, chat.template.variables)
    if kind == "prompt":
        return prompt_example(values, chat, limit)
    return _MAKERS[kind](values, chat, limit, truncate=True)


def _one_row(kind: str, result: Kept | Dropped, where: str, chat: ChatFormat) -> Iterator[str]:
    if isinstance(result, Dropped):
        yield f"\n{where} is dropped: {result.reason}"
        return
    if kind == "feedback":
        where += ", which is desirable" if result.label else ", which is undesirable"
    yield f"\n{where}" + (f", with «» around {_HIGHLIGHTED[kind]}:" if kind in _HIGHLIGHTED else ":")
    for number, tokens in enumerate(result.sequences, start=1):
        if kind == "sft" and len(result.sequences) > 1:
            yield f"--- sequence {number} of {len(result.sequences)}"
        highlighted = np.arange(len(tokens)) == len(tokens) - 1 if kind == "preference" else tokens.loss_mask
        yield tokens_as_text(tokens.ids.tolist(), highlighted, "«»", chat)
        for start, end, key in spans_of(tokens.ids):
            width, height = size_of(key)
            yield f"  {marker(key)} is {width} x {height} pixels, and takes tokens {start + 1} to {end}."


class ImageCount(NamedTuple):
    rows: int
    images: int
    mean_tokens: float  # of an image
    most_in_a_row: int  # tokens of images


def count_images(settings: StageSettings, model_path: str) -> ImageCount | None:
    """For `dsrlhf plan`, in the first rows of the training data. None if it has none, or is not on this machine."""
    local = [pattern for pattern in settings.data.train_files if glob(pattern)]  # noqa: PTH207
    if not local or why_blind(model_path):
        return None
    file = find_files(local, "data.train_files", "train")[0]
    choices = stage_choices(settings.data_kind, settings.data.named_columns)
    layouts = Layouts(choices)
    chat = ModelSource.of_settings(settings.model, {}, path=plain_model(model_path)).chat
    rules = ImageRules(lambda: chat.why_blind, settings.data.fetch_images)
    by_row = []
    for number, cells in enumerate(open_source(file, Reading(), layouts)[0], start=1):
        with naming_row(file, number), suppress(Unusable):
            markers = with_images(layouts.convert(cells)[0], file.parent, rules).get("images") or ()
            by_row.append([len(chat.require_images().expansion(key).ids) for key in keys_in("".join(markers))])
    every = [tokens for row in by_row for tokens in row]
    return ImageCount(len(by_row), len(every), fmean(every), max(map(sum, by_row))) if every else None
