import json
import runpy

import pytest
import yaml

from dsrlhf.config import shipped
from dsrlhf.config.deepspeed_json import read_deepspeed_json
from dsrlhf.config.loading import load_settings
from dsrlhf.config.recipe import load_recipe
from dsrlhf.config.stages import PPOSettings, SFTSettings
from dsrlhf.errors import InputError
from tests.helpers import running

MINIMAL = ["model.path=absent", "data.train_files=absent.parquet"]
PPO = [*MINIMAL, "reward.rule=gsm8k"]


def test_defaults_then_yaml_then_overrides(tmp_path):
    (tmp_path / "a.yaml").write_text("optim:\n  lr: 1e-3\n  eps: 1e-6\ntrainer.seed: 4\nengine:\n  # dtype: bf16\n")
    settings = load_settings(SFTSettings, tmp_path / "a.yaml", [*MINIMAL, "optim.lr=5e-5", "data.val_files=[a, 'b c']"])
    assert (settings.optim.lr, settings.optim.eps, settings.trainer.seed, settings.model.lora_rank) == (
        5e-5,
        1e-6,
        4,
        32,
    )
    assert settings.data.val_files == ["a", "b c"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_editors_save_it(encoding, tmp_path):
    text = "trainer:\r\n  output_dir: 007\r\nmodel:\r\n  path: 模型\r\n  gradient_checkpointing: False\r\n"
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    settings = load_settings(SFTSettings, tmp_path / "a.yaml", MINIMAL[1:])
    assert (settings.trainer.output_dir, settings.model.path, settings.model.gradient_checkpointing) == (
        "007",
        "模型",
        False,
    )


def test_yaml_anchors(tmp_path):
    (tmp_path / "a.yaml").write_text("actor:\n  optim: &o {lr: 1, eps: 2}\ncritic:\n  optim:\n    <<: *o\n    lr: 3\n")
    critic = load_settings(PPOSettings, tmp_path / "a.yaml", PPO).critic.optim
    assert (critic.lr, critic.eps) == (3, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("optim:\n  lr: 1\n  lr: 2\n", "line 3: optim.lr is set twice"),
        ("optim.lr=1", "key: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_ambiguous_yaml(text, cause, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_settings(SFTSettings, tmp_path / "a.yaml", MINIMAL)


def test_learning_rates_suit_the_method():
    lora, full = (load_settings(PPOSettings, None, [*PPO, f"model.lora_rank={rank}"]) for rank in (32, 0))
    assert (full.actor.optim.lr, full.critic.optim.lr) == (1e-6, 1e-5)
    assert (lora.actor.optim.lr, lora.critic.optim.lr) == (5e-5, 5e-4)
    assert [load_settings(SFTSettings, None, [*MINIMAL, f"model.lora_rank={r}"]).optim.lr for r in (32, 0)] == [
        2e-4,
        1e-5,
    ]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("model.lora_rnak=4", "Did you mean model.lora_rank?"),
        ("optim.lr=1", "Did you mean actor.optim.lr or critic.optim.lr?"),
        ("rollout=3", "is a group of settings"),
        ("run.yaml", "--config run.yaml"),
        ("rollout.n=0", "rollout.n='0': Input should be greater than 0"),
        ("actor.optim.lr=nan", "finite"),
        ("actor.optim.min_lr_ratio=0.5", "does nothing with optim.schedule=constant"),
        ("engine.dtype=fp16", "'auto', 'bf16' or 'fp32'"),
        ("engine.ds_config=zero4", "zero0, zero1, zero2, zero3"),
        ("reward.rule=null", "PPO needs a reward"),
        ("reward.function=mine.py", "FILE.py:NAME"),
        ("reward.weights.model=2", "does nothing without reward.model"),
        ("reward.label=good", "does nothing without reward.model"),
        ("reward.final_weights.model=1", "does nothing without reward.model"),
        ("reward.ramp_steps=5", "does nothing without reward.final_weights"),
        ("reward.rule=format reward.patterns=(", "is no regular expression"),
        ("reward.rule=auto reward.sources=mine=best", "takes DATA_SOURCE=RULE"),
        ("reward.parts.short.weight=2", "needs exactly one of"),
        ("reward.parts.short.rlue=f1", "Did you mean reward.parts.short.rule?"),
        ("guard.warmup_steps=3", "does nothing without guard.preset=strict"),
        ("guard.min_gain=0.1", "does nothing without guard.patience"),
        ("guard.patience=2", "Set data.val_files"),
        ("reward.validation.rule=gsm8k", "Set data.val_files"),
        ("reward.validation.function=judge", "reward.validation.function must look like FILE.py:NAME"),
        ("trainer.logger=[console,comet]", "'console', 'mlflow', 'wandb' or 'tensorboard'"),
        ("algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.horizon=2", "to zero or below"),
        ("actor.ppo_mini_batch_size=64", "is over data.train_batch_size"),
        ("actor.kl_loss_type=k1", "its expected gradient is zero. Use k1+"),
        ("algorithm.adv_estimator=rloo rollout.n=1", "Set rollout.n to 2 or more"),
        ("algorithm.filter_groups.enable=true", "Set rollout.n to 2 or more"),
        ("algorithm.filter_groups.max_num_gen_batches=0", "greater than 0"),
        ("algorithm.adv_estimator=grpo trainer.critic_warmup=2", "no critic to warm up"),
        ("algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.final_coef=1", "go together"),
        ("algorithm.kl_ctrl.ramp_steps=5", "does nothing without algorithm.kl_ctrl.final_coef"),
        ("data.batch_ramp_steps=5", "does nothing without data.final_batch_size"),
        ("reward.overlong_buffer=999", "is over rollout.max_new_tokens"),
        ("reward.overlong_penalty=2", "does nothing without reward.overlong_buffer"),
        ("data.max_prompt_length=2000 data.max_length=2048", "are over data.max_length"),
        ("engine.use_token_budget=false", "needs a size in its place"),
        ("data.max_length=100", "leaves no room for a prompt"),
        ("model.lora_rank=0 model.lora_alpha=8", "do nothing with model.lora_rank=0"),
        ("model.lora_rank=0 trainer.export_merged=false", "would save nothing"),
    ],
)
def test_refusals(overrides, cause):
    result = running.invoke("ppo", "--dry-run", *PPO, *overrides.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_required_keys_are_named():
    result = running.invoke("sft")
    assert "model.path is required" in result.stderr
    assert "data.train_files is required" in result.stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("sft", MINIMAL),
        ("train-rm", MINIMAL),
        ("dpo", MINIMAL),
        ("ppo", PPO),
        ("ppo", [*MINIMAL, "algorithm.adv_estimator=grpo"]),
    ],
)
def test_a_dry_run_prints_settings_that_load_again(command, words, tmp_path):
    printed = running.invoke(command, "--dry-run", *words).stdout
    assert yaml.safe_load(printed)["model"]["path"] == "absent"
    (tmp_path / "a.yaml").write_text(printed)
    assert running.invoke(command, "--dry-run", "--config", tmp_path / "a.yaml").stdout == printed


def with_json(tmp_path, extra, *overrides):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | extra), encoding="utf-8-sig")
    return load_settings(SFTSettings, None, [*MINIMAL, f"engine.ds_config={tmp_path / 'ds.json'}", *overrides])


def test_a_json_written_for_the_transformers_trainer(tmp_path):
    automatic = {
        "fp16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "gradient_clipping": 1.0,
        "steps_per_print": 5,
    }
    optimizer = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    settings = with_json(tmp_path, automatic | optimizer)
    config = read_deepspeed_json(settings.engine, settings)
    assert config == {"zero_optimization": {"stage": 2}, "steps_per_print": 5}


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"optimizer": {"type": "Lamb"}}, r"use the optim\.\* settings"),
        ({"gradient_accumulation_steps": 8}, "engine.max_tokens_per_rank"),
        ({"gradient_clipping": 5}, "optim.clip_grad"),
        ({"fp16": {"enabled": True}}, "engine.dtype"),
        ({"bf16": {"enabled": True}}, "contradicts engine.dtype=fp32"),
        ({"tensor_parallel": {"autotp_size": 2}}, "not supported"),
        ({"zero_optimization": {}}, "must name a ZeRO stage"),
    ],
)
def test_a_json_that_contradicts_the_settings(extra, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        with_json(tmp_path, extra, "engine.dtype=fp32")


def test_deepspeeds_own_complaint_is_passed_on(sft, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3, "overlap_com": true}}')
    assert "overlap_com" in running.refusal("sft", sft | {"engine.ds_config": tmp_path / "ds.json"})


@pytest.mark.parametrize(
    "name", [name for name in shipped.recipes() if name.startswith(("demo", "preference", "qwen2"))]
)
def test_a_shipped_recipe_chains_its_stages(name, tmp_path):
    sft, rm, ppo = load_recipe(
        name, tmp_path, ["common.model.path=other", "common.trainer.seed=7", "rm.trainer.seed=8"]
    ).stages
    assert [stage.model.path for stage in (sft, rm, ppo)] == ["other", f"{tmp_path}/sft/final", f"{tmp_path}/sft/final"]
    assert ppo.reward.model == f"{tmp_path}/rm/final"
    assert [stage.trainer.seed for stage in (sft, rm, ppo)] == [7, 8, 7]


def test_the_agent_recipe_chains_its_stages_without_a_reward_model(tmp_path):
    sft, ppo = load_recipe("agent-demo", tmp_path, ["common.model.path=other"]).stages
    assert [sft.model.path, ppo.model.path, ppo.reward.model] == ["other", f"{tmp_path}/sft/final", None]


def test_the_settings_page_is_current():
    script = runpy.run_path(str(running.ROOT / "docs/settings_tables.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run: python docs/settings_tables.py"
