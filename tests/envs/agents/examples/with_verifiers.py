import os

import verifiers.v1 as vf


class Reverse(vf.Task):
    @vf.reward
    async def is_reversed(self, trace) -> float:
        return float(trace.last_reply == self.data.prompt[::-1])


async def agent(base_url, api_key, model, question):
    os.environ["POLICY_KEY"] = api_key
    client = {"type": "eval", "base_url": base_url, "api_key_var": "POLICY_KEY"}
    config = vf.AgentConfig(model=model, client=client, harness={"id": "one_request"}, runtime={"type": "subprocess"})
    trace = await vf.make_agent(config).run(Reverse(vf.TaskData(prompt=question)))
    assert trace.ok, trace.errors
    return trace.reward
