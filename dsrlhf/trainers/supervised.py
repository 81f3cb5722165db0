"""The loop of the stages that learn from fixed data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from torch import Tensor

from dsrlhf.data.tokens import Tokens
from dsrlhf.engine.engine import Engine
from dsrlhf.runs.loop import Loop
from dsrlhf.trainers.evaluating import Evaluator
from dsrlhf.trainers.stage import Stage


def fit(
    stage: Stage,
    engine: Engine[Any],
    examples: Sequence[Sequence[Tokens]],  # each is a chat's sequences, or a pair
    loss_fn: Callable[..., tuple[Tensor, dict[str, Tensor]]],
    per: Literal["token", "pair"],
    validate: Callable[[], dict[str, float]],
    targets: Tensor | Callable[[list[int]], Tensor] | None = None,
    evaluator: Evaluator | None = None,
) -> None:
    """With `targets`, by example or as a function of their numbers, `loss_fn` gets the step's under that name."""
    run = stage.run
    order, total_steps = stage.batch_order(len(examples))
    loop = Loop(run, {"model": engine}, len(examples))

    def train_step(step: int) -> int:
        rows = order.batch(step)
        batch = [tokens for row in rows for tokens in examples[row]]
        run.record({"train/lr": engine.set_lr(step, total_steps, loop.interventions.lr)})
        known = {} if targets is None else {"targets": targets(rows) if callable(targets) else targets[rows]}
        with run.updating("model", engine):
            update = engine.update(batch, partial(loss_fn, **known), per)
        figures = {"loss": update.loss, "grad_norm": update.grad_norm, **update.figures}
        run.record({f"train/{name}": value for name, value in figures.items()})
        return sum(map(len, batch))

    loop.train(total_steps, train_step, lambda step: validate(), evaluator.when_due(order) if evaluator else None)
