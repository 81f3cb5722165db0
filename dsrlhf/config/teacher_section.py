"""The teacher of on-policy distillation. A reward model's teacher is in reward_sections.py."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from dsrlhf.config.limits import Seconds
from dsrlhf.config.sections import Location, Section, check_address

TEACHER_KEY = "DSRLHF_TEACHER_API_KEY"  # the environment variable that holds its server's key


class PolicyTeacherSettings(Section):
    model: Location | None = Field(
        None, description="A language model with the student's vocabulary, or an adapter, to distil on-policy"
    )
    url: Location | None = Field(
        None, description="The address of a `vllm serve` of that model, which is then not loaded"
    )
    quantization: Literal["nf4"] | None = Field(None, description="Load it in 4 bits")
    weight: PositiveFloat = Field(
        1.0, description="Weight of its log-prob minus the student's, in each token's advantage"
    )
    clip: PositiveFloat | None = Field(None, description="Bound on that difference, before the weight")
    own_loss: bool = Field(
        False, description="As in verl: take that difference anew in each update, and clip it apart from the reward's"
    )
    timeout_seconds: Seconds = Field(600, description="How long its server may take over one request")
    retries: NonNegativeInt = Field(5, description="Retries of a failed request, with backoff")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model and (keys := self.changed()):
            raise ValueError(f"teacher.{keys[0]} does nothing without teacher.model. Set that, or remove it.")
        if not self.url:
            if keys := self.changed("timeout_seconds", "retries"):
                raise ValueError(f"teacher.{keys[0]} does nothing without teacher.url. Remove it.")
            return self
        check_address("teacher.url", self.url, TEACHER_KEY)
        if self.quantization:
            raise ValueError("teacher.quantization does nothing with teacher.url. Remove one.")
        return self
