"""The chat template for a model that has none. It uses no token that the model has not been trained on."""

import json
from typing import Any

# No blank follows "Assistant:" in the prompt, since most tokenizers attach it to the first word of the reply.
_BODY = r"""
{%- if tools %}{{ 'Tools: ' + (tools | tojson) + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- (message['role'] | capitalize) + ': ' + message['content'] }}
    {%- if message['tool_calls'] %}{{ message['tool_calls'] | tojson }}{% endif %}
    {%- if message['role'] == 'assistant' %}{{ closing }}{% endif %}
    {%- if not loop.last or add_generation_prompt %}{{ '\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""


def plain_template(tokenizer: Any) -> str:
    """Opens with what the tokenizer puts before any text, and closes a reply with what it puts after, or else EOS."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    tokens, added = tokenizer.convert_ids_to_tokens(encoded["input_ids"]), encoded["special_tokens_mask"]
    opening = "".join(tokens[: added.index(0)]) if 0 in added else ""
    closing = tokens[-1] if 0 in added and added[-1] else tokenizer.eos_token or ""
    return f"{{%- set closing = {json.dumps(closing)} %}}{{{{ {json.dumps(opening)} }}}}{_BODY}"
