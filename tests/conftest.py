import gc
import os
import random
import runpy
import signal
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

STARTUP = Path(__file__).parent / "helpers" / "startup"

pytest.register_assert_rewrite(
    "tests.helpers.architectures",
    "tests.helpers.layouts",
    "tests.helpers.on_gpu",
    "tests.helpers.sampling",
    "tests.helpers.running",
)
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-kills", action="store_true", help="kill each stage four times, on one rank and on two")
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_configure():
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(STARTUP)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    # A shell starts background jobs with Ctrl-C ignored, which the programs that tests interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Ranks inherit this scheduling policy. On busy cores, it halves the cost of a collective in gloo.
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    leave_out_the_rest_of_long_sweeps(items)
    mark_the_rest_of_sweeps_as_slow(items)
    yield  # -m and -k select here
    put_long_files_first(items)


def put_long_files_first(items):
    """So that no worker is left alone with one at the end. The tests of a file keep their order."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path not in slow, -sizes[item.path], item.path))


def cases_marked(name, items):
    """Each test's, with the marker's count."""
    tests = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker(name):
            tests[item.function, marker.args[0]].append(item)
    return [(cases, count) for (_, count), cases in tests.items()]


def leave_out_the_rest_of_long_sweeps(items):
    for cases, count in [] if os.environ.get("ALL_CASES") else cases_marked("at_most", items):
        for case in random.Random(0).sample(cases, max(len(cases) - count, 0)):
            items.remove(case)


def mark_the_rest_of_sweeps_as_slow(items):
    for cases, count in cases_marked("sweep", items):
        alone = [case for case in cases if ranks_of(case) == 1]
        quick = random.Random(0).sample(alone, min(count, len(alone)))
        for case in cases:
            if case not in quick:
                case.add_marker(pytest.mark.slow)


def ranks_of(case):
    values = case.callspec.params
    return values.get("ranks") or max(getattr(value, "ranks", 1) for value in values.values())


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def no_outside_tracker(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")


@pytest.fixture(autouse=True)
def short_garbage_collections():
    """Each run collects garbage several times, and would walk all that earlier tests have imported and cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A tiny policy and reward model, and data of each kind."""
    from tests.helpers import tiny  # at the top, xdist would import torch once more before it starts its workers

    folder = tmp_path_factory.mktemp("inputs")
    return SimpleNamespace(
        policy=tiny.save_model(folder / "policy", stops_early=True, tie_word_embeddings=True),
        reward=tiny.save_model(folder / "reward", labels=1, seed=1, dsrlhf_score={"mean": 0.2, "std": 0.6}),
        chats=tiny.write(folder / "chats.parquet", [{"messages": chat} for chat in tiny.CHATS]),
        val_chats=tiny.write(folder / "val-chats.parquet", [{"messages": chat} for chat in tiny.CHATS[:3]]),
        pairs=tiny.write(folder / "pairs.parquet", tiny.PAIRS),
        val_pairs=tiny.write(folder / "val-pairs.parquet", tiny.PAIRS[:3]),
        prompts=tiny.write(folder / "prompts.parquet", [{"prompt": prompt} for prompt in tiny.PROMPTS]),
    )


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def sft(files, out):
    """Settings of a one-step run."""
    return {
        "model.path": files.policy,
        "model.lora_rank": 4,
        "data.train_files": files.chats,
        "engine.dtype": "fp32",
        "trainer.output_dir": out,
        "trainer.max_steps": 1,
        "trainer.logger": "console",  # a new MLflow store takes longer to make than these runs do
        "trainer.report": False,  # and so do its charts
    }


@pytest.fixture
def rm(sft, files):
    return sft | {"data.train_files": files.pairs}


@pytest.fixture
def ppo(sft, files):
    return sft | {"data.train_files": files.prompts, "reward.model": files.reward, "rollout.max_new_tokens": 8}


@pytest.fixture
def reward_function(tmp_path):
    """Writes a function named `reward`, and returns the settings that make it the only reward."""

    def write(source):
        (tmp_path / "my_reward.py").write_text(source)
        return {"reward.model": "null", "reward.function": f"{tmp_path / 'my_reward.py'}:reward"}

    return write


@pytest.fixture
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder
