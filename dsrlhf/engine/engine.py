"""One role (actor, critic, reference, reward) on DeepSpeed.

Callers hand every rank the same global batch. The engine alone knows about micro-batches, global normalisation and
keeping ranks in step.
"""

import io
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import deepspeed
import torch
from torch import Tensor, nn

from dsrlhf.algorithms.schedule import lr_factor
from dsrlhf.config.model import ModelSettings
from dsrlhf.config.sections import OptimSettings
from dsrlhf.data.image_tokens import has_images
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.engine.activations import Activations
from dsrlhf.engine.execution import choose_execution
from dsrlhf.engine.expert_parallel import send_tokens_to_experts
from dsrlhf.engine.flops import FlopCounter
from dsrlhf.engine.frozen_base import FrozenBase
from dsrlhf.engine.loading import (
    Kind,
    fill_fresh_rows,
    gather_by_block,
    keep_as_reference,
    keeping_fp32_weights,
    load_adapter,
    load_network,
    move_buffers,
    quantize_frozen,
    train_token_rows,
)
from dsrlhf.engine.memory import forget_interrupted_pass, free_memory, move_from_files
from dsrlhf.engine.micro_batches import Items
from dsrlhf.engine.optimizer import Optimizer
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.engine.tower import require_tower, start_tower
from dsrlhf.errors import Diverged, DsrlhfError, is_out_of_memory
from dsrlhf.models.experts import recording
from dsrlhf.models.fallback import why_not
from dsrlhf.models.fused_layers import FusedLayers
from dsrlhf.models.lora import add_lora, dropping_out
from dsrlhf.models.lora_linear import fuse_adapters
from dsrlhf.models.network import Network, count_weights
from dsrlhf.models.path_check import add_replay
from dsrlhf.models.scorer import Scorer
from dsrlhf.models.source import ModelSource

N = TypeVar("N", bound=Network)
T = TypeVar("T")

# Each with whether it is real. Ranks must make the same calls, so a rank with too few gets dummies, which are ignored.
MicroBatches = Iterator[tuple[PackedBatch, bool]]
_FLOPS = "flops"  # summed over the ranks along with the metrics
_FORWARD_COST = 0.45  # of a forward and a backward pass, under LoRA. It is less where every weight trains


class LossOutput(NamedTuple):
    """Of one micro-batch."""

    losses: Tensor  # of each loss token, sequence or pair
    metrics: Mapping[str, Tensor] = {}  # of the same shape, and averaged like it
    outputs: Tensor | None = None  # [loss tokens]; such as log-probs, which spare a forward pass of their own


LossFn = Callable[[PackedBatch], LossOutput]


@dataclass(frozen=True)
class Update:
    """Means over the global batch."""

    loss: float
    grad_norm: float  # before clipping
    metrics: dict[str, float]
    outputs: Tensor | None = None  # [loss tokens]; the loss function's, as `Engine.infer` would give them


class _MicroBatchValues(NamedTuple):
    """Of one micro-batch."""

    indices: list[int]
    sizes: list[int] | int  # how many of the values each sequence has
    values: Tensor


@dataclass
class _Totals:
    """Of one rank's micro-batches."""

    sums: dict[str, Tensor] = field(default_factory=dict)  # of the loss and the metrics
    outputs: list[_MicroBatchValues] = field(default_factory=list)
    has_outputs: bool = False  # a rank with only dummies must gather too


class _Root(nn.Module):
    """DeepSpeed expects each use of a model to be one forward call of the module that it wraps."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Engine(Generic[N]):
    def __init__(
        self,
        setup: EngineSetup,
        kind: Kind[N],
        source: ModelSource,
        optim: OptimSettings | None = None,
        base: FrozenBase | None = None,
        targets: Collection[int] = (),
    ) -> None:
        """Without `optim` the model is frozen. It takes from `base` whatever weights it has in common with it.

        `targets` are the ids of the tokens that a policy is trained to generate.
        """
        self.setup = setup
        self.world = setup.world
        self._optim = optim
        network, self.notes = load_network(kind, source, setup, optim)  # notes: how it is run, for the user
        self.network = network
        training = setup.model if optim else None
        fill_fresh_rows(network, setup.mesh)
        network.model.requires_grad_(optim is not None)
        if training and training.train_vision:
            require_tower(network, "model.train_vision is set")
            network.trains_vision = True
        network.freeze_other_modalities()
        self.activations = Activations(network, setup, trains=bool(training))
        device = self.world.device
        fused = FusedLayers(network.model, device, setup.dtype) if setup.engine.fuses_layers(device.type) else None
        if training and training.lora_rank:
            self._add_adapter(training, targets)
        self.borrowed = base.lend_to(network, setup) if base else 0.0
        quantize_frozen(network, setup, isinstance(network, Scorer))
        send_tokens_to_experts(network.model)
        move_buffers(network, device)
        if setup.zero_stage < 3:
            move_from_files(network.model, self.world.device, base.weights.values() if base else ())
        has_whole_blocks = setup.zero_stage < 3 or gather_by_block(network)
        if has_whole_blocks:
            fuse_adapters(nn.ModuleList(network.blocks.values()))

        trainable = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
        self._optimizer = Optimizer(trainable, optim, setup) if optim else None
        adamw = self._optimizer.adamw if self._optimizer else None
        config = setup.config(optim, count_weights(trainable))
        # For a frozen bf16 model, it prints its memory use, bypassing its logger.
        with redirect_stdout(io.StringIO()), keeping_fp32_weights(network, setup, config):
            self._ds, *_ = deepspeed.initialize(model=_Root(network.model), optimizer=adamw, config=config)
        free_memory()  # what loading left, and the weights that borrowed ones replaced
        if self._optimizer:
            self._optimizer.wrapped_by(self._ds.optimizer)
        self.notes += choose_execution(network, setup, training, fused, has_whole_blocks, self._why_not)
        self.mesh = setup.mesh if network.sequence_group else setup.mesh.with_whole_sequences()
        if network.trains_vision:
            start_tower(network, setup, self._why_not)
        self._flop_counter = FlopCounter(network)
        self.flops = 0.0  # of all updates so far, over all ranks
        self.version = 0  # rises just before the weights change

    def _add_adapter(self, training: ModelSettings, targets: Collection[int]) -> None:
        network = self.network
        setup = self.setup
        adapter = network.source.adapter if training.adapter else None
        add_lora(network, training, setup.dtype, setup.seed, adapter)
        self.notes += train_token_rows(network, targets, adapter, setup.mesh, training.train_token_rows)
        if adapter:
            load_adapter(network, adapter, setup.mesh)
        if adapter and network.source.adapter_is_reference and not isinstance(network, Scorer):
            keep_as_reference(network, adapter, self.world.device)

    @property
    def optimizer(self) -> Optimizer:
        assert self._optimizer is not None, "a frozen engine has no optimizer"
        return self._optimizer

    def _why_not(self, test: Callable[[], object]) -> str | None:
        """Collective. Why a start-up check fails, on the first rank where it does."""
        reasons: list[str | None] = []
        with torch.no_grad():
            # If an error left DeepSpeed's forward call, ZeRO-3 would count every later use of a weight as part of it.
            self._ds(lambda: reasons.append(why_not(test)))
        self.release()
        return next(filter(None, self.world.gather(reasons[0])), None)

    def start_replay(self) -> str | None:
        """Collective. Sequences then take the experts of their `routing`. Returns why they cannot."""
        return add_replay(self.network, self._why_not, self.world.device, self.setup.dtype)

    def _items(self, batch: list[Sequence], items: list[list[int]]) -> Items:
        sequences = [[batch[index] for index in item] for item in items]
        return Items(sequences, self.network, self.mesh, self.setup.micro_batch_size)

    def _over_micro_batches(
        self, batch: list[Sequence], items: list[list[int]], work: Callable[[MicroBatches], T], trains: bool = False
    ) -> T:
        """`work` on this rank's micro-batches, and again on smaller ones if it runs out of memory.

        An item is the indices of sequences that stay in one micro-batch, such as a preference pair.
        """
        if not self.network.tower and any(has_images(tokens.ids) for tokens in batch):
            self.release()
            start_tower(self.network, self.setup, self._why_not)
        sized = self._items(batch, items)

        def pack(members: list[int]) -> tuple[PackedBatch, bool]:
            is_real = bool(members)
            if not is_real:
                members = [sized.sizes.index(min(sized.sizes))]  # the cheapest dummy
            indices = [index for member in members for index in items[member]]
            return PackedBatch.pack(batch, indices, self.world.device), is_real

        activations = self.activations
        is_retry = False
        while True:
            budget, split = activations.for_update(sized) if trains else activations.for_inference(sized)
            try:
                if is_retry and trains:
                    self.idle_step()  # drops the gradients summed so far
                return work(map(pack, split.micro_batches))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            is_retry = True
            self.setup.memory.lower(self.world, budget, split.splittable, activations.reducible if trains else 0)
            forget_interrupted_pass(self._ds)
            self.release()
            free_memory()

    @torch.no_grad()
    def infer(
        self, batch: list[Sequence], fn: Callable[[PackedBatch], Tensor], per: Literal["token", "sequence"] = "token"
    ) -> Tensor:
        """`fn` over the batch, on the CPU of every rank: [loss tokens], or [sequences].

        Any further dimensions of what `fn` returns come last.
        """

        def compute(micro_batches: MicroBatches) -> list[_MicroBatchValues]:
            outputs = []
            for packed, is_real in micro_batches:
                values = self._ds(partial(fn, packed))
                if is_real:
                    outputs.append(
                        _MicroBatchValues(packed.indices, packed.loss_counts if per == "token" else 1, values)
                    )
            return outputs

        mine = self._over_micro_batches(batch, [[index] for index in range(len(batch))], compute)
        self.release()
        return self._gather_outputs(mine)

    def _gather_outputs(self, outputs: list[_MicroBatchValues]) -> Tensor:
        """Every rank's rows, in the batch's order. Until here, no micro-batch has waited for the device."""
        world = self.world
        mine = [part.flatten() for output in outputs for part in output.values.split(output.sizes)]
        parts = world.gather_rows(mine, torch.float32)
        # A rank with nothing to compute does not know what further dimensions the values have.
        shapes = world.gather([(output.indices, output.values.shape[1:]) for output in outputs])
        places = [(index, shape) for share in shapes for indices, shape in share for index in indices]
        found = {index: part.view(-1, *shape) for (index, shape), part in zip(places, parts, strict=True)}
        return torch.cat([found[index] for index in sorted(found)])

    def set_lr(self, step: int, total_steps: int, factor: float = 1.0) -> float:
        """Move to the schedule's learning rate for `step` (from 1), times `factor`, and return it."""
        optim = self._optim
        assert optim is not None, "a frozen engine has no learning rate"
        scheduled = lr_factor(
            step,
            total_steps,
            optim.schedule,
            optim.warmup_ratio,
            optim.min_lr_ratio,
            optim.warmup_steps,
            optim.warmup_from_zero,
            optim.warmup_round_up,
        )
        lr = optim.peak_lr * scheduled * factor
        for group in self._ds.optimizer.param_groups:
            group["lr"] = lr
        return lr

    def update(
        self,
        batch: list[Sequence],
        loss_fn: LossFn,
        per: Literal["token", "sequence", "pair"] = "token",
        no_gradient: Collection[int] = (),
    ) -> Update:
        """One optimizer step on the mean loss per loss token, per sequence, or per pair of neighbouring sequences.

        `no_gradient` has the indices of sequences whose gradient is known to be 0. They still count in every mean.
        """
        size = 2 if per == "pair" else 1
        count = sum(tokens.loss_count for tokens in batch) if per == "token" else len(batch) // size
        if count == 0:
            return Update(0.0, 0.0, {})  # a step would still move the weights, by momentum

        reports_metrics = self.mesh.sequence_rank == 0  # the ranks of a sequence group all compute the same ones
        router_loss = self.network.router_loss
        total_tokens = sum(map(len, batch))

        def forward(packed: PackedBatch, is_real: bool, totals: _Totals) -> Tensor:
            with recording(router_loss) as router_terms:
                losses, own_metrics, outputs = loss_fn(packed)
            loss = losses.sum()
            metrics = {**own_metrics, "loss": losses}
            totals.has_outputs = outputs is not None
            if is_real and outputs is not None:
                totals.outputs.append(_MicroBatchValues(packed.indices, packed.loss_counts, outputs.detach()))
            if router_loss:
                metrics["router_aux_loss"] = router_terms[0] * (count / total_tokens)  # a mean over all tokens
                loss = loss + router_loss.coef * metrics["router_aux_loss"]
            metrics[_FLOPS] = torch.tensor(self._flop_counter.of(packed, torch.is_grad_enabled()))
            if is_real and reports_metrics:
                for name, values in metrics.items():
                    totals.sums[name] = totals.sums.get(name, 0) + values.detach().sum(dtype=torch.float64)
            # DeepSpeed averages gradients over the ranks, and the global mean needs their sum.
            return loss * (self.world.size / count if is_real else 0.0)

        def add_up(micro_batches: MicroBatches) -> _Totals:
            totals = _Totals()
            for packed, is_real in micro_batches:
                loss = self._ds(partial(forward, packed, is_real, totals))
                if torch.is_grad_enabled():
                    self._ds.backward(loss, scale_wrt_gas=False)
            return totals

        items = [list(range(start, start + size)) for start in range(0, len(batch), size)]
        learning, forward_only = self._by_need_of_backward(batch, items, set(no_gradient))
        passes = []
        with self._dropout():
            if forward_only:
                with torch.no_grad():
                    passes.append(self._over_micro_batches(batch, forward_only, add_up))
                self.release()
            passes.append(self._over_micro_batches(batch, learning, add_up, trains=True))
        self.version += 1
        self._step()

        sums: Counter[str] = Counter()
        for of_rank in self.world.gather([{name: sum_.item() for name, sum_ in own.sums.items()} for own in passes]):
            for of_pass in of_rank:
                sums.update(of_pass)
        self.flops += sums.pop(_FLOPS)
        means = {name: total / count for name, total in sums.items()}
        mine = [output for totals in passes for output in totals.outputs]
        outputs = self._gather_outputs(mine) if passes[-1].has_outputs else None
        update = Update(means.pop("loss"), self._grad_norm(), means, outputs)
        if not math.isfinite(update.loss + update.grad_norm):
            raise Diverged(
                f"Training diverged: the loss is {update.loss:g} and the gradient norm {update.grad_norm:g}. "
                "Lower the learning rate.",
                {"loss": update.loss, "grad_norm": update.grad_norm},
            )
        return update

    def _dropout(self) -> AbstractContextManager[None]:
        share = self.setup.model.lora_dropout if self.setup.model else 0.0
        if not share:
            return nullcontext()
        steps = max(self.world.gather(self.optimizer.steps))  # a rank may hold no shard
        return dropping_out(self.network, share, (self.setup.seed, steps), self.world.device)

    def _by_need_of_backward(
        self, batch: list[Sequence], items: list[list[int]], no_gradient: set[int]
    ) -> tuple[list[list[int]], list[list[int]]]:
        """The items that get a backward pass, and those that are spared it.

        None is spared where that would cost more, by repeating a prefix that it shares with the others.
        """
        learning = [item for item in items if not no_gradient.issuperset(item)]
        spared = [item for item in items if no_gradient.issuperset(item)]
        if not learning:  # the optimizer still steps, by its momentum, and DeepSpeed needs a backward pass for that
            learning = [spared.pop()]
        if not spared or self.network.router_loss:
            return items, []
        apart = self._items(batch, learning).tokens + _FORWARD_COST * self._items(batch, spared).tokens
        return (learning, spared) if apart < self._items(batch, items).tokens else (items, [])

    def _step(self) -> None:
        try:
            self._ds.step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Some weights may have moved already, and no token budget changes what this step needs.
            raise DsrlhfError("Out of memory in the optimizer. Use LoRA, offload_optimizer or more devices.") from None

    def scale_weights(self, module: nn.Module, factor: float) -> None:
        """Collective. Multiplies the weights of a module that trains."""
        self.release()
        self.version += 1
        for parameter in module.parameters():
            self.optimizer.write(parameter, "weight", self.optimizer.read(parameter, "weight") * factor)

    def idle_step(self) -> None:
        """Take DeepSpeed through a step that changes nothing. It clears the gradients and sets up optimizer state."""
        batch = PackedBatch.pack([Sequence.of([0, 0], [False, True])], [0], self.world.device)
        with self.optimizer.idle():
            self._ds.backward(self._ds(lambda: self.network.outputs(batch).sum() * 0), scale_wrt_gas=False)
            self._step()

    def _grad_norm(self) -> float:
        if not self._ds.was_step_applied():
            return math.nan  # DeepSpeed silently skips a non-finite step
        return self.optimizer.own_grad_norm if self.setup.clips_itself else float(self._ds.get_global_grad_norm())

    def release(self) -> None:
        """Free the weights that ZeRO-3 keeps gathered in case they are needed again soon."""
        if self.setup.zero_stage == 3:
            # The DeepSpeed engine's method of this name adds a full garbage collection, which takes half a second.
            self._ds.optimizer.empty_partition_cache()

    def close(self) -> None:
        self._ds.destroy()
