"""`reward.rule=verl`: the scores that verl 0.9.1 gives on its data sources, with their oddities.

They compare spellings where ours compare values, so `#### 18.` is wrong for 18.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from dsrlhf.errors import InputError
from dsrlhf.rewards.math_spelling import math_spelling, without
from dsrlhf.rewards.verl_numina import numina_score

Scorer = Callable[[str, Any], float]  # of a response and the ground truth

_TAIL = 300  # characters at a response's end, where GSM8K's and DAPO's answers are looked for
_BOX_TAIL = 100  # the same for a box, where DAPO finds no `Answer:`
_NO_ANSWER = "[INVALID]"
_MATH_SOURCES = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_NUMINA_SOURCE = re.compile("numina_(aops_forum|synthetic_math|amc_aime|synthetic_amc|cn_k12|olympiads)")
_SEARCH_SOURCE = re.compile("searchR1_(nq|triviaqa|popqa|hotpotqa|2wikimultihopqa|musique|bamboogle)")
_MOST_ANSWER_TAGS = 10  # with more, a right answer to a search earns a quarter
# The order matters, as one removal can spell or spoil the next.
_DAPO_UNITS = """square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents
degrees cm gm pounds meters meals edges students childrentickets multiples""".split()
_DAPO_MARKUP = [
    *(f"\\text{{{inside}}}{power}" for inside, power in (("s", ""), (".", ""), ("\ns", ""), ("", "^2"), ("", "^3"))),
    *("\\text{\n}", "\\text{}", r"\mathrm{th}", r"^\circ", r"^{\circ}", r"\;", r",\!", "{,}", '"', r"\dots"),
]


def scorer_for(source: str, truth: Any, label: str) -> Scorer:
    """Refuses a row on which verl would raise, or would find no response right."""
    scorer = _scorer_of(source)
    if scorer is None:
        prefix = label.partition(".rule")[0]
        raise InputError(
            f"{label} has no score for the data_source {source!r:.80}. Name a reward function (in verl's keys, "
            f"custom_reward_function.path), or one of dsrlhf's rules, as in {prefix}.sources=[{source:.80}=math]."
        )
    if scorer is _search:
        if not (isinstance(truth, dict) and isinstance(truth.get("target"), str | list)):
            raise InputError(f"{label} needs `reward_model.ground_truth.target` for {source}, not {truth!r:.60}.")
    elif not isinstance(truth, str | int | float if scorer is numina_score else str):
        raise InputError(f"{label} needs text in `reward_model.ground_truth` for {source}, not {truth!r:.60}.")
    return scorer


def accuracy(scorer: Scorer, score: float) -> float:
    """What verl reports as `acc`."""
    return float(score > 0) if scorer is _dapo else score


def _scorer_of(source: str) -> Scorer | None:
    if source == "openai/gsm8k":
        return _gsm8k
    if source in _MATH_SOURCES:
        return _math
    if source in ("math", "math_dapo", "math_dapo_reasoning") or source.startswith("aime"):
        return _dapo
    if _NUMINA_SOURCE.fullmatch(source):
        return numina_score
    return _search if _SEARCH_SOURCE.fullmatch(source) else None


def _gsm8k(response: str, truth: str) -> float:
    marked = re.findall(r"#### (-?[0-9.,]+)", response[-_TAIL:])
    return float(bool(marked) and marked[-1].replace(",", "") == truth)


def _math(response: str, truth: str) -> float:
    if "\\boxed " in response:
        answer: str | None = response.rpartition("\\boxed ")[2].partition("$")[0]
    else:
        answer = _group_after_last("\\boxed", response)
    if answer is None:
        return 0.0
    spellings = math_spelling(answer), math_spelling(truth)
    return float(answer == truth if None in spellings else spellings[0] == spellings[1])


def _dapo(response: str, truth: str) -> float:
    tail = response[-_TAIL:]
    stated = re.findall(r"answer\s*:\s*([^\n]+)", tail, re.IGNORECASE)
    answer = _dapo_spelling(stated[-1]) if stated else _NO_ANSWER
    is_right = answer == _dapo_spelling(truth)
    if answer == _NO_ANSWER and (start := tail[-_BOX_TAIL:].rfind("\\boxed{")) >= 0:
        boxed = _leading_group(tail[-_BOX_TAIL:][start + len("\\boxed") :])
        is_right = is_right if boxed is None else boxed == truth
    return 1.0 if is_right else -1.0


def _search(response: str, truth: dict[str, Any]) -> float:
    answers = re.findall("<answer>(.*?)</answer>", response, re.DOTALL)
    targets = [truth["target"]] if isinstance(truth["target"], str) else truth["target"]
    if not answers or _search_words(answers[-1]) not in map(_search_words, targets):
        return 0.0
    return 0.25 if max(response.count("<answer>"), response.count("</answer>")) > _MOST_ANSWER_TAGS else 1.0


def _search_words(text: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", without(text.lower(), string.punctuation)).split()


def _group_after_last(command: str, text: str) -> str | None:
    return _leading_group(text.rpartition(command)[2]) if command in text else None


def _leading_group(text: str) -> str | None:
    """What is between the brace that opens the text and its partner."""
    if not text.startswith("{"):
        return None
    depth = 0
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[1 : brace.start()]
    return None


def _dapo_spelling(text: str) -> str:
    text = without(text.rpartition("=")[2], ("an ", "a ")).replace(".$", "$")
    text = without(text, (r"\$", "\\ ", " ")).replace("mbox", "text")
    text = text.replace(r",\text{and}", ",").replace(r"\text{and}", ",").replace(r"\text{m}", r"\text{}")
    text = re.sub(r".*?\$(.*?)\$.*", r"$\1$", without(text, [*_DAPO_UNITS, *_DAPO_MARKUP]))
    for command, inside in (("text", ".*?"), ("textbf", ".*?"), ("overline", ".*?"), ("boxed", ".*")):
        text = re.sub(rf"\\{command}\{{({inside})\}}", r"\1", text)
    text = re.sub("frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub("sqrt([^{])", r"sqrt{\1}", text).replace("$", "")
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()
