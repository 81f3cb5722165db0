from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_default_openai_client
from openai import AsyncOpenAI


@function_tool
def echo(word: str) -> str:
    """Says a word."""
    return word.upper()


async def agent(base_url, api_key, question):
    set_default_openai_client(AsyncOpenAI(base_url=base_url, api_key=api_key))
    return (await Runner.run(Agent(name="Parrot", tools=[echo]), question)).final_output


async def streaming(base_url, api_key, question):
    set_default_openai_client(AsyncOpenAI(base_url=base_url, api_key=api_key))
    result = Runner.run_streamed(Agent(name="Parrot", tools=[echo]), question)
    async for _ in result.stream_events():
        pass
    return result.final_output


def by_chat_completions(base_url, api_key, model, question):
    policy = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=base_url, api_key=api_key))
    return Runner.run_sync(Agent(name="Parrot", model=policy, tools=[echo]), question).final_output
