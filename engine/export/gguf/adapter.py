"""The adapter alone, in the form that llama.cpp's converter reads and that llama.cpp then computes exactly."""

from pathlib import Path

from engine.adapters.lora import a_name, b_name
from engine.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE
from engine.adapters.targets import short_names
from engine.errors import InputError
from engine.export.merged_weights import MergedWeights
from engine.export.result import TrainedAdapter
from engine.text import write_json
from engine.weights.files import save_tensors


def check_separable(result: TrainedAdapter, flag: str) -> None:
    """Refuse an adapter that llama.cpp cannot load beside its base, or would compute differently from training."""
    if problem := _find_problem(result):
        raise InputError(f"{flag}: {problem}. Leave the flag out, to export the merged model.")


def _find_problem(result: TrainedAdapter) -> str | None:
    definition = result.definition
    spec = definition.spec
    targets = set(definition.modules)
    if definition.vocabulary.trained or result.adapter.count_frozen_rows():
        return "the adapter has embedding rows of its own, and a GGUF adapter can hold none"
    if spec.tied and targets & set(spec.embeddings):
        return "the embedding and the LM head are tied, so llama.cpp would apply the adapter of one to both"
    if targets & spec.parameter_targets.keys():
        return "llama.cpp's converter cannot read adapters on experts or routers"
    if beside_layers := targets & set(spec.modules_beside_layers):
        return f"llama.cpp may ignore the adapter on {', '.join(short_names(sorted(beside_layers)))}"
    if spec.why_generic:
        return "the model takes the generic path, and it is not known whether llama.cpp applies all its adapters"
    return None


def write_adapter(folder: Path, weights: MergedWeights) -> None:
    """llama.cpp scales each update by one alpha over that update's rank. It knows neither rsLoRA nor alpha_pattern.

    So alpha is set to give the usual scale, and where a module has another scale, its B makes up the difference.
    """
    lora = weights.definition.lora
    alpha = lora.scale * lora.r or 1.0  # to llama.cpp, 0 would mean that there is no alpha
    tensors = {}
    for module in weights.definition.modules:
        is_embedding = module == weights.spec.embedding
        a, b = weights.read_adapter(module)
        correction = lora.scale_of(module) * lora.rank_of(module) / alpha
        tensors[a_name(module, is_embedding)] = a.contiguous()
        tensors[b_name(module, is_embedding)] = (b * correction).contiguous()
    folder.mkdir()
    save_tensors(tensors, folder / WEIGHTS_FILE)
    write_json(folder / CONFIG_FILE, {"lora_alpha": alpha})
