"""The variants of the attention part against their formulas and autograd, and their costs against their allocations."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from engine.adapters.buffer import Adapters, FlatLayout
from engine.adapters.lora import Lora, a_name, b_name
from engine.hardware.profile import GpuProfile
from engine.kernels.attention.segments import Segments
from engine.layers.attention import AttentionSpec, QkNorms
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape
from engine.layers.linear import Linear
from engine.layers.part import StagedWeights
from engine.layers.rotary import Angles
from engine.layers.shared import Shared
from engine.weights.formats import FORMATS
from engine.weights.spec import NormSpec
from engine.weights.store import Storage, Weight
from tests.support.allocations import trace
from tests.support.kernels import random
from tests.support.reference import DEVICE, error

EPS = 1e-2
LORA = Lora(r=4)
USUAL = {"hidden": 64, "heads": 4, "kv_heads": 2, "head_dim": 32, "score_scale": 0.2, "rope": "only"}
VARIANTS = {
    "gated": {"is_gated": True},
    "v-norm": {"normalizes_v": True},
    "k-is-v": {"normalizes_v": True, "k_is_v": True},
    "writes-kv": {"normalizes_v": True, "writes_kv": "kv"},
    "writes-k-as-v": {"normalizes_v": True, "k_is_v": True, "writes_kv": "kv"},
    "reads-kv": {"normalizes_v": True, "reads_kv": "kv"},
    "wide": {"normalizes_v": True, "heads": 2, "kv_heads": 1, "head_dim": 384},
}


class Case:
    """One part with random weights, and the tensors of one pass through it."""

    def __init__(self, variant, kernels, lengths):
        fields = USUAL | VARIANTS[variant]
        norms = QkNorms(NormSpec("q_norm", fields["head_dim"], EPS), NormSpec("k_norm", fields["head_dim"], EPS))
        self.spec = spec = AttentionSpec(qk_norms=norms, **fields)
        self.lengths = lengths
        tokens = sum(lengths)

        self.matrices = {
            module: random(rows, linear.inputs, scale=linear.inputs**-0.5)
            for linear in spec.linears.values()
            for module, rows in linear.outputs.items()
        }
        shapes = {a_name(module): (LORA.r, matrix.shape[1]) for module, matrix in self.matrices.items()}
        shapes |= {b_name(module): (len(matrix), LORA.r) for module, matrix in self.matrices.items()}
        self.adapters = Adapters(LORA, FlatLayout(shapes, 1), DEVICE)
        self.adapters.flat.data.normal_(0, 0.05)

        storage = Storage(FORMATS["none"], lambda *_: FORMATS["none"], torch.float32)
        context = LayerContext(
            GpuProfile.detect(DEVICE), kernels, storage, torch.float32, LORA, frozenset(self.matrices)
        )
        linears = {name: Linear("", linear, storage.format, 1, context) for name, linear in spec.linears.items()}
        self.part = spec.build(linears, {}, context)
        operands = {name: self.staged(linear) for name, linear in linears.items()}
        self.weights = StagedWeights({norm.module: random(norm.width) for norm in spec.norms}, {}, operands, {})

        self.angles = random(tokens, spec.head_dim // 8)
        self.shared = Shared(
            {name: random(tokens, width) for name, width in spec.reads.items()},
            {name: random(tokens, width) for name, width in spec.writes.items()},
        )
        self.batch = SimpleNamespace(
            segments=Segments.of(lengths, DEVICE),
            angles={"only": Angles(self.angles.cos(), self.angles.sin())},
            dropout_keys=None,
            sampling=None,
            split=None,
            prefixes=None,
            shared=self.shared,
        )
        self.x = self.part.first_linear.input_buffer(self.angles).normal_()
        self.dy = self.part.last_linear.output_buffer(self.angles).normal_()

    def staged(self, linear):
        matrix = random(linear.outputs + linear.spare_columns, linear.inputs + linear.spare_columns)
        matrix[: linear.outputs, : linear.inputs] = torch.cat([self.matrices[name] for name in linear.spec.outputs])
        return linear.stage(Weight(matrix), self.adapters)

    def forward(self):
        with torch.no_grad():
            return self.part.forward(self.x, self.weights, self.batch, keep=True)

    def backward(self, saved):
        with torch.no_grad():
            return self.part.backward(self.dy, saved, self.weights, self.batch, needs_dx=True)

    def formula(self, x, adapters, read):
        """Returns y, k and v."""
        spec = self.spec

        def project(name, inputs):
            module = f"self_attn.{name}"
            return inputs @ (self.matrices[module] + LORA.scale * adapters[b_name(module)] @ adapters[a_name(module)]).T

        def norm(heads):
            return rms_norm(heads, [spec.head_dim], eps=EPS)

        def rope(heads):
            half = self.angles.shape[1]
            pairs = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * (1j * self.angles[:, None]).exp()
            return torch.cat([pairs.real, pairs.imag, heads[..., 2 * half :]], dim=2)

        q, gates = project("q_proj", x).view(len(x), spec.heads, -1).tensor_split([spec.head_dim], dim=2)
        q = rope(norm(q) * self.weights.norms["q_norm"])
        if spec.reads_kv:
            k, v = (each.view(len(x), spec.kv_heads, -1) for each in read)
        else:
            k = project("k_proj", x).view(len(x), spec.kv_heads, -1)
            v = k if spec.k_is_v else project("v_proj", x).view_as(k)
            v = norm(v) if spec.normalizes_v else v
            k = rope(norm(k) * self.weights.norms["k_norm"])
        rows = zip(*(each.transpose(0, 1).split(self.lengths, dim=1) for each in (q, k, v)), strict=True)
        options = {"is_causal": True, "scale": spec.score_scale, "enable_gqa": True}
        attended = torch.cat([scaled_dot_product_attention(*row, **options) for row in rows], dim=1).transpose(0, 1)
        if spec.is_gated:
            attended = attended * gates.sigmoid()
        return project("o_proj", attended.flatten(1)), k.flatten(1), v.flatten(1)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_results_and_gradients(variant, kernels):
    case = Case(variant, kernels, [4, 1, 3])
    spec = case.spec
    x = case.x[:, : spec.hidden].clone().requires_grad_()
    adapters = {name: value.detach().clone().requires_grad_() for name, value in case.adapters.parameters.items()}
    read = [case.shared.read(name).clone().requires_grad_() for name in spec.reads]
    grads = [case.dy[:, : spec.hidden].clone(), *(case.shared.gradient(name).clone() for name in spec.writes)]
    outputs = case.formula(x, adapters, read)[: len(grads)]
    expected = [*outputs, *torch.autograd.grad(outputs, [x, *adapters.values(), *read], grads)]

    y, saved = case.forward()
    found = [y, *map(case.shared.read, spec.writes), case.backward(saved)]
    found += [*case.adapters.gradients.values(), *map(case.shared.take_given, spec.reads)]
    for result, reference in zip(found, expected, strict=True):
        assert error(result, reference) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's operators hide their workspaces from the trace")
@pytest.mark.parametrize(("variant", "kernels"), [*product(VARIANTS, ["torch"]), ("wide", "triton")])
def test_costs(variant, kernels, monkeypatch):
    # Kernels allocate nothing, and the interpreter would take minutes.
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.__getitem__", lambda *_: lambda *_, **__: None)
    case = Case(variant, kernels, [128, 128])
    cost = case.part.cost(BatchShape.of(case.lengths))
    written = sum(case.shared.gradient(name).nbytes for name in case.spec.writes)
    held = trace(lambda: case.forward()[1]).left
    assert held <= cost.kept + written <= 1.02 * held
    peak = trace(lambda: case.backward(case.forward()[1])).peak
    assert peak <= cost.kept + cost.scratch <= 1.35 * peak
