"""Supervised fine-tuning."""

from dsrlhf.algorithms.losses import sequence_sums
from dsrlhf.config.stages import SFTSettings
from dsrlhf.data.examples import sft_example
from dsrlhf.data.sequence import PackedBatch
from dsrlhf.engine.engine import LossOutput
from dsrlhf.engine.export import export
from dsrlhf.errors import InputError
from dsrlhf.run.console import SUPERVISED, Column, Headline
from dsrlhf.train.data import TRAIN, VAL
from dsrlhf.train.evaluating import evaluator_for
from dsrlhf.train.stage import Stage
from dsrlhf.train.supervised import fit, load_examples

HEADLINE = Headline(SUPERVISED, [Column("val/loss", "val loss")], ["train/loss"])


def train(settings: SFTSettings, stage: Stage) -> None:
    chat = stage.source.chat
    if not chat.stops.template_ends_turns and settings.data.convention == "native":
        stage.run.console.say("The chat template has no end-of-turn token. EOS is added after each reply.")
    train_set, val_examples = load_examples(stage, sft_example, settings.data.overlong)
    for key, examples in ((TRAIN, train_set), (VAL, val_examples)):
        if examples and not examples.targets:
            raise InputError(f"{key}: no token is trained, as a row's first never is. Mend the labels or masks.")
    val_sources = stage.data.sources(VAL, val_examples)
    val_set = [tokens for example in val_examples for tokens in example]
    engine = stage.models.policy(train_set.targets, settings.optim)
    policy = engine.network

    def loss_fn(batch: PackedBatch) -> LossOutput:
        return LossOutput(-policy.log_probs(batch).log_probs)

    def validate() -> dict[str, float]:
        counts = [sum(tokens.loss_count for tokens in example) for example in val_examples]
        losses = sequence_sums(engine.infer(val_set, lambda batch: loss_fn(batch).losses).double(), counts).tolist()
        return {"val/loss": sum(losses) / sum(counts)} | val_sources.means("val/", "loss", losses, counts)

    evaluator = evaluator_for(settings.eval, stage, engine)
    fit(stage, engine, train_set, loss_fn, "token", validate, evaluator=evaluator)
    policy.set_stop_tokens(chat.stop_ids)
    export(engine, settings.output_dir, settings.trainer.export_merged)
    stage.run.summarise()
