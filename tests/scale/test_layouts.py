"""Offload, sequence parallelism and mixtures of experts change no loss and no update."""

import pytest
import torch

from tests.helpers import plain, running, tiny
from tests.helpers.layouts import STEPS, Layout, assert_matches, settings_of, truth

ULYSSES = {"engine.sequence_parallel_size": 2}
EVERYTHING = {"engine.param_offload": "all", "engine.optimizer_offload": "all"}
SOME_ROLES = {"engine.param_offload": "[reference,reward,critic]", "engine.optimizer_offload": "actor"}
STAGES = ("sft", "train-rm", "ppo")
ROUTER_COEF = 0.5
LEAN = {"engine.fused_layers": True, "engine.mlp_tile_tokens": 20, "engine.activation_offload": True}

# Command, layout, further settings, and the family if it is a mixture of experts.
CASES = {
    **{f"{c}-offload-1": (c, Layout(1, 0, 100, True), EVERYTHING) for c in STAGES},
    "ppo-offload-some-1": ("ppo", Layout(1, 0, 100, False), SOME_ROLES),
    "ppo-offload-some-2": ("ppo", Layout(2, 0, 100, True, "sharded"), SOME_ROLES),
    "ppo-offload-lora-2": ("ppo", Layout(2, 4, 100, True), EVERYTHING),
    "sft-offload-zero2": ("sft", Layout(2, 0, 100, True, "zero2"), {"engine.optimizer_offload": "true"}),
    **{f"{c}-ulysses-full": (c, Layout(2, 0, 50, True, "sharded"), ULYSSES) for c in STAGES},
    **{f"{c}-ulysses-lora": (c, Layout(2, 4, 4096, False), ULYSSES) for c in STAGES},
    "sft-fused-tiled-full": ("sft", Layout(2, 0, 100, True, "sharded"), LEAN),
    "train-rm-fused-tiled-ulysses": ("train-rm", Layout(2, 4, 50, True, "sharded"), LEAN | ULYSSES),
    "ppo-fused-tiled-lora": ("ppo", Layout(2, 4, 100, "auto", "sharded"), LEAN),
    "sft-ulysses-zero0": ("sft", Layout(2, 0, 1, True, "zero0"), ULYSSES),
    "sft-ulysses-offload": ("sft", Layout(2, 4, 50, True), ULYSSES | EVERYTHING),
    **{f"{c}-ulysses-2x2": (c, Layout(4, 4 * (c != "sft"), 40, True, "sharded"), ULYSSES) for c in STAGES},
    "sft-ulysses-more-ranks-than-key-heads": ("sft", Layout(4, 4, 40, True), {"engine.sequence_parallel_size": 4}),
    **{
        f"{family}-{name}": ("sft", layout, more | {"model.router_aux_loss_coef": ROUTER_COEF}, family)
        for family in ("qwen3_moe", "mixtral")
        for name, layout, more in [
            ("1", Layout(1, 0, 4096, False), {}),
            ("2", Layout(2, 0, 1, True, "sharded"), {}),
            ("zero2", Layout(2, 0, 1, False, "zero2"), {}),
            ("ulysses", Layout(2, 0, 50, True, "sharded"), ULYSSES),
        ]
    },
    "gpt_oss-padded": ("sft", Layout(1, 0, 4096, True), {"model.router_aux_loss_coef": ROUTER_COEF}, "gpt_oss"),
}
# There is no plain version of these, so two ranks are held to one.
EXPERT_RUNS = [
    (c, family, lora) for c, lora in (("ppo", 4), ("ppo", 0), ("train-rm", 4)) for family in ("qwen3_moe", "mixtral")
]
EXTRA = "sft-ulysses-lora train-rm-ulysses-lora train-rm-ulysses-2x2 mixtral-zero2 mixtral-ulysses"
if not running.ALL_CASES:
    CASES = {name: case for name, case in CASES.items() if name not in EXTRA.split()}
    EXPERT_RUNS = [run for run in EXPERT_RUNS if run[1] == "qwen3_moe"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    for family in ("qwen3_moe", "mixtral", "gpt_oss"):
        # So many experts that a short sequence leaves most of them out.
        sizes = {"num_experts": 32, "num_local_experts": 32, "router_aux_loss_coef": 0.1}
        tiny.save_model(folder / family, family, stops_early=True, **sizes)
    tiny.save_model(folder / "bloom", "bloom", labels=1)
    tiny.save_model(folder / "three-heads", hidden_size=48, num_attention_heads=3, num_key_value_heads=3)
    return folder


@pytest.fixture(scope="module")
def run(files, folder):
    """Gives a job's folder and its launch's output. Each rank count's jobs start together, when first asked for."""
    jobs, outputs = {1: {}, 2: {}, 4: {}}, {}

    def add(name, command, layout, more, family=None, exit=0):
        settings = settings_of(command, layout, files, folder) | more | {"trainer.output_dir": folder / "runs" / name}
        settings |= {"model.path": folder / family} if family else {}
        jobs[layout.ranks][name] = {"command": running.arguments(command, settings), "exit": exit}

    for name, case in CASES.items():
        add(name, *case)
    for command, family, lora in EXPERT_RUNS:
        for ranks in (1, 2):
            layout = Layout(ranks, lora, 4096 if ranks == 1 else 1, True, "sharded")
            add(f"{command}-{family}-{lora}-{ranks}", command, layout, {}, family)
    layout = Layout(2, 4, 100, True)
    add(
        "unsplit-reward", "ppo", layout, ULYSSES | {"reward.model": folder / "bloom", "critic.model.path": files.policy}
    )
    add("three-heads", "sft", layout, ULYSSES, "three-heads", exit=2)

    def of(name):
        ranks = next(ranks for ranks in jobs if name in jobs[ranks])
        if ranks == 1:
            result = running.invoke(*jobs[1][name]["command"])
            assert result.exit_code == 0, result.output
            return folder / "runs" / name, result.output
        running.require_gpus(ranks)
        if ranks not in outputs:
            outputs[ranks] = None  # a launch that fails is not tried again
            outputs[ranks] = running.on_ranks(ranks, list(jobs[ranks].values()), folder)
        return folder / "runs" / name, outputs[ranks]

    return of


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_run_matches_plain_pytorch(name, run, files, folder):
    command, layout, _, *family = CASES[name]
    if family:
        expected = plain.sft(folder / family[0], tiny.CHATS, STEPS, router_coef=ROUTER_COEF)
    else:
        expected = truth(command, files.policy, files.reward, layout.lora)
    assert_matches(run(name)[0], expected)
    assert "No fused layers" not in run(name)[1]


@pytest.mark.parametrize(("command", "family", "lora"), EXPERT_RUNS)
@pytest.mark.slow
def test_experts_on_two_ranks_match_one(command, family, lora, run):
    alone, together = (running.results(run(f"{command}-{family}-{lora}-{ranks}")[0]) for ranks in (1, 2))
    assert f"{'actor' if command == 'ppo' else 'train'}/router_aux_loss" in alone[2][-1]
    for found, wanted in zip(together[2], alone[2], strict=True):
        assert found == pytest.approx(wanted, rel=2e-4, abs=1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_those_ranks_do_route_to_different_experts(family, folder):
    model, tokenizer = plain.load(folder / family), tiny.make_tokenizer()
    used = set()
    for chat in tiny.CHATS:
        logits = model(plain.chatml_ids(tokenizer, chat)[0][None], output_router_logits=True).router_logits[0]
        used.add(frozenset(torch.topk(logits, 2).indices.flatten().tolist()))
    assert len(used) == len(tiny.CHATS)


@pytest.mark.slow
def test_a_model_whose_sequences_cannot_be_split(run):
    out, output = run("unsplit-reward")
    assert running.status(out)["state"] == "finished"
    assert "does not support packed sequences. Each rank runs whole sequences through it." in output
    assert "2 ranks cannot share its 3 attention heads. Change or remove it." in output


def test_each_role_gets_its_own_offload(ppo, monkeypatch):
    import deepspeed

    initialize, given = deepspeed.initialize, []

    def record(config, **arguments):
        given.append({key for key in config["zero_optimization"] if key.startswith("offload")})
        return initialize(config=config, **arguments)

    monkeypatch.setattr(deepspeed, "initialize", record)
    roles = {"engine.param_offload": "[reference,critic]", "engine.optimizer_offload": "actor", "model.lora_rank": 0}
    running.run("ppo", ppo | roles)
    # Actor, reference, reward and critic.
    assert given == [{"offload_optimizer"}, {"offload_param"}, set(), {"offload_param"}]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"engine.param_offload": "reference"}, "the reference is the actor without its adapter"),
        ({"engine.optimizer_offload": "reward"}, "It does not train. Choose among actor, critic and all"),
        ({"engine.param_offload": "all", "engine.ds_config": "zero2"}, "does not work with ZeRO-2"),
        (ULYSSES, "engine.sequence_parallel_size=2 does not divide the job's 1 rank(s)"),
        ({"model.router_aux_loss_coef": 0.1}, "has no router"),
    ],
)
def test_settings_that_cannot_act_are_refused(changes, message, ppo):
    assert message in running.refusal("ppo", ppo | changes)
