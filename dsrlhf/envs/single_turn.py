"""A plain prompt as an environment."""

from dataclasses import dataclass

from dsrlhf.data.examples import Prompt


@dataclass(frozen=True)
class SingleTurn:
    """It is over after one reply, and leaves the score to the run's `reward.*`."""

    prompt: Prompt

    def reset(self) -> Prompt:
        return self.prompt

    def step(self, reply: str) -> tuple[None, float]:
        return None, 0.0
