"""How one model's batch is dealt to ranks and micro-batches."""

from typing import NamedTuple

from dsrlhf.data.batching import plan_micro_batches
from dsrlhf.data.prefixes import Bundle, PrefixTree
from dsrlhf.data.sequence import Sequence
from dsrlhf.engine.mesh import Mesh
from dsrlhf.models.network import ForwardPath, Network

_SAVING_BESIDE_MIXERS = 0.5  # of a shared token's cost, as such layers still compute it for every sequence


class Split(NamedTuple):
    """Tokens are those that one rank computes: a shared prefix counts once, and padding counts."""

    micro_batches: list[list[int]]  # this rank's, as item numbers. Some may be empty
    largest: int  # the tokens of the largest, on any rank
    splittable: int  # those of the largest that has several items, or 0
    total: int  # over all micro-batches


class Items:
    """An item is one sequence, or several that stay in one micro-batch, such as a preference pair."""

    def __init__(self, items: list[list[Sequence]], network: Network, mesh: Mesh, max_items: int | None) -> None:
        self._mesh = mesh
        self._max_items = max_items
        self._is_padded = network.path is not ForwardPath.PACKED
        self._tree = None
        if network.shares_prefixes and not max_items:
            saving = _SAVING_BESIDE_MIXERS if network.separate_layers else 1.0
            self._tree = PrefixTree([[sequence.prefix_keys for sequence in item] for item in items], saving)
        self.sizes = self._tree.sizes if self._tree else [self._together(list(map(len, item))) for item in items]

    @property
    def tokens(self) -> int:
        """If they all shared a micro-batch."""
        return self._tree.tokens if self._tree else sum(self.sizes)

    def split(self, budget: int, ceiling: float = 0) -> Split:
        """Up to the `ceiling`, a micro-batch passes the token budget where it would otherwise repeat a long prefix."""
        mesh = self._mesh
        group = mesh.sequence_size  # its ranks work on the same micro-batches, which may be larger in proportion
        if self._tree:
            bundles = self._tree.bundles(budget * group, ceiling * group, mesh.data_size)
        else:
            bundles = [Bundle([item], size) for item, size in enumerate(self.sizes)]

        def joined(members: list[int]) -> Bundle:
            tokens = self._together([bundles[member].tokens for member in members])
            return Bundle([item for member in members for item in bundles[member].items], -(-tokens // group))

        sizes = [bundle.tokens for bundle in bundles]
        plan = plan_micro_batches(sizes, budget * group, mesh.data_size, self._is_padded, self._max_items)
        by_rank = [list(map(joined, share)) for share in plan]
        every = [micro_batch for share in by_rank for micro_batch in share]
        return Split(
            micro_batches=[items for items, _ in by_rank[mesh.data_rank]],
            largest=max(tokens for _, tokens in every),
            splittable=max((tokens for items, tokens in every if len(items) > 1), default=0),
            total=sum(tokens for _, tokens in every),
        )

    def _together(self, lengths: list[int]) -> int:
        return max(lengths, default=0) * len(lengths) if self._is_padded else sum(lengths)
