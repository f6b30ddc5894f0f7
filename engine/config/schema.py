"""Every setting, with its default and its help. The library's arguments are checked by the same classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from engine.config.formats import Format
from engine.config.messages import bad_value, unknown_key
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
from engine.errors import InputError, Problems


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
    max_length: Annotated[Count, Field(ge=2)] = Field(
        2048, description="The most tokens in a sequence. Longer rows are truncated, and longer plain texts are split"
    )
    seed: Seed = Field(0, description="Seeds the adapters, the row order and dropout")
    lora_r: Count = Field(16, description="The LoRA rank")
    lora_alpha: Annotated[Amount, Field(gt=0)] = Field(16, description="The LoRA update is scaled by alpha / r")
    lora_dropout: Rate = Field(0.0, description="Dropout on the adapters' input, except on experts and routers")
    lora_target_parameters: Targets = Field(
        (),
        description="Experts and routers to adapt, as in PEFT's `target_parameters`: `experts.gate_up_proj`, "
        "`experts.down_proj` or `mlp.gate.weight`. Each expert gets its own adapter",
    )
    lora_target_modules: Targets = Field(
        (ALL_LINEAR,),
        description="Modules to adapt: [names or regular expressions](models.md#targets), such as `q_proj`, "
        "`mlp.down_proj`, `embed_tokens` or `lm_head`. `all-linear` is every linear projection except the LM head and "
        "the experts. Use `none` to adapt only `lora_target_parameters`",
    )
    lora_exclude_modules: Targets = Field(
        (), description="Modules to leave out of `lora_target_modules`, as names or regular expressions"
    )
    use_rslora: bool = Field(False, description="Scale the LoRA update by alpha / sqrt(r)")
    init_adapter: Location | None = Field(
        None,
        description="A PEFT adapter to start from. It sets r, alpha, rsLoRA and the targets, and the defaults of "
        "`chat_template`, `eos_token`, `system_prompt`, `revision` and `quantize`",
    )
    add_tokens: tuple[str, ...] | Location = Field(
        (),
        description="New tokens: a list, or a file with one per line. Their embeddings start at the mean of the "
        "existing ones",
    )
    train_embeddings: Literal["auto", "none", "new", "all"] = Field(
        "auto",
        description="Which rows of the embedding and the LM head to train. `new` trains those of added tokens. `auto` "
        "also trains [untrained tokens](data.md#untrained-tokens) that occur in the data",
    )
    output_router_logits: bool | None = Field(
        None,
        description="Turns the routers' [load-balancing loss](experts.md#the-balancing-loss) on or off. By default, "
        "config.json decides",
    )
    router_aux_loss_coef: Amount | None = Field(
        None,
        description="The weight of the load-balancing loss, overriding config.json. A value above 0 also turns that "
        "loss on",
    )
    parallel: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3", "pipeline"] = Field(
        "auto",
        description="How the GPUs share the work. `auto` follows accelerate's config if there is one, and otherwise "
        "picks the fastest mode that fits",
    )
    pipeline_stages: Literal["auto"] | Count = Field(
        "auto",
        description="The number of pipeline stages. Setting it selects `parallel: pipeline`. `auto` is one stage per "
        "rank",
    )
    context_parallel: Literal["auto"] | Count = Field(
        "auto",
        description="How many ranks [share each sequence](parallel.md#context-parallelism). It must divide the number "
        "of ranks and the model's attention heads",
    )
    quantize: Literal["none", "nf4", "int8", "fp8"] = Field(
        "none",
        description="How the frozen linear layers are stored. `nf4` is QLoRA with double quantization, and `int8` has "
        "one scale per row. `fp8` also multiplies in 8 bits, which is faster and less exact; it needs an RTX 40, H100 "
        "or newer, and leaves small matrices in 16 bits",
    )
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto",
        description="The compute precision. `auto` is bf16 if every GPU supports it, otherwise fp16 unless the model "
        "overflows it; fp32 on the CPU",
    )
    gpu_memory: Literal["auto"] | Sizes = Field(
        "auto",
        description="GiB of GPU memory that a rank may use, including the CUDA context and NCCL: one value, or one per "
        "rank. `auto` is all free memory",
    )
    host_memory: Literal["auto"] | HostSize = Field(
        "auto",
        description="GiB of RAM per node for offloaded weights, activations and optimizer state; 0 disables "
        "offloading. Capped at what the machine and the cgroup have free",
    )
    offload_weights: OffloadedLayers = Field(
        "auto",
        description="How many of each rank's layers keep their frozen weights [in host memory](offloading.md): `none`, "
        "`all` or a count. If any do, so do the embedding and the LM head. `auto` offloads as few as needed",
    )
    micro_batch_tokens: Literal["auto"] | Count = Field(
        "auto", description="The most tokens in one micro-batch. A longer sequence gets a micro-batch of its own"
    )
    recompute: Recompute = Field(
        "auto",
        description="Gradient checkpointing: how many layers recompute their activations in the backward pass. `none`, "
        "`all`, a count, or `offload` (all, with their inputs in host memory as far as `host_memory` allows)",
    )
    kernels: Literal["auto", "triton", "torch"] = Field(
        "auto",
        description="Triton kernels or plain PyTorch. `auto` uses Triton on a GPU, except for kernels that are slow on "
        "an old GPU or fail their self-test",
    )

    # Those of the checkpoint that is resumed. With other versions, the same module names may have meant other ones.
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

    @property
    def resumed_parameters(self) -> ParameterTargets | None:
        return self._resumed_parameters

    def resuming(self: M, parameters: ParameterTargets | None) -> M:
        resumed = self.model_copy()
        resumed._resumed_parameters = parameters
        return resumed


class OptimizerSettings(Settings):
    optimizer: Literal["adamw", "adamw_8bit", "sgd"] = Field("adamw", description="`sgd` has no momentum")
    learning_rate: Amount = Field(
        2e-4, description="The peak learning rate. `orpo`, `simpo`, `kto` and `grpo` have their own defaults"
    )
    embedding_learning_rate: Amount | None = Field(
        None, description="The learning rate of trained embedding rows. By default, `learning_rate`"
    )
    loraplus_lr_ratio: Annotated[Amount, Field(gt=0)] | None = Field(
        None, description="LoRA+: the B matrices learn at this multiple of `learning_rate`"
    )
    loraplus_lr_embedding: Amount = Field(1e-6, description="LoRA+: the learning rate of an adapter on the embedding")
    adam_beta1: Rate = Field(0.9, description="AdamW's beta1")
    adam_beta2: Rate = Field(0.999, description="AdamW's beta2")
    adam_epsilon: Annotated[Amount, Field(ge=1e-30)] = Field(1e-8, description="AdamW's epsilon")
    lr_scheduler: Schedule = Field(
        "linear", description="As in transformers, except that `constant` also applies `warmup_steps`"
    )
    warmup_steps: Annotated[Amount, Field(le=MOST_COUNT)] = Field(
        0, description="A number of steps, or a fraction below 1 of all steps"
    )
    weight_decay: Amount = Field(0.0, description="Decoupled weight decay")
    max_grad_norm: Amount = Field(1.0, description="Clip the gradient to this norm; 0 is off")


@dataclass(frozen=True)
class DeferredValues:
    """Parts of another tool's config that can only be applied once the ranks, the data or the tokenizer are known."""

    batch_is_per_rank: bool = False
    batch_is_packed: bool = False  # it counts packed sequences of max_length tokens, not rows
    ranks_per_batch: int = 1  # ranks that share one per-device batch, as under context parallelism
    answers_per_prompt: int = 1  # other tools' GRPO batch counts answers, while ours counts prompts
    share_of_epoch: dict[str, float] = field(default_factory=dict)  # for eval_steps and save_steps
    share_of_run: dict[str, float] = field(default_factory=dict)
    skips_missing_targets: bool = False  # as PEFT does
    bos_token: str | None = None
    has_default_warmup: bool = False  # Axolotl's default, which depends on the number of steps
    defaults: frozenset[str] = frozenset()  # keys that hold the other tool's default, and so count as unset


class WrittenConfig(NamedTuple):
    """A config before other tools' keys in it are translated."""

    values: Mapping[str, Any]
    places: Mapping[str, str]
    folder: Path


class RunSettings(OptimizerSettings, ModelSettings):
    """`Config` with `data` optional, since a run can be planned without it."""

    data: Sources | None = None
    eval_data: Sources | None = Field(None, description="The validation set, in any form that `data` takes")
    val_size: Amount = Field(
        0,
        description="Rows of `data` to use as the validation set: a count, or a fraction below 1. With `shuffle: "
        "false`, the last rows",
    )
    columns: ColumnMap = Field(
        (), description="Maps lorafleet's column, key and role names to yours, such as `instruction=title,output=body`"
    )
    system_prompt: str | None = Field(
        None, description="The system message of every conversation that has none of its own. Saved with the adapter"
    )
    prompt_format: Format | None = Field(
        None,
        description="Builds the user message [from your columns](data.md#prompt-formats), such as `Classify: {subject} "
        "{body}`. Saved with the adapter",
    )
    answer_format: Format | None = Field(
        None, description="Builds the answer from your columns, such as `{label}`. Saved with the adapter"
    )
    encoding: Encoding | None = Field(
        None,
        description="The encoding of text data files that are not UTF-8 and have no byte-order mark, such as `cp1252`",
    )
    long_rows: Literal["cut", "drop", "refuse"] = Field(
        "cut",
        description="What to do with a row that is longer than `max_length`: truncate it, drop it, or stop with an "
        "error",
    )
    drop_duplicates: bool = Field(
        False,
        description="Keep only the first of rows with identical tokens, and drop training rows that are in the "
        "validation set",
    )
    max_rows: Count | None = Field(None, description="Read only this many rows of each source")
    cache_dir: Location | None = Field(
        None, description="Where tokenized rows are cached. By default, ~/.cache/lorafleet"
    )
    output_dir: Location = Field(
        "outputs/run", description="Where the run is written. It must not hold a different run, adapter or model"
    )
    objective: Literal["auto", "sft", "pretrain", "dpo", "orpo", "simpo", "kto", "grpo"] = Field(
        "auto",
        description="`sft` trains on the answers (of a pair, the chosen one), and `pretrain` on every token. The "
        "others learn from [preferences](preferences.md) or [rewards](grpo.md). `auto` is `grpo` if `reward` is set, "
        "`dpo` for preference pairs, and otherwise `sft`",
    )
    dpo_beta: Annotated[Amount, Field(gt=0)] = Field(
        0.1, description="DPO's beta. Higher values keep the model closer to the reference"
    )
    dpo_reference: Literal["start", "base"] = Field(
        "start",
        description="DPO's reference model: the model at the start of the run, or the base model without "
        "`init_adapter`",
    )
    orpo_beta: Annotated[Amount, Field(gt=0)] = Field(0.1, description="The weight of ORPO's odds ratio")
    simpo_beta: Annotated[Amount, Field(gt=0)] = Field(
        2.0, description="SimPO's beta, which scales the mean log-probabilities"
    )
    simpo_gamma: Amount = Field(0.5, description="SimPO's target margin")
    simpo_sft_weight: Amount = Field(
        0.0, description="Adds this much of the chosen answers' cross-entropy to SimPO's loss, as CPO-SimPO does"
    )
    kto_beta: Annotated[Amount, Field(gt=0)] = Field(
        0.1, description="KTO's beta. Higher values keep the model closer to the reference"
    )
    kto_desirable_weight: Amount = Field(1.0, description="The weight of KTO's good answers")
    kto_undesirable_weight: Amount = Field(1.0, description="The weight of KTO's bad answers")
    reward: Rewards = Field((), description="GRPO's reward functions, each FILE.py:FUNCTION or `exact_match`")
    reward_weights: Weights = Field((), description="One weight per reward function. By default, 1 each")
    num_generations: Annotated[Count, Field(ge=2, le=1 << 16)] = Field(
        8, description="How many answers GRPO samples for each prompt"
    )
    max_new_tokens: Count = Field(
        512, description="The most tokens in a GRPO answer. Prompt and answer together must fit `max_length`"
    )
    temperature: Annotated[Amount, Field(ge=1e-3, le=1e3)] = Field(
        1.0, description="GRPO's sampling temperature. It also applies to the log-probabilities in the loss"
    )
    top_p: Annotated[Amount, Field(gt=0, le=1)] = Field(1.0, description="GRPO's nucleus sampling threshold")
    grpo_loss: Literal["dapo", "grpo", "dr_grpo"] = Field(
        "dapo",
        description="How token losses are averaged, as TRL's `loss_type`: over all tokens; per answer and then over "
        "answers; or with `max_new_tokens` as each answer's length",
    )
    grpo_beta: Amount = Field(0.0, description="The weight of GRPO's KL penalty against the starting model")
    grpo_epsilon: Amount = Field(0.2, description="GRPO clips probability ratios to 1 plus or minus this value")
    grpo_epsilon_high: Amount | None = Field(
        None, description="A separate upper clipping range. By default, `grpo_epsilon`"
    )
    importance_sampling_level: Literal["token", "sequence"] = Field(
        "token", description="Whether GRPO computes one probability ratio per token, or one per answer as in GSPO"
    )
    scale_rewards: Literal["group", "batch", "none"] = Field(
        "group",
        description="Divide GRPO's advantages by the standard deviation of the prompt's rewards, by that of the "
        "batch's rewards, or by nothing",
    )
    mask_truncated_completions: bool = Field(
        False, description="GRPO does not train on answers that are cut off at `max_new_tokens`"
    )
    num_iterations: Count = Field(1, description="How many optimizer steps GRPO takes on each batch of samples")
    train_on_inputs: bool = Field(False, description="Train on the prompts too")
    chat_template: Location | None = Field(
        None,
        description="Replaces the model's chat template: a Jinja template, a file with one, `alpaca`, `chatml` or "
        "`human_assistant`",
    )
    chat_template_kwargs: Variables | None = Field(
        None, description="Passed to the template, such as `enable_thinking=false`. Saved with the adapter"
    )
    eos_token: Location | None = Field(None, description="Replaces the tokenizer's EOS token")
    shuffle: bool = Field(True, description="Shuffle the rows in each epoch. With false, they are read in file order")
    global_batch_size: Count = Field(
        16,
        description="Rows per optimizer step, over all GPUs. Gradient accumulation is automatic. The last step of an "
        "epoch may have fewer rows",
    )
    epochs: Annotated[Amount, Field(gt=0, le=MOST_COUNT)] = Field(
        1, description="Passes over the data; may be a fraction"
    )
    max_steps: Count | None = Field(None, description="Train exactly this many steps, overriding `epochs`")
    eval_steps: Count | None = Field(
        None,
        description="Evaluate every N steps, in addition to before step 1 and at the end. With `keep_best` or "
        "`early_stopping_patience`, the default is one epoch or a tenth of the run, whichever is shorter",
    )
    keep_best: bool = Field(
        False,
        description="Use [the checkpoint with the best validation "
        "score](checkpoints.md#best-checkpoint-and-early-stopping) as the final adapter",
    )
    early_stopping_patience: Annotated[int, Field(ge=0, le=MOST_COUNT)] = Field(
        0, description="Stop after this many evaluations in a row without a better validation score; 0 is off"
    )
    save_steps: Count | None = Field(None, description="Save a checkpoint every N steps. By default, every ten minutes")
    save_total_limit: Count | None = Field(
        None,
        description="How many checkpoints to keep, in addition to the best. By default, all if `save_steps` is set, "
        "otherwise 2",
    )
    resume: Resume = Field(
        "auto",
        description="`auto` resumes from the newest complete checkpoint in `output_dir`. `false` makes an existing "
        "checkpoint an error. A path names a checkpoint, or a folder of checkpoints, to resume from",
    )
    report_rows: Annotated[int, Field(ge=0, le=1000)] = Field(
        0,
        description="How many training rows, sample answers and highest-loss validation rows to show in report.html",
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
    def deferred(self) -> DeferredValues:
        """It is no field, so that it is neither a config key nor part of a dump."""
        return self._deferred

    def with_deferred(self: "RunSettingsT", values: DeferredValues) -> "RunSettingsT":
        copy = self.model_copy()
        copy._deferred = values
        return copy

    @property
    def keys_set_by_user(self) -> set[str]:
        """Without those that only hold another tool's default."""
        return self.model_fields_set - self._deferred.defaults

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
        description="The training data: files, folders, globs, Hub datasets as OWNER/NAME[:SUBSET]:SPLIT, or files in "
        "a Hub dataset as hf://datasets/OWNER/NAME/PATH"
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
    # After other problems, a missing key is not reported: a refused key may have been meant to set it.
    reports_missing = not problems
    try:
        settings = schema.model_validate(known)
    except ValidationError as error:
        by_key: dict[str, list[Any]] = {}
        for details in error.errors():
            by_key.setdefault(str(details["loc"][0]), []).append(details)
        for key, value in known.items():
            if key in by_key:
                problems.add(bad_value(places.get(key, key), value, by_key.pop(key)))
        for key in by_key if reports_missing else ():
            problems.add(_missing_key(schema, key))
    problems.raise_any()
    return settings


def check_value(key: str, value: Any, place: str | None = None) -> Any:
    """One key's value as the schema reads it, or the key's default for None. Raises InputError if it is invalid."""
    # `model` is required, and an empty lora_target_modules is valid only beside lora_target_parameters.
    others = {"model": "-", "lora_target_parameters": "-"}
    return getattr(check(RunSettings, others | {key: value}, {key: place or key}), key)


def _missing_key(schema: type[Settings], key: str) -> InputError:
    where = " or put it in the config" if issubclass(schema, ModelSettings) else ""
    return InputError(f"{key} is not set. Pass --{key}{where}: {schema.model_fields[key].description}.")
