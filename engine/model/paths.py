"""The choice between the fused path and the generic one."""

from typing import Any

from engine.families.family import NotFusable
from engine.model.fused.spec import fused_spec
from engine.model.generic.spec import generic_spec
from engine.model.spec import DecoderSpec


def spec_of(config: Any, name: str) -> DecoderSpec:
    try:
        return fused_spec(config)
    except NotFusable as error:
        reason = str(error)
    return generic_spec(config, name, reason)
