from itertools import groupby

import pytest

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation
from dsrlhf.errors import InputError
from tests.helpers.tiny import CHATML, assistant, make_tokenizer, user

TWO_TURNS = [{"role": "system", "content": "good"}, user("yes"), assistant("yes"), user("the cat"), assistant("no dog")]
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}"
    "{% else %}[Q] {{ m.content }} [/Q]{% endif %}{% endfor %}"
)
# Keeps reasoning in the last reply only, and gives that reply an empty block if it has none.
REASONING = """{% for m in messages %}<|im_start|>{{ m.role + '\n' }}
{%- if m.role == 'assistant' and loop.last %}{% if '</think>' not in m.content %}<think></think>{% endif %}
{{- m.content }}
{%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"""
# Moves the system prompt into the last user turn, so that no history renders to a prefix of the whole.
MOVING_SYSTEM = """{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]
{%- if loop.index >= loop.length - 1 %}{{ messages[0].content }}: {% endif %}{{ m.content }}[/Q]
{%- else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"""
TOOLS = CHATML.replace("{{ m.content }}", "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}")


def loss_texts(tokenizer, messages):
    tokens = ChatFormat(tokenizer).encode_with_replies(Conversation(messages))
    runs = groupby(zip(tokens.ids.tolist(), tokens.loss_mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for carries_loss, run in runs if carries_loss]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, ["yes<|im_end|>", "no dog<|im_end|>"]),
        (CHATML.partition("{% if add_gen")[0], ["yes<|im_end|>", "no dog<|im_end|>"]),
        (CHATML.replace("assistant\n", "assistant\n<think>"), ["yes<|im_end|>", "no dog<|im_end|>"]),
        (BRACKETS, [" yes <eos>", " no dog <eos>"]),
        (MOVING_SYSTEM, ["yes<eos>", "no dog<eos>"]),
        (REASONING, ["yes<|im_end|>", "<think></think>no dog<|im_end|>"]),
        (None, [" yes<eos>", " no dog<eos>"]),
    ],
    ids=["chatml", "no generation prompt", "prompt opens reasoning", "brackets", "moving system", "reasoning", "none"],
)
def test_loss_is_on_the_replies_and_their_end_tokens_without_generation_markers(template, expected):
    tokenizer = make_tokenizer(template)
    assert loss_texts(tokenizer, TWO_TURNS) == expected
    whole = tokenizer.apply_chat_template(TWO_TURNS)["input_ids"]
    assert ChatFormat(tokenizer).encode_with_replies(Conversation(TWO_TURNS)).ids.tolist() == whole


def test_tokens_follow_the_whole_rendering_when_earlier_reasoning_is_dropped():
    tokenizer = make_tokenizer(REASONING)
    messages = [user("one"), assistant("<think>red</think>two"), user("cat"), assistant("<think>blue</think>dog")]
    assert loss_texts(tokenizer, messages) == ["two<|im_end|>", "<think>blue</think>dog<|im_end|>"]
    ids = ChatFormat(tokenizer).encode_with_replies(Conversation(messages)).ids.tolist()
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]


def test_eos_carries_loss_when_it_is_also_the_pad_token():
    assert loss_texts(make_tokenizer(BRACKETS, pad="<eos>"), TWO_TURNS) == [" yes <eos>", " no dog <eos>"]


@pytest.mark.parametrize("template", [BRACKETS, None], ids=["template adds it too", "no template"])
def test_exactly_one_bos(template):
    chat = ChatFormat(make_tokenizer(template, adds="<bos> $A"))
    training = chat.encode_with_replies(Conversation(TWO_TURNS)).ids.tolist()
    prompt = chat.encode(Conversation(TWO_TURNS[:-1]), add_generation_prompt=True)
    assert training[0] == 1
    assert training.count(1) == 1
    assert training[: len(prompt)] == prompt


def test_an_empty_reply_still_teaches_stopping():
    assert loss_texts(make_tokenizer(), [user("yes"), assistant("")]) == ["<|im_end|>"]


def test_non_ascii_text():
    assert loss_texts(make_tokenizer(), [user("¿qué 猫?"), assistant("猫 🐈 é")]) == ["猫 🐈 é<|im_end|>"]


def test_eos_is_added_where_the_template_never_ends_a_turn():
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    assert loss_texts(make_tokenizer(template), TWO_TURNS) == ["yes", "no dog\n<eos>"]


def test_tool_calls_carry_loss_and_their_results_do_not():
    call = assistant("") | {"tool_calls": [{"name": "cat"}]}
    messages = [user("one"), call, {"role": "tool", "content": "red"}, assistant("two")]
    assert loss_texts(make_tokenizer(TOOLS), messages) == ['[{"name": "cat"}]<|im_end|>', "two<|im_end|>"]
    with pytest.raises(InputError, match="leaves out tool calls"):
        loss_texts(make_tokenizer(CHATML), messages)


def test_a_template_without_replies_is_refused():
    with pytest.raises(InputError, match="leaves out the assistant's replies"):
        ChatFormat(make_tokenizer("{{ messages[0].content }}"))


def test_decoding_strips_only_the_stop_token():
    tokenizer = make_tokenizer()
    ids = tokenizer.encode("<think>cat , dog</think> yes<|im_end|>")
    assert ChatFormat(tokenizer).decode_reply(ids) == "<think>cat , dog</think> yes"
