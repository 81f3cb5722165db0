"""An assistant's turn as the text that a model would generate for it, and checks that the template prints all of a row.

A row is refused if a part of it would never reach the model. Notes are for what changes no loss, and are counted.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from dsrlhf.data import images, thinking
from dsrlhf.data.conversations import KNOWN_TURN_KEYS, MAY_MASK, MAY_SAY, Conversation, Message
from dsrlhf.data.template import BREAK, INSTRUCTION_ROLES, MARKER, SECOND_MARKER, Template, broken_up
from dsrlhf.errors import InputError

PIECES = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]|\w+|.", re.DOTALL)  # tags, words and other characters
_APART = "qzxapart"  # hides a tag from the template, and is removed from what that prints

_OTHER_TEMPLATE = "Set model.chat_template to one that prints it"


class ReplyWriter:
    """Writes what follows one history's generation prompt."""

    def __init__(self, template: Template, history: Conversation) -> None:
        self._template = template
        self._history = history
        self.prompt = template.render(history, add_generation_prompt=True) if history.messages else self._header()
        self.opens_thinking = thinking.opening_tag_at_end(self.prompt)
        self.closes_thinking = thinking.closing_tag_at_end(self.prompt)

    def whole(self, reply: Message) -> str:
        """The reply's text, with whatever the template prints after it."""
        if "tool_calls" not in reply:
            return self._whole(reply)
        calls = broken_up(reply["tool_calls"], thinking.ANY_TAG, _APART)  # within arguments, a tag is only text
        return self._whole(reply | {"tool_calls": calls}).replace(_APART, "")

    def _whole(self, reply: Message) -> str:
        text = self._rendered(reply)
        if self.closes_thinking:
            return text
        inline, _ = thinking.split_thinking(reply["content"])
        has_thinking = bool(thinking.split_thinking(text)[0])
        if inline or reasoning_field(reply):
            if shows_reply(text, reply) and (has_thinking or not inline):
                return text
            return self._with_reasoning(reply) or text
        if self.opens_thinking and not has_thinking:
            return self._with_empty_reasoning(reply) or text
        return text

    def start(self, content: str) -> str:
        """The text of a prefill: the first words of a reply, which the model continues."""
        if thinking.is_still_thinking(content):
            return self._after_opening_tag(content)
        text, found, _ = self.whole({"role": "assistant", "content": content + MARKER}).partition(MARKER)
        return text if found else content

    def _header(self) -> str:
        """transformers renders no empty history, so this is what precedes a reply that opens a chat."""
        first_reply = self._history.followed_by([{"role": "assistant", "content": MARKER}])
        return self._template.render(first_reply).partition(MARKER)[0].removesuffix(" ")

    def _rendered(self, reply: Message) -> str:
        text = self._template.render(self._history.followed_by([reply]))
        if text.startswith(self.prompt):
            return text[len(self.prompt) :]

        # A finished chat may render the history differently from the prompt, so compare only what follows the history.
        prompt = self.prompt
        if self._history.messages:
            *earlier, last = self._history.messages
            marked = replace(self._history, messages=[*earlier, last | {"content": last["content"] + SECOND_MARKER}])
            prompt = self._template.render(marked, add_generation_prompt=True).rpartition(SECOND_MARKER)[2]
            text = self._template.render(marked.followed_by([reply])).rpartition(SECOND_MARKER)[2]
        shared = os.path.commonprefix([PIECES.findall(prompt), PIECES.findall(text[: len(prompt) + 64])])  # noqa: RUF071
        text = text[sum(map(len, shared)) :]
        if self.closes_thinking and self.closes_thinking in text and self.closes_thinking not in shared:
            text = text.partition(self.closes_thinking)[2]  # what stands before it could never be sampled
            return text.lstrip() if self.prompt[-1].isspace() else text
        return text

    def _in_reasoning_field(self, reply: Message, reasoning: str) -> str:
        """The reply with `reasoning` under every key that templates read. Empty if the template raises."""
        try:
            return self._rendered(reply | dict.fromkeys(thinking.REASONING_KEYS, reasoning))
        except InputError:
            return ""

    def _with_empty_reasoning(self, reply: Message) -> str:
        _, found, rest = self._in_reasoning_field(reply, MARKER).partition(MARKER)
        return rest if found else ""

    def _with_reasoning(self, reply: Message) -> str:
        """For a template that has left the reasoning out. Empty if the model has no place for it."""
        inline, answer = thinking.split_thinking(reply["content"])
        reasoning = reasoning_field(reply) or thinking.ANY_TAG.sub("", inline).strip()
        bare = {key: value for key, value in reply.items() if key not in thinking.REASONING_KEYS} | {"content": answer}
        text = self._in_reasoning_field(bare, reasoning)
        if reasoning and shows_reply(text, reply):
            return text

        if not inline:
            tag = self.opens_thinking or ("<think>" if "</think>" in self._template.source else "")
            if not tag:
                return ""
            inline = f"{tag}\n{reasoning}\n{thinking.TAGS[tag]}\n\n"
        without_empty_thinking = thinking.split_thinking(self._rendered(bare))[1]
        return self._after_opening_tag(inline) + without_empty_thinking

    def _after_opening_tag(self, text: str) -> str:
        """Strips the tag that opens the thinking, if the prompt ends with it already."""
        if not self.opens_thinking or not text.lstrip().startswith(self.opens_thinking):
            return text
        rest = text.lstrip().removeprefix(self.opens_thinking)
        return rest.removeprefix(self.prompt.rpartition(self.opens_thinking)[2])


def reasoning_field(message: Message) -> str:
    texts = (message.get(key) for key in thinking.REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def shows_reply(text: str, reply: Message) -> bool:
    """Whether `text` has the reply's reasoning and content."""
    return _shows_in_order(text, [reasoning_field(reply), *thinking.ANY_TAG.split(reply["content"])])


def require_reply(template: Template, text: str, reply: Message, thinking_is_off: bool, by_choice: bool) -> None:
    """`text` is what would be trained. Thinking is off `by_choice` if the user has set a variable for it."""
    if "tool_calls" in reply and not (template.call_form and _shows_calls(text, reply)):
        raise _calls_left_out(template)
    if shows_reply(text, reply):
        return
    if not _shows_answer(text, reply):
        beside = " that stands beside its tool calls" if "tool_calls" in reply else ""
        raise InputError(f"the chat template leaves out or alters a reply's text{beside}. {_OTHER_TEMPLATE}.")
    if not thinking_is_off:
        raise _reasoning_left_out()
    if not by_choice:
        raise InputError(
            "the chat template leaves out a reply's reasoning, as its thinking is off by default. Set its variable, "
            "such as data.chat_template_kwargs.enable_thinking, to true to train on the reasoning, or to false not to."
        )


def context_notes(
    template: Template, text: str, messages: Sequence[Message], first: int = 0, is_prompt: bool = False
) -> Iterator[str]:
    """Checks that `text` has the turns from `first` on.

    A template may drop the reasoning of earlier replies, and the text beside their calls, as it does at inference.
    """
    text = text.replace(BREAK, "")
    start = 0
    for index in range(first, len(messages)):
        message = messages[index]
        role = message["role"]
        if role == "assistant":
            is_earlier = is_prompt or index < len(messages) - 1
            if "tool_calls" in message and not _shows_calls(text[start:], message):
                raise _calls_left_out(template)
            is_shown = _shows_answer(text[start:], message) or (is_earlier and "tool_calls" in message)
            if is_shown and not is_earlier and not shows_reply(text[start:], message):
                raise _reasoning_left_out()
        else:
            # Rendering has counted its images.
            pieces = images.MARKER.split(message["content"])[::2]
            end = _end_of_all(text, pieces, 0 if role in INSTRUCTION_ROLES else start)
            is_shown = end is not None
            if end is not None and role not in INSTRUCTION_ROLES:
                start = end
        if is_shown:
            continue
        marked = [*messages[:index], message | {"content": message["content"] + MARKER}, *messages[index + 1 :]]
        if MARKER not in template.try_render(Conversation(marked), is_prompt or messages[-1]["role"] != "assistant"):
            raise InputError(f"the chat template leaves out turn {index + 1}, of role {role}. {_OTHER_TEMPLATE}.")
        yield f"the template alters the text of a turn of role {role}, as it does at inference"


def conversation_notes(template: Template, conversation: Conversation, first_prompt: str) -> Iterator[str]:
    if not all(_end_of(first_prompt, _name_of(tool), 0) is not None for tool in conversation.tools or ()):
        raise InputError(f"the chat template leaves out some of the `tools`. {_OTHER_TEMPLATE}.")
    template.require_variables(template.variables | conversation.variables)
    unknown = ((key, turn[key]) for turn in conversation.messages for key in turn.keys() - KNOWN_TURN_KEYS)
    for key, value in unknown:
        if template.reads(key):
            continue
        unread = f"a turn has the key `{key:.40}`, which nothing reads"
        if MAY_MASK.search(key):
            raise InputError(f"{unread}. To mask a turn's loss, give it `weight: 0`. Otherwise remove the key.")
        if MAY_SAY.search(key) and value and not isinstance(value, int | float):
            raise InputError(f"{unread}. Put it in `content`, `reasoning_content` or `tool_calls`, or remove it.")
        yield unread


def _calls_left_out(template: Template) -> InputError:
    which = "some of a turn's " if template.call_form else ""
    return InputError(f"the chat template leaves out {which}tool calls. Set model.chat_template to one that has them.")


def _reasoning_left_out() -> InputError:
    return InputError(f"the chat template leaves out a reply's reasoning. {_OTHER_TEMPLATE}, or remove the reasoning.")


def _shows_answer(text: str, reply: Message) -> bool:
    return _shows_in_order(text, thinking.ANY_TAG.split(thinking.split_thinking(reply["content"])[1]))


def _shows_calls(text: str, reply: Message) -> bool:
    return _shows_in_order(text, map(_name_of, reply["tool_calls"]))


def _name_of(tool_or_call: object) -> str:
    function = tool_or_call.get("function", tool_or_call) if isinstance(tool_or_call, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""


def _shows_in_order(text: str, pieces: Iterable[str]) -> bool:
    return _end_of_all(text, pieces, 0) is not None


def _end_of_all(text: str, pieces: Iterable[str], start: int) -> int | None:
    for piece in pieces:
        end = _end_of(text, piece, start)
        if end is None:
            return None
        start = end
    return start


def _end_of(text: str, piece: str, start: int) -> int | None:
    """Where `piece` ends in `text`, verbatim or JSON-escaped. It is stripped first, as templates trim whitespace."""
    for spelling in _spellings(piece):
        if (found := text.find(spelling, start)) >= 0:
            return found + len(spelling)
    return None


def _spellings(piece: str) -> Iterator[str]:
    yield piece.strip()
    yield piece.strip().replace(BREAK, "")
    for ensure_ascii in (False, True):
        yield json.dumps(piece.strip(), ensure_ascii=ensure_ascii)[1:-1]
