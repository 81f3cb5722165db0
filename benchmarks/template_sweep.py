"""What SFT trains on under each of the real chat templates in TRL's wheel, against transformers' own prompts.

Each template gets a stand-in tokenizer that has its tags as tokens. It exits with 1 if a case is silently wrong.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.examples import Kept, sft_example
from dsrlhf.errors import InputError

TEMPLATES = Path(__file__).parents[1] / ".peers/trl-1.20.0/trl/chat_templates"
RIGHT, REFUSED, WRONG = "trains rightly", "refused", "silently wrong"
Message = dict[str, Any]

# What the families' generation_config.json files stop at.
_STOPS = (
    "<|im_end|> <|eot_id|> <end_of_turn> <turn|> <|tool_response> <|END_OF_TURN_TOKEN|> <|return|> <|call|>".split()
)
_STOPS += "<\uff5cend\u2581of\u2581sentence\uff5c> <|eot|> </assistant> <|content_model_end_sampling|>".split()
_STOPS += ["<end_of_utterance>"]
FOR_IMAGES = ("idefics2", "idefics3", "llava_next", "smolvlm")
_FAMILY_STOPS = {"glm": ["<|user|>", "<|observation|>"], "phi": ["<|end|>"]}
_TAG = re.compile(r"<\|[^<>\s]{1,30}>|<[^<>\s]{1,30}\|>|<\uff5c[^<>]{1,30}\uff5c>|</?[a-z_]{3,20}>|\[/?[A-Z_]{3,20}\]")


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _reply(text: str | None, **more: Any) -> Message:
    return {"role": "assistant", "content": text, **more}


def _tool_turns(number: int, port: str, result: str) -> list[Message]:
    call = {"name": "tide_table", "arguments": json.dumps({"port": port})}
    identifier = f"call0000{number}"
    return [
        _reply(None, tool_calls=[{"id": identifier, "type": "function", "function": call}]),
        {"role": "tool", "name": "tide_table", "tool_call_id": identifier, "content": result},
    ]


_PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}, "required": ["port"]}
_TOOLS = [{"type": "function", "function": {"name": "tide_table", "description": "Gives tides", "parameters": _PORT}}]
_FIRST, _SECOND = _user("What is 5 + 7?"), _user("And twice that?")
_ONE, _TWO = "It makes twelve.", "That is twenty-four."
_WHY_ONE, _WHY_TWO = "Count on from seven.", "Double each part."
_REASONED = [_FIRST, _reply(_ONE, reasoning_content=_WHY_ONE), _SECOND, _reply(_TWO, reasoning_content=_WHY_TWO)]
_INLINE = [_reply(f"<think>\n{why}\n</think>\n\n{text}") for why, text in ((_WHY_ONE, _ONE), (_WHY_TWO, _TWO))]
_TIDES = [_user("When is the tide in?"), *_tool_turns(1, "Dover", "high water 06:41"), _reply("Before seven.")]
_MORE_TIDES = [_user("And further west?"), *_tool_turns(2, "Falmouth", "low water 11:15"), _reply("Around five.")]
CASES: dict[str, dict[str, Any]] = {
    "one turn": {"messages": [_FIRST, _reply(_ONE)]},
    "several turns": {"messages": [_FIRST, _reply(_ONE), _SECOND, _reply(_TWO), _user("Thanks!"), _reply("Any time.")]},
    "a system turn": {"messages": [{"role": "system", "content": "Keep it short."}, _FIRST, _reply(_ONE)]},
    "inline reasoning": {"messages": [_FIRST, _INLINE[0], _SECOND, _INLINE[1]]},
    "reasoning_content": {"messages": _REASONED},
    "a tool call": {"messages": _TIDES, "tools": _TOOLS},
    "two rounds of calls": {"messages": _TIDES + _MORE_TIDES, "tools": _TOOLS},
    "thinking off": {
        "messages": [_FIRST, _reply(_ONE), _SECOND, _reply(_TWO)],
        "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
    },
    "thinking on": {"messages": _REASONED, "chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
}


class Outcome(NamedTuple):
    template: str
    case: str
    verdict: str
    detail: str = ""


def stand_in(file: Path) -> tuple[Any, list[int]]:
    """A tokenizer, and the ids at which its model would stop. Its merges can join a prompt's end to a reply's start."""
    source = file.read_text(encoding="utf-8")
    merges = [("\u010a", "\u010a"), ("\u0120", "I"), ("\u0120", "T"), ("I", "t")]  # a newline twice, " I", " T", "It"
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    family = [stop for start, stops in _FAMILY_STOPS.items() if file.name.startswith(start) for stop in stops]
    stops = [stop for stop in (*_STOPS, *family) if stop in source]
    tags = dict.fromkeys([*stops, *_TAG.findall(source)])
    backend.add_tokens(
        [AddedToken(tag, special=not re.search("think|tool_call", tag), normalized=False) for tag in tags]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )
    return tokenizer, tokenizer.convert_tokens_to_ids(["<eos>", *stops])


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The ways in which a user of transformers might pass tool calls."""
    for content in ("", None):
        for read in (json.loads, str):
            copy = json.loads(json.dumps(messages))
            for turn in (turn for turn in copy if "tool_calls" in turn):
                turn["content"] = content
                turn["tool_calls"][0]["function"]["arguments"] = read(turn["tool_calls"][0]["function"]["arguments"])
            yield copy


def _rendered_turns(tokenizer: Any, row: dict[str, Any]) -> list[tuple[str, str]] | None:
    """Each reply's generation prompt, and the chat up to that reply. None if transformers cannot render the row."""
    options = {"tools": row.get("tools"), "tokenize": False, **row.get("chat_template_kwargs", {})}
    usable = []
    for messages in _forms(row["messages"]):
        try:
            turns = [
                (
                    tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True, **options),
                    tokenizer.apply_chat_template(messages[: place + 1], **options),
                )
                for place, turn in enumerate(messages)
                if turn["role"] == "assistant"
            ]
        except Exception:  # a template may raise anything
            continue
        usable.append(turns)
    return max(usable, key=lambda turns: "Dover" in turns[0][1], default=None)


def _said(turn: Message) -> tuple[list[str], str]:
    """What a reply must have, and its reasoning."""
    reasoning, _, answer = (turn["content"] or "").rpartition("</think>")
    calls = [call["function"] for call in turn.get("tool_calls", [])]
    needed = [
        answer.strip(),
        *(text for call in calls for text in (call["name"], json.loads(call["arguments"])["port"])),
    ]
    return needed, turn.get("reasoning_content") or reasoning.removeprefix("<think>").strip()


def _trained_runs(kept: Kept) -> list[tuple[list[int], list[int]]]:
    """Each stretch of tokens that carry loss, after all the tokens before it."""
    runs = []
    for tokens in kept.sequences:
        ids, start = tokens.ids.tolist(), 0
        for carries_loss, members in groupby(tokens.loss_mask.tolist()):
            end = start + len(list(members))
            if carries_loss:
                runs.append((ids[:start], ids[start:end]))
            start = end
    return runs


def _judged(tokenizer: Any, stops: list[int], row: dict[str, Any], turns: list[tuple[str, str]], kept: Kept) -> str:
    """What is wrong, or else which text is left out, after `lacks`. Empty if neither."""
    replies = [turn for turn in row["messages"] if turn["role"] == "assistant"]
    context = [turn["content"] for turn in row["messages"] if turn["role"] != "assistant"]
    runs, lacking = _trained_runs(kept), ""
    if len(runs) != len(replies):
        return f"{len(runs)} trained stretches for {len(replies)} replies"
    for turn, (prompt, chat), (before, trained) in zip(replies, turns, runs, strict=True):
        text, (needed, reasoning) = tokenizer.decode(trained), _said(turn)
        # Tools that the template does not print are added to the prompt.
        lacks_tools = "tools" in row and "Gives tides" not in prompt
        if lacks_tools and "Gives tides" not in tokenizer.decode(before):
            return f"{text!r} does not follow its tools"
        if not lacks_tools and before != tokenizer.encode(prompt, add_special_tokens=False):
            return f"{text!r} does not follow its generation prompt"
        if trained[-1] not in stops or set(trained[:-1]) & set(stops):
            return f"sampling would not stop at the end of {text!r}"
        if any(piece in text for piece in context):
            return f"{text!r} has another role's text"
        if not all(piece in text for piece in needed):
            return f"{text!r} is not the whole reply"
        own = chat.removeprefix(prompt)
        is_models_own = chat.startswith(prompt) and reasoning in own
        if is_models_own and not own.startswith(tokenizer.decode(trained[:-1])):
            return f"{text!r} is not what the template prints, {own!r}"
        if reasoning not in text:
            lacking = "lacks reasoning"
    return lacking or ("" if all(piece in turns[-1][0] for piece in context) else "lacks a turn")


def sweep(file: Path) -> Iterator[Outcome]:
    """Of the cases that transformers can render."""
    tokenizer, stops = stand_in(file)
    for case, row in CASES.items():
        if (turns := _rendered_turns(tokenizer, row)) is None:
            continue
        try:
            kept = sft_example(row, ChatFormat(tokenizer, stops), limit=2**16, truncate=True)
        except InputError as error:
            yield Outcome(file.stem, case, REFUSED, str(error))
            continue
        assert isinstance(kept, Kept), kept
        problem = _judged(tokenizer, stops, row, turns, kept)
        yield Outcome(file.stem, case, WRONG if problem else RIGHT, problem)


def real_templates(folder: Path = TEMPLATES) -> list[Path]:
    """Without TRL's own variants, and the four for images that print no turn whose content is plain text."""
    files = sorted(file for file in folder.glob("*.jinja") if not file.stem.endswith("_training"))
    return [file for file in files if file.stem not in FOR_IMAGES]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--templates", type=Path, default=TEMPLATES, help="a folder of .jinja files")
    parser.add_argument("--verbose", action="store_true", help="list the refusals too")
    options = parser.parse_args()
    files = real_templates(options.templates)
    if not files:
        parser.error(f"there are no templates in {options.templates}. Fetch them with: make templates")
    outcomes = [outcome for file in files for outcome in sweep(file)]
    verdicts = (RIGHT, REFUSED, WRONG)
    print(f"| Case | {' | '.join(verdicts)} |\n{'| --- ' * 4}|")
    for case in (*CASES, "all"):
        counts = Counter(outcome.verdict for outcome in outcomes if case in (outcome.case, "all"))
        print(f"| {case} | {' | '.join(str(counts[verdict]) for verdict in verdicts)} |")
    for outcome in outcomes:
        if outcome.verdict == WRONG or (options.verbose and outcome.verdict == REFUSED):
            print(*outcome, sep=": ")
    share = counts[RIGHT] / len(outcomes)
    print(f"{len(files)} templates, {len(outcomes)} cases that transformers renders: {share:.1%} train rightly")
    return 1 if counts[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
