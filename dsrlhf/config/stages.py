"""The settings of each stage: its sections, its defaults and the combinations that it refuses."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr, model_validator

from dsrlhf.config import ppo_rules
from dsrlhf.config.env import EnvSettings
from dsrlhf.config.eval import TrainingEvalSettings
from dsrlhf.config.guard import KL_LIMIT, GuardSettings, PPOGuardSettings
from dsrlhf.config.marks import Free, Mendable, Rare
from dsrlhf.config.model import ModelSettings, RewardModelModelSettings
from dsrlhf.config.ppo import (
    ActorSettings,
    AlgorithmSettings,
    CriticSettings,
    PolicyTeacherSettings,
    PPODataSettings,
    PPOTrainerSettings,
    RewardSettings,
)
from dsrlhf.config.preference import DPOAlgorithmSettings, KTOAlgorithmSettings, RewardModelAlgorithmSettings
from dsrlhf.config.reward import Part, TeacherSettings
from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.config.sections import (
    DataSettings,
    EngineSettings,
    OptimSettings,
    ReferenceSettings,
    RewardModelDataSettings,
    Section,
    SFTDataSettings,
    SupervisedDataSettings,
    TrainerSettings,
    require_groups_divide,
)
from dsrlhf.config.syntax import Flat, to_overrides
from dsrlhf.user_code import UserFunction


@dataclass(frozen=True)
class Provenance:
    """Where a stage's settings came from."""

    given: Collection[str] = ()  # the keys that the command gave
    kept: Flat = field(default_factory=dict)  # taken from the run that it resumes
    notices: Collection[str] = ()  # about the names that it used


class StageSettings(Section):
    stage: ClassVar[str]  # names the section of a recipe and the folder in a pipeline
    command: ClassVar[str]
    data_kind: ClassVar[str]

    model: ModelSettings
    data: DataSettings
    engine: Free[EngineSettings]
    trainer: TrainerSettings
    guard: GuardSettings = GuardSettings()
    _provenance: Provenance = PrivateAttr(Provenance())

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def set_provenance(self, provenance: Provenance) -> None:
        self._provenance = provenance

    @classmethod
    def default_output_dir(cls) -> str:
        return f"outputs/{cls.stage}"

    @model_validator(mode="after")
    def _shared_defaults(self) -> Self:
        self.trainer.output_dir = self.trainer.output_dir or self.default_output_dir()
        if self.trainer.max_steps is None and self.trainer.total_epochs is None:
            self.trainer.total_epochs = 1
        if not self.trainer.export_merged and not self.model.lora_rank:
            raise ValueError("trainer.export_merged=false with model.lora_rank=0 would save nothing. Remove one.")
        if self.guard.patience and not (self.data.val_files and self.trainer.val_freq):
            raise ValueError("guard.patience counts validations. Set data.val_files, and trainer.val_freq above 0.")
        return self

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        roles = self.roles()
        self._check_offload("param_offload", list(roles))
        self._check_offload("optimizer_offload", [role for role, trains in roles.items() if trains])
        if self.trainer.ranks:
            self.require_ranks(self.trainer.ranks)
        if self.engine.expert_parallel_size > 1 and self.model.quantization:
            raise ValueError(
                "model.quantization needs the whole model on each rank as it loads, which "
                "engine.expert_parallel_size is there to avoid. Remove one."
            )
        if self.engine.activation_offload and not self.model.gradient_checkpointing:
            raise ValueError(
                "engine.activation_offload moves the inputs of recomputed blocks, and "
                "model.gradient_checkpointing=false recomputes none. Remove one."
            )
        self.engine.require_a_limit(has_role_size=any(map(self.micro_batch_size, roles)))
        return self

    def _check_offload(self, key: str, allowed: list[str]) -> None:
        roles = self.roles()
        for role in getattr(self.engine, key):
            if role in (*allowed, "all"):
                continue
            why = ""
            if role in roles:
                why = " It does not train."
            elif role == "reference" and "actor" in roles and self.model.lora_rank:
                why = " Under LoRA the reference is the actor without its adapter."
            raise ValueError(f"engine.{key} cannot apply to {role}.{why} Choose among {', '.join(allowed)} and all.")

    def notices(self) -> list[str]:
        """For the user: where these settings may not do what they seem to."""
        return [self.kept_notice, *self.provenance.notices] if self.provenance.kept else list(self.provenance.notices)

    @property
    def kept_notice(self) -> str:
        listed = ", ".join(to_overrides(self.provenance.kept))
        return f"The run keeps these settings, as the command does not give them: {listed}."

    @property
    def trains_in_full(self) -> bool:
        """Whether any role is fully fine-tuned."""
        return any(trains and not self.model_of(role).lora_rank for role, trains in self.roles().items())

    @property
    def starts_as_reference(self) -> bool:
        """Whether the run has a reference, which is the model that it starts from."""
        return False

    def quantizes(self, role: str) -> bool:
        """A teacher and an evaluation's judge keep their precision, and so does a critic that trains in full."""
        return bool(self.model.quantization and self.model_of(role).lora_rank) and role not in ("teacher", "eval")

    def model_of(self, role: str) -> ModelSettings:
        """How that role trains, if it does."""
        return self.model

    def micro_batch_size(self, role: str) -> int | None:
        return self.engine.micro_batch_size

    def token_budget(self, role: str, device: str) -> int:
        if not self.engine.use_token_budget and (size := self.micro_batch_size(role)):
            return 2 * size * self.data.max_length  # enough for pairs at full length
        return self.engine.token_budget(device)

    def require_ranks(self, ranks: int) -> None:
        if self.trainer.ranks not in (None, ranks):
            raise ValueError(
                f"trainer.n_gpus_per_node and trainer.nnodes ask for {self.trainer.ranks} rank(s), but the launcher "
                f"started {ranks}. Make them agree, or set trainer.n_gpus_per_node=null and trainer.nnodes=1."
            )
        require_groups_divide(self.group_sizes(), ranks)

    def roles(self) -> dict[str, bool]:
        """The parts that models play in this run, each with whether it trains."""
        return {"model": True} | self._scoring_role("teacher")

    def _scoring_role(self, name: str) -> dict[str, bool]:
        return {name: False} if any(part.loads_weights for part in self.reward_parts()) else {}

    def group_sizes(self) -> dict[str, int]:
        """The settings that must divide the rank count."""
        return self.engine.group_sizes()

    @property
    def output_dir(self) -> Path:
        return Path(str(self.trainer.output_dir))

    def model_paths(self) -> dict[str, str]:
        """Every model that the stage loads, by the key that names it."""
        return {"model.path": self.model.path} | {p.key: p.value for p in self.reward_parts() if p.loads_weights}

    def reward_parts(self, key: str = "data.val_files") -> list[Part]:
        """The models, rules and functions that score the rows of a data setting. Validation has them all."""
        return []

    def eval_parts(self) -> list[Part]:
        """What scores the evaluation, if there is one."""
        return []

    def user_functions(self) -> dict[str, str]:
        """The keys that name an estimator or a loss of the user's, each with its FILE.py:NAME."""
        return {}

    def optimizers(self) -> list[OptimSettings]:
        raise NotImplementedError


class SupervisedSettings(StageSettings):
    data: SupervisedDataSettings
    optim: OptimSettings

    @model_validator(mode="after")
    def _default_lr(self) -> Self:
        self.optim.default_lr(self.model.lora_rank, lora=2e-4, full=1e-5)
        return self

    def optimizers(self) -> list[OptimSettings]:
        return [self.optim]


class PolicySettings(StageSettings):
    """Of a stage that trains a language model."""

    eval: Rare[Free[TrainingEvalSettings]] = TrainingEvalSettings()

    def eval_parts(self) -> list[Part]:
        return self.eval.parts()


class SFTSettings(PolicySettings, SupervisedSettings):
    stage = "sft"
    command = "sft"
    data_kind = "sft"

    data: SFTDataSettings


class RewardModelSettings(SupervisedSettings):
    stage = "rm"
    command = "train-rm"
    data_kind = "preference"

    model: RewardModelModelSettings
    data: RewardModelDataSettings
    algorithm: RewardModelAlgorithmSettings = RewardModelAlgorithmSettings()
    teacher: Rare[TeacherSettings] = TeacherSettings()

    @model_validator(mode="after")
    def _default_lr(self) -> Self:
        self.optim.default_lr(self.model.lora_rank, lora=2e-4, full=5e-4 if self.model.is_config_alone else 1e-5)
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.data.convention == "trl" and self.reward_parts():
            raise ValueError("A teacher reads converted pairs. Remove data.convention=trl.")
        return self

    def reward_parts(self, key: str = "data.val_files") -> list[Part]:
        return self.teacher.own_parts("teacher")


class _WithReference(PolicySettings):
    ref: ReferenceSettings = ReferenceSettings()

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def other_reference(self) -> str | None:
        """The reference's path, where that is neither the starting model nor the base under its adapter."""
        path = self.ref.model.path
        model = self.model
        is_loaded_anyway = path == model.adapter or (path == model.path and not model.merge_reason)
        return None if is_loaded_anyway else path

    @property
    def starts_as_reference(self) -> bool:
        """With an adapter, `model.path` is its base, and so not the starting model."""
        return self.ref.model.path in (None, self.model.adapter or self.model.path)

    @property
    def loads_reference(self) -> bool:
        """Otherwise it is the trained model with its adapter off."""
        return self.has_reference and (bool(self.other_reference) or not self.model.lora_rank)

    def model_paths(self) -> dict[str, str]:
        return super().model_paths() | ({"ref.model.path": self.other_reference} if self.other_reference else {})


class PreferenceSettings(_WithReference, SupervisedSettings):
    """Of a stage that trains a language model on replies that are known to be better or worse."""

    data: SupervisedDataSettings

    @model_validator(mode="after")
    def _default_lr(self) -> Self:
        self.optim.default_lr(self.model.lora_rank, lora=1e-5, full=1e-6)
        return self

    def roles(self) -> dict[str, bool]:
        return {"model": True} | ({"reference": False} if self.loads_reference else {})

    def _require_whole_groups(self, key: str, size: int | None) -> None:
        for batch_key in ("train_batch_size", "final_batch_size"):
            batch = getattr(self.data, batch_key)
            if size and batch and batch % size:
                raise ValueError(f"{key}={size} must divide data.{batch_key}={batch}. Change one.")


class DPOSettings(PreferenceSettings):
    stage = "dpo"
    command = "dpo"
    data_kind = "preference"

    algorithm: DPOAlgorithmSettings = DPOAlgorithmSettings()

    @property
    def has_reference(self) -> bool:
        return self.algorithm.has_reference

    @property
    def starts_as_reference(self) -> bool:
        return self.has_reference and super().starts_as_reference

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.ref.model.path and not self.has_reference:
            raise ValueError(f"ref.model.path does nothing, as {self.algorithm.title} has no reference. Remove it.")
        self._require_whole_groups("algorithm.sft_group_size", self.algorithm.sft_group_size)
        return self


class KTOSettings(PreferenceSettings):
    stage = "kto"
    command = "kto"
    data_kind = "feedback"

    algorithm: KTOAlgorithmSettings = KTOAlgorithmSettings()

    @model_validator(mode="after")
    def _check_kl(self) -> Self:
        if self.algorithm.has_kl and 1 in (self.data.train_batch_size, self.data.final_batch_size):
            raise ValueError(
                "KTO estimates its KL by giving each prompt another row's reply, so a batch needs two rows. "
                "Raise data.train_batch_size, which costs no memory, or set algorithm.loss=apo_zero_unpaired."
            )
        self._require_whole_groups("algorithm.kl_group_size", self.algorithm.kl_group_size)
        self._require_whole_groups("algorithm.kl_rotation_size", self.algorithm.kl_rotation_size)
        return self


class PPOSettings(_WithReference):
    stage = "ppo"
    command = "ppo"
    data_kind = "prompt"

    data: PPODataSettings
    trainer: PPOTrainerSettings
    guard: PPOGuardSettings = PPOGuardSettings()
    actor: ActorSettings
    critic: CriticSettings
    rollout: RolloutSettings
    reward: RewardSettings
    algorithm: AlgorithmSettings
    env: Mendable[EnvSettings] = EnvSettings()
    teacher: PolicyTeacherSettings = PolicyTeacherSettings()

    @model_validator(mode="before")
    @classmethod
    def _default_reward(cls, given: Any) -> Any:
        return ppo_rules.with_reward_and_estimator(given) if isinstance(given, dict) else given

    @property
    def has_reward(self) -> bool:
        """Beside a teacher, tools alone do not count as one."""
        return bool(self.reward.training_parts() or self.env.own_code or (self.env.tools and not self.teacher.model))

    @property
    def has_reference(self) -> bool:
        """Distillation alone needs none, unless a setting asks for it."""
        has_kl_term = self.algorithm.use_kl_in_reward or self.actor.use_kl_loss
        return self.has_reward or bool(has_kl_term or self.ref.model.path) or "ref_log_probs" in self.actor.loss.needs

    @property
    def loads_teacher(self) -> bool:
        return bool(self.teacher.model) and not self.teacher.url

    def quantizes(self, role: str) -> bool:
        return bool(self.teacher.quantization) if role == "teacher" else super().quantizes(role)

    @model_validator(mode="after")
    def _ppo_defaults(self) -> Self:
        if not (self.has_reward or self.teacher.model):
            raise ValueError("PPO needs a reward: set reward.model, reward.rule or reward.function.")
        self.actor.optim.default_lr(self.model.lora_rank, lora=5e-5, full=1e-6)
        if self.algorithm.has_critic:
            lowest_lr = 1e-4 if self.model_of("critic").lora_rank else 1e-5
            ppo_rules.choose_critic(self.critic, self.algorithm, self.actor.optim.peak_lr, lowest_lr)
        if self.algorithm.compares_groups and "n" not in self.rollout.model_fields_set:
            self.rollout.n = 8
        if self.data.max_prompt_length and "max_length" not in self.data.model_fields_set:
            self.data.max_length = self.data.max_prompt_length + self.rollout.max_new_tokens
        ppo_rules.choose_kl(self.actor, self.algorithm, self.reward, by_default=self.has_reward)
        self.guard.kl_limit = self.guard.kl_limit or max(KL_LIMIT, self.algorithm.kl_ctrl.target_kl or 0)
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        ppo_rules.check_combinations(self)
        return self

    def roles(self) -> dict[str, bool]:
        critic = {"critic": True} if self.algorithm.has_critic else {}
        reference = {"reference": False} if self.loads_reference else {}
        teacher = {"teacher": False} if self.loads_teacher else {}
        return {"actor": True} | critic | reference | teacher | self._scoring_role("reward")

    def notices(self) -> list[str]:
        return [*super().notices(), *ppo_rules.notices(self.actor, self.critic, self.algorithm, self.reward)]

    def model_of(self, role: str) -> ModelSettings:
        own = self.critic.model
        if role != "critic" or own.lora_rank is None:
            return self.model
        return self.model.model_copy(update={"lora_rank": own.lora_rank, "lora_alpha": own.lora_alpha, "adapter": None})

    def micro_batch_size(self, role: str) -> int | None:
        own = {"critic": self.critic.micro_batch_size, "reward": self.reward.micro_batch_size}
        return own.get(role, self.actor.micro_batch_size) or self.engine.micro_batch_size

    def group_sizes(self) -> dict[str, int]:
        return super().group_sizes() | {"rollout.tensor_model_parallel_size": self.rollout.tensor_model_parallel_size}

    def user_functions(self) -> dict[str, str]:
        found = {}
        if isinstance(self.algorithm.estimator, UserFunction):
            found["algorithm.adv_estimator"] = self.algorithm.adv_estimator
        if isinstance(self.actor.loss, UserFunction):
            found["actor.loss_mode"] = self.actor.loss_mode
        return found

    def model_paths(self) -> dict[str, str]:
        critic = self.critic.model.path if self.algorithm.has_critic else None
        teacher = self.teacher.model if self.loads_teacher else None
        own = {"critic.model.path": critic, "teacher.model": teacher}
        return super().model_paths() | {key: path for key, path in own.items() if path}

    def reward_parts(self, key: str = "data.val_files") -> list[Part]:
        return self.reward.training_parts() + (self.reward.validation_parts() if key == "data.val_files" else [])

    def optimizers(self) -> list[OptimSettings]:
        return [self.actor.optim, self.critic.optim] if self.algorithm.has_critic else [self.actor.optim]


STAGES: dict[str, type[StageSettings]] = {
    kind.stage: kind for kind in (SFTSettings, RewardModelSettings, DPOSettings, KTOSettings, PPOSettings)
}
