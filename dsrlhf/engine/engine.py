"""One role (actor, critic, reference, reward) on DeepSpeed.

Callers hand every rank the same global batch. The engine alone knows about micro-batches, global normalisation and
keeping ranks in step.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import deepspeed
import torch
from torch import Tensor, nn

from dsrlhf.algorithms.schedule import lr_factor
from dsrlhf.config.sections import OptimSettings
from dsrlhf.data.batching import plan_micro_batches
from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.engine.blocks import gather_by_block
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import DsrlhfError
from dsrlhf.models.lora import add_lora
from dsrlhf.models.network import ForwardPath, Network
from dsrlhf.models.path_check import choose_path

N = TypeVar("N", bound=Network)

# The loss of each token or pair in a micro-batch, and other figures per token or pair to average alike.
LossFn = Callable[[PackedBatch], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class Update:
    """Means over the global batch."""

    loss: float
    grad_norm: float  # before clipping
    figures: dict[str, float]


class _Root(nn.Module):
    """DeepSpeed expects each use of a model to be one forward call of the module that it wraps."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Engine(Generic[N]):
    def __init__(
        self, setup: EngineSetup, load: Callable[[torch.dtype], N], optim: OptimSettings | None = None
    ) -> None:
        """Without `optim` the model is frozen."""
        self.setup, self.world, self._optim = setup, setup.world, optim
        with setup.sharded_loading(optim):
            self.network = network = load(setup.dtype)
        network.model.requires_grad_(optim is not None)
        if optim and setup.model.lora_rank:
            add_lora(network, setup.model, setup.dtype, setup.seed)
        if optim and setup.model.gradient_checkpointing:
            network.checkpoint_blocks()
        if setup.zero_stage == 3:
            gather_by_block(network)

        self._trainable = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
        self._own_grad_norm = 0.0
        optimizer = self._adamw(optim) if optim else None
        self._ds, *_ = deepspeed.initialize(model=_Root(network.model), optimizer=optimizer, config=setup.config(optim))
        choose_path(network, self._attempt, self.world.device, setup.dtype)

    def _adamw(self, optim: OptimSettings) -> torch.optim.AdamW:
        def is_matrix(parameter: Tensor) -> bool:
            return len(getattr(parameter, "ds_shape", parameter.shape)) > 1

        groups = [
            {"params": [p for p in self._trainable if is_matrix(p)], "weight_decay": optim.weight_decay},
            {"params": [p for p in self._trainable if not is_matrix(p)], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=optim.peak_lr, betas=optim.betas, eps=optim.eps)

        def clip(*_: Any) -> None:
            self._own_grad_norm = float(nn.utils.clip_grad_norm_(self._trainable, optim.clip_grad or math.inf))

        if self.setup.clips_itself:
            optimizer.register_step_pre_hook(clip)
        return optimizer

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

    def _micro_batches(self, batch: Sequence[Tokens], together: int) -> Iterator[tuple[PackedBatch, bool]]:
        """This rank's micro-batches, and whether each counts. Runs of `together` sequences are never parted."""
        items = [range(start, start + together) for start in range(0, len(batch), together)]
        padded = self.network.path is not ForwardPath.PACKED
        lengths = [[len(batch[index]) for index in item] for item in items]
        sizes = [max(item) * together if padded else sum(item) for item in lengths]
        for members in plan_micro_batches(sizes, self.setup.token_budget, self.world.size, padded)[self.world.rank]:
            # Ranks must make the same calls, so one that has run out repeats the smallest item, for nothing.
            indices = [index for member in members or [sizes.index(min(sizes))] for index in items[member]]
            yield PackedBatch.pack(batch, indices, self.world.device), bool(members)

    @torch.no_grad()
    def infer(
        self, batch: Sequence[Tokens], fn: Callable[[PackedBatch], Tensor], per: Literal["token", "sequence"] = "token"
    ) -> Tensor:
        """`fn` over the batch, on the CPU of every rank: [sequences], or right-padded [sequences, most loss tokens]."""
        mine: dict[int, Any] = {}  # as NumPy arrays: a pickled view of a tensor takes its whole storage along
        for packed, counts in self._micro_batches(batch, 1):
            output = self._ds(lambda packed=packed: fn(packed)).float().cpu()
            if counts:
                parts = output.split(packed.loss_counts if per == "token" else 1)
                mine |= {index: part.numpy() for index, part in zip(packed.indices, parts, strict=True)}
        self.release()
        found = {index: part for share in self.world.gather(mine) for index, part in share.items()}
        rows = [torch.from_numpy(found[index]) for index in range(len(batch))]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True) if per == "token" else torch.cat(rows)

    def set_lr(self, step: int, total_steps: int) -> float:
        """Move to the schedule's rate for `step` (from 1), and return it."""
        optim = self._optim
        assert optim is not None, "a frozen engine has no learning rate"
        lr = optim.peak_lr * lr_factor(step, total_steps, optim.schedule, optim.warmup_ratio, optim.min_lr_ratio)
        for group in self._ds.optimizer.param_groups:
            group["lr"] = lr
        return lr

    def update(self, batch: Sequence[Tokens], loss_fn: LossFn, per: Literal["token", "pair"] = "token") -> Update:
        """One optimizer step on the mean loss per loss token, or per pair of neighbouring sequences."""
        count = sum(tokens.loss_count for tokens in batch) if per == "token" else len(batch) // 2
        if count == 0:
            return Update(0.0, 0.0, {})  # a step would still move the weights, by momentum
        sums: dict[str, Tensor] = {}
        for packed, counts in self._micro_batches(batch, 1 if per == "token" else 2):

            def forward(packed: PackedBatch = packed, counts: bool = counts) -> Tensor:
                losses, figures = loss_fn(packed)
                for name, values in (figures | {"loss": losses}).items():
                    sums[name] = sums.get(name, 0) + values.detach().sum(dtype=torch.float64) * counts
                # DeepSpeed averages over ranks.
                return losses.sum() * (counts * self.world.size / count)

            self._ds.backward(self._ds(forward), scale_wrt_gas=False)
        self._ds.step()

        totals: Counter[str] = Counter()
        for share in self.world.gather({name: total.item() for name, total in sums.items()}):
            totals.update(share)
        means = {name: total / count for name, total in totals.items()}
        update = Update(means.pop("loss"), self._grad_norm(), means)
        if not math.isfinite(update.loss + update.grad_norm):
            raise DsrlhfError(
                f"Training diverged: the loss is {update.loss:g} and the gradient norm {update.grad_norm:g}. "
                "Lower the learning rate."
            )
        return update

    def _grad_norm(self) -> float:
        if not self._ds.was_step_applied():
            return math.nan  # DeepSpeed skips a non-finite step without a word
        return self._own_grad_norm if self.setup.clips_itself else float(self._ds.get_global_grad_norm())

    def release(self) -> None:
        """Free the weights that ZeRO-3 keeps gathered in case they are needed again soon."""
        if self.setup.zero_stage == 3:
            # The DeepSpeed engine's method of this name adds a full garbage collection, which takes half a second.
            self._ds.optimizer.empty_partition_cache()

    def close(self) -> None:
        self._ds.destroy()
