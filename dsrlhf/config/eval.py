"""An evaluation's prompts and how they are scored, and the settings of the commands that sample outside a run."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from dsrlhf.config.env import EnvSettings
from dsrlhf.config.marks import NotKept
from dsrlhf.config.reward import KINDS, Part, RewardOptions, ScoringSettings
from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.config.sections import EngineSettings, Location, Locations, Responses, Section, TemplateSettings, TokenCount


class EvalSettings(RewardOptions):
    files: NotKept[Locations] = Field(
        [], description="Held-out prompts. With no reward named, `data_source` selects a rule"
    )
    mt_bench: NotKept[Location | None] = Field(
        None, description="In place of `files`: a folder with MT-Bench's official files"
    )
    limit: PositiveInt | None = Field(None, description="Take this many prompts, spread evenly over them all")
    n: Responses = Field(1, description="Responses per prompt, and the largest k of pass@k")
    temperature: NonNegativeFloat | None = Field(
        None, description="Default: 0 for one response and 1 for several; for MT-Bench, by category"
    )
    max_new_tokens: TokenCount | None = Field(None, description="Default: 1024, or half the context if that is less")
    max_length: TokenCount | None = Field(None, description="Longest prompt plus response. Default: 8192")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = Field(0, description="For sampling; the same for every model")

    @property
    def has_task(self) -> bool:
        return bool(self.files or self.mt_bench)

    def parts(self) -> list[Part]:
        return self.own_parts("eval") if self.has_task else []

    def _may_lack_a_reward(self) -> bool:
        """With eval.rule=null, an environment's rewards are the whole score."""
        return "rule" in self.model_fields_set

    @model_validator(mode="after")
    def _one_task_and_one_scorer(self) -> Self:
        if self.files and self.mt_bench:
            raise ValueError("Set eval.files or eval.mt_bench, not both.")
        if self.files and not self.is_set and not self._may_lack_a_reward():
            self.rule = "auto"
        if len(self.kinds) > 1:
            raise ValueError("Set only one of eval.model, eval.rule, eval.function and eval.judge.")
        if self.mt_bench and not self.judge:
            raise ValueError("MT-Bench needs eval.judge: a local model, or a model's name at eval.judge_url.")
        if self.mt_bench and (keys := self.changed("n", "judge_mode", "judge_prompt", "judge_scale")):
            raise ValueError(f"eval.{keys[0]} does nothing with eval.mt_bench, which sets its own. Remove it.")
        self.check("eval")
        return self


class TrainingEvalSettings(EvalSettings):
    enabled: bool = Field(True, description="Off, the other `eval.*` keys are left unused")
    every_steps: PositiveInt | None = Field(None, description="Evaluate this often, besides at the start and the end")
    every_epochs: PositiveInt | None = Field(None, description="Evaluate every so many epochs")

    def parts(self) -> list[Part]:
        return super().parts() if self.enabled else []

    def _may_lack_a_reward(self) -> bool:
        return False

    @model_validator(mode="after")
    def _keys_need_a_task(self) -> Self:
        if self.enabled and not self.has_task and (keys := self.changed()):
            raise ValueError(f"eval.{keys[0]} does nothing without eval.files or eval.mt_bench. Set one, or remove it.")
        return self


class EvalDataSettings(TemplateSettings):
    prompt_key: Location | None = Field(None, description="The prompt's column, or `COLUMN.FIELD`. Default: detected")
    convention: Literal["native", "trl"] = Field(
        "native", description="With `trl`, a `prompt` that is plain text gets no chat template"
    )
    fetch_images: bool = Field(False, description="Fetch the images that rows give by a web address")


class EvalCommandSettings(ScoringSettings):
    """Of `dsrlhf eval` with language models. `reward.*` is for a mix, in place of the one scorer of `eval.*`."""

    eval: EvalSettings
    data: EvalDataSettings = EvalDataSettings()
    rollout: RolloutSettings
    env: EnvSettings = EnvSettings()

    def parts(self) -> list[Part]:
        return self.eval.parts() or self.reward.all_parts()

    @model_validator(mode="before")
    @classmethod
    def _scored_otherwise(cls, given: Any) -> Any:
        """Then `eval.rule` does not default to `auto`."""
        if isinstance(given, dict):
            has_reward = any(given.get("reward", {}).get(name) for name in (*KINDS, "parts"))
            if has_reward or any(map(given.get("env", {}).get, ("factory", "agent"))):
                return given | {"eval": {"rule": None} | given.get("eval", {})}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.eval.has_task:
            raise ValueError("Name the prompts, with --data FILE or --mt-bench FOLDER.")
        if self.eval.is_set and self.reward.all_parts():
            raise ValueError(f"Set eval.{self.eval.kinds[0]} or reward.*, not both.")
        if not (self.parts() or self.env.is_set):
            self.eval.rule = "auto"
        if ranking := next((part for part in self.parts() if part.ranks), None):
            raise ValueError(
                f"{ranking.prefix}.judge_mode=rank gives scores that compare only within one group, and so measures no "
                "model. Name another reward, such as the same judge with --judge."
            )
        if set(self.engine.param_offload) - {"all"}:
            raise ValueError("Nothing trains here, so the only offload is engine.param_offload=all.")
        if self.env.is_set and self.eval.mt_bench:
            raise ValueError("MT-Bench is asked without an environment. Remove env.*.")
        if self.eval.mt_bench and (keys := self.data.changed("prompt_key", "convention")):
            raise ValueError(f"data.{keys[0]} does nothing with MT-Bench. Remove it.")
        if keys := self.rollout.changed("n", "temperature", "max_new_tokens"):
            raise ValueError(f"Set eval.{keys[0]} in place of rollout.{keys[0]}.")
        self.rollout.allow_temperature("eval.temperature", self.eval.temperature)
        _check_sampling(self.rollout, self.parts())
        return self


class PairOptions(Section):
    files: Locations = Field([], description="Held-out pairs")
    limit: PositiveInt | None = Field(None, description="Take this many pairs, spread evenly over them all")
    label: str | None = Field(None, description="The classifier's label to reward, by name or number")
    input: str = Field("auto", description="What the model reads")

    @property
    def reading(self) -> RewardOptions:
        return RewardOptions.model_validate({"label": self.label, "input": self.input})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.files:
            raise ValueError("Name the pairs, with --data FILE.")
        if self.input not in (choices := get_args(RewardOptions.model_fields["input"].annotation)):
            raise ValueError(f"eval.input={self.input} is none of {', '.join(choices)}.")
        return self


class PairEvalSettings(Section):
    """Of `dsrlhf eval` with reward models."""

    eval: PairOptions
    engine: EngineSettings

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.engine.optimizer_offload or set(self.engine.param_offload) - {"all"}:
            raise ValueError("Nothing trains here, so the only offload is engine.param_offload=all.")
        self.engine.require_a_limit()
        return self


class SamplingSettings(ScoringSettings):
    """Of `dsrlhf data pairs`, `best` and `filter`."""

    rollout: RolloutSettings
    data: TemplateSettings = TemplateSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_sampling(self.rollout, self.reward.all_parts())
        return self


def _check_sampling(rollout: RolloutSettings, parts: list[Part]) -> None:
    for part in parts:
        rollout.require_another_server(f"{part.prefix}.judge_url", part.options.judge_url)
    validation_keys = ("val_temperature", "val_top_p", "val_top_k", "val_n")
    correction_keys = ("importance_cap", "importance_level", "importance_floor", "normalize_importance", "reject")
    training_keys = ("bypass_old_log_probs", "max_logprob_gap", "merge_lora", "max_staleness", "partial_tokens")
    if keys := rollout.changed(*validation_keys, *correction_keys, *training_keys, "routing_replay"):
        raise ValueError(f"rollout.{keys[0]} acts only in training. Remove it.")
