"""A row in any known layout, as rows of one of the three schemas."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dsrlhf.data.conversations import as_context, refuse_unwanted_reply
from dsrlhf.data.importing.cells import Cells, Choices, Values
from dsrlhf.data.importing.fields import VOTE
from dsrlhf.data.importing.pair_layouts import ONE_HOT, PairLayouts
from dsrlhf.data.importing.records import Unusable
from dsrlhf.data.importing.turns import checked_reply, is_plain, is_transcript, reply_to, text_of, turns_of

_BOOKKEEPING = re.compile(r"(.*_)?(id|idx|index)|__index_level_0__|unnamed:_0|data_source")
Layout = Callable[[Cells], list[Values]]


class Layouts:
    """The layout is detected for each row, so an optional column may first appear anywhere in a file."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.pairs = PairLayouts(choices)
        self._others_have_prompts = False
        self._others_have_turns = False

    def cells(self, raw: Mapping[str, Any]) -> Cells:
        return Cells(raw, self.choices)

    def study(self, head: Sequence[Cells]) -> None:
        """Learns from a file's first rows what a single row cannot show."""
        self._others_have_prompts = any("prompt" in cells for cells in head)
        conversations = (cells.values.get(cells.fields["messages"]) for cells in head if "messages" in cells)
        self._others_have_turns = not all(map(is_plain, conversations))
        self.pairs.study(head)

    def needs_no_prompt(self, cells: Cells) -> bool:
        """False if a column with an unknown name could be the prompt, which would then be lost."""
        others = (name for name in cells.values if name not in cells.fields.values() and not VOTE.fullmatch(name))
        return not self._others_have_prompts and all(map(_BOOKKEEPING.fullmatch, others))

    def layout_of(self, cells: Cells) -> Layout | None:
        """The function that converts this row, or None if its columns fit no layout."""
        if self.choices.kind == "sft":
            return self._sft_layout(cells)
        if self.choices.kind == "prompt":
            return self._prompt_only if "prompt" in cells or "messages" in cells else None
        return self._preference_layout(cells)

    def _sft_layout(self, cells: Cells) -> Layout | None:
        if "messages" in cells:
            return self._conversation
        if "prompt" in cells or self.choices.prompt is not None:
            return self._prompt_and_response if "response" in cells else None
        return self._conversation if is_transcript(cells.values.get("text")) else None

    def _preference_layout(self, cells: Cells) -> Layout | None:
        # Without a prompt column, a pair still fits if its sides are conversations, which hold the prompt.
        prompt_is_settled = cells.has_prompt or self.needs_no_prompt(cells)
        if "chosen" in cells and "rejected" in cells:
            return self.pairs.labelled if prompt_is_settled or not is_plain(cells["chosen"]) else None
        if "response_a" in cells and "response_b" in cells:
            if not _has_votes(cells):
                return None
            return self.pairs.voted if prompt_is_settled or not is_plain(cells["response_a"]) else None
        if not prompt_is_settled:
            return None
        if "responses" in cells:
            return self.pairs.rated_together
        return self.pairs.rated_alone if "response" in cells and "score" in cells else None

    def convert(self, cells: Cells) -> list[Values]:
        """A lone rated response comes as `prompt`, `response` and `score`, to be paired when all are known."""
        if not (layout := self.layout_of(cells)):
            raise Unusable("lacks a column", f"it has {', '.join(cells.values) or 'none'}")
        rows = layout(cells)
        if self.choices.kind == "sft":
            refuse_unwanted_reply(cells.values | dict.fromkeys(cells.used))
        for_template = cells.tools() | cells.template_variables()
        extra = cells.extra_columns()  # last, as each read above marks its column as used
        return [row | for_template | {name: value for name, value in extra.items() if name not in row} for row in rows]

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
        return [{"messages": cells.with_context(turns)}]

    def _prompt_and_response(self, cells: Cells) -> list[Values]:
        prompt = cells.prompt_turns()
        return [{"messages": cells.with_context(as_context(prompt)) + reply_to(prompt, cells["response"], "response")}]

    def _prompt_only(self, cells: Cells) -> list[Values]:
        turns = cells.prompt_turns()
        # A whole conversation ends with the reply that the policy is to write. A prompt may end with its first words.
        while turns and turns[-1]["role"] == "assistant":
            if "prompt" in cells and turns[-1]["content"]:
                break
            turns.pop()
        if all(turn["role"] == "assistant" for turn in turns):
            raise Unusable("empty prompt")
        row: Values = {"prompt": cells.with_context(turns)}
        if (source := cells.optional("data_source")) is not None:
            row["data_source"] = text_of(source, "data_source")
        return [row | self._truth(cells)]

    def _truth(self, cells: Cells) -> Values:
        """Where rules look for it. The column that it comes from stays too, as a reward function may name that."""
        used = dict(cells.used)
        truth = cells.optional("ground_truth")
        cells.used = used
        if truth is None or cells.fields["ground_truth"] == "reward_model.ground_truth":
            return {}
        if "reward_model" not in cells.values:
            return {"reward_model": {"style": "rule", "ground_truth": truth}}
        given = cells.values["reward_model"]
        if isinstance(given, dict) and "ground_truth" in given:  # --map names another
            return {"reward_model": given | {"ground_truth": truth}}
        return {"ground_truth": truth}


def _has_votes(cells: Cells) -> bool:
    if "label" in cells or "votes" in cells:
        return True
    return any(map(VOTE.fullmatch, cells.values)) or ONE_HOT.keys() <= cells.values.keys()
