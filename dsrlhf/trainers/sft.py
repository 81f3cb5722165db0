"""Supervised fine-tuning on the assistant's turns."""

from functools import partial

from torch import Tensor

from dsrlhf.config.stages import SFTSettings
from dsrlhf.data.examples import sft_example
from dsrlhf.data.tokens import PackedBatch
from dsrlhf.engine.export import export
from dsrlhf.trainers.evaluating import evaluator_for
from dsrlhf.trainers.stage import Stage
from dsrlhf.trainers.supervised import fit

HEADLINE = {"train/loss": "loss", "val/loss": "val loss"}


def train(settings: SFTSettings, stage: Stage) -> None:
    chat = stage.source.chat
    if not chat.stops.template_ends_turns:
        stage.run.console.say("The chat template has no end-of-turn token. EOS is added after each reply.")
    load = partial(stage.examples, make=sft_example, limit=stage.length_limit(), truncate=settings.data.truncates)
    train_set = load("data.train_files")
    val_set = [tokens for example in load("data.val_files") for tokens in example]
    engine = stage.models.policy(train_set.targets, settings.optim)
    policy = engine.network

    def loss_fn(batch: PackedBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return -policy.log_probs(batch).log_probs, {}

    def validate() -> dict[str, float]:
        losses = engine.infer(val_set, lambda batch: loss_fn(batch)[0])
        return {"val/loss": losses.double().sum().item() / sum(tokens.loss_count for tokens in val_set)}

    evaluator = evaluator_for(settings.eval, stage, engine)
    fit(stage, engine, train_set, loss_fn, "token", validate, evaluator=evaluator)
    policy.set_stop_tokens(chat.stop_ids)
    export(engine, settings.output_dir, settings.trainer.export_merged)
    stage.run.summarise()
