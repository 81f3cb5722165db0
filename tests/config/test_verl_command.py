"""`dsrlhf verl --dry-run`: Hydra's syntax, verl's defaults, and what is said of each key."""

import shlex
import time

import pytest
import yaml

from dsrlhf.compat.verl.hydra_syntax import read_command_line
from dsrlhf.config.loading import dotted
from tests.helpers import real_verl, running

A = "actor_rollout_ref."


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setattr("dsrlhf.cli.compat._count_gpus", lambda: 0)


def dry_run(*words, command="ppo"):
    return running.invoke("verl", command, "--dry-run", *(word.replace("A.", A) for word in words))


def settings_of(*words, command="ppo"):
    """By running the command that it prints."""
    result = dry_run(*words, command=command)
    assert result.exit_code == 0, result.output
    program, *printed = shlex.split(result.stdout.replace("\\\n", ""))
    native = running.invoke(*printed, "--dry-run")
    assert (program, native.exit_code) == ("dsrlhf", 0), native.output
    return dotted(yaml.safe_load(native.stdout))


def has(settings, expected):
    assert {key: settings[key] for key in expected} == expected


@real_verl.needed
def test_values_are_read_as_hydra_reads_them():
    values = r"""1 -1 1e-6 1.0e-06 1_000 007 .5 True false null None no on 0.5_2.0 12:30 a/b-c.d hdfs://host/x?y*
    [] [1,2] [a,b] ['a','b'] ["console","wandb"] [[1],[2.5,null]] 'error' "1" 'a,b=c' 'it\'s' ${a.b} x/${a}/${b}
    [${a},b] '${a}' ${oc.select:a.b,c} ${oc.env:HOME} all-linear .*visual.* '{{x}}{%y%}' 'é~'""".split()
    words = [f"key={value}" for value in (*values, "", "a b", "[a, b]", "['a b', 'c']")]
    for word, theirs in zip(words, real_verl.parsed_by_hydra(words), strict=True):
        ours = read_command_line([word])["key"]
        assert (ours, type(ours)) == (theirs, type(theirs)), word


def test_prefixes_dicts_deletions_and_interpolations(monkeypatch):
    monkeypatch.setenv("DATA", "/mnt/data")
    settings = settings_of(
        "+my_length=64",
        "data.max_response_length=${my_length}",
        "++data.max_prompt_length=${data.max_response_length}",
        "data.train_files=['${oc.env:DATA}/a b.parquet',~/b.parquet]",
        "+data.apply_chat_template_kwargs={enable_thinking:false,style:brief}",
        "A.rollout.n=3",
        "A.rollout.n=4",
        "A.rollout.temperature=0.5",
        "~A.rollout.temperature",
        "trainer.experiment_name=run-${now:%Y}",
        "A.model.custom_chat_template='[x]{{ messages }}'",
    )
    expected = {"rollout.max_new_tokens": 64, "data.max_length": 128, "rollout.n": 4, "rollout.temperature": 1}
    expected |= {"data.chat_template_kwargs.enable_thinking": False, "data.chat_template_kwargs.style": "brief"}
    has(settings, expected | {"model.chat_template": "[x]{{ messages }}"})
    assert settings["data.train_files"][0] == "/mnt/data/a b.parquet"
    assert settings["trainer.output_dir"] == f"checkpoints/verl_examples/run-{time.strftime('%Y')}"


def test_a_config_file_with_defaults(tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: [ppo_trainer, _self_]\ndata: {train_batch_size: 8, seed: 5}")
    mine = "\ufeffhydra:\r\n  searchpath: [file://verl/trainer/config]\r\ndefaults:\r\n- base\r\n"
    (tmp_path / "mine.yaml").write_bytes(f"{mine}data:\r\n  train_batch_size: 16\r\n  shuffle: True\r\n".encode())
    settings = settings_of(f"--config-path={tmp_path}", "--config-name=mine", "data.shuffle=False")
    has(settings, {"data.train_batch_size": 16, "trainer.seed": 5, "data.shuffle": False})
    assert dry_run("--config-path=config", "--config-name=ppo_trainer.yaml").stdout == dry_run().stdout


def test_no_key_gives_verls_run_and_not_ours():
    expected = {"model.lora_rank": 0, "algorithm.lam": 1, "critic.lam": 1, "critic.calibrate": False}
    expected |= {"algorithm.use_kl_in_reward": False, "actor.use_kl_loss": False, "rollout.importance_cap": 0}
    expected |= {"data.train_batch_size": 1024, "actor.ppo_mini_batch_size": 256, "data.drop_last": True}
    expected |= {"actor.optim.lr": 1e-6, "critic.optim.lr": 1e-5, "actor.optim.weight_decay": 0.01}
    has(settings_of(), expected | {"data.overlong": "left", "trainer.total_epochs": 30, "guard.enabled": False})


EFFECTS = [
    ("A.model.lora_rank=8", {"model.lora_alpha": 16, "critic.model.lora_rank": 0}),
    (
        "A.actor.kl_loss_coef=0.1 algorithm.kl_ctrl.kl_coef=0.1",
        {"actor.use_kl_loss": False, "algorithm.use_kl_in_reward": False},
    ),
    (
        "A.actor.clip_ratio=0.3 A.actor.clip_ratio_high=null",
        {"actor.clip_ratio_low": 0.2, "actor.clip_ratio_high": 0.3},
    ),
    ("data.train_batch_size=32", {"actor.ppo_mini_batch_size": 32}),
    ("trainer.critic_warmup=5 trainer.total_training_steps=9", {"trainer.critic_warmup": 4, "trainer.max_steps": 9}),
    ("data.truncation=right", {"data.overlong": "left"}),
    ("data.truncation=error", {"data.overlong": "left"}),
    ("data.overlong=error", {"data.overlong": "error"}),
    ("data.truncation=left data.filter_overlong_prompts=True", {"data.overlong": "drop"}),
    ("A.model.path=m A.model.lora_adapter_path=a A.model.lora_rank=8", {"model.adapter": "a", "ref.model.path": "m"}),
    (
        "reward_model.enable=True reward_model.model.path=rm",
        {"reward.rule": None, "reward.std": 1, "reward.clip": None},
    ),
    ("reward.reward_model.model_path=rm", {"reward.rule": "verl", "reward.model": None}),
    ("reward.custom_reward_function.path=r.py", {"reward.function": "r.py:compute_score", "reward.rule": None}),
    (
        "algorithm.adv_estimator=reinforce_plus_plus_baseline",
        {"algorithm.adv_estimator": "reinforce", "algorithm.normalize_advantages": True},
    ),
    ("data.val_files=v A.rollout.val_kwargs.top_p=0.7", {"rollout.val_temperature": 0, "rollout.val_top_p": None}),
    (
        "data.val_files=v A.rollout.val_kwargs.temperature=0.6 A.rollout.val_kwargs.n=4 A.rollout.top_p=0.5",
        {"rollout.val_n": 4, "rollout.val_top_p": 1},
    ),
    (
        "A.actor.grad_clip=0.5 A.actor.optim.warmup_style=cosine",
        {"actor.optim.clip_grad": 0.5, "actor.optim.min_lr_ratio": 0},
    ),
    ("trainer.n_gpus_per_node=2 A.rollout.tensor_model_parallel_size=4", {"rollout.tensor_model_parallel_size": 2}),
    ("A.rollout.enable_rollout_routing_replay=true", {"rollout.routing_replay": False}),
    (
        "A.rollout.enable_rollout_routing_replay=true A.actor.megatron.router_replay.mode=R3",
        {"rollout.routing_replay": True},
    ),
    ("trainer.nnodes=2", {"trainer.n_gpus_per_node": 8}),
    ("A.rollout.name=sglang A.actor.strategy=megatron", {"rollout.name": "auto", "trainer.n_gpus_per_node": 1}),
    (
        "guard.enabled=true +engine.dtype=fp32 model.lora_rank=4",
        {"guard.enabled": True, "engine.dtype": "fp32", "model.lora_rank": 4},
    ),
    ("algorithm.adv_estimator=grpo A.rollout.n=2 critic.optim.optimizer=SGD", {"algorithm.adv_estimator": "grpo"}),
]


@pytest.mark.parametrize(("line", "expected"), EFFECTS)
def test_keys_mean_what_they_do_in_verl(line, expected):
    has(settings_of(*line.split()), expected)


def test_each_sft_trainer_has_its_own_defaults():
    expected = {"optim.lr": 1e-3, "optim.schedule": "constant", "data.messages_key": "messages", "trainer.seed": 1}
    has(settings_of("model.path=m", "engine=fsdp", "optim=fsdp", command="sft"), expected)
    older = ["model.partial_pretrain=m", "data.prompt_key=extra_info", "+data.prompt_dict_keys=['question']"]
    expected = {"optim.lr": 1e-5, "optim.schedule": "cosine", "optim.warmup_ratio": 0.1, "optim.betas": [0.9, 0.95]}
    has(
        settings_of(*older, command="sft"),
        expected | {"data.prompt_key": "extra_info.question", "data.response_key": "answer"},
    )


def test_idle_keys_are_listed_in_one_notice():
    idle = [
        "A.model.use_remove_padding",
        "A.ref.log_prob_micro_batch_size_per_gpu",
        "A.actor.kl_loss_coef",
        "critic.optim.lr",
    ]
    words = [f"{key}=1" for key in idle]
    result = dry_run(*words, "algorithm.adv_estimator=grpo", "A.rollout.n=2", "A.rollout.multi_turn.enable=False")
    idle.append("A.rollout.multi_turn.enable")
    (notice,) = [line for line in result.stderr.splitlines() if "cannot change" in line]
    assert notice.rstrip(".").partition(": ")[2].split(", ") == [key.replace("A.", A) for key in idle]


def test_all_that_is_missing_is_named_at_once():
    keys = ["A.rollout.ignore_eos=True", "algorithm.use_pf_ppo=True", "A.actor.policy_loss.loss_mode=kl_cov"]
    keys += [
        "A.actor.optim.optimizer=AdamW8bit",
        "A.actor.fsdp_config.dtype=float16",
        "reward_model.reward_manager=batch",
    ]
    result = dry_run(*keys, "data.train_batch_sise=3")
    assert (result.exit_code, result.stdout) == (2, "")
    assert all(f"{key.replace('A.', A)} asks for what dsrlhf lacks" in result.stderr for key in keys)
    assert "data.train_batch_sise. Did you mean data.train_batch_size?" in result.stderr


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("A.rollout.n=1,2", "is a sweep"),
        ("trainer.logger=[console,", "Check its brackets"),
        ("data.train_batch_size", "is not a setting"),
        ("data.train_batch_size=many", "data.train_batch_size=many: it takes a whole number"),
        ("data.max_prompt_length=${nowhere}", "nowhere"),
        ("trainer.project_name=${trainer.project_name}", "trainer.project_name"),
        ("trainer.experiment_name=${unclosed", "trainer.experiment_name"),
        ("A.rollout.top_p=2", f"rollout.top_p comes from {A}rollout.top_p"),
        ("trainer.resume_mode=resume_path", "needs trainer.resume_from_path"),
        ("--config-name=absent", "cannot read absent.yaml"),
        ("data.train_files=" + "[" * 5000, "Check its brackets"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input(word, message):
    result = dry_run(word)
    assert result.exit_code == 2
    assert message in result.stderr


def test_ranks_follow_the_launcher_or_the_machine_unless_they_are_given(monkeypatch):
    monkeypatch.setattr("dsrlhf.cli.compat._count_gpus", lambda: 4)
    has(settings_of(), {"trainer.n_gpus_per_node": 4})
    monkeypatch.setenv("WORLD_SIZE", "16")
    has(settings_of(), {"trainer.n_gpus_per_node": None})
    has(settings_of("trainer.n_gpus_per_node=8"), {"trainer.nnodes": 2})


def test_it_does_not_start_over_where_verl_would_resume(tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("40")
    result = running.invoke("verl", "ppo", f"trainer.default_local_dir={tmp_path}")
    assert result.exit_code == 2
    assert "holds a checkpoint of verl's" in result.stderr
