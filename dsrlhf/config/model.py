"""The `model.*` settings: which model trains, and how."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PrivateAttr,
    model_validator,
)

from dsrlhf.config.marks import Common, Fixed, Free, NotKept
from dsrlhf.config.sections import (
    Beta,
    Location,
    Locations,
    LoraRank,
    Name,
    Section,
    Switch,
    TokenCount,
    as_json,
    as_list,
)
from dsrlhf.config.syntax import is_jinja

PROCESSOR_KWARGS = "model.processor_kwargs"
PEFT_DEFAULT = "peft-default"  # in model.lora_targets: the layers that peft adapts in that architecture


class ModelSettings(Section):
    path: Common[NotKept[Location]] = Field(description="Hub name or folder of the model to train, or of an adapter")
    adapter: NotKept[Location | None] = Field(
        None, description="A peft adapter to [go on training](training-reference.md#from-an-adapter)"
    )
    lora_rank: Common[Fixed[LoraRank]] = Field(32, description="0 means full fine-tuning")
    lora_alpha: Fixed[PositiveFloat | None] = Field(
        None, description="Adapters are scaled by alpha / rank. Default: the rank"
    )
    lora_targets: Fixed[Locations] = Field(
        [], description=f"Layer names to adapt, or `{PEFT_DEFAULT}`. Default: every linear layer in the blocks"
    )
    lora_dropout: Beta = Field(
        0.0, description="Share of the adapters' inputs [left out of an update](training-reference.md#dropout)"
    )
    lora_experts: Fixed[bool] = Field(True, description="Adapt fused experts too, each with matrices of that rank")
    quantization: Common[Fixed[Literal["nf4"] | None]] = Field(
        None, description="`nf4`: a [4-bit frozen base](sft.md#qlora) under LoRA"
    )
    language_model_only: Fixed[bool] = Field(
        False, description="Load and export only a multimodal checkpoint's language model, if it has a class"
    )
    train_vision: Fixed[Switch] = Field(
        False,
        description="The [vision tower](training-reference.md#the-vision-tower) trains too. "
        "`auto`: if the data has images",
    )
    processor_kwargs: Fixed[Annotated[dict[str, Any], AfterValidator(as_json)]] = Field(
        {}, description="A setting of the model's [processor](images.md#size), such as `max_pixels`. Exports keep it"
    )
    add_tokens: Fixed[Annotated[list[Name], BeforeValidator(as_list), Field(max_length=4096)]] = Field(
        [], description="[New special tokens](training-reference.md#new-tokens), whose embeddings train under LoRA too"
    )
    train_token_rows: Fixed[bool] = Field(
        True, description="Under LoRA, also train the untrained embeddings of added tokens that the replies use"
    )
    gradient_checkpointing: Free[Switch] = Field(
        "auto", description="Recompute each block in the backward pass. `auto`: only as many as memory requires"
    )
    chat_template: NotKept[Location | None] = Field(
        None, description="A Jinja file, or Jinja text, that replaces the model's chat template"
    )
    max_position_embeddings: TokenCount | None = Field(
        None, description="Replaces the context length in the config of a model with rotary positions"
    )
    router_aux_loss_coef: NonNegativeFloat | None = Field(
        None, description="Weight of a mixture of experts' load-balancing loss. Default: the one in its config"
    )
    trust_remote_code: NotKept[bool] = Field(
        False, description="Let the run's models execute code from their repositories"
    )
    _merge_reason: str | None = PrivateAttr(None)

    @property
    def merge_reason(self) -> str | None:
        """Why `adapter` is merged into the base before training, if it is."""
        return self._merge_reason

    def merge_adapter_first(self, reason: str) -> None:
        self._merge_reason = reason

    @property
    def template_file(self) -> Path | None:
        return Path(self.chat_template) if self.chat_template and not is_jinja(self.chat_template) else None

    @model_validator(mode="before")
    @classmethod
    def _adapter_names_its_base(cls, given: Any) -> Any:
        has_only_adapter = isinstance(given, dict) and given.get("adapter") and not given.get("path")
        return given | {"path": given["adapter"]} if has_only_adapter else given

    @model_validator(mode="after")
    def _tokens_differ(self) -> Self:
        if len(set(self.add_tokens)) < len(self.add_tokens):
            raise ValueError("model.add_tokens lists a token twice. Keep one.")
        return self

    @model_validator(mode="after")
    def _images_need_the_tower(self) -> Self:
        if self.language_model_only and (keys := self.changed("train_vision", "processor_kwargs")):
            raise ValueError(f"model.{keys[0]} does nothing with model.language_model_only. Remove one.")
        return self

    @model_validator(mode="after")
    def _lora_keys_need_lora(self) -> Self:
        if self.lora_rank == 0 and (self.lora_alpha or self.lora_targets):
            raise ValueError("model.lora_alpha and model.lora_targets do nothing with model.lora_rank=0. Remove them.")
        if self.lora_rank == 0 and self.lora_dropout:
            raise ValueError("model.lora_dropout does nothing with model.lora_rank=0. Remove it.")
        if self.lora_rank == 0 and self.quantization:
            raise ValueError("model.quantization is for frozen weights, and model.lora_rank=0 trains them. Remove one.")
        return self


class RewardModelModelSettings(ModelSettings):
    tokenizer: Fixed[NotKept[Location | None]] = Field(
        None, description="For a `model.path` that is a config file. Default: its folder"
    )

    @property
    def is_config_alone(self) -> bool:
        return self.path.endswith(".json")

    @model_validator(mode="after")
    def _random_weights_train_in_full(self) -> Self:
        if self.tokenizer and not self.is_config_alone:
            raise ValueError("model.tokenizer applies only where model.path is a config file. Remove it.")
        if self.is_config_alone:
            if (self.lora_rank and "lora_rank" in self.model_fields_set) or self.lora_alpha or self.lora_targets:
                raise ValueError("A model that starts from a config has no weights to adapt. Set model.lora_rank=0.")
            if keys := self.changed("adapter", "quantization"):
                raise ValueError(f"A model that starts from a config has no weights to adapt. Remove model.{keys[0]}.")
            self.lora_rank = 0
        return self
