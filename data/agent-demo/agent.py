"""The demo's task as a plain loop over OpenAI's client, for env.agent. It knows nothing of dsrlhf."""

import json
from typing import Any

from openai import OpenAI
from register import look_up

TOOLS: Any = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Read the register.",
            "parameters": {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "description": "A person."},
                    "field": {"type": "string", "description": "city, pet or job."},
                },
                "required": ["name", "field"],
            },
            "return": {"type": "string"},
        },
    }
]


def answer(base_url: str, api_key: str, prompt: list[Any]) -> None:
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = list(prompt)
    for _ in range(3):
        reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = look_up(**json.loads(call.function.arguments))
            except (TypeError, ValueError, KeyError) as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
