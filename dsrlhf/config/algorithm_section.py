"""Which algorithm the PPO loop runs: its advantages, and where the KL to the reference enters."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from dsrlhf.algorithms.advantages import ESTIMATORS, Estimator
from dsrlhf.config.function_choice import choose_function, describe_choices
from dsrlhf.config.sections import Location, Locations, Numbers, Section, Share
from dsrlhf.user_code import UserFunction

KLEstimator = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]


class KLControlSettings(Section):
    type: Literal["fixed", "adaptive", "linear"] = Field(
        "fixed", description="`adaptive` steers the coefficient to a target, and `linear` moves it to `final_coef`"
    )
    kl_coef: NonNegativeFloat | None = Field(None, description="Default: 0.05 with a reward model, else 0.001")
    target_kl: PositiveFloat | None = Field(
        None, description="Per token. Default for `adaptive`: 0.1. Otherwise it only raises the guard's KL limit"
    )
    horizon: PositiveInt | None = Field(None, description="In sequences, for `adaptive`. Default: 10000")
    final_coef: NonNegativeFloat | None = Field(None, description="The coefficient's final value. It implies `linear`")
    ramp_steps: PositiveInt | None = Field(
        None, description="The step at which the coefficient's ramp ends, the KL loss's too. Default: the last"
    )

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        if self.final_coef is not None and "type" not in self.model_fields_set:
            self.type = "linear"
        if (self.type == "linear") != (self.final_coef is not None):
            raise ValueError("algorithm.kl_ctrl.type=linear and algorithm.kl_ctrl.final_coef go together. Set both.")
        if self.type == "adaptive":
            if self.kl_coef == 0:
                raise ValueError("An adaptive coefficient cannot grow from 0. Raise algorithm.kl_ctrl.kl_coef.")
            self.target_kl = self.target_kl or 0.1
            self.horizon = self.horizon or 10_000
        return self


class FilterGroupsSettings(Section):
    enable: bool | None = Field(None, description="Dynamic sampling: replace prompts whose responses all score alike")
    max_num_gen_batches: PositiveInt | None = Field(
        None, description="Most batches that a step samples for that. Default: 10. It implies `enable`"
    )
    metric: str = Field(
        "score",
        description="What must differ: `score`, `reward` (with the length penalties), or a part such as `acc` of the "
        "function's dict",
    )

    @model_validator(mode="after")
    def _defaults(self) -> Self:
        self.enable = bool(self.max_num_gen_batches) if self.enable is None else self.enable
        self.max_num_gen_batches = self.max_num_gen_batches or (10 if self.enable else None)
        return self


class AlgorithmSettings(Section):
    adv_estimator: Location = Field("gae", description=describe_choices(ESTIMATORS))
    gamma: Share = Field(1.0, description="Discount per token, for a critic and `reinforce_plus_plus`")
    lam: Share | Literal["auto"] = Field(
        "auto", description="GAE's lambda. `auto` follows the responses' length; see [the critic](engine.md#the-critic)"
    )
    norm_adv_by_std_in_grpo: bool = Field(
        True, description="Divide `grpo`'s advantages by their group's standard deviation"
    )
    gdpo_parts: Locations = Field([], description="The parts of the reward for `gdpo`, named as in `reward/*` metrics")
    gdpo_weights: Numbers = Field([], description="A weight for each of `gdpo_parts`. Default: 1")
    normalize_advantages: bool | None = Field(
        None, description="Whiten advantages over the whole batch. Default: on for `gae`, `gdpo` and REINFORCE++"
    )
    use_kl_in_reward: bool | None = Field(None, description="The KL penalty. Default: see [KL](rl.md#kl)")
    kl_penalty: KLEstimator = Field("kl", description="The estimator that is taken off each token's reward")
    clip_kl: bool | None = Field(
        None, description="Bound each token's KL estimate at ±10, in penalty and loss. Default: only `low_var_kl`'s"
    )
    kl_sample_size: NonNegativeInt = Field(
        64, description="Responses on which KL is measured while no penalty or loss uses the reference; 0 means all"
    )
    kl_ctrl: KLControlSettings
    skip_rejected: bool = Field(
        False,
        description="As in verl: the tokens that `rollout.reject` rejects count in no advantage and no value loss",
    )
    filter_groups: FilterGroupsSettings = FilterGroupsSettings(enable=False)
    _estimator: Estimator | UserFunction = PrivateAttr()

    @property
    def estimator(self) -> Estimator | UserFunction:
        return self._estimator

    @property
    def has_critic(self) -> bool:
        return "values" in self.estimator.needs

    @property
    def compares_groups(self) -> bool:
        return "groups" in self.estimator.needs

    @property
    def usually_whitens(self) -> bool:
        return isinstance(self.estimator, Estimator) and self.estimator.whiten

    @property
    def usually_has_kl_loss(self) -> bool:
        return isinstance(self.estimator, Estimator) and self.estimator.kl_as_loss

    @field_validator("lam", mode="wrap")
    @classmethod
    def _number_or_auto(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(f"algorithm.lam={given!r}: give a number from 0 to 1, or auto.") from None

    @model_validator(mode="after")
    def _choose_estimator(self) -> Self:
        offered = ("rewards", "mask", "values", "groups")
        self._estimator = choose_function("algorithm.adv_estimator", self.adv_estimator, ESTIMATORS, offered)
        if self.normalize_advantages is None:
            self.normalize_advantages = self.usually_whitens
        if "part_scores" in self.estimator.needs and not self.gdpo_parts:
            raise ValueError("gdpo needs algorithm.gdpo_parts, such as [function/accuracy,function/format]. Set it.")
        if len(self.gdpo_weights) not in (0, len(self.gdpo_parts)):
            raise ValueError("algorithm.gdpo_weights needs one weight for each of algorithm.gdpo_parts.")
        return self


class DPOAlgorithmSettings(Section):
    beta: PositiveFloat = Field(0.1, description="Scales the margin. Higher keeps the model nearer to the reference")
