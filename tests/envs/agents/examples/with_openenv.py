import os

from openai import AsyncOpenAI
from openenv.core import GenericEnvClient


async def agent(base_url, api_key, model, seed):
    policy, messages = AsyncOpenAI(base_url=base_url, api_key=api_key), []
    async with GenericEnvClient(base_url=os.environ["GAME_URL"]) as env:
        result = await env.reset(seed=seed)
        while not result.done:
            messages.append({"role": "user", "content": result.observation["text"]})
            messages.append((await policy.chat.completions.create(model=model, messages=messages)).choices[0].message)
            result = await env.step({"text": messages[-1].content})
    return result.reward
