"""Small chat templates, one for each way of printing calls that TRL's wheel has no example of."""


def printing(call, before="", between="", after=""):
    """`call` has `c`, its function `f` and `loop`."""
    return (
        "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}{% if not loop.first %}"
        + between
        + "{% endif %}"
        + call
        + "{% endfor %}"
        + after
        + "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def each(argument, between=""):
    return (
        "{% for k, v in f.arguments | items %}{% if not loop.first %}"
        + between
        + "{% endif %}"
        + argument
        + "{% endfor %}"
    )


_JSON = "{{ f.arguments | tojson }}"
_TEXT = "{{ v if v is string else v | tojson }}"
_CDATA = "{% if v is string and ('<' in v or '\n' in v) %}<![CDATA[{{ v }}]]>{% else %}" + _TEXT + "{% endif %}"
READABLE = {
    "hermes": printing("<tool_call>{{ f | tojson }}</tool_call>"),
    "bare_json": printing('{"name": "{{ f.name }}", "parameters": ' + _JSON + "}", between="; "),
    "list_with_ids": printing('{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', "[TOOL_CALLS] [", ", ", "]"),
    "whole_list": printing("{{ c | tojson }}", "[", ", ", "]"),
    "own_keys": printing(
        '{"n": "{{ loop.index0 }}", "input": ' + _JSON + ', "tool": "{{ f.name }}"}',
        "Act:\n```json\n[",
        ",\n",
        "]\n```",
    ),
    "name_as_key": printing('{"{{ f.name }}": ' + _JSON + "}", "<|calls|>[", ", ", "]<|/calls|>"),
    "arguments_as_text": printing(
        '<call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson | tojson }}}</call>'
    ),
    "numbered": printing(
        "<|c|>functions.{{ f.name }}:{{ loop.index0 }}<|a|>" + _JSON + "<|e|>", "<|cs|>", "", "<|ce|>"
    ),
    "id_after_name": printing("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON),
    "name_in_tag": printing("<function={{ f.name }}>" + _JSON + "</function>"),
    "react": printing("\nAction: {{ f.name }}\nAction Input: " + _JSON),
    "pythonic": printing("{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")", "[", ", ", "]"),
    "python_dict": printing("<call>{{ f }}</call>"),
    "xml": printing(
        "<function={{ f.name }}>" + each("<parameter={{ k }}>\n" + _TEXT + "\n</parameter>") + "</function><e>"
    ),
    "keys_as_tags": printing('<invoke name="{{ f.name }}">' + each("<{{ k }}>" + _TEXT + "</{{ k }}>") + "</invoke>"),
    "cdata": printing('<f name="{{ f.name }}">' + each('<p name="{{ k }}">' + _CDATA + "</p>") + "</f>"),
}
UNREADABLE = {
    "no_name": printing("<call>" + _JSON + "</call>"),
    "no_keys": printing("<call>{{ f.name }} {{ f.arguments.values() | join(' ') }}</call>"),
    "no_delimiters": printing("<call>{{ f.name }} " + each("{{ k }} {{ v }}", " ") + "</call>"),
}
