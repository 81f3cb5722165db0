"""The settings' base class, field types and limits, and the sections that every stage has."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    model_validator,
)

from dsrlhf.compat.verl.table import as_roles
from dsrlhf.config.marks import Common, Fixed, Free, NotKept
from dsrlhf.redaction import redact_address, remember
from dsrlhf.user_code import UserFunction, names_a_function

MOST_RESPONSES = 4096  # to one prompt
MOST_RESPONSES_A_STEP = 2**20
MOST_TOKENS = 2**24
TEMPLATE_KWARGS = "data.chat_template_kwargs"
LIMITS = ("trainer.max_steps", "trainer.total_epochs")

Responses = Annotated[int, Field(gt=0, le=MOST_RESPONSES)]
LoraRank = Annotated[int, Field(ge=0, le=4096)]
TokenCount = Annotated[int, Field(gt=0, le=MOST_TOKENS)]
Repeats = Annotated[int, Field(gt=0, le=1000)]
Processes = Annotated[int, Field(gt=0, le=1024)]
Concurrency = Annotated[int, Field(gt=0, le=65536)]
RampSteps = Annotated[int, Field(gt=0, le=10**6)]
Steps = Annotated[int, Field(gt=0, le=10**12)]
Seconds = Annotated[float, Field(gt=0, le=10**8)]
Minutes = Annotated[float, Field(gt=0, le=10**6)]


def typed(value: Any) -> Any:
    """Settings and tables hold text, and to a template the text "false" is true."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.lower() if value in ("True", "False", "TRUE", "FALSE") else value)
    except (ValueError, RecursionError):
        return value
    return parsed if isinstance(parsed, bool | int) else value


def as_json(value: Any) -> Any:
    """Settings are text, and other programs take numbers, switches and objects.

    Text inside JSON is read in the same way, as it will be once `config.yaml` has stored it.
    """
    if isinstance(value, dict):
        return {name: as_json(inner) for name, inner in value.items()}
    if isinstance(value, list):
        if any(isinstance(item, dict) for item in value):  # settings are read without their contents
            raise ValueError("cannot hold a list of objects. vLLM takes such an argument as a `vllm-server`")
        return list(map(as_json, value))
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        if value.startswith("{"):
            raise ValueError(
                "a value that starts with { must be JSON. Or set its parts, each under a key with a dot"
            ) from None
        return typed(value)
    return as_json(parsed)


TemplateVariables = Annotated[
    dict[str, Annotated[Any, AfterValidator(typed)]],
    Field(description="A variable for the chat template, such as `enable_thinking`. A row's own wins"),
]


T = TypeVar("T")


def describe_choices(names: Iterable[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names)
    return f"One of {listed}, or [your own](training-reference.md#your-own-estimator-or-loss) as `FILE.py:NAME`"


def choose_function(key: str, value: str, table: Mapping[str, T], offered: Sequence[str]) -> T | UserFunction:
    """A user's file is imported here, as the arguments that its function names decide other settings."""
    if value in table:
        return table[value]
    if not names_a_function(value):
        raise ValueError(f"{key}={value!r}: choose among {', '.join(table)}, or name your own as FILE.py:NAME.")
    return UserFunction.load(key, value, offered)


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _expand_home(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith("~/") else path


def _remembered(location: str) -> str:
    remember(location)
    return location


# A dump of the settings is what gets stored and tracked, so an address is dumped without its secrets.
Location = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(_expand_home),
    AfterValidator(_remembered),
    PlainSerializer(redact_address, return_type=str),
]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
Numbers = Annotated[list[float], BeforeValidator(as_list)]


def check_address(key: str, url: str, key_variable: str) -> None:
    if "@" in url or "?" in url:
        raise ValueError(f"{key}={redact_address(url)} has a login or a query in it. Give a key in {key_variable}.")
    if not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
        raise ValueError(f"{key}={url} is not an address such as http://127.0.0.1:8000.")


Name = Annotated[str, Field(min_length=1, max_length=128)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


Roles = Annotated[list[str], BeforeValidator(as_roles)]


class Section(BaseModel):
    """Its validators fill in the defaults that follow from other keys. Loading then freezes it."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    _is_frozen: bool = PrivateAttr(False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in type(self).model_fields and self._is_frozen:
            raise AttributeError(f"Resolved settings are frozen. For another {name}, use model_copy(update=...).")
        super().__setattr__(name, value)

    def freeze(self) -> None:
        self._is_frozen = True
        for _, value in self:
            for inner in value.values() if isinstance(value, dict) else [value]:
                if isinstance(inner, Section):
                    inner.freeze()

    @contextmanager
    def unfrozen(self) -> Iterator[None]:
        """Only for `settle_adapter`, which resolves the keys that an adapter's files decide."""
        was_frozen = self._is_frozen
        self._is_frozen = False
        try:
            yield
        finally:
            self._is_frozen = was_frozen

    def changed(self, *keys: str) -> list[str]:
        """The dotted keys that are off their defaults: among those named, or else among all."""
        found = []
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Section):
                found += [f"{name}.{key}" for key in value.changed()]
            elif value != field.default:
                found.append(name)
        return [key for key in found if key in keys or not keys]


def _as_switch(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("must be true, false or auto") from None


Switch = Annotated[bool | Literal["auto"], BeforeValidator(_as_switch)]


class TemplateSettings(Section):
    chat_template_kwargs: TemplateVariables = {}


class DataSettings(TemplateSettings):
    train_files: Common[NotKept[Locations]] = Field(
        min_length=1, description="Data files: a path, glob, URL or hub name, or a list"
    )
    train_weights: Fixed[Numbers] = Field(
        [], description="For each entry of `data.train_files`, its share of the rows drawn"
    )
    val_files: Common[NotKept[Locations]] = Field([], description="Held-out data files")
    prompt_key: Fixed[Location | None] = Field(
        None, description="The prompt's column, or `COLUMN.FIELD`. Default: detected"
    )
    convention: Fixed[Literal["native", "trl"]] = Field(
        "native", description="With `trl`, rows are tokenised, cut and ordered as by TRL's trainers"
    )
    max_train_rows: Fixed[PositiveInt | None] = Field(
        None, description="Use only so many rows, drawn by the seed if shuffling"
    )
    max_val_rows: PositiveInt | None = Field(None, description="Use only so many held-out rows")
    train_batch_size: Common[Fixed[PositiveInt]] = Field(
        32, description="Examples, pairs or prompts per step, over all ranks"
    )
    final_batch_size: Fixed[PositiveInt | None] = Field(None, description="The batch size ramps linearly to this")
    batch_ramp_steps: Fixed[RampSteps | None] = Field(
        None, description="The step at which that ramp ends. Default: 100"
    )
    max_length: Common[Annotated[int, Field(ge=2, le=MOST_TOKENS)]] = Field(
        2048, description="Longest prompt plus response, in tokens"
    )
    shuffle: Fixed[bool] = Field(True, description="Shuffle the rows anew in each epoch")
    drop_last: Fixed[bool] = Field(
        False, description="Leave out the rows of an epoch's last batch, if that would be short"
    )
    fetch_images: Free[bool] = Field(False, description="Fetch the images that rows give by a web address")
    cache_dir: Free[NotKept[Location | None]] = Field(
        None, description="For tokenised data, which runs may share. Default: `.cache/` in the run folder"
    )

    @model_validator(mode="after")
    def _ramp(self) -> Self:
        if self.batch_ramp_steps and not self.final_batch_size:
            raise ValueError("data.batch_ramp_steps does nothing without data.final_batch_size. Set that too.")
        # Not the run's length: more steps later would then change which rows the earlier ones took.
        if self.final_batch_size and self.batch_ramp_steps is None:
            self.batch_ramp_steps = 100
        return self

    @model_validator(mode="after")
    def _a_weight_for_each_entry(self) -> Self:
        weights = self.train_weights
        entries = len(self.train_files)
        if weights and len(weights) != entries:
            raise ValueError(
                f"data.train_weights has {len(weights)} weight(s), and data.train_files {entries} entries. Give one "
                "for each entry; a folder or a glob is one."
            )
        if weights and (min(weights) < 0 or not max(weights)):
            raise ValueError("data.train_weights takes shares: none below 0, and one at least above it.")
        return self

    @model_validator(mode="after")
    def _trl_names_its_columns(self) -> Self:
        if self.convention == "trl" and self.named_columns:
            field = min(self.named_columns)
            raise ValueError(
                f"data.{field}_key does nothing with data.convention=trl, which reads TRL's columns. Remove one."
            )
        return self

    @property
    def named_columns(self) -> dict[str, str]:
        """By field, the column that a `data.FIELD_key` names for it."""
        return {"prompt": self.prompt_key} if self.prompt_key else {}

    @property
    def variable_columns(self) -> list[str]:
        """Those that hold a row's own variables for the template."""
        return list(self.chat_template_kwargs)

    @property
    def largest_batch(self) -> int:
        return max(self.train_batch_size, self.final_batch_size or 0)


class ReferenceModelSettings(Section):
    path: NotKept[Location | None] = Field(
        None, description="The model that the KL is measured from. Default: `model.path`"
    )


class ReferenceSettings(Section):
    model: ReferenceModelSettings = ReferenceModelSettings()


class SupervisedDataSettings(DataSettings):
    overlong: Literal["truncate", "drop", "error"] = Field(
        "truncate", description="What becomes of a row over the limit"
    )


def _with_brackets(token: Any) -> Any:
    """On a command line, a token such as [EOS] reads as a list."""
    return f"[{token[0]}]" if isinstance(token, list) and len(token) == 1 else token


EosToken = Annotated[
    Name | None,
    BeforeValidator(_with_brackets),
    Field(description="A token of the vocabulary that becomes the tokenizer's EOS"),
]


class RewardModelDataSettings(SupervisedDataSettings):
    eos_token: Fixed[EosToken] = None

    @model_validator(mode="after")
    def _trl_drops_long_pairs(self) -> Self:
        if self.convention == "trl" and "overlong" not in self.model_fields_set:
            self.overlong = "drop"
        return self


class SFTDataSettings(SupervisedDataSettings):
    messages_key: Fixed[Location | None] = Field(None, description="The conversation's column. Default: detected")
    response_key: Fixed[Location | None] = Field(
        None, description="The reply's column, or `COLUMN.FIELD`. Default: detected"
    )
    tools_key: Fixed[Location | None] = Field(None, description="The column with the list of tools. Default: detected")
    template_columns: Locations = Field([], description="Columns that are variables for the template, with no default")
    loss_on: Fixed[Literal["auto", "assistant", "completion", "all"]] = Field(
        "auto",
        description="The tokens to train on. `auto`: the assistant's turns or, under `data.convention=trl`, a row's "
        "`completion` if it has one and otherwise all",
    )
    text_key: Fixed[Name] = Field("text", description="The column of plain text, under `data.convention=trl`")
    eos_token: Fixed[EosToken] = None
    packing: Fixed[bool] = Field(
        False, description="Pack rows to `data.max_length`. `data.train_batch_size` then counts packs"
    )

    @property
    def named_columns(self) -> dict[str, str]:
        own = {"messages": self.messages_key, "response": self.response_key, "tools": self.tools_key}
        return super().named_columns | {field: column for field, column in own.items() if column}

    @property
    def variable_columns(self) -> list[str]:
        return [*self.chat_template_kwargs, *self.template_columns]

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        if self.messages_key and self.prompt_key:
            raise ValueError("data.messages_key and data.prompt_key name two layouts. Remove one.")
        return self

    @model_validator(mode="after")
    def _fits_the_convention(self) -> Self:
        if self.convention == "native" and self.loss_on not in ("auto", "assistant"):
            raise ValueError(f"data.loss_on={self.loss_on} needs data.convention=trl. Set that too, or remove it.")
        if self.convention == "native" and self.changed("text_key"):
            raise ValueError("data.text_key needs data.convention=trl, which trains on plain text. Set that too.")
        if self.packing and self.train_weights:
            raise ValueError("data.train_weights draws single rows, and data.packing draws packs. Remove one.")
        return self


class OptimSettings(Section):
    lr: Common[NonNegativeFloat | None] = Field(
        None, description="Peak learning rate. Default: by stage and `model.lora_rank`"
    )
    schedule: Common[Literal["constant", "linear", "cosine"]] = Field("cosine", description="Decay after the warm-up")
    warmup_ratio: Common[Share] = Field(
        0.03, description="Share of the steps over which the learning rate rises, rounded down"
    )
    warmup_steps: Steps | None = Field(None, description="Warm-up steps, in place of `warmup_ratio`")
    warmup_from_zero: bool = Field(False, description="The warm-up's first step has a learning rate of 0, as in verl")
    warmup_round_up: bool = Field(False, description="Round `warmup_ratio`'s steps up, as transformers does")
    min_lr_ratio: Share = Field(0.1, description="Share of the peak learning rate that a decay ends at")
    weight_decay: NonNegativeFloat = Field(0.0, description="AdamW's weight decay, on matrices")
    decay_vectors: bool = Field(False, description="Weight decay on norms and biases too, as in verl")
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="AdamW's betas")
    eps: PositiveFloat = Field(1e-8, description="AdamW's epsilon")
    clip_grad: NonNegativeFloat = Field(1.0, description="Largest global gradient norm; 0 means no clipping")

    @model_validator(mode="after")
    def _floor_needs_decay(self) -> Self:
        if self.schedule == "constant" and self.changed("min_lr_ratio"):
            raise ValueError("optim.min_lr_ratio does nothing with optim.schedule=constant. Choose linear or cosine.")
        if self.warmup_steps and self.changed("warmup_ratio"):
            raise ValueError("optim.warmup_steps and optim.warmup_ratio both set the warm-up. Remove one.")
        return self

    @property
    def peak_lr(self) -> float:
        assert self.lr is not None, "a stage's settings fill in the default"
        return self.lr

    def default_lr(self, lora_rank: int, *, lora: float, full: float) -> None:
        if self.lr is None:
            self.lr = lora if lora_rank else full


class EngineSettings(Section):
    dtype: Literal["auto", "bf16", "fp32"] = Field("auto", description="`auto` is bf16 where the hardware has it")
    max_tokens_per_rank: Common[PositiveInt | None] = Field(
        None,
        description="Tokens per micro-batch. Default: 512 on a CPU; 16384 on a GPU, or down to 4096 in an update "
        "that then recomputes less",
    )
    micro_batch_size: PositiveInt | None = Field(None, description="Most examples, pairs or responses per micro-batch")
    use_token_budget: bool = Field(True, description="Off, a micro-batch size alone decides, for roles that have one")
    ds_config: NotKept[Location] = Field("zero3", description="`zero0` to `zero3`, or a DeepSpeed JSON file")
    param_offload: Roles = Field([], description="The roles whose weights are offloaded to the CPU, or `all`")
    optimizer_offload: Roles = Field([], description="The roles whose optimizer is offloaded to the CPU, or `all`")
    sequence_parallel_size: NotKept[PositiveInt] = Field(1, description="Ranks that share each sequence (Ulysses)")
    expert_parallel_size: NotKept[PositiveInt] = Field(
        1, description="Ranks that [divide a mixture's experts](experts.md#expert-parallelism) among them"
    )
    fused_layers: Switch = Field("auto", description="Compiled norms, rotary positions and SwiGLU. `auto`: on a GPU")
    activation_offload: bool = Field(False, description="Offload the inputs of checkpointed blocks to the CPU")
    mlp_tile_tokens: PositiveInt | None = Field(None, description="Run each dense MLP on so many tokens at a time")
    timeout_minutes: Minutes = Field(60, description="How long a rank waits for the others")
    peak_tflops: PositiveFloat | None = Field(None, description="One device's peak, for MFU. Default: by GPU model")

    def token_budget(self, device: str) -> int:
        return self.max_tokens_per_rank or (512 if device == "cpu" else 16384)

    def update_budgets(self, budget: int, device: str) -> list[int]:
        """The token budgets that an update may choose from. Below 4096 tokens a GPU waits for the host."""
        if device == "cpu" or not self.use_token_budget or self.max_tokens_per_rank:
            return [budget]
        return [budget, *(smaller for smaller in (8192, 4096) if smaller < budget)]

    def group_sizes(self) -> dict[str, int]:
        return {f"engine.{key}": getattr(self, key) for key in ("sequence_parallel_size", "expert_parallel_size")}

    def fuses_layers(self, device: str) -> bool:
        return device == "cuda" if self.fused_layers == "auto" else self.fused_layers

    def require_a_limit(self, has_role_size: bool = False) -> None:
        if not (self.use_token_budget or self.micro_batch_size or has_role_size):
            raise ValueError("engine.use_token_budget=false needs a size in its place. Set engine.micro_batch_size.")


def require_groups_divide(sizes: Mapping[str, int], ranks: int) -> None:
    """`sizes` are those of groups of ranks, by key."""
    for key, size in sizes.items():
        if ranks % size:
            raise ValueError(
                f"{key}={size} does not divide the job's {ranks} rank(s). Change it, or start a multiple of {size} "
                "with trainer.n_gpus_per_node or a launcher."
            )


class TrainerSettings(Section):
    output_dir: Common[NotKept[Location | None]] = Field(
        None, description="The run folder. Default: `outputs/` and the stage's name"
    )
    max_steps: Common[Steps | None] = Field(None, description="End after this many steps")
    total_epochs: Common[Steps | None] = Field(None, description="End after this many epochs. With neither limit: 1")
    seed: Common[Fixed[Annotated[int, Field(ge=0, lt=2**63)]]] = Field(
        0, description="Seeds new weights, data order and sampling"
    )
    val_freq: Common[NonNegativeInt] = Field(
        50, description="Validate every so many steps, besides at the start and the end"
    )
    val_before_train: Free[bool] = Field(True, description="Off, there is no validation at the start to compare with")
    export_merged: bool = Field(True, description="Write `final/`. A LoRA run may make do with `adapter/`")
    report: Free[bool] = Field(True, description="Write `report.html` when the run ends")
    save_freq: Common[Free[NonNegativeInt]] = Field(
        10, description="Save a checkpoint every so many steps; with 0 only at the start, the end and on a signal"
    )
    keep_checkpoints: Free[PositiveInt | None] = Field(
        3, description="The latest to keep, besides the best and the guard's; `null` keeps all"
    )
    resume: Free[NotKept[bool]] = Field(
        True, description="Off, a run that the folder holds is moved aside, and this one starts over"
    )
    resume_from_path: Free[NotKept[Location | None]] = Field(
        None, description="A `global_step_N` of this run, or the path of another run's. Default: the latest"
    )
    logger: Common[
        Free[Annotated[list[Literal["console", "mlflow", "wandb", "tensorboard"]], BeforeValidator(as_list)]]
    ] = Field(
        ["console", "mlflow"],
        description="Where steps are reported: any of `console`, `mlflow`, `wandb`, `tensorboard`",
    )
    project_name: Free[Name] = Field("dsrlhf", description="The MLflow experiment, or W&B project")
    experiment_name: Free[Name | None] = Field(
        None, description="The run's name in the trackers. Default: its folder's"
    )
    n_gpus_per_node: Common[Free[NotKept[Processes | None]]] = Field(
        None, description="Start this many ranks, where no launcher has"
    )
    nnodes: Free[NotKept[PositiveInt]] = Field(1, description="Start them on this many nodes of the hostfile")
    hostfile: Free[NotKept[Location | None]] = Field(
        None, description="DeepSpeed's list of nodes. Default: `/job/hostfile`"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.nnodes > 1 and not self.n_gpus_per_node:
            raise ValueError(f"trainer.nnodes={self.nnodes} needs trainer.n_gpus_per_node. Set it.")
        if self.hostfile and self.nnodes == 1:
            raise ValueError("trainer.hostfile does nothing on one node. Set trainer.nnodes, or remove it.")
        if self.resume_from_path and not self.resume:
            raise ValueError("trainer.resume_from_path contradicts trainer.resume=false. Remove one.")
        return self

    @property
    def ranks(self) -> int | None:
        return self.n_gpus_per_node * self.nnodes if self.n_gpus_per_node else None
