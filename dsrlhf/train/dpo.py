"""Direct preference optimisation, and the other losses on pairs."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dsrlhf.algorithms.losses import pair_loss, sequence_sums
from dsrlhf.config.preference import DPOAlgorithmSettings
from dsrlhf.config.stages import DPOSettings
from dsrlhf.data.examples import dpo_example
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.data.token_cache import Examples, View
from dsrlhf.engine.engine import LossOutput
from dsrlhf.engine.export import export
from dsrlhf.models.policy import Policy
from dsrlhf.run.console import SUPERVISED, Column, Headline
from dsrlhf.train.data import VAL
from dsrlhf.train.evaluating import evaluator_for
from dsrlhf.train.reference import log_probs_without_adapter, stored_log_probs
from dsrlhf.train.stage import Stage
from dsrlhf.train.supervised import fit, load_examples

HEADLINE = Headline(
    SUPERVISED, [Column("val/loss", "val loss"), Column("val/accuracy", "val accuracy")], ["train/loss"]
)


def train(settings: DPOSettings, stage: Stage) -> None:
    algorithm = settings.algorithm
    train_set, val_set = load_examples(stage, dpo_example, settings.data.overlong)
    val_sources = stage.data.sources(VAL, val_set)
    stored = _stored_reference(settings, stage, train_set, val_set) if settings.loads_reference else None
    engine = stage.models.policy(train_set.targets, settings.optim)
    policy = engine.network
    # ORPO's SFT term covers the prompt too, as in its authors' code and in TRL.
    trained = partial(_with_loss_tokens, on_chosen_prompt="orpo" in algorithm.names)

    def targets_of(rows: list[int], validating: bool = False) -> Tensor:
        """[pairs, 5]: what the loss needs besides the policy's log-probs."""
        pairs = [(val_set if validating else train_set)[row] for row in rows]
        if stored:
            reference = stored[validating][rows]
        elif algorithm.has_reference:
            reference = log_probs_without_adapter(stage, engine, _flat(pairs)).view(-1, 2)
        else:
            reference = torch.zeros(len(rows), 2)
        lengths = torch.tensor([[side.loss_count for side in pair] for pair in pairs])
        sft_tokens = torch.tensor([trained(pair)[0].loss_count for pair in pairs], dtype=torch.float32)
        groups = sft_tokens.split(algorithm.sft_group_size or len(rows))
        mean_sft_tokens = torch.cat([group.mean().expand(len(group)) for group in groups])
        return torch.column_stack([reference, lengths, mean_sft_tokens])

    def loss_fn(batch: PackedBatch, targets: Tensor) -> LossOutput:
        log_probs = _log_probs(policy, batch)
        return _loss(algorithm, log_probs, batch.select_pairs(targets).to(log_probs))

    val_targets = targets_of(list(range(len(val_set))), validating=True) if val_set else None

    def validate() -> dict[str, float]:
        assert val_targets is not None
        log_probs = engine.infer(_flat(map(trained, val_set)), partial(_log_probs, policy), per="sequence")
        loss, metrics, _ = _loss(algorithm, log_probs, val_targets)
        stage.run.save_margins(metrics["margin"].tolist())
        means = {f"val/{name}": values.double().mean().item() for name, values in {"loss": loss, **metrics}.items()}
        return means | val_sources.means("val/", "accuracy", metrics["accuracy"].tolist())

    evaluator = evaluator_for(settings.eval, stage, engine)
    fit(stage, engine, train_set, loss_fn, "pair", validate, targets_of, evaluator, trained)
    policy.set_stop_tokens(stage.source.chat.stop_ids)
    export(engine, settings.output_dir, settings.trainer.export_merged)
    stage.run.summarise()


def _loss(algorithm: DPOAlgorithmSettings, log_probs: Tensor, targets: Tensor) -> LossOutput:
    assert algorithm.beta is not None
    of_replies, of_loss_tokens = log_probs.view(-1, 2, 2).unbind(2)  # each [pairs, 2]
    reference, lengths, mean_sft_tokens = targets.split(2, dim=1)
    log_ratios = of_replies - reference
    options = (algorithm.beta, algorithm.label_smoothing, algorithm.simpo_gamma or 0.0, algorithm.discopop_tau or 0.0)
    terms = [weight * pair_loss(name, log_ratios, lengths, *options) for name, weight in algorithm.terms]
    chosen, rejected = algorithm.beta * (log_ratios if algorithm.has_reference else log_ratios / lengths).T
    metrics = {"accuracy": chosen > rejected, "margin": chosen - rejected, "chosen_reward": chosen}
    if algorithm.sft_weight:
        metrics["sft_loss"] = -of_loss_tokens[:, 0] / mean_sft_tokens[:, 0]  # its mean over pairs is that over tokens
        terms.append(algorithm.sft_weight * metrics["sft_loss"])
    return LossOutput(torch.stack(terms).sum(0), metrics)


def _log_probs(policy: Policy, batch: PackedBatch) -> Tensor:
    """[sequences, 2]: summed over the reply, and over all the loss tokens."""
    log_probs = policy.log_probs(batch).log_probs
    parts = (log_probs * batch.per_token("in_reply"), log_probs)
    return torch.stack([sequence_sums(part, batch.loss_counts) for part in parts], dim=1)


def _with_loss_tokens(pair: list[Sequence], on_chosen_prompt: bool) -> list[Sequence]:
    chosen, rejected = pair
    whole = Sequence.of(chosen.ids, np.ones(len(chosen), bool))
    masks = ((whole if on_chosen_prompt else chosen).loss_mask, rejected.loss_mask)
    return [
        Sequence(side.ids, mask, {"in_reply": side.loss_mask[mask]}) for side, mask in zip(pair, masks, strict=True)
    ]


def _flat(pairs: Iterable[list[Sequence]]) -> list[Sequence]:
    return [side for pair in pairs for side in pair]


def _stored_reference(settings: DPOSettings, stage: Stage, train_set: Examples, val_set: Examples) -> list[Tensor]:
    """[pairs, 2] for each set; NaN for the training pairs that this run never reaches."""
    order, total_steps = stage.data.batch_order(train_set, quiet=True)
    seen: dict[int, None] = {}
    for step in range(order.first_step, total_steps + 1):
        seen |= dict.fromkeys(order.batch(step))
        if len(seen) == len(train_set):
            break
    reached = list(seen)
    train_sides = View(2 * len(reached), lambda side: train_set[reached[side // 2]][side % 2])
    of_train, of_val = stored_log_probs(settings, stage, train_sides, _flat(val_set))
    table = torch.full((len(train_set), 2), torch.nan)
    table[reached] = of_train.view(-1, 2)
    return [table, of_val.view(-1, 2)]
