"""From a model's definition to the decoder that one rank runs."""

from engine.model.decoder import Decoder, DecoderPlacement
from engine.model.definition import ModelDefinition
from engine.model.fused.decoder import FusedDecoder
from engine.model.fused.spec import FusedSpec
from engine.model.generic.decoder import GenericDecoder


def build_decoder(definition: ModelDefinition, placement: DecoderPlacement) -> Decoder:
    decoder_class = FusedDecoder if isinstance(definition.spec, FusedSpec) else GenericDecoder
    return decoder_class(definition, placement)
