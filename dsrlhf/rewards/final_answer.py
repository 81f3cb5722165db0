"""Extracts a response's final answer, after its thinking, for every rule. Time is linear in the response."""

import re
from typing import NamedTuple

from dsrlhf.data import thinking
from dsrlhf.rewards.reward import Sample

_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"(?<!#)#{4,}+(?=\s*+([^\n#][^\n]{0,2000}))")
_NUMBERED_TITLE = re.compile(r"\d+(?:\.\d+)*[.):]\s+\**[^\W\d]")
_TITLE = re.compile(r"[^\w\\$]*(?:[^\W\d]{3}|[\d.]+\s+[A-Z][a-z])")
_STATED = re.compile(
    r"^[ *_]{0,9}(?:final )?answer[ *_]{0,9}:[ *_]{0,9}+(\S[^\n]{0,2000})", re.IGNORECASE | re.MULTILINE
)
_VALUE = re.compile(r"\$[^$]+\$|\\\([^)]+\\\)|[\d\\]\S*")  # a formula or a number
_WORD = re.compile(r"(?<![\\\w{])[^\W\d]{3,}")
_TEXT = re.compile(r"\S")
_WRAPPERS = [(symbol, symbol) for symbol in ("**", "__", "*", "`", "$$", "$")]
_WRAPPERS += [("\\(", "\\)"), ("\\[", "\\]"), ("\\text{", "}"), ("\\textbf{", "}"), ("\\mathbf{", "}")]


class Answer(NamedTuple):
    text: str
    is_marked: bool  # by <answer>, \boxed{} or ####; otherwise `text` is all that follows the thinking


def after_thinking(sample: Sample) -> str:
    """Empty if the thinking never ends, whether the response or its prompt began it."""
    whole = _reply_start(sample) + sample.response
    return "" if thinking.is_still_thinking(whole) else thinking.split_thinking(whole)[1]


def answer_of(sample: Sample, may_be_stated: bool = False) -> Answer:
    """With `may_be_stated`, a line that starts with "Answer:" marks one too."""
    reply = after_thinking(sample)
    if (marked := marked_answer(reply, may_be_stated)) is not None:
        return Answer(marked, is_marked=True)
    sampled = reply[max(len(reply) - len(sample.response), 0) :]  # without the prompt's prefill
    return Answer(unwrapped(sampled), is_marked=False)


def _reply_start(sample: Sample) -> str:
    last_turn = sample.prompt.messages[-1]["content"]
    return sample.reply_start or sample.prompt.reply_start or thinking.opening_tag_at_end(last_turn)


def marked_answer(text: str, may_be_stated: bool = False) -> str | None:
    """The last of those in <answer> tags, in \\boxed{} or after ####."""
    found = [answer for answer in (_last_tagged(text), _last_boxed(text), _last_after_hashes(text)) if answer]
    if may_be_stated:
        found += [(line.start(), line[1]) for line in _STATED.finditer(text) if _states_one_answer(line[1])]
    if not found:
        return None
    _, last = max(found)  # by position
    return unwrapped(last)


def _states_one_answer(line: str) -> bool:
    """Not "see above", the opening of a formula, or a sentence with several values such as "34 of the 50 pupils"."""
    values = len(_VALUE.findall(line))
    if len(line.split()) == 1:
        return any(map(str.isalnum, line))
    return values == 1 or (values > 1 and len(_WORD.findall(line)) < 2)


def unwrapped(answer: str) -> str:
    """Strips Markdown emphasis and LaTeX delimiters that enclose the whole answer."""
    answer = answer.strip()
    for opening, closing in _WRAPPERS * 2:  # twice, as they nest in any order
        bare = answer.removesuffix(".")
        inner = bare[len(opening) : -len(closing)]
        if bare.startswith(opening) and bare.endswith(closing) and inner and closing not in inner:
            answer = inner.strip()
    return answer


def _last_tagged(text: str) -> tuple[int, str] | None:
    """Where it starts, and the answer."""
    end = text.rfind("</answer>")
    if end < 0:
        return None
    before, _, answer = text[:end].rpartition("<answer>")
    return len(before), answer


def _last_boxed(text: str) -> tuple[int, str] | None:
    opened: list[re.Match[str]] = []
    last: tuple[int, int] | None = None
    for brace in _BRACES.finditer(text):
        if brace[0] == "}" and opened:
            start = opened.pop()
            if start[0] != "{" and (last is None or start.end() > last[0]):
                last = (start.end(), brace.start())
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)
    return (last[0], text[last[0] : last[1]]) if last else None


def _last_after_hashes(text: str) -> tuple[int, str] | None:
    last = None
    for hashes in _HASHES.finditer(text):
        if not _is_heading(text, hashes):
            last = hashes
    if last is None:
        return None
    answer = last[1].partition("####")[0]
    return last.start(), answer.replace("**", "") if answer.count("**") == 1 else answer  # as in **#### 41**


def _is_heading(text: str, hashes: re.Match[str]) -> bool:
    """A Markdown heading starts a line, and is a numbered title, or a title with text below it."""
    line = hashes[1].strip().strip("*_")
    starts_line = text[hashes.start() - 1 : hashes.start()] in ("", "\n")
    is_alone_on_line = "\n" in text[hashes.end() : hashes.start(1)]
    if not starts_line or is_alone_on_line:
        return False
    if _NUMBERED_TITLE.match(line) and not line.endswith((".", "!")):
        return True
    has_text_below = bool(_TEXT.search(text, hashes.end(1)))
    return has_text_below and bool(_TITLE.match(line) or _NUMBERED_TITLE.match(line))
