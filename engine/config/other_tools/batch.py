"""Translating a batch for each device into global_batch_size, as far as that can be done without ranks and data."""

from engine.config.other_tools.draft import LLAMA_FACTORY, ConfigDraft, as_number
from engine.config.other_tools.keys import COMPUTED
from engine.config.other_tools.objective import objective_of
from engine.config.schema import Config, DeferredValues

_SIZE_KEYS = ("per_device_train_batch_size", "micro_batch_size")
_STEPS_KEY = "gradient_accumulation_steps"


def translate_batch(draft: ConfigDraft) -> DeferredValues:
    ranks_per_batch = _translate_shared_rows(draft)
    is_packed = _translate_packing(draft)
    if not _translate_size(draft):
        return DeferredValues()
    answers_per_prompt = 1
    if objective_of(draft) == "grpo":
        answers = as_number(draft.ours.get("num_generations")) or Config.model_fields["num_generations"].default
        answers_per_prompt = max(int(answers), 1)
        draft.notes["global_batch_size"] += f" / {answers_per_prompt} answers per prompt"
        is_packed = False
    return DeferredValues(
        batch_is_per_rank=True,
        batch_is_packed=is_packed,
        ranks_per_batch=ranks_per_batch,
        answers_per_prompt=answers_per_prompt,
    )


def _translate_shared_rows(draft: ConfigDraft) -> int:
    """Returns how many ranks the other tool would give the same rows."""
    context_size = 1
    for key in (*COMPUTED["context_parallel"].split(), "context_parallel.size"):
        if size := draft.take_count(key):
            draft.set("context_parallel", size, key)
            context_size = size
    tensor_size = draft.take_count(key := "tensor_parallel_size")
    if tensor_size:
        draft.notes[key] = f"{key} -> {tensor_size} ranks count as one for the batch; the planner splits the model"
    return context_size * (tensor_size or 1)


def _translate_packing(draft: ConfigDraft) -> bool:
    """Returns whether the batch size counts packed sequences, and not rows."""
    by_default = draft.tool == LLAMA_FACTORY and objective_of(draft) == "pretrain" and "packing" not in draft.foreign
    switches = [key for key in ("sample_packing", "packing", "neat_packing") if draft.is_on(key)]
    for key in switches:
        draft.notes[key] = f"{key} -> the batch size counts packed sequences of max_length tokens"
    return bool(switches) or by_default


def _translate_size(draft: ConfigDraft) -> bool:
    """Returns whether global_batch_size is still to be multiplied by the ranks."""
    # Flags come last, since they win.
    present = sorted(draft.present(*_SIZE_KEYS, _STEPS_KEY), key=draft.is_flag)
    if not present:
        return False
    factors = {key: draft.take_count(key) or 1 for key in present}
    whole_key = draft.origins.get("global_batch_size")
    if whole_key and not draft.overrides(present[-1], whole_key):
        for key in factors:
            draft.ignore(key, f"{whole_key} sets the whole batch, and the planner chooses the micro-batches")
        return False
    sizes = [key for key in present if key in _SIZE_KEYS]
    if not sizes:
        draft.refuse(_STEPS_KEY, "no batch size per device is set for it to multiply. Set global_batch_size instead")
        return False
    if factors[sizes[0]] != factors[sizes[-1]] and not draft.overrides(sizes[-1], sizes[0]):
        draft.refuse(sizes[-1], f"it differs from {sizes[0]}. Keep one")
    size = factors[sizes[-1]] * factors.get(_STEPS_KEY, 1)
    draft.replace("global_batch_size", size, sizes[-1])
    draft.notes["global_batch_size"] = f"{' x '.join(present)} -> global_batch_size: {size} x the data-parallel ranks"
    # A generation batch that divides the step's is sampled from the current weights, as all of ours are.
    for key in draft.present("trl.generation_batch_size", "generation_batch_size"):
        if (sampled := as_number(draft.foreign[key])) and size % sampled == 0:
            draft.ignore(key, "each step samples its own answers")
    return True
