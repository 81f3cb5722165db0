"""Agents written with the libraries that people use, in examples/. Each knows only an address and a key."""

from pathlib import Path

import pytest

from tests.helpers import agents, own_agents, running, tiny
from tests.helpers.agents import call

pytestmark = own_agents.needs_libraries
EXAMPLES = Path(__file__).with_name("examples")


def parrot(context):
    """It calls `echo`, and says the result."""
    begun = context.rpartition("assistant\n")[2]
    if "<code>" in context:
        code = "final_answer(said)" if "QZ" in context else 'said = echo("qz"); print(said)'
        return f"<code>\n{code}\n</code> and more"
    answer = call("final_answer", answer="QZ") if begun else "QZ"
    return (answer if "QZ" in context else call("echo", word="qz")).removeprefix(begun)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("agent", "sequences"),
    [
        ("openai.py:agent", 1),
        ("agents_sdk.py:agent", 1),
        ("agents_sdk.py:streaming", 1),
        ("agents_sdk.py:by_chat_completions", 1),
        ("langgraph.py:agent", 1),
        ("langgraph.py:streaming", 1),
        ("smolagents.py:agent", 2),  # it writes each reply anew, in words of its own
        ("smolagents.py:in_code", 2),
    ],
)
def test_it_calls_its_tool(agent, sequences):
    with own_agents.player(f"{EXAMPLES}/with_{agent}", parrot, own_agents.real_chat("qwen2_5"), 30_000) as found:
        for _ in range(2):  # the second in a worker that the first has used
            found.sampler.sampled.clear()
            (episode,) = found.play([{"question": "Say it."}])
            assert (episode.error, episode.response, len(episode.turns)) == ("", "QZ", 2)
    assert len(episode.sequences) == sequences
    if "in_code" not in agent:  # whose replies are cut at its stop string
        own_agents.assert_exact(episode, found.sampler)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    path = agents.save_caller(tmp_path_factory.mktemp("caller"))
    config = Path(path, "config.json")
    config.write_text(config.read_text().replace('"max_position_embeddings": 256', '"max_position_embeddings": 8192'))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("library", ["openai", "agents_sdk", "langgraph", "smolagents"])
def test_it_trains(library, ppo, caller, reward_function, out, tmp_path):
    rows = tiny.write(tmp_path / "asks.parquet", [{"question": tiny.words(2, seed)} for seed in range(2)])
    settings = ppo | reward_function("def reward(responses): return [float(sum(text.encode())) for text in responses]")
    settings |= {"model.path": caller, "env.agent": f"{EXAMPLES}/with_{library}.py:agent", "data.train_files": rows}
    running.run("grpo", settings | {"rollout.n": 4, "trainer.max_steps": 2, "data.max_length": 8192})
    for row in running.metrics(out):
        assert row["rollout/logprob_gap"] < 1e-3 < row["actor/grad_norm"]
        assert row["episode/turns"] > 1 and not row["episode/failed_share"]
    assert len(running.metrics(out)) == 2
