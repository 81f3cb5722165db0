"""The chat template for a model that has none. It uses no token that the model has not been trained on."""

import json
from typing import Any

# No space follows "Assistant:" in the prompt, since most tokenizers attach it to the first word of the reply.
_BODY = r"""
{{- opening }}
{%- if tools %}{{ 'Tools: ' + (tools | tojson) + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- (message['role'] | capitalize) + ': ' + message['content'] }}
    {%- if message['tool_calls'] %}{{ message['tool_calls'] | tojson }}{% endif %}
    {%- if message['role'] == 'assistant' and (close_last or not loop.last) %}{{ closing }}{% endif %}
    {%- if not loop.last or add_generation_prompt %}{{ '\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""


def plain_template(tokenizer: Any, for_scoring: bool = False) -> str:
    """Opens with what the tokenizer puts before any text, and closes a reply with what it puts after, or else EOS.

    A template `for_scoring` leaves out a last EOS. A base model has learned that EOS separates documents, so its
    state there says little about the reply, and a reward model that is read there learns several times more slowly.
    """
    encoded = tokenizer("a", return_special_tokens_mask=True)
    tokens = tokenizer.convert_ids_to_tokens(encoded["input_ids"])
    added = encoded["special_tokens_mask"]
    prefix = "".join(tokens[: added.index(0)]) if 0 in added else ""
    appended = tokens[-1] if 0 in added and added[-1] else None
    # These names and _BODY are saved with a model's tokenizer, and recognised when it is loaded again.
    variables = {
        "opening": prefix,
        "closing": appended or tokenizer.eos_token or "",
        "close_last": bool(appended) or not for_scoring,
    }
    return "".join(f"{{%- set {name} = {json.dumps(value)} %}}" for name, value in variables.items()) + _BODY
