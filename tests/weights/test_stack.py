"""A stack of experts, from the files through each format to the chunks that a grouped matmul reads."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engine
from engine.weights.base import BaseWeights
from engine.weights.files import TensorFile
from engine.weights.format_choice import format_in_files, format_when_quantizing
from engine.weights.formats import DENSE
from engine.weights.quantizing import tensors_of, to_nf4
from engine.weights.skeleton import build_skeleton
from engine.weights.spec import StackSpec
from engine.weights.stack import StackStore
from tests.support import quantized_bases, reference, tiny
from tests.support.allocations import trace
from tests.support.kernels import kernels
from tests.support.reference import DEVICE

EXPERTS = 11  # more than ten, whose keys do not sort as their numbers do
NAME = "model.layers.0.mlp.experts.gate_up_proj"
MODELS = {
    # A key has 36 x 72 values, so the blocks of NF4 span keys, and those of its scales span experts.
    "one-by-one": {"family": "mixtral", "hidden_size": 72, "head_dim": 16, "intermediate_size": 36},
    "aligned": {"family": "mixtral", "intermediate_size": 40},
    "transposed": {"family": "gpt_oss", "head_dim": 16, "intermediate_size": 96},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    common = {"num_hidden_layers": 1, "num_local_experts": EXPERTS}
    return {name: tiny.write_model(tmp_path_factory.mktemp(name), **common, **each) for name, each in MODELS.items()}


@pytest.fixture(autouse=True)
def _several_parts(monkeypatch):
    monkeypatch.setattr("engine.weights.stack._VALUES_AT_A_TIME", 2000)
    monkeypatch.setattr("engine.weights.base._MAPPED_VALUES", 30000)


def open_weights(folder):
    return BaseWeights(folder, build_skeleton(transformers.AutoConfig.from_pretrained(folder)))


def in_transformers(folder):
    """The parameter, and its spec."""
    model = tiny.load_model(folder, dtype=torch.float32)
    stack = model.get_parameter(NAME).data.to(DEVICE)
    hidden = model.config.hidden_size
    transposed = model.config.model_type == "gpt_oss"
    return stack, StackSpec("", EXPERTS, hidden, stack[0].numel() // hidden, transposed)


def allocate(store):
    return {name: torch.empty(shape, dtype=dtype, device=DEVICE) for name, (shape, dtype) in store.fields.items()}


def load(store, base):
    stored = allocate(store)
    store.read(base, stored)
    return stored


def decoded(store, stored, kind):
    """By way of chunks that have room for four experts."""
    most_bytes = 4 * store.spec.values // EXPERTS * 4
    chunks = [(experts, matrices.clone()) for experts, matrices in store.chunks(stored, kernels(kind), most_bytes)]
    expected = [range(EXPERTS)] if store.format is DENSE else [range(4), range(4, 8), range(8, 11)]
    assert [experts for experts, _ in chunks] == expected
    return torch.cat([matrices for _, matrices in chunks])


@pytest.mark.parametrize("kind", ["triton", "torch"])
@pytest.mark.parametrize("quantize", ["none", "nf4", "int8", "fp8"])
@pytest.mark.parametrize("name", ["one-by-one", "transposed"])
def test_it_is_quantized_as_one_matrix(folders, name, quantize, kind):
    stack, spec = in_transformers(folders[name])
    store = StackStore(NAME, spec, torch.float32, format_when_quantizing(quantize, NAME, spec))
    stored = load(store, open_weights(folders[name]))
    expected = stack if quantize == "none" else reference.decoded(stack.flatten(0, 1), quantize).view(stack.shape)
    assert reference.error(decoded(store, stored, kind), spec.as_matrices(expected)) < 1e-6
    if quantize == "nf4":
        whole = tensors_of(to_nf4(stack.flatten(0, 1)))
        assert all(torch.equal(stored[field], whole[field]) for field in store.fields)


@pytest.mark.parametrize("kind", ["triton", "torch"])
@pytest.mark.parametrize(
    ("name", "publish"),
    [
        ("one-by-one", lambda *folders: quantized_bases.in_fp8(*folders, "blocks")),
        ("one-by-one", lambda *folders: quantized_bases.in_fp8(*folders, "tensors")),
        ("one-by-one", lambda *folders: quantized_bases.in_fp8(*folders, "channels")),
        ("transposed", lambda *folders: quantized_bases.in_fp8(*folders, "blocks")),
        ("transposed", quantized_bases.in_mxfp4),
        ("aligned", lambda *folders: quantized_bases.in_nf4(*folders, with_experts=True)),
    ],
)
def test_a_checkpoints_own_format_is_kept(folders, name, publish, kind, tmp_path):
    quantized, plain = publish(folders[name], tmp_path)
    stack, spec = in_transformers(plain)
    base = open_weights(quantized)
    base.check({NAME: spec.stored_shape})
    store = StackStore(NAME, spec, torch.float32, format_in_files(base, NAME, spec), already_quantized=True)
    stored = load(store, base)
    assert sum(tensor.nbytes for tensor in stored.values()) < 1.1 * spec.values
    assert reference.error(decoded(store, stored, kind), spec.as_matrices(stack)) < 1e-7
    assert reference.error(base.read(NAME), stack) < 1e-7


@pytest.mark.parametrize("kind", ["triton", "torch"])
@pytest.mark.parametrize("quantize", ["nf4", "int8", "fp8"])
def test_it_allocates_no_more_than_it_declares(folders, quantize, kind, monkeypatch):
    _, spec = in_transformers(folders["transposed"])
    store = StackStore(NAME, spec, torch.float16, format_when_quantizing(quantize, NAME, spec))
    base = open_weights(folders["transposed"])
    stored = allocate(store)
    # Mapped files are no allocations, so the parts are read beforehand.
    parts = list(base.parts(NAME))
    monkeypatch.setattr(base, "parts", lambda _: parts)
    assert trace(lambda: store.read(base, stored)).peak <= store.loading_bytes < spec.values / 2

    most_bytes = 3 * spec.values // EXPERTS * 2
    peak = trace(lambda: [experts for experts, _ in store.chunks(stored, kernels(kind), most_bytes)]).peak
    assert peak <= store.scratch_bytes(most_bytes, kernels(kind).in_triton) <= 2 * peak
    assert store.scratch_bytes(most_bytes, frozenset({"quant"})) <= most_bytes


def test_a_file_is_not_opened_again_for_each_expert(folders, monkeypatch):
    base = open_weights(folders["one-by-one"])
    opened = []
    tensors = TensorFile.tensors
    monkeypatch.setattr(TensorFile, "tensors", lambda file, names: opened.append(file) or tensors(file, names))
    assert len(list(base.parts(NAME))) == 2 * EXPERTS
    assert len(opened) == 2


@pytest.mark.parametrize("lost", [["3.w1"], ["3.w1", "3.w3"]])
def test_a_missing_expert_is_refused(folders, lost, tmp_path):
    tensors = load_file(folders["aligned"] / "model.safetensors")
    for each in lost:
        del tensors[f"model.layers.0.block_sparse_moe.experts.{each}.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    _, spec = in_transformers(folders["aligned"])
    base = BaseWeights(tmp_path, build_skeleton(transformers.AutoConfig.from_pretrained(folders["aligned"])))
    with pytest.raises(engine.InputError, match=f"do not make up the {NAME}"):
        base.check({NAME: spec.stored_shape})
