"""An answer from a trained adapter. transformers and PEFT make it, so it is also what their users will get.

quantized_model.py has the bases that they cannot load as they were trained.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.lora import LoraLayer

from engine.adapters.targets import parameter_names, short_name, short_names
from engine.chat.encoder import ChatEncoder
from engine.config.result_settings import GenerateSettings
from engine.errors import InputError
from engine.export.quantized_model import load_with_adapter, needs_own_loading
from engine.export.result import TrainedAdapter
from engine.hardware.profile import GpuProfile, choose_dtype
from engine.text import printable
from engine.weights.base import BaseWeights
from engine.weights.bnb import import_bitsandbytes
from engine.weights.skeleton import exact_attention
from engine.weights.spec import ModelSpec
from engine.weights.table import table_rows

# Dividing the logits by a lower temperature would overflow, and would choose the likeliest token anyway.
_LOWEST_TEMPERATURE = 1e-6


def generate(folder: Path, settings: GenerateSettings) -> None:
    """Prints the answer as it comes."""
    result = TrainedAdapter.open(folder, settings)
    ids = _prompt_ids(result, settings)
    max_new_tokens = settings.max_new_tokens
    if positions := result.definition.spec.positions:
        max_new_tokens = min(max_new_tokens, positions - len(ids))
    if not ids or max_new_tokens < 1:
        raise InputError(f"--prompt has {len(ids)} tokens, which this model cannot continue. Change its length.")
    model = load_model(result)
    stop_ids = result.generation_config()["eos_token_id"] or []
    sampling: dict[str, Any] = {"do_sample": False}
    if settings.temperature > _LOWEST_TEMPERATURE:
        sampling = {"do_sample": True, "temperature": settings.temperature}
    torch.manual_seed(settings.seed)
    prompt = torch.tensor([ids], device=model.device)
    model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_ids or None,
        pad_token_id=stop_ids[0] if stop_ids else 0,
        streamer=_Printer(result.tokenizer, stop_ids),
        **sampling,
    )


def load_model(result: TrainedAdapter) -> Any:
    """The base with the adapter, in transformers' modules."""
    transformers.utils.logging.set_verbosity_error()
    if needs_own_loading(result.definition):
        return load_with_adapter(result, _choose_dtype(result))
    model = _add_adapter(_load_base(result), result)
    _check_all_adapted(model.get_base_model(), result)
    return model


def _prompt_ids(result: TrainedAdapter, settings: GenerateSettings) -> list[int]:
    tokenizer = result.tokenizer
    if settings.raw or not tokenizer.chat_template:
        if settings.system:
            raise InputError("--system needs a chat template, and none is in use. Put its text into --prompt.")
        return ChatEncoder(tokenizer).encode_text(settings.prompt, "--prompt", end=False)
    messages = [{"role": "user", "content": settings.prompt}]
    if settings.system:
        messages.insert(0, {"role": "system", "content": settings.system})
    return ChatEncoder(tokenizer).encode_prompt(messages, "--prompt")


def _load_base(result: TrainedAdapter) -> Any:
    definition = result.definition
    dtype = _choose_dtype(result)
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": exact_attention(definition.config)}
    options |= definition.base_options()
    if torch.cuda.device_count():
        options["device_map"] = "auto"
    # fp8 and int8 load unquantized: their matmuls need newer GPUs, and bitsandbytes' int8 matmul rounds its input too.
    if definition.quantize == "nf4" and not definition.already_quantized:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    base = result.open_weights()
    import_bitsandbytes()  # before PEFT imports it, which could download a kernel
    auto_class = getattr(transformers, definition.key_form.auto_class)
    with tempfile.TemporaryDirectory() as base_only:
        # transformers would also apply any adapter whose files lie beside the weights.
        for path in definition.source.folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(base_only, path.name).symlink_to(path)
        model = auto_class.from_pretrained(base_only, trust_remote_code=False, **options)
    if definition.vocabulary.size != definition.vocabulary.stored:
        model.resize_token_embeddings(definition.vocabulary.size, mean_resizing=False)
        _fill_added_rows_of_table(model, definition.spec, base)
    return model


def _fill_added_rows_of_table(model: Any, spec: ModelSpec, base: BaseWeights) -> None:
    """The adapter has no rows for it, and `mean_resizing` would take an fp32 copy of all of it."""
    if spec.table and spec.table_grows:
        weight = model.get_per_layer_input_embeddings().weight.data
        for start, rows in table_rows(base, spec.table_weight, spec.vocab):
            if start >= spec.table.rows:
                weight[start : start + len(rows)] = rows


def _choose_dtype(result: TrainedAdapter) -> torch.dtype:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    dtype = choose_dtype("auto", [GpuProfile.detect(device) for device in devices])
    # Where fp16 overflows, training holds the hidden state in fp32, or everything. transformers can only do the latter.
    needs_fp32 = torch.float32 in (result.definition.spec.stream_dtype(dtype), result.dtype)
    return torch.float32 if dtype == torch.float16 and needs_fp32 else dtype


def _add_adapter(base: Any, result: TrainedAdapter) -> Any:
    key_form = result.definition.key_form
    key_mapping = key_form.key_mapping()
    if not key_mapping:
        return peft.PeftModel.from_pretrained(base, result.folder).eval()
    # key_mapping renames the tensors, but not the modules that the config names.
    config = peft.PeftConfig.from_pretrained(result.folder)
    modules = set(result.definition.modules) - result.definition.spec.parameter_targets.keys()
    config.target_modules = {key_form.name_in_auto_class(module) for module in modules}
    config.target_parameters = parameter_names(result.definition.spec, result.definition.modules) or None
    config.modules_to_save = short_names(config.modules_to_save or ()) or None
    if isinstance(config.trainable_token_indices, dict):
        config.trainable_token_indices = {short_name(name): ids for name, ids in config.trainable_token_indices.items()}
    return peft.PeftModel.from_pretrained(base, result.folder, config=config, key_mapping=key_mapping).eval()


def _check_all_adapted(model: Any, result: TrainedAdapter) -> None:
    """Before 0.22, PEFT takes a dense MLP's names to mean the experts of some models, and leaves its adapters out."""
    definition = result.definition
    for module in definition.modules:
        name = definition.key_form.name_in_auto_class(module)
        if module not in definition.spec.parameter_targets and not isinstance(model.get_submodule(name), LoraLayer):
            raise InputError(
                f"PEFT {peft.__version__} does not load the adapter on {name}. Upgrade PEFT, or use `lorafleet merge`."
            )


class _Printer(transformers.TextStreamer):
    """Shows added tokens, but no end token, and no character that would steer the terminal."""

    def __init__(self, tokenizer: Any, stop_ids: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.stop_ids = stop_ids

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text, sys.stdout.encoding), stream_end)
