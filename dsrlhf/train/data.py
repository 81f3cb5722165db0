"""A stage's data: converted where it must be, tokenised by all ranks together, and put in the order of its steps."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from uuid import uuid4

import numpy as np

from dsrlhf.config.stages import StageSettings
from dsrlhf.data import images, trl_rows
from dsrlhf.data.batching import BatchOrder, Mixture, Packs, Permutation, shuffled
from dsrlhf.data.branching import after_branches
from dsrlhf.data.conversations import CONVERSATION_COLUMNS, SFT_LOSS_COLUMNS, with_variable_columns
from dsrlhf.data.examples import Dropped, Kept
from dsrlhf.data.fingerprint import contents_digest, result_name
from dsrlhf.data.image_rows import ImageRules, stray_columns, with_images
from dsrlhf.data.importing import direct
from dsrlhf.data.importing.sources import Source, shown
from dsrlhf.data.row_sources import RowSources
from dsrlhf.data.rows import IMAGE_COLUMNS, MEDIA_COLUMNS, Values, as_in_file
from dsrlhf.data.tables import REQUIRED_COLUMNS, Row, column_names, count_rows, read_batches
from dsrlhf.data.token_cache import DATA_SOURCE, Examples, Share, read_index, write_index, write_share
from dsrlhf.engine.world import World
from dsrlhf.errors import InputError
from dsrlhf.files import remove_folder, writing
from dsrlhf.models.source import ModelSource
from dsrlhf.node import cores_per_rank
from dsrlhf.run.checkpoint_files import saved_steps
from dsrlhf.run.rerun import ELSEWHERE
from dsrlhf.run.run import Run
from dsrlhf.train.preflight import Inputs

_ROWS_A_PROCESS = 2048  # fewer do not pay for starting one
_IMAGE_ROWS = 128  # the same for rows with images, which take far longer. They are also a batch
_ENTRY = re.compile(r"[0-9a-f]{24}|\.[0-9a-f]{24}-[0-9a-f]{8}")  # whole, or as a killed run has left it


TRAIN = "data.train_files"
VAL = "data.val_files"


@dataclass(frozen=True)
class StageData:
    settings: StageSettings
    inputs: Inputs
    run: Run
    source: ModelSource  # whose tokenizer and template apply
    _converted: dict[str, list[Path]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if token := getattr(self.settings.data, "eos_token", None):
            _set_eos_token(self.source, token)

    @property
    def _follows_trl(self) -> bool:
        return self.settings.data.convention == "trl"

    @property
    def image_rules(self) -> ImageRules:
        return ImageRules(lambda: self.source.chat.why_blind, self.settings.data.fetch_images)

    def files(self, key: str) -> list[Path]:
        """A data setting's Parquet files."""
        return list(chain(*self._entry_files(key)))

    def column_names(self, key: str) -> set[str]:
        """Of any of its files."""
        return {name for file in self.files(key) for name in column_names(file)}

    def _entry_files(self, key: str) -> list[list[Path]]:
        """Rank 0 converts what is not Parquet, into the run folder. Unless they are mixed, the entries become one."""
        entries = self.inputs.entries.get(key, [])
        if key not in self.inputs.to_convert:
            return [list(map(Path, sources)) for sources in entries]
        if key not in self._converted and self.settings.data.train_weights:
            numbered = enumerate(entries, start=1)
            self._converted[key] = [self._convert(key, sources, f"{_short(key)}-{n}") for n, sources in numbered]
        elif key not in self._converted:
            self._converted[key] = [self._convert(key, self.inputs.files[key], _short(key))]
        return [[file] for file in self._converted[key]]

    def _convert(self, key: str, sources: list[Source], name: str) -> Path:
        settings = self.settings
        run = self.run
        file = run.folder.path / "prepared" / f"{name}.parquet"
        choices = direct.choices_of(settings.data_kind, settings.data)
        report = run.world.on_main(partial(direct.convert_once, sources, choices, file, run.folder.inputs[key]))
        run.console.say("\n  ".join([f"{key}: converted", *report]))
        reward_fns = self.inputs.reward_fns.of(settings.reward_parts(key))
        reward_fns.check_columns(", ".join(map(shown, sources)), column_names(file))
        return file

    def examples(
        self,
        key: str,
        make: Callable[..., Kept | Dropped],
        columns: Collection[str] = (),
        **options: int | bool | str,
    ) -> Examples:
        """The usable rows of a data setting, by a function of `data/examples.py`. One that no rule can score fails.

        `columns` are kept besides those that the stage and its rewards read.
        """
        if key not in self.inputs.entries:
            return Examples.empty()
        self.source.has_tools |= bool(options.get("tools")) or "tools" in self.column_names(key)
        if self._follows_trl:
            make, own_options = trl_rows.in_place_of(make, self.settings.data)
            options |= own_options
        examples, was_cached = self._tokenised(key, make, columns, options)

        tally = examples.tally
        self.source.has_images |= bool(tally.images)
        if not examples:
            sources = ", ".join(map(shown, self.inputs.files[key]))
            raise InputError(f"{key}: {tally.summary}. Nothing is left of {sources}.")
        if tally.loses_most(but_overlong=not self._has_default_limit):
            fix = "Raise data.max_length, or set data.overlong=drop" if tally.overlong else "Mend or remove those rows"
            raise InputError(f"{key}: {tally.summary}. That loses most of the data. {fix} to go on.")
        lines = [f"{key}: {tally.summary}{' (tokens from the cache)' if was_cached else ''}"]
        if self.settings.data_kind == "sft" and tally.sequences > tally.kept:
            lines.append(f"They make {tally.sequences} sequences, as later prompts show earlier replies otherwise.")
        self.run.console.say("\n  ".join([*lines, *tally.warnings]))
        return self._limited(key, examples)

    @property
    def _has_default_limit(self) -> bool:
        """Whether rows are too long only for a default of ours, and not for the user's choice or the model."""
        data = self.settings.data
        is_chosen = data.model_fields_set & {"overlong", "max_length", "max_prompt_length"}
        return not is_chosen and self.source.length_limit(data.max_length) == data.max_length

    def _tokenised(
        self,
        key: str,
        make: Callable[..., Kept | Dropped],
        columns: Collection[str],
        options: dict[str, int | bool | str],
    ) -> tuple[Examples, bool]:
        """With whether they were in the cache."""
        settings = self.settings
        world = self.run.world
        files = self.files(key)
        chat = self.source.chat
        present = self.column_names(key)
        parts = self.settings.reward_parts(key)
        reward_fns = self.inputs.reward_fns.of(parts)
        variables = settings.data.variable_columns
        refuses_overlong = getattr(settings.data, "overlong", None) == "error"
        media = {*MEDIA_COLUMNS, *(stray_columns(present) if chat.images else ())}
        # An environment that takes every column has not asked for the images.
        claimed = reward_fns.named_columns.union(() if present <= set(columns) else columns) & media

        image_columns = dict.fromkeys(present & set(IMAGE_COLUMNS))

        def convert(row: Row) -> tuple[Kept | Dropped, Values]:
            reward_fns.check_row(as_in_file(row.values))
            given = image_columns | row.values  # so that a row whose image is missing does not pass for text
            placed = with_images(given, row.file.parent, self.image_rules, claimed)
            values = row.values if placed is given else placed
            made = make(with_variable_columns(values, variables), chat, **options)
            if refuses_overlong and isinstance(made, Dropped):
                made.refuse_if_overlong()
            return made, values

        always = (*REQUIRED_COLUMNS[settings.data_kind], *CONVERSATION_COLUMNS, DATA_SOURCE, *media)
        loss_columns = SFT_LOSS_COLUMNS if settings.data_kind == "sft" else ()
        read = {*always, *loss_columns, *variables, *columns, *reward_fns.columns_among(present)}
        if self._follows_trl:
            read |= trl_rows.columns_read(settings.data)
        keeps_columns = settings.data_kind == "prompt"  # rewards and environments read them again

        most_rows = _IMAGE_ROWS if image_columns and chat.images else None

        def write(file: Path) -> Share:
            processes = min(cores_per_rank(), count_rows(files) // world.size // (most_rows or _ROWS_A_PROCESS))
            batches = islice(read_batches(files, read, most_rows=most_rows), world.rank, None, world.size)
            return write_share(file, batches, convert, keeps_columns, processes)

        # All else that decides what `convert` gives.
        rules = [(part.value, part.options.sources) for part in parts if part.kind == "rule"]
        rules += [(judge, sorted(prompt.columns)) for judge, prompt in reward_fns.judge_prompts.items()]
        identity = [make.__name__, options, refuses_overlong, chat.identity, rules, sorted(claimed)]
        name = world.on_main(lambda: result_name(contents_digest(files), sorted(read), keeps_columns, identity))
        own = self.run.folder.path / ".cache" / _short(key) / name
        shared = settings.data.cache_dir
        examples, was_cached = _cached(Path(shared, name) if shared else own, write, world, is_shared=bool(shared))
        if was_cached and examples.tally.images:
            # Its name does not cover the images' files, and another run's folder holds them.
            if shared and world.on_main(own.exists):
                examples, _ = _cached(own, write, world, is_shared=False)
            if lost := self._lost_images(examples):
                self._require_unchanged(key, lost)
                world.on_main(partial(remove_folder, own))
                return _cached(own, write, world, is_shared=False)
        return examples, was_cached

    def _lost_images(self, examples: Examples) -> list[str]:
        """Collective. Those whose file is gone or has changed."""
        keys = sorted(examples.images)
        return [
            key
            for key, is_intact in zip(keys, self.run.world.map(images.is_intact, keys), strict=True)
            if not is_intact
        ]

    def _require_unchanged(self, key: str, lost: list[str]) -> None:
        """A run that has trained must go on with the same images."""
        folder = self.run.folder.path
        links = (images.path_in(folder / images.FOLDER, each) for each in lost)
        changed = self.run.world.on_main(lambda: next((link.resolve() for link in links if link.exists()), None))
        if changed and self.run.world.on_main(lambda: any(saved_steps(folder))):
            raise InputError(f"{key}: the image {changed} has changed since this run began. Restore it. {ELSEWHERE}")

    def _limited(self, key: str, examples: Examples) -> Examples:
        data = self.settings.data
        most = data.max_train_rows if key == TRAIN else data.max_val_rows
        if not most or most >= len(examples):
            return examples
        self.run.console.say(f"  {most} of them are used (data.max_{_short(key)}_rows).")
        if not data.shuffle:
            return examples.only(np.arange(most))
        random = np.random.default_rng(self.settings.trainer.seed)
        return examples.only(np.sort(random.choice(len(examples), most, replace=False)))

    def sources(self, key: str, examples: Examples) -> RowSources:
        """In a mixture each entry of the setting is a source. Otherwise the rows' `data_source` decides."""
        data = self.settings.data
        if not (data.train_weights and examples):
            return RowSources.of_column(examples.data_sources)
        entries = list(map(shown, data.train_files if key == TRAIN else data.val_files))
        return RowSources.of_entries(entries, self._entry_sizes(key, examples), examples.data_sources)

    def _entry_sizes(self, key: str, examples: Examples) -> list[int]:
        ends = np.cumsum([count_rows(files) for files in self._entry_files(key)])
        sizes: list[int] = np.diff(examples.origins.searchsorted(ends), prepend=0).tolist()
        return sizes

    def batch_order(self, examples: Examples, quiet: bool = False) -> tuple[BatchOrder, int]:
        """The order of the training examples, and the number of steps that the run takes."""
        data = self.settings.data
        trainer = self.settings.trainer
        mixture = self._mixture(examples) if data.train_weights else None
        packs = None
        if getattr(data, "packing", False):
            packs = Packs.best_fit(examples.lengths, self.source.length_limit(data.max_length))
        rows = mixture.epoch_rows if mixture else len(packs or examples)
        order = BatchOrder(
            rows,
            data.train_batch_size,
            trainer.seed,
            data.shuffle,
            data.final_batch_size,
            data.batch_ramp_steps or 1,
            data.drop_last,
            mixture,
            packs,
            self._permutation,
        )
        order = after_branches(order, self.run.branches)
        total_steps = order.total_steps(trainer.max_steps, trainer.total_epochs)
        if packs and not quiet:
            self.run.console.say(f"data.packing: the {len(examples)} rows make {len(packs)} packs.")
        if rows < data.train_batch_size and not quiet:
            self.run.console.say(
                f"data.train_batch_size={data.train_batch_size} is over the data: a step takes all {rows}."
            )
        if mixture and not quiet:
            self._describe(mixture, self.sources(TRAIN, examples).names)
        return order, total_steps

    @property
    def _permutation(self) -> Permutation:
        if not self._follows_trl:
            return shuffled
        return trl_rows.shuffled_once if self.settings.data_kind == "feedback" else trl_rows.trainers_order

    def _mixture(self, examples: Examples) -> Mixture:
        data = self.settings.data
        sizes = self._entry_sizes(TRAIN, examples)
        for entry, size, weight in zip(data.train_files, sizes, data.train_weights, strict=True):
            if weight and not size:
                raise InputError(f"data.train_weights: no row of {shown(entry)} is left to draw. Set its weight to 0.")
        return Mixture(sizes, data.train_weights, self.settings.trainer.seed, data.shuffle)

    def _describe(self, mixture: Mixture, names: list[str]) -> None:
        lines = [f"data.train_weights: an epoch draws {mixture.epoch_rows} rows."]
        for index, share in mixture.shares.items():
            passes = float(share) * mixture.epoch_rows / mixture.sizes[index]
            lines.append(f"{names[index]}: {float(share):.1%}, or {passes:.3g} times its {mixture.sizes[index]} rows")
        self.run.console.say("\n  ".join(lines))


def _set_eos_token(source: ModelSource, token: str) -> None:
    chat = source.chat
    if token not in chat.tokenizer.get_vocab():
        raise InputError(f"data.eos_token={token} is no token of {source}. Name one, or add it with model.add_tokens.")
    chat.tokenizer.eos_token = token
    if not chat.has_own_template:
        chat.tokenizer.chat_template = None  # the plain one ends a reply with EOS
    del source.chat  # it is made anew, with these stop tokens


def _cached(folder: Path, write: Callable[[Path], Share], world: World, is_shared: bool) -> tuple[Examples, bool]:
    """Collective. With whether they were there already. A cache that `is_shared` with other runs is only added to."""
    index = world.on_main(lambda: read_index(folder))
    was_cached = index is not None
    if index is None:
        if not is_shared:
            world.on_main(lambda: _remove_entries(folder.parent))
        _write_entry(folder, write, world)
        index = world.on_main(lambda: read_index(folder))
    if index is None or not all(world.gather(all((folder / name).exists() for name in index["files"]))):
        raise InputError(f"Not every rank sees {folder}. Set data.cache_dir to a folder that all nodes share.")
    return Examples(folder, index), was_cached


def _remove_entries(cache: Path) -> None:
    for folder in list(cache.glob("*")):
        if _ENTRY.fullmatch(folder.name):
            remove_folder(folder)


def _write_entry(folder: Path, write: Callable[[Path], Share], world: World) -> None:
    partial_folder = folder.with_name(f".{folder.name}-{world.on_main(lambda: uuid4().hex[:8])}")

    def publish(shares: list[Share]) -> None:
        with writing(folder):
            write_index(partial_folder, shares)
            if read_index(folder) is None:  # another run may have been quicker
                remove_folder(folder)
                partial_folder.rename(folder)

    try:
        shares = world.on_each(lambda: write(partial_folder / f"rank-{world.rank}.arrow"))
        world.on_main(lambda: publish(shares))
    finally:
        if world.is_main:
            remove_folder(partial_folder)


def _short(key: str) -> str:
    return key.removeprefix("data.").removesuffix("_files")
