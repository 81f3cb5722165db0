from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool


@tool
def echo(word: str) -> str:
    """Says a word.

    Args:
        word: Which.
    """
    return word.upper()


def agent(base_url, api_key, question):
    policy = OpenAIModel("gpt-4o", api_base=base_url, api_key=api_key)
    return str(ToolCallingAgent([echo], policy, max_steps=2, verbosity_level=-1).run(question))


def in_code(base_url, api_key, question):
    policy = OpenAIModel("gpt-4o", api_base=base_url, api_key=api_key)
    return str(CodeAgent([echo], policy, max_steps=2, verbosity_level=-1, stream_outputs=True).run(question))
