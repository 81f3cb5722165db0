"""The built-in sampler without an engine."""

from types import SimpleNamespace

import pytest
import torch

from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.models.fallback import why_not
from dsrlhf.models.network import ForwardPath
from dsrlhf.models.path_check import add_replay
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling.builtin import BuiltinSampler, DecodeMode
from dsrlhf.sampling.sampler import Request
from tests.helpers import plain

PROMPTS = [(9,), (70, 80, 90), tuple(range(100, 130))]


def make_sampler(
    path, budget=4096, mode=DecodeMode.PACKED, device="cpu", dtype=torch.float32, replays=False, **settings
):
    setup = SimpleNamespace(
        world=SimpleNamespace(device=torch.empty(0, device=device).device), dtype=dtype, tokens_per_micro_batch=budget
    )
    policy = Policy(ModelSource("model.path", path), dtype)
    policy.use(ForwardPath.PACKED if mode.packs else ForwardPath.PADDED)
    assert not (replays and add_replay(policy, why_not, torch.device("cpu"), dtype))
    sampler = BuiltinSampler(policy, setup, RolloutSettings(**settings), print)
    sampler.load_tensors(policy.model.state_dict().items())
    assert sampler.mode is mode
    return sampler


def plain_log_probs(model, request, completion):
    logits = model(torch.tensor([[*request.prompt, *completion.ids]])).logits[0, len(request.prompt) - 1 : -1]
    return (logits / request.temperature).log_softmax(-1)[range(len(logits)), completion.ids].tolist()


def assert_samples_as_plain(sampler, path, count):
    """Past a sliding window, with prompts that open alike."""
    prompts, model = [*PROMPTS, PROMPTS[2][:20], (*PROMPTS[2][:25], 7)], plain.load(path)
    requests = [Request(prompts[index % 5], (index,), 0.8) for index in range(8)]
    stops = [4, *model.generation_config.eos_token_id]
    for request, completion in zip(requests, sampler.generate(requests), strict=True):
        assert completion.ids == plain.sample(model, list(request.prompt), request.seed, 0.8, count, stops)
        assert completion.log_probs == pytest.approx(plain_log_probs(model, request, completion), abs=1e-4)


def stream_episodes(sampler, episodes, turns, prompt=PROMPTS[2]):
    """They begin one after another, and each reply is answered at once. Returns (request, completion) as they end."""
    asked, ready, done = [], [], []
    unstarted = [Request(prompt, (number, 0), 1.0, episode=(number,)) for number in range(episodes)]

    def arrivals():
        arrived = [*ready, *unstarted[:1]]
        del ready[:], unstarted[:1]
        asked.extend(arrived)
        return arrived

    while ready or unstarted:
        first = len(asked)
        for number, completion in sampler.stream(arrivals(), arrivals, episodes):
            request = asked[first + number]
            done.append((request, completion))
            episode, turn = request.seed
            if turn + 1 < turns:
                context = (*request.prompt, *completion.ids, 200 + episode, 210, 220)
                ready.append(Request(context, (episode, turn + 1), 1.0, episode=request.episode))
            else:
                sampler.forget(request.episode)
    assert len(done) == episodes * turns
    return done
