"""`dsrlhf verl` really trains, and as verl would."""

from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from dsrlhf.sampling.builtin import BuiltinSampler
from tests.helpers import real_verl, running, tiny, verl_step
from tests.helpers.losses import chat_loss

A = "actor_rollout_ref."


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


@pytest.fixture
def script(files, out, tmp_path):
    (tmp_path / "reward.py").write_text(verl_step.REWARD)
    return f"""data.train_files={files.prompts} data.train_batch_size=4 data.max_prompt_length=100
    data.max_response_length=12 {A}model.path={files.policy} {A}model.use_remove_padding=True {A}actor.optim.lr=1e-3
    {A}actor.ppo_mini_batch_size=2 {A}actor.ppo_micro_batch_size_per_gpu=4 {A}rollout.name=vllm
    custom_reward_function.path={tmp_path}/reward.py trainer.logger=[console] trainer.n_gpus_per_node=1
    trainer.total_training_steps=1 trainer.default_local_dir={out} engine.dtype=fp32 trainer.report=false""".split()


GRPO = f"algorithm.adv_estimator=grpo {A}rollout.n=3"


@real_verl.needed
@pytest.mark.parametrize(
    "more",
    [
        "algorithm.adv_estimator=gae critic.optim.lr=1e-3",
        f"algorithm.adv_estimator=gae critic.optim.lr=1e-3 {A}model.lora_rank=4",  # the critic still trains in full
        f"{GRPO} {A}model.lora_rank=4 {A}actor.use_kl_loss=True {A}actor.kl_loss_coef=0.1",
        f"{GRPO} {A}actor.policy_loss.loss_mode=sapo {A}actor.use_kl_loss=True {A}actor.kl_loss_coef=1.0",
    ],
)
@pytest.mark.sweep(2)
def test_a_step_equals_that_of_verls_core_algos(script, more, out, monkeypatch):
    verl_step.run_and_compare([*script, *more.split()], out, monkeypatch)


@real_verl.needed
@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean"])
@pytest.mark.sweep(1)
def test_rejected_tokens_leave_the_advantages_and_the_critics_loss(script, mode, out, monkeypatch):
    skew_the_sampler(monkeypatch)
    words = f"""critic.optim.lr=1e-3 {A}actor.loss_agg_mode={mode} algorithm.rollout_correction.rollout_rs=token_k1
    algorithm.rollout_correction.rollout_rs_threshold='0.85_1.15' rollout.max_logprob_gap=9""".split()
    verl_step.run_and_compare([*script, *words], out, monkeypatch)


@real_verl.needed
def test_the_teachers_loss_is_taken_anew_in_each_update(script, out, tmp_path, monkeypatch):
    teacher = tiny.save_model(tmp_path / "teacher", seed=3)
    words = f"""{GRPO} distillation.enabled=True distillation.teacher_models.teacher_model.model_path={teacher}
    distillation.distillation_loss.loss_mode=k1 distillation.distillation_loss.use_policy_gradient=True""".split()
    verl_step.run_and_compare([*script, *words], out, monkeypatch)


def train(*words, command="ppo"):
    result = running.invoke("verl", command, *words)
    assert result.exit_code == 0, result.output
    return result.output


COUNTING_LOSS = """
def loss(log_probs, advantages, lengths):
    with open(__file__ + ".responses", "a") as seen:
        seen.write("x" * len(lengths))
    return -advantages * log_probs
"""


def test_remax_compares_with_the_greedy_response(script, files, out, tmp_path):
    (tmp_path / "loss.py").write_text(COUNTING_LOSS)
    remax = ["algorithm.adv_estimator=remax", f"{A}rollout.n=2", f"data.val_files={files.prompts}"]
    train(*script, *remax, f"actor.loss_mode={tmp_path}/loss.py:loss")
    # Validation is greedy too, and at step 0 it has the same weights.
    greedy = {row["prompt"]: row["score"] for row in running.responses(out, "validation") if row["step"] == 0}
    rows = running.responses(out)
    assert len(rows) == len((tmp_path / "loss.py.responses").read_text()) == 8
    assert [row["advantage"] for row in rows] == pytest.approx([row["score"] - greedy[row["prompt"]] for row in rows])


def test_gdpo_reads_the_functions_parts(script, out, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str):\n    return {'score': 0, 'a': len(solution_str)}"
    )
    gdpo = [*script, "algorithm.adv_estimator=gdpo", f"{A}rollout.n=3"]
    refused = running.invoke("verl", "ppo", *gdpo, "+algorithm.gdpo_reward_keys=[b]")
    assert "Choose among: function, function/a" in refused.stderr
    train(*gdpo, "+algorithm.gdpo_reward_keys=[a]")
    group = [row for row in running.responses(out) if row["group"] == 0]
    assert sorted(group, key=lambda row: row["advantage"]) == sorted(group, key=lambda row: len(row["response"]))


def skew_the_sampler(monkeypatch):
    """It then reports other log-probs than the trainer's. The list fills with (prompt, response, those log-probs)."""
    generate, sampled = BuiltinSampler.generate, []

    def skew(done):
        pairs = zip(done.ids, done.log_probs, strict=True)
        return replace(done, log_probs=[value + 0.1 * (token % 5 - 2) for token, value in pairs])

    def skewed(sampler, requests):
        completions = list(map(skew, generate(sampler, requests)))
        for request, done in zip(requests, completions, strict=True):
            sampled.append((list(request.prompt), done.ids, torch.tensor(done.log_probs)))
        return completions

    monkeypatch.setattr(BuiltinSampler, "generate", skewed)
    return sampled


@torch.no_grad()
def log_probs_of(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


@real_verl.needed
@pytest.mark.parametrize("bypass", [False, True])
@pytest.mark.sweep(1)
def test_rollout_correction_reaches_the_loss(script, files, out, monkeypatch, bypass):
    sampled = skew_the_sampler(monkeypatch)
    keys = {"rollout_is": "sequence", "rollout_is_threshold": 1.3, "rollout_is_batch_normalize": True}
    keys |= {"rollout_rs": "token_k1", "rollout_rs_threshold": "0.85_1.15"}
    mode = {"bypass_mode": True, "loss_type": "reinforce"} if bypass else {}
    words = [f"algorithm.rollout_correction.{key}={value}" for key, value in (keys | mode).items()]
    train(*script, *GRPO.split(), *words, f"{A}actor.ppo_mini_batch_size=4", "rollout.max_logprob_gap=9")

    formulas, model = real_verl.formulas(), AutoModelForCausalLM.from_pretrained(files.policy)
    old = pad_sequence([log_probs_of(model, prompt, response) for prompt, response, _ in sampled], batch_first=True)
    samplers = pad_sequence([log_probs for *_, log_probs in sampled], batch_first=True)
    mask = torch.arange(old.shape[1]) < torch.tensor([[len(response)] for _, response, _ in sampled])
    rows = running.responses(out)
    scores, groups = torch.tensor([[row["score"]] for row in rows]), [row["group"] for row in rows]
    advantages, _ = formulas.core.compute_grpo_outcome_advantage(scores, mask.float(), groups)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    correct = formulas.correction.compute_rollout_correction_and_rejection_mask
    weights, kept, _ = correct(old, samplers, mask.float(), **keys)
    config = real_verl.actor_config(global_batch_info={"batch_num_tokens": mask.sum()})
    loss_of = formulas.core.compute_policy_loss_reinforce if bypass else formulas.core.compute_policy_loss_vanilla
    loss, _ = loss_of(old, old, advantages, kept, "token-mean", config, weights)
    (logged,) = running.metrics(out)
    assert logged["actor/pg_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert 0.1 < logged["rollout/rejected_share"] == pytest.approx(1 - kept.sum().item() / mask.sum().item())


@pytest.mark.parametrize("older", [False, True])
def test_sft_reads_the_named_columns(files, out, tmp_path, older):
    chats = tiny.CHATS[:4]
    rows = [
        {"Turns": chat, "extra_info": {"q": chat[0]["content"], "a": chat[1]["content"]}, "prompt": "no"}
        for chat in chats
    ]
    words = [f"model.path={files.policy}", "data.messages_key=Turns"]
    if older:
        words = [f"model.partial_pretrain={files.policy}", "data.prompt_key=extra_info", "data.response_key=extra_info"]
        words += ["+data.prompt_dict_keys=[q]", "+data.response_dict_keys=[a]"]
    words += [f"data.train_files={tiny.write(tmp_path / 'd.parquet', rows)}", f"trainer.default_local_dir={out}"]
    train(
        *words,
        "data.train_batch_size=4",
        "engine.dtype=fp32",
        "trainer.logger=console",
        "trainer.report=false",
        command="sft",
    )

    expected = chat_loss(AutoModelForCausalLM.from_pretrained(files.policy), files.policy, chats)
    logged = running.metrics(out)
    assert len(logged) == 4
    assert logged[0]["train/loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@running.two_ranks
@running.extra
def test_it_launches_its_ranks_or_agrees_with_the_launcher(script, out):
    two = [*script, *GRPO.split(), "trainer.n_gpus_per_node=2"]
    exit_code, output = running.launch(running.BIN / "dsrlhf", "verl", "ppo", *two)
    assert exit_code == 0, output
    assert "2 x " in output
    assert output.count("cannot change what is learnt") == 1
    three = [*two, "trainer.n_gpus_per_node=3", f"trainer.default_local_dir={out}-2"]
    exit_code, output = running.launch(*running.torchrun_words(), "-m", "dsrlhf", "verl", "ppo", *three)
    assert exit_code
    assert "the launcher started 2" in output
