"""The decoder of the fused families."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.layers.cost import HasRoom
from engine.layers.head import FinalNorm, Head
from engine.layers.rotary import Angles, Rotary
from engine.model.decoder import Decoder, DecoderPlacement
from engine.model.definition import ModelDefinition
from engine.model.fused.graphs import Graphs
from engine.model.fused.spec import FusedSpec
from engine.weights.skeleton import build_skeleton


class FusedDecoder(Decoder):
    spec: FusedSpec

    def __init__(self, definition: ModelDefinition, placement: DecoderPlacement) -> None:
        skeleton = build_skeleton(definition.config)
        super().__init__(definition, placement, skeleton)
        ropes = [rope for number in placement.layers for rope in self.spec.architecture.layers[number].ropes]
        self.rotary = Rotary(skeleton.get_decoder().rotary_emb, ropes, self.device, self.dtype)
        self.head = self._make_head() if self.is_last else None
        self.graphs: Graphs | None = None
        self._received = self.spec.shared_before(placement.layers.start)
        self._sent = self.spec.shared_before(placement.layers.stop)

    def forward(self, batch: DeviceBatch, hidden: Tensor | None = None) -> Tensor:
        self._drop_weights_without_room(batch)
        if hidden is None:
            hidden = self.embed(batch)
        hidden = self.graphs.run(hidden, batch) if self.graphs else self._run_layers(hidden, batch)
        if self.head is None:
            return hidden
        return self.head.logits(hidden, batch) if batch.loss is None else self.head.score(hidden, batch)

    def angles(self, positions: Tensor, lengths: Sequence[int]) -> Mapping[str, Angles]:
        return self.rotary.angles(positions, lengths)

    def use_graphs(self, most_tokens: int, has_room: HasRoom | None = None) -> None:
        self.graphs = None
        if most_tokens > 0 and self.device.type == "cuda":
            reads_ids = bool(self.spec.table)
            kernels_vary = self.context.storage.format.has_own_matmul  # FP8's matmul goes by the number of tokens
            self.graphs = Graphs(self._run_layers, most_tokens, reads_ids, has_room, kernels_vary)

    @property
    def graph_replays(self) -> int:
        return self.graphs.replays if self.graphs else 0

    def _run_layers(self, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        shared: dict[str, Tensor] = {}
        if self._received:
            hidden, *received = hidden.split([self.spec.hidden, *self._received.values()], dim=1)
            hidden = hidden.contiguous()
            shared = {name: values.to(self.dtype) for name, values in zip(self._received, received, strict=True)}
        for layer in self.layers:
            hidden, *written = layer(hidden, batch, *(shared[name] for name in layer.reads))
            shared.update(zip(layer.writes, written, strict=True))
        return torch.cat([hidden, *(shared[name] for name in self._sent)], dim=1) if self._sent else hidden

    def _drop_weights_without_room(self, batch: DeviceBatch) -> None:
        """Decoded weights wait in the place of kept activations. This micro-batch may have planned none there."""
        for layer in self.layers:
            if layer.store.held and not layer.holds_weights(batch):
                layer.store.drop_held()

    def _make_head(self) -> Head:
        architecture = self.spec.architecture
        norm = architecture.final_norm
        name = f"{self.spec.trunk}.{norm.module}.weight"
        self.base.check({name: (norm.width,)})
        # The head is linear, so scaling the norm's weight scales the logits. In 16 bits that would round the weight.
        weight = norm.multiplier(self.base.read(name)) * architecture.ends.logit_scale
        dtype = norm.dtype(self.dtype) if architecture.ends.logit_scale == 1 else torch.float32
        final_norm = FinalNorm(weight.to(self.device, dtype), norm.eps)
        head_weight = self.embedding_weight(self.spec.head)
        return Head(head_weight, self.spec, self.context, final_norm, logit_cap=architecture.ends.logit_cap)
