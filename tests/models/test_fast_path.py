import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.models import attention, fused_layers, log_probs
from dsrlhf.models.checkpointing import CheckpointedBlocks
from dsrlhf.models.multimodal import attention_implementation
from dsrlhf.models.network import ForwardPath
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from tests.helpers import tiny


@pytest.mark.parametrize("rows_per_chunk", [1, 3, 100])
@pytest.mark.parametrize(("temperature", "scale", "cap"), [(1, 1, None), (0.5, 0.25, None), (0.7, 2, 3.0)])
@pytest.mark.parametrize("with_entropy", [False, True])
def test_chunked_log_probs_and_gradients(rows_per_chunk, temperature, scale, cap, with_entropy, monkeypatch):
    monkeypatch.setitem(log_probs.CHUNK_ELEMENTS, "cpu", 11 * rows_per_chunk)
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((7, 5), (11, 5), (11,))]
    targets, upstream = torch.randint(11, (7,)), torch.randn(2, 7)

    logits = (hidden @ weight.T + bias) * scale
    policy = torch.distributions.Categorical(logits=(cap * torch.tanh(logits / cap) if cap else logits) / temperature)
    expected = torch.stack([policy.log_prob(targets), policy.entropy() * with_entropy])
    found = log_probs.chunked_log_probs(*inputs, log_probs.HeadQuery(targets, temperature, with_entropy, scale, cap))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(expected, inputs, upstream)
    )


@pytest.mark.parametrize("backend", ["aot_eager", "missing"])
def test_compiled_log_probs_and_their_fallback(backend, monkeypatch):
    """The graphs that a GPU's compiler would be given, whole and without a break."""
    real = torch.compile

    def missing(*_):
        raise RuntimeError("no C compiler")

    chosen = missing if backend == "missing" else backend
    monkeypatch.setattr(fused_layers, "is_worth_fusing", lambda _: True)
    monkeypatch.setattr(
        torch, "compile", lambda function, **more: real(function, backend=chosen, fullgraph=True, **more)
    )
    for name in ("_log_probs_and_entropy", "_logits_grad"):
        monkeypatch.setattr(log_probs, name, fused_layers.fused_on_gpus(getattr(log_probs, name).__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        test_chunked_log_probs_and_gradients(4, 0.7, 2, 3.0, True, monkeypatch)
        test_chunked_log_probs_and_gradients(4, 1, 1, None, False, monkeypatch)
    assert sum("run unfused" in str(each.message) for each in caught) == 2 * (backend == "missing")


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.add(tuple(result.shape))
        return result


def test_no_tensor_spans_the_row_twice_or_the_row_and_the_vocabulary(files, monkeypatch):
    monkeypatch.setitem(log_probs.CHUNK_ELEMENTS, "cpu", tiny.VOCABULARY * 7)
    policy = Policy(ModelSource("model.path", files.policy), torch.float32)
    policy.use(ForwardPath.PACKED)
    sequences = [Sequence.of(range(length), [False] * (length - 9) + [True] * 9) for length in (50, 61, 70)]
    with Shapes() as shapes:
        policy.log_probs(PackedBatch.pack(sequences, range(3), torch.device("cpu")), with_entropy=True)[
            0
        ].sum().backward()
    assert (7, tiny.VOCABULARY) in shapes.seen
    assert not [
        shape for shape in shapes.seen if shape.count(181) > 1 or (tiny.VOCABULARY in shape and {27, 181} & {*shape})
    ]


def test_checkpointing_stores_less_for_the_backward_pass(files):
    def stored_elements(checkpointing):
        policy, sizes = Policy(ModelSource("model.path", files.policy), torch.float32), []
        policy.use(ForwardPath.PACKED)
        if checkpointing:
            CheckpointedBlocks(policy.blocks.values(), count=2)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            policy.hidden_states(PackedBatch.pack([Sequence.of(range(200))], [0], torch.device("cpu")))
        return sum(sizes)

    assert stored_elements(True) < stored_elements(False) / 4


def test_the_private_attention_attribute_follows_the_public_setter(files):
    policy = Policy(ModelSource("model.path", files.policy), torch.float32)
    assert attention_implementation(policy.model) == "sdpa"
    policy.use(ForwardPath.PACKED)
    assert attention_implementation(policy.model) == attention.PACKED
