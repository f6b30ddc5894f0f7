import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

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
