"""Expert parallelism changes no loss, no update and no stored name, and no rank reads another's experts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dsrlhf.engine.engine import Engine
from tests.helpers import architectures, few_bits, mixtures, plain, running, tiny
from tests.helpers.layouts import STEPS, Layout, assert_matches, settings_of

DIVIDED = {"engine.expert_parallel_size": 2}
OFFLOAD = {"engine.param_offload": "all", "engine.optimizer_offload": "all"}
ULYSSES = {"engine.sequence_parallel_size": 2}
ROUTER_COEF = 0.5
FULL = [(family, ranks) for family in mixtures.FAMILIES for ranks in (2, 4)]
LORA = [(family, ranks) for family, ranks in FULL if running.ALL_CASES or ranks == 2]
# There is no plain version of these, so they are held to one rank: command, family, LoRA rank, ranks and settings.
OTHERS = {
    **{f"lora-{family}-{ranks}": ("sft", family, 4, ranks, {}) for family, ranks in LORA},
    "ppo-lora": ("ppo", "deepseek_v3", 4, 4, {}),
    "ppo-full": ("ppo", "qwen3_moe", 0, 2, {}),
    "ppo-offload": ("ppo", "mixtral", 4, 2, OFFLOAD),
    "ppo-ulysses": ("ppo", "qwen3_moe", 4, 2, ULYSSES),
    "rm": ("train-rm", "mixtral", 0, 2, {}),
    "dpo": ("dpo", "deepseek_v3", 0, 2, {}),
    "kto": ("kto", "qwen3_moe", 4, 2, {}),
    "fused-in-the-checkpoint": ("sft", "gpt_oss", 4, 2, {}),
}
OTHERS = {name: case for name, case in OTHERS.items() if running.ALL_CASES or name not in ("ppo-offload", "kto")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    for family in (*mixtures.FAMILIES, "gpt_oss"):
        # A short sequence leaves most of 32 experts out. DeepSeek's second rank gets no token at all.
        mixtures.save(folder / family, family, 32, idle=range(16, 32))
    mixtures.save(folder / "reward", "qwen3_moe", labels=1)
    mixtures.save(folder / "three", "mixtral", 3)
    stored, meant, quantization = few_bits.in_fp8(load_file(folder / "deepseek_v3/model.safetensors"))
    few_bits.rewrite(folder / "deepseek_v3", folder / "fp8", stored, quantization)
    few_bits.rewrite(folder / "deepseek_v3", folder / "dequantised", meant)
    return folder


@pytest.fixture(scope="module")
def job(files, folder):
    def of(name, command, family, lora, ranks, more):
        layout = Layout(ranks, lora, 4096 if ranks == 1 else 1, ranks == 2, "sharded")
        settings = settings_of(command, layout, files, folder) | (DIVIDED | more if ranks > 1 else {})
        settings |= {"reward.model": folder / "reward"} if command == "ppo" else {}
        settings |= {"model.path": folder / family, "trainer.output_dir": folder / "runs" / name}
        return {"command": running.arguments(command, settings)}

    return of


@pytest.fixture(scope="module")
def run(job, folder):
    """Gives a job's folder. All start together, those on two ranks first."""
    jobs = {2: [], 4: []}
    for family, ranks in FULL:
        balanced = {} if family == "deepseek_v3" else {"model.router_aux_loss_coef": ROUTER_COEF}
        jobs[ranks].append(job(f"{family}-{ranks}", "sft", family, 0, ranks, balanced))
    for name, case in OTHERS.items():
        jobs[case[3]].append(job(name, *case))
    for lora in (0, 4):
        stops = {"fault": ["signal_after", 1], "exit": 1}
        jobs[2].append(job(f"resumed-{lora}", "sft", "deepseek_v3", lora, 2, {}) | stops)
        jobs[4].append(
            job(f"resumed-{lora}", "sft", "deepseek_v3", lora, 4, {}) | stops | {"fault": ["signal_after", 2]}
        )
    jobs[2].append(job("fp8", "sft", "fp8", 0, 2, {}) | {"fault": ["noting_reads", str(folder / "reads")]})
    jobs[2].append(job("again", "sft", "runs/lora-deepseek_v3-2/adapter", 4, 2, {}))
    on_its_base = {"critic.model.path": folder / "runs/lora-mixtral-2/final", "reward.model": folder / "three-labels"}
    mixtures.save(folder / "three-labels", "mixtral", 3, labels=1)
    jobs[2].append(job("borrows", "ppo", "mixtral", 4, 2, {}))
    jobs[2][-1]["command"] += running.arguments("", on_its_base)[1:]
    jobs[2].append(job("three", "sft", "three", 0, 2, {}) | {"exit": 2, "fault": ["no_weights"]})
    running.require_gpus(4)
    output = " ".join("".join(running.on_ranks(ranks, jobs[ranks], folder) for ranks in jobs).split())
    return lambda name=None: folder / "runs" / name if name else output


@pytest.fixture(scope="module")
def alone(job, folder):
    def of(command, family, lora):
        name = f"alone-{command}-{family.replace('/', '-')}-{lora}"
        running.run_jobs(1, [job(name, command, family, lora, 1, {})], folder)
        return folder / "runs" / name

    return of


def assert_same(found, wanted, start):
    for row, expected in zip(running.results(found)[2], running.results(wanted)[2], strict=True):
        assert row == pytest.approx(expected, rel=1e-4, abs=1e-5)
    before, ours, theirs = (
        load_file(each / "model.safetensors") for each in (start, found / "final", wanted / "final")
    )
    assert ours.keys() == theirs.keys()
    error = torch.stack([(ours[name] - theirs[name]).norm() for name in ours]).norm()
    change = torch.stack([(before[name] - theirs[name]).norm() for name in before.keys() & ours.keys()]).norm()
    assert error < 1e-4 * change


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks"), FULL)
def test_full_fine_tuning_matches_plain_pytorch(family, ranks, run, folder):
    expected = plain.sft(folder / family, tiny.CHATS, STEPS, router_coef=ROUTER_COEF * (family != "deepseek_v3"))
    assert_matches(run(f"{family}-{ranks}"), expected)
    architectures.check_same_kind(folder / family, run(f"{family}-{ranks}") / "final")


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_every_stage_matches_one_rank(name, run, alone, folder):
    command, family, lora, *_ = OTHERS[name]
    assert_same(run(name), wanted := alone(command, family, lora), folder / family)
    if lora:
        ours, theirs = (load_file(each / "adapter/adapter_model.safetensors") for each in (run(name), wanted))
        assert any(".experts." in key for key in ours)
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [0, 4])
def test_a_run_goes_from_two_ranks_to_four_and_then_to_one_without_groups(lora, run, job, alone, folder):
    out = run(f"resumed-{lora}")
    assert running.checkpoints(out) == [0, 1, 2]
    running.run_jobs(1, [job(out.name, "sft", "deepseek_v3", lora, 1, {})], folder)
    assert_same(out, alone("sft", "deepseek_v3", lora), folder / "deepseek_v3")


@pytest.mark.slow
def test_an_adapter_on_experts_goes_on_training(run, alone, folder):
    assert_same(run("again"), alone("sft", "runs/lora-deepseek_v3-2/adapter", 4), folder / "deepseek_v3")


@pytest.mark.slow
def test_a_rank_reads_its_own_experts_from_fp8_and_holds_one_weight_at_a_time(run, folder):
    assert_matches(run("fp8"), plain.sft(folder / "dequantised", tiny.CHATS, STEPS))
    for rank in (0, 1):
        noted = json.loads((folder / f"reads-{rank}.json").read_text())
        numbers = {int(name.split(".experts.")[1].split(".")[0]) for name in noted["read"] if ".experts." in name}
        assert numbers == set(range(16 * rank, 16 * rank + 16))
        assert noted["most_unsharded"] == 1


@pytest.mark.slow
def test_other_roles_share_experts_or_do_without_groups(run):
    assert "The critic model shares its frozen weights" in run(), "which it says only of more than half"
    assert "three-labels: 2 ranks cannot share its 3 experts. ZeRO-3 alone shards it." in run()


@pytest.mark.slow
def test_a_model_that_cannot_be_divided_is_refused_before_weights_load(run):
    assert "three: 2 ranks cannot share its 3 experts. Change or remove it." in run()


def test_the_idle_experts_get_no_token(folder):
    model, tokenizer = plain.load(folder / "deepseek_v3"), tiny.make_tokenizer()
    for chat in tiny.CHATS:
        assert mixtures.logits_and_routing(model, plain.chatml_ids(tokenizer, chat)[0].tolist())[1].max() < 16


def test_fp8_blocks_that_are_cut_short_keep_their_scales(folder, tmp_path):
    """24 rows have two scales, for 16 and 8. transformers would take them for 12 and 12."""
    stored = load_file(folder / "fp8/model.safetensors")
    assert len(stored[name := "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"]) == 24
    assert len(stored[f"{name}_scale_inv"]) == 2
    model = shutil.copytree(folder / "fp8", tmp_path / "fp8")
    running.run("sft", architectures.sft_settings(model, tmp_path / "run"))
    architectures.check_sft(folder / "dequantised", tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "engine.expert_parallel_size=2 does not divide the job's 1 rank(s)"),
        ({"engine.ds_config": "zero2"}, "does not work with ZeRO-2"),
        ({"model.quantization": "nf4"}, "model.quantization needs the whole model on each rank"),
        ({"engine.ds_config": {"zero_hpz_partition_size": 2}}, '"zero_hpz_partition_size" does not work with'),
    ],
)
def test_combinations_that_cannot_work_are_refused(changes, message, sft, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", None)
    if isinstance(zero := changes.get("engine.ds_config"), dict):
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3} | zero}))
        changes = {"engine.ds_config": tmp_path / "ds.json"}
    assert message in running.refusal("sft", sft | DIVIDED | changes)
