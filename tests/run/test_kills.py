"""Real SIGKILLs at random moments. `make test-kills` runs every case, four kills each."""

import random
import sys
import time

import psutil
import pytest
from mlflow import MlflowClient

from tests.helpers import running

STEPS = 60
FEW = {("sft", 1): 1, ("ppo", 1): 2, ("train-rm", 2): 1}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=running.two_ranks)])
@pytest.mark.parametrize("command", ["sft", "train-rm", "ppo"])
@pytest.mark.slow
def test_killed_runs_end_on_the_same_weights(command, ranks, sft, rm, ppo, files, out, tmp_path, request):
    kills = 4 if request.config.getoption("--all-kills") else FEW.get((command, ranks))
    if not kills:
        pytest.skip("only with --all-kills")
    own = {
        "sft": sft | {"data.val_files": files.val_chats, "optim.lr": 0.001, "model.lora_rank": 0},
        "train-rm": rm | {"data.val_files": files.val_pairs, "optim.lr": 0.001, "engine.dtype": "bf16"},
        "ppo": ppo | {"data.val_files": files.prompts, "actor.optim.lr": 0.001, "algorithm.kl_ctrl.type": "adaptive"},
    }
    schedule = {"trainer.max_steps": STEPS, "trainer.save_freq": 3, "trainer.keep_checkpoints": 1}
    settings = own[command] | schedule | {"data.train_batch_size": 3, "trainer.logger": "[console,mlflow]"}
    chance = random.Random(f"{command}{ranks}")
    program = ("-m", "dsrlhf", *running.arguments(command, settings))

    def step():
        return running.status(out)["step"] if (out / "status.json").exists() else 0

    def saving():
        return any(out.glob("checkpoints/.*.partial"))

    def kill(number, alive, victim):
        """Every other kill aims for a checkpoint that is being written."""
        at = (STEPS - 10) * number // kills + chance.randint(5, 9)
        running.wait_until(lambda: step() >= at or not alive())
        if number % 2 == 0:
            time.sleep(chance.uniform(0, 0.05))
        else:
            running.wait_until(lambda: saving() or not alive(), pause=0.0005)
            time.sleep(chance.uniform(0, 0.004))
        assert alive(), (tmp_path / "log").read_text()
        victim().kill()
        time.sleep(0.3)
        print(f"{command} on {ranks}: killed after step {step()}{', mid-save' * saving()}")

    with (tmp_path / "log").open("a") as log:
        if ranks == 1:
            for number in range(kills):
                with running.started(sys.executable, *program, output=log) as process:
                    kill(number, lambda: process.poll() is None, lambda: process)
            running.run(command, settings)
        else:  # one rank dies, and torchrun starts both again
            with running.started(*running.torchrun_words(), f"--max-restarts={kills}", *program, output=log) as process:
                for number in range(kills):
                    workers = psutil.Process(process.pid).children
                    kill(number, lambda: process.poll() is None, lambda: workers()[chance.randrange(2)])  # noqa: B023
                assert process.wait(300) == 0, (tmp_path / "log").read_text()
    assert len(running.events(out, "resume")) == kills

    alone = settings | {"trainer.output_dir": tmp_path / "alone", "trainer.logger": "console"}
    if ranks == 1:
        running.run(command, alone)
    else:
        running.on_ranks(2, [running.arguments(command, alone)], tmp_path)
    assert running.results(out) == running.results(tmp_path / "alone")

    client = MlflowClient(f"sqlite:///{out.parent}/mlflow.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("dsrlhf").experiment_id])
    assert {point.step for point in client.get_metric_history(tracked.info.run_id, "timing_s/step")} == {
        *range(1, STEPS + 1)
    }
