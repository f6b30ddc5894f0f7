"""The middle of the MLP: the gated activation, and the adapters' products on both sides of it."""

from torch import Tensor

from engine.kernels.glu_lora import LARGEST_RANK, Down, GateUp
from engine.layers.linear import Operands, Projection


class Gating:
    def __init__(self, gate_up: Projection, down: Projection, gelu: bool) -> None:
        self.gate_up, self.down, self.gelu = gate_up, down, gelu
        self.kernels, self.adapters, self.lora = down.kernels, down.adapters, down.lora
        has_three = (len(gate_up.adapted), len(down.adapted)) == (2, 1) and self.lora.r <= LARGEST_RANK
        # Where only the activation has a Triton kernel, the twin of the whole would be the slower.
        self.is_fused = has_three and ("glu_lora" in self.kernels.in_triton or "glu" not in self.kernels.in_triton)

    def forward(self, gate_up: Tensor, hidden: Tensor, w: Operands, keys: Tensor | None) -> Tensor | None:
        """Writes the down projection's input. Returns its s, if that was made on the way."""
        down, rank, width = self.down, self.lora.r, self.down.inputs
        if not self.is_fused:
            self.kernels.glu.forward(*self._halves(gate_up), hidden[:, :width], self.gelu)
            return None
        s = down.s_buffer(hidden, w)
        self.kernels.glu_lora.forward(
            gate_up[:, : 2 * width], hidden[:, :width], w.a[:rank], s[:, :rank], self.lora.scale, down.dropout(keys),
            self.gelu,
        )  # fmt: skip
        return s

    def backward(
        self, dy: Tensor, s_down: Tensor, gate_up: Tensor, s: Tensor, w: tuple[Operands, Operands], keys: Tensor | None
    ) -> Tensor:
        """From the down projection's output gradient. `gate_up` becomes its own gradient; returns its ds."""
        down, adapters, rank, (w_gate_up, w_down) = self.down, self.adapters, self.lora.r, w
        down_ds = down.backward_output(dy, s_down, w_down)
        hidden = down.input_grad(dy, down_ds, w_down, keys)
        if not self.is_fused:
            # Its adapter needs the down projection's input, which was not kept.
            self.kernels.glu.backward(*self._halves(gate_up), hidden, self.gelu, remake=bool(down.adapted))
            down.backward_input(hidden, down_ds, keys)
            del hidden
            return self.gate_up.backward_output(gate_up, s, w_gate_up)
        ds = self.gate_up.ds_buffer(gate_up, w_gate_up)
        b, db = (adapters.stack(flat, self.gate_up.b_names) for flat in (adapters.flat, adapters.gradient))
        before = GateUp(s[:, : 2 * rank], b, ds[:, : 2 * rank], db)
        after = Down(down_ds[:, :rank], adapters.stack(adapters.gradient, down.a_names), down.dropout(keys))
        self.kernels.glu_lora.backward(gate_up[:, : 2 * down.inputs], hidden, before, after, self.lora.scale, self.gelu)
        return ds

    def _halves(self, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        return gate_up[:, : self.down.inputs], gate_up[:, self.down.inputs : self.gate_up.outputs]
