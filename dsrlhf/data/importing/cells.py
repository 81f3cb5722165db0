"""One row's cells: a conversation in any of its spellings as OpenAI-style turns, and which column holds which field."""

import ast
import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dsrlhf.data.conversations import (
    MAY_MASK,
    MAY_SAY,
    ROLES,
    TEXT_KEYS,
    VARIABLES,
    Message,
    is_trained,
)
from dsrlhf.data.image_rows import PLACE, flattened
from dsrlhf.data.importing.readers import READ_TURN_KEYS, Unusable, plain_name
from dsrlhf.data.rows import IMAGE_COLUMNS, NO_SUCH_MEDIA, ORIGINAL, Values, medium_in, parse_json, require_shallow
from dsrlhf.errors import InputError

# A list or an object as Python or NumPy prints it.
_TOKENS = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*+dtype=[^)]{1,20}|array\(|[\w.+-]+|\S""", re.DOTALL)
_NO_COMMA_AFTER = ("[", "{", "(", ",", ":")
_NO_COMMA_BEFORE = ("]", "}", ")", ",", ":")

Turns = list[Message]

_ROLES = {role: role for role in ROLES} | {"human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response"), "tool")

_SAVED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value|loss|train|weight|tool_calls)["']\s*:""")
_OPENS_TRANSCRIPT = re.compile(r"\s*(?:### )?(?:Human|User|System):")
_LABELS = [re.compile(rf"(?:\A\s*|{gap})(?:### )?(Human|User|Assistant|System):") for gap in ("\n\n", "\n")]

# The columns that can fill each field, in order of preference. A dot reaches into an object.
ALIASES = {
    "messages": "messages conversations conversation chat dialogue dialog transcript",
    "prompt": "prompt instruction question problem query input.messages input user human",
    "input": "input context",
    "system": "system system_prompt",
    "history": "history",
    "tools": "tools input.tools functions",
    "chat_template_kwargs": "chat_template_kwargs",
    "response": "response completion output answer reply assistant solution target text",
    "chosen": "chosen preferred_output chosen_response response_chosen preferred",
    "rejected": "rejected non_preferred_output rejected_response response_rejected non_preferred",
    "chosen_score": "chosen_score score_chosen chosen_rating",
    "rejected_score": "rejected_score score_rejected rejected_rating",
    "response_a": "",  # see _SIDE
    "response_b": "",
    "label": "label winner preference preferred choice better_response_id kto_tag",
    "votes": "votes",
    "score": "score rating reward overall_score",
    "responses": "responses completions answers",
    "scores": "scores ratings rewards",
    "ground_truth": "reward_model.ground_truth ground_truth final_answer answer solution target",
    "data_source": "data_source",
}
_NAMES = {field: names.split() for field, names in ALIASES.items()}
_KNOWN = {name for names in _NAMES.values() for name in names}
_SIDE = re.compile(r"(response|answer|output|completion|conversation)_?([ab012])")
VOTE = re.compile(r"(annotator|vote|voter|rater|judge|label)_?\d+")
_PROMPTS_THAT_TAKE = {"input": ("instruction",), "context": ("instruction", "question")}  # a column appended to them

_NESTED_COLUMNS = ("input", "reward_model")  # objects whose keys can fill a field, as in reward_model.ground_truth


class _Abridged(ValueError):
    """NumPy has printed `...` in place of a long array's middle."""


def _parse_printed(text: str) -> Any:
    """NumPy puts no commas between items, and Python would join two such strings into one."""
    tokens: list[str] = []
    for token in _TOKENS.findall(text):
        if token == "...":
            raise _Abridged
        if token.startswith(",") and "dtype=" in token:
            continue
        if tokens and tokens[-1] not in _NO_COMMA_AFTER and token not in _NO_COMMA_BEFORE:
            tokens.append(",")
        tokens.append({"array(": "(", "nan": "None"}.get(token, token))
    with warnings.catch_warnings(action="ignore"):  # about invalid escape sequences
        return ast.literal_eval("".join(tokens))


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def text_of(cell: Any, column: str) -> str:
    """A number counts as its text. `true` does not, as a spreadsheet may have made it of TRUE or of True."""
    if isinstance(cell, str):
        return cell
    if is_missing(cell):
        raise Unusable(f"no {column}")
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        raise Unusable(f"{column} is not text", f"{cell!r:.60}")
    return str(cell)


def structured(cell: Any, column: str) -> Any:
    """A list or object that a table holds as text, in JSON or as pandas prints it."""
    if not isinstance(cell, str):
        return cell
    if cell.strip() == "None":  # a missing value, as Python prints it
        return None
    with suppress(ValueError):
        return parse_json(cell)
    try:
        value = _parse_printed(cell) if cell.lstrip().startswith(("[", "{")) else None
    except _Abridged:
        fix = "NumPy left items out as it was saved. Save the data as JSON Lines or Parquet"
        raise Unusable(f"{column} has ... in place of items", fix) from None
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        value = None
    if value is None:
        raise Unusable(f"{column} is not valid JSON", f"{cell:.60}")
    require_shallow(value)
    return value


def is_plain(cell: Any) -> bool:
    """Whether it is one turn's text, and not a conversation in some form."""
    return not (isinstance(cell, dict | list) or is_transcript(cell) or _SAVED_TURNS.match(str(cell)[:200]))


def turns_of(cell: Any, column: str, plain_role: str) -> Turns:
    if is_plain(cell):
        return [{"role": plain_role, "content": text_of(cell, column)}]
    if is_transcript(cell):
        turns = _transcript_turns(cell, _label_of(cell))
        return turns[:-1] if turns[-1] == {"role": "assistant", "content": ""} else turns
    cell = structured(cell, column)
    if not cell:
        raise Unusable(f"no {column}")
    return [_message(turn, column) for turn in (cell if isinstance(cell, list) else [cell])]


def _message(turn: Any, column: str) -> Message:
    speaker = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(speaker, str):
        raise Unusable(f"a turn of {column} has no role", f"{turn!r:.80}")
    speaker = speaker.strip().lower()
    if speaker not in _ROLES:
        raise Unusable(f"a turn of {column} has an unknown role", speaker[:60])
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls, content = content, None
    if medium := medium_in(turn):
        raise InputError(f"a turn in `{column}` has {medium}. {NO_SUCH_MEDIA}")
    content, images = flattened(turn, content)
    if isinstance(content, list):
        raise Unusable(f"a turn of {column} is not text", f"{content!r:.80}")
    if isinstance(content, dict) and _ROLES[speaker] == "tool":
        content = json.dumps(content, ensure_ascii=False)
    text = "" if calls and content is None else text_of(content, f"content in {column}")
    message: Message = {"role": _ROLES[speaker], "content": text}
    if images:  # they join the row's once its layout is known
        message["images"] = [PLACE if cell is None else cell for cell in images]
    if calls:
        calls = structured(calls, "tool_calls")
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if len(turn) > 2:  # more than a role and its content
        message |= {key: turn[key] for key in TEXT_KEYS if isinstance(turn.get(key), str)}
        # A stage refuses a key that may mask the loss or hold what was said, so it must get there.
        unread = [key for key, value in turn.items() if key not in READ_TURN_KEYS and value is not None]
        message |= {key: turn[key] for key in unread if MAY_MASK.search(str(key)) or MAY_SAY.search(str(key))}
        try:
            if message["role"] == "assistant" and not is_trained(turn):
                message["weight"] = 0
        except InputError as error:
            raise Unusable("a turn's weight is neither 0 nor 1", str(error)) from None
    return message


def unread_turn_keys(cell: Any) -> set[str]:
    """The keys of a cell's turns that the conversion ignores."""
    if isinstance(cell, str) and _SAVED_TURNS.match(cell[:200]):
        with suppress(Unusable):
            cell = structured(cell, "")
    turns = [turn for turn in cell if isinstance(turn, dict)] if isinstance(cell, list) else []
    spoken = (turn for turn in turns if "role" in turn or "from" in turn)
    return {str(key) for turn in spoken for key, value in turn.items() if value is not None} - READ_TURN_KEYS


def _tool_call(call: Any) -> dict[str, Any]:
    """Its arguments are JSON text, so that calls of different functions share one Parquet type."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("a tool call has no name", f"{call!r:.80}")
    arguments = json.dumps(structured(function.get("arguments") or {}, "arguments"), ensure_ascii=False, default=str)
    named = {"id": str(call["id"])} if call.get("id") is not None else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def is_transcript(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_OPENS_TRANSCRIPT.match(cell) and re.search("\n(?:### )?Assistant:", cell))


def _label_of(transcript: str) -> re.Pattern[str]:
    """Where blank lines separate the turns, a label after a single line break is part of a turn."""
    return _LABELS[0 if re.search("\n\n(?:### )?Assistant:", transcript) else 1]


def _transcript_turns(text: str, label: re.Pattern[str]) -> Turns:
    starts: list[tuple[str, re.Match[str]]] = []
    for match in label.finditer(text):
        role = _ROLES[match[1].lower()]
        if not starts or role not in (starts[-1][0], "system"):  # speakers alternate; any other label is being quoted
            starts.append((role, match))
    ends = [match.start() for _, match in starts[1:]] + [len(text)]
    return [{"role": role, "content": text[m.end() : end].strip()} for (role, m), end in zip(starts, ends, strict=True)]


def split_transcripts(first: str, second: str) -> tuple[Turns, str, str]:
    """The prompt and the two replies. Split where the texts differ, since a reply may itself hold a role label."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071 (text, not paths)
    label = _label_of(shared)
    *prompt, last_turn = _transcript_turns(shared, label) or [{"role": "user"}]
    if last_turn["role"] != "assistant":
        raise Unusable("the two responses have different prompts")
    start = shared.rindex(last_turn["content"]) if last_turn["content"] else len(shared.rstrip())
    return prompt, first[start:].strip(), second[start:].strip()


def text_reply(text: str) -> Turns:
    return checked_reply([{"role": "assistant", "content": text}])


def reply_to(prompt: Turns, cell: Any, column: str) -> Turns:
    """The cell's turns, without the prompt if it repeats that."""
    if is_transcript(cell):  # a reply that makes up a dialogue
        return text_reply(cell)
    turns = turns_of(cell, column, "assistant")
    return checked_reply(turns[len(prompt) :] if turns[: len(prompt)] == prompt else turns)


def checked_reply(turns: Turns) -> Turns:
    if not turns or turns[0]["role"] != "assistant":
        raise Unusable("a response does not start with the assistant's turn")
    if not (turns[0]["content"].strip() or "tool_calls" in turns[0]):
        raise Unusable("empty response")
    return turns


def field_named(name: str) -> str | None:
    """--map takes a field by any of its column names too."""
    if name in ALIASES:
        return name
    return next((field for field, names in _NAMES.items() if name in names), None)


@lru_cache(maxsize=256)
def _find_fields(columns: tuple[str, ...], mapped: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """The column of each field that has one. Those that the user has `mapped` come first, and fill no other field."""
    mapping = dict(mapped)
    free = [column for column in columns if column not in mapping.values()]
    found = {}
    for field, names in _NAMES.items():
        if column := next((name for name in names if name in free), None):
            found[field] = column
    sides = sorted((match[1], match[2], name) for name in free if (match := _SIDE.fullmatch(name)))
    if len(sides) == 2:
        found |= {"response_a": sides[0][2], "response_b": sides[1][2]}
    prompt_column = mapping.get("prompt", found.get("prompt"))
    if "input" in found and prompt_column not in _PROMPTS_THAT_TAKE[found["input"]]:
        del found["input"]
    if "prompt" in mapping or "response" in mapping:
        found.pop("messages", None)
    if mapping.keys() & {"response_a", "response", "responses"}:
        found.pop("chosen", None)
    # A row that lacks a mapped column must not fall back on another.
    kept = {field: column for field, column in found.items() if field not in mapping}
    return kept | {field: column for field, column in mapping.items() if column.partition(".")[0] in columns}


@dataclass(frozen=True)
class Choices:
    """The user's options for interpreting the columns."""

    kind: str  # sft, preference, feedback or prompt
    mapping: Mapping[str, str] = dataclasses.field(default_factory=dict)  # field -> column
    prompt: str | None = None  # for rows that have none
    labels: Sequence[str] = ()
    min_gap: float = 0.0
    preset: str = "auto"
    from_settings: bool = False  # whether `mapping` comes from data.*_key rather than from --map
    verbatim: bool = False  # whether rows stay as they are, for data.convention=trl. `mapping` then names only `text`

    def is_known(self, column: str) -> bool:
        """Whether a column of that name can fill a field."""
        return (
            column in _KNOWN or column in self.mapping.values() or any(one.fullmatch(column) for one in (_SIDE, VOTE))
        )

    def as_given(self, name: str) -> str:
        """The setting or flag that mapped this field, for error messages."""
        return f"data.{name}_key={self.mapping[name]}" if self.from_settings else f"--map {name}={self.mapping[name]}"


class Cells:
    """A row's values by field. It tracks the columns that were read, so that the rest are kept as extra columns."""

    def __init__(self, raw: Mapping[str, Any], choices: Choices) -> None:
        self._choices = choices
        self.values: Values = {}
        for name, value in raw.items():
            plain = plain_name(name)
            if not name.startswith(ORIGINAL) and (name == plain or plain not in raw):
                self.values[plain] = value
        columns = list(self.values)
        for name in _NESTED_COLUMNS:
            if isinstance(self.values.get(name), dict):
                columns += [f"{name}.{key}" for key in self.values[name]]
        self.fields = _find_fields(tuple(columns), tuple(choices.mapping.items()))  # field -> column
        self.read: set[str] = set()  # fields
        self.used: dict[str, str] = {}  # column -> field

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def __getitem__(self, name: str) -> Any:
        if name not in self.fields:
            return None
        column = self.fields[name]
        self.read.add(name)
        if column in self.values:
            self.used[column] = name
            return self.values[column]
        column, *path = column.split(".")
        self.used.setdefault(column, name)
        cell = self.values[column]
        for key in path:
            cell = {plain_name(str(k)): v for k, v in cell.items()}.get(key) if isinstance(cell, dict) else None
        return cell

    def optional(self, name: str) -> Any:
        cell = self[name]
        return None if is_missing(cell) or cell == "" else cell

    def discard(self, name: str) -> None:
        """Marks a redundant column as used, so that it is not kept as an extra column."""
        if name in self.fields:
            self.used[self.fields[name]] = name
            self.read.add(name)

    def extra_columns(self) -> Values:
        return {name: value for name, value in self.values.items() if name not in self.used}

    @property
    def has_prompt(self) -> bool:
        return "prompt" in self or "messages" in self or self._choices.prompt is not None

    def tools(self) -> Values:
        if not (tools := structured(self.optional("tools"), "tools")):
            return {}
        if not isinstance(tools, list):
            raise Unusable("tools is not a list")
        listed = [structured(tool, "tools") for tool in tools]
        return {"tools": json.dumps(listed, ensure_ascii=False, default=str)}

    def template_variables(self) -> Values:
        """Stored as JSON text, because names and types may differ from row to row."""
        if not (variables := structured(self.optional(VARIABLES), VARIABLES)):
            return {}
        if not isinstance(variables, dict):
            raise Unusable(f"{VARIABLES} is not an object")
        return {VARIABLES: json.dumps(variables, ensure_ascii=False, default=str)}

    def with_context(self, turns: Turns) -> Turns:
        """Prepends the system prompt and the history that other columns hold."""
        history = structured(self.optional("history"), "history") or []
        if not isinstance(history, list):
            raise Unusable("history is not a list")
        if all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in history):
            roles = ("user", "assistant")
            history = [{"role": r, "content": text} for entry in history for r, text in zip(roles, entry, strict=True)]
        if history:
            start = 1 if turns[0]["role"] == "system" else 0
            turns = turns[:start] + turns_of(history, "history", "user") + turns[start:]
        system = self.optional("system")
        if system is None:
            return turns
        text = text_of(system, "system")
        if not turns or turns[0]["role"] != "system":
            return [{"role": "system", "content": text}, *turns]
        if text.strip() in turns[0]["content"]:
            return turns
        return [turns[0] | {"content": f"{text}\n\n{turns[0]['content']}"}, *turns[1:]]

    def prompt_turns(self, may_be_empty: bool = False) -> Turns:
        """The prompt's own turns, with any `input` column appended as in Alpaca."""
        if "prompt" not in self and "messages" not in self:
            return [{"role": "user", "content": self._choices.prompt or ""}]
        source = "prompt" if "prompt" in self else "messages"
        turns = turns_of(self[source], source, "user")
        if (more := self.optional("input")) is not None:
            turns[-1]["content"] = f"{turns[-1]['content']}\n\n{text_of(more, 'input')}".lstrip("\n")
        has_image = any(self.values.get(column) for column in IMAGE_COLUMNS)
        if not (may_be_empty or has_image or any(turn["content"].strip() for turn in turns)):
            raise Unusable("empty prompt")
        return turns
