import pytest
import torch

import engine
from engine.weights.stack import StackStore
from tests.support import reference, tiny
from tests.support.families import assert_as_peft, gradients

ROWS = tiny.make_rows([2, 4], longest_prompt=2)


@pytest.mark.parametrize("parameters", [[], ["experts.gate_up_proj"], ["experts.down_proj"], ["gate.weight"]], ids=str)
def test_adapters_on_only_some_of_the_matrices(zoo, parameters, tmp_path):
    base = zoo("mixtral")[0]
    models = [(base, tiny.write_adapter(base, tmp_path, target_modules=["v_proj"], target_parameters=parameters))]
    assert_as_peft(models, [gradients(models, recompute=1)])


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_quantized_experts_are_decoded_a_few_at_a_time(zoo, kernels, monkeypatch):
    monkeypatch.setattr("engine.layers.experts.routed.LEAST_DECODING_BYTES", 1)
    sizes = set()
    chunks = StackStore.chunks

    def recorded(*arguments):
        for experts, matrices in chunks(*arguments):
            sizes.add(len(experts))
            yield experts, matrices

    monkeypatch.setattr(StackStore, "chunks", recorded)
    base, adapter = zoo("qwen3-moe")
    ((loss, actual),) = gradients([(base, adapter)], ROWS, quantize="int8", kernels=kernels)
    expected_loss, expected = reference.gradients(reference.load(base, adapter, "int8"), ROWS)
    assert sizes == {1}
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    reference.assert_same(actual, expected)


def test_a_rows_result_does_not_depend_on_the_rows_beside_it(zoo):
    """These all choose the same experts, and would take the place of others if experts had a capacity."""
    base, adapter = zoo("qwen3-moe")
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    row = tiny.make_rows([20])[0]
    crowd = [engine.Example([row.input_ids[0]] * 100)] * 3
    torch.testing.assert_close(model.logprobs([*crowd, row])[-1], model.logprobs([row])[0], rtol=1e-5, atol=1e-5)
