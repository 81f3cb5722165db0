"""Expert parallelism: each rank of a group keeps some of the experts, and tokens travel to theirs.

DeepSpeed's AutoEP does the work: its groups, its all-to-all, and ZeRO-3's placement of experts, by which it shards
them, reduces their gradients and takes their norm. Only its replacement of transformers' modules is left out, as that
loses the weights' names and has no place for an adapter. The functions that reach those parts use private names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import zero
from deepspeed.module_inject import auto_ep_layer
from deepspeed.utils import groups
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from transformers.modeling_layers import GradientCheckpointingLayer

from dsrlhf.data.prefixes import rows_at
from dsrlhf.models.quantization import expert_weights, stored_parameters
from dsrlhf.models.sharding import ExpertGroup, ExpertShare, share_of
from dsrlhf.models.weight_files import reading_only


@cache
def expert_group(size: int) -> ExpertGroup:
    """This rank's, among groups of `size` consecutive ranks. Collective the first time."""
    groups._create_expert_and_data_parallel(size)
    ranks = groups._get_expert_parallel_group(_name(size))
    return ExpertGroup(ranks, groups._get_expert_data_parallel_group(_name(size)), dist.get_rank(ranks), size)


def groups_of_experts() -> list[dist.ProcessGroup]:
    """All that this rank is in."""
    return [*groups._get_expert_parallel_group_dict().values(), *groups._get_expert_data_parallel_group_dict().values()]


def _name(size: int) -> str:
    return f"ep_size_{size}"


def _place(parameter: nn.Parameter, group: ExpertGroup) -> None:
    """Before ZeRO-3 shards it."""
    vars(parameter).update(
        ds_zero_placement_family="autoep_expert",
        ds_zero_partition_group_name=_name(group.size),
        ds_zero_partition_process_group=group.replicas,
    )


@contextmanager
def loading_own_experts(
    group: ExpertGroup, count: int, config: dict[str, Any], dtype: torch.dtype, is_dequantised: bool
) -> Iterator[None]:
    """Collective. `from_pretrained` then builds and reads only this rank's experts, out of `count` in each block.

    Each weight of a block is sharded as soon as it is read. The caller shards the rest.
    """
    own = count // group.size
    in_blocks: set[nn.Module] = set()

    def built(parent: nn.Module, _: str, module: Any) -> None:
        if isinstance(parent, GradientCheckpointingLayer) and module is not None:
            in_blocks.update(module.modules())
        if module is not None and expert_weights(module) and module.num_experts == count:
            module.num_experts = own
            for name, empty in stored_parameters(module).items():
                stored_parameters(module)[name] = None if empty is None else nn.Parameter(empty[:own])

    def read(module: nn.Module, _: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or parameter.is_meta or module not in in_blocks:
            return
        if is_dequantised:
            parameter.data = parameter.data.to(dtype)  # some quantisers give bf16, whatever is asked for
        if expert_weights(module):
            ExpertShare(group, torch.Size([count, *parameter.shape[1:]])).mark(parameter)
            _place(parameter, group)
        elif parameter.dtype != dtype:
            return  # DeepSpeed needs the whole model to tell whether it stays in fp32
        zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=config, dtype=dtype)

    first = group.rank * own
    with on_new_module(built), on_new_parameter(read), reading_only(range(first, first + own), count):
        yield


def send_tokens_to_experts(model: nn.Module) -> None:
    """Once the model has its adapters, and before DeepSpeed wraps it. It leaves a model with all its experts alone."""
    for module in model.modules():
        for share, parameter in ((share_of(weight), weight) for weight in module.parameters(recurse=False)):
            if share:
                _place(parameter, share.group)
        if (names := expert_weights(module)) and (share := share_of(stored_parameters(module)[names[0]])):
            module.forward = partial(_dispatched, module.forward, share.group, share.shape[0])


def _dispatched(
    own_experts: Callable[..., Tensor],
    group: ExpertGroup,
    count: int,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Collective. The last three are transformers' arguments: [tokens, width], and twice [tokens, top k]."""
    own = count // group.size
    top_k = top_k_index.shape[1]
    order = top_k_index.flatten().argsort(stable=True)
    plan = auto_ep_layer.compute_split_plan(top_k_index, count, group.size, own, group.ranks)
    rows = _exchange(rows_at(hidden_states, order // top_k), plan.input_splits, plan.output_splits, group)

    arrived = len(rows)
    if arrived:  # by the rank that sent them, and then by expert
        experts = torch.arange(own, device=rows.device).repeat(group.size)
        experts = experts.repeat_interleave(plan.local_counts_by_source.flatten(), output_size=arrived)
    else:  # with no row, the backward pass would not reach the exchange, and the other ranks would wait there
        rows, experts = nn.functional.pad(rows, (0, 0, 0, 1)), top_k_index.new_zeros(1)
    outputs = own_experts(rows, experts[:, None], rows.new_ones(len(rows), 1))

    outputs = _exchange(outputs if arrived else outputs[:0], plan.output_splits, plan.input_splits, group)
    shape = (1, *hidden_states.shape)
    combined: Tensor = auto_ep_layer.combine_from_routed(
        outputs, top_k_weights, order, top_k, "post", "weighted_sum", shape
    )
    return combined.squeeze(0)


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: ExpertGroup) -> Tensor:
    """So many go to each rank, and so many come from each. Gradients take the way back."""
    exchanged: Tensor = auto_ep_layer._AllToAllV.apply(group.ranks, rows, sent, received)
    return exchanged
