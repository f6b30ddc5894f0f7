import pytest
import torch

import engine
from engine.hardware.profile import CardProfile, choose_dtype
from engine.kernels import select_kernels
from engine.kernels.lora import TorchLora, TritonLora
from engine.kernels.norm import TritonNorm

GTX_1070, V100, RTX_3090 = (CardProfile.of_card(str(c), 8 << 30, c) for c in [(6, 1), (7, 0), (8, 6)])
CPU = CardProfile.detect(torch.device("cpu"))


def test_precision_follows_the_weakest_card():
    assert choose_dtype("auto", [RTX_3090]) == torch.bfloat16
    assert choose_dtype("auto", [RTX_3090, V100, GTX_1070]) == torch.float16
    assert choose_dtype("auto", [CPU]) == torch.float32
    with pytest.raises(engine.InputError, match=r"\(7, 0\) has no bf16"):
        choose_dtype("bf16", [RTX_3090, V100])


def test_the_profile_picks_the_kernels():
    old, new = (select_kernels("auto", card, torch.float16) for card in (V100, RTX_3090))
    assert (type(old.lora), type(old.norm), type(new.lora)) == (TorchLora, TritonNorm, TritonLora)
    assert (V100.attention, RTX_3090.attention) == ("efficient", "flash")
    assert not select_kernels("auto", CPU, torch.float32).in_triton


def test_triton_is_refused_where_it_would_be_wrong_or_cannot_run():
    with pytest.raises(engine.InputError, match="kernels: "):
        select_kernels("triton", CPU, torch.bfloat16)
