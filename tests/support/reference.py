"""The reference for every number: one process of plain transformers + peft, a row at a time."""

import peft
import torch
import transformers

from tests.support import tiny

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def load(base, adapter, quantize="none", vocab=None, rounded=torch.float32):
    """Weights are rounded to the type `rounded` before they are quantized."""
    model = tiny.load_model(base, dtype=torch.float32, attn_implementation="eager")
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
        if getattr(model.config.get_text_config(), "hidden_size_per_layer_input", 0):
            table = model.get_per_layer_input_embeddings().weight.data
            table[tiny.VOCAB :] = table[: tiny.VOCAB].mean(0)
    if quantize != "none":
        _quantize_in_place(model, quantize, rounded)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu").eval()


def _quantize_in_place(model, quantize, rounded):
    """Give each matrix of the layers the values that it has after being quantized and decoded."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_matrix = isinstance(owner, torch.nn.Linear | transformers.Conv1D) or name.endswith("proj")
        is_in_a_layer = tiny.IN_A_LAYER.search(name)
        if is_matrix and parameter.ndim > 1 and is_in_a_layer:
            matrix = parameter.data.T if isinstance(owner, transformers.Conv1D) else parameter.data.flatten(0, -2)
            matrix.copy_(decoded(matrix.to(DEVICE, rounded).contiguous(), quantize))


def decoded(matrix, quantize):
    """The matrix after it has been quantized and decoded."""
    if quantize == "fp8":
        scale = 448 / matrix.float().abs().amax(1, keepdim=True).clamp(min=1e-30)
        return (matrix * scale).to(torch.float8_e4m3fn).float() / scale
    if quantize == "int8":
        peaks = matrix.float().abs().amax(1, keepdim=True)
        return ((matrix * (127 / peaks)).round() * (peaks / 127)).to(matrix.dtype)
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    # As one row, because bitsandbytes decodes wrongly on the CPU when blocks span rows.
    packed = quantize_4bit(matrix.view(1, -1), quant_type="nf4", compress_statistics=True)
    return dequantize_4bit(*packed).view(matrix.shape)


def logprobs(model, row):
    """Of the row's tokens that are trained on."""
    ids = torch.tensor(row.input_ids).long()
    targets = torch.tensor(row.labels).long()[1:]
    is_trained_on = targets != -100
    all_logprobs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(1)[is_trained_on]
    return all_logprobs.gather(1, targets[is_trained_on, None])[:, 0]


def loss(model, rows):
    """transformers' own loss, summed over the rows and divided by their targets."""
    count = sum(row.target_count for row in rows)
    total = 0
    for row in rows:
        ids = torch.tensor(row.input_ids).long()[None]
        labels = torch.tensor(row.labels).long()[None]
        total = total + model(input_ids=ids, labels=labels, num_items_in_batch=count).loss
    return total


def parameters(model):
    """By their names in PEFT's files."""
    return {
        name.replace(".modules_to_save.default", "").replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def gradients(model, rows):
    model.zero_grad()
    value = loss(model, rows)
    value.backward()
    return value.item(), {name: parameter.grad for name, parameter in parameters(model).items()}


def train(model, batches, optimizer, max_grad_norm=1.0, schedule=None):
    """Each step's loss, and its gradient norm before clipping."""
    losses = []
    norms = []
    for batch in batches:
        losses.append(gradients(model, batch)[0])
        norms.append(torch.nn.utils.clip_grad_norm_(parameters(model).values(), max_grad_norm or 1e30).item())
        optimizer.step()
        if schedule:
            schedule.step()
    return losses, norms


def error(actual, expected):
    """The norm of the difference, relative to that of `expected`."""
    actual = actual.detach().double().cpu()
    expected = expected.detach().double().cpu()
    assert actual.shape == expected.shape
    assert expected.norm() > 0, "a zero reference proves nothing"
    return ((actual - expected).norm() / expected.norm()).item()


def assert_same(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert error(actual[name], expected[name]) <= tolerance, name


def engine_gradients(model):
    return {name: parameter.grad.cpu().clone() for name, parameter in model.adapter_parameters().items()}


def engine_weights(model):
    return {name: parameter.data.cpu().clone() for name, parameter in model.adapter_parameters().items()}
