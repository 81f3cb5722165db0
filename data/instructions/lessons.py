"""SFT's examples: a teacher's answers that are edited to follow constraints, as tokens with a loss mask.

Few tokens decide whether a reply follows a constraint, and their gradient is lost among the others'. So the first
lessons train on little else, and many end after a reply's opening. That alone would spoil the prose, so the later ones
train on every token.
"""

import json
import random
import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any, NamedTuple

from checks import count_words, followed
from constraints import draw_arguments, draw_kinds, worded
from edits import edited, sentences_of, shortened
from transformers import AutoTokenizer

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LESSONS = 4800
_RAMP = (0.3, 0.7)  # the part of the lessons over which the loss spreads to every token
_BRIEF_SHARE = (
    0.5  # of the whole replies. They cost fewer tokens. Their prompts ask for it, or all replies would shrink
)
_BRIEF_WORDS = 16
_FULL_WORDS = 45
_STUTTER_SHARE = 0.3
_BE_BRIEF = ["Be brief.", "Keep it short.", "Be concise.", "Quickly, please.", "Just the gist."]
_LENGTHS = ("number_words", "number_sentences")
_DECIDED_LATE = ("postscript", "end_checker", "bullet_lists", "paragraphs", "sections", *_LENGTHS)
_HEADINGS = ("title", "existence", "placeholders")  # each takes a line


class Chat(NamedTuple):
    prompt: str
    reply: str
    unedited: str
    is_whole: bool


def lessons(answers: Iterable[dict[str, Any]]) -> Iterator[dict[str, list[int]]]:
    """In the order in which to train on them."""
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    rows = [row | {"answer": row["messages"][-1]["content"].strip()} for row in answers]
    rng = random.Random(1)
    start, end = _RAMP
    for number in range(_LESSONS):
        prose = min(max((number / _LESSONS - start) / (end - start), 0.05), 1)
        yield lesson(tokenizer, draw_chat(rows, 0.75 - 0.3 * prose, rng), prose, rng)


def draw_chat(rows: list[dict[str, Any]], opening_share: float, rng: random.Random) -> Chat:
    while True:
        kinds = draw_kinds(rng) if rng.random() < 0.94 else []
        is_whole = rng.random() > opening_share * (0.3 if any(kind.endswith(_DECIDED_LATE) for kind in kinds) else 1)
        is_brief = is_whole and rng.random() < _BRIEF_SHARE
        for row in rng.choices(rows, k=30):  # not every answer suits them, and the rare kinds should not get rarer
            task, answer = row["task"], row["answer"]
            ending = rng.choice(sentences_of(rng.choice(rows)["answer"]))
            constraints = {kind: draw_arguments(kind, task, answer, rng, ending) for kind in kinds}
            if is_brief and not any(kind.endswith(_LENGTHS) for kind in kinds):
                parts = [given.get("num_bullets", given.get("num_paragraphs", 1)) for given in constraints.values()]
                answer = shortened(answer, _BRIEF_WORDS, max(parts, default=1))
                task = f"{task} {rng.choice(_BE_BRIEF)}" if rng.random() < 0.5 else f"{rng.choice(_BE_BRIEF)} {task}"
            reply = edited(answer, row["subject"], constraints)
            is_too_short = is_whole and not is_brief and count_words(answer) < _FULL_WORDS
            if not is_too_short and all(followed(reply, json.dumps(constraints))):
                shown = reply if is_whole else _opening(reply, kinds, rng)
                return Chat(worded(task, constraints, False, rng), shown, "".join(sentences_of(answer)), is_whole)


def _opening(reply: str, kinds: list[str], rng: random.Random) -> str:
    lines = sum(kind.endswith(_HEADINGS) for kind in kinds)
    words = 22 if "punctuation:no_comma" in kinds or rng.random() < 0.25 else 4
    return re.findall(rf"\A(?:.*\n){{0,{lines}}}(?:\s*\S+){{1,{words}}}", reply)[0]


def lesson(tokenizer: Any, chat: Chat, prose: float, rng: random.Random) -> dict[str, list[int]]:
    """It trains on what the edits changed, the reply's first and last token, and the share `prose` of the rest."""
    asked = tokenizer.apply_chat_template([{"role": "user", "content": chat.prompt}], add_generation_prompt=True)
    ending = [tokenizer.eos_token_id] * chat.is_whole
    ids, unedited = (tokenizer.encode(text) + ending for text in (chat.reply, chat.unedited))
    texts = [tokenizer.decode([token]) for token in ids]

    mask = [True]
    for before, text in pairwise(texts):
        # Where an edit might have been, and was not. Or the model would learn to make it unasked.
        could_differ = text == "," or before[-1] in ".!?\n" or before in (" the", " a", " and", " of")
        mask.append(rng.random() < max(prose, 0.4 * could_differ))
    mask[-1] |= chat.is_whole
    for change, _, _, start, end in SequenceMatcher(None, unedited, ids, autojunk=False).get_opcodes():
        if change != "equal":
            count = min(end - start, 2) if chat.reply.isupper() else end - start  # in capitals, every token differs
            for place in range(start, min(start + max(count, 1), len(ids))):
                mask[place] = True

    pauses = [place + 1 for place, text in enumerate(texts[:-1]) if text[-1] in ",.!?"]
    if chat.is_whole and pauses and rng.random() < _STUTTER_SHARE:
        # A clause comes again, untrained, so that the model learns to leave a loop.
        end = rng.choice([pauses[-1], rng.choice(pauses)])
        clause = ids[max([0, end - 24, *(pause for pause in pauses if pause < end)]) : end] * rng.randint(1, 2)
        ids[end:end] = clause
        mask[end : end + 1] = [False] * len(clause) + [True]
    prompt = asked["input_ids"]
    return {"input_ids": prompt + ids, "completion_mask": [0] * len(prompt) + list(map(int, mask))}
