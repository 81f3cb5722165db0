from functools import partial

import pytest

from tests.helpers import own_agents


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    agent = own_agents.write(tmp_path_factory.mktemp("waiting"), own_agents.WAITING)
    with own_agents.player(agent, None, own_agents.real_chat("qwen2_5"), max_length=2000, max_turns=12) as found:
        yield found


@pytest.fixture
def live(waiting, tmp_path):
    """Takes the sampler's `say`, and gives an episode in which the test is the agent."""
    return partial(own_agents.live_episode, waiting, tmp_path)
