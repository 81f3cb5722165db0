"""The table of verl's keys, against verl's own config files."""

import pytest
import yaml

from dsrlhf.compat.table import Lacking, Mapped, rule_for
from dsrlhf.compat.values import Hardware
from dsrlhf.compat.verl.command import translate
from dsrlhf.compat.verl.table import (
    DISTILLATION_LOSS,
    FSDP_SFT_DEFAULTS,
    MULTI_TURN,
    TABLES,
    A,
)
from dsrlhf.config.loading import fields
from dsrlhf.config.stages import STAGES
from dsrlhf.errors import InputError
from tests.helpers import real_verl, running

EIGHT_GPUS = Hardware(None, lambda: 8)
each_release = pytest.mark.parametrize("release", real_verl.RELEASES or ["none"])


def leaves(tree, prefix=""):
    found = {}
    for name, value in tree.items():
        found |= leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return found


@real_verl.needed
@each_release
@pytest.mark.sweep(1)
def test_it_has_every_key_of_the_installed_verl(release):
    keys = {(command, key) for command, _, _, tree in real_verl.configs(release) for key in leaves(tree)}
    assert len(keys) > 600
    assert sorted(pair for pair in keys if rule_for(TABLES[pair[0]], pair[1]) is None) == []
    # A native key passes through, so one that verl has too must be in the table by its whole name.
    assert [key for command, key in keys if key in fields(STAGES[command]) and key not in TABLES[command]] == []


@real_verl.needed
@each_release
def test_its_defaults_are_verls(release):
    # These have none here: they follow another key, name a model on the authors' disk, or change only speed.
    exempt = ("critic.model.path", "reward_model.model.path", "model.partial_pretrain", f"{A}rollout.max_num_seqs")
    for command, name, engine, tree in real_verl.configs(release):
        for key, theirs in leaves(tree).items():
            rule = rule_for(TABLES[command], key)
            if theirs is None or "${" in str(theirs) or key in exempt:
                continue
            if isinstance(rule, Lacking):
                assert theirs in rule.harmless, (name, engine, key)
            if isinstance(rule, Mapped) and engine == "fsdp":
                assert (FSDP_SFT_DEFAULTS if name == "sft_trainer" else {}).get(key, rule.default) == theirs, key


@real_verl.needed
@each_release
@pytest.mark.sweep(1)
def test_a_file_with_every_key_at_its_default_is_the_run_that_no_key_gives(release, tmp_path):
    for command, name, engine, tree in real_verl.configs(release):
        (tmp_path / "whole.yaml").write_text(yaml.safe_dump(tree))
        same = ["trainer.n_gpus_per_node=8", "data.val_files=v", "critic.model.path=c"][: 3 if command == "ppo" else 2]
        same += ["model.partial_pretrain=m"] * (name == "sft_trainer")
        whole = running.invoke("verl", command, "--dry-run", "-cp", tmp_path, "-cn", "whole", *same)
        assert whole.exit_code == 0, (name, engine, whole.output)
        if engine == "fsdp":
            bare = running.invoke("verl", command, "--dry-run", *same)
            differing = {line.strip(" \\") for line in whole.stdout.splitlines()} ^ {
                line.strip(" \\") for line in bare.stdout.splitlines()
            }
            speed_only = ("rollout.gpu_memory", "rollout.max_num", "rollout.enforce_eager", "rollout.tensor_model")
            as_the_actor = {"critic.ppo_mini_batch_size=256", "critic.ppo_epochs=1"}
            assert [line for line in differing - as_the_actor if not line.startswith(speed_only)] == []


CORRECTED = {"rollout_is": "token", "rollout_rs": "geometric", "rollout_rs_threshold": 2}
DISTILLED = {
    "distillation.enabled": True,
    "distillation.teacher_model.model_path": "t",
    f"{DISTILLATION_LOSS}.loss_mode": "k1",
    f"{DISTILLATION_LOSS}.use_policy_gradient": True,
}
# Between them, these turn on everything under which a key is read.
CONTEXTS = {
    "ppo": [
        {},
        {
            "data.val_files": "v",
            "algorithm.use_kl_in_reward": True,
            "algorithm.kl_ctrl.type": "adaptive",
            "algorithm.filter_groups.enable": True,
            f"{A}actor.use_kl_loss": True,
            f"{A}actor.loss_agg_mode": "seq-mean-token-sum-norm",
            f"{A}actor.clip_ratio_low": None,
            f"{A}actor.optim.lr_scheduler_type": "cosine",
            "critic.optim.lr_scheduler_type": "cosine",
            f"{A}model.tiled_mlp.enabled": True,
            f"{A}rollout.n": 2,
            f"{A}rollout.val_kwargs.temperature": 1,
            "reward_model.enable": True,
        },
        {f"{A}model.lora_rank": 8, "critic.model.lora_rank": 8, f"{A}actor.policy_loss.loss_mode": "sapo"},
        {f"{A}model.lora.rank": 8, "critic.model.lora.rank": 8, "algorithm.rollout_correction.bypass_mode": True},
        {f"algorithm.rollout_correction.{key}": value for key, value in CORRECTED.items()},
        {"algorithm.adv_estimator": "gdpo", f"{A}rollout.n": 2, "algorithm.gdpo_reward_keys": ["a"]},
        {
            "custom_reward_function.path": "r.py",
            "reward_model.reward_manager": "dapo",
            "reward_model.overlong_buffer.enable": True,
            "reward_model.overlong_buffer.len": 9,
        },
        {"reward_model.reward_manager": "dapo", "trainer.resume_mode": "resume_path", "trainer.resume_from_path": "p"},
        {f"{MULTI_TURN}.enable": True, f"{MULTI_TURN}.tool_config_path": "t.yaml"},
        {f"{A}actor.megatron.router_replay.mode": "R3"},
        DISTILLED,
        DISTILLED | {f"{DISTILLATION_LOSS}.use_task_rewards": False, f"{DISTILLATION_LOSS}.clip_ratio_low": None},
    ],
    "sft": [
        {},
        {"model.lora_rank": 8, "model.tiled_mlp.enabled": True, "optim.lr_scheduler_type": "cosine"},
        {"model.lora.rank": 8, "trainer.resume_mode": "resume_path", "trainer.resume_from_path": "p"},
        {"model.partial_pretrain": "m"},
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["ppo", "sft"])
def test_every_mapped_key_changes_the_run_or_stops_it_and_never_in_silence(command):
    def outcome(given):
        try:
            native = translate(command, {"trainer.n_gpus_per_node": 6} | given, EIGHT_GPUS)
        except InputError as error:
            return str(error), ""
        return native.words, " ".join(native.notices)

    def other_values(key, default):
        if isinstance(default, bool):
            return [not default, default]
        return [3, True, "other"] if default is None else ["other"] if isinstance(default, str | list) else [3]

    usual = [(context, outcome(context)[0]) for context in CONTEXTS[command]]
    assert all(isinstance(words, list) for _, words in usual), usual
    native = fields(STAGES[command], given=["data.chat_template_kwargs.enable_thinking", "data.chat_template_kwargs.*"])
    for name, rule in TABLES[command].items():
        if isinstance(rule, Mapped):
            assert rule.native in native, name
            key = name.replace("*", "thinking")
            changed = (
                (context, words)
                for context, words in usual
                for value in other_values(key, rule.default)
                if outcome(context | {key: value})[0] != words
            )
            found = next(changed, None)
            assert found, key
            usual.sort(key=lambda other: other != found)  # the next key is mostly read under the same context
