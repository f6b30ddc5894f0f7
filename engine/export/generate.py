"""An answer from a trained adapter. transformers and PEFT make it, so it is also what their users will get."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from engine.chat.encoder import ChatEncoder
from engine.config.schema import GenerateSettings
from engine.errors import InputError
from engine.export.result import Result
from engine.hardware.profile import GpuProfile, choose_dtype
from engine.text import printable
from engine.weights.bnb import import_bitsandbytes
from engine.weights.skeleton import exact_attention


def generate(folder: Path, settings: GenerateSettings) -> None:
    """Prints the answer as it comes."""
    result = Result.open(folder, settings)
    ids = _prompt_ids(result, settings)
    room = (result.definition.spec.positions or 1 << 62) - len(ids)
    if not ids or room < 1:
        raise InputError(f"--prompt has {len(ids)} tokens, which this model cannot continue. Change its length.")
    model, ends = _load(result), result.generation_config()["eos_token_id"]
    # Dividing the logits by less would overflow, and choose the likeliest token anyway.
    is_sampled = settings.temperature > 1e-6
    options = {"do_sample": True, "temperature": settings.temperature} if is_sampled else {"do_sample": False}
    torch.manual_seed(settings.seed)
    prompt = torch.tensor([ids], device=model.device)
    model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=min(settings.max_new_tokens, room),
        eos_token_id=ends, pad_token_id=(ends or [0])[0], streamer=_Printer(result.tokenizer, ends or []), **options,
    )  # fmt: skip


def _prompt_ids(result: Result, settings: GenerateSettings) -> list[int]:
    tokenizer = result.tokenizer
    if settings.raw or not tokenizer.chat_template:
        if settings.system:
            raise InputError("--system needs a chat template, and none is in use. Put its text into --prompt.")
        return ChatEncoder(tokenizer).encode_text(settings.prompt, "--prompt", end=False)
    messages = [{"role": "user", "content": settings.prompt}]
    if settings.system:
        messages.insert(0, {"role": "system", "content": settings.system})
    return ChatEncoder(tokenizer).encode_prompt(messages, "--prompt")


def _load(result: Result) -> Any:
    definition, indices = result.definition, range(torch.cuda.device_count())
    gpus = [GpuProfile.detect(device) for device in [torch.device("cuda", n) for n in indices] or [torch.device("cpu")]]
    dtype = choose_dtype("auto", gpus)
    # transformers has no fp32 stream to keep Gemma within fp16.
    if dtype == torch.float16 and torch.float32 in (definition.spec.stream_dtype(dtype), result.dtype):
        dtype = torch.float32
    options: dict[str, Any] = {"device_map": "auto"} if indices else {}
    # fp8 and int8 are left out: their products need newer GPUs, and bitsandbytes' for int8 is not ours.
    if definition.quantize == "nf4" and not definition.already_quantized:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    result.open_weights()
    import_bitsandbytes()  # before PEFT does
    transformers.utils.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as base:
        # transformers would also apply any adapter whose files lie beside the weights.
        for path in definition.source.folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(base, path.name).symlink_to(path)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            base,
            dtype=dtype,
            attn_implementation=exact_attention(definition.config),
            trust_remote_code=False,
            **options,
        )
    if definition.vocabulary.size != definition.vocabulary.stored:
        model.resize_token_embeddings(definition.vocabulary.size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, result.folder).eval()


class _Printer(transformers.TextStreamer):
    """Shows added tokens, but no end token, and no character that would steer the terminal."""

    def __init__(self, tokenizer: Any, ends: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.ends = ends

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.ends:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text, sys.stdout.encoding), stream_end)
