"""Translating the keys that say how the model is stored and run, and which of its parts train."""

from engine.config.other_tools.draft import AXOLOTL, ConfigDraft, canonical, shown
from engine.config.other_tools.keys import COMPUTED
from engine.config.values import ALL_LINEAR, as_list, as_target_list, listed

_QUANTIZE_SWITCHES = {"load_in_4bit": "nf4", "load_in_8bit": "int8", "fp8": "fp8"}
_DTYPE_SWITCHES = {
    "bf16": "bf16",
    "pure_bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "float32": "fp32",
}
# What the embedding and the LM head are called in the families of transformers.
_EMBEDDINGS = {"embed_tokens", "embed_in", "wte", "word_embeddings", "embeddings"}
_HEADS = {"lm_head", "embed_out"}


def translate_model(draft: ConfigDraft) -> None:
    _translate_adapter(draft)
    _translate_quantize(draft)
    _translate_dtype(draft)
    _translate_targets(draft)
    _translate_layers(draft)
    _translate_saved_modules(draft)
    for key in COMPUTED["offload_weights"].split():
        if draft.is_on(key):
            draft.set("offload_weights", "all", key)


def _translate_adapter(draft: ConfigDraft) -> None:
    if "adapter" not in draft.foreign:
        if draft.tool == AXOLOTL:
            draft.notes["adapter"] = "no adapter, which is a full fine-tune in Axolotl -> LoRA"
        return
    word = canonical(draft.foreign.pop("adapter"))
    if word == "qlora":
        draft.set("quantize", "nf4", "adapter")
    elif word == "lora":
        draft.ignore("adapter", "this is already what lorafleet does")
    else:
        draft.refuse("adapter", f"lorafleet has no {shown(word)} adapters. Write lora or qlora")


def _translate_quantize(draft: ConfigDraft) -> None:
    for key, kind in _QUANTIZE_SWITCHES.items():
        if draft.is_on(key):
            draft.set("quantize", kind, key)
    if bits := draft.take_count(key := "quantization_bit"):
        if bits in (4, 8):
            draft.set("quantize", "nf4" if bits == 4 else "int8", key)
        else:
            draft.refuse(key, f"lorafleet has no {bits}-bit quantization. Write 4 or 8")
    quantizes_experts = draft.take_switch(key := "quantize_moe_experts")
    if quantizes_experts is False and canonical(draft.ours.get("quantize", "none")) != "none":
        draft.refuse(key, "false is not supported, as quantize always includes the experts. Remove the key")
    elif quantizes_experts is not None:
        draft.ignore(key, "quantize always includes the experts")


def _translate_dtype(draft: ConfigDraft) -> None:
    if canonical(draft.foreign.get("bf16")) == "full":
        draft.foreign["bf16"] = True  # Axolotl's word for evaluating in bf16 too
    elif canonical(draft.foreign.get("bf16")) == "auto":
        draft.foreign.pop("bf16")
        for key in draft.present("fp16"):
            draft.ignore(key, "bf16: auto chooses")
        if "dtype" not in draft.ours and not draft.present(*_DTYPE_SWITCHES):
            draft.replace("dtype", "auto", "bf16")
    refuses_16_bits = all(canonical(draft.foreign.get(key, True)) in ("false", "0") for key in ("bf16", "fp16"))
    chosen = [key for key in _DTYPE_SWITCHES if draft.is_on(key)]
    for key in chosen:
        draft.set("dtype", _DTYPE_SWITCHES[key], key)
    if refuses_16_bits and not chosen:
        draft.set("dtype", "fp32", "fp16")


def _translate_targets(draft: ConfigDraft) -> None:
    key = "lora_target_modules"
    origin = "lora_target_linear"
    if not draft.is_on(origin):
        return
    if draft.overrides(draft.origins.get(key, ""), origin):
        draft.ignore(origin, "a flag overrides it")
    else:
        draft.replace(key, [ALL_LINEAR, *listed(as_target_list(draft.ours.get(key)))], origin)


def _translate_layers(draft: ConfigDraft) -> None:
    """Adapters on some layers only. As in PEFT, a module's layer is the first number in its path."""
    key = "lora_exclude_modules"
    origin = "peft_layers_to_transform"
    layers = [str(layer) for layer in listed(as_list(draft.foreign.pop(origin, None)))]
    if not layers:
        return
    if not all(layer.isdecimal() for layer in layers):
        draft.refuse(origin, f"got {shown(layers)}. List the layers' numbers")
    elif draft.ours.get("lora_target_parameters"):
        draft.refuse(origin, "lorafleet has no choice of layers for lora_target_parameters. Name them in that list")
    else:
        other_layers = rf"(?!\D*\.({'|'.join(layers)})\.).*"
        draft.replace(key, [*listed(as_target_list(draft.ours.get(key))), other_layers], origin)


def _translate_saved_modules(draft: ConfigDraft) -> None:
    for origin in draft.present(*COMPUTED["train_embeddings"].split()):
        names = {str(name).rpartition(".")[2] for name in listed(as_list(draft.foreign.pop(origin)))}
        if names & _EMBEDDINGS and names & _HEADS and names <= _EMBEDDINGS | _HEADS:
            draft.set("train_embeddings", "all", origin)
        elif names:
            draft.refuse(origin, "only embed_tokens and lm_head can be trained whole, and together. List those")
