"""One role (actor, critic, reference, reward) on DeepSpeed.

Callers hand every rank the same global batch. The engine alone knows about micro-batches, global normalisation and
keeping ranks in step.
"""

import io
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import deepspeed
import torch
from torch import Tensor, nn

from dsrlhf.algorithms.schedule import lr_factor
from dsrlhf.config.sections import ModelSettings, OptimSettings
from dsrlhf.data.batching import plan_micro_batches
from dsrlhf.data.prefixes import plan_with_shared_openings
from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.engine.activations import Activations
from dsrlhf.engine.blocks import gather_by_block
from dsrlhf.engine.fitting import fit_to_model
from dsrlhf.engine.flops import FlopCounter
from dsrlhf.engine.frozen_base import FrozenBase
from dsrlhf.engine.loading import load_network, quantize_frozen
from dsrlhf.engine.memory import free_memory, move_from_files
from dsrlhf.engine.new_tokens import fill_fresh_rows, train_token_rows
from dsrlhf.engine.optimizer import Optimizer
from dsrlhf.engine.out_of_memory import forget_interrupted_pass, is_out_of_memory
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.engine.starting_adapter import keep_as_reference, load_adapter
from dsrlhf.errors import Diverged, DsrlhfError
from dsrlhf.models.fused_layers import FusedLayers
from dsrlhf.models.lora import add_lora
from dsrlhf.models.lora_linear import fuse_adapters
from dsrlhf.models.network import ForwardPath, Network, count_weights
from dsrlhf.models.router_loss import recording
from dsrlhf.models.scorer import Scorer

N = TypeVar("N", bound=Network)
T = TypeVar("T")

# The loss of each token or pair in a micro-batch, and other figures per token or pair to average alike.
LossFn = Callable[[PackedBatch], tuple[Tensor, dict[str, Tensor]]]
_SPARED = "spared tokens"  # summed over the ranks along with the figures
MicroBatches = Iterator[tuple[PackedBatch, bool]]  # each with whether it counts


@dataclass(frozen=True)
class Update:
    """Means over the global batch."""

    loss: float
    grad_norm: float  # before clipping
    figures: dict[str, float]
    kept: Tensor | None = None  # the figure asked for, laid out as `Engine.infer` would give it


class _Output(NamedTuple):
    """Of one micro-batch."""

    indices: list[int]
    sizes: list[int] | int  # how many of the values each sequence has
    values: Tensor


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
        load: Callable[[torch.dtype], N],
        optim: OptimSettings | None = None,
        base: FrozenBase | None = None,
        targets: Collection[int] = (),
    ) -> None:
        """Without `optim` the model is frozen. A scorer takes from `base` whatever weights it has in common with it.

        `targets` are the tokens that a policy is to learn to write.
        """
        self.setup, self.world, self._optim = setup, setup.world, optim
        network, self.notes = load_network(load, setup, optim)  # notes: where it is not run in the usual way
        self.network = network
        training = setup.model if optim else None
        fill_fresh_rows(network)
        network.model.requires_grad_(optim is not None)
        network.freeze_other_modalities()
        self.activations = Activations(network, setup) if training else None
        device = self.world.device
        fused = FusedLayers(network.model, device, setup.dtype) if setup.engine.fuses_layers(device.type) else None
        if training and training.lora_rank:
            self._add_adapter(training, targets)
        self.borrowed = base.lend_to(network, setup) if base and isinstance(network, Scorer) else 0.0
        quantize_frozen(network, setup, isinstance(network, Scorer))
        if setup.zero_stage < 3:
            move_from_files(network.model, self.world.device, base.weights.values() if base else ())
        has_whole_blocks = setup.zero_stage < 3 or gather_by_block(network)
        if has_whole_blocks:
            fuse_adapters(network.model)

        trainable = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
        self._optimizer = Optimizer(trainable, optim, setup) if optim else None
        adamw = self._optimizer.adamw if self._optimizer else None
        config = setup.config(optim, count_weights(trainable))
        with redirect_stdout(io.StringIO()):  # for a frozen bf16 model, it prints memory figures past its logger
            self._ds, *_ = deepspeed.initialize(model=_Root(network.model), optimizer=adamw, config=config)
        free_memory()  # what loading left, and the weights that borrowed ones replaced
        if self._optimizer:
            self._optimizer.wrapped_by(self._ds.optimizer)
        self.notes += fit_to_model(network, setup, training, fused, has_whole_blocks, self._attempt)
        self._flop_counter = FlopCounter(network)
        self.flops = 0.0  # of all updates so far, over all ranks

    def _add_adapter(self, training: ModelSettings, targets: Collection[int]) -> None:
        network, setup = self.network, self.setup
        adapter = network.source.adapter if training.adapter else None
        add_lora(network, training, setup.dtype, setup.seed, adapter)
        self.notes += train_token_rows(network, targets, adapter, self.world, training.train_token_rows)
        if adapter:
            load_adapter(network, adapter)
        if adapter and network.source.adapter_is_reference and not isinstance(network, Scorer):
            keep_as_reference(network, adapter, self.world.device)

    @property
    def optimizer(self) -> Optimizer:
        assert self._optimizer is not None, "a frozen engine has no optimizer"
        return self._optimizer

    def _attempt(self, test: Callable[[], bool]) -> bool:
        results: list[bool] = []
        try:
            with torch.no_grad():
                self._ds(lambda: results.append(test()))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # any failure of a model's code means that this path does not suit it
            results = [False]
        self.release()
        return all(self.world.gather(results[0]))

    def _over_micro_batches(
        self, batch: Sequence[Tokens], together: int, work: Callable[[MicroBatches], T], trains: bool = False
    ) -> T:
        """`work` on this rank's micro-batches, and again on smaller ones if it runs out of memory.

        Runs of `together` sequences are never parted.
        """
        items = [range(start, start + together) for start in range(0, len(batch), together)]
        padded = self.network.path is not ForwardPath.PACKED
        lengths = [[len(batch[index]) for index in item] for item in items]
        sizes = [max(item) * together if padded else sum(item) for item in lengths]

        def pack(members: list[int]) -> tuple[PackedBatch, bool]:
            # Ranks must make the same calls, so one that has run out repeats the smallest item, for nothing.
            indices = [index for member in members or [sizes.index(min(sizes))] for index in items[member]]
            return PackedBatch.pack(batch, indices, self.world.device), bool(members)

        # The ranks of a sequence group work on the same micro-batches, which may be larger in proportion.
        sharing = self.network.sequence_group.size if self.network.sequence_group else 1
        activations = self.activations if trains else None
        failed = False
        while True:
            budget = activations.fit(sizes, sharing) if activations else self.setup.tokens_per_micro_batch
            plan = self._plan([batch[item[0]] for item in items], sizes, budget * sharing, self.world.size // sharing)
            try:
                if failed and trains:
                    self.idle_step()  # drops the gradients summed so far
                return work(map(pack, plan[self.world.rank // sharing]))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            failed = True
            shared = [[sizes[member] for member in members] for share in plan for members in share if len(members) > 1]
            loads = (max(load) * len(load) if padded else sum(load) for load in shared)
            splittable = math.ceil(max(loads, default=0) / sharing)
            self.setup.memory.lower(self.world, budget, splittable, activations.reducible if activations else 0)
            forget_interrupted_pass(self._ds)
            self.release()
            free_memory()

    def _plan(self, firsts: Sequence[Tokens], sizes: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
        """Item numbers by rank and micro-batch. `firsts` has each item's first sequence."""
        padded, most_items = self.network.path is not ForwardPath.PACKED, self.setup.micro_batch_size
        if padded or most_items or self.network.sequence_group:
            return plan_micro_batches(sizes, budget, ranks, padded, most_items)
        return plan_with_shared_openings([first.ids for first in firsts], sizes, budget, ranks)

    @torch.no_grad()
    def infer(
        self, batch: Sequence[Tokens], fn: Callable[[PackedBatch], Tensor], per: Literal["token", "sequence"] = "token"
    ) -> Tensor:
        """`fn` over the batch, on the CPU of every rank: [sequences], or right-padded [sequences, most loss tokens].

        Any further dimensions of what `fn` returns come last.
        """

        def compute(micro_batches: MicroBatches) -> list[_Output]:
            outputs = []
            for packed, counts in micro_batches:
                values = self._ds(partial(fn, packed))
                if counts:
                    outputs.append(_Output(packed.indices, packed.loss_counts if per == "token" else 1, values))
            return outputs

        mine = self._over_micro_batches(batch, 1, compute)
        self.release()
        table = self._table(mine)
        return table if per == "token" else table[:, 0]

    def _table(self, outputs: Sequence[_Output]) -> Tensor:
        """Every rank's rows, in the batch's order. Until here, no micro-batch has waited for the device."""
        world = self.world
        mine = [part.flatten() for output in outputs for part in output.values.float().cpu().split(output.sizes)]
        parts = world.gather_rows(mine, torch.float32)
        # A rank with nothing to compute does not know what further dimensions the values have.
        shapes = world.gather([(output.indices, output.values.shape[1:]) for output in outputs])
        places = [(index, shape) for share in shapes for indices, shape in share for index in indices]
        found = {index: part.view(-1, *shape) for (index, shape), part in zip(places, parts, strict=True)}
        return nn.utils.rnn.pad_sequence([found[index] for index in sorted(found)], batch_first=True)

    def set_lr(self, step: int, total_steps: int, factor: float = 1.0) -> float:
        """Move to the schedule's rate for `step` (from 1), times `factor`, and return it."""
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
        )
        lr = optim.peak_lr * scheduled * factor
        for group in self._ds.optimizer.param_groups:
            group["lr"] = lr
        return lr

    def update(
        self, batch: Sequence[Tokens], loss_fn: LossFn, per: Literal["token", "pair"] = "token", keep: str | None = None
    ) -> Update:
        """One optimizer step on the mean loss per loss token, or per pair of neighbouring sequences.

        `keep` names a figure to return for each loss token, in place of its mean.
        """
        count = sum(tokens.loss_count for tokens in batch) if per == "token" else len(batch) // 2
        if count == 0:
            return Update(0.0, 0.0, {})  # a step would still move the weights, by momentum

        group, router_loss, tokens = self.network.sequence_group, self.network.router_loss, sum(map(len, batch))
        reports = not (group and group.rank)  # the ranks of a sequence group all have the same figures
        kept: list[_Output] = []

        def sum_gradients(micro_batches: MicroBatches) -> dict[str, Tensor]:
            sums: dict[str, Tensor] = {}
            kept.clear()
            for packed, counts in micro_batches:

                def forward(packed: PackedBatch = packed, counts: bool = counts) -> Tensor:
                    with recording(router_loss) as terms:
                        losses, figures = loss_fn(packed)
                    total, figures = losses.sum(), figures | {"loss": losses}
                    if keep:
                        output = _Output(packed.indices, packed.loss_counts, figures.pop(keep).detach())
                        if counts:
                            kept.append(output)
                    if router_loss:
                        figures["router_aux_loss"] = terms[0] * (count / tokens)  # a mean over all tokens
                        total = total + router_loss.coef * figures["router_aux_loss"]
                    figures[_SPARED] = torch.tensor(self.network.spared_tokens(packed))
                    for name, values in figures.items():
                        sums[name] = sums.get(name, 0) + values.detach().sum(dtype=torch.float64) * (counts and reports)
                    # DeepSpeed averages over ranks.
                    return total * (counts * self.world.size / count)

                self._ds.backward(self._ds(forward), scale_wrt_gas=False)
            return sums

        sums = self._over_micro_batches(batch, 1 if per == "token" else 2, sum_gradients, trains=True)
        self._step()

        totals: Counter[str] = Counter()
        for share in self.world.gather({name: total.item() for name, total in sums.items()}):
            totals.update(share)
        self.flops += self._flop_counter.of(batch, totals.pop(_SPARED))
        means = {name: total / count for name, total in totals.items()}
        update = Update(means.pop("loss"), self._grad_norm(), means, self._table(kept) if keep else None)
        if not math.isfinite(update.loss + update.grad_norm):
            raise Diverged(
                f"Training diverged: the loss is {update.loss:g} and the gradient norm {update.grad_norm:g}. "
                "Lower the learning rate.",
                {"loss": update.loss, "grad_norm": update.grad_norm},
            )
        return update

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
        for parameter in module.parameters():
            self.optimizer.write(parameter, "weight", self.optimizer.read(parameter, "weight") * factor)

    def idle_step(self) -> None:
        """Take DeepSpeed through a step that changes nothing. It clears the gradients and sets up optimizer state."""
        batch = PackedBatch.pack([Tokens.of([0, 0], [False, True])], [0], self.world.device)
        with self.optimizer.idle():
            self._ds.backward(self._ds(lambda: self.network.outputs(batch).sum() * 0), scale_wrt_gas=False)
            self._step()

    def _grad_norm(self) -> float:
        if not self._ds.was_step_applied():
            return math.nan  # DeepSpeed skips a non-finite step without a word
        return self.optimizer.own_grad_norm if self.setup.clips_itself else float(self._ds.get_global_grad_norm())

    def release(self) -> None:
        """Free the weights that ZeRO-3 keeps gathered in case they are needed again soon."""
        if self.setup.zero_stage == 3:
            # The DeepSpeed engine's method of this name adds a full garbage collection, which takes half a second.
            self._ds.optimizer.empty_partition_cache()

    def close(self) -> None:
        self._ds.destroy()
