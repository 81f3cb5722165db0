"""What earlier versions stored still opens, and goes on as they would have gone on. See write_stored.py."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from tests.compatibility.write_stored import COMMANDS, STORED, continued
from tests.helpers import plain, running, tiny

pytestmark = pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)


@pytest.fixture
def here(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))


@pytest.mark.parametrize("stage", COMMANDS)
def test_a_run_resumes_from_its_config_and_checkpoint(stored, stage, tmp_path):
    found, wanted = continued(stored, stage, tmp_path / "copy"), json.loads((stored / "continued.json").read_text())
    assert found == [pytest.approx(row, rel=2e-4, abs=1e-5) for row in wanted[stage]]
    assert [event["step"] for event in running.events(tmp_path / "copy" / stage, "resume")] == [2]


@pytest.mark.parametrize("stage", COMMANDS)
def test_a_finished_run_is_recognised_and_reported_on(stage, here):
    assert "already finished" in running.run(COMMANDS[stage], {"--config": f"{stage}/config.yaml"})
    assert running.invoke("report", stage).exit_code == running.invoke("diagnose", stage).exit_code == 0


def test_the_reward_model_scores_as_in_transformers(here):
    rows = [{"prompt": pair["prompt"], "response": pair["chosen"][0]["content"]} for pair in tiny.PAIRS]
    result = running.invoke("score", tiny.write("rows.parquet", rows), "--model", "rm/final", "--out", "scored.parquet")
    assert result.exit_code == 0, result.output
    wanted = plain.pair_scores(plain.load("rm/final", True), AutoTokenizer.from_pretrained("rm/final"), tiny.PAIRS)
    assert pq.read_table("scored.parquet")["score"].to_pylist() == pytest.approx(wanted[:, 0].tolist(), abs=0.02)
