"""The layouts of preference data: labelled, voted on, or rated."""

import os
import re
from collections.abc import Sequence

from dsrlhf.data.importing.cells import Cells, Choices, Values
from dsrlhf.data.importing.fields import VOTE
from dsrlhf.data.importing.judgements import VoteCounter, rated_pairs, score_of
from dsrlhf.data.importing.records import IDENTICAL, TIE, Unusable
from dsrlhf.data.importing.turns import (
    Turns,
    checked_reply,
    is_plain,
    is_transcript,
    reply_to,
    split_transcripts,
    structured,
    text_reply,
    turns_of,
)

ONE_HOT = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}
_SURELY_REPEATED = 40  # characters; a reply may well begin with a shorter prompt, such as "Hello"


class PairLayouts:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self.votes = VoteCounter(choices.labels)
        self._sides_hold_prompt = False

    def study(self, head: Sequence[Cells]) -> None:
        """Decides whether plain responses start with their prompt, which shows only over several rows."""
        plain = [cells for cells in head if _is_plain_text(cells["chosen"]) and _is_plain_text(cells["rejected"])]
        prefixes = [cells.optional("prompt") or _shared_words(cells["chosen"], cells["rejected"]) for cells in plain]
        all_hold_it = all(
            _both_start_with(prefix, cells["chosen"], cells["rejected"])
            for prefix, cells in zip(prefixes, plain, strict=True)
        )
        # In one or two rows, a single shared word could be chance.
        self._sides_hold_prompt = all_hold_it and (len(plain) > 2 or any(" " in text.strip() for text in prefixes))

    def _sides(self, cells: Cells, first: str, second: str) -> tuple[Turns, Turns, Turns]:
        """The prompt and the two replies. `first` and `second` are the replies' fields."""
        a, b = cells[first], cells[second]
        if is_transcript(a) and is_transcript(b):
            prompt, a, b = split_transcripts(a, b)
            cells.discard("prompt")
            return cells.with_context(prompt), text_reply(a), text_reply(b)
        if _is_plain_text(a) and _is_plain_text(b):
            return self._text_sides(cells, a, b)

        a, b = turns_of(a, first, "assistant"), turns_of(b, second, "assistant")
        if a[0]["role"] == "assistant" or b[0]["role"] == "assistant":
            prompt = cells.prompt_turns()
            return cells.with_context(prompt), reply_to(prompt, a, first), reply_to(prompt, b, second)
        return _conversation_sides(cells, a, b)

    def _text_sides(self, cells: Cells, a: str, b: str) -> tuple[Turns, Turns, Turns]:
        """Strips the prompt from responses that repeat it."""
        prefix = cells["prompt"] if cells.has_prompt else _shared_words(a, b)
        repeats_prompt = _both_start_with(prefix, a, b) and (
            self._sides_hold_prompt or (cells.has_prompt and len(prefix) >= _SURELY_REPEATED)
        )
        if not repeats_prompt:
            return cells.with_context(cells.prompt_turns()), text_reply(a), text_reply(b)
        prompt = cells.prompt_turns() if cells.has_prompt else [{"role": "user", "content": prefix.strip()}]
        a, b = a.removeprefix(prefix).lstrip(), b.removeprefix(prefix).lstrip()
        return cells.with_context(prompt), text_reply(a), text_reply(b)

    def labelled(self, cells: Cells) -> list[Values]:
        row = _pair(*self._sides(cells, "chosen", "rejected"))
        for name in ("chosen_score", "rejected_score"):
            if (score := cells.optional(name)) is not None:
                row[name] = score_of(score, name)
        return [row]

    def voted(self, cells: Cells) -> list[Values]:
        mapped = self._choices.mapping.keys() & {"label", "votes"}
        columns = [] if mapped else [name for name in cells.values if VOTE.fullmatch(name)]
        if columns:
            votes = [cells.values[name] for name in columns]
        elif "votes" in cells and "label" not in mapped:
            votes = cells.optional("votes") or []
            votes = re.findall(r"[^][,;|\s'\"]+", votes) if isinstance(votes, str) else votes
            votes = votes if isinstance(votes, list) else [votes]
        elif "label" in cells:
            votes = [cells["label"]]
        else:
            columns = list(ONE_HOT)
            votes = [side for name, side in ONE_HOT.items() if score_of(cells.values[name], name)]
        cells.used |= dict.fromkeys(columns, "votes")
        side, won, lost = self.votes.winner(votes, (cells.fields["response_a"], cells.fields["response_b"]))
        prompt, *replies = self._sides(cells, "response_a", "response_b")
        counts = {"chosen_votes": won, "rejected_votes": lost} if len(votes) > 1 else {}
        return [_pair(prompt, replies[side], replies[1 - side]) | counts]

    def rated_together(self, cells: Cells) -> list[Values]:
        entries = structured(cells.optional("responses"), "responses")
        ratings = structured(cells.optional("scores"), "scores")
        if isinstance(entries, list) and ratings is None and all(isinstance(entry, dict) for entry in entries):
            inner = [Cells(entry, self._choices) for entry in entries]
            entries = [one["response"] for one in inner]
            ratings = [one["score"] for one in inner]
        if not isinstance(entries, list) or not isinstance(ratings, list) or len(entries) != len(ratings):
            raise Unusable("responses and scores are not lists of one length")
        question = cells.prompt_turns()
        prompt = cells.with_context(question)
        replies = [reply_to(question, entry, "response") for entry in entries]
        scores = [score_of(rating, "score") for rating in ratings]
        pairs = [
            _pair(prompt, replies[a], replies[b]) | {"chosen_score": scores[a], "rejected_score": scores[b]}
            for a, b in rated_pairs(scores, self._choices.min_gap)
            if replies[a] != replies[b]
        ]
        if not pairs:
            raise Unusable(TIE)
        return pairs

    def rated_alone(self, cells: Cells) -> list[Values]:
        question = cells.prompt_turns()
        reply = reply_to(question, cells["response"], "response")
        score = score_of(cells["score"], "score")
        return [{"prompt": cells.with_context(question), "response": reply, "score": score}]


def _conversation_sides(cells: Cells, a: Turns, b: Turns) -> tuple[Turns, Turns, Turns]:
    """Splits two whole conversations at the first turn in which they differ."""
    differing = (index for index, (one, other) in enumerate(zip(a, b, strict=False)) if one != other)
    shared = next(differing, min(len(a), len(b)) - 1)
    if a[shared]["role"] != "assistant" or b[shared]["role"] != "assistant":
        raise Unusable("the two responses have different prompts")
    prompt = a[:shared]
    # A prompt column beside them often has just one turn of the history, so only its system prompt is used.
    if not is_plain(cells["prompt"]):
        first_turn = turns_of(cells["prompt"], "prompt", "user")[0]
        if first_turn["role"] == "system" and a[0]["role"] != "system":
            prompt = [first_turn, *prompt]
    cells.discard("messages")
    return cells.with_context(prompt), checked_reply(a[shared:]), checked_reply(b[shared:])


def _is_plain_text(cell: object) -> bool:
    return isinstance(cell, str) and is_plain(cell)


def _both_start_with(prefix: object, a: str, b: str) -> bool:
    return isinstance(prefix, str) and bool(prefix) and a.startswith(prefix) and b.startswith(prefix)


def _shared_words(a: str, b: str) -> str:
    """The common prefix, without its last word, which may be partial."""
    return re.sub(r"\S*\Z", "", os.path.commonprefix([a, b])[:10_000])  # noqa: RUF071 (text, not paths)


def _pair(prompt: Turns, chosen: Turns, rejected: Turns) -> Values:
    if chosen == rejected:
        raise Unusable(IDENTICAL)
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
