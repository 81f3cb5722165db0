"""Agents as users write them, and a sampler that answers by what it reads."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import template_sweep
from dsrlhf.config.env import EnvSettings
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation, Question
from dsrlhf.envs.agents.agent_env import Agents
from dsrlhf.rl import playing
from dsrlhf.sampling.sampler import Completion, Sampler, SamplingParams
from tests.helpers import agents, running, tiny

PEERS = Path(__file__).parents[2] / ".peers"
LIBRARIES = PEERS / "agents" / "site-packages"
needs_libraries = pytest.mark.skipif(
    not LIBRARIES.is_dir(), reason="agent libraries are not installed: make test-peers"
)
if LIBRARIES.is_dir() and str(LIBRARIES) not in sys.path:
    sys.path.append(str(LIBRARIES))  # workers get it too

PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}, "times": {"type": "number"}}, "required": []}
ECHO = {"type": "function", "function": {"name": "echo", "description": "Says a word.", "parameters": PARAMETERS}}

# It needs no library. `ask` returns the reply's message.
ASKING = f"""
import json, os, random, time, urllib.request
from concurrent.futures import ThreadPoolExecutor
ECHO = {ECHO!r}

def user(text):
    return {{"role": "user", "content": text}}

def ask(base_url, messages, **more):
    body = json.dumps({{"model": "any", "messages": messages, **more}}).encode()
    with urllib.request.urlopen(base_url + "/chat/completions", body) as response:
        return json.load(response)["choices"][0]["message"]
"""
# Two sub-agents work at once, in an order that chance decides, and the main one reads what they have said.
PARALLEL = """
DELAY = 0

def agent(base_url, prompt):
    def helper(task):
        time.sleep(DELAY * random.SystemRandom().random())
        return ask(base_url, [user(task + prompt[0]["content"])])["content"]

    first = ask(base_url, prompt)
    with ThreadPoolExecutor() as pool:
        said = list(pool.map(helper, ["red ", "one "]))
    last = ask(base_url, [*prompt, first, user(" ".join(said))])
    return len(last["content"] + said[0]) / 10
"""


def write(folder, source, name="my_agent.py"):
    """The value of `env.agent`."""
    return f"{agents.write(folder, ASKING + agents.textwrap.dedent(source), name)}:agent"


def parallel_settings(folder, delay=0):
    agent = write(folder, PARALLEL.replace("DELAY = 0", f"DELAY = {delay}"))
    return {"env.agent": agent, "reward.model": "null", "data.max_length": 256}


def real_chat(name):
    return ChatFormat(*template_sweep.stand_in(template_sweep.TEMPLATES / f"{name}.jinja"))


class Answering(Sampler):
    """`say` gets the context as text. Its text is spelt letter by letter, so that tokenising it again would show."""

    def __init__(self, chat, say):
        self.chat, self.say, self.sampled = chat, say, []

    def generate(self, requests):
        return list(map(self._answer, requests))

    def _answer(self, request):
        ids = self.say(self.chat.encoder.decode(list(request.prompt)))
        if isinstance(ids, str):
            ids = self.spelt(ids) + self.chat.stop_ids[:1]
        self.sampled.append((request, ids))
        return Completion(ids, [-1.0] * len(ids), "stop" if ids[-1] in self.chat.stop_ids else "length")

    def spelt(self, text):
        return [token for letter in text for token in self.chat.encoder.encode(letter, continues=True)]


def in_turn(*replies):
    left = iter(replies)
    return lambda context: next(left)


@contextmanager
def player(agent, say, chat=None, max_length=4096, **settings):
    said = []
    with closing(Agents(EnvSettings(agent=agent, **settings), said.append)) as envs:
        found = agents.player_of(envs, [], chat, max_length)
        sampler = Answering(found.envs.chat, say)
        generator = agents.Generator(found.generator.source, found.generator.world, sampler, None, found.envs.limits)

        def play(rows=({},), prompt="hello"):
            conversation = Conversation([tiny.user(prompt)])
            questions = [Question(conversation, 1.0, (at,), row, (at,)) for at, row in enumerate(rows)]
            return playing.play(generator, found.envs, [found.envs.start_of(q, SamplingParams()) for q in questions])

        yield SimpleNamespace(play=play, sampler=sampler, said=said, envs=envs, chat=found.envs.chat)


def assert_exact(episode, sampler):
    """Each sampled reply carries loss once, after exactly the ids that it was sampled after."""
    trained = []
    for sequence in episode.sequences:
        ids, mask = sequence.ids.tolist(), [*sequence.loss_mask, False]
        starts = [at for at in range(1, len(mask)) if mask[at] and not mask[at - 1]]
        trained += [(ids[:at], ids[at : mask.index(False, at)]) for at in starts]
    assert sorted(trained) == sorted((list(request.prompt), ids) for request, ids in sampler.sampled)
    assert episode.action_count == len(episode.actions)


WAITING = """
def agent(base_url, api_key, folder):
    with open(f"{folder}/new", "w") as file:
        json.dump([base_url, api_key], file)
    os.rename(f"{folder}/new", f"{folder}/address")
    while not os.path.exists(f"{folder}/done"):
        time.sleep(0.005)
    return 1
"""


@contextmanager
def live_episode(found, folder, say):
    """The test is the agent, in a `player` of WAITING. Afterwards, `episode` is set."""
    import openai

    found.sampler.say, found.sampler.sampled = say, []
    live = SimpleNamespace(sampler=found.sampler, said=found.said, chat=found.chat)
    with ThreadPoolExecutor(1) as pool:
        playing_it = pool.submit(found.play, [{"folder": str(folder)}])
        try:
            running.wait_until(lambda: (folder / "address").exists() or playing_it.done())
            live.base_url, live.key = json.loads((folder / "address").read_text())
            live.client = openai.OpenAI(
                base_url=live.base_url, api_key=live.key, max_retries=0, _strict_response_validation=True
            )
            live.ask = lambda messages, **more: live.client.chat.completions.create(
                model="m", messages=messages, **more
            )
            yield live
        finally:
            (folder / "done").touch()
            (live.episode,) = playing_it.result()
            for name in ("address", "done"):
                (folder / name).unlink()


def held(say):
    """A `say` that waits for `go`."""
    go = threading.Event()
    return go, lambda context: go.wait(30) and say(context)
