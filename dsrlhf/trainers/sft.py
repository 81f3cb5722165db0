"""Supervised fine-tuning on the assistant's turns."""

from functools import partial

from torch import Tensor

from dsrlhf.config.stages import SFTSettings
from dsrlhf.data.examples import sft_example
from dsrlhf.data.tokens import PackedBatch
from dsrlhf.engine.export import export
from dsrlhf.models.policy import Policy
from dsrlhf.trainers.evaluating import evaluator_for
from dsrlhf.trainers.stage import Stage
from dsrlhf.trainers.supervised import fit

HEADLINE = {"train/loss": "loss", "val/loss": "val loss"}


def train(settings: SFTSettings, stage: Stage) -> None:
    chat = stage.source.chat
    if not chat.ends_turns:
        stage.run.console.say("The chat template has no end-of-turn token. EOS is added after each last reply.")
    convert = partial(sft_example, chat=chat, limit=stage.length_limit(), truncate=settings.data.overlong == "truncate")
    train_set, val_set = stage.examples("data.train_files", convert), list(stage.examples("data.val_files", convert))
    engine = stage.models.engine(partial(Policy, stage.source), settings.optim)
    policy = engine.network

    def loss_fn(batch: PackedBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return -policy.log_probs(batch).log_probs, {}

    def validate() -> dict[str, float]:
        losses = engine.infer(val_set, lambda batch: loss_fn(batch)[0])
        return {"val/loss": losses.double().sum().item() / sum(tokens.loss_count for tokens in val_set)}

    evaluator = evaluator_for(settings.eval, stage, engine)
    fit(stage, engine, train_set.mapped(lambda tokens: [tokens]), loss_fn, "token", validate, evaluator=evaluator)
    policy.set_stop_tokens(chat.stop_ids)
    export(engine, settings.output_dir, settings.trainer.export_merged)
    stage.run.summarise()
