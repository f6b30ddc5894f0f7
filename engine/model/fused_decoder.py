"""The decoder of the fused families: our block in every layer."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from engine.families.family import BlockSpec
from engine.hardware.profile import AttentionBackend
from engine.kernels import Kernels
from engine.layers.batch import DeviceBatch
from engine.layers.head import Head, Objective
from engine.layers.layer import Block
from engine.layers.linear import Projection
from engine.layers.rotary import Rotary
from engine.model.decoder import Decoder
from engine.model.definition import ModelDefinition
from engine.model.graphs import Graphs
from engine.weights.skeleton import build_skeleton
from engine.weights.store import DecodedLayer, Fp8Layer
from engine.weights.unit import DenseLayer, read_norm


class BlockDecoder(Decoder):
    spec: BlockSpec

    def __init__(
        self, definition: ModelDefinition, layers: range, parts: int, dtype: torch.dtype, device: torch.device,
        kernels: Kernels, attention: AttentionBackend,
    ) -> None:  # fmt: skip
        skeleton = build_skeleton(definition.config)
        super().__init__(definition, skeleton, layers, parts, dtype, device, kernels)
        self.rotary = Rotary(
            skeleton.get_decoder().rotary_emb, self.spec.rope_kinds[layers.start : layers.stop], device, dtype
        )
        self.blocks = nn.ModuleList(self._make_block(layer, attention) for layer in layers)
        self.head = self._make_head(device) if self.is_last else None

    def forward(self, tokens: DeviceBatch, objective: Objective, hidden: Tensor | None = None) -> Tensor:
        if hidden is None:
            hidden = self._embed(tokens.ids)
        hidden = self.graphs.run(hidden, tokens) if self.graphs else self._run_layers(hidden, tokens)
        return self.head.score(hidden, tokens, objective) if self.head else hidden

    def use_graphs(self, most_tokens: int) -> None:
        is_wanted = most_tokens and self.adapters.flat.is_cuda
        self.graphs = Graphs(self._run_layers, self.adapters, most_tokens) if is_wanted else None

    def _run_layers(self, hidden: Tensor, tokens: DeviceBatch) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden, tokens)
        return hidden

    def _make_block(self, layer: int, attention: AttentionBackend) -> Block:
        spec, products = self.spec, self.spec.linears[layer]
        counts = [len(joined.outputs) for joined in products.values()]
        streams = accumulate(counts, initial=1 + layer * sum(counts))
        prefix, quantize = f"{spec.layer_name(layer)}.", self.definition.quantize
        projections = {
            name: Projection(prefix, joined, self.adapters, self.kernels, self.dtype, stream, folds=quantize != "fp8")
            for (name, joined), stream in zip(products.items(), streams, strict=False)
        }
        margins = {name: projection.margin for name, projection in projections.items()}
        provider = (
            DecodedLayer(spec, layer, margins, self.checkpoint, self.decoding)
            if quantize in ("nf4", "int8")
            else (Fp8Layer if quantize == "fp8" else DenseLayer)(spec, layer, margins, self.dtype, self.checkpoint)
        )
        needs_input_grad = layer > 0 or bool(self.definition.vocabulary.trained) or spec.embedding in self.adapters
        return Block(spec, layer, provider, projections, self.kernels, attention, self.pool, needs_input_grad)

    def _make_head(self, device: torch.device) -> Head:
        spec = self.spec
        self.checkpoint.check({f"{spec.final_norm}.weight": (spec.hidden,)})
        norm = read_norm(spec, self.checkpoint, spec.final_norm).to(device, spec.norm_dtype(self.dtype))
        return Head(self._table(spec.head), self._head_projection(), norm, spec.norm_eps, cap=spec.logit_cap)
