"""Jinja that does in an exported template what training does for a template that has no place for tools.

Each piece rewrites `messages`, and prints nothing: Jinja drops a newline that follows a tag.
"""

import json

_CALLS_AS_TEXT = r"""{%- set _chat = namespace(turns=[], text="") %}
{%- for turn in messages %}
    {%- set _chat.text = turn.content or "" %}
    {%- if turn.tool_calls and AS_TEXT %}
        {%- for call in turn.tool_calls %}
            {%- set function = call.function or call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set body = '{"name": ' ~ function.name | tojson ~ ', "arguments": ' ~ arguments ~ "}" %}
            {%- set earlier = _chat.text ~ "\n" if _chat.text else "" %}
            {%- set _chat.text = earlier ~ "<tool_call>\n" ~ body ~ "\n</tool_call>" %}
        {%- endfor %}
        {%- set _chat.turns = _chat.turns + [{"role": turn.role, "content": _chat.text}] %}
    {%- elif turn.role == "tool" and FROM_USER %}
        {%- set follows = not loop.first and loop.previtem.role == "tool" %}
        {%- set earlier = _chat.turns[-1].content ~ "\n" if follows else "" %}
        {%- set text = earlier ~ "<tool_response>\n" ~ _chat.text ~ "\n</tool_response>" %}
        {%- set _chat.turns = (_chat.turns[:-1] if follows else _chat.turns) + [{"role": "user", "content": text}] %}
    {%- else %}
        {%- set _chat.turns = _chat.turns + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = _chat.turns %}
"""
_TOOLS_AS_TEXT = r"""{%- if tools %}
    {%- set _listed = "Tools:\n" ~ tools | map("tojson") | join("\n") ~ HOW_TO_CALL %}
    {%- if messages[0].role in ("system", "developer") %}
        {%- set _listed = messages[0].content ~ "\n\n" ~ _listed %}
        {%- set messages = [{"role": messages[0].role, "content": _listed}] + messages[1:] %}
    {%- elif HAS_SYSTEM or messages[0].role != "user" %}
        {%- set messages = [{"role": "system", "content": _listed}] + messages %}
    {%- else %}
        {%- set messages = [{"role": "user", "content": _listed ~ "\n\n" ~ messages[0].content}] + messages[1:] %}
    {%- endif %}
{%- endif %}
"""


def calls(as_text: bool, results_from_user: bool) -> str:
    return _CALLS_AS_TEXT.replace("AS_TEXT", json.dumps(as_text)).replace("FROM_USER", json.dumps(results_from_user))


def tools(how_to_call: str, has_system_role: bool) -> str:
    jinja = _TOOLS_AS_TEXT.replace("HAS_SYSTEM", json.dumps(has_system_role))
    return jinja.replace("HOW_TO_CALL", json.dumps(how_to_call))
