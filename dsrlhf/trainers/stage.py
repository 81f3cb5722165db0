"""What every trainer is given, and the preparation that they share: tokenising the data and starting engines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from dsrlhf.callbacks import Callback
from dsrlhf.config.stages import StageSettings
from dsrlhf.data.batching import BatchOrder
from dsrlhf.data.conversations import CONVERSATION_COLUMNS, with_variable_columns
from dsrlhf.data.examples import Dropped, Kept, Values
from dsrlhf.data.importing import direct
from dsrlhf.data.importing.sources import shown
from dsrlhf.data.tables import REQUIRED_COLUMNS, column_names
from dsrlhf.data.token_cache import Examples
from dsrlhf.engine.launch import skip_farewell, start
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError, naming_lost_ranks
from dsrlhf.models.router_loss import require_router
from dsrlhf.models.source import ModelSource
from dsrlhf.runs.folder import RunFolder
from dsrlhf.runs.model_loader import ModelLoader
from dsrlhf.runs.recovery import remember_memory_limit
from dsrlhf.runs.run import Run
from dsrlhf.trainers.examples import Tokenising
from dsrlhf.trainers.preflight import Inputs
from dsrlhf.trainers.reporting import report_on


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
        variables = settings.data.chat_template_kwargs
        source = ModelSource(
            "model.path", model.path, model.trust_remote_code, model.chat_template, tokenizer, variables
        )
        if model.router_aux_loss_coef:
            require_router(source)
        with Run(settings, folder, world, headline, callbacks) as run, ExitStack() as engines, naming_lost_ranks():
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
        choices = engine.update_budgets(setup.tokens_per_micro_batch, setup.world.device.type)
        if len(choices) > 1 and model.gradient_checkpointing == "auto":
            budget = f"{choices[-1]} to {budget}"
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
        for notice in (*settings.notices(), *self.inputs.notes, *self.source.chat.template.idle_variables()):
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
            file = run.folder.path / "prepared" / f"{_short(key)}.parquet"
            convert = partial(direct.convert_once, sources, self.settings.data_kind, file, run.folder.inputs[key])
            run.console.say("\n  ".join([f"{key}: converted", *run.world.on_main(convert)]))
            programs = self.inputs.programs.of(self.settings.reward_parts(key))
            programs.check_columns(", ".join(map(shown, sources)), column_names(file))
            self._converted[key] = [file]
        return self._converted[key]

    def examples(self, key: str, make: Callable[..., Kept | Dropped], **options: int | bool) -> Examples:
        """The usable rows of a data setting, by a function of `data/examples.py`. One that no rule can mark fails."""
        if key not in self.inputs.files:
            return Examples.empty()
        settings, chat, parts = self.settings, self.source.chat, self.settings.reward_parts(key)
        programs, variables = self.inputs.programs.of(parts), settings.data.chat_template_kwargs

        def convert(values: Values) -> Kept | Dropped:
            programs.check_row(values)
            return make(with_variable_columns(values, variables), chat, **options)

        rules = [(part.value, part.options.sources) for part in parts if part.kind == "rule"]
        tokenising = Tokenising(
            self.files(key),
            columns={*REQUIRED_COLUMNS[settings.data_kind], *CONVERSATION_COLUMNS, *variables, *programs.columns},
            convert=convert,
            keeps_columns=settings.data_kind == "prompt",
            identity=[make.__name__, options, chat.identity, rules],
        )
        shared = settings.data.cache_dir
        cache = Path(shared) if shared else self.run.folder.path / ".cache" / _short(key)
        examples, was_cached = tokenising.examples(cache, self.run.world, is_shared=bool(shared))

        tally = examples.tally
        if not examples:
            sources = ", ".join(map(shown, self.inputs.files[key]))
            raise InputError(f"{key}: {tally.summary}. Nothing is left of {sources}.")
        lines = [f"{key}: {tally.summary}{' (tokens from the cache)' if was_cached else ''}"]
        if settings.data_kind == "sft" and tally.sequences > tally.kept:
            lines.append(f"They make {tally.sequences} sequences, as later prompts show earlier replies otherwise.")
        self.run.console.say("\n  ".join([*lines, *tally.warnings]))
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


def _short(key: str) -> str:
    return key.removeprefix("data.").removesuffix("_files")
