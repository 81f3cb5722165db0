from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def echo(word: str) -> str:
    """Says a word."""
    return word.upper()


def graph_of(policy):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": policy.bind_tools([echo]).invoke(state["messages"])})
    graph.add_node("tools", ToolNode([echo]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile()


def agent(base_url, api_key, question):
    policy = ChatOpenAI(model="gpt-4.1", temperature=0, base_url=base_url, api_key=api_key)
    return graph_of(policy).invoke({"messages": question})["messages"][-1].text


async def streaming(base_url, api_key, question):
    policy = ChatOpenAI(base_url=base_url, api_key=api_key, streaming=True, use_responses_api=True)
    return (await graph_of(policy).ainvoke({"messages": question}))["messages"][-1].text
