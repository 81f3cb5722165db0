"""The sections that only `dsrlhf ppo` has: its algorithm, teacher, actor, critic and reward."""

from typing import Annotated, Any, Literal, Self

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
from dsrlhf.algorithms.policy_losses import POLICY_LOSSES, Aggregation, PolicyLoss
from dsrlhf.config.marks import Common, Fixed, Free, Mendable, NotKept, Rare
from dsrlhf.config.reward import Part, RewardMix, RewardOptions
from dsrlhf.config.sections import (
    DataSettings,
    Location,
    Locations,
    LoraRank,
    Numbers,
    OptimSettings,
    Repeats,
    Seconds,
    Section,
    Share,
    TokenCount,
    TrainerSettings,
    check_address,
    choose_function,
    describe_choices,
)
from dsrlhf.user_code import UserFunction

KLEstimator = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]


class KLControlSettings(Section):
    type: Literal["fixed", "adaptive", "linear"] = Field(
        "fixed", description="`adaptive` steers the coefficient to a target, and `linear` moves it to `final_coef`"
    )
    kl_coef: Common[NonNegativeFloat | None] = Field(
        None, description="Weight of the KL penalty. Default: 0.05 with a reward model, else 0.001"
    )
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
        if self.enable is None:
            self.enable = self.max_num_gen_batches is not None
        if self.enable and self.max_num_gen_batches is None:
            self.max_num_gen_batches = 10
        return self


class AlgorithmSettings(Section):
    adv_estimator: Common[Mendable[Location]] = Field("gae", description=describe_choices(ESTIMATORS))
    gamma: Share = Field(1.0, description="Discount per token, for a critic and `reinforce_plus_plus`")
    lam: Share | Literal["auto"] = Field(
        "auto", description="GAE's lambda. `auto` follows the responses' length; see [the critic](engine.md#the-critic)"
    )
    norm_adv_by_std_in_grpo: bool = Field(
        True, description="Divide `grpo`'s advantages by their group's standard deviation"
    )
    std_epsilon: PositiveFloat = Field(1e-6, description="Added to the deviation in `grpo` and `lite_ppo`")
    gdpo_parts: Locations = Field([], description="The parts of the reward for `gdpo`, named as in `reward/*` metrics")
    gdpo_weights: Numbers = Field([], description="A weight for each of `gdpo_parts`. Default: 1")
    normalize_advantages: bool | None = Field(
        None, description="Whiten advantages over the whole batch. Default: on for `gae`, `gdpo` and REINFORCE++"
    )
    use_kl_in_reward: bool | None = Field(
        None, description="The KL penalty. Default: see [KL](training-reference.md#kl)"
    )
    kl_penalty: KLEstimator = Field("kl", description="The estimator that is taken off each token's reward")
    clip_kl: bool | None = Field(
        None, description="Bound each token's KL estimate at ±10, in penalty and loss. Default: only `low_var_kl`'s"
    )
    kl_sample_size: Free[NonNegativeInt] = Field(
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


TEACHER_KEY = "DSRLHF_TEACHER_API_KEY"  # the environment variable that holds its server's key


class PolicyTeacherSettings(Section):
    model: Common[NotKept[Location | None]] = Field(
        None, description="A language model with the student's vocabulary, or an adapter, to distil on-policy"
    )
    url: Free[NotKept[Location | None]] = Field(
        None, description="The address of a `vllm serve` of that model, which is then not loaded"
    )
    quantization: Literal["nf4"] | None = Field(None, description="Load it in 4 bits")
    weight: PositiveFloat = Field(
        1.0, description="Weight of its log-prob minus the student's, in each token's advantage"
    )
    clip: PositiveFloat | None = Field(None, description="Bound on that difference, before the weight")
    own_loss: bool = Field(
        False, description="As in verl: take that difference anew in each update, and clip it apart from the reward's"
    )
    timeout_seconds: Seconds = Field(600, description="How long its server may take over one request")
    retries: Free[NonNegativeInt] = Field(5, description="Retries of a failed request, with backoff")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model and (keys := self.changed()):
            raise ValueError(f"teacher.{keys[0]} does nothing without teacher.model. Set that, or remove it.")
        if not self.url:
            if keys := self.changed("timeout_seconds", "retries"):
                raise ValueError(f"teacher.{keys[0]} does nothing without teacher.url. Remove it.")
            return self
        check_address("teacher.url", self.url, TEACHER_KEY)
        if self.quantization:
            raise ValueError("teacher.quantization does nothing with teacher.url. Remove one.")
        return self


KLLoss = Literal["low_var_kl", "k3", "mse", "k2", "abs", "low_var_kl+", "k3+", "kl+", "k1+"]
_MICRO_BATCH = "Replaces `engine.micro_batch_size` for this role"


class PPOOptimSettings(OptimSettings):
    schedule: Literal["constant", "linear", "cosine"] = Field("constant", description="Decay after the warm-up")
    warmup_ratio: Share = Field(0.0, description="Share of the steps over which the learning rate rises, rounded down")


class ActorSettings(Section):
    optim: PPOOptimSettings
    ppo_mini_batch_size: Common[PositiveInt | None] = Field(
        None, description="Prompts per update. Default: the whole batch"
    )
    ppo_epochs: Repeats = Field(1, description="Passes over each batch")
    schedule_by_update: bool = Field(
        False, description="The learning rate's schedule and warm-up count updates, as in TRL, and not steps"
    )
    mask_truncated_completions: bool = Field(
        False, description="A response at the length limit gets no loss and no KL penalty. Its score still counts"
    )
    clip_ratio: PositiveFloat = Field(0.2, description="How far the probability ratio may move from 1")
    clip_ratio_low: PositiveFloat | None = Field(None, description="Replaces `clip_ratio` below 1")
    clip_ratio_high: PositiveFloat | None = Field(None, description="Replaces `clip_ratio` above 1")
    clip_ratio_c: Annotated[float, Field(gt=1)] = Field(3.0, description="The dual clip, for negative advantages")
    tau_pos: PositiveFloat = Field(1.0, description="The sharpness of `sapo`'s gate, for positive advantages")
    tau_neg: PositiveFloat = Field(1.05, description="The sharpness of `sapo`'s gate, for negative advantages")
    entropy_coeff: NonNegativeFloat = Field(0.0, description="Weight of the entropy bonus")
    loss_mode: Common[Mendable[Location]] = Field("vanilla", description=describe_choices(POLICY_LOSSES))
    loss_agg_mode: Aggregation | None = Field(
        None,
        description="`token-mean`, `seq-mean-token-mean`, `seq-mean-token-sum` or `seq-mean-token-sum-norm`, for the "
        "critic too. Default: the first, or the second with `gspo`, `geo_mean` and `sapo`, or the third with "
        "`sequence`",
    )
    policy_agg_mode: Aggregation | None = Field(None, description="Replaces `loss_agg_mode` for the policy loss alone")
    loss_scale_factor: PositiveFloat | None = Field(
        None, description="Divides `seq-mean-token-sum-norm`. Default: `rollout.max_new_tokens`"
    )
    use_kl_loss: bool | None = Field(None, description="The KL as a loss. Default: see [KL](training-reference.md#kl)")
    kl_loss_coef: Common[NonNegativeFloat | None] = Field(
        None,
        description="Weight of the KL loss. Default: 0.05 with a reward model, else "
        "[no such loss](training-reference.md#kl)",
    )
    kl_loss_final_coef: NonNegativeFloat | None = Field(None, description="The KL loss coefficient's final value")
    kl_loss_type: KLLoss = Field("low_var_kl", description="With a `+`, the gradient is `k2`'s")
    kl_loss_by_ratio: bool = Field(False, description="Weight the KL loss by the probability ratio, as TRL does")
    micro_batch_size: Free[PositiveInt | None] = Field(None, description=_MICRO_BATCH)
    _loss: PolicyLoss | UserFunction = PrivateAttr()

    @property
    def loss(self) -> PolicyLoss | UserFunction:
        return self._loss

    @field_validator("kl_loss_type", mode="before")
    @classmethod
    def _has_a_gradient(cls, name: Any) -> Any:
        if name in ("kl", "k1"):
            raise ValueError(
                f"actor.kl_loss_type={name} would not hold the policy back: as a loss its expected gradient is zero. "
                f"Use {name}+, which has the same value and the KL's gradient, or low_var_kl."
            )
        return name

    @model_validator(mode="after")
    def _choose_loss(self) -> Self:
        offered = ("log_probs", "old_log_probs", "ref_log_probs", "advantages", "lengths")
        self._loss = choose_function("actor.loss_mode", self.loss_mode, POLICY_LOSSES, offered)
        if self.loss_agg_mode is None:
            self.loss_agg_mode = self._loss.aggregation if isinstance(self._loss, PolicyLoss) else "token-mean"
        return self


class CriticModelSettings(Section):
    path: NotKept[Location | None] = Field(
        None, description="Where the critic starts. Default: the reward model, else the actor"
    )
    lora_rank: Fixed[LoraRank | None] = Field(None, description="0 means full fine-tuning. Default: as the actor")
    lora_alpha: Fixed[PositiveFloat | None] = Field(
        None, description="With `critic.model.lora_rank`. Default: that rank"
    )

    @model_validator(mode="after")
    def _alpha_needs_rank(self) -> Self:
        if self.lora_alpha and not self.lora_rank:
            raise ValueError("critic.model.lora_alpha does nothing without critic.model.lora_rank. Set that too.")
        return self


class CriticSettings(Section):
    model: CriticModelSettings
    optim: PPOOptimSettings
    ppo_mini_batch_size: PositiveInt | None = Field(None, description="Prompts per update. Default: the actor's")
    ppo_epochs: Repeats | None = Field(None, description="Passes over each batch. Default: the actor's")
    lam: Share | None = Field(
        None, description="Lambda for its targets. Default: 1 under `algorithm.lam=auto`, else `algorithm.lam`"
    )
    calibrate: bool | None = Field(
        None, description="Fit its head's scale and offset to the first batch. Default: on under `algorithm.lam=auto`"
    )
    cliprange_value: PositiveFloat = Field(0.5, description="How far a value may move in one step")
    vf_coef: PositiveFloat = Field(
        1.0, description="Scales the value loss; matters little, as the critic has its own Adam"
    )
    micro_batch_size: Free[PositiveInt | None] = Field(None, description=_MICRO_BATCH)


class ValidationRewardSettings(RewardOptions):
    """Scores only validation, as `val/independent`. Several of model, rule and function are summed."""


class FinalWeights(Section):
    model: float | None = Field(None, description="The reward model's final weight. Default: constant")
    rule: float | None = Field(None, description="The rule's final weight")
    function: float | None = Field(None, description="The function's final weight")
    judge: float | None = Field(None, description="The judge's final weight")


class RewardSettings(RewardMix):
    final_weights: FinalWeights = FinalWeights()
    ramp_steps: PositiveInt | None = Field(None, description="Steps over which weights ramp. Default: the whole run")
    missing_eos_penalty: NonNegativeFloat = Field(
        0.0, description="Subtracted from a response's score at the length limit"
    )
    overlong_buffer: PositiveInt | None = Field(
        None, description="DAPO's penalty grows over this many tokens before the length limit"
    )
    overlong_penalty: PositiveFloat = Field(1.0, description="DAPO's penalty at the length limit")
    verl_manager: Literal["naive", "dapo", "gdpo"] | None = Field(
        None, description="Rules and functions read an episode [as that reward manager of verl's does](verl.md#rewards)"
    )
    micro_batch_size: Free[PositiveInt | None] = Field(None, description=_MICRO_BATCH)
    validation: Rare[ValidationRewardSettings] = ValidationRewardSettings()

    def training_parts(self) -> list[Part]:
        return self.all_parts(dict(self.final_weights))

    def validation_parts(self) -> list[Part]:
        return self.validation.own_parts("reward.validation")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.overlong_penalty != 1 and not self.overlong_buffer:
            raise ValueError("reward.overlong_penalty does nothing without reward.overlong_buffer. Set that too.")
        self.validation.check("reward.validation")
        for source, weight in self.final_weights:
            if weight is not None and not getattr(self, source):
                raise ValueError(f"reward.final_weights.{source} does nothing without reward.{source}. Remove it.")
        if self.ramp_steps and all(part.final_weight is None for part in self.training_parts()):
            raise ValueError("reward.ramp_steps does nothing without reward.final_weights.*. Set one, or remove it.")
        return self


class PPODataSettings(DataSettings):
    max_prompt_length: TokenCount | None = Field(
        None, description="The longest prompt. With it, `data.max_length` defaults to prompt plus response"
    )
    overlong: Literal["drop", "error", "left", "right", "middle"] = Field(
        "drop", description="What becomes of a prompt over the limit. The last three name the part that is cut"
    )


class PPOTrainerSettings(TrainerSettings):
    val_freq: Common[NonNegativeInt] = Field(
        5, description="Validate every so many steps, besides at the start and the end"
    )
    critic_warmup: NonNegativeInt = Field(0, description="First steps in which only the critic trains")
