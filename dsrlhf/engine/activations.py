"""Fits each update into the memory that is free: its token budget, and how many blocks it recomputes."""

import math
from collections.abc import Sequence

from dsrlhf.engine.memory import free_bytes
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError
from dsrlhf.models.checkpointing import CheckpointedBlocks
from dsrlhf.models.network import ForwardPath, Network
from dsrlhf.models.policy import Policy
from dsrlhf.models.role import Role
from dsrlhf.models.shape import shape_of_model


class Activations:
    def __init__(self, network: Network, setup: EngineSetup) -> None:
        """For a model that is to train, before it has adapters."""
        assert setup.model
        self._network = network
        self._setup = setup
        self._is_auto = setup.model.gradient_checkpointing == "auto" and bool(network.blocks)
        if setup.model.gradient_checkpointing is True and not network.blocks:
            raise InputError(f"{network.source} has no blocks to recompute. Set model.gradient_checkpointing=false.")
        self._role = Role(
            shape_of_model(network.model, network.source),
            trains=True,
            generates=isinstance(network, Policy),
            model=setup.model,
            engine=setup.engine,
            zero=setup.base_config["zero_optimization"],
            ranks=setup.world.size,
            device=setup.world.device.type,
            size=setup.dtype.itemsize,
            has_entropy=True,
            quantizes=setup.quantizes,
        )
        count = len(network.blocks) if setup.model.gradient_checkpointing is True else 0
        self._blocks = CheckpointedBlocks(network.blocks.values(), count, setup.engine.activation_offload)
        self.reducible = 0.0  # the bytes planned for the latest update, unless it can recompute no more

    @property
    def recomputed(self) -> int:
        """Blocks, in the latest update."""
        return self._blocks.count

    def fit(self, sizes: Sequence[int], sharing: int) -> int:
        """Collective. Returns the token budget for items of these sizes, of which `sharing` ranks split each."""
        setup, world = self._setup, self._setup.world
        if not self._is_auto:
            return setup.tokens_per_micro_batch
        largest = max(sizes)
        total = sum(sizes) if self._network.path is ForwardPath.PACKED else largest * len(sizes)
        of_one_rank = min(total, math.ceil(total * sharing / world.size) + largest)
        at_most = min(of_one_rank, largest * (setup.micro_batch_size or len(sizes)))

        def load(budget: int) -> tuple[int, int]:
            tokens = math.ceil(min(at_most, max(budget * sharing, largest)) / sharing)
            return tokens, tokens

        room = min(*world.gather(free_bytes(world.device)), setup.memory.activation_bytes or math.inf)
        budgets = setup.engine.update_budgets(setup.tokens_per_micro_batch, world.device.type)
        budget, count = self._role.fit(budgets, load, room)
        self._blocks.count = count
        self.reducible = self._role.backward(*load(budget), count) if count < self._role.shape.blocks else 0.0
        return budget
