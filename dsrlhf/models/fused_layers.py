"""Norms, rotary positions and gated MLPs, each compiled to one kernel, and how a model's layers are given them.

They compute in fp32, and keep only their inputs for the backward pass. Autograd stays outside the compiled code, so
ZeRO-3's hooks, LoRA and gradient checkpointing see ordinary functions.

A name only makes a layer a candidate. Its own code must give the fused operation's values and gradients.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import gelu, silu

from dsrlhf.errors import described, is_out_of_memory
from dsrlhf.models import fallback
from dsrlhf.models.fallback import Unsupported, why_not
from dsrlhf.models.sharding import full_shape

_RECOMPILE_LIMIT = 64  # of one function: by width, dtype and grad mode. Past torch's own 8, it would run unfused

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}

Forward = Callable[..., Any]
_ROTARY = "apply_rotary_pos_emb"  # the function that transformers' attention layers call
_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.02}  # relative
_TOKENS = {"cuda": 2048}  # of a comparison. A kernel is tuned for the size of its first call


class Compiled:
    """A function that leaves its arguments as they are. Should compiling fail, it warns and runs as it is."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        """`options` are torch.compile's."""
        self._function = function
        self._options = options
        self._compiled: Callable[..., Any] | None = None
        self.failure = ""

    def __call__(self, *args: Any) -> Any:
        if self.failure:
            return self._function(*args)
        # Each thread has its own settings, and the sampler's thread and autograd's call this too.
        if torch.compiler.config.recompile_limit < _RECOMPILE_LIMIT:
            torch.compiler.config.recompile_limit = _RECOMPILE_LIMIT
        if self._compiled is None:
            self._compiled = torch.compile(self._function, **self._options)
        try:
            return self._compiled(*args)
        except Exception as error:  # Triton needs a C compiler and Python's headers, which many images lack
            if is_out_of_memory(error):
                raise
            failure = described(getattr(error, "inner_exception", error))  # Dynamo's first line names only its backend
        result = self._function(*args)  # raises if the compiler was not at fault
        self.failure = failure
        warnings.warn(f"Some operations run unfused, as torch.compile failed: {failure}", stacklevel=1)
        return result


def kernel(function: Callable[..., Any]) -> Compiled:
    """For tensors without a gradient. It is compiled for each width; see `any_rows`."""
    return Compiled(function, dynamic=False)


def any_rows(tensor: Tensor) -> Tensor:
    """For a kernel's argument whose first dimension changes from call to call, so that this does not recompile it.

    torch documents `maybe_mark_dynamic`, but has it only in a private module.
    """
    rows = tensor.detach().contiguous()
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return rows


def is_worth_fusing(tensor: Tensor) -> bool:
    """Only beside a GPU's fast matmuls do such passes matter. A small vocabulary never repays the compile time."""
    return tensor.is_cuda and tensor.dtype == torch.bfloat16 and tensor.shape[-1] >= 2**14


def fused_on_gpus(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The first argument, [rows, vocabulary], decides whether it is compiled.

    Inductor takes a softmax in one pass only over rows that it does not split, and whose width it knows. Otherwise it
    warns. It would split them for good if the first call had few.
    """
    compiled = Compiled(function, dynamic=True, options={"split_reductions": False})

    @wraps(function)
    def call(first: Tensor, *more: Any) -> Tensor:
        if not is_worth_fusing(first):
            return function(first, *more)
        torch._dynamo.mark_static(first, 1)
        result: Tensor = compiled(first, *more)
        return result

    return call


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Over the last dimension, times `offset + weight`."""
    rows: Tensor = _RMSNorm.apply(hidden.flatten(0, -2), weight, eps, offset)
    return rows.view(hidden.shape)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`states` are [batch, heads, tokens, head size], and the others [batch or 1, tokens, head size]."""
    batch, heads, tokens, size = states.shape
    cos, sin = (part.expand(batch, tokens, size).reshape(-1, 1, size) for part in (cos, sin))
    rows: Tensor = _Rotary.apply(states.transpose(1, 2).flatten(0, 1), cos, sin)
    return rows.view(batch, tokens, heads, size).transpose(1, 2)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """SwiGLU or GeGLU."""
    rows: Tensor = _Gated.apply(gate.flatten(0, -2), up.flatten(0, -2), activation)
    return rows.view(gate.shape)


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    return (rows.float().square().mean(1, keepdim=True) + eps).rsqrt()


@kernel
def _norm(rows: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return (rows.float() * _inverse_rms(rows, eps) * (weight.float() + offset)).to(rows.dtype)


@kernel
def _norm_rows_grad(grad: Tensor, rows: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    inverse_rms = _inverse_rms(rows, eps)
    normed = rows.float() * inverse_rms
    scaled = grad.float() * (weight.float() + offset)
    return ((scaled - normed * (scaled * normed).mean(1, keepdim=True)) * inverse_rms).to(rows.dtype)


@kernel
def _norm_weight_grad(grad: Tensor, rows: Tensor, eps: float) -> Tensor:
    return (grad.float() * rows.float() * _inverse_rms(rows, eps)).sum(0).to(rows.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
        ctx.save_for_backward(rows)
        ctx.weight = weight  # not a saved tensor, so that ZeRO-3 can free it until it is needed
        ctx.eps = eps
        ctx.offset = offset
        return _norm(any_rows(rows), weight.detach(), eps, offset)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = any_rows(grads[0])
        rows = any_rows(ctx.saved_tensors[0])
        rows_grad = _norm_rows_grad(grad, rows, ctx.weight.detach(), ctx.eps, ctx.offset)
        weight_grad = _norm_weight_grad(grad, rows, ctx.eps) if ctx.needs_input_grad[1] else None
        return rows_grad, weight_grad, None, None


def _rotate_half(rows: Tensor) -> Tensor:
    first, second = rows.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


@kernel
def _rotary(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (rows.float() * cos + _rotate_half(rows.float()) * sin).to(rows.dtype)


@kernel
def _rotary_grad(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (grad.float() * cos - _rotate_half(grad.float() * sin)).to(grad.dtype)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.angles = any_rows(cos), any_rows(sin)
        return _rotary(any_rows(rows), *ctx.angles)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _rotary_grad(any_rows(grads[0]), *ctx.angles), None, None


@kernel
def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (ACTIVATIONS[activation](gate.float()) * up.float()).to(gate.dtype)


@kernel
def _gate_grads(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    activated_grad = grad.float() * up.float()
    if activation == "silu":
        gate_grad = torch.ops.aten.silu_backward(activated_grad, gate.float())
    else:
        gate_grad = torch.ops.aten.gelu_backward(activated_grad, gate.float(), approximate="tanh")
    up_grad = grad.float() * ACTIVATIONS[activation](gate.float())
    return gate_grad.to(gate.dtype), up_grad.to(up.dtype)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Any:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _gate(any_rows(gate), any_rows(up), activation)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = map(any_rows, ctx.saved_tensors)
        return *_gate_grads(any_rows(grads[0]), gate, up, ctx.activation), None


KERNELS = (_norm, _norm_rows_grad, _norm_weight_grad, _rotary, _rotary_grad, _gate, _gate_grads)


class FusedLayers:
    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """Before DeepSpeed wraps the model. It reads no weights, and changes nothing until `install`."""
        self._device = device
        self._dtype = dtype
        self._random = torch.Generator(device).manual_seed(fallback.SEED)
        self._tokens = _TOKENS.get(device.type, 5)
        self.forwards: dict[nn.Module, Forward] = {}
        self.reasons: dict[nn.Module, str | None] = {}  # for each candidate, why it is not fused
        self._compared: set[tuple[Any, ...]] = set()  # the kinds of layer that agree
        for module in model.modules():
            if fuse := self._fuser_of(module):
                self.reasons[module] = why_not(partial(fuse, module))

    def require_compiled(self) -> None:
        for kernel in KERNELS:
            if kernel.failure:
                raise Unsupported(f"torch.compile failed ({kernel.failure})")

    def install(self) -> None:
        for module, forward in self.forwards.items():
            module.forward = forward

    def remove(self) -> None:
        for module in self.forwards:
            del module.forward

    def _fuser_of(self, module: nn.Module) -> Callable[[Any], None] | None:
        if type(module).__name__.endswith("RMSNorm"):
            return self._norm
        if all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn")):
            return self._mlp
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        return self._attention if code and _ROTARY in code.co_names else None

    def _norm(self, norm: Any) -> None:
        eps: Any = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        tensors = dict(norm.named_parameters()) | dict(norm.named_buffers())
        if eps is None or list(tensors) != ["weight"] or len(full_shape(norm.weight)) != 1:
            raise Unsupported("it has more or less than a weight and an epsilon")
        (width,) = full_shape(norm.weight)

        def own(hidden: Tensor, weight: Tensor) -> Any:
            return functional_call(norm, {"weight": weight}, hidden)

        ones = torch.ones(1, 1, width, device=self._device)
        at_zero = own(ones, 0 * ones[0, 0])
        if not isinstance(at_zero, Tensor):
            raise Unsupported("it has several outputs")
        offset = float(at_zero.mean().round())  # 1 in Gemma
        options = [item for item in vars(norm).items() if isinstance(item[1], int | float | str | None)]
        fused = partial(rms_norm, eps=eps, offset=offset)
        self._compare((type(norm), width, *options), own, fused, [(1, self._tokens, width), (width,)])
        self.forwards[norm] = lambda hidden: rms_norm(hidden, norm.weight, eps, offset)

    def _mlp(self, mlp: Any) -> None:
        activation = _activation_of(mlp)
        width = getattr(mlp.gate_proj, "out_features", None)
        if not (activation and width):
            raise Unsupported("it is neither SwiGLU nor GeGLU")

        def own(gate: Tensor, up: Tensor) -> Any:
            # An MLP that uses anything else, such as dropout or a limit, fails on this stand-in.
            layers = {"gate_proj": lambda _: gate, "up_proj": lambda _: up, "down_proj": lambda inner: inner}
            return type(mlp).forward(SimpleNamespace(**layers, act_fn=mlp.act_fn), gate)

        fused = partial(gated, activation=activation)
        self._compare((type(mlp), width, activation), own, fused, [(1, self._tokens, width)] * 2, spread=4)
        self.forwards[mlp] = lambda hidden: mlp.down_proj(gated(mlp.gate_proj(hidden), mlp.up_proj(hidden), activation))

    def _attention(self, attention: Any) -> None:
        forward = inspect.unwrap(type(attention).forward)
        own = forward.__globals__.get(_ROTARY)
        size = getattr(attention, "head_dim", None)
        query_heads = getattr(getattr(attention, "config", None), "num_attention_heads", None)
        if not (own and size and query_heads):
            raise Unsupported("it applies rotary positions in its own way")
        key_heads = getattr(attention.config, "num_key_value_heads", None) or query_heads
        fused = partial(_rotate_both, own)

        def on_angles(apply: Forward, query: Tensor, key: Tensor) -> Tensor:
            angles = torch.arange(self._tokens * (size // 2), device=self._device).view(1, self._tokens, -1)
            cos, sin = (part.repeat(1, 1, 2).to(self._dtype) for part in (angles.cos(), angles.sin()))
            turned = apply(query.transpose(1, 2), key.transpose(1, 2), cos, sin)
            if not isinstance(turned, tuple):
                raise Unsupported("it turns queries and keys apart")
            return torch.cat(turned, dim=1)

        shapes = [(1, self._tokens, heads, size) for heads in (query_heads, key_heads)]
        self._compare((own, *shapes), partial(on_angles, own), partial(on_angles, fused), shapes)
        self.forwards[attention] = MethodType(_with_global(forward, _ROTARY, fused), attention)

    def _noise(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self._device, dtype=self._dtype)

    @torch.enable_grad()
    def _compare(
        self, kind: tuple[Any, ...], own: Forward, fused: Forward, shapes: Sequence[Sequence[int]], spread: float = 1
    ) -> None:
        """Values and gradients, on random inputs of these shapes."""
        if kind in self._compared:
            return
        inputs = [(spread * self._noise(shape)).requires_grad_() for shape in shapes]
        expected = own(*inputs)
        found = fused(*inputs)
        if not isinstance(expected, Tensor) or (expected.shape, expected.dtype) != (found.shape, found.dtype):
            raise Unsupported("its output has another form")
        upstream = self._noise(expected.shape)
        grads = [torch.autograd.grad(output, inputs, upstream, materialize_grads=True) for output in (expected, found)]
        for wanted, got in [(expected, found), *zip(*grads, strict=True)]:
            error = float(torch.dist(wanted.detach().float(), got.detach().float()) / wanted.detach().float().norm())
            if not error <= _TOLERANCE[self._dtype]:
                raise Unsupported(f"its values or gradients differ from the fused ones by {error:.2%}")
        self._compared.add(kind)


def _activation_of(mlp: Any) -> str | None:
    if isinstance(mlp.act_fn, nn.Module) and mlp.act_fn.state_dict():
        return None
    points = torch.linspace(-4, 4, 17)
    own = mlp.act_fn(points)
    return next((name for name, act in ACTIVATIONS.items() if torch.allclose(act(points), own, atol=1e-6)), None)


def _rotate_both(own: Forward, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or cos.shape[1:] != query.shape[2:]:  # another layout, or only a part of each head turns
        return own(query, key, cos, sin, *args, **kwargs)
    return rotate(query, cos, sin), rotate(key, cos, sin)


def _with_global(function: Any, name: str, value: Any) -> FunctionType:
    """A copy that finds `value` under that name. Patching its module would change every model in the process."""
    names = function.__globals__ | {name: value}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
