"""The kernels that only a GPU runs: flash attention, compiled functions, and the built-in sampler's graphs."""

import gc
import json
import os
import sys
import threading
import weakref
from functools import cache
from unittest.mock import Mock, patch

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.models import attention, fused_layers
from dsrlhf.models.attention import Window, packed_attention
from dsrlhf.models.fused_layers import KERNELS
from dsrlhf.models.log_probs import HeadQuery, chunked_log_probs
from dsrlhf.sampling import continuous_batch, kv_cache
from dsrlhf.sampling.builtin import DecodeMode
from dsrlhf.sampling.sampler import Request
from tests import simulated_gpu
from tests.helpers import on_gpu, plain, running, sampling, tiny


@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_matches_the_cpu_path(window):
    torch.manual_seed(0)
    # Three whole sequences, and two that go on from a prefix of the last.
    rows = [[1], range(2, 42), range(100, 300), [*range(100, 250), 7, 8], [*range(100, 130), *range(300, 400)]]
    sequences = [Sequence.of(list(row)) for row in rows]
    states = [torch.randn(1, heads, 343, 64).bfloat16() for heads in (4, 2, 2)]
    upstream, results = torch.randn(1, 343, 4, 64), []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float32)):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in states]
        batch = PackedBatch.pack(sequences, range(5), torch.device(device))
        output, _ = packed_attention(torch.nn.Module(), *inputs, Window(window), packed_batch=batch, scaling=0.1)
        results.append([t.float().cpu() for t in (output, *torch.autograd.grad(output, inputs, upstream.to(output)))])
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("lengths", [[70], [4096], [4500, 5003]], ids=str)
def test_long_sequences_attend_as_in_plain_pytorch(lengths, head_size, monkeypatch):
    """Where there are two, they open with the same ninth of the first."""
    if simulated_gpu.IS_ON:
        lengths = [length // 16 for length in lengths]
        monkeypatch.setattr(attention, "_CUDNN_LENGTH", 4096 // 16)
    torch.manual_seed(0)
    shared = lengths[0] // 9
    rows = [[0] * shared + [row + 1] * (length - shared) for row, length in enumerate(lengths)]
    batch = PackedBatch.pack([Sequence.of(row) for row in rows], range(len(rows)), torch.device("cuda"))
    tokens = sum(lengths) - shared * (len(rows) - 1)
    states = [torch.randn(1, heads, tokens, head_size, device="cuda").bfloat16() for heads in (6, 2, 2)]

    def ours(*inputs):
        return packed_attention(torch.nn.Module(), *inputs, Window(None), packed_batch=batch, scaling=0.2)[0]

    def in_fp32(*inputs):
        first, second = list(range(lengths[0])), [*range(shared), *range(lengths[0], tokens)]
        outputs = [
            sdpa(*(each[:, :, places].float() for each in inputs), is_causal=True, scale=0.2, enable_gqa=True)
            for places in (first, second)
        ]
        return torch.cat([outputs[0], outputs[1][:, :, shared:]], dim=2).transpose(1, 2)

    inputs, upstream = [each.requires_grad_() for each in states], torch.randn(1, tokens, 6, head_size, device="cuda")
    with patch.object(attention, "_cudnn_attention", wraps=attention._cudnn_attention) as cudnn:
        results = [
            (out, *torch.autograd.grad(out, inputs, upstream.to(out))) for out in (ours(*inputs), in_fp32(*inputs))
        ]
    assert cudnn.called == (lengths[0] > 70 and torch.cuda.get_device_capability() == (9, 0))
    for found, wanted in zip(*results, strict=True):
        assert (found.float() - wanted.float()).norm() < 0.01 * wanted.float().norm()


@on_gpu.simulated_only
@pytest.mark.parametrize("is_switched_off", [False, True])
def test_long_rows_train_without_cudnn_where_it_fails(is_switched_off, sft, out, monkeypatch, recwarn):
    """Inside a recomputed block, which must save the same tensors both times."""
    broken = Mock(side_effect=RuntimeError("No execution plans support the graph"))
    monkeypatch.setattr(attention, "_CUDNN_LENGTH", 4)
    monkeypatch.setattr(attention, "_cudnn_attention", broken)
    monkeypatch.setattr(attention, "_has_cudnn", cache(attention._has_cudnn.__wrapped__))
    monkeypatch.setenv("DSRLHF_CUDNN_ATTENTION", "0" if is_switched_off else "")
    model = tiny.save_model(out.parent / "wide", hidden_size=256, head_dim=64)
    running.run("sft", sft | {"model.path": model, "model.gradient_checkpointing": True, "engine.micro_batch_size": 1})
    assert broken.call_count == sum("cuDNN's failed" in str(each.message) for each in recwarn) == (not is_switched_off)
    wanted = plain.sft(model, tiny.CHATS, steps=1).log[0]["train/loss"]
    assert running.metrics(out)[0]["train/loss"] == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize(("rows", "key_heads"), [(3, 2), (200, 2), (3, 6)])
def test_a_decoded_token_attends_as_in_plain_pytorch(rows, key_heads, window):
    """With few rows, the kernel divides each among its processors."""
    torch.manual_seed(0)
    cache, capacity = kv_cache.KVCache(), 1500 if rows < 100 else 400
    cache.reserve(rows, capacity, rows)
    keys, values = torch.randn(2, rows, capacity, key_heads, 64, device="cuda").bfloat16()
    for row in range(rows):
        cache.fill(row, capacity, [(keys[row], values[row])])
    positions = torch.linspace(0, capacity - 1, rows, device="cuda").long()
    query = torch.randn(rows, 6, 1, 64, device="cuda").bfloat16()
    new = (states[range(rows), positions][:, :, None] for states in (keys, values))
    found = kv_cache.FlashNextToken(cache, positions, capacity).attend(query, *new, Window(window))
    ages = positions[:, None, None, None] - torch.arange(capacity, device="cuda")
    visible = (ages >= 0) & (ages < (window or capacity))
    wanted = sdpa(query.float(), keys.transpose(1, 2).float(), values.transpose(1, 2).float(), visible, enable_gqa=True)
    torch.testing.assert_close(found.float(), wanted.transpose(1, 2), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("family", ["qwen2", "mistral", "gemma2"])
def test_a_graph_samples_as_plain_transformers_while_its_cache_grows(family, tmp_path, monkeypatch):
    monkeypatch.setattr(continuous_batch, "GROWTH", 5)
    monkeypatch.setitem(continuous_batch.STEPS_UNSEEN, "cuda", 3)
    path = tiny.save_model(tmp_path / family, family, stops_early=True)
    sampler = sampling.make_sampler(path, mode=DecodeMode.GRAPHED, device="cuda", max_new_tokens=12, max_num_seqs=4)
    sampling.assert_samples_as_plain(sampler, path, 12)


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_flash_attention_reads_the_cache_as_plain_transformers_does(family, tmp_path, monkeypatch):
    """Past a sliding window, while the cache grows and rows are refilled and moved."""
    monkeypatch.setattr(continuous_batch, "GROWTH", 5)
    path = tiny.save_model(tmp_path / family, family, stops_early=True)
    options = {"device": "cuda", "dtype": torch.bfloat16, "max_new_tokens": 40, "max_num_seqs": 8}
    sampler = sampling.make_sampler(path, mode=DecodeMode.FLASH, **options)
    requests = [Request(sampling.PROMPTS[index % 3], (index,), 1.0, top_p=0.9) for index in range(24)]
    completions, model = sampler.generate(requests), plain.load(path)
    assert max(len(completion.ids) for completion in completions) > 16
    for request, completion in zip(requests, completions, strict=True):
        assert completion.log_probs == pytest.approx(sampling.plain_log_probs(model, request, completion), abs=0.1)


@pytest.mark.parametrize(
    ("mode", "dtype", "tolerance"), [(DecodeMode.GRAPHED, torch.float32, 1e-4), (DecodeMode.FLASH, torch.bfloat16, 0.1)]
)
def test_episodes_keep_their_cache_and_join_a_graph_under_way(mode, dtype, tolerance, tmp_path, monkeypatch):
    monkeypatch.setitem(continuous_batch.STEPS_UNSEEN, "cuda", 4)
    path = tiny.save_model(tmp_path / "model", "qwen2", stops_early=True)
    sampler, model = (
        sampling.make_sampler(path, mode=mode, device="cuda", dtype=dtype, max_new_tokens=12),
        plain.load(path),
    )
    for request, completion in sampling.stream_episodes(sampler, episodes=5, turns=3):
        wanted = sampling.plain_log_probs(model, request, completion)
        assert completion.log_probs == pytest.approx(wanted, abs=tolerance)


def test_a_graphs_cache_is_freed_as_generation_ends(files, monkeypatch):
    sampler = sampling.make_sampler(files.policy, mode=DecodeMode.GRAPHED, device="cuda", max_new_tokens=8)
    caches, write = weakref.WeakSet(), kv_cache.KVCache.write
    monkeypatch.setattr(kv_cache.KVCache, "write", lambda cache, *args: caches.add(cache) or write(cache, *args))
    gc.disable()
    try:
        completions = sampler.generate([Request(sampling.PROMPTS[1], (index,), 1.0) for index in range(4)])
        assert max(len(completion.ids) for completion in completions) > 4
        assert not caches
    finally:
        gc.enable()


def test_further_graphs_take_no_further_memory(files):
    sampler = sampling.make_sampler(files.policy, mode=DecodeMode.GRAPHED, device="cuda", max_new_tokens=8)
    held = set()
    for _ in range(5):
        sampler.generate([Request(sampling.PROMPTS[1], (index,), 1.0) for index in range(4)])
        held.add(torch.cuda.memory_allocated())
    assert len(held) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("temperature", "with_entropy", "cap"), [(1, False, None), (0.7, True, None), (1, True, 3.0)])
def test_compiled_log_probs_match_the_cpu_path(temperature, with_entropy, cap):
    torch.manual_seed(0)
    tensors, targets = (
        (torch.randn(37, 64).bfloat16(), torch.randn(20000, 64).bfloat16() / 8),
        torch.randint(20000, (37,)),
    )
    upstream, results = torch.randn(2, 37), []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float32)):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
        output = chunked_log_probs(*inputs, None, HeadQuery(targets.to(device), temperature, with_entropy, cap=cap))
        results.append([t.float().cpu() for t in (output, *torch.autograd.grad(output, inputs, upstream.to(device)))])
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


def test_another_thread_compiles_more_shapes_than_torchs_own_limit(monkeypatch):
    widths, compile = [], torch.compile

    def backend(graph, inputs):
        widths.append(len(inputs[0]))
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    double = fused_layers.kernel(lambda values: 2 * values)
    double(torch.ones(2, device="cuda"))
    thread = threading.Thread(target=lambda: [double(torch.ones(width, device="cuda")) for width in range(3, 14)])
    thread.start()
    thread.join()
    assert widths == list(range(2, 14))


@pytest.mark.slow
@on_gpu.simulated_only
def test_each_compiled_function_becomes_an_h100_binary(tmp_path, monkeypatch):
    triton = next(running.ROOT.glob(".peers/triton-*"), None)
    assert triton, "`make test-simulated` installs Triton"
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{triton}")
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    exit_code, output = running.launch(sys.executable, "-m", "tests.simulated_gpu.h100_binaries", tmp_path / "found")
    assert exit_code == 0, output[-6000:]
    binaries = json.loads((tmp_path / "found").read_text())
    assert binaries.keys() == {
        *(kernel._function.__name__ for kernel in KERNELS),
        "_log_probs_and_entropy",
        "_logits_grad",
    }
    assert all(targets and set(targets) == {"sm_90a"} for targets in binaries.values()), binaries
