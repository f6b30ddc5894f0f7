"""The decoder of any other causal model: transformers' modules, between our tables, with our adapters and our loss.

Rows are padded on the right and run as a batch. A causal model cannot see such padding, whatever its layers are.
"""

import functools
import re
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from engine.adapters.lora import a_name, b_name
from engine.kernels import Kernels
from engine.kernels.dropout import Dropout
from engine.kernels.functions import add_update, project
from engine.layers.batch import DeviceBatch
from engine.layers.head import Head, Objective
from engine.model.decoder import Decoder
from engine.model.definition import ModelDefinition
from engine.model.generic.layer import GenericBlock, set_tensor
from engine.model.generic.spec import GenericSpec
from engine.model.generic.trial import try_out, up_to_head
from engine.weights.skeleton import build_skeleton
from engine.weights.store import DecodedLayer


class GenericDecoder(Decoder):
    spec: GenericSpec

    def __init__(
        self, definition: ModelDefinition, parts: int, dtype: torch.dtype, device: torch.device, kernels: Kernels
    ) -> None:
        model = build_skeleton(definition.config, dtype)
        super().__init__(definition, model, range(definition.spec.layers), parts, dtype, device, kernels)
        spec, layers = self.spec, model.get_submodule(self.spec.stack)
        # Not a submodule, so that engines see only the units.
        self.inner = SimpleNamespace(model=model, dropout_keys=None)
        self.blocks = nn.ModuleList(self._make_block(number, layer) for number, layer in enumerate(layers))
        self._read_loose_tensors(device)
        embedding, head = (model.get_submodule(name) for name in spec.embeddings)
        self.logit_scale, cap = try_out(model, definition, self.decoding.scratch)
        bias = None if head.bias is None else head.bias * self.logit_scale
        self.head = Head(self._table(spec.head), self._head_projection(), bias=bias, cap=cap)

        # A copy, as some models change it in place.
        embedding.forward = lambda ids: self._embed(ids.flatten()).unflatten(0, ids.shape).clone()
        for block, layer in zip(self.blocks, layers, strict=True):
            assert isinstance(block, GenericBlock)
            block.take_over(layer)
        for stream, module in enumerate(spec.modules()):
            if module in self.adapters and module not in spec.embeddings:
                model.get_submodule(module).register_forward_hook(functools.partial(self._adapt, module, stream))
        self.rotaries = [module for module in model.modules() if hasattr(module, "max_seq_len_cached")]

    def forward(self, tokens: DeviceBatch, objective: Objective, hidden: Tensor | None = None) -> Tensor:
        shape = (len(tokens.rows.lengths), max(tokens.rows.lengths))
        at = ((tokens.positions == 0).cumsum(0) - 1) * shape[1] + tokens.positions

        def padded(values: Tensor) -> Tensor:
            return values.new_zeros(shape[0] * shape[1]).index_copy_(0, at, values)

        self.inner.dropout_keys = None if tokens.dropout_keys is None else padded(tokens.dropout_keys)
        for rotary in self.rotaries if self.spec.fixed_angles else ():
            rotary.max_seq_len_cached = 0  # or its angles would depend on the rows that this rank saw before
        hidden = up_to_head(self.inner.model, self.spec, padded(tokens.ids).view(shape))[0].flatten(0, -2)[at]
        return self.head.score(hidden if self.logit_scale == 1 else hidden * self.logit_scale, tokens, objective)

    def _adapt(self, module: str, stream: int, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        x, lora, keys = inputs[0].to(y.dtype), self.adapters.lora, self.inner.dropout_keys
        if not (count := x.numel() // x.shape[-1]):
            return y
        if keys is not None and len(keys) != count:  # an expert that is a module of its own sees only some tokens
            keys = keys[torch.arange(count, device=keys.device) % len(keys)]
        a, b = self.adapters.parameters[a_name(module)], self.adapters.parameters[b_name(module)]
        s = project(x, a, lora.scale, None if keys is None else Dropout(lora.dropout, keys, stream), self.kernels)
        return add_update(s, b, y, self.kernels)

    def _make_block(self, number: int, layer: nn.Module) -> GenericBlock:
        margins = dict.fromkeys(self.spec.linears[number], 0)
        return GenericBlock(DecodedLayer(self.spec, number, margins, self.checkpoint, self.decoding), layer)

    def _read_loose_tensors(self, device: torch.device) -> None:
        """Norms, biases, routers, position tables and stored buffers."""
        model, tables = self.inner.model, [f"{name}.weight" for name in self.spec.embeddings]
        wide = [*(model._keep_in_fp32_modules_strict or ())]
        wide += (model._keep_in_fp32_modules or ()) if self.dtype == torch.float16 else ()
        ties = model.all_tied_weights_keys | {source: name for name, source in model.all_tied_weights_keys.items()}
        for name, tensor in model.state_dict(keep_vars=True).items():
            key = name if name in self.checkpoint else ties.get(name, name)
            if name in tables or key in tables:
                # Our tables stand in for them. Code that reads one directly gets NaN, and is refused for it.
                set_tensor(model, name, torch.full((), torch.nan, dtype=self.dtype, device=device).expand(tensor.shape))
            elif tensor.is_meta or (not isinstance(tensor, nn.Parameter) and key in self.checkpoint):
                self.checkpoint.check({key: tuple(tensor.shape)})
                is_wide = tensor.is_floating_point() and any(re.search(part, name) for part in wide)
                values = self.checkpoint.read(key).to(device, torch.float32 if is_wide else tensor.dtype, copy=True)
                set_tensor(model, name, values)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            set_tensor(model, name, buffer.to(device))
