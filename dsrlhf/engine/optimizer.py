"""AdamW under DeepSpeed, with each trained parameter's state as whole fp32 tensors, however that is sharded."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from deepspeed import utils
from torch import Tensor, nn

from dsrlhf.config.sections import OptimSettings
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.models.sharding import full_shape, own_experts, share_of, with_all_experts

Part = Literal["weight", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Part, ...] = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, trainable: Sequence[nn.Parameter], optim: OptimSettings, setup: EngineSetup) -> None:
        vector_decay = optim.weight_decay if optim.decay_vectors else 0.0
        # ZeRO-3 takes a group's weights to be sharded over the same ranks, so experts go into groups of their own.
        kinds = [[p for p in trainable if not share_of(p)], [p for p in trainable if share_of(p)]]
        groups = [
            {"params": [p for p in kind if (len(full_shape(p)) > 1) == is_matrix], "weight_decay": decay}
            for kind in filter(None, kinds)
            for is_matrix, decay in ((True, optim.weight_decay), (False, vector_decay))
        ]
        # Fused, it makes one pass over the state and no temporary of its size.
        self.adamw = torch.optim.AdamW(groups, lr=optim.peak_lr, betas=optim.betas, eps=optim.eps, fused=True)
        self.own_grad_norm = 0.0  # where the setup says that DeepSpeed does not measure it
        self.has_stepped = False  # only then can the moments be read or written
        self.adamw.register_step_post_hook(lambda *_: setattr(self, "has_stepped", True))
        self._setup = setup
        self._masters: dict[Tensor, Tensor] = {parameter: parameter for parameter in trainable}  # without ZeRO

        def clip(*_: Any) -> None:
            self.own_grad_norm = float(nn.utils.clip_grad_norm_(trainable, optim.clip_grad or math.inf))

        if setup.clips_itself:
            self.adamw.register_step_pre_hook(clip)

    def wrapped_by(self, wrapper: Any) -> None:
        """`wrapper` is the optimizer that `deepspeed.initialize` built around this one."""
        if self._setup.zero_stage == 0 and self._setup.dtype == torch.bfloat16:
            for halves, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
                self._masters.update(zip(halves, masters, strict=True))
        if self._setup.zero_stage in (1, 2):
            self._allocate_moments()  # DeepSpeed looks for all groups' moments once, when only the first has stepped

    def _shards(self) -> list[Tensor]:
        return [shard for group in self.adamw.param_groups for shard in group["params"]]

    def _allocate_moments(self) -> None:
        for shard in self._shards():
            if not self.adamw.state[shard]:
                moments = {moment: torch.zeros_like(shard) for moment in MOMENTS}
                self.adamw.state[shard] = {"step": shard.new_zeros((), dtype=torch.float32), **moments}

    @property
    def steps(self) -> int:
        return max((int(state["step"]) for state in self.adamw.state.values() if state), default=0)

    @steps.setter
    def steps(self, count: int) -> None:
        for state in filter(None, self.adamw.state.values()):
            state["step"].fill_(count)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """A step then changes nothing, except that it allocates the moments if there are none yet."""
        hidden: dict[Tensor, Tensor | None] = {}

        def hide_gradients(*_: Any) -> None:
            self._allocate_moments()
            for shard in self._shards():
                hidden[shard] = shard.grad
                shard.grad = None

        def put_back(*_: Any) -> None:
            while hidden:
                shard, gradient = hidden.popitem()
                shard.grad = gradient

        with self.adamw.register_step_pre_hook(hide_gradients), self.adamw.register_step_post_hook(put_back):
            yield

    def _unsharded(self, parameter: nn.Parameter, part: Part) -> Tensor | None:
        """Without ZeRO. None for the moments of a parameter that no gradient has reached."""
        master = self._masters[parameter]
        return master if part == "weight" else self.adamw.state[master].get(part)

    def read(self, parameter: nn.Parameter, part: Part) -> Tensor:
        """Collective."""
        if self._setup.zero_stage == 0:
            found = self._unsharded(parameter, part)
            return torch.zeros_like(self._masters[parameter]) if found is None else found.detach()
        if part == "weight":
            return with_all_experts(parameter, utils.safe_get_full_fp32_param(parameter))
        return with_all_experts(parameter, utils.safe_get_full_optimizer_state(parameter, part))

    @torch.no_grad()
    def write(self, parameter: nn.Parameter, part: Part, value: Tensor) -> None:
        """Collective, with the same value on every rank."""
        mesh = self._setup.mesh
        stage = self._setup.zero_stage
        if part == "weight":
            with mesh.full_tensors([parameter], write=True):
                parameter.data.copy_(own_experts(parameter, value))  # the copy that computes, which may be bf16
        if stage == 0:
            target = self._unsharded(parameter, part)
            if target is not None:
                target.copy_(value)
        elif stage == 3:
            # DeepSpeed's setter for whole tensors fails on sizes that the rank count does not divide.
            shard = mesh.shard_of(value, parameter)
            if part == "weight":
                utils.safe_set_local_fp32_param(parameter, shard)
            else:
                utils.safe_set_local_optimizer_state(parameter, shard, part)
        elif part == "weight":
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, part)
