import deepspeed
import numpy as np
import pytest
import torch
from deepspeed.comm.torch import build_shm_op
from peft import PeftModel
from torch.nn.utils import parameters_to_vector

from dsrlhf.config.loading import build_settings
from dsrlhf.config.stages import SFTSettings
from dsrlhf.data.sequence import Sequence
from dsrlhf.engine import execution
from dsrlhf.engine.engine import Engine, LossOutput
from dsrlhf.engine.export import plain_tensors
from dsrlhf.engine.launch import skip_shared_memory_op, start
from dsrlhf.engine.memory import forget_interrupted_pass
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import DsrlhfError
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from tests.helpers import plain, running, tiny


@pytest.fixture
def make_engine(files):
    engines = []

    def make(**changes):
        flat = {"model.path": files.policy, "data.train_files": "unused", "model.lora_rank": 0, "engine.dtype": "fp32"}
        settings = build_settings(SFTSettings, flat | {key.replace("__", "."): value for key, value in changes.items()})
        source = ModelSource("model.path", files.policy)
        engines.append(Engine(EngineSetup.of(settings, start()), Policy, source, settings.optim))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


def step(engine, batch):
    return engine.update(batch, lambda packed: LossOutput(-engine.network.log_probs(packed).log_probs))


def weights(engine):
    return {name: tensor.clone() for name, tensor in plain_tensors(engine)}


def sequence(length, counts=True):
    return Sequence.of(np.random.default_rng(length).integers(300, size=length), [counts] * length)


def test_masked_sequences_do_not_count(make_engine):
    real, masked = [sequence(5), sequence(20)], [sequence(7, False), sequence(30, False)]
    alone, mixed = step(make_engine(), real), step(make_engine(engine__max_tokens_per_rank=25), real + masked)
    assert (mixed.loss, mixed.grad_norm) == pytest.approx((alone.loss, alone.grad_norm), rel=1e-5)


def test_a_fully_masked_batch_changes_nothing(make_engine):
    engine = make_engine(optim__lr=0.1)
    step(engine, [sequence(9)])
    before = weights(engine)
    update = step(engine, [sequence(7, False)])
    assert (update.loss, update.grad_norm) == (0, 0)
    torch.testing.assert_close(weights(engine), before, rtol=0, atol=0)


@pytest.mark.parametrize("preset", ["zero0", "zero2", "zero3"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_non_finite_gradient_is_not_passed_over(preset, dtype, make_engine):
    engine = make_engine(engine__ds_config=preset, engine__dtype=dtype)
    step(engine, [sequence(9)])
    with pytest.raises(DsrlhfError, match="diverged"):
        # The loss is 0 and its slope infinite.
        engine.update([sequence(9)], lambda packed: LossOutput((engine.network.log_probs(packed).log_probs * 0).sqrt()))


def test_zero3_is_the_default_and_shards_while_loading(make_engine, files):
    engine = make_engine(engine__dtype="bf16")
    with engine.setup.sharded_loading(None):
        model = Policy(ModelSource("model.path", files.policy), torch.bfloat16).model
    assert {parameter.numel() for parameter in model.parameters()} == {0}
    assert {parameter.numel() for parameter in plain.load(files.policy).parameters()} != {0}, "sharding leaked out"
    # Rounding the rotary frequencies would silently shift far positions.
    expected = plain.load(files.policy).model.rotary_emb.inv_freq
    torch.testing.assert_close(engine.network.model.model.rotary_emb.inv_freq.cpu(), expected)


@pytest.mark.parametrize("preset", ["zero0", "zero1", "zero2", "zero3"])
@pytest.mark.sweep(2)
def test_bf16_follows_fp32(preset, sft, files, out):
    changes = {
        "engine.dtype": "bf16",
        "engine.ds_config": preset,
        "engine.max_tokens_per_rank": 100,
        "trainer.max_steps": 3,
    }
    running.run("sft", sft | plain.optim_settings() | changes)
    expected = plain.sft(files.policy, tiny.CHATS, steps=3, rank=4)
    for name in ("train/loss", "train/grad_norm"):
        assert [row[name] for row in running.metrics(out)] == pytest.approx(
            [row[name] for row in expected.log], rel=0.02
        )
    assert expected.update_error(out / "final") < 0.5  # mostly the rounding of the base weights


@pytest.mark.parametrize(
    ("changes", "stage"),
    [
        ({}, 0),
        ({"engine__dtype": "bf16"}, 2),
        ({"engine__optimizer_offload": "all"}, 3),
        ({"engine__ds_config": "ds_configs/zero3.json"}, 3),
        ({"model__lora_rank": 0}, 3),
    ],
)
def test_a_lone_rank_trains_an_adapter_without_zero3s_hooks(changes, stage, make_engine):
    engine = make_engine(**{"model__lora_rank": 4} | changes)
    assert engine._ds.zero_optimization_stage() == stage
    assert engine.network.backbone.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("rank", [0, 4])
def test_a_lone_rank_sums_bf16_gradients_in_fp32(rank, make_engine):
    # In bf16, a sum of equal terms stops growing at 256 of them.
    options = {"engine__dtype": "bf16", "model__lora_rank": rank, "model__gradient_checkpointing": False}
    one, many = (step(make_engine(engine__micro_batch_size=1, **options), [sequence(3)] * n) for n in (1, 512))
    assert many.grad_norm == pytest.approx(one.grad_norm, rel=1e-3)


def test_bf16_updates_below_its_resolution_add_up(make_engine):
    engine = make_engine(engine__dtype="bf16", optim__lr=5e-4)
    for _ in range(12):
        step(engine, [sequence(9)])
    # These weights start at 1, where bf16 moves in steps of 0.004 or more.
    assert (weights(engine)["model.norm.weight"] != 1).float().mean() > 0.5


def test_merging_in_bf16_keeps_a_small_adapter(sft, files, out):
    running.run("sft", sft | {"engine.dtype": "bf16", "optim.lr": 5e-4, "model.lora_rank": 8})
    base = plain.load(files.policy).bfloat16().float()
    start = parameters_to_vector(base.parameters()).detach()
    exact = parameters_to_vector(PeftModel.from_pretrained(base, out / "adapter").merge_and_unload().parameters())
    exported = parameters_to_vector(plain.load(out / "final").parameters())

    def share_kept(merged):
        return ((merged - start) @ (exact - start) / (exact - start).square().sum()).item()

    assert share_kept(exact.bfloat16().float()) < 0.8, "the case should be one that ordinary rounding harms"
    assert share_kept(exported) == pytest.approx(1, abs=0.05)


def test_the_schedule_reaches_the_optimizer(make_engine):
    engine = make_engine(optim__lr=0.01, optim__warmup_ratio=0.4)
    before = weights(engine)
    assert engine.set_lr(1, 10) == pytest.approx(0.002)
    step(engine, [sequence(9)])
    # Adam's first step moves each weight by the learning rate.
    moved = (weights(engine)["model.norm.weight"] - before["model.norm.weight"]).abs()
    assert moved.median().item() == pytest.approx(0.002, rel=1e-2)


def test_the_private_switch_still_stops_deepspeed_from_probing_and_compiling(monkeypatch):
    monkeypatch.setattr("deepspeed.ops._probe_compatible_ops", lambda: pytest.fail("it probed every op"))
    vars(deepspeed.ops).pop("__compatible_ops__", None)
    skip_shared_memory_op()
    assert build_shm_op() is None


def test_the_private_method_still_discards_zero3s_prefetch_trace(make_engine):
    engine = make_engine()
    for _ in range(2):
        step(engine, [sequence(9)])
    coordinator = engine._ds.optimizer.parameter_offload.get_param_coordinator()
    assert not coordinator.is_invalid_trace()
    forget_interrupted_pass(engine._ds)
    assert coordinator.is_invalid_trace()


def test_the_fix_for_a_repeated_block_is_a_setting_that_works(make_engine, monkeypatch):
    monkeypatch.setattr(execution, "repeats_a_block", lambda *_: True)
    with pytest.raises(DsrlhfError, match="runs a block several times") as refusal:
        make_engine()
    key, value = str(refusal.value).rpartition("Set ")[2].removesuffix(".").split("=")
    assert make_engine(**{key: value}).setup.zero_stage == 2
