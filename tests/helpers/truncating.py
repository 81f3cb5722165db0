"""Settings with top-k, top-p and stop strings, and what any sampler's run with them must show."""

import pytest

from tests.helpers import running

STOP = ["t", "n"]  # a random model says few longer things
SETTINGS = {"rollout.top_k": 40, "rollout.top_p": 0.6, "rollout.stop": f"[{','.join(STOP)}]"}


def assert_acted(out, gap):
    for row in running.metrics(out):
        assert row["rollout/logprob_gap"] < gap
        assert row["rollout/importance_weight"] == pytest.approx(1, abs=gap)
    stopped = [row for row in running.responses(out) if any(text in row["response"] for text in STOP)]
    assert {row["finish_reason"] for row in stopped} == {"stop"}
    for row in stopped:
        first = min(row["response"].index(text) for text in STOP if text in row["response"])
        assert len(row["response"]) - first <= len("assistant"), "only the rest of one token may follow"
