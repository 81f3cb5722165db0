"""One step of verl's PPO trainer in plain transformers, with verl's own core_algos, on a batch that dsrlhf sampled."""

from statistics import fmean

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from dsrlhf.compat.verl.hydra_syntax import read_command_line
from tests.helpers import faults, real_verl, running

A = "actor_rollout_ref."
REWARD = "def compute_score(data_source, solution_str, ground_truth, extra_info):\n    return len(solution_str) % 5 / 4"


def run_and_compare(words, out, monkeypatch):
    """`words` train for one step into `out`. verl's defaults are written out here, apart from the table's."""
    with faults.experiences() as seen:
        result = running.invoke("verl", "ppo", *words)
    assert result.exit_code == 0, result.output
    (experience,), (logged,) = seen, running.metrics(out)
    with monkeypatch.context() as patched:
        patched.setattr(torch.distributed, "is_initialized", lambda: False)
        theirs, advantages, model = _step(read_command_line(words), experience.rollout, out)

    ours = experience.rollout.by_episode.padded(experience.advantages)
    assert advantages.abs().max() > 0.1
    torch.testing.assert_close(ours, advantages, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close({name: logged[name] for name in theirs}, theirs, atol=1e-5, rtol=1e-4)
    trained = AutoModelForCausalLM.from_pretrained(out / "final")
    ids = torch.tensor(experience.rollout.sequences[0].ids).long()[None]
    torch.testing.assert_close(trained(ids).logits, model(ids).logits, atol=1e-3, rtol=0)  # Adam magnifies rounding
    return {name: (logged[name], value) for name, value in theirs.items()}, (ours - advantages).abs().max()


def _per_action(function, sequences):
    rows = []
    for tokens in sequences:
        ids = torch.tensor(tokens.ids).long()
        rows.append(function(ids[None], ids[1:])[torch.tensor(tokens.loss_mask[1:])])
    return pad_sequence(rows, batch_first=True)


def _log_probs(model, sequences):
    return _per_action(
        lambda ids, nexts: model(ids).logits[0, :-1].log_softmax(-1).gather(1, nexts[:, None])[:, 0], sequences
    )


def _values(critic, sequences):
    return _per_action(lambda ids, _: critic.score(critic.model(ids)[0])[0, :-1, 0], sequences)


def _descend(model, lr, batches, loss_of):
    """The mean of each figure over the mini-batches."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, figures = torch.optim.AdamW(trained, lr=lr, weight_decay=0.01), []
    for rows in batches:
        loss, found = loss_of(rows)
        optimizer.zero_grad()
        loss.backward()
        figures.append(found | {"grad_norm": torch.nn.utils.clip_grad_norm_(trained, 1.0)})
        optimizer.step()
    return {name: fmean(float(one[name].detach()) for one in figures) for name in figures[0]}


def _step(given, rollout, out):
    core, start = real_verl.formulas().core, out / "checkpoints/global_step_0"
    sequences, mask, path = rollout.sequences, rollout.by_episode.mask, given[f"{A}model.path"]
    model = AutoModelForCausalLM.from_pretrained(path)
    if given.get(f"{A}model.lora_rank"):
        model = PeftModel.from_pretrained(model, start / "actor", is_trainable=True)
        assert model.peft_config["default"].lora_alpha == given.get(f"{A}model.lora_alpha", 16)
    size = given[f"{A}actor.ppo_mini_batch_size"] * given.get(f"{A}rollout.n", 1)
    batches = [slice(first, first + size) for first in range(0, len(sequences), size)]
    assert len(batches) > 1

    def padded(table):
        return torch.nn.functional.pad(table, (0, mask.shape[1] - table.shape[1]))

    with torch.no_grad():
        old = _log_probs(model, sequences)  # and the reference's, at the first step
    rewards = torch.zeros(mask.shape)
    rewards[range(len(mask)), mask.sum(1) - 1] = torch.tensor(rollout.scores.total)

    every = mask
    prefix = "algorithm.rollout_correction."
    if rejection := {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}:
        correct = real_verl.formulas().correction.compute_rollout_correction_and_rejection_mask
        mask = correct(
            old, rollout.by_episode.padded(rollout.per_token("sampler_log_probs")), mask.float(), **rejection
        )[1].bool()
        assert 0 < mask.sum() < every.sum()
    mode = given.get(f"{A}actor.loss_agg_mode", "token-mean")

    def sizes(rows):
        return {"batch_num_tokens": every[rows].sum(), "global_batch_size": len(every[rows])}

    figures = {}
    if given.get("algorithm.adv_estimator", "gae") == "gae":
        critic = AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
        critic.load_state_dict(load_file(start / "critic/model-00001.safetensors"))
        with torch.no_grad():
            values = _values(critic, sequences)
        advantages, returns = core.compute_gae_advantage_return(rewards, values, mask.float(), 1.0, 1.0)

        def value_loss(rows):
            predicted = padded(_values(critic, sequences[rows]))
            loss, _ = core.compute_value_loss(
                predicted, returns[rows], values[rows], mask[rows], 0.5, mode, **sizes(rows)
            )
            return loss, {} if rejection else {"vf_loss": loss}

        of_critic = _descend(critic, given["critic.optim.lr"], batches, value_loss)
        figures = {f"critic/{name}": value for name, value in of_critic.items()}
    else:
        advantages, _ = core.compute_grpo_outcome_advantage(rewards, mask.float(), rollout.groups.numpy())

    def policy_loss(rows):
        new, own = padded(_log_probs(model, sequences[rows])), mask[rows]
        loss_of = core.get_policy_loss_fn(given.get(f"{A}actor.policy_loss.loss_mode", "vanilla"))
        config = real_verl.actor_config(global_batch_info=sizes(rows))
        loss, _ = loss_of(old[rows], new, advantages[rows], own, mode, config)
        if teacher := given.get("distillation.teacher_models.teacher_model.model_path"):
            k1 = new - padded(_log_probs(AutoModelForCausalLM.from_pretrained(teacher), sequences[rows]))
            loss = loss + loss_of(old[rows], new, -k1.detach(), own, mode, config)[0]
        if not given.get(f"{A}actor.use_kl_loss"):
            return loss, {"pg_loss": loss}
        kl = core.agg_loss(core.kl_penalty(new, old[rows], "low_var_kl"), own, mode, **sizes(rows))
        return loss + given[f"{A}actor.kl_loss_coef"] * kl, {"pg_loss": loss, "kl_loss": kl}

    of_actor = _descend(model, given[f"{A}actor.optim.lr"], batches, policy_loss)
    return figures | {f"actor/{name}": value for name, value in of_actor.items()}, advantages * mask, model
