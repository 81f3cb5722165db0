"""What a chat template prints for generated calls is read back. transformers prints; nothing of ours does."""

import json
import os
import random
import re

import pytest

from benchmarks import template_sweep as real
from dsrlhf.data import thinking
from dsrlhf.data.chat import ChatFormat
from dsrlhf.envs.parsing import CallParser
from dsrlhf.errors import InputError
from tests.helpers import call_templates, tiny

needs_templates = pytest.mark.skipif(not real.TEMPLATES.is_dir(), reason="no templates are installed: make templates")
STRINGS = ["12", "1.50", "true", "None", "null", "[1, 2]", '{"a": 1}', "", "Oslo", "é 東京 🙂", "a, b: c", "x=1"]
STRINGS += ['say "hi"', "it's", "C:\\new\\table", "\\", "one\ntwo", "\n", "  ", "\t", "}", "])", "a < b && c", "```"]
STRINGS += ["<think>", "</think>", "<tool_call>", "</tool_call>", "</parameter>", "</function>", "</arg_value>"]
STRINGS += ["[TOOL_CALLS]", '<tool_call>{"name": "other", "arguments": {}}</tool_call>']
TYPES = {"word": "string", "file-path": "string", "count": "integer", "share": "number", "flag": "boolean"}
TYPES |= {"rows": "array", "fields": "object", "limit": "integer"}
PROPERTIES = {key: {"type": kind, "description": "d"} for key, kind in TYPES.items()}
PROPERTIES["limit"]["nullable"] = True
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
NAMES = ["search", "get_weather", "files.read-all"]
TOOLS = [{"type": "function", "function": {"name": n, "description": "d", "parameters": PARAMETERS}} for n in NAMES]
THOUGHT = "Perhaps <tool_call> would do."
EARLIER = {"id": "call00009", "type": "function", "function": {"name": "search", "arguments": {"word": "a"}}}
RESULT = {"role": "tool", "name": "search", "tool_call_id": "call00009", "content": "QUESTION"}
HISTORIES = [[tiny.user("QUESTION")], [tiny.user("one"), tiny.assistant("") | {"tool_calls": [EARLIER]}, RESULT]]


def value_of(kind, draw, depth=0):
    if kind == "string":
        return "".join(draw.choices(STRINGS, k=draw.choice([1, 1, 3])))
    if kind in ("array", "object"):
        kinds = ["string", "integer", "number", "boolean", "null", *(["array", "object"] if depth < 2 else [])]
        items = [value_of(draw.choice(kinds), draw, depth + 1) for _ in range(draw.randrange(4))]
        return items if kind == "array" else dict(zip(["a", "b c", "é"], items, strict=False))
    choices = {"integer": [0, -3, 2**70], "number": [0.5, -1e-09, 2.0], "boolean": [True, False], "null": [None]}
    return draw.choice(choices[kind])


def generated_reply(draw):
    def function():
        keys = draw.sample(list(TYPES), draw.randrange(5))
        values = {key: value_of("null" if key == "limit" else TYPES[key], draw) for key in keys}
        return {"name": draw.choice(NAMES), "arguments": values}

    count = draw.choice([1, 1, 2, 3])
    calls = [{"id": f"call0000{index}", "type": "function", "function": function()} for index in range(count)]
    thought = draw.choice([{}, {"reasoning_content": THOUGHT, "thinking": THOUGHT}])
    return {"role": "assistant", "content": draw.choice(["", "Let me look."]), "tool_calls": calls, **thought}


def as_sampled(chat, history, reply):
    """The prompt, and what a model would write after it. None if the template refuses the reply."""
    *question, reply = messages = json.loads(json.dumps([*history, reply]))
    for call in (call for turn in messages for call in turn.get("tool_calls", ())):
        if chat.template.call_form.arguments_as_text:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    options = {"tools": TOOLS, "tokenize": False}
    prompt = chat.tokenizer.apply_chat_template(question, add_generation_prompt=True, **options)
    if thinking.closing_tag_at_end(prompt):
        reply = {key: value for key, value in reply.items() if value != THOUGHT}
    try:
        whole = chat.tokenizer.apply_chat_template([*question, reply], **options)
    except Exception:
        return None
    header, turn = (re.findall(r"<[^<>]*>|.", text.rpartition("QUESTION")[2], re.DOTALL) for text in (prompt, whole))
    text = "".join(turn[len(os.path.commonprefix([header, turn])) :])  # noqa: RUF071
    if prompt.rstrip().endswith("<think>") and not whole.startswith(prompt):
        text = "</think>" + text.removeprefix("</think>")
    ids = chat.encoder.encode(text, continues=True)
    stops = [at for at, token in enumerate(ids) if token in chat.stop_ids]
    return chat.encoder.encode(prompt), ids[: stops[0] + 1] if stops else ids + chat.stop_ids[:1]


def assert_reads_back(file, replies):
    chat = ChatFormat(*real.stand_in(file))
    parser, draw, read = CallParser(chat, TOOLS), random.Random(file.stem), 0
    for _ in range(replies):
        reply = generated_reply(draw)
        history = draw.choice(HISTORIES)
        if not (sampled := as_sampled(chat, history, reply)):
            continue
        parsed = parser.parse(*sampled, turn=0)
        got = [{"name": call.name, "arguments": call.arguments} for call in parsed.calls]
        # Some templates print only a reply's first call.
        wanted = [call["function"] for call in reply["tool_calls"]][: 1 if "gptoss" in file.stem else None]
        assert json.dumps(got, sort_keys=True) == json.dumps(wanted, sort_keys=True), parsed.text
        said = [value for key, value in parsed.message.items() if key not in ("role", "tool_calls")]
        left = re.sub(r"</?think>|\[/?THINK]|\s", "", "".join(said).replace(THOUGHT, "").replace("Let me look.", ""))
        assert not left or RESULT in history, parsed.text  # after a result, some print a header that the prompt lacks
        read += 1
    assert read > replies / 8
    for answer in ("I would search [1] for it.", '{"name": "Oslo", "rows": [{"a": 1}]}', "search(x) is slow", ""):
        assert parser.parse([], chat.encoder.encode(answer) + chat.stop_ids[:1], turn=0).calls == []


def prints_calls(file):
    return ChatFormat(*real.stand_in(file)).template.call_form


@needs_templates
@pytest.mark.slow
def test_every_real_template_that_prints_calls():
    files = list(filter(prints_calls, real.real_templates()))
    assert len(files) >= 77
    for file in files:
        assert_reads_back(file, replies=25)


@needs_templates
@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", "glm4moe", "gemma4", "gptoss", "lfm2_2_5_v3"])
def test_a_family(name):
    assert_reads_back(real.TEMPLATES / f"{name}.jinja", replies=25)


@pytest.mark.parametrize("name", call_templates.READABLE)
def test_a_form_of_no_listed_family(name, tmp_path):
    (file := tmp_path / f"{name}.jinja").write_text(call_templates.READABLE[name])
    assert_reads_back(file, replies=25)


def test_the_plain_template(tmp_path):
    (file := tmp_path / "plain.jinja").write_text(ChatFormat(tiny.make_tokenizer(None)).template.source)
    assert_reads_back(file, replies=25)


@pytest.mark.parametrize("name", call_templates.UNREADABLE)
def test_a_form_that_loses_part_of_a_call_is_refused_if_there_are_tools(name):
    chat = ChatFormat(tiny.make_tokenizer(call_templates.UNREADABLE[name]))
    with pytest.raises(InputError, match="cannot be read back"):
        CallParser(chat, TOOLS)
    assert CallParser(chat, []).parse([], chat.encoder.encode("yes"), turn=0).message == tiny.assistant("yes")


def calls_in(name, text, tools=TOOLS):
    chat = ChatFormat(*real.stand_in(real.TEMPLATES / f"{name}.jinja"))
    return CallParser(chat, tools).parse([], chat.encoder.encode(text) + chat.stop_ids[:1], turn=0)


def xml(value, key="word"):
    return f"<tool_call>\n<function=search>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@needs_templates
@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("qwen3_coder", "<tool_call><function=search><parameter=word>a</parameter></function></tool_call>", ["a"]),
        ("qwen3_coder", f"{xml('a')} and then {xml('b')} Done.", ["a", "b"]),
        ("qwen3_coder", xml(xml("a")), [xml("a")]),
        ("qwen3_coder", f"Let me look. {xml('a')}{xml('b')}".replace("<tool_call>", ""), ["a", "b"]),
        ("qwen3_coder", xml("<parameter=other>"), ["<parameter=other>"]),
        ("qwen3_coder", f"<think>{xml('a')}</think>{xml('b')}", ["b"]),
        ("qwen3_coder", f"<think>{xml('a')}", []),
        ("llama3_1", '<|python_tag|>{"parameters": {"word": "a"}, "type": "function", "name": "search"}', ["a"]),
        ("glm4moe", '<tool_call>{"name": "search", "arguments": {"word": "a"}}</tool_call>', ["a"]),
        ("gptoss", '<|channel|>commentary to=functions.search <|constrain|>json<|message|>{"word": "a"}', ["a"]),
    ],
)
def test_what_models_write_otherwise_than_their_templates(name, text, words):
    assert [call.arguments for call in calls_in(name, text).calls] == [{"word": word} for word in words]


@needs_templates
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", xml("a").replace("</parameter>", "")),
        ("qwen3_coder", xml("a\n<parameter=count>\n3")),
        ("qwen3_coder", "<tool_call>search</tool_call>"),
        ("llama3_1", '{"name": "search", "parameters": {"word": }}'),
        ("mistral_medium_3_5", "[TOOL_CALLS]search[ARGS]{'word'}"),
        ("gemma4", "<|tool_call>call:search{rows:" + "[" * 2000),
        ("lfm2_2_5_v3", "<|tool_call_start|>[search(word=Oslo)]<|tool_call_end|>"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_call_is_an_error_for_the_model_to_read(name, text):
    (call,) = calls_in(name, text).calls
    assert call.problem


@needs_templates
@pytest.mark.parametrize(
    ("name", "call", "left_out"),
    [
        *(("qwen3_coder", xml("a"), tag) for tag in ("</parameter>", "</function>", "</tool_call>")),
        ("glm4moe", "<tool_call>search<arg_key>word</arg_key><arg_value>a</arg_value></tool_call>", "</arg_value>"),
    ],
)
def test_a_call_that_lacks_a_closing_tag_does_not_take_the_next_as_its_argument(name, call, left_out):
    broken, whole = calls_in(name, call.replace(left_out, "") + call).calls
    assert broken.problem
    assert whole.arguments == {"word": "a"}


@needs_templates
def test_names_and_keys_with_any_character():
    parameters = {"properties": {"max (m)": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "maps:find/all", "parameters": parameters}}]
    (call,) = calls_in("qwen3_coder", xml(3, "max (m)").replace("search", "maps:find/all"), tools).calls
    assert (call.name, call.arguments) == ("maps:find/all", {"max (m)": 3})


@needs_templates
@pytest.mark.parametrize(
    ("schema", "wanted"),
    [
        ({"type": "string"}, ["12", "None", "[1]", '"a"']),
        ({"type": "string", "nullable": True}, ["12", None, "[1]", '"a"']),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, ["12", "None", [1], '"a"']),
        ({"enum": ["12", "None"]}, ["12", "None", "[1]", '"a"']),
        ({}, [12, None, [1], '"a"']),
    ],
)
def test_the_schema_gives_a_value_without_quotes_its_type(schema, wanted):
    tools = [{"type": "function", "function": {"name": "search", "parameters": {"properties": {"word": schema}}}}]
    parsed = calls_in("qwen3_coder", "".join(map(xml, ["12", "None", "[1]", '"a"'])), tools)
    assert [call.arguments["word"] for call in parsed.calls] == wanted
