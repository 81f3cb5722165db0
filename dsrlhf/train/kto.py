"""KTO (Ethayarajh et al., 2024): single replies, each labelled desirable or not.

A reply's reward is measured from a baseline, the policy's KL from the reference. That is estimated on mismatched
sequences, in which a prompt has another row's reply, and it takes no gradient. So a forward pass finds it before the
update, whose micro-batches then have no bearing on it.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsrlhf.algorithms.losses import kto_loss, sequence_sums
from dsrlhf.config.preference import KTOAlgorithmSettings
from dsrlhf.config.stages import KTOSettings
from dsrlhf.data.examples import kto_example
from dsrlhf.data.image_tokens import is_within_an_image
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.data.token_cache import Examples, View
from dsrlhf.engine.engine import LossOutput
from dsrlhf.engine.export import export
from dsrlhf.errors import InputError
from dsrlhf.run.console import SUPERVISED, Column, Headline
from dsrlhf.train.data import VAL
from dsrlhf.train.evaluating import evaluator_for
from dsrlhf.train.reference import log_probs_without_adapter, reply_log_probs, stored_log_probs
from dsrlhf.train.stage import Stage
from dsrlhf.train.supervised import fit, load_examples

HEADLINE = Headline(
    [SUPERVISED[0], Column("train/margin", "margin"), Column("train/kl", "KL"), *SUPERVISED[1:]],
    [Column("val/loss", "val loss"), Column("val/auc", "val AUC")],
    ["train/loss"],
)
_MOST_IMBALANCE = 4 / 3  # the paper advises weights that give the desirable rows 1 to 4/3 times the others' weight

Pairings = NDArray[np.int64]  # [sequences, 2]: the row that gives the prompt, and the row that gives the reply


def train(settings: KTOSettings, stage: Stage) -> None:
    algorithm = settings.algorithm
    train_set, val_set = load_examples(stage, kto_example, settings.data.overlong)
    val_sources = stage.data.sources(VAL, val_set)
    labels, val_labels = torch.tensor(train_set.labels), torch.tensor(val_set.labels)
    _check_labels(algorithm, labels, stage.run.console.say)
    limit = stage.length_limit()
    val_pairings = _validation_pairings(len(val_set), algorithm)
    val_sequences = [_joined(val_set, limit, *pairing) for pairing in val_pairings.tolist()]

    stored = val_reference = None
    if settings.loads_reference:
        stored, val_reference = _stored_reference(settings, stage, train_set, val_sequences)
    engine = stage.models.policy(train_set.targets, settings.optim)
    policy = engine.network
    if val_set and val_reference is None:
        val_reference = log_probs_without_adapter(stage, engine, val_sequences)

    def losses(log_ratios: Tensor, kl: Tensor, desirable: Tensor) -> Tensor:
        weights = torch.where(desirable, algorithm.desirable_weight, algorithm.undesirable_weight)
        return weights * kto_loss(log_ratios, kl, desirable, algorithm.beta)

    def targets_of(rows: list[int]) -> Tensor:
        """[rows, 3]: the reference's log-prob, the KL baseline and the label."""
        count = len(rows)
        pairings = _pairings(rows, algorithm)
        sequences = [_joined(train_set, limit, *pairing) for pairing in pairings.tolist()]
        reference = stored(pairings) if stored else log_probs_without_adapter(stage, engine, sequences)
        kl = torch.zeros(count)
        if algorithm.has_kl:
            with stage.run.timed("kl"):
                log_ratios = reply_log_probs(engine, sequences[count:]) - reference[count:]
            groups = log_ratios.split(algorithm.kl_group_size or count)
            kl = torch.cat([group.mean().clamp(min=0).expand(len(group)) for group in groups])
        return torch.column_stack([reference[:count], kl, labels[rows]])

    def loss_fn(batch: PackedBatch, targets: Tensor) -> LossOutput:
        log_probs = sequence_sums(policy.log_probs(batch).log_probs, batch.loss_counts)
        reference, kl, label = targets[batch.indices].to(log_probs, non_blocking=True).T
        log_ratios = log_probs - reference
        metrics = _reward_metrics(algorithm.beta * log_ratios, label, targets[:, 2].mean().item())
        return LossOutput(losses(log_ratios, kl, label.bool()), metrics | ({"kl": kl} if algorithm.has_kl else {}))

    def validate() -> dict[str, float]:
        assert val_reference is not None
        every = (reply_log_probs(engine, val_sequences) - val_reference).double()
        log_ratios, mismatched = every[: len(val_set)], every[len(val_set) :]
        kl = mismatched.mean().clamp(min=0) if algorithm.has_kl else every.new_zeros(())
        loss = losses(log_ratios, kl, val_labels)
        metrics = _reward_metrics(algorithm.beta * log_ratios, val_labels.double(), val_labels.double().mean().item())
        metrics |= {"loss": loss} | ({"kl": kl} if algorithm.has_kl else {})
        means = {name: values.mean().item() for name, values in metrics.items()} | _auc(log_ratios, val_labels)
        by_source = val_sources.means("val/", "loss", loss.tolist())
        return {f"val/{name}": value for name, value in means.items()} | by_source

    evaluator = evaluator_for(settings.eval, stage, engine)
    fit(stage, engine, train_set, loss_fn, "sequence", validate, targets_of, evaluator)
    policy.set_stop_tokens(stage.source.chat.stop_ids)
    export(engine, settings.output_dir, settings.trainer.export_merged)
    stage.run.summarise(["val/margin", "val/kl"])


def _check_labels(algorithm: KTOAlgorithmSettings, labels: Tensor, say: Callable[[str], None]) -> None:
    desirable = int(labels.sum())
    undesirable = len(labels) - desirable
    counts = f"{desirable} desirable and {undesirable} undesirable replies"
    for_them, against = algorithm.desirable_weight * desirable, algorithm.undesirable_weight * undesirable
    if not (for_them or against):
        key = "algorithm.desirable_weight" if desirable else "algorithm.undesirable_weight"
        raise InputError(f"data.train_files has {counts}, so with {key}=0 nothing would be learnt. Raise it.")
    advice = ""
    if for_them and against and not 1 / _MOST_IMBALANCE <= for_them / against <= _MOST_IMBALANCE:
        advice = f" algorithm.desirable_weight={against / desirable:.3g} would give both kinds the same weight in all."
    say(f"data.train_files has {counts}.{advice}")


def _pairings(rows: list[int], algorithm: KTOAlgorithmSettings) -> Pairings:
    """Each row as it is. Then, for the KL, each row's prompt with the reply of the row before it in its rotation."""
    own = np.array(rows, np.int64)
    if not algorithm.has_kl:
        return np.column_stack([own, own])
    size = algorithm.kl_rotation_size or algorithm.kl_group_size or len(own)
    others = [np.roll(own[start : start + size], 1) for start in range(0, len(own), size)]
    return np.column_stack([np.tile(own, 2), np.concatenate([own, *others])])


def _validation_pairings(count: int, algorithm: KTOAlgorithmSettings) -> Pairings:
    """The replies move along a fixed random order, since neighbours in a file often have the same prompt."""
    own = np.arange(count)
    matched = np.column_stack([own, own])
    order = np.random.default_rng(0).permutation(count)
    return np.concatenate([matched, np.column_stack([order, np.roll(order, 1)])]) if algorithm.has_kl else matched


def _joined(examples: Examples, limit: int, prompt_row: int, reply_row: int) -> Sequence:
    (own,) = examples[prompt_row]
    if prompt_row == reply_row:
        return own
    (other,) = examples[reply_row]
    overflow = examples.overflow(reply_row)  # cut from that row, but it may fit after this prompt
    prompt, reply = slice(own.loss_mask.argmax()), slice(other.loss_mask.argmax(), None)
    ids = np.concatenate([own.ids[prompt], other.ids[reply], overflow])
    loss_mask = np.concatenate([own.loss_mask[prompt], other.loss_mask[reply], np.ones(len(overflow), bool)])
    while is_within_an_image(ids, limit):
        limit -= 1
    return Sequence.of(ids[:limit], loss_mask[:limit])


def _stored_reference(
    settings: KTOSettings, stage: Stage, train_set: Examples, val_sequences: list[Sequence]
) -> tuple[Callable[[Pairings], Tensor], Tensor]:
    """The reference's log-probs: a look-up for the pairings that this run's steps have, and those of validation."""
    order, total_steps = stage.data.batch_order(train_set, quiet=True)
    rows = len(train_set)
    limit = stage.length_limit()

    def numbered(pairings: Pairings) -> NDArray[np.int64]:
        return pairings[:, 0] * rows + pairings[:, 1]

    steps = range(order.first_step, total_steps + 1)
    by_step = [numbered(_pairings(order.batch(step), settings.algorithm)) for step in steps]
    numbers = np.unique(np.concatenate([np.zeros(0, np.int64), *by_step]))  # sorted: a prompt's sequences are together
    sequences = View(len(numbers), lambda index: _joined(train_set, limit, *divmod(int(numbers[index]), rows)))
    of_train, of_val = stored_log_probs(settings, stage, sequences, val_sequences)
    return lambda pairings: of_train[numbers.searchsorted(numbered(pairings))], of_val


def _reward_metrics(rewards: Tensor, labels: Tensor, desirable_share: float) -> dict[str, Tensor]:
    """Scaled so that a mean over all rows is the mean over those of one label. A label without rows has no metric."""
    metrics = {}
    if desirable_share > 0:
        metrics["desirable_reward"] = rewards * labels / desirable_share
    if desirable_share < 1:
        metrics["undesirable_reward"] = rewards * (1 - labels) / (1 - desirable_share)
    if 0 < desirable_share < 1:
        metrics["margin"] = metrics["desirable_reward"] - metrics["undesirable_reward"]
    return metrics


def _auc(rewards: Tensor, desirable: Tensor) -> dict[str, float]:
    """How often a desirable reply outranks an undesirable one, a tie counting half; and guessing's standard error."""
    good, bad = rewards[desirable], rewards[~desirable].sort().values
    pairs = len(good) * len(bad)
    if not pairs:
        return {}
    wins = (torch.searchsorted(bad, good) + torch.searchsorted(bad, good, right=True)).sum().item() / 2
    return {"auc": wins / pairs, "auc_stderr": math.sqrt((len(rewards) + 1) / (12 * pairs))}
