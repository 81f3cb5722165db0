"""An episode as verl 0.9.1's tool agent plays it, for `env.verl_agent`, and which tools a row of verl's data gets.

The episode is one sequence that only grows, and all that follows the prompt shares rollout.max_new_tokens.
"""

import json
import re
import time
from asyncio import to_thread
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation, Message, sampled_turn
from dsrlhf.data.examples import Dropped, Kept, Prompt, Values, prompt_example, with_tools
from dsrlhf.data.images import ImageFile, file_of
from dsrlhf.data.rows import as_in_file, with_originals
from dsrlhf.data.template import MARKER, QUESTION, SECOND_MARKER
from dsrlhf.envs.parsing import CallParser, numbered_call_id
from dsrlhf.envs.protocol import Call, CallRecord, CallResult, End, Observation, Turn
from dsrlhf.envs.user_env import UserEnv, UserEnvs
from dsrlhf.envs.verl_tools import VerlResult
from dsrlhf.errors import InputError, Unavailable
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import Completion

Schemas = list[dict[str, Any]]


def tools_of_row(columns: Mapping[str, Any], tools: Schemas, default_agent: str | None) -> Schemas | None:
    """None for a row that gets one reply. `default_agent` is env.verl_agent."""
    agent = columns.get("agent_name") or default_agent
    extra_info = columns.get("extra_info")
    selection = extra_info.get("tool_selection") if isinstance(extra_info, dict) else None
    if default_agent is None:
        if tools and (selection or agent == "single_turn_agent"):
            column = "extra_info.tool_selection" if selection else "agent_name"
            raise InputError(f"`{column}` withholds tools. Set env.verl_agent=tool_agent, or remove the column.")
        return tools
    if agent == "single_turn_agent":
        return None
    if agent != "tool_agent":
        raise InputError(
            f"`agent_name` is {agent!r:.60}, and only verl's tool_agent and single_turn_agent run here. Write your own "
            "loop as a class for env.factory."
        )
    by_name = {tool["function"]["name"]: tool for tool in tools}
    return [by_name[name] for name in dict.fromkeys(selection) if name in by_name] if selection else tools


def with_tools_of_row(values: Values, tools: str, default_agent: str) -> Values:
    """`tools` are all the environment's schemas, as JSON text."""
    if not tools:
        return values
    own = tools_of_row(as_in_file(values), json.loads(tools), default_agent or None)
    if not default_agent:
        return with_tools(values, tools)
    return with_originals(values | {"tools": json.dumps(own) if own else None}, values)


def env_prompt_example(
    values: Values, chat: ChatFormat, limit: int, overlong: str, tools: str, default_agent: str
) -> Kept | Dropped:
    row = with_tools_of_row(values, tools, default_agent)
    if not default_agent:
        return prompt_example(values, chat, limit, overlong, tools)
    if overlong == "drop" and row["tools"] != tools:  # verl measures every prompt with every tool
        with_all = prompt_example(row | {"tools": tools}, chat, limit)
        if isinstance(with_all, Dropped):
            return with_all
    return prompt_example(row, chat, limit, overlong)


_HERMES_CALL = re.compile("<tool_call>(.*?)</tool_call>", re.DOTALL)


class VerlEnv:
    def __init__(
        self,
        chat: ChatFormat,
        prompt: Prompt,
        limits: LengthLimits,
        user: UserEnv,
        parser: CallParser | None,
        envs: UserEnvs,
    ) -> None:
        """Without `parser` it reads calls as Hermes JSON, whatever the template prints."""
        self._chat = chat
        self._user = user
        self._parser = parser
        self._settings = envs.settings
        self._tools = tools_of_row(prompt.columns, envs.tools, envs.settings.verl_agent)
        self._max_length = limits.total
        self._ids: list[int] = prompt.tokens.ids.tolist()
        self._limit = min(len(self._ids) + limits.reply, limits.total)
        self._turns = 0
        # Of all that follows the prompt, for the tools to read.
        self._response_mask: list[int] = []
        self._log_probs: list[float] = []
        self.prompt = prompt
        self.messages = prompt.conversation.messages[: -1 if prompt.conversation.reply_start else None]
        self.tool_fields: dict[str, Any] = {"tool_rewards": []}

    async def reset(self) -> Observation | End:
        return Observation(self._ids, self._limit - len(self._ids))

    async def step(self, completion: Completion) -> tuple[Turn, Observation | End]:
        turn = Turn(self._chat.decode_reply(completion.ids), len(completion.ids), completion.finish_reason)
        message, calls = self._read(self._ids, completion.ids, self._turns)
        self._append(completion.ids, completion.log_probs)
        self._turns += 1
        if end := self._end(completion, calls):
            self.messages = [*self.messages, sampled_turn(turn.text)]
            return turn, end

        self.messages = [*self.messages, message]
        records = await to_thread(self._run, calls, completion)
        self.messages = [*self.messages, *map(_result_turn, records)]
        turn = replace(turn, calls=records, seconds=sum(record.seconds for record in records))
        observation = self._observation(records)
        if len(self._ids) + len(observation) >= self._limit:
            return turn, End("max_length")
        self._append(observation, None)
        return turn, Observation(self._ids, self._limit - len(self._ids))

    async def finish(self) -> CallResult:
        await to_thread(self._user.finish)
        return CallResult("ok")  # as in verl, the tools' release does not count

    def close(self) -> None:
        self._user.close()

    def _append(self, ids: list[int], log_probs: list[float] | None) -> None:
        """An observation has no log-probs."""
        self._ids = [*self._ids, *ids]
        self._response_mask += [int(log_probs is not None)] * len(ids)
        self._log_probs += [0.0] * len(ids) if log_probs is None else log_probs

    def _end(self, completion: Completion, calls: list[Call]) -> End | None:
        if completion.finish_reason == "length":
            return End("length" if self._turns == 1 else "max_length")
        if self._tools is None or not calls:
            return End("stop")
        if len(self._ids) >= self._limit:
            return End("max_length")
        return End("max_turns") if self._turns == self._settings.max_turns else None

    def _read(self, context: list[int], ids: list[int], turn: int) -> tuple[Message, list[Call]]:
        """A call that cannot be read is none. The message has only those that will run."""
        if self._parser:
            reply = self._parser.parse(context, ids, turn)
            message, calls = reply.message, [call for call in reply.calls if not call.problem]
        else:
            text = self._chat.decode_reply(ids)
            message, calls = sampled_turn(_HERMES_CALL.sub("", text)), _hermes_calls(text, turn)
        return message | {"tool_calls": list(map(_call_part, calls[: self._settings.max_calls_per_turn]))}, calls

    def _run(self, calls: list[Call], completion: Completion) -> list[CallRecord]:
        names = [tool["function"]["name"] for tool in self._tools or ()]
        state = {
            "messages": self.messages,
            "image_data": [ImageFile(file_of(key)) for key in Conversation(self.messages).images],
            "prompt_ids": self._chat.images.model_ids(self._ids).tolist() if self._chat.images else self._ids,
            "response_ids": completion.ids,
            "response_mask": self._response_mask,
            "response_logprobs": self._log_probs,
            "assistant_turns": self._turns,
            "user_turns": self._turns - 1,
        }
        fields = self.tool_fields
        records = []
        rewards = []
        for call in calls[: self._settings.max_calls_per_turn]:
            started = time.monotonic()
            answer: VerlResult | CallResult
            if call.name in names:
                answer = self._user.call_as_verl(call, calls, state, fields)
            else:
                answer = CallResult("malformed", f"Unknown function '{call.name}'. Available tools: {names}")
            if isinstance(answer, CallResult) and answer.outcome == "unavailable":
                raise Unavailable(f"The tools fail to start: {answer.text.removeprefix('Error: ')}")
            if isinstance(answer, CallResult):  # also of a call that has hung, or ended its worker
                answer = VerlResult(answer, 0.0, fields)
            records.append(CallRecord(call, answer.result, time.monotonic() - started))
            rewards += [] if answer.reward is None else [answer.reward]
            fields = answer.fields
        self.tool_fields = fields | {"tool_rewards": [*fields["tool_rewards"], *rewards]}
        return records

    def _observation(self, records: list[CallRecord]) -> list[int]:
        """The tokens between the last reply and the next."""
        encoder = self._chat.encoder
        self._chat.require_sight(map(_result_turn, records))
        stop, text = _after_calls(self._chat, self.prompt.conversation, records)
        if not stop or encoder.decode(self._ids[-1:]) != stop:
            return encoder.encode(text.lstrip("\n"), self._max_length, continues=True)
        return encoder.encode(stop + text, self._max_length)[len(encoder.encode(stop)) :]


def require_printed_results(chat: ChatFormat, tools: list[dict[str, Any]]) -> None:
    probe = CallRecord(Call(numbered_call_id(0, 0), "f"), CallResult("ok", SECOND_MARKER), 0.0)
    if SECOND_MARKER not in _after_calls(chat, Conversation([QUESTION], tools), [probe])[1]:
        raise InputError("The chat template prints no tool's result. Set model.chat_template to one that does.")


def _after_calls(chat: ChatFormat, prompt: Conversation, records: list[CallRecord]) -> tuple[str, str]:
    """The token with which the template ends a turn of calls, and what it prints from there to the next reply."""
    # Nothing that the model has written goes through the template, which may raise on it.
    calls = [replace(record.call, arguments={}) for record in records]
    calls[-1] = replace(calls[-1], arguments={"x": MARKER})
    turn = sampled_turn(MARKER)
    if chat.template.call_form:
        turn = sampled_turn("") | {"tool_calls": list(map(_call_part, calls))}
    results = chat.spelled.as_text(list(map(_result_turn, records)))
    text = chat.template.render(replace(prompt, messages=[QUESTION, turn, *results]), add_generation_prompt=True)
    rest = text.partition(MARKER)[2]
    printed, stop = chat.stops.cut(rest, has_calls=True)
    return stop, rest[len(printed) :]


def _hermes_calls(text: str, turn: int) -> list[Call]:
    calls: list[Call] = []
    for body in _HERMES_CALL.findall(text):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            entry = json.loads(body)
            json.dumps(entry, ensure_ascii=False).encode()  # half a surrogate pair could not be stored
            if isinstance(entry["name"], str):
                calls.append(Call(numbered_call_id(turn, len(calls)), entry["name"], entry["arguments"]))
    return calls


def _call_part(call: Call) -> dict[str, Any]:
    arguments = call.arguments if isinstance(call.arguments, dict) else json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _result_turn(record: CallRecord) -> Message:
    return {"role": "tool", "name": record.call.name, "tool_call_id": record.call.id, "content": record.result.text}
