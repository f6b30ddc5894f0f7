"""The decoder of any other causal model: transformers' modules, with our embedding, adapters, LM head and loss.

Rows are padded on the right and run as a batch. A causal model cannot see such padding, whatever its layers are.
"""

import functools
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from engine.adapters.lora import a_name, b_name
from engine.kernels.dropout import Dropout
from engine.kernels.functions import add_update, project
from engine.layers.batch import DeviceBatch
from engine.layers.head import Head
from engine.model.decoder import Decoder, DecoderPlacement
from engine.model.definition import ModelDefinition
from engine.model.generic.layer import GenericLayer, set_tensor
from engine.model.generic.trial import has_working_cache, try_out, up_to_head
from engine.weights.skeleton import build_skeleton


class _Inner:
    """transformers' model. It is kept out of the decoder's submodules, so that sharding engines see only the units."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # The model's own calls cannot pass the micro-batch on, so our hooks inside it find it here.
        self.batch: DeviceBatch | None = None

    def current_batch(self) -> DeviceBatch:
        assert self.batch
        return self.batch


class GenericDecoder(Decoder):
    head: Head

    def __init__(self, definition: ModelDefinition, placement: DecoderPlacement) -> None:
        model = build_skeleton(definition.config, placement.dtype)
        super().__init__(definition, placement, model)
        spec = self.spec
        self.inner = _Inner(model)
        layers = [layer for layer in self.layers if isinstance(layer, GenericLayer)]
        modules = model.get_submodule(spec.stack)
        for layer, module in zip(layers, modules, strict=True):
            layer.lend_scratch(module, self.device)
        self._read_unsharded_tensors()

        # In a sweep, those that any run has an adapter on.
        adapted = [name for name in spec.modules() if any(name in own.adapted for own in self.context.of_each_kind)]
        self.logit_scale, logit_cap = try_out(
            model, replace(definition, modules=adapted), self.context.storage, self.device
        )
        self.has_working_cache = has_working_cache(model, spec, self.device)
        bias = model.get_submodule(spec.head).bias
        scaled_bias = None if bias is None else bias * self.logit_scale
        self.head = Head(self.embedding_weight(spec.head), spec, self.context, None, scaled_bias, logit_cap)

        model.get_submodule(spec.embedding).forward = self._embed_rows
        for layer, module in zip(layers, modules, strict=True):
            layer.take_over(module, self.inner.current_batch)
        for name in adapted:
            if name not in spec.embeddings:
                model.get_submodule(name).register_forward_hook(functools.partial(self._add_lora, name))
        self._length_aware_rotaries = []
        if spec.most_tokens_together:
            self._length_aware_rotaries = [
                module for module in model.modules() if hasattr(module, "max_seq_len_cached")
            ]

    def forward(self, batch: DeviceBatch, hidden: Tensor | None = None) -> Tensor:
        rows = len(batch.segments.lengths)
        length = batch.segments.longest
        row_of_token = (batch.positions == 0).cumsum(0) - 1
        padded_index = row_of_token * length + batch.positions

        def padded(values: Tensor) -> Tensor:
            return values.new_zeros(rows * length).index_copy_(0, padded_index, values)

        keys = None if batch.dropout_keys is None else padded(batch.dropout_keys)
        self.inner.batch = replace(batch, dropout_keys=keys)
        for rotary in self._length_aware_rotaries:
            rotary.max_seq_len_cached = 0  # or its angles would depend on the rows that this rank saw before
        past = batch.past if self.has_working_cache else None
        hidden, _ = up_to_head(self.inner.model, self.spec, padded(batch.ids).view(rows, length), past=past)
        hidden = hidden.flatten(0, -2)[padded_index]
        if self.logit_scale != 1:
            hidden = hidden * self.logit_scale
        if batch.loss is not None:
            return self.head.score(hidden, batch)
        self.inner.batch = None  # there is no backward, and it would keep the sampler's cache alive
        return self.head.logits(hidden, batch)

    def drop_held_weights(self) -> None:
        super().drop_held_weights()
        self.inner.batch = None  # which has the adapters of the last pass

    def _embed_rows(self, ids: Tensor) -> Tensor:
        hidden = self.embed(replace(self.inner.current_batch(), ids=ids.flatten()))
        # A copy, as some models change it in place.
        return hidden.unflatten(0, ids.shape).clone()

    def _add_lora(self, module: str, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        batch = self.inner.current_batch()
        adapters = batch.adapters
        if module not in adapters:
            return y
        x = inputs[0].to(y.dtype)
        tokens = x.numel() // x.shape[-1]
        if not tokens:
            return y
        dropout = None
        if (keys := batch.dropout_keys) is not None:
            if len(keys) != tokens:  # an expert that is a module of its own sees only some tokens
                keys = keys[torch.arange(tokens, device=keys.device) % len(keys)]
            dropout = Dropout(adapters.lora.dropout, keys, self.spec.dropout_streams[module])
        kernels = self.context.kernels
        xa = project(x, adapters.parameters[a_name(module)], adapters.lora.scale_of(module), dropout, kernels)
        return add_update(xa, adapters.parameters[b_name(module)], y, kernels)

    def _read_unsharded_tensors(self) -> None:
        """Norms, biases, routers, position embeddings and stored buffers."""
        model = self.inner.model
        embeddings = [f"{name}.weight" for name in self.spec.embeddings]
        in_fp32 = list(model._keep_in_fp32_modules_strict or ())
        if self.dtype == torch.float16:
            in_fp32 += model._keep_in_fp32_modules or ()
        ties = model.all_tied_weights_keys | {source: name for name, source in model.all_tied_weights_keys.items()}
        for name, tensor in model.state_dict(keep_vars=True).items():
            key = name if name in self.base else ties.get(name, name)
            if name in embeddings or key in embeddings:
                # Our own units stand in for them. Code that reads one directly gets NaN, and is refused for it.
                nan = torch.full((), torch.nan, dtype=self.dtype, device=self.device)
                set_tensor(model, name, nan.expand(tensor.shape))
            elif tensor.is_meta or (not isinstance(tensor, nn.Parameter) and key in self.base):
                self.base.check({key: tuple(tensor.shape)})
                stays_fp32 = tensor.is_floating_point() and any(re.search(pattern, name) for pattern in in_fp32)
                dtype = torch.float32 if stays_fp32 else tensor.dtype
                set_tensor(model, name, self.base.read(key).to(self.device, dtype, copy=True))
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            set_tensor(model, name, buffer.to(self.device))
