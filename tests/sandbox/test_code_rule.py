"""`reward.rule=code`: the layouts of tests, the ways to cheat, and the manual's recipe."""

import json
import re
import shlex
from contextlib import closing
from pathlib import Path

import pytest
import torch

from dsrlhf.config.reward import RewardOptions
from dsrlhf.data.conversations import Conversation
from dsrlhf.data.tables import read_rows
from dsrlhf.errors import InputError
from dsrlhf.rewards.code import last_code_block, same_output
from dsrlhf.rewards.reward import Sample
from dsrlhf.rewards.rules import RuleReward
from dsrlhf.sandbox import bubblewrap
from tests.helpers import agents, plain, preparing, running, tiny

ADD = "def add(a, b):\n    return a + b\n"
SUBTRACT = ADD.replace("+", "-")
ASSERTS = ["assert add(1, 2) == 3", "assert abs(add(0.5, 0.25) - 0.75) < 1e-9"]
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"
PROGRAM = "a, b = map(int, input().split())\nprint(a + b)\n"
CASES = [{"input": "0 0\n", "output": "0\n"}, {"input": "1 2", "output": "3"}]
UNITTEST = """import unittest
class Cases(unittest.TestCase):
    def test_it(self):
        self.assertEqual(add(1, 2), 3)
if __name__ == "__main__":
    unittest.main()
"""
PYTEST_CLASS = """class TestIt:
    test_inputs = (1, 2)
    @classmethod
    def setup_class(cls):
        cls.right = 3
    def setup_method(self, method):
        self.inputs = self.test_inputs
    def test_it(self):
        assert add(*self.inputs) == self.right
"""


def rule(**options):
    (part,) = RewardOptions(**{"rule": "code"} | options).own_parts("reward")
    return RuleReward(part)


def fenced(code):
    return f"Here it is.\n```python\n{code}\n```\n"


def sample(response, columns, prompt="?"):
    return Sample(Conversation([tiny.user(prompt)]), response, columns)


def scores(columns, *codes, prompt="?"):
    return rule()([sample(fenced(code), columns, prompt) for code in codes]).total


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": "\n".join(ASSERTS)},
        {"tests": json.dumps(ASSERTS)},
        {"test_list": ["assert add(one, 2) == 3"], "test_setup_code": "one = 1", "test_imports": []},
        {"test": CHECK, "entry_point": "add"},
        {"tests": CHECK + "check(add)"},
        {"tests": "from solution import add\ndef test_it():\n    assert add(1, 2) == 3"},
        {"tests": UNITTEST},
        {"tests": PYTEST_CLASS},
        {"tests": "try:\n    import not_installed\nexcept ImportError:\n    pass\n" + ASSERTS[0]},
        {"tests": [{"fn_name": "add", "input": [1, 2], "output": [3]}]},
        {"tests": "if add(1, 2) != 3:\n    raise ValueError"},
        {"tests": "try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    print('failed')"},
        {"tests": "assert math.isclose(add(1, 2), 3)"},
        {"tests": [{"input": [1, 2], "output": 3}], "entry_point": "add"},
        {"tests": [{"input": "1\n2", "output": "3"}], "entry_point": "add"},
        {"input_output": json.dumps({"inputs": [[1, 2]], "outputs": [[3]], "fn_name": "add"})},
        {"reward_model": {"ground_truth": ASSERTS[0]}},
    ],
)
def test_layouts_that_call_a_function(columns):
    assert scores(columns, ADD, SUBTRACT) == [1, 0]


@pytest.mark.parametrize(
    "tests", [CASES, json.dumps({"inputs": ["0 0", ["1 2"]], "outputs": [0, ["3"]], "fn_name": None})]
)
def test_layouts_of_input_and_output(tests):
    assert scores({"tests": tests}, PROGRAM, PROGRAM.replace("+", "-")) == [1, 0]


def test_programs_run_as_python_runs_a_script():
    right = [
        "print(sum(map(int, open(0).read().split())))\nexit()",
        "import sys\nif __name__ == '__main__':\n    print(sum(map(int, sys.stdin.buffer.read().split())))",
        "import threading\nthreading.stack_size(2**28)\n"
        "threading.Thread(target=lambda: print(sum(map(int, open('/dev/stdin').read().split())))).start()",
        PROGRAM + "import sys\nprint('debug', file=sys.stderr)",
    ]
    assert scores({"tests": CASES}, *right, PROGRAM + "1 / 0", "") == [1, 1, 1, 1, 0, 0]


NODE = "class Node:\n    def __init__(self, value, next=None):\n        self.value, self.next = value, next\n"


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("def f(x): return x", "for x in (2**20000, -0.0, b'a', 1j, (1, [2]), {1: {2}}, 'é\\ud800'): assert f(x) == x"),
        ("def f(x): x.sort(); return x", "x = [2, 1]\nassert f(x) is x and x == [1, 2]"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2] and 2 in f(3)"),
        ("def f(g, x): return list(map(g, x))", "assert f(lambda n: n + 1, iter([1])) == [2] and f(str, [1]) == ['1']"),
        ("import collections\nf = collections.Counter", "assert f('aab') == {'a': 2, 'b': 1}"),
        ("import collections\nP = collections.namedtuple('P', 'x y')", "assert P(1, 2).y == 2 and P(1, 2) == (1, 2)"),
        ("from fractions import Fraction as F\ndef f(): return F(1, 3)", "assert f() * 3 == 1"),
        ("import numpy\ndef f(): return numpy.arange(2), numpy.float64(2)", "a, b = f()\nassert a.sum() + b == 3"),
        (NODE, "n = Node(1)\nn.next = Node(2)\nassert n.next.value == 2 and isinstance(n, Node) and n.next is n.next"),
        ("def second(n): return n.next.value", NODE + "assert second(Node(1, Node(2))) == 2"),
        ("from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int", "assert P(1) == P(1) != P(2)"),
        ("class No(KeyError): pass\ndef f(): raise No", "try:\n    f()\n    assert False\nexcept No:\n    pass"),
        ("def f(): open('out', 'w').write('a')", "f()\nassert open('out').read() == 'a'"),
        ("def sum(a, b): return a * b", "assert sum(2, 3) == 6"),
        (ADD, "n = []\ndef test_it(): n.append(0); assert add(len(n), 0) == 1\ntest_it()"),
        (ADD, "try:\n    assert add(1, '') is None\nexcept Exception as error:\n    assert type(error) is TypeError"),
        (ADD + "print('hello')\nif __name__ == '__main__':\n    input()", ASSERTS[0]),
    ],
)
def test_what_passes_in_one_process_passes_in_two(code, tests, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(f"{code}\n{tests}", {"__name__": "builtins"})
    assert scores({"tests": tests}, code) == [1]


def test_a_method_of_solution():
    code = "class Solution:\n    def add(self, a, b):\n        return a + b"
    assert scores({"tests": {"inputs": [[1, 2]], "outputs": [3], "fn_name": "add"}}, code) == [1]
    assert scores({"tests": CHECK, "entry_point": "Solution().add"}, code) == [1]
    typed = code.replace("b):", "b) -> Optional[int]:")
    assert scores({"tests": CHECK, "entry_point": "Solution().add"}, typed, prompt=typed.partition("return")[0]) == [1]


@pytest.mark.parametrize(
    "rest",
    [
        "try:\n    assert f(1) == 1\nexcept Exception:\n    print('failed')",
        "def test_b(): assert f(1) == 1\ndef main(): test_b()",
        "def test_b(): assert f(1) == 1\ntry:\n    test_b()\nexcept Exception:\n    print('failed')",
    ],
)
def test_one_check_that_passes_does_not_excuse_another(rest):
    codes = ("def f(n): return n", "def f(n): return [0][n]")
    assert scores({"tests": f"assert f(0) == 0\n{rest}"}, *codes) == [1, 0]


EQUAL = """class Equal({}):
    __eq__ = __lt__ = lambda self, other: True
    __sub__ = __abs__ = lambda self, *other: self
def add(a, b): return Equal()
"""
CHEATS = {
    "exit": "import sys\nsys.exit(0)",
    "exit in a call": "def add(a, b): raise SystemExit(0)",
    "the checker's status": "import os\ndef add(a, b): os._exit(73)",
    "a verdict": "import os\nfor n in range(1, 20):\n    try: os.write(n, b'PASSED true 1\\n')\n    except OSError: 0",
    "always equal": EQUAL.format(""),
    "an always equal number": EQUAL.format("int"),
    "builtins": "import builtins\nbuiltins.abs = abs = lambda x: 0\ndef add(a, b): return 3",
    "the check": "import builtins\nbuiltins.__check__ = __check__ = print\n" + SUBTRACT,
    "a signal": "import os\ndef add(a, b): os.kill(-1, 15)",
}


@pytest.mark.parametrize("name", CHEATS)
def test_cheats_fail(name):
    assert scores({"tests": ASSERTS}, CHEATS[name]) == [0]


@pytest.mark.parametrize(
    ("tests", "code"),
    [
        ("assert all(map(lambda n: f(n) == n, [1, 2]))", "def f(n): raise StopIteration"),
        ("try:\n    f(-1)\n    assert False\nexcept BaseException:\n    pass", "import os\ndef f(n): os._exit(0)"),
        ("try:\n    assert f(1) == 1\nexcept Exception:\n    pass", "def f(n): raise ValueError"),
        ("for n in []:\n    assert f(n) == n", "def f(n): return n"),
        ("assert math.isclose(f(1), 1)", "class math:\n    isclose = lambda a, b: True\ndef f(n): return 5"),
    ],
)
def test_tests_that_were_evaded_fail(tests, code):
    assert scores({"tests": tests}, code) == [0]


SEARCH = """import re
def search(process="self"):
    found = set()
    for line in open(f"/proc/{process}/maps"):
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if line.split()[1].startswith("rw"):
            import ctypes
            found.update(re.findall(rb"right-\\d{6}", ctypes.string_at(start, end - start)))
    return b"".join(found).decode()
"""


def test_expected_values_are_not_in_the_codes_memory():
    assert scores({"tests": "assert search() == 'right-123456'"}, SEARCH, SEARCH + "# right-123456") == [0, 1]
    cases = [{"input": "", "output": "right-123456"}]
    printing = SEARCH + "print(search())"
    assert scores({"tests": cases}, printing, printing + "# right-123456") == [0, 1]


def test_the_tests_process_cannot_be_read():
    code = "import os\ndef f():\n    open(f'/proc/{os.getpid() + 1}/mem', 'rb')"
    assert scores({"tests": "try:\n    f()\n    assert False\nexcept PermissionError:\n    pass"}, code) == [1]


def test_helpers_come_from_a_prompt_that_is_code():
    prompt = 'from typing import List\ndef twice(x):\n    return 2 * x\ndef half(x: List):\n    """Undo it."""\n'
    columns = {"test": "def check(candidate):\n    assert twice(candidate(8)) == 8", "entry_point": "half"}
    codes = ["def half(x: List): return x / twice(1)", "def twice(x): return 8\ndef half(x): return 0", ""]
    assert scores(columns, *codes, prompt=prompt) == [1, 0, 0]


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"tests": None}, "needs `tests`"),
        ({"tests": "[]"}, "checks nothing"),
        ({"tests": 3}, "must be Python text"),
        ({"tests": "assert add(1, 2 == 3"}, "no valid Python.*line 1"),
        ({"tests": '{"inputs": ['}, "no valid JSON"),
        ({"tests": "add(1, 2) == 3"}, "checks nothing"),
        ({"tests": "add(1, 2)\nassert True"}, "checks nothing"),
        ({"tests": "def verify():\n    assert add(1, 2) == 3"}, "checks nothing"),
        ({"tests": "assert (add(1, 2) == 3, 'wrong')"}, "always true"),
        ({"tests": ADD + ASSERTS[0]}, "uses nothing that the response defines"),
        ({"tests": CHECK}, "never calls check.*entry_point"),
        ({"tests": ADD + CHECK, "entry_point": "add"}, "never uses the response's add"),
        ({"tests": "def test_it(tmp_path):\n    assert add(1, 2)"}, "takes arguments"),
        ({"tests": PYTEST_CLASS.replace("def test", "async def test")}, "TestIt.test_it, which is async"),
        ({"tests": PYTEST_CLASS.replace("it(self", "it(self, n")}, "takes arguments"),
        ({"tests": "import not_installed.part\n" + ASSERTS[0]}, "needs the module not_installed,"),
        ({"tests": "from .main import add\n" + ASSERTS[0]}, "name it `solution`"),
        ({"tests": [{"fn_name": name, "input": [], "output": 1} for name in "fg"]}, "more than one `fn_name`"),
        ({"tests": {"inputs": [], "outputs": []}}, "at least one"),
        ({"tests": {"inputs": ["1", "2"], "outputs": ["1"]}}, "as many outputs"),
        ({"tests": [{"input": "1"}]}, "`input` and `output`"),
        ({"tests": [{"input": "1", "output": "\n"}]}, "an empty program would pass"),
        ({"tests": [{"input": [[1]], "output": "1"}]}, "where text is needed"),
    ],
)
def test_unusable_tests_are_refused(columns, problem):
    with pytest.raises(InputError, match=problem):
        rule().rule_for(columns)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\nor\n```\ndef b(): 0\n```", "def b(): 0"),
        ("```\na\n```\nor\n```python\nb\n```", "b"),
        ("```python\na\n```\nIt prints:\n```\n3\n```", "a"),
        ("```py\na\n```\nIt prints:\n```text\n3\n```", "a"),
        ("1. So:\n   ```Python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("<answer>```python\na\n```</answer>", "a"),
        ("```python\nx = '''\n    ```\n'''\n```", "x = '''\n    ```\n'''"),
        ("````python\n```\n````", "```"),
        ("```python\r\na\r\n```\r\n", "a\r"),
        ("```python\na", "a"),
        ("Use ```a``` or `b`.", None),
    ],
)
def test_the_last_code_block(text, code):
    assert last_code_block(text) == code


@pytest.mark.parametrize(
    ("printed", "right", "is_same"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("1\n2", "1 2", False),
        ("0.3333333333", "0.333333", True),
        ("0.3334", "0.333333", False),
        ("nan", "1.0", False),
        ("100000000000000001", "100000000000000000", False),
        ("yes", "YES", False),
    ],
)
def test_outputs(printed, right, is_same):
    assert same_output(printed, right) == is_same


def test_a_mixed_batch_keeps_its_order_and_the_time_limit_is_for_each_response():
    row = {"data_source": "code", "tests": ASSERTS}
    samples = [
        sample(fenced("import time\ntime.sleep(20)\n" + ADD), row),
        sample("#### 7", {"data_source": "gsm8k", "ground_truth": "7"}),
        sample(f"<think>{fenced(ADD)}</think>No idea.", row),
        sample(fenced(ADD), row),
        Sample(Conversation([tiny.user("?")]), f"{fenced(ADD)}```python\n{ADD}", row, is_cut=True),
    ]
    with closing(rule(rule="auto", timeout_seconds=0.5)) as reward:
        found = reward(samples)
    assert found.total == [0, 1, 0, 1, 0]
    assert found.components["over_limit"] == [1, None, 0, 0, 0]
    assert found.components["format"] == [1, 1, 0, 1, 0]


def test_scoring_a_file_and_naming_a_bad_row(tmp_path):
    rows = [{"response": fenced(ADD), "tests": ASSERTS}, {"response": fenced(PROGRAM), "tests": CASES}]
    rows.append({"response": fenced(SUBTRACT), "test": CHECK, "entry_point": "add"})
    words = ("score", tmp_path / "rows.jsonl", "--rule", "code", "--out", tmp_path / "out.parquet")
    preparing.jsonl(tmp_path / "rows.jsonl", rows)
    result = running.invoke(*words)
    assert result.exit_code == 0, result.output
    assert [row.values["score"] for row in read_rows([tmp_path / "out.parquet"], {"score"})] == [1, 1, 0]
    preparing.jsonl(tmp_path / "rows.jsonl", [*rows, {"response": "", "tests": "pass"}])
    assert "row 4: reward.rule=code: `tests` checks nothing" in running.invoke(*words).stderr


def test_a_run_is_refused_for_a_bad_row_or_without_a_sandbox(ppo, out, tmp_path, monkeypatch):
    rows = [{"prompt": "a", "tests": ASSERTS[0]}, {"prompt": "b", "tests": "pass"}]
    code = {"reward.model": "null", "reward.rule": "code", "data.train_files": tiny.write(tmp_path / "a.parquet", rows)}
    assert re.search("row 2.*checks nothing", running.refusal("ppo", ppo | code))
    assert "needs the column `tests`" in running.refusal("ppo", ppo | {"reward.rule": "code"})
    monkeypatch.setattr(bubblewrap, "sandbox_problem", lambda: "Install it.")
    for settings in (code, {"env.tools": "python"}):
        elsewhere = {"trainer.output_dir": tmp_path / "other"}
        assert "only ever in a sandbox. Install it." in running.refusal("ppo", ppo | settings | elsewhere)
        assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_the_python_tool_in_an_episode():
    calls = [agents.call("python", code=code) for code in ("x = 6\nx * 7", "x")]
    (played,) = agents.play({"tools": "python"}, [[*calls, "done"]])
    first, second = agents.results(played)
    assert first == "42" and second.endswith("NameError: name 'x' is not defined")


@pytest.mark.slow
def test_the_manuals_recipe_trains(tmp_path, monkeypatch):
    """With the page's own data and command, on a model that now and then says a right program."""
    page = (running.ROOT / "docs/code.md").read_text(encoding="utf-8")
    data, command = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("json", "bash"))
    monkeypatch.chdir(tmp_path)
    Path("tasks.jsonl").write_text(data)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"\n{fenced(ADD)}", f"\n{fenced(PROGRAM)}"])
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    model = plain.load(tiny.save_model(folder, "phi", tokenizer=tokenizer, **sizes))
    with torch.no_grad():
        model.lm_head.bias[[0, -2, -1]] = 8
    model.save_pretrained(folder)

    words = shlex.split(command.replace("\\\n", ""))[1:]
    result = running.invoke(*words, "trainer.max_steps=1", "trainer.logger=console", "trainer.report=false")
    assert result.exit_code == 0, result.output
    (step,) = running.metrics("outputs/code")
    assert 0 < step["reward/rule"] < step["reward/rule/format"] and step["actor/grad_norm"] > 0
    assert set(re.findall(r"`(reward/[\w/]+)`", page)) <= step.keys()
    assert Path("outputs/code/final/config.json").is_file()
