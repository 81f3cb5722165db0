"""The losses of the stages that learn from preferences."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from dsrlhf.config.marks import Common
from dsrlhf.config.sections import Numbers, Section, as_list


class PairLoss(NamedTuple):
    """What the settings must know of a loss. Its formula is in `pair_loss` (algorithms/losses.py)."""

    beta: float = 0.1  # its default. A loss on log-probs per token needs a larger one
    options: tuple[str, ...] = ()  # those of `_OPTIONS` that it reads
    has_reference: bool = True


_OPTIONS = ("label_smoothing", "simpo_gamma", "discopop_tau")
_SMOOTHED = PairLoss(options=("label_smoothing",))
PAIR_LOSSES = {
    "sigmoid": _SMOOTHED,
    "ipo": PairLoss(),
    "simpo": PairLoss(2.0, ("label_smoothing", "simpo_gamma"), has_reference=False),
    "orpo": PairLoss(has_reference=False),
    "sigmoid_norm": PairLoss(5.0),
    "hinge": PairLoss(),
    "robust": _SMOOTHED,
    "udpo": _SMOOTHED,
    "exo_pair": _SMOOTHED,
    "nca_pair": PairLoss(),
    "bco_pair": PairLoss(),
    "sppo_hard": PairLoss(),
    "apo_zero": PairLoss(),
    "apo_down": PairLoss(),
    "discopop": PairLoss(options=("discopop_tau",)),
}
_TITLES = {"sigmoid": "DPO", "ipo": "IPO", "simpo": "SimPO", "orpo": "ORPO"}

GroupSize = Annotated[int, Field(ge=2)]


class RewardModelAlgorithmSettings(Section):
    center_rewards: NonNegativeFloat = Field(
        0.0, description="The weight of (chosen + rejected)², which keeps the scores around 0. 0.01 is usual"
    )


class DPOAlgorithmSettings(Section):
    loss: Common[str | list[str]] = Field(
        "sigmoid",
        description="`sigmoid`, `ipo`, `simpo`, `orpo` or "
        "[another](training-reference.md#dpos-losses). A list is summed",
    )
    loss_weights: Numbers = Field([], description="A weight for each of `algorithm.loss`. Default: 1")
    beta: Common[PositiveFloat | None] = Field(
        None,
        description="Scales the margin. Higher keeps the model nearer to the reference. "
        "Default: 0.1, but 2 for `simpo` and 5 for `sigmoid_norm`",
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = Field(
        0.0, description="The share of the labels that are taken to be wrong"
    )
    sft_weight: NonNegativeFloat | None = Field(
        None, description="The weight of the chosen replies' cross-entropy. Default: 0, but 1 for `orpo`"
    )
    sft_group_size: PositiveInt | None = Field(
        None, description="That cross-entropy is a mean over the tokens of so many pairs. Default: the whole batch"
    )
    simpo_gamma: NonNegativeFloat | None = Field(None, description="The margin that `simpo` aims for. Default: 0.5")
    discopop_tau: PositiveFloat | None = Field(None, description="The temperature of `discopop`. Default: 0.05")

    @property
    def names(self) -> list[str]:
        return list(as_list(self.loss))

    @property
    def terms(self) -> list[tuple[str, float]]:
        """Each loss with its weight."""
        return list(zip(self.names, self.loss_weights or [1.0] * len(self.names), strict=True))

    @property
    def has_reference(self) -> bool:
        return PAIR_LOSSES[self.names[0]].has_reference

    @property
    def title(self) -> str:
        listed = " + ".join(self.names)
        return _TITLES.get(listed, f"DPO with the {listed} loss")

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        names = self.names
        if not names or not set(names) <= PAIR_LOSSES.keys():
            hint = " For an SFT term, set algorithm.sft_weight." if "sft" in names else ""
            raise ValueError(f"algorithm.loss={self.loss}: choose among {', '.join(PAIR_LOSSES)}.{hint}")
        for name in names:
            if len(names) > 1 and not PAIR_LOSSES[name].has_reference:
                raise ValueError(f"algorithm.loss: {name} has no reference, and cannot be summed. Name it alone.")
        if self.loss_weights and (len(self.loss_weights) != len(names) or min(self.loss_weights) < 0):
            raise ValueError(f"algorithm.loss_weights needs {len(names)} weight(s) of 0 or more, one for each loss.")
        for option in self.changed(*_OPTIONS):
            readers = [name for name, loss in PAIR_LOSSES.items() if option in loss.options]
            if set(readers).isdisjoint(names):
                raise ValueError(
                    f"algorithm.{option} does nothing with algorithm.loss={self.loss}. Remove it, or choose a loss "
                    f"that reads it: {', '.join(readers)}."
                )
        if "exo_pair" in names and not self.label_smoothing:
            raise ValueError("exo_pair needs algorithm.label_smoothing above 0. Its paper has 0.001.")
        return self

    @model_validator(mode="after")
    def _defaults_of_the_loss(self) -> Self:
        names = self.names
        if self.beta is None:
            self.beta, *others = {PAIR_LOSSES[name].beta for name in names}
            if others:
                raise ValueError(f"Set algorithm.beta, as its defaults for {' and '.join(names)} differ.")
        if self.sft_weight is None:
            self.sft_weight = 1.0 if "orpo" in names else 0.0
        if self.simpo_gamma is None and "simpo" in names:
            self.simpo_gamma = 0.5
        if self.discopop_tau is None and "discopop" in names:
            self.discopop_tau = 0.05
        if self.sft_group_size and not self.sft_weight:
            raise ValueError("algorithm.sft_group_size does nothing without algorithm.sft_weight. Set that too.")
        if not (self.sft_weight or any(weight for _, weight in self.terms)):
            raise ValueError("algorithm.loss_weights are all 0, so nothing would be learnt. Raise one.")
        return self


class KTOAlgorithmSettings(Section):
    loss: Literal["kto", "apo_zero_unpaired"] = Field(
        "kto", description="`apo_zero_unpaired` has a baseline of 0 in place of the KL estimate"
    )
    beta: Common[PositiveFloat] = Field(
        0.1, description="Scales the reward. Higher keeps the model nearer to the reference"
    )
    desirable_weight: Common[NonNegativeFloat] = Field(1.0, description="Weighs the loss of a reply labelled true")
    undesirable_weight: Common[NonNegativeFloat] = Field(1.0, description="Weighs the loss of a reply labelled false")
    kl_group_size: GroupSize | None = Field(
        None, description="So many rows share one KL estimate. Default: the whole batch"
    )
    kl_rotation_size: GroupSize | None = Field(
        None, description="For that estimate, replies change prompts among so many rows. Default: the whole group"
    )

    @property
    def has_kl(self) -> bool:
        return self.loss == "kto"

    @property
    def title(self) -> str:
        return "KTO" if self.has_kl else f"KTO with the {self.loss} loss"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.has_kl and (idle := self.changed("kl_group_size", "kl_rotation_size")):
            raise ValueError(f"algorithm.{idle[0]} does nothing, as {self.loss} estimates no KL. Remove it.")
        if self.kl_group_size and self.kl_rotation_size and self.kl_group_size % self.kl_rotation_size:
            raise ValueError("algorithm.kl_rotation_size must divide algorithm.kl_group_size. Change one.")
        if not (self.desirable_weight or self.undesirable_weight):
            raise ValueError("algorithm.desirable_weight and algorithm.undesirable_weight are both 0. Raise one.")
        return self
