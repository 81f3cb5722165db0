"""Each test fails if a dependency changes a private name that the engine or the models rely on."""

import pytest
import torch
import torch.distributed as dist
from deepspeed import zero
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion
from transformers.modeling_outputs import BaseModelOutput

from dsrlhf.engine import expert_parallel
from dsrlhf.engine.launch import start
from dsrlhf.engine.memory import collectives_started
from dsrlhf.models.fused_layers import any_rows
from dsrlhf.models.mixers import map_nested
from dsrlhf.models.model_folder import ignored_key_patterns
from dsrlhf.models.quantization import forget_weight_conversions, stored_parameters
from dsrlhf.models.sharding import full_shape, is_sharded, stored_part
from dsrlhf.models.weight_files import with_even_scales
from tests.helpers import plain


def test_torch_counts_collectives():
    world = start()
    before = collectives_started()
    dist.all_reduce(torch.zeros(1, device=world.device))
    assert sum(collectives_started()) == sum(before) + 1


def test_a_dynamic_dimension_compiles_once():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    double = torch.compile(lambda rows: rows * 2, backend=backend, dynamic=False)
    for count in (3, 5):
        double(any_rows(torch.ones(count, 4)))
    assert len(graphs) == 1


def test_nested_arguments_and_model_outputs_are_mapped():
    tree = ([1], {"output": BaseModelOutput(last_hidden_state=torch.ones(1))})
    numbers, named = map_nested(lambda one, other: one + other, tree, tree)
    assert numbers == [2]
    assert named["output"].last_hidden_state.tolist() == [2]


def test_stored_parameters_are_the_modules_own():
    layer = torch.nn.Linear(2, 2, bias=False)
    weight = torch.nn.Parameter(torch.zeros(3))
    stored_parameters(layer)["weight"] = weight
    assert next(layer.parameters()) is weight


def test_zero3_records_a_parameters_shape_and_shard():
    start()
    layer = torch.nn.Linear(3, 5)
    assert not is_sharded(layer.weight)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    zero.Init(module=layer, config_dict_or_path=config, dtype=torch.float32)
    assert is_sharded(layer.weight)
    assert (layer.weight.numel(), full_shape(layer.weight), len(stored_part(layer.weight))) == (0, (5, 3), 15)


@pytest.mark.filterwarnings("ignore")
def test_transformers_lists_the_tensors_that_a_class_skips():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_next", num_hidden_layers=1))
    assert any("mtp" in pattern for pattern in ignored_key_patterns(model))


def test_forgotten_weight_conversions_are_not_undone(files):
    model = plain.load(files.policy)
    state = {"model.norm.weight": torch.ones(1)}
    model._weight_conversions = [WeightRenaming("stored_norm", "norm")]
    assert list(revert_weight_conversion(model, dict(state))) == ["model.stored_norm.weight"]
    forget_weight_conversions(model)
    assert list(revert_weight_conversion(model, dict(state))) == ["model.norm.weight"]


def test_deepspeed_has_expert_groups_and_exchanges_rows_with_their_gradients():
    start()
    group = expert_parallel.expert_group(1)
    assert {group.ranks, group.replicas} <= set(expert_parallel.groups_of_experts())
    rows = torch.ones(3, 2, requires_grad=True)
    (2 * expert_parallel._exchange(rows, [3], [3], group)).sum().backward()
    assert rows.grad.tolist() == [[2, 2]] * 3


def test_transformers_opens_checkpoints_by_the_name_that_is_replaced(files, monkeypatch):
    from dsrlhf.models import weight_files

    opened = []
    monkeypatch.setattr(weight_files._File, "keys", lambda file: opened.append(file) or list(file.tensors))
    with with_even_scales([16, 16]):
        plain.load(files.policy)
    assert opened
