"""Routing replay, against plain transformers with each family's gates written out. The servers here are mocks."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from dsrlhf.config.loading import build_settings
from dsrlhf.config.stages import SFTSettings
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.engine.engine import Engine, LossOutput
from dsrlhf.engine.launch import start
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.models.network import ForwardPath
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling import builtin
from dsrlhf.sampling.builtin import DecodeMode
from dsrlhf.sampling.sampler import Request
from tests.helpers import agents, faults, layouts, mixtures, own_agents, plain, running, sglang_mock, tiny, vllm_mock
from tests.helpers.sampling import PROMPTS, make_sampler

GAP, MISMATCH = "rollout/logprob_gap", "rollout/routing_mismatch"
FULL = {"model.lora_rank": 0, "actor.optim.lr": 0.001}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    found = {family: mixtures.save(folder / family, family) for family in mixtures.FAMILIES}
    in_groups = tiny.FAMILIES["deepseek_v3"] | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}
    in_groups = {key: value for key, value in in_groups.items() if not key.endswith("experts")}
    return found | {"deepseek_v2": mixtures.save(folder / "deepseek_v2", "deepseek_v2", **in_groups)}


@pytest.fixture
def grpo(ppo, models, reward_function):
    reward = reward_function("def reward(prompts, responses): return [sum(map(ord, text)) % 7 for text in responses]")
    own = {"algorithm.adv_estimator": "grpo", "rollout.n": 3, "trainer.max_steps": 2, "guard.enabled": False}
    return ppo | own | FULL | reward | {"model.path": models["deepseek_v3"]}


@pytest.fixture
def server(models):
    with vllm_mock.serving(models["deepseek_v3"]) as mock:
        mock.reports_experts, mock.perturbs = True, lambda seed: seed
        yield mock


@pytest.fixture
def served(grpo, server):
    return grpo | {"rollout.name": "vllm-server", "rollout.url": server.url}


def column(out, name):
    return [row[name] for row in running.metrics(out)]


@pytest.mark.parametrize(
    ("family", "recomputes", "budget", "path"),
    [
        ("qwen3_moe", True, 4096, ForwardPath.PACKED),
        ("mixtral", False, 4096, ForwardPath.PADDED),
        ("deepseek_v3", True, 1, ForwardPath.PACKED),
        ("deepseek_v2", True, 4096, ForwardPath.PACKED),
    ],
)
def test_an_update_takes_the_given_experts_and_trains_their_gates(family, recomputes, budget, path, models):
    flat = {
        "model.path": str(models[family]),
        "data.train_files": "unused",
        "model.lora_rank": 0,
        "engine.dtype": "fp32",
    }
    flat |= {"model.gradient_checkpointing": recomputes, "engine.max_tokens_per_rank": budget}
    settings = build_settings(SFTSettings, flat | plain.optim_settings() | {"model.router_aux_loss_coef": 0})
    source = ModelSource("model.path", flat["model.path"])
    engine = Engine(EngineSetup.of(settings, start()), Policy, source, settings.optim)
    engine.network.use(path)
    assert engine.start_replay() is None

    # One prefix, which two of them have under the same routing.
    expected, losses, sequences, overruled = plain.Trained(plain.load(models[family])), [], [], []
    for seed, ending in [(1, [7, 8, 9]), (1, [10, 11]), (2, [12, 13, 14, 15])]:
        ids = [*range(100, 120), *ending]
        logits, routing = mixtures.logits_and_routing(expected.model, ids, seed)
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]), reduction="none"))
        routing = engine.network.replay.form.read(routing, len(ids) - 1)
        sequences.append(replace(Sequence.of(ids, [True] * len(ids)), routing=routing))
        blocks = engine.network.replay.form.mixtures
        overruled += [hash((seed, block, *ids[:end])) % 4 == 0 for block in blocks for end in range(1, len(ids))]
    assert len(PackedBatch.pack(sequences, [0, 1], "cpu").shared.firsts) == 25

    def loss_of(batch):
        log_probs = engine.network.log_probs(batch).log_probs
        return LossOutput(-log_probs, {"mismatch": engine.network.routing_mismatch(batch)})

    update = engine.update(sequences, loss_of)
    loss = torch.cat(losses).mean()
    assert (update.loss, update.grad_norm) == pytest.approx((loss.item(), expected.step(loss)), rel=1e-5)
    assert update.metrics["mismatch"] == pytest.approx(np.mean(overruled))
    for name, weight in engine.network.model.named_parameters():
        trained = engine.optimizer.read(weight, "weight")
        torch.testing.assert_close(trained, expected.model.get_parameter(name).detach(), atol=1e-5, rtol=0)
    engine.close()


@pytest.mark.parametrize("mode", [DecodeMode.PACKED, DecodeMode.PADDED, DecodeMode.UNCACHED])
def test_the_built_in_sampler_tells_the_experts_of_a_plain_pass(mode, models):
    path = str(models["deepseek_v3"])
    with patch.object(builtin, "_rules_out", lambda other, *_: None if other is mode else "not this one"):
        sampler = make_sampler(path, 16, mode, replays=True, max_new_tokens=10, max_num_seqs=3)
    model, prompts = plain.load(path), [*PROMPTS, PROMPTS[2][:20], PROMPTS[2]]
    requests = [
        Request(prompt, (index,), 1.0, episode=(index,), routing_from=0) for index, prompt in enumerate(prompts)
    ]
    for _turn in range(2):  # the second finds its start among the kept rows
        completions = sampler.generate(requests)
        for request, completion in zip(requests, completions, strict=True):
            _, wanted = mixtures.logits_and_routing(model, [*request.prompt, *completion.ids])
            assert completion.routing.tolist() == np.sort(wanted[request.routing_from :, 1:]).tolist()
        pairs = zip(requests, completions, strict=True)
        requests = [replace(each, prompt=(*each.prompt, *done.ids, 9), routing_from=1) for each, done in pairs]


def test_replay_brings_a_perturbed_samplers_gap_back_to_rounding(served, out, tmp_path):
    assert "Updates replay the sampler's experts." in running.run("ppo", served | {"actor.ppo_epochs": 2})
    assert max(column(out, GAP)) < 1e-5
    assert column(out, MISMATCH) == pytest.approx([0.25] * 2, abs=0.08)
    assert column(out, "kl/per_token")[0] != 0, "the reference takes its own experts from the first step"

    without = {"rollout.routing_replay": False, "rollout.max_logprob_gap": 9, "trainer.output_dir": tmp_path / "off"}
    running.run("ppo", served | without | {"trainer.max_steps": 1})
    assert column(tmp_path / "off", GAP)[0] > 0.05


@pytest.mark.slow
def test_sglang_too(grpo, models, out, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang_mock.ADMIN_KEY)
    with sglang_mock.serving(str(models["qwen3_moe"])) as mock:
        mock.info["enable_return_routed_experts"], mock.perturbs = True, lambda seed: seed
        where = {"rollout.name": "sglang", "rollout.url": mock.url, "rollout.weight_sync": "direct"}
        running.run("ppo", grpo | where | {"model.path": models["qwen3_moe"], "rollout.stop": "[e]"})
    assert max(column(out, GAP)) < 1e-5 < 0.1 < min(column(out, MISMATCH))


@pytest.mark.slow
@pytest.mark.parametrize("environment", [agents.game_settings, own_agents.parallel_settings])
def test_across_turns(environment, served, server, out, tmp_path):
    server.perturbs = lambda seed: 0
    running.run("ppo", served | {"reward.function": "null", "trainer.max_steps": 1} | environment(tmp_path))
    assert column(out, "episode/turns")[0] > 1.5
    assert max(column(out, GAP)) < 1e-5 < 0.1 < min(column(out, MISMATCH))


@pytest.mark.slow
def test_unfinished_responses_keep_their_experts_over_a_resume(served, server, out, tmp_path):
    server.perturbs = lambda seed: 0
    settings = served | {"rollout.partial_tokens": 3, "trainer.max_steps": 3, "actor.optim.lr": 1e-9}
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "whole"})
    with faults.signal_after(1):
        running.refusal("ppo", settings, exit_code=1)
    running.run("ppo", settings)
    assert running.results(out) == running.results(tmp_path / "whole")
    assert max(column(out, "rollout/staleness")) > 0
    assert column(out, "rollout/importance_weight") == pytest.approx([1] * 3, abs=1e-5)


@pytest.mark.slow
@running.two_ranks
def test_with_divided_experts_and_split_sequences(served, tmp_path):
    groups = {"engine.expert_parallel_size": 2, "engine.sequence_parallel_size": 2} | layouts.sharded(tmp_path)
    settings = served | {"model.gradient_checkpointing": True, "actor.optim.eps": 0.01}
    running.on_ranks(
        2, [running.arguments("ppo", settings | groups | {"trainer.output_dir": tmp_path / "2"})], tmp_path
    )
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "1"})
    for found, wanted in zip(*(running.results(tmp_path / name)[2] for name in "21"), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4, abs=1e-5)
        assert found[GAP] < 1e-5


@pytest.mark.parametrize(
    ("spoils", "message"),
    [
        (lambda routing: routing * 0, "a token has the same one twice"),
        (lambda routing: routing[1:], "of the shape"),
        (lambda routing: routing + 16, "one is not among the model's 16"),
    ],
)
@pytest.mark.sweep(1)
def test_experts_that_make_no_sense_stop_the_run(spoils, message, served, server):
    server.spoils = spoils
    found = running.refusal("ppo", served, exit_code=1)
    assert message in found and "rollout.routing_replay=false" in found


def test_where_there_can_be_no_replay(served, server, files, out):
    server.reports_experts, server.perturbs = False, lambda seed: None
    insists = served | {"rollout.routing_replay": True}
    with faults.no_weights():
        assert "without --enable-return-routed-experts" in running.refusal("ppo", insists, exit_code=1)
        assert "it is not a mixture of experts" in running.refusal("ppo", insists | {"model.path": files.policy})
    assert "No routing replay" in running.run("ppo", served | {"trainer.max_steps": 1})
    assert MISMATCH not in running.metrics(out)[0]
