"""What the installed PEFT makes of adapters from before transformers 5, when each expert was three linear modules.

For some architectures it takes those modules' names to mean the stacked parameters, with twice the rank and alpha
where two of them are fused. Which architectures and names those are changes between its versions, so it is asked.
"""

import copy
from typing import Any

from engine.weights.skeleton import build_skeleton


def convert_config(peft_config: Any, model_config: Any) -> Any:
    """A copy of a LoraConfig, as PEFT applies it to this model. Raises ValueError where PEFT does."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers  # slow to import

    converted = copy.deepcopy(peft_config)
    convert_peft_config_for_transformers(converted, build_skeleton(model_config), conversions=None)
    return converted
