import pytest
import yaml

from dsrlhf.config import shipped
from tests.helpers import running


@pytest.mark.parametrize("name", shipped.recipes())
def test_a_recipe_is_listed_and_its_copy_loads(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"{name}  " in running.invoke("recipes").stdout
    assert f"--recipe {name}.yaml" in running.invoke("recipes", name).stdout
    original, copy = (running.invoke("pipeline", "--dry-run", "--recipe", it) for it in (name, f"{name}.yaml"))
    assert (copy.exit_code, copy.stdout) == (0, original.stdout)
    assert "no effect" not in copy.stderr


@pytest.mark.parametrize("name", [name for name in shipped.recipes() if name.startswith("gsm8k")])
def test_a_gsm8k_recipe_fits_its_gpus(name):
    gib = 14.5 if "qlora" in name else 24 if "lora" in name else 80  # a card of 16 GB has about 15 GiB
    assert running.invoke("plan", "--recipe", name, "--gpu-memory", gib).exit_code == 0


def test_an_edited_copy_is_not_overwritten(tmp_path):
    (tmp_path / "demo.yaml").write_text("mine")
    assert "File exists" in running.invoke("recipes", "demo", "--out", tmp_path).stderr
    assert (tmp_path / "demo.yaml").read_text() == "mine"
    assert "Did you mean gsm8k-grpo?" in running.invoke("recipes", "gsm8k_grpo").stderr


def test_a_recipe_of_one_stage_serves_as_its_config():
    recipes = shipped.recipes()
    result = running.invoke("ppo", "--dry-run", "--config", recipes["gsm8k-grpo"], "actor_rollout_ref.rollout.n=5")
    assert yaml.safe_load(result.stdout)["rollout"]["n"] == 5
    assert "dsrlhf pipeline --recipe" in running.invoke("ppo", "--config", recipes["demo"]).stderr


def test_dpo_in_a_pipeline_starts_from_the_sft_model(tmp_path):
    words = ("--recipe=demo", f"--out={tmp_path}", "dpo.data.train_files=pairs.parquet")
    stages = yaml.safe_load(running.invoke("pipeline", "--dry-run", *words).stdout)
    assert [stages[name]["model"]["path"] for name in ("dpo", "ppo")] == [
        f"{tmp_path}/{s}/final" for s in ("sft", "dpo")
    ]


def test_instructions_makes_each_stages_data_before_it(tmp_path):
    result = running.invoke("pipeline", "--dry-run", "--recipe=instructions", f"--out={tmp_path}")
    ppo = yaml.safe_load(result.stdout)["ppo"]
    assert (ppo["model"]["path"], ppo["reward"]["model"]) == (f"{tmp_path}/sft/final", f"{tmp_path}/rm/final")
    assert ppo["data"]["val_files"] == [f"{tmp_path}/data/validation.parquet"]
    sampling = f"{tmp_path}/data/to-compare.parquet --policy HuggingFaceTB/SmolLM2-135M-Instruct"
    assert f"Before rm: dsrlhf data pairs {sampling}" in result.stderr
