"""verl's own config files and formulas, and Hydra, from the wheels that `make test-peers` installs."""

import asyncio
import importlib
import importlib.machinery
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest

from tests.helpers.running import ROOT

PEERS = ROOT / ".peers"
RELEASES = sorted(folder.name for folder in PEERS.glob("verl-[0-9]*"))
HYDRA = next(PEERS.glob("hydra-*"), None)
needed = pytest.mark.skipif(not (RELEASES and HYDRA), reason="verl and Hydra are not installed: make test-peers")

_COMPOSE = """
import hydra, omegaconf
def answer(folder, name, words):
    with hydra.initialize_config_dir(folder, version_base=None):
        return omegaconf.OmegaConf.to_container(hydra.compose(name, words))
"""
_PARSE = """
from hydra.core.override_parser.overrides_parser import OverridesParser
def answer(word):
    return OverridesParser.create().parse_overrides([word])[0].value()
"""


def _ask_hydra(source, questions):
    """In a process of its own, as it needs another OmegaConf and ANTLR."""
    program = f"{source}\nimport json, sys\nprint(json.dumps([answer(*words) for words in json.load(sys.stdin)]))"
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=json.dumps(questions),
        env=os.environ | {"PYTHONPATH": str(HYDRA)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def parsed_by_hydra(words):
    return _ask_hydra(_PARSE, [[word] for word in words])


@cache
def configs(release):
    """(command, config's name, engine, tree) for each trainer with each engine, as Hydra composes them."""
    folder = PEERS / release / "verl/trainer/config"
    wanted = [("ppo", "ppo_trainer", "fsdp", []), ("ppo", "ppo_megatron_trainer", "megatron", [])]
    for file in folder.glob("model_engine/*.yaml"):
        wanted += [("ppo", "ppo_trainer", file.stem, [f"model_engine={file.stem}"])] * (file.stem != "dp")
    for file in folder.glob("optim/*.yaml"):
        wanted.append(("sft", "sft_trainer_engine", file.stem, [f"engine={file.stem}", f"optim={file.stem}"]))
    if (folder / "sft_trainer.yaml").exists():
        wanted.append(("sft", "sft_trainer", "fsdp", []))
    trees = _ask_hydra(_COMPOSE, [[str(folder), name, words] for _, name, _, words in wanted])
    return [(*one[:3], tree) for one, tree in zip(wanted, trees, strict=True)]


@cache
def formulas(release=None):
    """core_algos, rollout_corr_helper and torch_functional. What they import of Ray's and tensordict's is not used."""
    root = PEERS / (release or RELEASES[-1]) / "verl"
    modules = {}
    for name in ("verl", "verl.utils", "verl.trainer", "verl.trainer.ppo"):  # without running their __init__.py
        modules[name] = ModuleType(name)
        modules[name].__path__ = [str(root.joinpath(*name.split(".")[1:]))]
    vars(modules["verl.utils"]).update(as_torch_index=None, group_mean_std=None)
    unused = "tensordict verl.protocol verl.utils.device verl.workers verl.workers.config verl.workers.config.actor"
    modules |= {name: mock.MagicMock() for name in (*unused.split(), "verl.trainer.config.algorithm")}
    modules["verl.workers.config"].ActorConfig = Config
    modules["verl.trainer.config"] = SimpleNamespace(AlgoConfig=type("AlgoConfig", (), {}))
    modules["verl.protocol"].DataProto.from_dict = lambda tensors: tensors["rollout_is_weights"]
    sys.modules.update(modules)
    try:
        names = ("trainer.ppo.core_algos", "trainer.ppo.rollout_corr_helper", "utils.torch_functional")
        core, correction, functional = (importlib.import_module(f"verl.{name}") for name in names)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("verl", "tensordict")]:
            del sys.modules[name]
    return SimpleNamespace(core=core, correction=correction, functional=functional)


class Config(dict):
    """Stands in for verl's dataclasses, which are read both ways."""

    __getattr__ = dict.__getitem__


def actor_config(**changes):
    usual = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.2, "clip_ratio_c": 3.0}
    return Config(usual | {"tau_pos": 1.0, "tau_neg": 1.05, "global_batch_info": {}} | changes)


# The modules that `imported` runs. Any other of verl's, and what only those use, is a mock.
_REAL = re.compile(
    r"verl\.(tools\.\w+|utils\.(reward_score|tokenizer|rollout_trace|import_utils).*"
    r"|experimental\.agent_loop\.\w+|experimental\.reward_loop\.reward_manager\.(base|naive|dapo|gdpo))"
)


class _MockFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        is_unused = name.partition(".")[0] in ("verl", "ray", "tensordict", "hydra") and not _REAL.fullmatch(name)
        return importlib.machinery.ModuleSpec(name, _MockFinder, is_package=True) if is_unused else None

    @staticmethod
    def create_module(spec):
        module = ModuleType(spec.name)
        vars(module).update(__path__=[str(PEERS.joinpath("verl-0.9.1", *spec.name.split(".")))])
        vars(module).update(get_event_loop=asyncio.get_running_loop, simple_timer=lambda *_: nullcontext())
        # The real one, too, gives a decorator that is no context manager, but it forks for each call.
        vars(module).update(timeout_limit=lambda seconds: lambda function: function)
        module.register = lambda name: lambda kind: kind
        module.__getattr__ = lambda name: getattr(mock.MagicMock(), name)
        return module

    @staticmethod
    def exec_module(module):
        """It has no code."""


@contextmanager
def imported():
    """Within it, verl 0.9.1's reward functions, reward managers, tools and agent loops can be imported."""
    sys.meta_path.insert(0, _MockFinder)
    try:
        yield importlib.import_module
    finally:
        sys.meta_path.remove(_MockFinder)
        for name in [name for name in sys.modules if name.partition(".")[0] in ("verl", "ray", "tensordict", "hydra")]:
            del sys.modules[name]
