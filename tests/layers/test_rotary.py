import pytest
import torch
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextConfig, Gemma4TextRotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextConfig, Qwen3_5TextRotaryEmbedding

from engine.layers.rotary import ONLY_ROPE, Rotary


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}], ids=str)
def test_a_row_gets_its_own_angles_whatever_came_before(rope):
    config = LlamaConfig(max_position_embeddings=32, rope_parameters=rope | {"rope_theta": 1e4})
    rotary = Rotary(LlamaRotaryEmbedding(config), [ONLY_ROPE], torch.device("cpu"), torch.float32)
    for lengths in ([5, 3], [2, 20], [50, 7], [30], [4]):
        rows = [torch.arange(length) for length in lengths]
        expected = [LlamaRotaryEmbedding(config)(row.float(), row[None]) for row in rows]
        for found, parts in zip(
            rotary.angles(torch.cat(rows), lengths)[ONLY_ROPE], zip(*expected, strict=True), strict=True
        ):
            torch.testing.assert_close(found, torch.cat(parts, dim=1)[0, :, : config.head_dim // 2])


def test_text_gets_plain_rope_from_a_module_with_positions_for_images():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    module = Qwen3_5TextRotaryEmbedding(Qwen3_5TextConfig(head_dim=256, rope_parameters=rope))
    positions = torch.tensor([0, 1, 2, 3, 4, 0, 1])
    cos, sin = Rotary(module, [ONLY_ROPE], torch.device("cpu"), torch.float32).angles(positions, [5, 2])[ONLY_ROPE]
    expected = positions[:, None] * 1e4 ** (-torch.arange(32) / 32)
    torch.testing.assert_close(cos, expected.cos())
    torch.testing.assert_close(sin, expected.sin())


def test_each_type_of_rope_has_its_own_head_size_and_frequencies():
    module = Gemma4TextRotaryEmbedding(Gemma4TextConfig())
    positions = torch.tensor([0, 1, 2, 3, 4, 0, 1])
    rotary = Rotary(module, ["sliding_attention", "full_attention"], torch.device("cpu"), torch.float32)
    angles = rotary.angles(positions, [5, 2])
    sliding = positions[:, None] * 1e4 ** (-torch.arange(128) / 128)
    full = positions[:, None] * 1e6 ** (-torch.arange(256) / 256)
    full[:, 64:] = 0
    torch.testing.assert_close(angles["sliding_attention"].sin, sliding.sin())
    torch.testing.assert_close(angles["full_attention"].sin, full.sin())
