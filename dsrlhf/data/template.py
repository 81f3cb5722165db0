"""Rendering a chat template, with instructions, tools and calls in a form that it prints."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, cached_property
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from dsrlhf.config.sections import TEMPLATE_KWARGS
from dsrlhf.data import images, thinking
from dsrlhf.data.conversations import TOOL_ROLES, Conversation, Message
from dsrlhf.errors import InputError, first_line

if TYPE_CHECKING:
    from dsrlhf.data.image_tokens import ImageFormat

# For a model without a template.
# No space follows "Assistant:" in the prompt, since most tokenizers attach it to the first word of the reply.
_PLAIN_BODY = r"""
{{- opening }}
{%- if tools %}{{ 'Tools: ' + (tools | tojson) + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- (message['role'] | capitalize) + ': ' + message['content'] }}
    {%- if message['tool_calls'] %}{{ message['tool_calls'] | tojson }}{% endif %}
    {%- if message['role'] == 'assistant' and (close_last or not loop.last) %}{{ closing }}{% endif %}
    {%- if not loop.last or add_generation_prompt %}{{ '\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""

# These go before an exported template. Each only rewrites `messages`: Jinja drops a newline that follows a tag.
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

# Placeholders that show where a template puts a text. No template trims or escapes them.
MARKER, SECOND_MARKER = "qzxmarkerone", "qzxmarkertwo"
# Inserted into a special token's text, it makes that tokenise as ordinary text. It is a Unicode noncharacter.
BREAK = "\ufdd0"
QUESTION: Message = {"role": "user", "content": "?"}
INSTRUCTION_ROLES = ("system", "developer")
THINKING_SWITCH = re.compile("think|reason")  # in the name of a template's variable
_HOW_TO_CALL = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'

_FUNCTION = "qzxfunction"
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _FUNCTION, "arguments": {"x": MARKER}}}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": _FUNCTION, "description": "f", "parameters": _PARAMETERS}}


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
    # These names and _PLAIN_BODY are saved with a model's tokenizer, and recognised when it is loaded again.
    variables = {
        "opening": prefix,
        "closing": appended or tokenizer.eos_token or "",
        "close_last": bool(appended) or not for_scoring,
    }
    return "".join(f"{{%- set {name} = {json.dumps(value)} %}}" for name, value in variables.items()) + _PLAIN_BODY


def _calls_jinja(as_text: bool, results_from_user: bool) -> str:
    return _CALLS_AS_TEXT.replace("AS_TEXT", json.dumps(as_text)).replace("FROM_USER", json.dumps(results_from_user))


def _tools_jinja(how_to_call: str, has_system_role: bool) -> str:
    jinja = _TOOLS_AS_TEXT.replace("HAS_SYSTEM", json.dumps(has_system_role))
    return jinja.replace("HOW_TO_CALL", json.dumps(how_to_call))


class CallForm(NamedTuple):
    arguments_as_text: bool  # as OpenAI sends them. Most templates take an object
    no_content: str | None  # the content of a turn that only calls


_CALL_FORMS = [CallForm(as_text, no_content) for no_content in ("", None) for as_text in (False, True)]


def calling_chat(calls: int = 1, with_result: bool = False) -> Conversation:
    """Each call has MARKER as its argument, and the result is SECOND_MARKER."""
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL] * calls}]
    if with_result:
        messages.append({"role": "tool", "content": SECOND_MARKER, "name": _FUNCTION, "tool_call_id": _CALL["id"]})
    return Conversation(messages, [_TOOL])


class Template:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], image_format: Callable[[], "ImageFormat"]) -> None:
        """A conversation's own variables win over `variables`. `image_format` raises if the model has none."""
        self._image_format = image_format
        self._prints_images = cache(self._probe_images)
        self._tokenizer = tokenizer
        self.variables = dict(variables)
        self.source = str(tokenizer.chat_template)
        self._words = set(re.findall(r"\w+", self.source))
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self._prints_roles = cache(self._probe_roles)
        names = [word for word in self._words if "_" in word]  # and not the words of its prose
        self._similar_words = cache(lambda name: get_close_matches(name, names, n=1, cutoff=0.85))

    def reads(self, name: str) -> bool:
        """Whether its source mentions that variable, or that key of a turn."""
        return name in self._words

    def idle_variables(self) -> list[str]:
        """A warning for each configured variable that the template never reads."""
        idle = (name for name in self.variables if not self.reads(name))
        return [
            f"Warning: the chat template has no variable {name}, so {TEMPLATE_KWARGS}.{name} does nothing."
            for name in idle
        ]

    def require_variables(self, variables: Mapping[str, Any]) -> None:
        """Raises for one that it does not read, unless that asks for nothing or for what happens anyway."""
        is_switched = any(THINKING_SWITCH.search(name) and self.reads(name) for name in variables)
        for name, value in variables.items():
            if self.reads(name):
                continue
            similar = self._similar_words(name)
            is_met = (is_switched or self._thinks in (None, bool(value))) if THINKING_SWITCH.search(name) else not value
            if similar or not is_met:
                fix = f"Did you mean {similar[0]}?" if similar else "Remove it, or set model.chat_template."
                raise InputError(f"chat_template_kwargs: the chat template has no variable {name:.40}. {fix}")

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        conversation = self._with_instructions(conversation)
        has_calls = any("tool_calls" in message for message in conversation.messages)
        return self._render(conversation, add_generation_prompt, self.call_form if has_calls else None)

    def render_as_given(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """Without the help of `render`: what the template does not print is left out."""
        return self._render(conversation, add_generation_prompt, None)

    def try_render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """Empty where the template refuses the conversation."""
        try:
            return self.render(conversation, add_generation_prompt)
        except InputError:
            return ""

    def with_calls_printed(self, conversation: Conversation) -> Conversation:
        """Calls and results as Hermes-style text, where the template has no place for them."""
        if not any("tool_calls" in turn or turn["role"] in TOOL_ROLES for turn in conversation.messages):
            return conversation
        if self._prints_calls_and_results:
            return conversation
        messages: list[Message] = []
        for are_results, group in groupby(conversation.messages, lambda turn: turn["role"] in TOOL_ROLES):
            turns = list(map(with_calls_as_text, group))
            has_role = self._prints_roles(("user", "assistant", turns[0]["role"], "assistant"))
            messages += results_from_user(turns) if are_results and not has_role else turns
        return replace(conversation, messages=messages)

    def for_tools(self) -> str:
        """Jinja to put before it, so that any program prints tools, calls and results as they were trained."""
        result = self.with_calls_printed(calling_chat(with_result=True)).messages[-1]
        jinja = ""
        if not self.call_form or result["role"] == "user":
            jinja += _calls_jinja(as_text=not self.call_form, results_from_user=result["role"] == "user")
        if not self._prints_tools:
            how_to_call = "" if self.call_form else f"\n{_HOW_TO_CALL}"
            jinja += _tools_jinja(how_to_call, has_system_role=self._prints_roles(("system", "user")))
        return jinja

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if it prints tool calls in no form."""
        printed = {}
        for form in _CALL_FORMS:
            with suppress(InputError):
                printed[form] = self._render(calling_chat(), False, form)
        forms = [form for form, text in printed.items() if MARKER in text]
        # A template that expects JSON text prints an object in Python's spelling, which its model has never seen.
        pythons = (repr({"x": MARKER}), repr(json.dumps({"x": MARKER})))
        return min(forms, key=lambda form: any(text in printed[form] for text in pythons), default=None)

    @cached_property
    def _prints_calls_and_results(self) -> bool:
        return bool(self.call_form) and SECOND_MARKER in self.try_render(calling_chat(with_result=True), True)

    @cached_property
    def _thinks(self) -> bool | None:
        """Whether its prompt opens the thinking or closes it. None if it does neither."""
        prompt = self.try_render(Conversation([QUESTION]), add_generation_prompt=True)
        opens = bool(thinking.opening_tag_at_end(prompt))
        return opens if opens or thinking.closing_tag_at_end(prompt) else None

    @cached_property
    def _prints_tools(self) -> bool:
        with suppress(InputError):
            return _FUNCTION in self._render(Conversation([QUESTION], [_TOOL]), True, None)
        return False

    def _probe_roles(self, roles: tuple[str, ...]) -> bool:
        """Whether it prints every turn of a chat with those roles."""
        turns = [{"role": role, "content": f"{MARKER}{index}."} for index, role in enumerate(roles)]
        with suppress(InputError):
            text = self._render(Conversation(turns), False, None)
            return all(turn["content"] in text for turn in turns)
        return False

    def _with_instructions(self, conversation: Conversation) -> Conversation:
        """What the template would not print of the first system and developer turns and the tools, as a system turn."""
        first = list(takewhile(lambda turn: turn["role"] in INSTRUCTION_ROLES, conversation.messages))
        rest = conversation.messages[len(first) :]
        roles = tuple(turn["role"] for turn in first)
        if roles not in ((), ("system",)) and not self._prints_roles((*roles, "user")):
            first = [{"role": "system", "content": "\n\n".join(turn["content"] for turn in first)}]
        if any(turn["role"] == "developer" for turn in rest):
            role = "developer" if self._prints_roles(("user", "assistant", "developer", "user")) else "system"
            rest = [turn | {"role": role} if turn["role"] == "developer" else turn for turn in rest]
        if conversation.tools and not self._prints_tools:
            schemas = (json.dumps(tool, ensure_ascii=False) for tool in conversation.tools)
            tools = "\n".join(["Tools:", *schemas, *([] if self.call_form else [_HOW_TO_CALL])])
            if first:
                first[-1] = first[-1] | {"content": f"{first[-1]['content']}\n\n{tools}"}
            elif self._prints_roles(("system", "user")) or not rest or rest[0]["role"] != "user":
                first = [{"role": "system", "content": tools}]
            else:
                rest[0] = rest[0] | {"content": f"{tools}\n\n{rest[0]['content']}"}
        return replace(conversation, messages=first + rest)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates print a turn only if its content is a list of typed parts."""
        question = QUESTION | {"content": MARKER}
        return not self._prints(question) and self._prints(_in_parts(question))

    def _prints(self, message: Message) -> bool:
        try:
            return MARKER in self._apply([message], None, False, self.variables)
        except InputError:
            return False

    def _render(self, conversation: Conversation, add_generation_prompt: bool, form: CallForm | None) -> str:
        variables = self.variables | conversation.variables
        if reserved := self._reserved & variables.keys():
            name = min(reserved)
            raise InputError(f"chat_template_kwargs.{name} is an argument of transformers', not a variable. Remove it.")
        messages = [_in_form(message, form) for message in conversation.messages] if form else conversation.messages
        if keys := conversation.images:
            messages = list(map(self._with_image_parts, broken_up(messages, self._image_format().spelled)))
        if self._needs_parts:
            messages = [_in_parts(message) for message in messages]
        text = self._apply(messages, conversation.tools, add_generation_prompt, variables)
        return self._with_markers(text, keys) if keys else text

    def _with_image_parts(self, message: Message) -> Message:
        """Where the template prints no image in a turn of that role, it gets the text that it prints in the user's."""
        content = message.get("content")
        if not (isinstance(content, str) and images.keys_in(content)):
            return message
        if self._prints_images(message["role"]):
            parts = [{"type": "image"} if "image" in part else part for part in images.as_parts(content)]
            return message | {"content": parts}
        before, after = self.around_an_image
        return message | {
            "content": images.MARKER.sub(lambda _: before + self._image_format().placeholder + after, content)
        }

    def _with_markers(self, text: str, keys: list[str]) -> str:
        first, *later = text.split(self._image_format().placeholder)
        if len(later) != len(keys):
            raise InputError(
                f"the chat template prints {len(later)} image(s), and it has {len(keys)}. Set model.chat_template to "
                "one that prints each."
            )
        return first + "".join(images.marker(key) + rest for key, rest in zip(keys, later, strict=True))

    def _image_between_markers(self, role: str) -> str:
        """A chat whose last turn has that role. Empty if the template refuses it."""
        parts = [
            {"type": "text", "text": SECOND_MARKER},
            {"type": "image"},
            {"type": "text", "text": f"{SECOND_MARKER}."},
        ]
        *history, last = calling_chat(with_result=True).messages if role in TOOL_ROLES else [QUESTION]
        turns = [*history, last | {"role": role, "content": parts}, *([QUESTION] if role in INSTRUCTION_ROLES else [])]
        with suppress(InputError):
            return self._render(Conversation(turns), True, self.call_form if history else None)
        return ""

    def _probe_images(self, role: str) -> bool:
        text = self._image_between_markers(role)
        return text.count(self._image_format().placeholder) == 1 and text.count(SECOND_MARKER) == 2

    @cached_property
    def around_an_image(self) -> tuple[str, str]:
        """What it prints before and after a placeholder."""
        between = self._image_between_markers("user").partition(SECOND_MARKER)[2].partition(SECOND_MARKER)[0]
        before, found, after = between.partition(self._image_format().placeholder)
        return (before, after) if found else ("", "")

    def _apply(
        self, messages: list[Message], tools: Any, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template fails: {first_line(error)}") from None
        return text


def broken_up(value: Any, tokens: re.Pattern[str], separator: str = BREAK) -> Any:
    """Puts `separator` into each of the `tokens` that a text spells, or any text within a turn or a list of turns."""
    if isinstance(value, dict):
        return {key: broken_up(item, tokens, separator) for key, item in value.items()}
    if isinstance(value, list):
        return [broken_up(item, tokens, separator) for item in value]
    if isinstance(value, str):
        return tokens.sub(lambda token: token[0][0] + separator + token[0][1:], value)
    return value


def results_from_user(results: list[Message]) -> list[Message]:
    """Tools' results as one turn of the user's, in the tags of the Hermes format."""
    if all(message["role"] == "user" for message in results):
        return results
    texts = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in results)
    return [{"role": "user", "content": "\n".join(texts)}]


def with_calls_as_text(message: Message) -> Message:
    functions = (json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ()))
    texts = [message["content"], *(f"<tool_call>\n{function}\n</tool_call>" for function in functions)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def _in_parts(message: Message) -> Message:
    content = message.get("content") or ""
    return message if isinstance(content, list) else message | {"content": [{"type": "text", "text": content}]}


def _in_form(message: Message, form: CallForm) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [_with_text_arguments(call) if form.arguments_as_text else call for call in message["tool_calls"]]
    return message | {"content": message["content"] or form.no_content, "tool_calls": calls}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}
