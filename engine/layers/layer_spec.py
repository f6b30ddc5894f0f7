"""A layer's sizes and module names, as a family composes them of branches."""

from dataclasses import dataclass

from engine.layers.branches.branch import BranchSpec
from engine.layers.per_layer_input import InputProjectionSpec
from engine.weights.spec import LinearSpec, NormSpec, StackSpec, TensorSpec


@dataclass(frozen=True)
class LayerSpec:
    branches: tuple[BranchSpec, ...]
    projection: InputProjectionSpec | None = None  # of the layer's input, to shared tensors
    linear_listed_last: str | None = None  # transformers has it after those of all the branches, if the layer has it

    def __post_init__(self) -> None:
        assert len(self.branches) > 1, "the last branch takes the stream together with the update of the one before"

    @property
    def linears(self) -> dict[str, LinearSpec]:
        linears = {name: linear for branch in self.branches for name, linear in branch.part.linears.items()}
        if self.linear_listed_last in linears:
            linears[self.linear_listed_last] = linears.pop(self.linear_listed_last)
        return linears | self.projection.linears if self.projection else linears

    @property
    def stacks(self) -> dict[str, StackSpec]:
        return {name: stack for branch in self.branches for name, stack in branch.part.stacks.items()}

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return tuple(norm for branch in self.branches for norm in branch.norms)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensor for branch in self.branches for tensor in branch.tensors)

    @property
    def reads(self) -> dict[str, int]:
        """What it takes from earlier layers."""
        written = self.all_writes
        return {name: width for name, width in self._all_reads.items() if name not in written}

    @property
    def writes(self) -> dict[str, int]:
        """What it leaves for later layers."""
        read = self._all_reads
        return {name: width for name, width in self.all_writes.items() if name not in read}

    @property
    def all_writes(self) -> dict[str, int]:
        """With what it reads itself."""
        writes = {name: width for branch in self.branches for name, width in branch.part.writes.items()}
        return writes | self.projection.writes if self.projection else writes

    @property
    def _all_reads(self) -> dict[str, int]:
        return {name: width for branch in self.branches for name, width in branch.part.reads.items()}

    @property
    def ropes(self) -> dict[str, int]:
        return {rope: head_dim for branch in self.branches for rope, head_dim in branch.part.ropes.items()}
