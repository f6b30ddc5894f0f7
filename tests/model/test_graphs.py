"""Steps that are replayed from CUDA graphs, against the same steps without them."""

import pytest
import torch
from triton.runtime import JITFunction

import engine
from engine.hardware.profile import GpuProfile
from tests.support import tiny
from tests.support.reference import DEVICE, assert_same, engine_gradients, error

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GpuProfile.detect(DEVICE).bf16, reason="needs flash attention")]
LENGTHS = [(40, 70), (100, 3, 9), (128,), (5, 200, 60), (20, 30), (256, 256), (300, 33), (256, 256), (256, 256), (1, 2)]


def batches(lengths=LENGTHS):
    torch.manual_seed(0)
    return [[engine.Example(torch.randint(tiny.VOCAB, (length,))) for length in rows] for rows in lengths]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"dtype": "fp16", "quantize": "nf4", "recompute": 2, "lora": engine.Lora(dropout=0.2)}),
        ("llama", {"add_tokens": ["<new>"], "train_embeddings": "all"}),
        ("gemma3", {}),
        ("qwen3.5", {"dtype": "fp16"}),
        ("qwen3.5-with-images", {"recompute": 1}),
        ("gemma4", {}),
    ],
    ids=str,
)
def test_replays_give_the_same_gradients(base, adapter, zoo, name, settings):
    base, adapter = (base, adapter) if name == "llama" else zoo(name)
    keys = {"init_adapter": adapter, "max_length": 256} | settings
    graphed, plain, exact = (engine.load(base, **keys | more) for more in ({}, {}, {"dtype": "fp32"}))
    plain.decoder.use_graphs(0)
    optimizers = [engine.Optimizer(model, 0.02, optimizer="sgd") for model in (graphed, plain, exact)]
    for batch in batches():
        found = []
        for model, optimizer in zip((graphed, plain, exact), optimizers, strict=True):
            model.forward_backward(batch)
            flat = [gradient.flatten() for gradient in engine_gradients(model).values()]
            found.append(torch.cat([*flat, model.adapters.row_gradient.cpu()]))
            optimizer.step()
        assert error(found[0], found[2]) <= 2 * error(found[1], found[2])
    assert (graphed.decoder.graphs.replays, len(graphed.decoder.graphs.recordings)) == (8, 3)


@pytest.mark.parametrize("settings", [{}, {"quantize": "nf4", "recompute": 2}], ids=str)
def test_a_replay_routes_its_own_tokens_to_the_experts(zoo, settings):
    """Rounding changes some choices, so the reference is the same padded pass before it is recorded."""
    base, adapter = zoo("qwen3-moe")
    model = engine.load(base, init_adapter=adapter, max_length=256, **settings)
    other, batch = batches(LENGTHS[:2])
    model.forward_backward(batch)
    expected = engine_gradients(model)
    model.forward_backward(other)
    model.trainable.clear_gradient()
    model.forward_backward(batch)
    assert (model.decoder.graphs.replays, len(model.decoder.graphs.recordings)) == (2, 1)
    assert any(".experts." in name for name in expected)
    assert_same(engine_gradients(model), expected, 0.02)


@pytest.mark.skipif(not GpuProfile.detect(DEVICE).fp8, reason="needs FP8")
def test_replays_in_fp8_on_both_sides_of_its_choice_of_kernel(tmp_path):
    """On Hopper the large batch takes our matmul, and the small ones cuBLAS's. Each first runs without a graph."""
    shape = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 2}
    base = tiny.write_model(tmp_path, initializer_range=0.02, **shape)
    model = engine.load(base, quantize="fp8", micro_batch_tokens=2048, recompute="none")
    model.decoder.use_graphs(2048)
    sizes = batches([(100,) * 16, (100,) * 2, (100,) * 3])
    first = {}
    for index in (0, 0, 1, 1, 2, 2, 0, 2):
        model.trainable.clear_gradient()
        loss = model.forward_backward(sizes[index]).item()
        gradient = model.adapters.gradient.clone()
        expected_loss, expected = first.setdefault(index, (loss, gradient))
        assert loss == pytest.approx(expected_loss, rel=1e-3)
        # Attention's backward adds in no fixed order, and rounding to FP8 magnifies that.
        assert error(gradient, expected) < 0.1
    assert model.decoder.graphs.replays == 5


def test_running_out_of_memory_while_recording_gives_the_graphs_up(base, adapter):
    model = engine.load(base, init_adapter=adapter)
    (batch,) = batches(LENGTHS[:1])
    model.forward_backward(batch)
    expected = engine_gradients(model)

    def fail(*_):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.decoder.layers[1].register_forward_hook(fail)
    model.forward_backward(batch)
    assert model.decoder.graphs is None
    assert all(error(found, 2 * expected[name]) < 0.01 for name, found in engine_gradients(model).items())


@pytest.mark.parametrize(("name", "rate"), [("llama", 0), ("llama", 0.1), ("qwen3.5-with-images", 0.1)])
def test_a_new_length_compiles_nothing(base, zoo, name, rate, monkeypatch):
    base = base if name == "llama" else zoo(name)[0]
    model = engine.load(
        base, lora=engine.Lora(dropout=rate), quantize="nf4", micro_batch_tokens=40_000, recompute="none"
    )
    model.forward_backward(*batches([(2048,) * 18]))
    monkeypatch.setattr(JITFunction, "_do_compile", lambda kernel, *_: pytest.fail(f"compiled {kernel}"))
    monkeypatch.setattr("engine.kernels.attention.packed._cudnn", lambda *_: pytest.fail("cuDNN would build a kernel"))
    for batch in batches([*LENGTHS, (16,), (1024, 1024), (2047,) * 9]):
        model.forward_backward(batch)
