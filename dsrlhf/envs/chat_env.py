"""An episode as a chat. The template makes each context, and the user's tools or class answer each reply.

While the template leaves the history as it is, only an observation's tokens are appended to the sampled ids, and the
episode is one sequence. Where it rewrites the history, as when it drops earlier thinking, the next context is the
prompt that inference would give the model.
"""

from asyncio import to_thread
from dataclasses import replace
from typing import Any

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation, Message, sampled_turn
from dsrlhf.data.examples import Prompt
from dsrlhf.data.replies import ReplyWriter
from dsrlhf.data.sequence import Sequence
from dsrlhf.data.template import MARKER, QUESTION, results_from_user
from dsrlhf.envs.parsing import CallParser
from dsrlhf.envs.protocol import CallResult, End, Observation, ParsedReply, Step, Turn
from dsrlhf.envs.user_env import UserEnv
from dsrlhf.errors import InputError
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import Completion


class ChatEnv:
    def __init__(
        self,
        chat: ChatFormat,
        prompt: Prompt,
        limits: LengthLimits,
        user: UserEnv | None = None,
        parser: CallParser | None = None,
        max_turns: int = 1,
    ) -> None:
        """Without `user` it is a plain prompt: over after one reply, and scored by the run's `reward.*` alone."""
        self._chat = chat
        self._max_length, self._max_new_tokens = limits
        self._user = user
        self._parser = parser
        self._max_turns = max_turns
        self._turns = 0
        self._ids: list[int] = []  # the last context with its reply
        self.tool_fields: dict[str, Any] = {}
        self._start(prompt, prompt.conversation)

    def _start(self, prompt: Prompt, for_template: Conversation) -> None:
        earlier = slice(-1 if prompt.conversation.messages[-1]["role"] == "assistant" else None)
        self.prompt = prompt
        self.messages = prompt.conversation.messages[earlier]
        self._context: list[int] = prompt.tokens.ids.tolist()  # what the next reply follows
        self._reply_start = prompt.conversation.reply_start  # the data's first words of that reply
        self._history = replace(for_template, messages=for_template.messages[earlier])

    async def reset(self) -> Observation | End:
        began = await to_thread(self._user.reset) if self._user else CallResult("ok")
        if began.outcome != "ok":
            return End.by_failure(began)
        if began.text:
            self._add_to_prompt(began.text)
        if self._room <= 0:
            return End("max_length", "with the text of `reset`, the prompt leaves no room in data.max_length")
        return Observation(self._context, self._room)

    async def step(self, completion: Completion) -> tuple[Turn, Observation | End]:
        reply = self._parsed(completion)
        self._ids = [*self._context, *completion.ids]
        self._turns += 1
        step = await to_thread(self._user.step, reply) if self._user else Step(done=True)
        self.messages = [*self.messages, reply.message, *step.observation]
        reason = completion.finish_reason
        turn = Turn(reply.text, len(completion.ids), reason, step.reward, step.calls, step.seconds, reply.thinking_tag)
        if step.failure:
            return turn, End.by_failure(step.failure)
        if step.done:
            return turn, End("max_length" if reason == "length" and self._room < self._max_new_tokens else reason)
        if self._turns == self._max_turns:
            return turn, End("max_turns")
        return turn, self._observation(reply, step.observation)

    async def finish(self) -> CallResult:
        return await to_thread(self._user.finish) if self._user else CallResult("ok")

    def close(self) -> None:
        if self._user:
            self._user.close()

    @property
    def _room(self) -> int:
        """For the reply to the context, in tokens."""
        return min(self._max_new_tokens, self._max_length - len(self._context))

    def _add_to_prompt(self, text: str) -> None:
        chat = self._chat
        chat.require_sight([{"content": text}])
        conversation = self.prompt.conversation
        for_template = _with_user_text(conversation, chat.spelled.as_text(text))
        rendered = chat.prompt(for_template)
        tokens = Sequence.of(chat.encoder.encode(rendered.text, most=self._max_length))
        self._start(replace(self.prompt, tokens=tokens, conversation=_with_user_text(conversation, text)), for_template)

    def _parsed(self, completion: Completion) -> ParsedReply:
        """A reply that was cut at its limit makes no call: the model had not finished deciding."""
        parser = self._parser
        if parser and completion.finish_reason == "stop":
            return parser.parse(self._context, completion.ids, self._turns, self._reply_start)
        text = self._chat.decode_reply(completion.ids)
        thinking_tag = parser.thinking_tag(self._context) if parser else ""
        return ParsedReply(text, sampled_turn(self._reply_start + text), thinking_tag=thinking_tag)

    def _observation(self, reply: ParsedReply, observation: list[Message]) -> Observation | End:
        """The context after those two, in the first form of them that the template prints."""
        chat = self._chat
        chat.require_sight(observation)
        sampled_text = self._reply_start + reply.text
        as_sampled = sampled_turn(sampled_text)
        prints_calls = self._parser and self._parser.reads_template  # or it gets them as the text that was sampled
        message = as_sampled if reply.calls and not prints_calls else reply.message
        observation = chat.spelled.as_text(observation)
        from_user = results_from_user(observation)
        forms = [(message, observation), (message, from_user), (as_sampled, from_user)]
        for turn, answer in forms:
            (turn,) = chat.spelled.with_replies_as_text(Conversation([turn])).messages
            if not self._prints(turn, answer):
                continue
            try:
                self._context = self._context_after(turn, answer, sampled_text)
            except InputError:  # a template may raise on anything that a model writes
                continue
            self._history = self._history.followed_by([turn, *answer])
            self._reply_start = ""
            return Observation(self._context, self._room) if self._room > 0 else End("max_length")
        return End("template")

    def _prints(self, turn: Message, observation: list[Message]) -> bool:
        """Some templates have no role for a tool, and some print its result only after a call."""
        marked = [message | {"content": MARKER} for message in observation]
        probe = replace(self._history, messages=[QUESTION, turn, *marked])
        return self._chat.template.try_render(probe, add_generation_prompt=True).count(MARKER) >= len(marked)

    def _context_after(self, turn: Message, observation: list[Message], sampled_text: str) -> list[int]:
        chat = self._chat
        history = chat.spelled.with_results_as_text(self._history)
        next_prompt = chat.template.render(history.followed_by([turn, *observation]), add_generation_prompt=True)
        return context_after(chat, self._ids, sampled_text, history, turn, next_prompt, self._max_length)


def context_after(
    chat: ChatFormat, ids: list[int], sampled_text: str, history: Conversation, turn: Message, prompt: str, most: int
) -> list[int]:
    """The ids of `prompt`, which goes on from `history` and its reply `turn`. `ids` are those two as sampled."""
    writer = ReplyWriter(chat.template, history)
    # A template may print the same reply in other bytes, such as a call with other blanks. That rewrites nothing.
    printed, stop = chat.stops.cut(writer.whole(turn), "tool_calls" in turn)
    for reply_text in (sampled_text, printed.removesuffix(stop)):
        if prompt.startswith(writer.prompt + reply_text):
            return _followed_by(chat, ids, prompt[len(writer.prompt + reply_text) :], most)
    return chat.encoder.encode(prompt, most=most)


def _followed_by(chat: ChatFormat, ids: list[int], text: str, most: int) -> list[int]:
    """The ids so far, and then those of the text that the template prints after the last reply's own."""
    encoder = chat.encoder
    if ids[-1] not in chat.stop_ids:
        return ids + encoder.encode(text, most, continues=True)
    stop = encoder.decode(ids[-1:])
    before, found, after = text.partition(stop) if stop else (text, "", "")
    if not found or before.strip():  # the history ends this turn with another token than the one that was sampled
        return ids[:-1] + encoder.encode(text, most, continues=True)
    if stop not in chat.stops.texts:
        return ids + encoder.encode(after, most, continues=True)
    return ids + encoder.encode(stop + after, most)[len(encoder.encode(stop)) :]


def _with_user_text(conversation: Conversation, text: str) -> Conversation:
    messages = list(conversation.messages)
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return conversation.followed_by([{"role": "user", "content": text.lstrip()}])
    earlier = messages[users[-1]]["content"]
    messages[users[-1]] = messages[users[-1]] | {"content": earlier + text if earlier else text.lstrip()}
    return replace(conversation, messages=messages)
