"""An agent's requests as tokens. Each reply hangs under the one that its request's history ended with.

A reply that comes back as it was sent keeps its sampled ids, and the next one extends its sequence. Any other history
is rendered as inference would render it. Nothing here depends on the order in which parallel requests arrive: a
reply's seed, its calls' ids and its place among the sequences all follow from what the model read.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation, Message
from dsrlhf.data.prefixes import Ids
from dsrlhf.data.replies import context_notes, reasoning_field
from dsrlhf.data.sequence import Sequence, joined_routing
from dsrlhf.envs.agents.protocol import AgentReply, AgentRequest, Refusal
from dsrlhf.envs.chat_env import context_after
from dsrlhf.envs.parsing import CallParser, as_message_part, numbered_call_id
from dsrlhf.envs.protocol import Call, Observation, ParsedReply
from dsrlhf.errors import InputError
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import Completion


class Parsers:
    """An agent may bring any tools, or none. A template's form of calls is learnt when the first ones come."""

    def __init__(self, chat: ChatFormat, template_file: str | None) -> None:
        self.of = cache(lambda has_tools: CallParser(chat, [{"name": "f"}] * has_tools, template_file))
        self.of(False)


@dataclass(eq=False)
class Exchange:
    """One reply with its request. It holds only what it adds to its parent."""

    key: int  # seeds it
    parent: "Exchange | None"
    request: AgentRequest  # whose messages start with the parent's reply, as it came back
    history: str  # a digest of all its request's messages
    extends: bool  # whether its context starts with all of its parent's ids
    new_context: Ids  # what follows those
    context_length: int
    max_new_tokens: int
    reply_start: str  # the end of its context, where a call is required
    choice: int = 0  # among its request's `n`

    # Once it is sampled.
    completion: Completion = field(init=False)
    versions: list[int] = field(init=False)
    parsed: ParsedReply = field(init=False)
    message: Message = field(init=False)  # what the agent was sent
    is_whole: bool = field(init=False)  # whether that is all that was sampled

    def lineage(self, of_tokens: bool = False) -> list["Exchange"]:
        """From the first of its conversation, or of its sequence, to itself."""
        line = [self]
        while (parent := line[-1].parent) and (line[-1].extends or not of_tokens):
            line.append(parent)
        return line[::-1]

    @property
    def context(self) -> list[int]:
        earlier = self.lineage(of_tokens=True)[:-1]
        ids = [token for each in earlier for token in (*each.new_context.tolist(), *each.completion.ids)]
        return ids + self.new_context.tolist()

    @property
    def read(self) -> int:
        """How many of its context's tokens the sampler has read for its parent."""
        return self.context_length - len(self.new_context) - 1 if self.parent and self.extends else 0

    @property
    def ids(self) -> list[int]:
        return self.context + self.completion.ids

    @property
    def observation(self) -> Observation:
        return Observation(self.context, self.max_new_tokens, self.request.stop)

    @property
    def messages(self) -> list[Message]:
        """Its whole conversation."""
        return [*(turn for each in self.lineage() for turn in each.request.conversation.messages), self.message]

    @cached_property
    def place(self) -> tuple[int, int]:
        return self.context_length, self.key


class ReplyTree:
    def __init__(self, chat: ChatFormat, limits: LengthLimits, parsers: Parsers, variables: Mapping[str, Any]) -> None:
        """`variables` are the row's, for the template."""
        self.chat = chat
        self.limits = limits
        self._parsers = parsers
        self._variables = variables
        self._answered: dict[str, list[Exchange]] = defaultdict(list)  # by history
        self._asked: Counter[str] = Counter()  # by all that a reply depends on

    def add(self, request: AgentRequest) -> list[Exchange]:
        """One for each of its `n`. The same request again gets other seeds."""
        given = request.conversation
        effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        if given.images:
            self.chat.require_images()
        self.chat.template.require_variables(given.variables)
        conversation = replace(given, variables={**self._variables, **effort, **given.variables})
        histories = list(_histories(conversation))
        parent, at = self._parent(conversation.messages, histories)
        try:
            context = self._context(conversation, parent, at)
            parser = self._parsers.of(bool(conversation.tools))
        except InputError as error:
            raise Refusal(f"Invalid 'messages': {error}", "template_refusal", "messages", limit="template") from None
        start = (
            parser.call_start(conversation.variables, request.required_tool)
            if request.tool_choice == "required"
            else []
        )
        context += start
        total, most = self.limits
        if len(context) >= total:  # some agents know this error by its code, and some by its words
            raise Refusal(
                f"This model's maximum context length is {total} tokens. However, your messages resulted in at least "
                f"{total} tokens. Please reduce the length of the messages. (context_length_exceeded)",
                "context_length_exceeded",
                "messages",
                limit="max_length",
            )

        known = parent.ids if parent else []
        extends = bool(parent) and context[: len(known)] == known
        new_context = np.array(context[len(known) * extends :], np.int32)
        room = min(most, total - len(context), request.max_tokens or most)
        own = replace(request, conversation=replace(conversation, messages=conversation.messages[at:]))
        reply_start = self.chat.encoder.decode(start)
        asked = digest([context, room, request.stop, request.seed])
        first = self._asked[asked]
        self._asked[asked] += request.n
        keys = [int(digest([asked, first + choice])[:15], 16) for choice in range(request.n)]
        return [
            Exchange(key, parent, own, histories[-1], extends, new_context, len(context), room, reply_start, choice)
            for choice, key in enumerate(keys)
        ]

    def _parent(self, messages: list[Message], histories: list[str]) -> tuple[Exchange | None, int]:
        """The last reply that has come back after the history that it was sampled for, and its index."""
        for at in reversed(range(len(messages))):
            message = messages[at]
            answered = self._answered.get(histories[at], ())
            if alike := [each for each in answered if _meaning(each.message) == _meaning(message)]:
                return max(alike, key=lambda exchange: _likeness(exchange.message, message)), at
        return None, 0

    def _context(self, conversation: Conversation, parent: Exchange | None, at: int) -> list[int]:
        chat = self.chat

        def printable(messages: list[Message]) -> Conversation:
            escaped = chat.spelled.with_turns_as_text(replace(conversation, messages=messages))
            return chat.template.with_calls_printed(escaped)

        messages = conversation.messages
        whole = printable(messages)
        text = chat.template.render(whole, add_generation_prompt=True)
        before = len(printable(messages[: at + 1]).messages) if parent else 0
        list(context_notes(chat.template, text, whole.messages, before, is_prompt=True))  # raises if it drops a turn
        # Where the agent has dropped the reasoning, the model will not see it at inference either.
        if parent and parent.is_whole and reasoning_field(parent.message) == reasoning_field(messages[at]):
            history = replace(whole, messages=whole.messages[: before - 1])
            sampled, turn = parent.reply_start + parent.parsed.text, whole.messages[before - 1]
            return context_after(chat, parent.ids, sampled, history, turn, text, self.limits.total)
        return chat.encoder.encode(text, most=self.limits.total)

    def answer(self, exchange: Exchange, context: list[int], completion: Completion, versions: list[int]) -> AgentReply:
        request = exchange.request
        text = self.chat.decode_reply(completion.ids)
        shown = text[: min((text.index(stop) for stop in request.stop if stop in text), default=len(text))]
        tools = request.conversation.tools or []
        parser = self._parsers.of(bool(tools))
        is_cut = completion.finish_reason == "length"
        if is_cut or request.tool_choice == "none":  # a reply that was cut had not finished deciding
            tools = []
        ids = completion.ids if shown == text else self.chat.encoder.encode(shown, continues=True)
        parsed = parser.parse(context, ids, 0, exchange.reply_start, tools)
        parsed = replace(parsed, text=text, calls=_with_own_ids(parsed.calls, exchange.key))

        sent = (
            [] if any(call.problem for call in parsed.calls) else parsed.calls[: None if request.parallel_calls else 1]
        )
        message = {key: value for key, value in parsed.message.items() if key != "tool_calls"}
        exchange.completion, exchange.versions, exchange.parsed = completion, versions, parsed
        exchange.message = message | ({"tool_calls": list(map(as_message_part, sent))} if sent else {})
        exchange.is_whole = shown == text and len(sent) in (0, len(parsed.calls))
        self._answered[exchange.history].append(exchange)
        counts = len(context), len(completion.ids)
        return AgentReply(f"{exchange.key:015x}", message["content"], reasoning_field(message), sent, is_cut, *counts)


def chains(trained: list[Exchange]) -> list[list[Exchange]]:
    """Those of each sequence. Where a history branches, one branch goes on, and the others read it without loss."""
    in_order = sorted(trained, key=lambda exchange: exchange.place)
    ending_with: dict[Exchange | None, list[Exchange]] = {}
    found = []
    for exchange in in_order:
        chain = ending_with.pop(exchange.parent, []) if exchange.extends else []
        if not chain:
            found.append(chain)
        chain.append(exchange)
        ending_with[exchange] = chain
    return found


def sequence_of(chain: list[Exchange]) -> Sequence:
    ids = np.array(chain[-1].ids, np.int32)
    loss_mask = np.zeros(len(ids), bool)
    for exchange in chain:
        loss_mask[exchange.context_length :][: len(exchange.completion.ids)] = True
    values = {
        "sampler_log_probs": np.array([value for each in chain for value in each.completion.log_probs], np.float32),
        "policy_versions": np.array([version for each in chain for version in each.versions], np.int32),
    }
    routing = joined_routing([each.completion.routing for each in chain[-1].lineage(of_tokens=True)])
    return Sequence(ids, loss_mask, values, routing)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _histories(conversation: Conversation) -> Iterator[str]:
    """A digest of what precedes each message, and then of them all."""
    history = digest([conversation.tools, conversation.variables])
    for message in conversation.messages:
        yield history
        history = digest([history, _meaning(message), reasoning_field(message)])
    yield history


def _meaning(message: Message) -> Any:
    """What stays when a client takes a reply apart and writes it anew."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    calls = [call["function"] for call in message.get("tool_calls", ())]
    # JavaScript writes 1.0 as 1.
    numbers_alike = json.loads(json.dumps(calls), parse_float=lambda text: _whole_if_it_is(float(text)))
    return "assistant", message["content"].strip(), json.dumps(numbers_alike, sort_keys=True)


def _likeness(sent: Message, returned: Message) -> tuple[bool, bool]:
    """Tells apart samples that mean the same."""
    ids = [[call["id"] for call in message.get("tool_calls", ())] for message in (sent, returned)]
    return reasoning_field(sent) == reasoning_field(returned), ids[0] == ids[1]


def _whole_if_it_is(number: float) -> float:
    return int(number) if number.is_integer() else number


def _with_own_ids(calls: list[Call], key: int) -> list[Call]:
    """Agents need ids that no other reply has. One that the model has written stays."""
    return [
        replace(call, id=f"c{digest([key, index])[:8]}") if call.id == numbered_call_id(0, index) else call
        for index, call in enumerate(calls)
    ]
