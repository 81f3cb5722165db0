"""What every trainer is given, and the preparation that they share: tokenising the data and starting engines."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from dsrlhf.callbacks import Callback
from dsrlhf.config.stages import StageSettings
from dsrlhf.data.batching import BatchOrder
from dsrlhf.data.examples import Dropped, Kept
from dsrlhf.data.importing import direct
from dsrlhf.data.importing.sources import shown
from dsrlhf.data.tables import REQUIRED_COLUMNS, Row, column_names, read_rows
from dsrlhf.engine.launch import skip_farewell, start
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError
from dsrlhf.models.router_loss import require_router
from dsrlhf.models.source import ModelSource
from dsrlhf.runs.folder import RunFolder
from dsrlhf.runs.model_loader import ModelLoader
from dsrlhf.runs.recovery import remember_memory_limit
from dsrlhf.runs.run import Run
from dsrlhf.trainers.examples import Examples
from dsrlhf.trainers.preflight import Inputs
from dsrlhf.trainers.reporting import report_on

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    settings: StageSettings
    inputs: Inputs
    run: Run
    setup: EngineSetup
    source: ModelSource  # model.path
    _engines: ExitStack
    _converted: dict[str, list[Path]] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(
        cls,
        settings: StageSettings,
        inputs: Inputs,
        folder: RunFolder,
        headline: dict[str, str],
        callbacks: Sequence[Callback],
    ) -> Iterator["Stage"]:
        world, model = start(settings.engine.timeout_minutes), settings.model
        setup = EngineSetup.of(settings, world)
        tokenizer = getattr(model, "tokenizer", None)
        source = ModelSource("model.path", model.path, model.trust_remote_code, model.chat_template, tokenizer)
        if model.router_aux_loss_coef:
            require_router(source)
        with Run(settings, folder, world, headline, callbacks) as run, ExitStack() as engines:
            engines.callback(inputs.programs.close)
            if settings.trainer.report:
                run.after_status = partial(report_on, folder.path, run.console)
            remember_memory_limit(run, setup)
            stage = cls(settings, inputs, run, setup, source, engines)
            stage._announce()
            try:
                yield stage
            except BaseException:
                skip_farewell()
                raise

    def _announce(self) -> None:
        settings, setup, say = self.settings, self.setup, self.run.console.say
        model, engine, group = settings.model, settings.engine, setup.sequence_group
        lone = " (one rank has nothing to shard)" if engine.ds_config == "zero3" and setup.zero_stage < 3 else ""
        budget = f"{setup.tokens_per_micro_batch} tokens per micro-batch"
        facts = [
            model.path,
            f"LoRA rank {model.lora_rank}" if model.lora_rank else "full fine-tuning",
            f"ZeRO-{setup.zero_stage}{lone}",
            "bf16" if setup.dtype == torch.bfloat16 else "fp32",
            f"{setup.world.size} x {setup.world.device.type}",
            budget if engine.use_token_budget else "micro-batches of a set size",
            *([f"sequences split over {group.size} ranks"] if group else []),
        ]
        lowered = " (lowered after running out of memory)" if setup.memory.tokens else ""
        say(f"{settings.command}: {', '.join(facts)}{lowered}", bold=True)
        for notice in settings.notices():
            say(notice)
        for note in self.inputs.task.notes if self.inputs.task else ():
            say(f"eval: {note}")
        if not self.source.chat.has_own_template:
            say("The model has no chat template. It gets a plain one, with 'User:' and 'Assistant:'.")
        if not settings.data.val_files:
            say("No validation: data.val_files is not set.")

    def length_limit(self) -> int:
        wanted = self.settings.data.max_length
        limit = self.source.length_limit(wanted)
        if limit < wanted:
            self.run.console.say(f"The model's context of {limit} tokens applies in place of data.max_length={wanted}.")
        return limit

    def files(self, key: str) -> list[Path]:
        """A data setting's Parquet files. Rank 0 converts any others, into the run folder."""
        sources, run = self.inputs.files.get(key, []), self.run
        if key not in self.inputs.to_convert:
            return [Path(source) for source in sources]
        if key not in self._converted:
            file = run.folder.path / "prepared" / f"{key.removeprefix('data.').removesuffix('_files')}.parquet"
            report = run.world.on_main(lambda: direct.convert(sources, self.settings.data_kind, file))
            run.console.say("\n  ".join([f"{key}: converting", *report]))
            programs = self.inputs.programs.of(self.settings.reward_parts(key))
            programs.check_columns(", ".join(map(shown, sources)), column_names(file))
            self._converted[key] = [file]
        return self._converted[key]

    def examples(
        self, key: str, convert: Callable[[Row], Kept[T] | Dropped], columns: Collection[str] = ()
    ) -> Examples[T]:
        """The usable rows of a data setting. Each rank tokenises a share, and a row that a rule cannot mark fails."""
        world, programs = self.run.world, self.inputs.programs.of(self.settings.reward_parts(key))
        wanted = {*REQUIRED_COLUMNS[self.settings.data_kind], "tools", *columns, *programs.columns}

        def convert_row(row: Row) -> Kept[T] | Dropped:
            try:
                programs.check_row(row.values)
                return convert(row)
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None

        share = map(convert_row, read_rows(self.files(key), wanted, world.rank, world.size))
        examples = Examples(share, world, self.run.folder.path / ".tokens" / key, self._engines)
        if key in self.inputs.files:
            report = f"{key}: {examples.report}"
            if not examples:
                raise InputError(f"{report}. Nothing is left of {', '.join(map(shown, self.inputs.files[key]))}.")
            self.run.console.say(report)
        return examples

    @property
    def models(self) -> ModelLoader:
        return ModelLoader(self.settings, self.setup, self.source, self.run.console, self._engines)

    @contextmanager
    def briefly(self) -> Iterator["Stage"]:
        """The same stage, whose engines are closed on leaving."""
        with ExitStack() as engines:
            yield replace(self, _engines=engines)

    def batch_order(self, rows: int, quiet: bool = False) -> tuple[BatchOrder, int]:
        """The order, and the number of steps that the run takes."""
        data, trainer = self.settings.data, self.settings.trainer
        if rows < data.train_batch_size and not quiet:
            self.run.console.say(
                f"data.train_batch_size={data.train_batch_size} is over the data: a step takes all {rows}."
            )
        order = BatchOrder(
            rows, data.train_batch_size, trainer.seed, data.shuffle, data.final_batch_size, data.batch_ramp_steps or 1
        )
        return order, order.total_steps(trainer.max_steps, trainer.total_epochs)
