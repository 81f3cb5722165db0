"""Whatever ends a run, its last finished step is saved, and a resume ends as a run left alone would."""

import json
import os
import signal
import time

import pytest

import dsrlhf
from dsrlhf.errors import Interrupted
from tests.helpers import running, tiny

# It misbehaves as the file `fault` says, from the call that the file `calls` counts up to.
REWARD = """
import json, pathlib, time
here = pathlib.Path(__file__).parent

def reward(responses, held_out):
    if (here / "fault").exists():
        fault = json.loads((here / "fault").read_text())
        if held_out[0] == fault["held_out"]:
            with (here / "calls").open("a") as calls:
                calls.write(".")
            if (here / "calls").stat().st_size >= fault["call"]:
                (here / "struck").touch()
                time.sleep(fault["seconds"])
                raise ValueError("broken")
    return [len(response) % 3 for response in responses]
"""
ENVIRONMENT = """
import pathlib
here = pathlib.Path(__file__).parent

class Game:
    def reset(self, held_out, **row):
        if held_out and (here / "down").exists():
            raise ConnectionError("down")

    def get_reward(self):
        return 0.25
"""


@pytest.fixture
def settings(ppo, reward_function, tmp_path):
    def prompts(name, held_out):
        return tiny.write(tmp_path / name, [{"prompt": prompt, "held_out": held_out} for prompt in tiny.PROMPTS])

    data = {"data.train_files": prompts("train.parquet", False), "data.val_files": prompts("val.parquet", True)}
    steps = {"trainer.max_steps": 4, "trainer.val_freq": 2, "trainer.save_freq": 0, "trainer.val_before_train": False}
    return ppo | reward_function(REWARD) | data | steps | {"data.train_batch_size": 2}


def plant(folder, held_out, call, seconds=0):
    (folder / "fault").write_text(json.dumps({"held_out": held_out, "call": call, "seconds": seconds}))


def assert_resumes_as_if_left_alone(settings, out, tmp_path):
    (tmp_path / "fault").unlink(missing_ok=True)
    running.run("ppo", settings)
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "alone"})
    assert running.results(out) == running.results(tmp_path / "alone")
    assert [row["step"] for row in running.metrics(out) if "val/score" in row] == [2, 4]


@pytest.mark.parametrize(("held_out", "call", "saved"), [(False, 4, 3), (True, 1, 2), (True, 2, 4)])
@pytest.mark.sweep(1)
def test_a_reward_that_crashes_loses_no_step(held_out, call, saved, settings, out, tmp_path):
    plant(tmp_path, held_out, call)
    assert f"Step {saved} is saved" in running.refusal("ppo", settings)
    assert running.checkpoints(out) == [0, saved] and running.status(out)["step"] == saved
    (tmp_path / "my_reward.py").write_text(f"{REWARD}\n# mended")
    assert_resumes_as_if_left_alone(settings, out, tmp_path)


def test_the_last_validation_is_done_once_the_environment_is_back(settings, out, tmp_path):
    (tmp_path / "game.py").write_text(ENVIRONMENT)
    (tmp_path / "down").touch()
    settings |= {"env.factory": f"{tmp_path / 'game.py'}:Game", "reward.function": "null", "trainer.max_steps": 2}
    assert "paused the run at step 2" in running.refusal("ppo", settings, 3)
    (tmp_path / "down").unlink()
    running.run("ppo", settings)
    assert [row.get("val/score") for row in running.metrics(out)] == [None, 0.25]
    assert running.status(out)["state"] == "finished" and running.responses(out, "validation")


def test_a_run_that_is_cut_back_to_its_saved_step_validates_it(settings, out, tmp_path):
    plant(tmp_path, False, 2)
    running.refusal("ppo", settings)
    running.run("ppo", settings | {"trainer.max_steps": 1})
    assert ["val/score" in row for row in running.metrics(out)] == [True]


@pytest.mark.parametrize(("held_out", "saved"), [(False, 1), (True, 4)])
def test_a_signal_does_not_wait_for_a_reward(held_out, saved, settings, out):
    calls = []

    def reward(responses, **columns):
        calls.append(columns["held_out"][0])
        if calls.count(held_out) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(10)
            pytest.fail("the reward went on")
        return [len(response) for response in responses]

    own = {key: value for key, value in settings.items() if key not in ("reward.function", "reward.model")}
    with pytest.raises(Interrupted, match=f"Ended by SIGTERM. Step {saved} is saved"):
        dsrlhf.ppo(own, reward=reward)
    assert running.checkpoints(out) == [0, saved]


@running.two_ranks
@pytest.mark.slow
def test_sigterm_during_a_long_validation_on_two_ranks(settings, out, tmp_path):
    plant(tmp_path, True, 1, seconds=200)
    words = running.arguments("ppo", settings)
    with running.started(*running.torchrun_words(), "-m", "dsrlhf", *words) as job:
        running.wait_until(lambda: (tmp_path / "struck").exists() or job.poll() is not None, seconds=400, pause=0.2)
        job.send_signal(signal.SIGTERM)
        output, _ = job.communicate(timeout=120)
    assert "Step 2 is saved" in output, output
    assert running.checkpoints(out) == [0, 2]
    assert running.status(out).items() >= {"state": "stopped", "step": 2}.items()
    (tmp_path / "fault").unlink()
    running.run("ppo", settings)
    assert [(row["step"], "val/score" in row) for row in running.metrics(out)] == [(n, n % 2 == 0) for n in range(1, 5)]


@running.two_ranks
@pytest.mark.slow
def test_a_reward_that_crashes_on_two_ranks_loses_no_step(settings, out, tmp_path):
    plant(tmp_path, False, 4)
    running.on_ranks(2, [{"command": running.arguments("ppo", settings), "exit": 2}], tmp_path)
    assert running.checkpoints(out) == [0, 3]
