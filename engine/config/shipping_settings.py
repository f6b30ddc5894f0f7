"""The settings of `export` and `publish`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from engine.config.result_settings import ResultSettings
from engine.config.schema import Settings
from engine.config.values import Location, Revision

# llama.cpp's own pages write them in capitals.
_GgufType = Annotated[
    Literal["f16", "bf16", "f32", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
]


class ExportSettings(ResultSettings):
    type: _GgufType = Field("f16", description="How the weights are stored. Types below q8_0 need llama-quantize")
    adapter_only: bool = Field(False, description="Write only the adapter, to be loaded beside a GGUF base model")
    base: bool = Field(False, description="Write only the base model, as in training, for use with `--adapter_only`")
    llama_cpp: Location | None = Field(
        None, description="A checkout of llama.cpp. By default, the folder llama.cpp in this Python environment"
    )


class PublishSettings(Settings):
    model: Location | None = Field(None, description="The base model's name on the Hub, if it was a folder in training")
    revision: Revision | None = Field(
        None, description="The base model's branch, tag or commit. Overrides the adapter's"
    )
    public: bool = Field(False, description="Let anyone see the repository")
