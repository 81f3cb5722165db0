"""Agents written with the libraries that people use, in examples/. Each knows only an address and a key."""

import os
import socket
import sys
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


@pytest.mark.parametrize("agent", ["agent", "streaming"])
def test_a_reply_that_was_cut_trains_though_the_agents_sdk_raises(agent):
    with own_agents.player(f"{EXAMPLES}/with_agents_sdk.py:{agent}", None, own_agents.real_chat("qwen2_5")) as found:
        found.sampler.say = lambda _: found.sampler.spelt("and so on")
        (episode,) = found.play([{"question": "Say it."}])
    assert (episode.error, episode.finish_reason) == ("", "length")
    assert any("ModelBehaviorError" in line for line in found.said)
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


@pytest.mark.slow
def test_a_verifiers_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(own_agents.PEERS / "verifiers" / "site-packages"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))  # for its cache
    with own_agents.player(f"{EXAMPLES}/with_verifiers.py:agent", lambda _: "olleh") as found:
        episodes = found.play([{"question": word} for word in ("hello", "world")])
    assert [(each.error, each.response, each.env_reward) for each in episodes] == [("", "olleh", 1), ("", "olleh", 0)]


@pytest.mark.slow
def test_an_openenv_environment(monkeypatch):
    def higher(context):
        return str(context.count("higher") + 1)

    for folder in (own_agents.LIBRARIES, own_agents.PEERS / "openenv" / "site-packages"):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    port = running.free_port()
    monkeypatch.setenv("GAME_URL", f"http://127.0.0.1:{port}")
    with running.started(sys.executable, EXAMPLES / "openenv_server.py", port):
        running.wait_until(lambda: is_listening(port), seconds=60)
        with own_agents.player(f"{EXAMPLES}/with_openenv.py:agent", higher) as found:
            episodes = found.play([{"seed": secret} for secret in (1, 3)])
    assert [(each.error, len(each.turns), each.env_reward) for each in episodes] == [("", 1, 1), ("", 3, 0.5)]
    assert [len(each.sequences) for each in episodes] == [1, 1]


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def test_a_tool_that_the_model_makes_up_never_pays(tmp_path):
    source = """
    from agents import Agent, Runner, function_tool, set_default_openai_client
    from openai import AsyncOpenAI

    async def agent(base_url, api_key, question):
        set_default_openai_client(AsyncOpenAI(base_url=base_url, api_key=api_key))
        echo = function_tool(lambda word: word, name_override="echo", strict_mode=False)
        return -len((await Runner.run(Agent(name="Parrot", tools=[echo]), question)).final_output)
    """

    def say(context):
        return call("shout") if "qzinvent" in context else "long" if "qzlong" in context else "a"

    with own_agents.player(own_agents.write(tmp_path, source), say, own_agents.real_chat("qwen2_5")) as found:
        episodes = found.play([{"question": word} for word in ("qzinvent", "qzlong", "short")])
    assert [(each.error, each.env_reward) for each in episodes] == [("", -4), ("", -4), ("", -1)]
    assert any("made a malformed call" in line and "shout" in line for line in found.said)
