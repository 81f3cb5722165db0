"""One row's values by field, and the prompt that they make."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from dsrlhf.data.conversations import VARIABLES
from dsrlhf.data.importing.fields import find_fields
from dsrlhf.data.importing.records import Unusable, plain_name
from dsrlhf.data.importing.turns import Turns, is_missing, structured, text_of, turns_of
from dsrlhf.data.originals import ORIGINAL

Values = dict[str, Any]
_NESTED_COLUMNS = ("input", "reward_model")  # objects whose keys can fill a field, as in reward_model.ground_truth


@lru_cache(maxsize=256)
def _fields(columns: tuple[str, ...], mapping: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return find_fields(columns, dict(mapping))


@dataclass(frozen=True)
class Choices:
    """The user's options for interpreting the columns."""

    kind: str  # sft, preference or prompt
    mapping: Mapping[str, str] = field(default_factory=dict)  # field -> column
    prompt: str | None = None  # for rows that have none
    labels: Sequence[str] = ()
    min_gap: float = 0.0
    preset: str = "auto"
    from_settings: bool = False  # whether `mapping` comes from data.*_key rather than from --map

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
        self.fields = _fields(tuple(columns), tuple(choices.mapping.items()))  # field -> column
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
            cell = {plain_name(k): v for k, v in cell.items()}.get(key) if isinstance(cell, dict) else None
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
        if not (may_be_empty or any(turn["content"].strip() for turn in turns)):
            raise Unusable("empty prompt")
        return turns
