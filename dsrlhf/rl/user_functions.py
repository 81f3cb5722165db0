"""A user's own estimator or loss, held to what it must return.

A NaN is the function's fault only if its inputs were finite. Otherwise the run has diverged, which is for the guard.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsrlhf.engine.world import World
from dsrlhf.errors import Diverged, InputError, is_out_of_memory
from dsrlhf.rl.types import LossInputs
from dsrlhf.user_code import UserFunction, describe_error


def user_advantages(user: UserFunction, tensors: Mapping[str, Tensor]) -> Tensor:
    """Whatever it gives for padding is dropped."""
    mask = tensors["mask"]
    returned = _call(user, tensors, mask.shape, "advantages, [responses, tokens]")
    advantages = returned.detach().to("cpu", torch.float32).where(mask, 0)
    if all(tensor.isfinite().all() for tensor in tensors.values()) and not advantages.isfinite().all():
        row, token = (~advantages.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"{user.label} returned {advantages[row, token]} for response {row}, token {token}, from finite inputs. "
            "If it divides by a standard deviation, that is 0 where scores are equal: add an epsilon."
        )
    return advantages


class UserLoss:
    """A rank that raised in the middle of an update would leave the others waiting. So a fault waits for its end."""

    def __init__(self, user: UserFunction, world: World) -> None:
        self._user = user
        self._world = world
        self._error: InputError | None = None
        # One for each micro-batch, left on the device so that nothing waits for it.
        self._bad_losses: list[Tensor] = []
        self._bad_gradients: list[Tensor] = []

    def __call__(self, inputs: LossInputs) -> Tensor:
        """[tokens]"""
        log_probs = inputs.log_probs.clone()  # its gradient is then this function's alone
        tensors = {
            "log_probs": log_probs,
            "old_log_probs": inputs.old_log_probs,
            "ref_log_probs": inputs.ref_log_probs,
            "advantages": inputs.advantages,
            "lengths": torch.tensor(inputs.counts).to(log_probs.device, non_blocking=True),
        }
        try:
            losses = _call(self._user, tensors, log_probs.shape, "a loss for each token")
            if not losses.requires_grad:
                raise InputError(f"{self._user.label} returned a loss without a gradient. Compute it from `log_probs`.")
        except InputError as error:
            self._error = self._error or error
            return 0 * log_probs
        had_finite_inputs = torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).all()
        _note_if_not_finite(self._bad_losses, had_finite_inputs, losses)
        log_probs.register_hook(partial(_note_if_not_finite, self._bad_gradients, had_finite_inputs))
        return losses

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Collective, around an update. Raises on every rank if the function has failed on any."""
        self._bad_losses.clear()
        self._bad_gradients.clear()
        try:
            yield
        except Diverged:
            self._world.on_each(self._raise_fault)
            raise
        self._world.on_each(self._raise_fault)

    def _raise_fault(self) -> None:
        if self._error:
            raise self._error
        for what, faults in (("a loss", self._bad_losses), ("a loss with a gradient", self._bad_gradients)):
            if any(faults):
                raise InputError(
                    f"{self._user.label} returned {what} that is NaN or infinite, from finite inputs. "
                    "Look for a division by 0, a log or a root at 0, or an exp that needs a clamp."
                )


def _note_if_not_finite(faults: list[Tensor], had_finite_inputs: Tensor, result: Tensor) -> None:
    faults.append(had_finite_inputs & ~result.isfinite().all())


def _call(user: UserFunction, tensors: Mapping[str, Tensor], shape: torch.Size, wanted: str) -> Tensor:
    """It gets copies, which it may change."""
    try:
        returned: Any = user.function(**{name: tensors[name].clone() for name in user.needs})
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) and is_out_of_memory(error):
            raise  # the engine tries again with less
        raise InputError(f"{user.label} raised {describe_error(error, str(user.file))}") from None
    if not isinstance(returned, Tensor) or returned.shape != shape:
        found = f"shape {list(returned.shape)}" if isinstance(returned, Tensor) else f"a {type(returned).__name__}"
        raise InputError(f"{user.label} returned {found}. It must return {wanted}: a tensor of shape {list(shape)}.")
    return returned
