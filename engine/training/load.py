"""`engine.load`: a model for the user's own loop."""

from collections.abc import Sequence

from engine.adapters.lora import Lora
from engine.config.schema import ModelSettings, check
from engine.config.values import PathLike
from engine.hardware.profile import GpuProfile
from engine.model import untrained
from engine.planner.workload import Workload
from engine.training.model import Model


def load(
    model: PathLike,
    *,
    lora: Lora | None = None,
    init_adapter: PathLike | None = None,
    add_tokens: Sequence[str] | PathLike = (),
    train_embeddings: str = "auto",
    quantize: str | None = None,
    parallel: str = "auto",
    pipeline_stages: int | str = "auto",
    dtype: str = "auto",
    max_length: int = 2048,
    gpu_memory: float | Sequence[float] | str = "auto",
    host_memory: float | str = "auto",
    micro_batch_tokens: int | str = "auto",
    recompute: bool | int | str = "auto",
    kernels: str = "auto",
    seed: int = 0,
    gpu: GpuProfile | None = None,
) -> Model:
    """Load a model with adapters. The arguments are the config keys of those names; `gpu` overrides detection."""
    lora = lora or Lora()
    values = {
        "model": model,
        "lora_r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "lora_target_modules": lora.target_modules,
        "use_rslora": lora.use_rslora,
        "init_adapter": init_adapter,
        "add_tokens": add_tokens,
        "train_embeddings": train_embeddings,
        "quantize": quantize,
        "parallel": parallel,
        "pipeline_stages": pipeline_stages,
        "dtype": dtype,
        "max_length": max_length,
        "gpu_memory": gpu_memory,
        "host_memory": host_memory,
        "micro_batch_tokens": micro_batch_tokens,
        "recompute": recompute,
        "kernels": kernels,
        "seed": seed,
    }
    loaded = Model(check(ModelSettings, values), gpu)
    plan = loaded.make_plan(Workload.unknown(loaded.definition.max_length, loaded.ranks.size))
    # The rows are not known yet. So the template's tokens stand in for them, and each batch is checked for others.
    loaded.load_weights(plan, tokens=untrained.template_tokens(loaded.definition))
    if train_embeddings == "auto":
        control_tokens = list(loaded.tokenizer.get_added_vocab().values())
        loaded.unlearned = loaded.ranks.on_first(lambda: untrained.unlearned(loaded.definition, control_tokens))
    return loaded
