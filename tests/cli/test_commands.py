import re
import shutil
import sys
import tomllib
import zipfile

import pytest
import yaml

from dsrlhf.config.loading import dotted
from tests.helpers import plain, running, tiny
from tests.helpers.running import two_ranks


def heavy_imports(*words):
    """The exit code, the output, and which slow libraries a command imported."""
    exit_code, output = running.launch(sys.executable, "-X", "importtime", "-m", "dsrlhf", *words)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time:")}
    printed = "\n".join(line for line in output.splitlines() if not line.startswith("import time:"))
    return exit_code, printed, imported & {"torch", "transformers", "deepspeed", "pyarrow", "pydantic"}


def test_help_and_dry_run_import_nothing_slow():
    assert heavy_imports("--help")[::2] == (0, set())
    assert heavy_imports("pipeline", "--recipe", "demo", "--dry-run")[::2] == (0, {"pydantic"})


@pytest.mark.parametrize("command", ["sft", "train-rm", "dpo", "ppo"])
def test_help_leads_with_the_common_settings_and_one_flag_shows_all(command):
    def keys(flag):
        return re.findall(r"^  (\w+(?:\.\w+)+)(?: |$)", running.invoke(command, flag).output, re.MULTILINE)

    common, every = keys("--help"), keys("--help-all")
    assert 15 <= len(common) <= 40 and every[: len(common)] == common
    assert {"model.path", "data.train_files", "actor.optim.lr" if command == "ppo" else "optim.lr"} <= set(common)
    printed = running.invoke(command, "--dry-run", "model.path=m", "data.train_files=d").stdout
    assert sorted(key for key in every if "NAME" not in key) == sorted(dotted(yaml.safe_load(printed)))


def test_the_version_is_the_projects():
    version = tomllib.loads((running.ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert running.invoke("--version").output == f"dsrlhf {version}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("tra", "train-rm"), ("ppo --dr", "--dry-run"), ("ppo a=1 rollout.tem", "rollout.temperature")],
)
def test_bash_completes_commands_flags_and_keys(typed, offered):
    script = f"""eval "$(_DSRLHF_COMPLETE=bash_source dsrlhf)"; COMP_WORDS=(dsrlhf {typed})
    COMP_CWORD={len(typed.split())}; _dsrlhf_completion dsrlhf; echo "${{COMPREPLY[@]}}" """
    assert running.launch("bash", "-c", script) == (0, f"{offered}\n")


def test_wrong_columns_fail_before_torch_loads(sft, files, out):
    exit_code, output, imported = heavy_imports(*running.arguments("sft", sft | {"data.train_files": files.pairs}))
    assert (exit_code, imported) == (2, {"pyarrow", "pydantic"})
    assert "lacks the column messages. It has: prompt, chosen, rejected" in output
    assert "Traceback" not in output
    assert not out.exists()


def test_missing_and_unreadable_inputs(ppo, reward_function, files, tmp_path):
    (tmp_path / "a.dat").write_text('{"prompt": "a"}')
    cases = {
        "data.val_files: found no Parquet file": {"data.val_files": "absent.parquet"},
        "a.dat as Parquet": {"data.train_files": tmp_path / "a.dat"},
        "reward.model: there is no folder": {"reward.model": tmp_path / "absent"},
        "has no config.json": {"model.path": tmp_path},
        "model.chat_template: there is no file": {"model.chat_template": "absent.jinja"},
        "needs the column `reward_model`": {"reward.rule": "gsm8k"},
        "takes `level`, but": reward_function("def reward(responses, level): return level"),
        "has no function other. It has: reward": {"reward.function": f"{tmp_path}/my_reward.py:other"},
    }
    for cause, change in cases.items():
        assert cause in running.refusal("ppo", ppo | change)


def test_damaged_models_and_remote_code(sft, tmp_path):
    cut = tiny.save_model(tmp_path / "cut")
    (tmp_path / "cut/model.safetensors").write_bytes((tmp_path / "cut/model.safetensors").read_bytes()[:999])
    assert "Cannot load the weights of model.path" in running.refusal("sft", sft | {"model.path": cut})

    (tmp_path / "cut/config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "cut/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "model.trust_remote_code=true" in running.refusal("sft", sft | {"model.path": cut})
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def recipe(files, tmp_path):
    sections = {
        "common": {"model.path": files.policy, "model.lora_rank": 4, "trainer.max_steps": 2, "engine.dtype": "fp32"},
        "sft": {"data.train_files": files.chats},
        "rm": {"data.train_files": files.pairs},
        "ppo": {"data.train_files": files.prompts, "rollout.max_new_tokens": 8},
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(sections))
    return tmp_path / "mine.yaml"


@pytest.mark.slow
def test_a_pipeline_skips_finished_stages_but_not_stale_ones(recipe, out):
    command = ("pipeline", "--recipe", recipe, "--out", out)
    assert running.invoke(*command, "ppo.data.train_files=absent").exit_code == 2
    assert not out.exists(), "the last stage's files are checked before the first trains"

    assert running.invoke(*command, "--until", "sft").exit_code == 0
    assert {path.name for path in out.glob("[!.]*")} == {"sft", "report.html"}
    assert running.invoke(*command).output.count("already finished") == 1
    assert [running.status(out / stage)["state"] for stage in ("sft", "rm", "ppo")] == ["finished"] * 3
    assert running.invoke(*command).output.count("already finished") == 3

    shutil.rmtree(out / "rm")
    assert "other contents of reward.model" in running.invoke(*command, "rm.optim.lr=0.1").stderr


@two_ranks
@pytest.mark.slow
def test_deepspeed_launches_a_stage_script(sft, files, out):
    exit_code, output = running.deepspeed("stages/sft.py", *running.arguments("sft", sft)[1:])
    assert exit_code == 0, output
    assert output.count("sft finished 1 step") == output.count("ZeRO-3, fp32, 2 x") == 1
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(
        plain.sft(files.policy, tiny.CHATS, 1).log[0]["train/loss"]
    )


@two_ranks
@pytest.mark.slow
def test_deepspeed_launches_the_module_and_ranks_sample_differently(recipe, out, tmp_path):
    one_prompt = tiny.write(tmp_path / "one.parquet", [{"prompt": "cat"}])
    overrides = (f"ppo.data.train_files={one_prompt}", f"ppo.data.val_files={one_prompt}", "ppo.rollout.n=4")
    exit_code, output = running.deepspeed(
        "--module", "dsrlhf", "pipeline", "--recipe", recipe, "--out", out, *overrides
    )
    assert exit_code == 0, output
    assert len({row["response"] for row in running.responses(out / "ppo") if row["step"] == 1}) == 4


@two_ranks
@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_job_with_one_message(ppo, reward_function):
    settings = ppo | reward_function("def reward(responses): return [1.0]")
    exit_code, output = running.deepspeed("stages/ppo.py", *running.arguments("ppo", settings)[1:])
    assert exit_code == 2, output
    assert "returned 1 result(s)" in output
    assert "Traceback" not in output


def test_the_reward_model_script(rm):
    exit_code, output = running.launch(
        sys.executable, "stages/train_rm.py", "--local_rank=0", "--dry-run", *running.arguments("", rm)[1:]
    )
    assert (exit_code, yaml.safe_load(output)["data"]["train_files"]) == (0, [rm["data.train_files"]])


def test_the_wheel_has_one_name_and_finds_what_it_ships(tmp_path):
    assert running.launch(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)[0] == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"dsrlhf"}
        wheel.extractall(tmp_path)
    program = (
        "from pathlib import Path; from dsrlhf.config.recipe import load_recipe; "
        "from dsrlhf.train.preflight import check_inputs; "
        "print(check_inputs(load_recipe('demo', Path('out')).stages[0]).files['data.train_files'][0])"
    )
    expected = f"{tmp_path}/dsrlhf/shipped/data/demo/sft-train.parquet\n"
    assert running.launch(sys.executable, "-c", program, cwd=tmp_path) == (0, expected)
