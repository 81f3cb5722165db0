"""What a person who watches a run sees."""

import re
import signal
import socket
import time

import pytest

from dsrlhf.run.console import SPEED, StepTable
from dsrlhf.train.ppo import HEADLINE
from tests.helpers import hub_mock, plain, running

SHOWN = ("score", "KL/token", "entropy", "grad norm", "lr", "length", "cut", "s/step", "tok/s")


@pytest.fixture
def grpo(ppo, files):
    own = {"algorithm.adv_estimator": "grpo", "rollout.n": 2, "rollout.max_new_tokens": 2, "trainer.max_steps": 3}
    return ppo | own | {"data.val_files": files.prompts}


def test_a_log_file_has_the_plan_a_line_for_each_step_and_the_result(grpo, files, out):
    output = running.run("ppo", grpo)
    rows = running.metrics(out)
    model = plain.Trained(plain.load(files.policy), rank=4)
    trainable = sum(weight.numel() for weight in model.parameters)
    assert output.startswith(f"ppo: GRPO on {files.policy}, LoRA rank 4, ")
    assert re.search(
        rf"Training {trainable / 1e3:.3g}K of [\d.]+K parameters: 3 step\(s\) of 5 prompts x 2 resp", output
    )
    lines = [line for line in output.splitlines() if re.match(r"ppo \d/3  ETA", line)]
    for line, row in zip(lines, rows, strict=True):
        assert all(f"  {label} " in line for label in SHOWN)
        assert f"entropy {row['actor/entropy']:.3f}  grad norm {row['actor/grad_norm']:.3f}  lr 5.0e-05" in line
    assert output.count("of the responses were cut at rollout.max_new_tokens=2") == 1
    assert f"{rows[0]['critic/score/mean']:.4g} -> {rows[-1]['critic/score/mean']:.4g}" in output
    assert f"{rows[0]['val_start/score']:.4g} -> {rows[-1]['val/score']:.4g}" in output
    assert output.rstrip().endswith(f"dsrlhf chat {files.policy} {out / 'final'}")


def test_a_terminal_has_a_table(grpo, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    output = running.run("ppo", grpo)
    assert len(re.findall(" +".join(["step", *SHOWN]), output)) == 1
    assert "ppo 3/3  ETA 0:00:00" in output and "val score" in output


@pytest.mark.parametrize("value", [0.5, -12345.678, 1e12, -1e-9, float("nan")])
def test_every_column_at_once_fits_100_characters(value):
    columns = [*HEADLINE.training, *SPEED]
    header, row = StepTable(columns).lines({"step": 100_000} | {column.metric: value for column in columns})
    assert len(header) <= 100 and len(row) <= 100


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [1, 2.5, 5])
def test_ctrl_c_answers_while_it_starts(seconds, sft):
    words = running.arguments("sft", sft | {"trainer.max_steps": 100_000})
    with running.started("env", "--default-signal=INT", running.BIN / "dsrlhf", *words) as process:
        time.sleep(seconds)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 1 and "the same command" in output and "Traceback" not in output, output


@pytest.mark.slow
def test_a_warm_cache_never_asks_the_network(sft, files, tmp_path, monkeypatch):
    def train(folder):
        words = running.arguments("sft", sft | {"model.path": "us/tiny", "trainer.output_dir": tmp_path / folder})
        exit_code, output = running.launch(running.BIN / "dsrlhf", *words, timeout=120)
        assert exit_code == 0, output

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    with hub_mock.serving({"us/tiny": files.policy}) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        train("cold")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        train("warm")
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert '"base_model_name_or_path": "us/tiny"' in (tmp_path / "warm/adapter/adapter_config.json").read_text()
