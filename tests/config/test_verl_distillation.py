"""verl's on-policy distillation, as `teacher.*`."""

import pytest
import torch

from dsrlhf.algorithms.policy_losses import policy_loss
from tests.config.test_verl_command import dry_run, has, no_launcher, settings_of  # noqa: F401

L = "distillation.distillation_loss."
T = "distillation.teacher_models."
TEACHER = f"distillation.enabled=True {T}teacher_model.model_path=big data.train_batch_size=256"
K1 = "L.loss_mode=k1 L.use_policy_gradient=True"
ALONE = f"{K1} L.use_task_rewards=False"


def words(line):
    return f"{TEACHER} {line}".replace("L.", L).replace("T.", T).split()


def test_beside_a_reward_the_run_is_otherwise_the_same():
    grpo = "algorithm.adv_estimator=grpo A.rollout.n=4 A.actor.use_kl_loss=True"
    taught = settings_of(*words(f"{K1} {grpo} L.distillation_loss_coef=0.5 L.loss_max_clamp=10"))
    plain = settings_of(*words(f"{grpo} distillation.enabled=False"))
    differing = {key: value for key, value in taught.items() if plain[key] != value}
    assert differing == {"teacher.model": "big", "teacher.weight": 0.5, "teacher.clip": 10}


def test_alone_the_actors_own_loss_is_dropped_and_its_keys_are_listed():
    dropped = "algorithm.adv_estimator=gae A.actor.use_kl_loss=True A.actor.entropy_coeff=0.1"
    dropped += " A.actor.clip_ratio_high=0.3 A.actor.policy_loss.loss_mode=gspo L.distillation_loss_coef=0.5"
    line = words(f"{ALONE} {dropped} L.clip_ratio_low=0.1")
    expected = {"algorithm.adv_estimator": "reinforce", "algorithm.normalize_advantages": False, "reward.rule": None}
    expected |= {"actor.use_kl_loss": False, "actor.entropy_coeff": 0, "actor.loss_mode": "vanilla"}
    expected |= {"actor.clip_ratio_low": 0.1, "actor.clip_ratio_high": 0.2, "teacher.weight": 1, "teacher.clip": None}
    has(settings_of(*line), expected)
    (notice,) = [text for text in dry_run(*line).stderr.splitlines() if "cannot change" in text]
    for key in ("adv_estimator", "use_kl_loss", "entropy_coeff", "actor.clip_ratio_high", "distillation_loss_coef"):
        assert key in notice


def test_a_reference_that_is_not_loaded_is_not_blamed_on_lora():
    refusal = dry_run(*words(f"{ALONE} engine.param_offload=reference")).stderr
    assert "cannot apply to reference. Choose among actor, teacher and all" in refusal


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{ALONE} data.val_files=v", {"reward.rule": None, "reward.validation.rule": "verl"}),
        (
            f"{ALONE} data.val_files=v custom_reward_function.path=r.py",
            {"reward.function": None, "reward.validation.function": "r.py:compute_score"},
        ),
        (
            f"{ALONE} data.val_files=v reward_model.enable=True reward_model.model.path=rm",
            {"reward.model": None, "reward.validation.model": "rm"},
        ),
        (f"{ALONE} A.actor.loss_agg_mode=seq-mean-token-sum", {"actor.loss_agg_mode": "seq-mean-token-sum"}),
        (f"{ALONE} L.clip_ratio=0.3 L.clip_ratio_high=null", {"actor.clip_ratio_high": 0.3}),
        (f"{ALONE} A.model.lora_adapter_path=a", {"model.adapter": "a"}),
        (f"{ALONE} A.ref.fsdp_config.param_offload=True", {"engine.param_offload": []}),
        (f"{ALONE} A.ref.fsdp_config.param_offload=True A.ref.model.path=r", {"engine.param_offload": ["reference"]}),
        (f"{K1} A.ref.fsdp_config.param_offload=True", {"engine.param_offload": ["reference"]}),
        (f"{K1} +T.maths.model_path=other +T.maths.key=gsm8k", {"teacher.model": "other"}),
        (f"{K1} T.teacher_model.model_path=null distillation.teacher_model.model_path=old", {"teacher.model": "old"}),
        (f"{K1} A.actor.clip_ratio_high=0.28", {"actor.clip_ratio_high": 0.28}),
        ("L.loss_mode=k2", {"teacher.model": "big", "teacher.weight": 1}),
    ],
)
def test_each_key_acts(line, expected):
    has(settings_of(*words(line)), expected)


def test_backpropagating_k2_is_the_policy_gradient_of_k1():
    student = torch.tensor([-0.1, -2.0, -5.0], requires_grad=True)
    teacher = torch.tensor([-3.0, -0.5, -5.0])
    advantages = teacher - student.detach()
    losses, _ = policy_loss(student, student.detach(), advantages, clip_low=0.2, clip_high=0.2, dual_clip=3)
    (ours,) = torch.autograd.grad(losses.sum(), student)
    (direct,) = torch.autograd.grad((student - teacher).square().sum() / 2, student)
    torch.testing.assert_close(ours, direct)


def test_several_updates_to_a_batch_give_the_teacher_its_own_loss():
    assert "own_loss" not in dry_run(*words(K1)).stdout
    assert "teacher.own_loss=true" in dry_run(*words(f"{K1} A.actor.ppo_epochs=2")).stdout
    assert "teacher.own_loss=true" in dry_run(*words(f"{K1} A.actor.ppo_mini_batch_size=64")).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", f"loss_mode=k3 asks for what dsrlhf lacks: backpropagating that divergence; set {L}loss_mode=k1 and"),
        ("L.loss_mode=forward_kl_topk", "loss_mode=forward_kl_topk asks for"),
        ("L.loss_mode=k1", "use_policy_gradient=True"),
        ("L.loss_mode=k2 L.use_policy_gradient=True", "that divergence as an advantage"),
        ("L.loss_mode=k2 L.loss_max_clamp=10", "loss_mode=k2 asks for"),
        ("L.loss_mode=k2 A.actor.ppo_epochs=2", "loss_mode=k2 asks for"),
        ("L.loss_mode=k2 algorithm.rollout_correction.rollout_is=token", "loss_mode=k2 asks for"),
        (f"{K1} +T.a.model_path=a +T.b.model_path=b", "b.model_path=b asks for what dsrlhf lacks: more than one"),
        (f"{K1} T.teacher_model.model_path=null", "needs distillation.teacher_models.teacher_model.model_path"),
        (f"{K1} L.policy_loss_mode=gspo", "policy_loss_mode=gspo asks for"),
        (f"{K1} A.actor.policy_loss.loss_mode=cispo", "beside cispo for the rewards"),
        (f"{K1} A.actor.ppo_epochs=2 A.actor.clip_ratio_high=0.28", "0.2 for the teacher and 0.28 for the rewards"),
        (f"{K1} algorithm.rollout_correction.bypass_mode=True", "bypass_mode; turn that off"),
        (f"{K1} A.rollout.temperature=0.7", "temperature=0.7 asks for"),
        (f"{ALONE} algorithm.filter_groups.enable=True", "filter_groups.enable=True asks for"),
        (f"{K1} L.loss_max_clamp=-1", f"teacher.clip comes from {L}loss_max_clamp"),
        (f"{K1} +L.tail_mass=1", "has the key"),
    ],
)
def test_refusals(line, message):
    result = dry_run(*words(line))
    assert result.exit_code == 2
    assert message in result.stderr
