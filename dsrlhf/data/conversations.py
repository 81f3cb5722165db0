"""A table cell as a conversation in the form that chat templates expect."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dsrlhf.config.sections import typed
from dsrlhf.data.images import keys_in
from dsrlhf.data.rows import NO_SUCH_MEDIA, medium_in, parse_json, with_originals, without_nulls
from dsrlhf.data.thinking import REASONING_KEYS
from dsrlhf.errors import InputError

Message = dict[str, Any]
TOOL_ROLES = ("tool", "ipython", "function")
ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
VARIABLES = "chat_template_kwargs"
CONVERSATION_COLUMNS = ("tools", VARIABLES)  # what a row may have beside its turns

# The keys by which tools mark whether a turn is trained on: OpenAI's, ms-swift's, axolotl's, verl's and slime's.
_LOSS_KEYS = ("weight", "loss", "loss_scale", "train", "training", "trainable", "loss_mask", "step_loss_mask", "masked")
_INVERTED = "masked"  # torchtune's
_PART_MASKS = ("train_detail", "training_detail")  # axolotl's, for spans of a turn
TEXT_KEYS = ("name", "tool_call_id", *REASONING_KEYS)
KNOWN_TURN_KEYS = frozenset({"role", "content", "tool_calls", *TEXT_KEYS, *_LOSS_KEYS})
# A turn's other keys that may mask its loss, or hold a part of what was said.
MAY_MASK = re.compile(r"mask|(?<!g)loss|weight|(?<!s)train|ignore", re.IGNORECASE)  # not gloss or constraint
MAY_SAY = re.compile(r"call|image|audio|video|thought|thinking|reasoning|refusal", re.IGNORECASE)
_VERDICTS = ("label", "kto_tag")  # whether a row's reply is good: TRL's and LLaMA-Factory's
_TOKEN_MASKS = ("completion_mask", "assistant_masks")  # TRL's
SFT_LOSS_COLUMNS = (*_VERDICTS, *_TOKEN_MASKS)
_FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}
_THUMBS = {"good": True, "bad": False, "up": True, "down": False, "\U0001f44d": True, "\U0001f44e": False}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict, repr=False)  # for the template

    def followed_by(self, messages: list[Message]) -> "Conversation":
        return replace(self, messages=self.messages + messages)

    def answered(self, reply: str) -> "Conversation":
        """Appends a sampled reply, or continues the last turn if that is a prefill."""
        if self.reply_start:
            *history, prefill = self.messages
            return replace(self, messages=[*history, prefill | {"content": self.reply_start + reply}])
        return self.followed_by([sampled_turn(reply)])

    @property
    def reply_start(self) -> str:
        """The prefill: the first words of the reply, if the prompt ends with an assistant's turn."""
        return str(self.messages[-1]["content"]) if self.messages[-1]["role"] == "assistant" else ""

    @property
    def images(self) -> list[str]:
        """Their keys, in order."""
        return [
            key for turn in self.messages if isinstance(turn.get("content"), str) for key in keys_in(turn["content"])
        ]

    @property
    def last_user_text(self) -> str:
        user_turns = [message for message in self.messages if message["role"] == "user"]
        return str((user_turns or self.messages)[-1]["content"])


class Question(NamedTuple):
    conversation: Conversation
    temperature: float = 0.0
    seed: tuple[int, ...] = (0,)
    columns: Mapping[str, Any] = {}  # of its row, for an environment
    task_seed: tuple[int, ...] = (0,)  # the same for each response to one prompt


def sampled_turn(reply: str) -> Message:
    """A decoded reply as the turn that renders to it: without the space that a template may put before it."""
    return {"role": "assistant", "content": reply.removeprefix(" ")}


def is_trained(turn: Mapping[str, Any]) -> bool:
    """False if any of the loss keys, such as `weight: 0`, masks the turn."""
    if key := next((key for key in _PART_MASKS if turn.get(key)), None):
        raise InputError(f"a turn has `{key}`. A turn is trained on whole or not at all: write `weight: 1` or 0.")
    flags = {key: str(turn[key]).strip().lower() for key in _LOSS_KEYS if turn.get(key) not in (None, "")}
    for key, flag in flags.items():
        if flag not in _FLAGS:
            raise InputError(f"a turn has `{key}: {flag:.40}`. A turn is trained on or it is not: write 1 or 0.")
    return all(_FLAGS[flag] != (key == _INVERTED) for key, flag in flags.items())


def is_desirable(label: Any) -> bool:
    """Whether a row's label calls its reply good. Another number may be a rating, of which 1 would be the worst."""
    word = re.sub(r"^thumbs?[ _-]?", "", str(label).strip().lower())
    if (verdict := _FLAGS.get(word, _THUMBS.get(word))) is None:
        raise InputError(
            f"its label is {label!r:.40}, which is neither good nor bad. Write true or false, 1 or 0, yes or no; or "
            "name your two values with `dsrlhf data prepare --kind feedback --labels GOOD,BAD`."
        )
    return verdict


def refuse_unwanted_reply(values: Mapping[str, Any]) -> None:
    """SFT would train on a reply that the row marks as bad, or on tokens that it masks."""
    for column in _VERDICTS:
        verdict = str(values.get(column)).strip().lower()
        # Elsewhere than in KTO's layouts, a label of 0 is more often the number of a class.
        if verdict == "false" or (verdict in ("0", "0.0") and (column != "label" or "completion" in values)):
            raise InputError(
                f"`{column}: {verdict}` marks the reply as bad, and SFT would train on it. Such rows are for KTO: "
                "`dsrlhf kto`. `dsrlhf dpo` takes them as pairs, from `dsrlhf data prepare --kind preference --map "
                f"score={column}`. For SFT remove those rows, or rename the column if it means something else."
            )
    for column in _TOKEN_MASKS:
        if isinstance(mask := values.get(column), list) and 0 in mask:
            raise InputError(
                f"`{column}` masks tokens, and dsrlhf tokenises the text itself. Remove the column, and give each "
                "reply that is not to be trained on `weight: 0`."
            )


def require_offered(listed: list[dict[str, Any]] | None, offered: list[dict[str, Any]] | None) -> None:
    """The environment's tools take the place of those that a row lists."""
    if lacking := sorted(tool_names(listed) - tool_names(offered)):
        raise InputError(
            f"its `tools` lists {lacking[0]}, which the environment lacks, so the model could not call it. Add it "
            "to env.tools, or remove the column."
        )


def tool_names(tools: list[dict[str, Any]] | None) -> set[str]:
    schemas = (tool.get("function", tool) for tool in tools or () if isinstance(tool, dict))
    return {str(schema.get("name")) for schema in schemas}


def as_context(messages: list[Message]) -> list[Message]:
    """Masks the loss of every assistant's turn."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def with_variable_columns(values: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Merges the row's columns of those names into its `chat_template_kwargs`, whose own entries win."""
    own = {name: values[name] for name in names if values.get(name) not in (None, "")}
    if not own:
        return values
    return with_originals(values | {VARIABLES: own | _variables(values)}, values)


def parse_conversation(values: dict[str, Any], column: str, plain_role: str) -> Conversation:
    """The conversation in a row's `column`, with the row's tools. A plain string is one turn by `plain_role`."""
    cell = values[column]
    if isinstance(cell, str):
        cell = _saved_as_json(cell) or [{"role": plain_role, "content": cell}]
    if not isinstance(cell, list) or not cell:
        raise InputError(f"`{column}` must be text or a list of {{role, content}}, but is {cell!r:.60}.")
    tools = _json_field(values.get("tools") or [], "tools")
    if not isinstance(tools, list):
        raise InputError("`tools` must be a list of function schemas.")
    messages = [_message(turn, column) for turn in cell]
    return Conversation(messages, [_json_field(tool, "tools") for tool in tools] or None, _variables(values))


def _variables(values: Mapping[str, Any]) -> dict[str, Any]:
    variables = _json_field(values.get(VARIABLES) or {}, VARIABLES)
    if not isinstance(variables, dict):
        raise InputError(f'`{VARIABLES}` must be an object, such as {{"enable_thinking": false}}.')
    return {name: typed(value) for name, value in variables.items() if value is not None}


def parse_reply(prompt: Conversation, values: dict[str, Any], column: str) -> list[Message]:
    """The turns in a row's `column` that follow the prompt."""
    answer = parse_conversation(values, column, plain_role="assistant").messages
    # Many data sets repeat the prompt at the start of both answers.
    if answer[: len(prompt.messages)] == prompt.messages:
        answer = answer[len(prompt.messages) :]
    if not answer or answer[0]["role"] != "assistant":
        raise InputError(f"`{column}` must start with the assistant's reply, or with the turns of `prompt`.")
    return answer


def _saved_as_json(text: str) -> list[Any] | None:
    """Messages that were stored as JSON text, which would otherwise be trained on as if someone had said them."""
    try:
        turns = parse_json(text) if text.startswith("[") else None
    except (ValueError, InputError):
        return None
    return turns if turns and all(isinstance(turn, dict) and "role" in turn for turn in turns) else None


def _message(turn: Any, column: str) -> Message:
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise InputError(f"each turn in `{column}` needs `role` and `content`, but one is {turn!r:.80}.")
    message: Message = without_nulls(turn) | {"role": turn["role"].strip().lower()}
    if message["role"] not in ROLES:
        raise InputError(f"`{column}` has the role {turn['role']!r}. Rename it to system, user, assistant or tool.")
    if calls := _json_field(message.pop("tool_calls", None) or [], "tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in calls]
        message.setdefault("content", "")
    if medium := medium_in(message):
        raise InputError(f"a turn in `{column}` has {medium}. {NO_SUCH_MEDIA}")
    if not isinstance(message.get("content"), str):
        raise InputError(f"a turn's `content` in `{column}` must be text, but is {message.get('content')!r:.60}.")
    return message


def _tool_call(call: Any) -> Any:
    """Templates expect arguments as an object; OpenAI's format has them as JSON text."""
    if not isinstance(call, dict):
        raise InputError(f"each of `tool_calls` must be an object, but one is {call!r:.60}.")
    function = call.get("function", call)
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        function["arguments"] = _json_field(function["arguments"] or "{}", "arguments")
    return call


def _json_field(value: Any, name: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else without_nulls(value)  # templates print nulls
    except ValueError as error:
        raise InputError(f"`{name}` is text but not valid JSON: {error}.") from None
