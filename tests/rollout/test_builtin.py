import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dsrlhf.config.rollout_section import RolloutSettings
from dsrlhf.models.network import ForwardPath
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from dsrlhf.rollout import builtin, decoders
from dsrlhf.rollout.builtin import BuiltinSampler, Way
from dsrlhf.rollout.sampler import Request
from tests.helpers import plain, running, tiny

PROMPTS = [(9,), (70, 80, 90), tuple(range(100, 130))]


def make_sampler(path, budget=4096, way=Way.PACKED, **settings):
    setup = SimpleNamespace(world=SimpleNamespace(device=torch.device("cpu")), dtype=torch.float32, token_budget=budget)
    policy = Policy(ModelSource("model.path", path), torch.float32)
    policy.use(ForwardPath.PACKED if way is Way.PACKED else ForwardPath.PADDED)
    sampler = BuiltinSampler(policy, setup, RolloutSettings(**settings))
    sampler.sync(plain.load(path).state_dict().items())
    assert sampler.way is way
    return sampler


@pytest.mark.parametrize("way", [Way.PACKED, Way.PADDED])
@pytest.mark.parametrize(("budget", "max_num_seqs"), [(4096, 128), (10, 128), (4096, 5)])
def test_batching_does_not_change_a_sample(budget, max_num_seqs, way, files):
    sampler = make_sampler(files.policy, budget, way, max_new_tokens=10, max_num_seqs=max_num_seqs)
    requests = [Request(PROMPTS[index % 3], (index,), 0.8) for index in range(12)]
    completions, model, stops = sampler.generate(requests), plain.load(files.policy), [4, 0, *range(20, 60)]
    assert [c.ids for c in completions] == [
        plain.sample(model, list(r.prompt), r.seed, 0.8, 10, stops) for r in requests
    ]
    assert {(c.finish_reason, c.ids[-1] in stops) for c in completions} == {("stop", True), ("length", False)}
    assert sampler.generate([]) == []


def assert_samples_as_plain(sampler, path, count):
    """Past a sliding window, with prompts that open alike."""
    prompts, model = [*PROMPTS, PROMPTS[2][:20], (*PROMPTS[2][:25], 7)], plain.load(path)
    requests = [Request(prompts[index % 5], (index,), 0.8) for index in range(8)]
    stops = [4, *model.generation_config.eos_token_id]
    for request, completion in zip(requests, sampler.generate(requests), strict=True):
        assert completion.ids == plain.sample(model, list(request.prompt), request.seed, 0.8, count, stops)
        logits = model(torch.tensor([[*request.prompt, *completion.ids]])).logits[0, len(request.prompt) - 1 : -1]
        wanted = (logits / 0.8).log_softmax(-1)[range(len(logits)), completion.ids]
        assert completion.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "gpt2", "opt", "phi", "gpt_neox", "mistral", "gemma2", "gemma3_text", "qwen3_moe"]
)
def test_the_packed_decoder_samples_as_plain_transformers_while_its_cache_grows(family, tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "GROWTH", 3)
    path = tiny.save_model(tmp_path / family, family, stops_early=True)
    assert_samples_as_plain(make_sampler(path, budget=80, max_new_tokens=12), path, 12)


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_a_recorded_step_can_be_replayed(family, tmp_path, monkeypatch):
    """Like a CUDA graph, a trace fixes tensors, shapes and Python's values, and refuses to read a tensor's."""
    traces = []

    def trace(step):
        traces.append(make_fx(lambda: step())())
        return traces[-1]

    monkeypatch.setattr(decoders, "GROWTH", 5)
    monkeypatch.setattr(builtin, "cuda_graph", trace)
    path = tiny.save_model(tmp_path / family, family, stops_early=True)
    sampler = make_sampler(path, max_new_tokens=12)
    sampler.way = Way.GRAPHED
    assert_samples_as_plain(sampler, path, 12)
    assert 2 <= len(traces) <= 3


def test_a_prefill_has_no_padding_and_a_shared_opening_once(files):
    sampler, shapes = make_sampler(files.policy, max_new_tokens=1), []
    sampler._model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    sampler.generate([Request(prompt, (0,), 1.0) for prompt in [*PROMPTS, (*PROMPTS[2][:25], 7)]])
    assert shapes == [(1, 1 + 3 + 30 + 1)]


def test_samples_follow_the_tempered_distribution(files):
    completions = make_sampler(files.policy, max_new_tokens=1).generate([Request((9,), (i,), 0.3) for i in range(4000)])
    expected = (plain.load(files.policy)(torch.tensor([[9]])).logits[0, 0].detach() / 0.3).softmax(-1)
    found = torch.tensor([c.ids[0] for c in completions]).bincount(minlength=len(expected)) / 4000
    assert ((found - expected).abs() < 4.5 * (expected / 4000).sqrt() + 5e-4).all()


def test_each_token_is_computed_once_and_finished_sequences_leave(files):
    sampler, shapes = make_sampler(files.policy, max_new_tokens=10), []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            shapes.append(tuple(inputs[0].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        lengths = [len(c.ids) for c in sampler.generate([Request(PROMPTS[1], (index,), 1.0) for index in range(12)])]
    assert len(set(lengths)) > 2
    assert shapes == [(1, 3)] + [(sum(length > done for length in lengths), 1) for done in range(1, max(lengths))]


def test_greedy_matches_transformers(files):
    (completion,) = make_sampler(files.policy, max_new_tokens=6).generate([Request(PROMPTS[1], (0,), 0.0)])
    expected = plain.load(files.policy).generate(torch.tensor([PROMPTS[1]]), max_new_tokens=6, do_sample=False)
    assert completion.ids == expected[0, 3:].tolist()


def test_the_checkpoints_generation_config_does_not_leak(ppo, out, tmp_path):
    def texts(name, **generation):
        model = tiny.save_model(tmp_path / name)
        config = Path(model, "generation_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | generation))
        running.run("ppo", ppo | {"model.path": model, "trainer.output_dir": out / name})
        return [row["response"] for row in running.responses(out / name)]

    assert texts("clean") == texts("penalised", repetition_penalty=5.0, top_k=1, temperature=0.1, min_new_tokens=8)
    # It is the user's, so the export keeps it, though transformers would refuse to save it.
    assert json.loads((out / "penalised/final/generation_config.json").read_text())["repetition_penalty"] == 5


def test_collectives_do_not_grow_with_the_response(ppo, out, monkeypatch):
    from torch.distributed.distributed_c10d import _get_default_group

    def collectives(tokens):
        changes = {
            "engine.ds_config": running.ROOT / "ds_configs" / "zero3.json",  # the preset would make none on one rank
            "rollout.max_new_tokens": tokens,
            "trainer.output_dir": out / str(tokens),
        }
        running.run("ppo", ppo | changes)
        return _get_default_group()._get_sequence_number_for_group()

    start, short, long = collectives(1), collectives(2), collectives(30)
    assert long - short == short - start > 0


def test_a_few_dozen_rows_keep_their_biases(tmp_path):
    """That many rows take another matrix product on a CPU, and a new model's biases are all 0."""
    path = tiny.save_model(tmp_path / "biased", "qwen2")
    model = plain.load(path)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model.save_pretrained(path)
    requests = [Request(PROMPTS[1], (index,), 1.0) for index in range(12)]
    completions = make_sampler(path, max_new_tokens=4).generate(requests)
    assert [c.ids for c in completions] == [
        plain.sample(model, list(r.prompt), r.seed, 1.0, 4, [4, 0]) for r in requests
    ]
