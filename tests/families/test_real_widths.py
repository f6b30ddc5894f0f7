"""16-bit gradients at published models' widths, where the kernels take other tiles and sums are long."""

import pytest

from benchmarks.shapes import SHAPES, write_weights
from engine.hardware.profile import GpuProfile
from tests.support import tiny
from tests.support.halves import assert_16_bits_are_accurate

pytestmark = pytest.mark.gpu
# Rows beyond a sliding window and within it, none of whole chunks.
LENGTHS = (700, 37, 1111)


@pytest.fixture(scope="module", params=["qwen3.5-4b-few-layers", "gemma-4-e4b-few-layers"])
def base_and_adapter(request, tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    fields = SHAPES[request.param] | {"vocab_size": tiny.VOCAB}
    if "hidden_size_per_layer_input" in fields:
        fields["vocab_size_per_layer_input"] = tiny.VOCAB
    write_weights(fields, base).save_pretrained(base)
    tiny.make_tokenizer().save_pretrained(base)
    return base, tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"), r=16, target_modules="all-linear")


@pytest.mark.parametrize(("dtype", "gpu"), [("bf16", None), ("fp16", None), ("fp16", "t4")])
def test_gradients_err_at_most_twice_as_much_as_pefts(base_and_adapter, dtype, gpu):
    profile = GpuProfile.named(gpu) if gpu else None
    assert_16_bits_are_accurate(*base_and_adapter, dtype, LENGTHS, gpu=profile)
