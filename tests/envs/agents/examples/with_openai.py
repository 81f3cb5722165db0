import json

from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOLS = [{"type": "function", "function": {"name": "echo", "description": "Says a word.", "parameters": PARAMETERS}}]


def agent(base_url, api_key, question):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(model="gpt-5", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            word = json.loads(call.function.arguments)["word"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": word.upper()})
