"""A row in any known layout, as rows of one of the three schemas."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dsrlhf.data.conversations import as_context
from dsrlhf.data.importing.cells import Cells, Choices, Values
from dsrlhf.data.importing.fields import VOTE
from dsrlhf.data.importing.pair_layouts import ONE_HOT, PairLayouts
from dsrlhf.data.importing.records import Unusable
from dsrlhf.data.importing.turns import checked_reply, is_plain, is_transcript, reply_to, text_of, turns_of

_BOOKKEEPING = re.compile(r"(.*_)?(id|idx|index)|__index_level_0__|unnamed:_0|data_source")


class Layouts:
    """Each row is taken by its own columns, so an optional one may first appear anywhere in a file."""

    def __init__(self, choices: Choices) -> None:
        self.choices, self.pairs = choices, PairLayouts(choices)
        self._others_have_prompts = False
        self._others_have_turns = False

    def cells(self, raw: Mapping[str, Any]) -> Cells:
        return Cells(raw, self.choices)

    def study(self, head: Sequence[Cells]) -> None:
        """Takes a file's first rows, for what no one row shows."""
        self._others_have_prompts = any("prompt" in cells for cells in head)
        conversations = (cells.values.get(cells.fields["messages"]) for cells in head if "messages" in cells)
        self._others_have_turns = not all(map(is_plain, conversations))
        self.pairs.study(head)

    def needs_no_prompt(self, cells: Cells) -> bool:
        """Whether there is no column of an unknown name that may be the prompt, and would be lost."""
        others = (name for name in cells.values if name not in cells.fields.values() and not VOTE.fullmatch(name))
        return not self._others_have_prompts and all(map(_BOOKKEEPING.fullmatch, others))

    def layout_of(self, cells: Cells) -> Callable[[Cells], list[Values]] | None:
        asks = "prompt" in cells or self.choices.prompt is not None
        if self.choices.kind == "sft":
            whole = "messages" in cells or (not asks and is_transcript(cells.values.get("text")))
            return self._conversation if whole else self._exchange if asks and "response" in cells else None
        if self.choices.kind == "prompt":
            return self._question if "prompt" in cells or "messages" in cells else None

        asks = cells.has_prompt or self.needs_no_prompt(cells)
        if "chosen" in cells and "rejected" in cells:
            return self.pairs.labelled if asks or not is_plain(cells["chosen"]) else None
        if "response_a" in cells and "response_b" in cells:
            judged = "label" in cells or "votes" in cells or any(map(VOTE.fullmatch, cells.values))
            judged = judged or ONE_HOT.keys() <= cells.values.keys()
            return self.pairs.voted if judged and (asks or not is_plain(cells["response_a"])) else None
        if asks and "responses" in cells:
            return self.pairs.rated_together
        return self.pairs.rated_alone if asks and "response" in cells and "score" in cells else None

    def convert(self, cells: Cells) -> list[Values]:
        """A lone rated response comes as `prompt`, `response` and `score`, to be paired when all are known."""
        if not (layout := self.layout_of(cells)):
            raise Unusable("lacks a column", f"it has {', '.join(cells.values) or 'none'}")
        rows, tools = layout(cells), cells.tools() | cells.template_variables()
        rest = cells.rest()
        return [row | tools | {name: value for name, value in rest.items() if name not in row} for row in rows]

    def _conversation(self, cells: Cells) -> list[Values]:
        name = "messages" if "messages" in cells else "response"
        turns = turns_of(cells[name], "messages", "assistant")
        if self._others_have_turns and is_plain(cells[name]) and "response" not in cells:
            raise Unusable("messages is plain text, and in other rows a conversation", f"{cells[name]!r:.60}")
        if name == "messages" and turns[-1]["role"] != "assistant" and "response" in cells:
            turns = as_context(turns) + reply_to(turns, cells["response"], "response")
        if not (replies := [turn for turn in turns if turn["role"] == "assistant"]):
            raise Unusable("no assistant turn")
        for reply in replies:
            checked_reply([reply])
        return [{"messages": cells.opened(turns)}]

    def _exchange(self, cells: Cells) -> list[Values]:
        prompt = cells.asked()
        return [{"messages": cells.opened(as_context(prompt)) + reply_to(prompt, cells["response"], "response")}]

    def _question(self, cells: Cells) -> list[Values]:
        turns = cells.asked()
        # A whole conversation ends with the reply that the policy is to write. A prompt may end with its first words.
        while turns and turns[-1]["role"] == "assistant" and not ("prompt" in cells and turns[-1]["content"]):
            turns.pop()
        if all(turn["role"] == "assistant" for turn in turns):
            raise Unusable("empty prompt")
        row: Values = {"prompt": cells.opened(turns)}
        if (source := cells.optional("data_source")) is not None:
            row["data_source"] = text_of(source, "data_source")
        if (truth := cells.optional("ground_truth")) is not None:
            cells.used.pop(cells.fields["ground_truth"], None)  # a reward function may name that column
            given = cells.values.get("reward_model")
            truth = truth if isinstance(truth, dict | list) else str(truth)
            row["reward_model"] = (
                {"style": "rule"} | (given if isinstance(given, dict) else {}) | {"ground_truth": truth}
            )
        return [row]
