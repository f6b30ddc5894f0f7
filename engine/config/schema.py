"""Every setting, with its default and its help. The library's arguments are checked by the same classes."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.errors import InputError, suggest

ALL_LINEAR = "all-linear"


def _as_list(value: Any) -> Any:
    """Lists arrive from shells as `a,b`, `[a,b]` or `['a','b']`."""
    if isinstance(value, str):
        return [word.strip("'\"") for word in re.split(r"[,\s]+", value.strip().strip("[]")) if word]
    return value


def _as_targets(value: Any) -> Any:
    names = _as_list(value)
    if not isinstance(names, list | tuple | set | frozenset):
        return names
    if not names:
        raise ValueError("the list is empty. Name at least one module, or all-linear")
    return tuple(dict.fromkeys(ALL_LINEAR if name == "all" else name for name in names))


def _as_size(value: Any) -> Any:
    """Sizes are in GiB, and people write the unit."""
    return re.sub(r"(?i)(?<=\d)\s*g(ib|b)?\b", "", value) if isinstance(value, str) else value


def _as_sizes(value: Any) -> Any:
    values = _as_list(_as_size(value))
    return [_as_size(each) for each in values] if isinstance(values, list | tuple) else [values]


def _as_recompute(value: Any) -> Any:
    return {"true": "all", "false": "none"}.get(str(value).lower(), value)


def _as_resume(value: Any) -> Any:
    words = {"true": "auto", "yes": "auto", "auto": "auto", "false": "false", "no": "false", "off": "false"}
    return words.get(str(value).lower(), value)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}. Give a number")
    return value


Location = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]
Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_bool)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_refuse_bool)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Rate = Annotated[Amount, Field(lt=1)]
Size = Annotated[Amount, Field(gt=0, le=1e6)]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(_as_sizes)]
Targets = Annotated[tuple[str, ...], BeforeValidator(_as_targets)]
Recompute = Annotated[
    Literal["auto", "none", "all", "offload"] | Annotated[int, Field(ge=0)], BeforeValidator(_as_recompute)
]
Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelSettings(Settings):
    model: Location = Field(description="A model folder, or a name on the Hugging Face Hub")
    max_length: Annotated[Count, Field(ge=2)] = Field(2048, description="Longer rows are cut; longer texts are split")
    seed: Seed = Field(0, description="Seeds adapters, row order and dropout")
    lora_r: Count = Field(16, description="The adapters' rank")
    lora_alpha: Annotated[Amount, Field(gt=0)] = Field(16, description="Updates are scaled by alpha / r")
    lora_dropout: Rate = Field(0.0, description="Dropout on the adapters' input")
    lora_target_modules: Targets = Field((ALL_LINEAR,), description="Modules such as q_proj or lm_head, or all-linear")
    use_rslora: bool = Field(False, description="Scale by alpha / sqrt(r)")
    init_adapter: Location | None = Field(None, description="A PEFT folder to start from; its r, alpha and targets win")
    add_tokens: tuple[str, ...] | Location = Field((), description="New tokens: a list, or a file with one a line")
    train_embeddings: Literal["auto", "none", "new", "all"] = Field(
        "auto", description="Which rows of the embedding and the head train; auto is the added tokens' rows"
    )
    parallel: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3", "pipeline"] = Field(
        "auto", description="How ranks share the work; auto is the fastest that fits"
    )
    pipeline_stages: Literal["auto"] | Count = Field("auto", description="Stages of one pipeline")
    quantize: Literal["none", "nf4", "int8"] = Field("none", description="How the frozen projections are stored")
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field("auto", description="auto follows the weakest card")
    gpu_memory: Literal["auto"] | Sizes = Field(
        "auto", description="GiB of its card that a rank may use: one value, or one for each rank"
    )
    host_memory: Literal["auto"] | Annotated[Amount, Field(le=1e6), BeforeValidator(_as_size)] = Field(
        "auto", description="GiB of a node's memory that offloaded activations may use"
    )
    micro_batch_tokens: Literal["auto"] | Count = Field("auto", description="The token budget of one micro-batch")
    recompute: Recompute = Field(
        "auto",
        description="Layers that recompute activations: none, all, a count, or offload (all, inputs on the host)",
    )
    kernels: Literal["auto", "triton", "torch"] = Field("auto", description="Triton kernels or their PyTorch twins")


class OptimizerSettings(Settings):
    optimizer: Literal["adamw", "adamw_8bit", "sgd"] = Field("adamw", description="sgd is plain: no momentum")
    learning_rate: Amount = Field(2e-4, description="The peak learning rate")
    embedding_learning_rate: Amount | None = Field(None, description="For trained embedding rows; else learning_rate")
    lr_scheduler: Schedule = Field("linear", description="Hugging Face's schedule of that name")
    warmup_steps: Amount = Field(0, description="A count, or below 1 a fraction of all steps")
    weight_decay: Amount = Field(0.0, description="Decoupled weight decay")
    max_grad_norm: Amount = Field(1.0, description="Clip the gradient to this norm; 0 is off")


class RunSettings(OptimizerSettings, ModelSettings):
    """A run can be planned without its data."""

    data: Location | None = None
    eval_data: Location | None = Field(None, description="A file of held-out rows")
    val_size: Amount = Field(0, description="Rows of data to hold out: a count, or below 1 a fraction")
    output_dir: Location = Field("outputs/run", description="Where the adapter, the config and the metrics go")
    objective: Literal["auto", "sft", "pretrain", "dpo"] = Field(
        "auto", description="auto is dpo for preference pairs, else sft; pretrain labels every token"
    )
    dpo_beta: Annotated[Amount, Field(gt=0)] = Field(0.1, description="How closely DPO stays to the starting model")
    train_on_inputs: bool = Field(False, description="Label the prompts too")
    chat_template: Location | None = Field(None, description="A Jinja template, or its file, in place of the model's")
    shuffle: bool = Field(True, description="false takes the rows in file order")
    global_batch_size: Count = Field(16, description="Rows per step, over all ranks")
    epochs: Annotated[Amount, Field(gt=0)] = Field(1, description="Passes over the data")
    max_steps: Count | None = Field(None, description="Train exactly this many steps, whatever epochs says")
    eval_steps: Count | None = Field(None, description="Evaluate this often, besides at the end")
    save_steps: Count | None = Field(None, description="Save a checkpoint this often; else every ten minutes")
    save_total_limit: Count | None = Field(None, description="Checkpoints to keep; else all with save_steps, 2 without")
    resume: Annotated[Location, BeforeValidator(_as_resume)] = Field(
        "auto", description="auto goes on from output_dir's newest checkpoint; or false, or a folder"
    )


class Config(RunSettings):
    data: Location = Field(description="A JSON or JSONL file of training rows")


class ResultSettings(Settings):
    model: Location | None = Field(None, description="The base, if it is not where adapter_config.json says")
    quantize: Literal["auto", "none", "nf4", "int8"] = Field("auto", description="auto is how the base was in training")


class MergeSettings(ResultSettings):
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field("auto", description="Of the result; auto is the base's")


class GenerateSettings(ResultSettings):
    prompt: str = Field(description="What the user says")
    system: str | None = Field(None, description="A system message")
    raw: bool = Field(False, description="Continue the prompt as plain text, without the chat template")
    max_new_tokens: Count = Field(256, description="The longest answer")
    temperature: Amount = Field(0, description="0 always takes the likeliest token")
    seed: Seed = Field(0, description="Seeds the sampling")


S = TypeVar("S", bound=Settings)


def check(schema: type[S], values: Mapping[str, Any], places: Mapping[str, str] | None = None) -> S:
    """Build the settings, or raise one InputError. None means unset; `places` says where each key was written."""

    def place(key: str) -> str:
        return (places or {}).get(key, key)

    for key in values:
        if key not in schema.model_fields:
            hint = suggest(str(key), schema.model_fields)
            raise InputError(f"{place(key)}: unknown key.{hint} The command's --help lists the keys.")
    try:
        return schema.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        problems = error.errors()
    key, kind = str(problems[0]["loc"][0]), problems[0]["type"]
    if kind == "missing":
        about = schema.model_fields[key].description
        where = " or put it in the config" * issubclass(schema, ModelSettings)
        raise InputError(f"{key} is not set. Pass --{key}{where}: {about}.")
    if kind == "value_error":
        raise InputError(f"{place(key)}: {problems[0]['ctx']['error']}.")
    wanted = " or ".join(p["msg"].removeprefix("Input should be ") for p in problems if p["loc"][0] == key)
    raise InputError(f"{place(key)}: got {str(values[key])[:80]!r}. It should be {wanted}.")
