"""The loop of the two supervised stages."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from dsrlhf.data.tokens import Tokens
from dsrlhf.engine.engine import Engine, LossFn
from dsrlhf.trainers.stage import Stage


def fit(
    stage: Stage,
    engine: Engine[Any],
    examples: Sequence[Sequence[Tokens]],  # each is one sequence, or a pair
    loss_fn: LossFn,
    per: Literal["token", "pair"],
    validate: Callable[[], dict[str, float]],
) -> None:
    run = stage.run
    order, total_steps = stage.batch_order(len(examples))
    if stage.settings.data.val_files:
        run.record_start(validate())
    with run.training(total_steps) as steps:
        for step in steps:
            batch = [tokens for row in order.batch(step) for tokens in examples[row]]
            lr = engine.set_lr(step, total_steps)
            update = engine.update(batch, loss_fn, per)
            figures = {"loss": update.loss, "grad_norm": update.grad_norm, "lr": lr, **update.figures}
            metrics = {f"train/{name}": value for name, value in figures.items()}
            if run.validation_due(step):
                with run.timed("testing"):
                    metrics |= validate()
            run.end_step(step, metrics, tokens=sum(map(len, batch)))
