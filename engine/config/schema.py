"""Every setting, with its default and its help. The library's arguments are checked by the same classes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from engine.config.formats import Format
from engine.config.values import (
    ALL_LINEAR,
    MOST_COUNT,
    Amount,
    ColumnMap,
    Count,
    Encoding,
    Grid,
    HostSize,
    Location,
    OffloadedLayers,
    Rate,
    Recompute,
    Resume,
    Revision,
    Rewards,
    Schedule,
    Seed,
    Sizes,
    Sources,
    Targets,
    Trackers,
    Variables,
    Weights,
)
from engine.errors import InputError, Problems, suggest


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, validate_default=True
    )


class ParameterTargets(NamedTuple):
    """PEFT's `target_parameters`, with the patterns that give some of them another rank and alpha."""

    names: tuple[str, ...]
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]


M = TypeVar("M", bound="ModelSettings")


class ModelSettings(Settings):
    model: Location = Field(description="A model folder, or a name on the Hugging Face Hub")
    revision: Revision | None = Field(
        None, description="The model's branch, tag or commit on the Hub. Saved with the adapter"
    )
    max_length: Annotated[Count, Field(ge=2)] = Field(2048, description="Longer rows are cut, and longer texts split")
    seed: Seed = Field(0, description="Seeds the adapters, the row order and dropout")
    lora_r: Count = Field(16, description="The adapters' rank")
    lora_alpha: Annotated[Amount, Field(gt=0)] = Field(16, description="Updates are scaled by alpha / r")
    lora_dropout: Rate = Field(0.0, description="Dropout on the adapters' input, except on experts and routers")
    lora_target_parameters: Targets = Field(
        (),
        description="Stacked experts and routers, such as `experts.gate_up_proj`, `experts.down_proj` or "
        "`mlp.gate.weight`. Each expert gets an adapter of its own",
    )
    lora_target_modules: Targets = Field(
        (ALL_LINEAR,),
        description="Modules such as `q_proj`, `mlp.down_proj`, `embed_tokens` or `lm_head`. `all-linear` is every "
        "projection that feeds or lies in the layers, without experts. Where PEFT takes `gate_proj`, `up_proj` and "
        "`down_proj` to mean the experts too, they do so here. `none` leaves only `lora_target_parameters`. A "
        "[regular expression](models.md#targets) must match a whole name. What matches nothing is refused",
    )
    lora_exclude_modules: Targets = Field(
        (), description="Modules that get no adapter although `lora_target_modules` means them, written as those are"
    )
    use_rslora: bool = Field(False, description="Scale by alpha / sqrt(r)")
    init_adapter: Location | None = Field(
        None,
        description="A PEFT folder to start from. Its r, alpha, rsLoRA and targets win. Its chat template, end "
        "token, `system_prompt`, `revision` and `quantize` apply unless those keys are set",
    )
    add_tokens: tuple[str, ...] | Location = Field(
        (), description="New tokens: a list, or a file with one a line. Their rows start at the mean of the old"
    )
    train_embeddings: Literal["auto", "none", "new", "all"] = Field(
        "auto",
        description="Which rows of the embedding and the head train. `auto` is those of added tokens, and of tokens in "
        "the data that the base has never learned",
    )
    output_router_logits: bool | None = Field(
        None, description="Whether the loss has the routers' [balancing loss](experts.md); else as config.json says"
    )
    router_aux_loss_coef: Amount | None = Field(
        None, description="The balancing loss's weight, in place of config.json's. Above 0 it turns that loss on"
    )
    parallel: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3", "pipeline"] = Field(
        "auto", description="How ranks share the work. `auto` follows accelerate's config, or is the fastest that fits"
    )
    pipeline_stages: Literal["auto"] | Count = Field(
        "auto", description="Stages of one pipeline. Setting it selects `pipeline`, whose `auto` is every rank"
    )
    context_parallel: Literal["auto"] | Count = Field(
        "auto",
        description="Ranks that [share each row](parallel.md#rows-that-several-gpus-share). It must divide the rank "
        "count and the model's heads",
    )
    quantize: Literal["none", "nf4", "int8", "fp8"] = Field(
        "none",
        description="How the frozen projections are stored. `nf4` has double quantization, and `int8` a scale for "
        "each row. `fp8` also multiplies in 8 bits, which is faster and less exact, and needs an RTX 40, H100 or "
        "newer; small matrices stay in 16 bits",
    )
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="`auto` is bf16 if every GPU has it, else fp16 if the model survives it; fp32 on the CPU"
    )
    gpu_memory: Literal["auto"] | Sizes = Field(
        "auto",
        description="GiB of its GPU that a rank may use, CUDA's context and NCCL included: one value, or one for each "
        "rank. `auto` is what is free",
    )
    host_memory: Literal["auto"] | HostSize = Field(
        "auto",
        description="GiB of a node's memory that offloaded weights, activations and optimizer state may use; 0 "
        "forbids offloading. It never exceeds what the machine and the cgroup have left",
    )
    offload_weights: OffloadedLayers = Field(
        "auto",
        description="Which of a rank's layers keep their frozen weights [in host memory](offloading.md): `none`, `all` "
        "or a count. With any, so do the embedding and the LM head. `auto` is as few as fit",
    )
    micro_batch_tokens: Literal["auto"] | Count = Field(
        "auto", description="The token budget of one micro-batch. A longer row gets one to itself"
    )
    recompute: Recompute = Field(
        "auto",
        description="Which layers recompute activations in backward: `none`, `all`, a count, or `offload` (all, with "
        "as many inputs on the host as `host_memory` allows)",
    )
    kernels: Literal["auto", "triton", "torch"] = Field(
        "auto",
        description="Triton kernels or their PyTorch references. `auto` is Triton on a GPU, except where an old GPU is "
        "slow with it or a kernel fails its self-test",
    )

    # Those of the checkpoint that the run goes on from. The same module names may have meant other parameters then.
    _resumed_parameters: ParameterTargets | None = None

    @field_validator("lora_target_modules")
    @classmethod
    def _has_a_target(cls, modules: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if not modules and not info.data.get("lora_target_parameters"):
            raise ValueError("the list is empty. Name at least one module, or all-linear")
        return modules

    @property
    def skips_missing_targets(self) -> bool:
        return False

    def resuming(self: M, parameters: ParameterTargets | None) -> M:
        resumed = self.model_copy()
        resumed._resumed_parameters = parameters
        return resumed


class OptimizerSettings(Settings):
    optimizer: Literal["adamw", "adamw_8bit", "sgd"] = Field("adamw", description="`sgd` has no momentum")
    learning_rate: Amount = Field(
        2e-4, description="The peak learning rate. `orpo`, `simpo`, `kto` and `grpo` have defaults of their own"
    )
    embedding_learning_rate: Amount | None = Field(None, description="For trained embedding rows; else `learning_rate`")
    loraplus_lr_ratio: Annotated[Amount, Field(gt=0)] | None = Field(
        None, description="LoRA+: the B matrices learn at this multiple of `learning_rate`"
    )
    loraplus_lr_embedding: Amount = Field(1e-6, description="Under LoRA+, the rate of an adapter on the embedding")
    adam_beta1: Rate = Field(0.9, description="The decay of AdamW's mean of gradients")
    adam_beta2: Rate = Field(0.999, description="The decay of AdamW's mean of squared gradients")
    adam_epsilon: Annotated[Amount, Field(ge=1e-30)] = Field(1e-8, description="Added to AdamW's denominator")
    lr_scheduler: Schedule = Field("linear", description="As in transformers, except that `constant` honours a warm-up")
    warmup_steps: Annotated[Amount, Field(le=MOST_COUNT)] = Field(
        0, description="A count, or below 1 a fraction of all steps"
    )
    weight_decay: Amount = Field(0.0, description="Decoupled weight decay")
    max_grad_norm: Amount = Field(1.0, description="Clip the gradient to this norm; 0 is off")


@dataclass(frozen=True)
class DeferredValues:
    """Parts of another tool's config that can only be applied once the ranks, the data or the tokenizer are known."""

    batch_is_per_rank: bool = False
    batch_is_packed: bool = False  # it counts runs of max_length tokens, not rows
    ranks_per_batch: int = 1  # ranks that share one per-device batch, as under context parallelism
    answers_per_prompt: int = 1  # GRPO's per-device batch counts answers, and ours prompts
    share_of_epoch: dict[str, float] = field(default_factory=dict)  # for eval_steps and save_steps
    share_of_run: dict[str, float] = field(default_factory=dict)
    skips_missing_targets: bool = False  # as PEFT does
    bos_token: str | None = None
    has_default_warmup: bool = False  # Axolotl's, which depends on the steps
    defaults: frozenset[str] = frozenset()  # keys that hold the other tool's default, and so count as unset


class WrittenConfig(NamedTuple):
    """A config before other tools' keys in it are translated."""

    values: Mapping[str, Any]
    places: Mapping[str, str]
    folder: Path


class RunSettings(OptimizerSettings, ModelSettings):
    """`Config` with `data` optional, since a run can be planned without it."""

    data: Sources | None = None
    eval_data: Sources | None = Field(None, description="Held-out rows, given as `data` is")
    val_size: Amount = Field(
        0, description="Rows of `data` to hold out: a count, or below 1 a fraction. The last rows if `shuffle` is false"
    )
    columns: ColumnMap = Field(
        (), description="Your data's names for columns, keys and roles, such as `instruction=title,output=body`"
    )
    system_prompt: str | None = Field(
        None, description="The system message of every conversation that has none of its own. Saved with the adapter"
    )
    prompt_format: Format | None = Field(
        None,
        description="Makes the user's message [of any columns](data.md#conversations-from-any-columns), such as "
        "`Classify: {subject} {body}`. Saved with the adapter",
    )
    answer_format: Format | None = Field(
        None, description="Makes the answer of any columns, such as `{label}`. Saved with the adapter"
    )
    encoding: Encoding | None = Field(
        None,
        description="The encoding of text data files that are not UTF-8 and have no byte-order mark, such as `cp1252`",
    )
    long_rows: Literal["cut", "drop", "refuse"] = Field(
        "cut", description="What becomes of a row that is over `max_length`"
    )
    drop_duplicates: bool = Field(
        False, description="Keep only the first of rows that have the same tokens, and train on none that is held out"
    )
    max_rows: Count | None = Field(None, description="Take only the first rows of each source")
    cache_dir: Location | None = Field(None, description="Where tokenized rows are kept; else ~/.cache/lorafleet")
    output_dir: Location = Field(
        "outputs/run", description="Where the run is written. Refused if it holds another run, adapter or model"
    )
    objective: Literal["auto", "sft", "pretrain", "dpo", "orpo", "simpo", "kto", "grpo"] = Field(
        "auto",
        description="`sft` trains on the tokens that a row's shape selects, and on the chosen side of a pair; "
        "`pretrain` trains on every token. The others learn from [preferences](preferences.md) or "
        "[rewards](grpo.md). `auto` is `grpo` with a `reward`, `dpo` for pairs, else `sft`",
    )
    dpo_beta: Annotated[Amount, Field(gt=0)] = Field(0.1, description="How closely DPO stays to its reference")
    dpo_reference: Literal["start", "base"] = Field(
        "start", description="DPO's reference: the model as the run starts, or the base without `init_adapter`"
    )
    orpo_beta: Annotated[Amount, Field(gt=0)] = Field(0.1, description="The weight of ORPO's odds ratio")
    simpo_beta: Annotated[Amount, Field(gt=0)] = Field(2.0, description="Scales SimPO's mean log-probabilities")
    simpo_gamma: Amount = Field(0.5, description="The margin that SimPO asks for")
    simpo_sft_weight: Amount = Field(
        0.0, description="Adds this much of the chosen answers' cross-entropy to SimPO's loss, as CPO-SimPO does"
    )
    kto_beta: Annotated[Amount, Field(gt=0)] = Field(0.1, description="How closely KTO stays to the starting model")
    kto_desirable_weight: Amount = Field(1.0, description="The weight of KTO's good answers")
    kto_undesirable_weight: Amount = Field(1.0, description="The weight of KTO's bad answers")
    reward: Rewards = Field((), description="GRPO's reward functions, each FILE.py:FUNCTION or `exact_match`")
    reward_weights: Weights = Field((), description="One for each reward; else all are 1")
    num_generations: Annotated[Count, Field(ge=2, le=1 << 16)] = Field(8, description="GRPO's answers for each prompt")
    max_new_tokens: Count = Field(512, description="GRPO's longest answer. With its prompt it must fit `max_length`")
    temperature: Annotated[Amount, Field(ge=1e-3, le=1e3)] = Field(
        1.0, description="Of GRPO's sampling, and of the log-probabilities in its loss"
    )
    top_p: Annotated[Amount, Field(gt=0, le=1)] = Field(
        1.0, description="GRPO samples from the likeliest tokens that have this much probability together"
    )
    grpo_loss: Literal["dapo", "grpo", "dr_grpo"] = Field(
        "dapo", description="The mean over all tokens; over each answer's first; or as if all had `max_new_tokens`"
    )
    grpo_beta: Amount = Field(0.0, description="The weight of GRPO's KL penalty against the starting model")
    grpo_epsilon: Amount = Field(0.2, description="GRPO clips its ratios this far from 1")
    grpo_epsilon_high: Amount | None = Field(None, description="Another limit above 1; else `grpo_epsilon`")
    importance_sampling_level: Literal["token", "sequence"] = Field(
        "token", description="Whether GRPO has a ratio for each token, or one for each answer as in GSPO"
    )
    scale_rewards: Literal["group", "batch", "none"] = Field(
        "group", description="Whose standard deviation GRPO's advantages are divided by"
    )
    mask_truncated_completions: bool = Field(False, description="GRPO does not train on answers that are cut off")
    num_iterations: Count = Field(1, description="GRPO's steps on each batch of samples")
    train_on_inputs: bool = Field(False, description="Train on the prompts too")
    chat_template: Location | None = Field(
        None, description="In place of the model's: a Jinja template, its file, `alpaca`, `chatml` or `human_assistant`"
    )
    chat_template_kwargs: Variables | None = Field(
        None, description="Passed to the template, such as `enable_thinking=false`. Saved with the adapter"
    )
    eos_token: Location | None = Field(None, description="In place of the tokenizer's end token")
    shuffle: bool = Field(True, description="With false, each step takes the next rows in file order")
    global_batch_size: Count = Field(16, description="Rows a step, over all ranks. An epoch's last step may have fewer")
    epochs: Annotated[Amount, Field(gt=0, le=MOST_COUNT)] = Field(
        1, description="Passes over the data; may be a fraction"
    )
    max_steps: Count | None = Field(None, description="Train exactly this many steps, whatever `epochs` says")
    eval_steps: Count | None = Field(
        None,
        description="Evaluate this often, besides before step 1 and at the end. Under `keep_best` or "
        "`early_stopping_patience`, the default is an epoch or a tenth of the run, whichever is shorter",
    )
    keep_best: bool = Field(
        False, description="The result is [the step with the best held-out score](checkpoints.md#the-best-step)"
    )
    early_stopping_patience: Annotated[int, Field(ge=0, le=MOST_COUNT)] = Field(
        0, description="Stop after this many evaluations in a row without a better held-out score; 0 is off"
    )
    save_steps: Count | None = Field(None, description="Save a checkpoint this often; else every ten minutes")
    save_total_limit: Count | None = Field(
        None, description="Checkpoints to keep, besides the best. Without it, all if `save_steps` is set, else 2"
    )
    resume: Resume = Field(
        "auto",
        description="`auto` goes on from the newest whole checkpoint in `output_dir`; `false` refuses to; or a "
        "checkpoint, or a folder of them",
    )
    report_rows: Annotated[int, Field(ge=0, le=1000)] = Field(
        0,
        description="How many training rows, answers before and after training, and worst held-out rows to show in "
        "report.html",
    )
    report_to: Trackers = Field((), description="Also send the metrics to any of `tensorboard`, `wandb` and `mlflow`")
    report_project: Location = Field("lorafleet", description="The project in W&B, or the experiment in MLflow")
    # It is left out of dumps, which describe one run.
    sweep: Grid = Field(
        {},
        exclude=True,
        description="Keys with lists of values, such as `learning_rate=1e-4,3e-4`. [Each combination](sweeps.md) "
        "becomes a run folder inside `output_dir`",
    )

    _deferred: DeferredValues = DeferredValues()
    _written: WrittenConfig | None = None  # only under `sweep`

    @property
    def skips_missing_targets(self) -> bool:
        return self._deferred.skips_missing_targets

    @model_validator(mode="before")
    @classmethod
    def _reward_selects_grpo(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("reward") and values.get("objective", "auto") == "auto":
            return values | {"objective": "grpo"}
        return values


class Config(RunSettings):
    data: Sources = Field(
        description="The training rows: files, folders, globs, data sets on the Hub as OWNER/NAME[:SUBSET]:SPLIT, "
        "or files in one as hf://datasets/OWNER/NAME/PATH"
    )


S = TypeVar("S", bound=Settings)
RunSettingsT = TypeVar("RunSettingsT", bound=RunSettings)


def check(
    schema: type[S],
    values: Mapping[str, Any],
    places: Mapping[str, str] | None = None,
    problems: Problems | None = None,
) -> S:
    """Build the settings, or raise one InputError with all of their problems, after the earlier `problems`.

    None means unset. `places` says where each key was written.
    """
    places = places or {}
    problems = problems or Problems()
    for key in values:
        if key not in schema.model_fields:
            problems.add(unknown_key(places.get(key, key), str(key), schema.model_fields))
    known = {key: value for key, value in values.items() if key in schema.model_fields and value is not None}
    # A key that is refused may be the one that was meant to give the missing value.
    reports_missing = not problems
    try:
        settings = schema.model_validate(known)
    except ValidationError as error:
        by_key: dict[str, list[Any]] = {}
        for details in error.errors():
            by_key.setdefault(str(details["loc"][0]), []).append(details)
        for key, value in known.items():
            if key in by_key:
                problems.add(_bad_value(places.get(key, key), value, by_key.pop(key)))
        for key in by_key if reports_missing else ():
            problems.add(_missing_key(schema, key))
    problems.raise_any()
    return settings


def _bad_value(place: str, value: Any, errors: list[Any]) -> InputError:
    """`errors` are pydantic's. A union type has one for each of its members."""
    if errors[0]["type"] == "value_error":
        return InputError(f"{place}: {errors[0]['ctx']['error']}.")
    wanted = " or ".join(dict.fromkeys(error["msg"].removeprefix("Input should be ") for error in errors))
    return InputError(f"{place}: got {str(value)[:80]!r}. It should be {wanted}.")


def _missing_key(schema: type[Settings], key: str) -> InputError:
    where = " or put it in the config" if issubclass(schema, ModelSettings) else ""
    return InputError(f"{key} is not set. Pass --{key}{where}: {schema.model_fields[key].description}.")


def unknown_key(place: str, key: str, known: Iterable[str]) -> InputError:
    return InputError(f"{place}: unknown key.{suggest(key[:100], known)} The command's --help lists the keys.")
