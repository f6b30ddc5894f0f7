"""The settings of the commands that take a run's result."""

from typing import Annotated, Literal

from pydantic import Field

from engine.config.formats import Format
from engine.config.schema import Settings
from engine.config.values import (
    Amount,
    ColumnMap,
    Count,
    Encoding,
    Location,
    Revision,
    Rewards,
    Seed,
    Sizes,
    Sources,
    Weights,
)


class ResultSettings(Settings):
    model: Location | None = Field(None, description="The base model, if it is not where adapter_config.json says")
    revision: Revision | None = Field(
        None, description="The base model's branch, tag or commit. Overrides the adapter's"
    )
    quantize: Literal["auto", "none", "nf4", "int8", "fp8"] = Field(
        "auto", description="How the base model is quantized. auto is as it was in training"
    )


class MergeSettings(ResultSettings):
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="The merged model's precision. auto is the base model's"
    )


class InferenceSettings(ResultSettings):
    data: Sources | None = None
    system: str | None = Field(None, description="Overrides the run's system_prompt. '' turns it off")
    prompt_format: Format | None = Field(None, description="Overrides the run's, for --data. '' turns it off")
    answer_format: Format | None = Field(None, description="Overrides the run's, for --data. '' turns it off")
    columns: ColumnMap = Field((), description="Overrides the run's, for --data")
    encoding: Encoding | None = Field(None, description="Overrides the run's, for --data")
    max_rows: Count | None = Field(None, description="Take only the first rows of --data")
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field("auto", description="auto follows the GPUs, as in training")
    parallel: Literal["auto", "ddp", "fsdp", "pipeline"] = Field(
        "auto", description="How GPUs share the work. auto is the fastest that fits"
    )
    gpu_memory: Literal["auto"] | Sizes = Field("auto", description="GiB that each GPU may use. auto is what is free")


class GenerateSettings(InferenceSettings):
    data: Sources | None = Field(None, description="Rows to answer, or a .txt file with a prompt per line")
    prompt: str | None = Field(None, description="What the user says. Without it or --data, a chat starts")
    base: bool = Field(False, description="Answer without the adapter")
    raw: bool = Field(False, description="Continue the prompt as plain text, without the chat template")
    max_new_tokens: Count = Field(256, description="The most tokens in an answer")
    temperature: Amount = Field(0, description="0 is greedy decoding")
    top_p: Annotated[Amount, Field(gt=0, le=1)] = Field(1, description="The nucleus sampling threshold")
    seed: Seed = Field(0, description="Seeds the sampling")


class EvalSettings(InferenceSettings):
    data: Sources | None = Field(None, description="The rows to evaluate on. By default, the run's validation set")
    reward: Rewards = Field((), description="Also score the answers with each FILE.py:FUNCTION, or exact_match")
    reward_weights: Weights = Field((), description="One weight per reward function. By default, 1 each")
    max_length: Annotated[Count, Field(ge=2)] | None = Field(None, description="Overrides the run's, for --data")
    max_new_tokens: Count | None = Field(
        None,
        description="The most tokens in an answer. By default, a GRPO run's value, or enough for the rows' answers",
    )
