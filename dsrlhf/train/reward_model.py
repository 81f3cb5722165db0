"""A Bradley-Terry reward model from preference pairs, from a teacher's scores, or from both."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from dsrlhf.algorithms.losses import bradley_terry_loss, distillation_loss
from dsrlhf.config.stages import RewardModelSettings
from dsrlhf.data.batching import BatchOrder
from dsrlhf.data.examples import preference_example
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.data.tables import column_names, count_rows, read_rows
from dsrlhf.engine.engine import LossOutput
from dsrlhf.engine.export import export
from dsrlhf.errors import InputError
from dsrlhf.files import remove_folder, writing
from dsrlhf.models.scorer import Scorer, ScoreScale, has_classifier_class, prepare_tokenizer
from dsrlhf.run.console import SUPERVISED, Column, Headline
from dsrlhf.train.data import TRAIN, VAL
from dsrlhf.train.stage import Stage
from dsrlhf.train.supervised import fit, load_examples
from dsrlhf.train.teacher_scores import teacher_margins

_BINS = 10


HEADLINE = Headline(
    SUPERVISED, [Column("val/loss", "val loss"), Column("val/accuracy", "val accuracy")], ["train/loss"]
)
_SUMMARY = ("teacher_accuracy", "teacher_agreement", "calibration_error", "prefers_longer", "chosen_is_longer")

# The stored score scale comes from the validation pairs if there are this many, else from a sample of training pairs.
_ENOUGH_PAIRS = 32
_SAMPLED_PAIRS = 1024


def train(settings: RewardModelSettings, stage: Stage) -> None:
    source = stage.source
    seed = settings.trainer.seed
    weight = settings.teacher.weight or 0.0
    if settings.model.is_config_alone and not (has_classifier_class(source) or source.trust_remote_code):
        raise InputError(
            f"{source}: transformers has no classifier for {source.config.model_type}. Start from weights."
        )
    prepare_tokenizer(source)
    train_set, val_set = load_examples(stage, preference_example, settings.data.overlong)
    val_sources = stage.data.sources(VAL, val_set)
    train_margins = _margin_column(stage, TRAIN)[train_set.origins]
    val_margins = _margin_column(stage, VAL)[val_set.origins]
    train_targets = val_targets = None
    if margins := teacher_margins(settings, stage):
        train_targets, val_targets = (
            torch.from_numpy(of_rows[examples.origins] / settings.teacher.temperature)
            for of_rows, examples in zip(margins, (train_set, val_set), strict=True)
        )
        val_targets = None if val_targets.isnan().any() else val_targets
        if (agrees := _agreement(torch.ones_like(train_targets), train_targets)) is not None:
            stage.run.console.say(f"The teacher agrees with {agrees:.1%} of the training labels.")
    with _starting_weights(settings, stage):
        engine = stage.models.engine(partial(Scorer.to_train, seed=seed), source, settings.optim)
    scorer = engine.network

    def pair_loss(chosen: Tensor, rejected: Tensor, margin: Tensor, targets: Tensor | None) -> Tensor:
        loss = bradley_terry_loss(chosen, rejected + margin)
        if targets is not None:
            loss = (1 - weight) * loss + weight * distillation_loss(chosen - rejected, targets)
        return loss + settings.algorithm.center_rewards * (chosen + rejected).square()

    def loss_fn(batch: PackedBatch, targets: Tensor) -> LossOutput:
        """`targets` has each pair's margin and, with a teacher, the teacher's."""
        chosen, rejected = scorer.scores(batch).view(-1, 2).T
        metrics = {"accuracy": chosen > rejected, "margin": chosen - rejected}
        margin, *teacher = batch.select_pairs(targets).to(chosen).T
        return LossOutput(pair_loss(chosen, rejected, margin, teacher[0] if teacher else None), metrics)

    def score(pairs: Iterable[list[Sequence]]) -> Tensor:
        """[pairs, 2]"""
        return engine.infer([tokens for pair in pairs for tokens in pair], scorer.scores, per="sequence").view(-1, 2)

    val_scores: Tensor | None = None  # of the latest validation
    longer = torch.tensor([len(chosen) - len(rejected) for chosen, rejected in val_set])

    def validate() -> dict[str, float]:
        nonlocal val_scores
        val_scores = score(val_set)
        chosen, rejected = val_scores.double().T
        stage.run.save_margins((chosen - rejected).tolist())
        loss = pair_loss(chosen, rejected, val_margins, val_targets).mean().item()
        is_right = ((chosen - rejected).sign() + 1) / 2  # a tie is half right
        by_source = val_sources.means("val/", "accuracy", is_right.tolist())
        return {"val/loss": loss} | _ranking_metrics(chosen - rejected, val_targets, longer) | by_source

    known = [train_margins] if train_targets is None else [train_margins, train_targets]
    fit(stage, engine, train_set, loss_fn, "pair", validate, torch.stack(known, dim=1))

    if len(val_set) >= _ENOUGH_PAIRS:
        # The last step always validates, but it may have run before a restart, or not be the one that is exported.
        scores = score(val_set) if val_scores is None or stage.run.ending else val_scores
    else:
        scores = score([train_set[row] for row in BatchOrder(len(train_set), _SAMPLED_PAIRS, seed).batch(1)])
    scale = ScoreScale(scores.mean().item(), scores.std().item() or 1.0)
    scale.store_in(scorer.model.config)
    if _trains_on_plain_text(settings, stage):
        scorer.model.config.dsrlhf_plain_text = True
    export(engine, settings.output_dir, settings.trainer.export_merged)
    stage.run.summarise([f"val/{name}" for name in _SUMMARY])
    stage.run.console.say(f"  {'score mean, std':<26}{scale.mean:.4g}, {scale.std:.4g}")


def _margin_column(stage: Stage, key: str) -> Tensor:
    """[rows]: by how much the chosen response is to win, as in Llama 2. 0 where a row does not say."""
    margins: list[float] = []
    for file in stage.data.files(key):
        if "margin" not in column_names(file):
            margins += [0.0] * count_rows([file])
            continue
        for row in read_rows([file], {"margin"}):
            value = row.values.get("margin")
            margin = 0.0 if value in (None, "") else math.nan
            with suppress(TypeError, ValueError):
                margin = float(value)  # type: ignore[arg-type]
            if not math.isfinite(margin):
                raise InputError(f"{row.where}: its `margin` is {value!r:.60}. Make it a number, or empty.")
            margins.append(margin)
    return torch.tensor(margins, dtype=torch.float64)


def calibration_error(margins: Tensor) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy, over ten bins. A tie is half right."""
    confidence = margins.abs().sigmoid()
    correct = (margins.sign() + 1) / 2
    bins = ((confidence - 0.5) * 2 * _BINS).nan_to_num().long().clamp(max=_BINS - 1)
    gaps = confidence.new_zeros(_BINS).index_add(0, bins, confidence - correct)
    return (gaps.abs().sum() / len(margins)).item()


def _agreement(margins: Tensor, others: Tensor) -> float | None:
    """The share with the sign of `others`, among those where `others` has one."""
    decided = others.abs() > 0  # and not NaN
    return (margins.sign() == others.sign())[decided].double().mean().item() if decided.any() else None


def _ranking_metrics(margins: Tensor, teacher: Tensor | None, longer: Tensor) -> dict[str, float]:
    labels = torch.ones_like(margins)
    metrics = {
        "accuracy": _agreement(margins, labels),
        "calibration_error": calibration_error(margins),
        "prefers_longer": _agreement(margins, longer),
        "chosen_is_longer": _agreement(labels, longer),
    }
    if teacher is not None:
        metrics |= {"teacher_accuracy": _agreement(teacher, labels), "teacher_agreement": _agreement(margins, teacher)}
    return {f"val/{name}": value for name, value in metrics.items() if value is not None}


@contextmanager
def _starting_weights(settings: RewardModelSettings, stage: Stage) -> Iterator[None]:
    """From a config, rank 0 draws them and all load them. Drawn in shards, they would depend on the rank count."""
    if not settings.model.is_config_alone:
        yield
        return
    source = stage.source
    world = stage.run.world
    folder = settings.output_dir / ".initial"

    def draw() -> None:
        config = copy.deepcopy(source.config)
        config.num_labels = 1
        torch.manual_seed(settings.trainer.seed)
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=source.trust_remote_code)
        with writing(folder):
            model.save_pretrained(folder)

    world.on_main(draw)
    source.weights = str(folder)
    yield
    world.gather(None)
    world.on_main(lambda: remove_folder(folder))


def _trains_on_plain_text(settings: RewardModelSettings, stage: Stage) -> bool:
    rows = read_rows(stage.data.files(TRAIN), ["chosen"])
    return settings.data.convention == "trl" and isinstance(next(iter(rows)).values["chosen"], str)
