"""Tiny checkpoints in the quantized forms that models are published in, each with a plain copy of the same values."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

_MATRIX = re.compile(r"layers\.\d+\..*(proj|qkv|proj_z|\.w\d|put_linear)(\.weight)?$")
_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
# For each form of FP8: its quantization_config, the suffix of its scales' keys, and the size of a block.
FP8_FORMS = {
    "blocks": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 48]}, "_scale_inv", (24, 48)),
    "tensors": ({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}, "_scale_inv", None),
    "channels": (
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": _CHANNELS}}},
        "_scale",
        (1, 1 << 20),
    ),
}


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def rewrite(base, folder, quantize_one, quantization):
    """Returns the quantized model's folder and that of its plain copy.

    `quantize_one` gives a tensor's keys and its decoded values, or None for one that stays as it is.
    """
    quantized = {}
    decoded = {}
    for key, tensor in load_file(base / "model.safetensors").items():
        stored, decoded[key] = quantize_one(key, tensor) or ({key: tensor}, tensor)
        quantized |= stored
    for name, tensors in (("quantized", quantized), ("decoded", decoded)):
        shutil.copytree(base, folder / name)
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, folder / name / "model.safetensors", metadata={"format": "pt"})
    edit_json(folder / "quantized/config.json", quantization_config=quantization)
    return folder / "quantized", folder / "decoded"


def in_fp8(base, folder, form="blocks", dense=(), block=None):
    """`dense` has the modules that stay so."""
    quantization, suffix, usual_block = FP8_FORMS[form]
    if block:
        quantization = quantization | {"weight_block_size": list(block)}
    block = block or usual_block
    generator = torch.Generator().manual_seed(0)

    def quantize_one(key, tensor):
        if not _MATRIX.search(key) or any(key.startswith(f"{module}.") for module in dense):
            return None
        *experts, rows, columns = tensor.shape
        block_rows, block_columns = block or (rows, columns)
        grid = (*experts, -(-rows // block_rows), -(-columns // block_columns))
        scales = tensor.abs().max() / 400 * (1 + 3 * torch.rand(grid, generator=generator))
        of_each = scales[..., torch.arange(rows) // block_rows, :][..., torch.arange(columns) // block_columns]
        values = (tensor / of_each).to(torch.float8_e4m3fn)
        stored = {key: values, key + suffix: scales}
        if not block and not experts:
            stored |= {key + suffix: scales.view(()), key.replace(".weight", ".activation_scale"): torch.ones(())}
        return stored, values.float() * of_each

    list_name = "ignore" if form == "channels" else "modules_to_not_convert"
    tensors = load_file(base / "model.safetensors")
    others = [key.removesuffix(".weight") for key in tensors if tensors[key].ndim == 2 and not _MATRIX.search(key)]
    return rewrite(base, folder, quantize_one, quantization | {list_name: [*others, *dense]})


def in_mxfp4(base, folder):
    """Its experts get new random values, which transformers decodes for the plain copy."""
    generator = torch.Generator().manual_seed(0)

    def quantize_one(key, tensor):
        if tensor.ndim != 3:
            return None
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()

    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return rewrite(base, folder, quantize_one, {"quant_method": "mxfp4", "modules_to_not_convert": dense})


def in_nf4(base, folder, with_experts):
    """With them, it is as transformers 4 saved it, when each expert was three linear modules."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def quantize_one(key, tensor):
        if not _MATRIX.search(key) or (".experts." in key and not with_experts):
            return None
        # As one row, because bitsandbytes decodes wrongly on the CPU when blocks span rows.
        packed, state = quantize_4bit(tensor.view(1, -1), quant_type="nf4", blocksize=64, compress_statistics=True)
        decoded = dequantize_4bit(packed, state).view(tensor.shape)
        state.shape = tensor.shape
        further = {f"{key}.{name}": each.clone() for name, each in state.as_dict(packed=True).items()}
        return {key: packed} | further, decoded

    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return rewrite(base, folder, quantize_one, quantization | {"bnb_4bit_use_double_quant": True})


def trained_in_fp8(adapter, folder, **metadata):
    """Unless `metadata` has a limit, every matrix was in FP8, however small."""
    shutil.copytree(adapter, folder)
    file = folder / "adapter_model.safetensors"
    save_file(load_file(adapter / file.name), file, {"quantize": "fp8", **metadata})
    return folder
