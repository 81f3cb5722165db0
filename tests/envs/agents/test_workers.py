"""Agents in their processes: what they get, what they return, and how they fail."""

import os
import socket

import pytest

from dsrlhf.config.env import EnvSettings
from dsrlhf.envs.agents.agent_env import Agents
from dsrlhf.errors import InputError, Unavailable
from dsrlhf.rl.outage import Outages
from dsrlhf.rl.scoring import sample_of
from tests.helpers import agents, own_agents, running
from tests.helpers.own_agents import player, write
from tests.helpers.tiny import assistant, user


def repeat(context):
    """The user's last words."""
    return context.rpartition("user\n")[2].partition("<|im_end|>")[0]


def play(folder, source, rows=({},), say=repeat, **settings):
    with player(write(folder, source), say, **settings) as found:
        return found.play(rows)


CROWD = """
import openai

async def agent(base_url, api_key, number, folder, count):
    os.environ.update(OPENAI_BASE_URL=base_url, OPENAI_API_KEY=api_key)
    messages = []
    for turn in range(2):
        messages.append(user(f"{number}.{turn}"))
        async with openai.AsyncOpenAI() as client:
            messages.append((await client.chat.completions.create(model="m", messages=messages)).choices[0].message)
        assert messages[-1].content == f"{number}.{turn}"
        open(f"{folder}/{number}", "w").close()
        while len(os.listdir(folder)) < count:
            time.sleep(2 * count / 512)
    return number
"""


@own_agents.needs_libraries
@pytest.mark.parametrize("count", [8, pytest.param(512 if running.ALL_CASES else 128, marks=pytest.mark.slow)])
def test_episodes_at_once_are_never_crossed(count, tmp_path):
    """Each waits until all have begun, and keeps its address in a global."""
    (tmp_path / "begun").mkdir()
    rows = [{"number": number, "folder": str(tmp_path / "begun"), "count": count} for number in range(count)]
    episodes = play(tmp_path, CROWD, rows, concurrency=count, workers=count, timeout_seconds=300)
    for number, episode in enumerate(episodes):
        assert (episode.error, episode.env_reward, len(episode.sequences)) == ("", number, 1)
        assert [turn["content"] for turn in episode.messages] == [f"{number}.{turn}" for turn in (0, 0, 1, 1)]
    assert not agents.env_processes(tmp_path)


LEAVING = """
import asyncio
POOL, LOOP, KEPT = ThreadPoolExecutor(), asyncio.new_event_loop(), []

def step():
    global IS_WAITING
    if IS_WAITING:
        IS_WAITING = False
        ask(ADDRESS, [user("stray")])

def in_thread():
    while not step():
        time.sleep(0.01)

async def in_task():
    while not step():
        await asyncio.sleep(0.01)

async def by_task(base_url, leaves):
    global ADDRESS, IS_WAITING
    ADDRESS, IS_WAITING = base_url, not leaves
    ask(base_url, [user("own")])
    await asyncio.to_thread(time.sleep, 0.1)
    if leaves:
        KEPT.append(POOL.submit(in_thread) if leaves == "thread" else asyncio.create_task(in_task()))
    return os.getpid()

def by_kept_loop(base_url, leaves):
    return LOOP.run_until_complete(by_task(base_url, leaves))
"""


@pytest.mark.parametrize(("name", "leaves"), [("by_task", "task"), ("by_task", "thread"), ("by_kept_loop", "task")])
def test_work_that_an_episode_leaves_behind_never_asks_in_the_next(name, leaves, tmp_path):
    agent = write(tmp_path, LEAVING).removesuffix("agent") + name
    with player(agent, repeat, workers=1) as found:
        episodes = found.play([{"leaves": each} for each in (leaves, "", "")])
    assert [[turn.text for turn in episode.turns] for episode in episodes] == [["own"]] * 3
    assert episodes[1].env_reward == episodes[2].env_reward, "an idle thread costs no worker"


FAILING = """
import asyncio, ctypes, subprocess, sys

def agent(base_url, how):
    ask(base_url, [user("one")])
    if how == "drops":
        body = json.dumps({"messages": [user("two")], "stream": True}).encode()
        with urllib.request.urlopen(base_url + "/chat/completions", body) as response:
            response.read(5)
        os._exit(1)
    exec(how)
    ask(base_url, [user("three")])
    return 1
"""
FAILURES = {
    "pass": "stop",
    "time.sleep(999)": "timeout",
    "subprocess.run([sys.executable, '-c', 'import time; time.sleep(999)', __file__])": "timeout",
    "os.kill(os.getpid(), 9)": "crash",
    "drops": "crash",
    "sys.exit(2)": "error",
    "raise KeyError(base_url)": "error",
    "raise ConnectionError": "unavailable",
    "time.sleep(0.1)": "stop",
}


def test_an_agent_that_hangs_crashes_or_drops_its_connection_costs_only_its_episode(tmp_path):
    with player(write(tmp_path, FAILING), repeat, timeout_seconds=2) as found:
        episodes = found.play([{"how": how} for how in FAILURES])
        assert [episode.finish_reason for episode in episodes] == list(FAILURES.values())
        assert [bool(episode.error) for episode in episodes] == [end != "stop" for end in FAILURES.values()]
        assert "KeyError" in episodes[6].error and "<hidden>/v1" in episodes[6].error and "(line " in episodes[6].error
        assert [episode.env_reward for episode in found.play([{"how": "pass"}] * 9)] == [1] * 9
    with pytest.raises(Unavailable, match="The environment is down"):
        Outages(0.5).check(episodes)
    assert not agents.env_processes(tmp_path)


def test_waiting_for_the_policy_is_no_hang(tmp_path):
    source = "def agent(base_url): return len(ask(base_url, [user('one')])['content'])"
    (episode,) = play(tmp_path, source, say=lambda _: own_agents.running.time.sleep(1.5) or "late", timeout_seconds=1)
    assert (episode.error, episode.env_reward) == ("", 4)


def test_an_agent_that_raises_at_a_limit_is_scored_as_it_stands(tmp_path):
    source = """
    def agent(base_url, words):
        messages = []
        while True:
            messages.append(user("yes " * words))
            messages.append(ask(base_url, messages))
    """
    with player(write(tmp_path, source), lambda _: "no", max_turns=5, max_length=200) as found:
        episodes = found.play([{"words": words} for words in (1, 25, 999)])
    assert [(each.finish_reason, bool(each.error)) for each in episodes] == [
        ("max_turns", False),
        ("max_length", False),
        ("error", True),
    ]
    assert len(episodes[0].turns) == 5 > len(episodes[1].turns) > 0
    assert "maximum context length" in episodes[2].error
    assert sum("scored as they stand" in line for line in found.said) == 2


@own_agents.needs_libraries
def test_a_limit_counts_though_another_branch_has_asked_since(tmp_path):
    source = """
    import openai
    def agent(base_url, api_key, is_own_fault):
        create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        with ThreadPoolExecutor(1) as pool:
            branches = [pool.submit(create, model="m", messages=[user("yes " * words)]) for words in (999, 1)]
        assert not is_own_fault
        return len([branch.result() for branch in branches])
    """
    episodes = play(tmp_path, source, [{"is_own_fault": each} for each in (False, True)], max_length=200)
    assert [(each.finish_reason, bool(each.error)) for each in episodes] == [("max_length", False), ("error", True)]


def test_what_it_returns(tmp_path):
    source = """
    import numpy
    def agent(base_url, value):
        ask(base_url, [{"role": "system", "content": "Be brief."}, user("reply")])
        return eval(value)
    """
    values = ["True", "numpy.float32(0.5)", "None", "'42'", "float('nan')", "{'reward': 1}"]
    episodes = play(tmp_path, source, [{"value": value} for value in values])
    assert [(each.env_reward, each.response) for each in episodes[:4]] == [
        (1, "reply"),
        (0.5, "reply"),
        (0, "reply"),
        (0, "42"),
    ]
    assert [each.error[:18] for each in episodes] == ["", "", "", "", "the reward is nan", "it returned a dict"]
    for episode in episodes[2:4]:
        sample = sample_of(episode)
        assert sample.response == episode.response
        assert sample.conversation.messages[1:] == [user("reply"), assistant("reply")]


def test_it_gets_what_it_names(tmp_path):
    source = """
    def agent(base_url, model, seed, question, level="none", **rest):
        assert "OPENAI_BASE_URL" not in os.environ
        ask(base_url, [user(f"{model} {question} {level} {rest}")])
        return seed + random.random()
    """
    rows = [{"question": "why", "more": 1}, {"question": "how", "level": 2, "seed": 7}]
    first, second = play(tmp_path, source, rows)
    assert (first.response, second.response) == ("dsrlhf why none {'more': 1}", "dsrlhf how 2 {}")
    assert int(second.env_reward) == 7 and play(tmp_path, source, rows)[0].env_reward == first.env_reward


@own_agents.needs_libraries
def test_a_program_finds_the_endpoint_in_its_variables_whatever_the_proxy(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PYTHONPATH", str(own_agents.LIBRARIES), prepend=os.pathsep)
        source = """
        import subprocess, sys
        PROGRAM = '''import openai
        print(openai.OpenAI().responses.create(model="gpt-5", input="hello").output_text, end="!")'''
        def agent():
            return subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
        """
        (episode,) = play(tmp_path, source)
    assert (episode.error, episode.response) == ("", "hello!")


@own_agents.needs_libraries
def test_langchain_finds_the_endpoint_whatever_address_the_shell_has(tmp_path, monkeypatch):
    source = """
    from langchain_openai import ChatOpenAI
    def agent():
        return ChatOpenAI(max_retries=0).invoke("hello").text
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_API_BASE", f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        (episode,) = play(tmp_path, source)
    assert (episode.error, episode.response) == ("", "hello")


def test_an_agent_that_never_asks_is_told_why(tmp_path):
    (episode,) = play(tmp_path, "def agent(base_url): return 1")
    assert "it has asked the policy nothing" in episode.error


def test_workers_share_libraries_and_not_what_the_file_opens(tmp_path):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "heavy.py").write_text("import os\nIMPORTED_IN, MODE = os.getpid(), os.environ['HEAVY_MODE']")
    source = f"""
    import sys
    sys.path.insert(0, "{library}")
    os.environ["HEAVY_MODE"] = "light"
    import heavy
    OPENED_IN = os.getpid()
    def agent(base_url):
        assert heavy.MODE == "light" and heavy.IMPORTED_IN != OPENED_IN == os.getpid()
        ask(base_url, [user("one")])
    """
    assert [episode.error for episode in play(tmp_path, source, [{}] * 3, lockstep=True)] == [""] * 3


def test_a_file_that_can_be_imported_only_once(tmp_path):
    source = f"""
    import fcntl
    fcntl.flock(LOCK := open("{tmp_path}/my_agent.py"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    def agent(base_url):
        ask(base_url, [user("one")])
    """
    assert [episode.error for episode in play(tmp_path, source, [{}] * 3, workers=1)] == [""] * 3
    with pytest.raises(InputError, match="has a process that imports the file"):
        play(tmp_path, source, [{}] * 3, lockstep=True)


def test_settings_that_cannot_work(tmp_path):
    agent = write(tmp_path, "class agent: pass")
    for more, message in [
        ({"agent": "mine.py"}, "must look like FILE.py:NAME"),
        ({"agent": agent, "tools": [agent]}, "env.tools does nothing beside env.agent"),
        ({"agent": agent, "max_observation_length": 9}, "does nothing beside env.agent"),
        ({"tools": [agent], "agent_host": "localhost"}, "does nothing without env.agent"),
    ]:
        with pytest.raises(ValueError, match=message):
            EnvSettings(**more)
    with pytest.raises(InputError, match="must be a function"):
        Agents(EnvSettings(agent=agent))


def test_it_listens_where_it_is_told(tmp_path):
    source = "def agent(base_url): return ask(base_url, [user(base_url.split(':')[1])])['content']"
    assert [play(tmp_path, source, agent_host=host)[0].response for host in (None, "127.0.0.2")] == [
        "//127.0.0.1",
        "//127.0.0.2",
    ]


@own_agents.needs_libraries
def test_a_judge_that_has_only_another_key_is_refused_and_not_trained(tmp_path):
    source = """
    from openai import OpenAI
    def agent():
        OpenAI().responses.create(model="m", input="policy")
        OpenAI(api_key="the-judges").responses.create(model="m", input="judge")
    """
    (episode,) = play(tmp_path, source)
    assert "Incorrect API key" in episode.error and [turn.text for turn in episode.turns] == ["policy"]
