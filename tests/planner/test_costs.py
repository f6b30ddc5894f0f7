"""Every declared cost against the allocations that it declares. benchmarks/memory.py does it on a GPU, at full size."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.config.schema import ModelSettings, check
from engine.data.packing import MicroBatch, subdivided
from engine.families.registry import FAMILIES
from engine.layers.cost import BatchShape
from engine.layers.layer import Layer
from engine.model.micro_batch import Task, to_device
from engine.model.streaming import BUFFERS
from engine.objectives.interface import BatchLoss
from engine.planner.data_workloads import of_answers
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model
from engine.training.model import Model, PendingBatch, start_batches
from engine.training.setup.model_setup import check_setup, plan_model
from tests.support import tiny
from tests.support.allocations import trace
from tests.support.jobs import llama_with_wide_layers
from tests.support.layouts import in_groups
from tests.support.ranks import run_ranks
from tests.support.reference import error
from tests.support.sharing import answers_to
from tests.support.zoo import FUSED, GENERIC

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="a GPU's operators hide their workspaces from the trace"
)

# Wide enough that activations outweigh what is too small to declare.
WIDE = {"hidden_size": 256, "intermediate_size": 896, "head_dim": 64}
LENGTHS = [512, 512]
ROWS = [engine.Example([5] * length) for length in LENGTHS]
MOST_ABOVE = 1.35
# What transformers' layers allocate is only estimated.
MOST_ABOVE_IF_GENERIC = 2.5
ZOO = {name: FUSED[name] for name in FUSED if name != "phi4" and not name.endswith("-with-images")}
ZOO |= {name: GENERIC[name] | {"max_position_embeddings": 1024} for name in ("gpt2", "olmoe")}
ZOO["large-states"] = FUSED["qwen3.5"] | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
ZOO["experts-and-per-layer-inputs"] = FUSED["gemma4-moe-with-images"]["text_config"] | {"family": "gemma4_text"}
ZOO["deep"] = {"num_hidden_layers": 8}
# Its shared tensors are wider than the stream, as in the published models.
ZOO["sharing"] = FUSED["gemma4"] | {"hidden_size_per_layer_input": 256, "global_head_dim": 128}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return functools.cache(lambda name: tiny.write_model(tmp_path_factory.mktemp(name), **ZOO[name] | WIDE))


def loaded(model, lengths=LENGTHS, workload_of=None, **keys):
    setup = check_setup(check(ModelSettings, {"model": model, "dtype": "fp32", "micro_batch_tokens": 1024, **keys}))
    workload = workload_of(setup.definition.spec) if workload_of else Workload.of(lengths, len(lengths))
    return load_model(setup, plan_model(setup, workload), fetch_weights(setup))


def assert_covers(declared, traced, most_above=MOST_ABOVE):
    assert traced <= declared <= most_above * traced


def assert_layer_costs(model, layer):
    cost = layer.cost(BatchShape.of(LENGTHS))
    x = torch.randn(sum(LENGTHS), model.definition.spec.hidden)
    grad = torch.randn_like(x)
    layer_spec = model.definition.spec.architecture.layers[layer.number]
    read = [torch.randn(len(x), width) for width in layer_spec.reads.values()]
    gradients = [torch.randn(len(x), width) for width in layer_spec.writes.values()]
    for keep in (True, False):
        policies = ["keep" if keep else "recompute"] * len(model.decoder.layers)
        micro_batch = MicroBatch(tuple(ROWS), tuple(ROWS), (0, 1))
        seed = 0 if model.definition.lora.dropout else None
        batch = to_device([(Task(model.adapters, None, seed), micro_batch)], model.decoder, lambda _, own=policies: own)

        def forward(batch=batch, keep=keep):
            batch = layer.with_shared(batch, read)
            return layer.run_forward(x, batch, keep)[1], batch.shared

        def forward_and_backward(batch=batch):
            saved, _written = forward()
            layer.run_backward(grad.clone(), x, saved, layer.with_shared(batch, read, gradients))

        with torch.no_grad():
            forward()  # the first fetch allocates the scratch
            held = trace(forward).left
            peak = trace(forward_and_backward).peak
        layer.store.drop_held()
        if keep:
            assert_covers(cost.always_kept + cost.kept, held, most_above=1.02)
            assert_covers(cost.always_kept + cost.kept + cost.held_weights + cost.backward, peak)
        else:
            assert cost.always_kept == held
            assert_covers(cost.always_kept + cost.recomputed_backward, peak)


def assert_plan_covers_a_step(model, most_above=MOST_ABOVE):
    memory = model.plan.ranks[0].memory
    # The first pass also makes the buffers, but for the two of streamed layers.
    double_buffer = min(model.plan.ranks[0].placement.streamed, BUFFERS) * max(
        each.layout.bytes for each in model.decoder.layers
    )
    assert_covers(memory.activations + memory.buffers - double_buffer, trace(model.check_memory).peak, most_above)
    units = sum(unit.frozen.nbytes for unit in model.decoder.units() if not unit.copy_in)
    assert memory.weights == units + 4 * model.definition.spec.unsharded_values


def test_the_zoo_has_every_fused_family():
    assert {keys.get("family", "llama") for keys in ZOO.values()} >= FAMILIES.keys()


@pytest.mark.parametrize("name", sorted(ZOO.keys() - {"deep", "sharing"}))
def test_each_family(wide, name):
    model = loaded(wide(name), recompute=2)
    assert_plan_covers_a_step(model, MOST_ABOVE_IF_GENERIC if name in GENERIC else MOST_ABOVE)
    # In the zoo, the last two layers differ wherever a family's layers can.
    for layer in model.decoder.layers:
        if isinstance(layer, Layer) and (layer.number > 0 or model.definition.spec.architecture.layers[0].projection):
            assert_layer_costs(model, layer)


@pytest.mark.parametrize(
    "keys",
    [
        {"quantize": "nf4"},
        {"quantize": "int8"},
        {"lora_dropout": 0.1},
        {"lora_r": 128},
        {"lora_target_modules": "embed_tokens,q_proj,lm_head"},
        {"train_embeddings": "all"},
    ],
    ids=str,
)
def test_each_storage_format_and_kind_of_adapter(wide, keys):
    model = loaded(wide("llama"), **keys)
    assert_plan_covers_a_step(model)
    assert_layer_costs(model, model.decoder.layers[1])
    model = loaded(wide("deep"), **keys)
    adapters = model.adapters
    trained = [adapters.flat, adapters.gradient, adapters.row_values, adapters.row_gradient]
    trained += [model.trainable.rows, *engine.Optimizer(model).state_dict().values()]
    assert model.plan.ranks[0].memory.training == pytest.approx(sum(each.nbytes for each in trained), rel=0.005)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_target_modules": "q_proj", "quantize": "nf4"},
        {"lora_target_parameters": "experts.gate_up_proj,experts.down_proj,gate.weight", "lora_r": 64},
    ],
    ids=str,
)
def test_experts_that_are_decoded_in_chunks_or_have_adapters(wide, keys, monkeypatch):
    monkeypatch.setattr("engine.layers.experts.routed.LEAST_DECODING_BYTES", 1)
    model = loaded(wide("mixtral"), **keys)
    assert_layer_costs(model, model.decoder.layers[1])


@pytest.mark.parametrize("name", ["llama", "sharing"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_layers_that_gather_the_scored_tokens(wide, name, recompute, monkeypatch):
    """With as many as they ever gather."""
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 256)
    model = loaded(wide(name), recompute=recompute)
    rows = [engine.Example([5] * length, [-100] * (length // 4) + [5] * (3 * length // 4)) for length in LENGTHS]
    memory = model.plan.ranks[0].memory
    assert_covers(memory.activations + memory.buffers, trace(lambda: model.forward_backward(rows)).peak)


@pytest.mark.parametrize(("recompute", "quantize"), [("all", "none"), ("offload", "none"), (4, "int8")])
def test_each_policy(wide, recompute, quantize, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 256)
    assert_plan_covers_a_step(loaded(wide("deep"), recompute=recompute, quantize=quantize))


@pytest.mark.parametrize("recompute", ["none", 2, 6, "all", "offload"])
def test_layers_that_differ_much(wide, recompute, tmp_path, monkeypatch):
    numbers = (1, 3)
    monkeypatch.setitem(FAMILIES, "llama", llama_with_wide_layers(numbers, 6))
    base = shutil.copytree(wide("deep"), tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    for number in numbers:
        for module, repeats in {"gate_proj": (6, 1), "up_proj": (6, 1), "down_proj": (1, 6)}.items():
            name = f"model.layers.{number}.mlp.{module}.weight"
            weights[name] = weights[name].repeat(repeats)
    save_file(weights, base / "model.safetensors")
    assert_plan_covers_a_step(loaded(base, recompute=recompute, quantize="int8"))


@pytest.mark.parametrize("keys", [{"recompute": "offload"}, {"dtype": "fp16", "recompute": 3}], ids=str)
def test_tensors_that_layers_share(wide, keys, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 256)
    assert_plan_covers_a_step(loaded(wide("sharing"), **keys))


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_shared_tensors_that_cross_stages(wide, dtype):
    for declared, traced in run_ranks(3, trace_a_step, wide("sharing"), "pipeline", dtype):
        assert_covers(declared, traced)


def trace_a_step(base, mode, dtype="fp32"):
    # Short rows, so that what the mode allocates is not lost among the activations.
    rows = [engine.Example([5] * 64)] * 8
    model = loaded(base, [64] * 8, parallel=mode, micro_batch_tokens=64, recompute="all", dtype=dtype)
    optimizer = engine.Optimizer(model)

    def two_steps():
        """DeepSpeed gathers ahead only once it has seen a pass."""
        for _ in range(2):
            model.forward_backward(rows)
            optimizer.step()

    memory = model.plan.ranks[model.ranks.rank].memory
    return memory.activations + memory.buffers, trace(two_steps).peak


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "pipeline", "zero2", "zero3"])
def test_each_mode(wide, mode):
    for declared, traced in run_ranks(2, trace_a_step, wide("deep"), mode):
        # DeepSpeed's cost is that on a GPU, where its gathers stay in the memory of their own streams.
        assert_covers(declared, traced, most_above=2 if mode.startswith("zero") else MOST_ABOVE)


@pytest.mark.parametrize(
    ("name", "recompute"), [("deep", "none"), ("deep", "offload"), ("sharing", 3), ("sharing", "all"), ("mixtral", 2)]
)
def test_groups_of_micro_batches_on_streamed_weights(wide, name, recompute):
    keys = {"offload_weights": "all", "micro_batch_tokens": 256, "recompute": recompute, "quantize": "int8"}
    assert_plan_covers_a_step(in_groups(loaded(wide(name), [256] * 4, **keys), 4))


@pytest.mark.parametrize(("name", "number"), [("llama", 1), ("sharing", 0), ("sharing", 2), ("sharing", 4)])
def test_a_layer_with_a_large_group(wide, name, number):
    model = loaded(wide(name))
    layer = model.decoder.layers[number]
    rows = (engine.Example([5] * 64),) * 16
    group = subdivided(MicroBatch(rows, rows, tuple(range(16))), 64)
    batch = to_device(
        [(Task(model.adapters), group)], model.decoder, lambda _: ["recompute"] * len(model.decoder.layers)
    )
    layer_spec = model.definition.spec.architecture.layers[number]
    x = torch.randn(group.tokens, model.definition.spec.hidden)
    read = [torch.randn(len(x), width) for width in layer_spec.reads.values()]
    gradients = [torch.randn(len(x), width) for width in layer_spec.writes.values()]

    @torch.no_grad()
    def forward_and_backward():
        writing = layer.with_shared(batch, read)
        saved = layer.run_forward(x, writing, keep=False)[1]
        reading = layer.with_shared(batch, read, gradients)
        dx = layer.run_backward(x.clone(), x, saved, reading)
        return dx, [reading.shared.take_given(name) for name in layer.reads]

    cost = layer.cost(BatchShape.of([64]).in_group_of(group.tokens))
    assert_covers(cost.always_kept + cost.recomputed_backward, trace(forward_and_backward).peak)


def test_a_sweep_whose_adapters_share_each_fetch(wide):
    keys = {"dtype": "fp32", "offload_weights": "all", "add_tokens": ["<new>"], "micro_batch_tokens": 256}
    setup = check_setup(check(ModelSettings, {"model": wide("deep"), **keys}))
    definitions = [replace(setup.definition, lora=engine.Lora(r=rank)) for rank in (4, 4, 32, 32)]
    setups = [replace(setup, definition=definition) for definition in definitions]
    job = plan_model(setup, Workload.of([256], 1)).job.for_sweep(definitions, ["sgd"] * 4)
    first = load_model(setups[0], setup.cluster.plan(job), fetch_weights(setup))
    models = [first, *(Model(each, first.base) for each in setups[1:])]
    (planned,) = first.plan.ranks
    assert (first.plan.job.at_once, planned.placement.group) == (4, 8)

    def steps():
        start_batches([PendingBatch(model, BatchLoss([engine.Example([5] * 256)])) for model in models])

    double_buffer = BUFFERS * first.decoder.layers[0].layout.bytes
    assert_covers(planned.memory.activations + planned.memory.buffers - double_buffer, trace(steps).peak)
    assert_plan_covers_a_step(models[-1])
    held = [each for model in models for each in (model.adapters.flat, model.adapters.row_values)]
    assert planned.memory.training == pytest.approx(2 * sum(each.nbytes for each in held), rel=0.005)


def test_a_streamed_lm_head(tmp_path):
    base = tiny.write_model(tmp_path, vocab_size=32000, **WIDE)
    assert_plan_covers_a_step(in_groups(loaded(base, [16], offload_weights=1, kernels="torch"), 1))


def trace_shared_rows(bases):
    traced = []
    for base in bases:
        for recompute in ("none", "all"):
            model = loaded(base, [1024], parallel="ddp", context_parallel=2, recompute=recompute)
            memory = model.plan.ranks[0].memory
            # Not a real step, in which gloo's thread lets go of what was sent at no fixed time.
            traced.append((memory.activations + memory.buffers, trace(model.check_memory).peak))
    return traced


def test_rows_that_ranks_share(wide, tmp_path):
    narrow_mlp = WIDE | {"intermediate_size": 64}
    bases = [
        tiny.write_model(tmp_path / name, **ZOO[name] | narrow_mlp) for name in ("llama", "qwen3.5", "gemma4-large")
    ]
    for declared, traced in run_ranks(2, trace_shared_rows, bases)[0]:
        assert_covers(declared, traced)


@pytest.mark.parametrize("length", [30, 100, 200, 512])
def test_decoded_weights_never_wait_in_the_place_of_smaller_activations(wide, length):
    for layer in loaded(wide("large-states"), quantize="int8").decoder.layers:
        cost = layer.cost(BatchShape.of([length]))
        assert cost.held_weights <= cost.kept


@pytest.mark.parametrize(("length", "recompute", "share"), [(512, "none", 0.5), (512, 4, 0.75), (100, "none", 1)])
def test_decoded_weights_wait_in_the_place_of_large_activations(wide, length, recompute, share, monkeypatch):
    model = loaded(wide("deep"), recompute=recompute, quantize="int8")
    batch = tiny.make_rows([length])
    decoded = []
    decode = model.kernels.quant.decode
    monkeypatch.setattr(type(model.kernels.quant), "decode", lambda _, *arguments: decoded.append(decode(*arguments)))
    for parameter in model.adapter_parameters().values():
        parameter.data.normal_(0, 0.05)
    model.forward_backward(batch)
    first = len(decoded)
    once = model.adapters.gradient.clone()
    model.forward_backward(batch)
    assert len(decoded) - first == share * first
    assert error(model.adapters.gradient, 2 * once) < 1e-5


def trace_answers(base, workload_of, **keys):
    """The planned and the traced peak for a prompt with eight answers, and the tokens that sharing has saved."""
    model = loaded(base, workload_of=workload_of, micro_batch_tokens=512, **keys)
    saved = []
    model.decoder.register_forward_pre_hook(lambda _, inputs: saved.append(inputs[0].micro_batch.repeated))
    memory = model.plan.ranks[model.ranks.rank].memory
    traced = trace(lambda: model.forward_backward(answers_to(192, [40] * 8))).peak
    return model, memory.activations + memory.buffers, traced, sum(saved)


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss", "qwen3.5", "sharing"])
def test_shared_prefixes(wide, name, recompute, monkeypatch):
    monkeypatch.setattr("engine.kernels.attention.capped._MOST_QUERIES", 128)
    # A plan cannot count on the last layer's skipping the prompt, so it is tight only without that.
    monkeypatch.setattr("engine.model.micro_batch.MOST_NEEDED_SHARE", 0)
    workload_of = functools.partial(of_answers, [192], 1, 8, 40)
    model, planned, traced, saved = trace_answers(wide(name), workload_of, recompute=recompute)
    assert saved == 7 * 192
    assert_covers(planned, traced, most_above=1.06 if recompute == "none" else 1.2)
    if name == "llama":
        assert trace(model.check_memory).peak == pytest.approx(traced, rel=0.01)


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_plan_without_data_shares_only_as_far_as_it_has_room(wide, name, recompute):
    _, planned, traced, saved = trace_answers(wide(name), lambda _: Workload.unknown(232, 1), recompute=recompute)
    assert 0 < saved < 7 * 192
    assert traced <= planned
