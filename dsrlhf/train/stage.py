"""What every trainer is given, how a stage begins, and what it says that it will do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dsrlhf.callbacks import Callback
from dsrlhf.config.adapter import START, Adapter, changes_of
from dsrlhf.config.stages import DPOSettings, KTOSettings, PPOSettings, RewardModelSettings, StageSettings
from dsrlhf.data import images
from dsrlhf.data.fingerprint import is_intact, seal
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.launch import skip_process_group_shutdown, start
from dsrlhf.engine.loading import why_undivided
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError, naming_lost_ranks
from dsrlhf.files import creating_folder, remove_folder, writing
from dsrlhf.models.experts import require_router
from dsrlhf.models.network import count_weights
from dsrlhf.models.saved import SavedModel, require_same_base
from dsrlhf.models.source import ModelSource
from dsrlhf.report import report_on
from dsrlhf.run.console import Headline
from dsrlhf.run.export import save_merged
from dsrlhf.run.folder import RunFolder
from dsrlhf.run.guard.events import Event
from dsrlhf.run.model_loader import ModelLoader
from dsrlhf.run.resolver import ModelResolver
from dsrlhf.run.run import Run
from dsrlhf.sampling.sglang_server import match_servers_nccl
from dsrlhf.train.data import StageData
from dsrlhf.train.preflight import Inputs

_ESTIMATORS = {
    "gae": "PPO",
    "reinforce_plus_plus": "REINFORCE++",
    "reinforce_plus_plus_baseline": "REINFORCE++ with a baseline",
    "remax": "ReMax",
}


# The figures of an `oom` event, with the fields of `MemoryLimit` that they hold.
_LIMITS = {
    "max_tokens_per_rank": "tokens",
    "activation_bytes": "activation_bytes",
    "stretched_tokens": "stretched_tokens",
}


@dataclass(frozen=True)
class Stage:
    settings: StageSettings
    inputs: Inputs
    run: Run
    setup: EngineSetup
    source: ModelSource  # model.path
    data: StageData
    _engines: ExitStack
    _resolver: ModelResolver

    @classmethod
    @contextmanager
    def open(
        cls,
        settings: StageSettings,
        inputs: Inputs,
        folder: RunFolder,
        headline: Headline,
        callbacks: Sequence[Callback],
    ) -> Iterator["Stage"]:
        if isinstance(settings, PPOSettings):
            match_servers_nccl(settings.rollout)
        run = Run(settings, folder, start(settings.engine.timeout_minutes), headline, callbacks)
        model = settings.model
        setup = EngineSetup.of(settings, run.world)
        checkpoint = None
        if Path(model.path).is_dir() and changes_of(model.path):
            checkpoint = SavedModel.of_any_kind(model.path, model.trust_remote_code)
        variables = settings.data.chat_template_kwargs
        source = checkpoint.base if checkpoint else ModelSource.of_settings(model, variables, inputs.adapter)
        if model.router_aux_loss_coef:
            require_router(source)
        if (experts := setup.mesh.experts) and (reason := why_undivided(source, experts.size)):
            raise InputError(
                f"engine.expert_parallel_size={experts.size} cannot apply to {source}: {reason}. Change or remove it."
            )
        with run, images.kept_in(folder.path / images.FOLDER), ExitStack() as engines, naming_lost_ranks():
            engines.callback(inputs.reward_fns.close)
            if settings.trainer.report:
                run.after_status = partial(report_on, folder.path, run.console)
            _remember_memory_limit(run, setup)
            if inputs.adapter:
                source = _with_adapter(source, inputs.adapter, run, setup.dtype)
            elif checkpoint:
                run.console.say(f"{model.path} is written to {settings.output_dir / START}, as a whole model.")
                source = _merged_start(lambda: checkpoint, run, setup.dtype)
            data = StageData(settings, inputs, run, source)
            resolver = ModelResolver(setup, engines, model.trust_remote_code, folder.path)
            stage = cls(settings, inputs, run, setup, source, data, engines, resolver)
            stage._announce()
            try:
                yield stage
            except BaseException:
                skip_process_group_shutdown()
                raise

    def _announce(self) -> None:
        settings = self.settings
        setup = self.setup
        say = self.run.console.say
        model = settings.model
        engine = settings.engine
        group = setup.mesh.sequence
        lone = " (one rank has nothing to shard)" if engine.ds_config == "zero3" and setup.zero_stage < 3 else ""
        budget = f"{setup.tokens_per_micro_batch} tokens per micro-batch"
        choices = engine.update_budgets(setup.tokens_per_micro_batch, setup.world.device.type)
        if len(choices) > 1 and model.gradient_checkpointing == "auto":
            budget = f"{choices[-1]} to {budget}"
        facts = [
            f"{_algorithm_name(settings)} on {model.path}",
            f"LoRA rank {model.lora_rank}" if model.lora_rank else "full fine-tuning",
            *(["4-bit base"] if model.quantization else []),
            f"ZeRO-{setup.zero_stage}{lone}",
            "bf16" if setup.dtype == torch.bfloat16 else "fp32",
            f"{setup.world.size} x {setup.world.device.type}",
            budget if engine.use_token_budget else "micro-batches of a set size",
            *([f"sequences split over {group.size} ranks"] if group else []),
            *([f"experts divided among {setup.mesh.experts.size} ranks"] if setup.mesh.experts else []),
        ]
        lowered = " (lowered after running out of memory)" if setup.memory.tokens else ""
        say(f"{settings.command}: {', '.join(facts)}{lowered}", bold=True)
        for notice in (*settings.notices(), *self.inputs.notes, *self.source.chat.template.idle_variables()):
            say(notice)
        for note in self.inputs.task.notes if self.inputs.task else ():
            say(f"eval: {note}")
        if not self.source.chat.has_own_template:
            only = " Rows of plain text do without." if settings.data.convention == "trl" else ""
            say(f"The model has no chat template. It gets a plain one, with 'User:' and 'Assistant:'.{only}")
        if not settings.data.val_files:
            say("No validation: data.val_files is not set.")

    def length_limit(self) -> int:
        wanted = self.settings.data.max_length
        limit = self.source.length_limit(wanted)
        if limit < wanted:
            notice = f"The model's context of {limit} tokens applies in place of data.max_length={wanted}."
            self.run.say_once("context", notice)
        return limit

    @property
    def models(self) -> ModelLoader:
        return ModelLoader(self.settings, self.setup, self.source, self.run.console, self._engines, self._resolver)

    @contextmanager
    def briefly(self) -> Iterator["Stage"]:
        """The same stage, whose engines are closed on leaving."""
        with ExitStack() as engines:
            yield replace(self, _engines=engines)


def _with_adapter(source: ModelSource, adapter: Adapter, run: Run, dtype: torch.dtype) -> ModelSource:
    """Collective."""
    settings = run.settings
    model = settings.model
    if adapter.base and Path(adapter.base).resolve() == Path(model.path).resolve():
        run.world.on_main(lambda: require_same_base(adapter))
    if not model.merge_reason:
        source.adapter = adapter
        source.adapter_is_reference = settings.starts_as_reference
        run.console.say(f"The adapter {model.adapter} goes on training.")
        return source
    folder = settings.output_dir / START
    trained = "a new adapter" if model.lora_rank else "every weight"
    run.console.say(f"{model.adapter} is merged into {folder}, on which {trained} trains: {model.merge_reason}.")
    find = partial(SavedModel.of_any_kind, str(adapter.folder), model.trust_remote_code, base=model.path)
    return _merged_start(find, run, dtype)


def _merged_start(find: Callable[[], SavedModel], run: Run, dtype: torch.dtype) -> ModelSource:
    """Collective. It stays in the run folder, as the base of the run's own adapter and checkpoints."""
    settings = run.settings
    folder = settings.output_dir / START

    def merge_once() -> None:
        if not is_intact(folder, if_unsealed=True):
            with writing(folder), creating_folder(folder) as partial:
                save_merged(find(), partial, dtype)
                seal(partial)
                remove_folder(folder)

    run.world.on_main(merge_once)
    return ModelSource.of_settings(settings.model, settings.data.chat_template_kwargs, path=str(folder))


def _remember_memory_limit(run: Run, setup: EngineSetup) -> None:
    """Logs each `oom` event, and applies those of earlier starts. Changing the configured budget sets them aside."""

    memory = setup.memory

    def report(reason: str, lowered: bool, together: bool) -> None:
        limits = {"configured": setup.token_budget} | {name: getattr(memory, field) for name, field in _LIMITS.items()}
        figures: dict[str, float] = {name: limit for name, limit in limits.items() if lowered and limit}
        if run.world.is_main or not together:
            run.log_event(Event(run.step + 1, "oom", reason, run.attempt, figures=figures))

    events = [event for event in run.world.on_main(run.folder.journal.events) if event.action == "oom"]
    earlier = [event.figures for event in events if event.figures.get("configured") == setup.token_budget]
    for name, field in _LIMITS.items():
        setattr(memory, field, min((int(found[name]) for found in earlier if name in found), default=None))
    memory.report = report


def _algorithm_name(settings: StageSettings) -> str:
    if isinstance(settings, RewardModelSettings):
        return "a distilled reward model" if settings.teacher.weight else "a Bradley-Terry reward model"
    if isinstance(settings, DPOSettings | KTOSettings):
        return settings.algorithm.title
    if not isinstance(settings, PPOSettings):
        return settings.stage.upper()
    if settings.teacher.model and not settings.has_reward:
        return "on-policy distillation"
    own = settings.user_functions()
    estimator = settings.algorithm.adv_estimator
    loss = settings.actor.loss_mode
    name = estimator if "algorithm.adv_estimator" in own else _ESTIMATORS.get(estimator, estimator.upper())
    additions = []
    if loss != "vanilla":
        additions.append(f"the {loss} loss")
    if settings.algorithm.filter_groups.enable:
        additions.append("dynamic sampling")
    if settings.teacher.model:
        additions.append("a teacher")
    return f"{name} with {' and '.join(additions)}" if additions else name


def training_plan(settings: StageSettings, engines: Mapping[str, Engine[Any]], steps: int, batch: int) -> str:
    """`engines` are those that train, by role. `batch` counts the first step's rows."""
    sizes = []
    for role, engine in engines.items():
        weights = list(engine.network.model.parameters())
        trainable = count_weights(weight for weight in weights if weight.requires_grad)
        whose = f" in the {role}" if len(engines) > 1 else ""
        sizes.append(f"{_rounded(trainable)} of {_rounded(count_weights(weights))} parameters{whose}")
    rows = {"sft": "conversations", "preference": "pairs", "feedback": "completions", "prompt": "prompts"}[
        settings.data_kind
    ]
    each = f"{batch} {rows}"
    if isinstance(settings, PPOSettings):
        each += f" x {settings.rollout.n} {'episode(s)' if settings.env.is_set else 'response(s)'}"
        if staleness := settings.rollout.max_staleness:
            each += f", sampled up to {staleness} step(s) ahead"
    return f"Training {' and '.join(sizes)}: {steps} step(s) of {each}."


def _rounded(count: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.3g}{unit}"
    return str(count)
