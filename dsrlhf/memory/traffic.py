"""The bytes that one rank sends to others, with ring collectives and with tokens spread evenly over the experts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import gcd

from dsrlhf.memory.role import Role

# What a GPU of an H100 node can be expected to send. Only their ratio matters, for ranking layouts.
_WITHIN_NODE = 350e9  # bytes a second, over NVLink
_BETWEEN_NODES = 45e9  # over a link of its own, of 400 Gbit/s
_FP32 = 4


@dataclass
class Traffic:
    """Passes are added to it. `tokens` are a rank's, in all of its `micro_batches` together."""

    per_node: int  # ranks
    sent: dict[str, float] = field(default_factory=dict)  # by what it is
    between_nodes: float = 0.0  # the part that leaves the node

    @property
    def total(self) -> float:
        return sum(self.sent.values())

    @property
    def seconds(self) -> float:
        """With no overlap."""
        return (self.total - self.between_nodes) / _WITHIN_NODE + self.between_nodes / _BETWEEN_NODES

    def score(self, role: Role, micro_batches: float, tokens: float) -> None:
        self._gather(role, micro_batches)
        self._exchange(role, tokens)

    def update(self, role: Role, micro_batches: float, tokens: float, recomputed: int, steps: int) -> None:
        """`steps` is how often the optimizer steps in the course of them."""
        again = max(0, 1 - role.kept_for_backward / role.own_weights)
        self._gather(role, micro_batches * (1 + again))
        self._exchange(role, tokens * (2 + recomputed / role.shape.blocks))
        if role.stage == 3:
            for elements, stride in _parts(role, role.trained, role.trained_in_experts):
                self._ring("gradients", micro_batches * elements * _FP32, role.ranks, stride)
            return
        # Below it, gradients are all-reduced, which is two rings.
        reductions = micro_batches if role.stage == 2 else steps
        self._ring("gradients", 2 * reductions * role.trained * _FP32, role.ranks)
        if role.stage:
            self._ring("weights", steps * role.trained * role.size, role.ranks)

    def sync(self, role: Role, only_adapter: bool) -> None:
        """Every rank gets every weight, a block at a time."""
        if role.stage < 3:
            return
        weights, experts = (role.trained, role.trained_in_experts) if only_adapter else _weights(role)
        for elements, stride in _parts(role, weights, experts):
            self._ring("sync", elements * role.size, role.ranks, stride)
        self._ring("sync", experts * role.size, role.expert_group)

    def _gather(self, role: Role, times: float) -> None:
        if role.stage == 3:
            for elements, stride in _parts(role, *_weights(role)):
                self._ring("weights", times * elements * role.size, role.ranks, stride)

    def _exchange(self, role: Role, tokens: float) -> None:
        """One pass through the blocks, in either direction."""
        shape = role.shape
        rows = 2 * shape.expert_blocks * shape.experts_per_token  # there and back
        self._all_to_all("experts", tokens * rows * shape.width * role.size, role.expert_group)
        ranks = role.engine.sequence_parallel_size
        heads = 2 * shape.heads + 2 * shape.key_heads * ranks // gcd(shape.key_heads, ranks)
        self._all_to_all("attention", tokens * shape.blocks * heads * shape.head_size * role.size, ranks)

    def _ring(self, kind: str, whole: float, span: int, stride: int = 1) -> None:
        """Over every `stride`th of `span` neighbours. Those on one node share what leaves it."""
        sent = whole * (1 - stride / span)
        self._add(kind, sent, sent / max(1, self.per_node / stride) if span > self.per_node else 0)

    def _all_to_all(self, kind: str, whole: float, ranks: int) -> None:
        self._add(kind, whole * (1 - 1 / ranks), whole * max(0, 1 - self.per_node / ranks))

    def _add(self, kind: str, sent: float, between_nodes: float) -> None:
        if sent:
            self.sent[kind] = self.sent.get(kind, 0) + sent
            self.between_nodes += between_nodes


def _weights(role: Role) -> tuple[float, float]:
    return role.weights, role.shape.expert_weights + (0 if role.is_full else role.trained_in_experts)


def _parts(role: Role, elements: float, in_experts: float) -> Iterator[tuple[float, int]]:
    """What a rank computes with, each with the distance between the ranks that shard it."""
    yield elements - in_experts, 1
    yield in_experts / role.expert_group, role.expert_group
