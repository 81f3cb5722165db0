"""A user's code that puts a model on the GPU, beside a trainer that holds it too."""

from tests.helpers import agents, own_agents, running

SOURCE = """
import torch
WEIGHT = torch.full([1], 2.0, device="cuda")

class Env:
    def reset(self):
        return "go"
    def step(self, reply):
        return "", (WEIGHT + 1).item(), True

def reward(responses):
    return WEIGHT.expand(len(responses))
"""


def test_a_reward_and_an_environment_that_use_cuda_from_their_import_on(ppo, out, tmp_path):
    running.require_gpus(1)
    file = agents.write(tmp_path, SOURCE)
    settings = ppo | {"reward.model": "null", "reward.function": f"{file}:reward", "env.factory": f"{file}:Env"}
    settings |= {"env.workers": 1, "rollout.name": "builtin"}
    assert "1 x cuda" in running.run("ppo", settings)
    assert {row["score"] for row in running.responses(out)} == {5}


def test_an_agent_with_parallel_requests_a_critic_and_a_gpu_of_its_own(ppo, out, tmp_path):
    running.require_gpus(1)
    source = own_agents.PARALLEL.replace("/ 10", "/ TEN.item()") + 'import torch\nTEN = torch.tensor(10, device="cuda")'
    settings = own_agents.parallel_settings(tmp_path) | {"env.agent": own_agents.write(tmp_path, source)}
    assert "1 x cuda" in running.run("ppo", ppo | settings | {"env.workers": 2, "trainer.max_steps": 2})
    for row in running.metrics(out):
        assert row["episode/turns"] == 4 and row["rollout/logprob_gap"] < 0.1 and row["actor/grad_norm"] > 0
