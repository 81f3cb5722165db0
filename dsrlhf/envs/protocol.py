"""What an environment is: it gives the model something to read, and answers each reply. Also a call and its result."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from dsrlhf.data.conversations import Message

if TYPE_CHECKING:  # workers import this file, and need no torch
    from dsrlhf.data.examples import Prompt
    from dsrlhf.sampling.sampler import Completion, FinishReason

IMAGE = "\ufdd3"  # a Unicode noncharacter

# "malformed": it cannot be read, names no tool or does not fit the tool's parameters. "rejected": the tool has refused
# its arguments. "error": any other exception. "unavailable": a service that it needs cannot be reached.
Outcome = Literal["ok", "malformed", "rejected", "error", "unavailable", "timeout", "crash"]
Failure = Literal["error", "unavailable", "timeout", "crash"]
FAILURES: tuple[Failure, ...] = ("error", "unavailable", "timeout", "crash")
# "length" is a reply at rollout.max_new_tokens, "max_length" an episode at data.max_length, and "template" a chat
# template that refuses to go on.
Ending = Literal["stop", "length", "max_turns", "max_length", "template"] | Failure


@dataclass(frozen=True)
class Call:
    id: str
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # why it cannot be read


@dataclass(frozen=True)
class ParsedReply:
    text: str  # as it was sampled, without its stop token
    message: Message  # with its reasoning and its calls apart from its content
    calls: list[Call] = field(default_factory=list)
    thinking_tag: str = ""  # where its prompt has opened the model's thinking


@dataclass(frozen=True)
class CallResult:
    """Of one call into the user's code."""

    outcome: Outcome
    text: str = ""
    reward: float = 0.0
    done: bool = False
    snapshot: bytes | None = None  # of the instance at the episode's end, where a reward reads it
    # Files, from a worker. Each has an `IMAGE` in the text, which the trainer turns into its marker.
    images: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class CallRecord:
    call: Call
    result: CallResult
    seconds: float = field(compare=False)


@dataclass(frozen=True)
class Step:
    """The answer of the user's tools or class to one reply."""

    observation: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = True
    calls: list[CallRecord] = field(default_factory=list)
    seconds: float = 0.0
    failure: CallResult | None = None  # with one, the episode is over, and its score says nothing of the policy


@dataclass(frozen=True)
class Description:
    """What the trainer must know of an environment."""

    tools: list[dict[str, Any]]  # their schemas
    has_step: bool
    gives_rewards: bool
    columns: list[str] | None  # of a row, that it reads. None is all
    required_columns: list[str]
    has_servers: bool  # of MCP, which each episode connects to


class EpisodeLost(Exception):
    """Another episode has hung or crashed the worker that held this one's state. It has to begin again."""


class Observation(NamedTuple):
    """What the model replies to."""

    context: list[int]  # all the ids that the reply follows
    max_new_tokens: int
    stop: tuple[str, ...] = ()  # beside the run's own


class End(NamedTuple):
    reason: Ending
    error: str = ""  # with one, the episode has failed, and its score would say nothing of the policy

    @classmethod
    def by_failure(cls, result: CallResult) -> "End":
        assert result.outcome in FAILURES
        return cls(result.outcome, result.text.removeprefix("Error: ") or result.outcome)


@dataclass(frozen=True)
class Turn:
    """A reply, and what came of it. Its tokens are in the episode's sequences."""

    text: str  # without its stop token
    length: int  # in tokens, with that one
    finish_reason: "FinishReason"
    reward: float = 0.0  # the environment's
    calls: list[CallRecord] = field(default_factory=list)
    seconds: float = 0.0  # that the environment took to answer
    thinking_tag: str = ""  # where its prompt has opened the model's thinking


@dataclass(frozen=True)
class Transcript:
    """Of an agent's episode, whose turns and sequences are in an order that says nothing of time."""

    messages: list[Message]  # the conversation that its last reply ends
    tools: list[dict[str, Any]] | None
    others: list[list[Message]]  # its other conversations
    last_turn: int
    last_sequence: int
    answer: str | None  # that the agent has returned
    forfeits: bool  # the agent has raised over what the model did, and so given no reward


class Env(Protocol):
    """One episode's environment, in tokens. Whatever blocks goes to a thread, as many episodes share an event loop."""

    prompt: "Prompt"  # with any text that `reset` has added
    messages: list[Message]  # the episode so far
    tool_fields: dict[str, Any]  # what verl's tools have left for the reward

    async def reset(self) -> Observation | End: ...

    async def step(self, completion: "Completion") -> tuple[Turn, Observation | End]: ...

    async def finish(self) -> CallResult:
        """After an end without an error. Its reward is for the whole episode."""

    def close(self) -> None:
        """A call that is under way then returns."""
