"""The settings of the commands that take a run's result."""

from typing import Literal

from pydantic import Field

from engine.config.schema import Settings
from engine.config.values import Amount, Count, Location, Seed


class ResultSettings(Settings):
    model: Location | None = Field(None, description="The base, if it is not where adapter_config.json says")
    quantize: Literal["auto", "none", "nf4", "int8", "fp8"] = Field(
        "auto", description="How the base is quantized. auto is as it was in training"
    )


class MergeSettings(ResultSettings):
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="The merged model's precision. auto is the base's"
    )


class GenerateSettings(ResultSettings):
    prompt: str = Field(description="What the user says")
    system: str | None = Field(None, description="A system message")
    raw: bool = Field(False, description="Continue the prompt as plain text, without the chat template")
    max_new_tokens: Count = Field(256, description="The longest answer")
    temperature: Amount = Field(0, description="0 always takes the likeliest token")
    seed: Seed = Field(0, description="Seeds the sampling")
