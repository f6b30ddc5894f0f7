"""Choosing the rows of the embedding and the LM head that train, and the values that they start from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.adapters.peft_reader import StoredAdapter
from engine.adapters.targets import short_name
from engine.adapters.vocabulary import ROWS_AT_A_TIME, Vocabulary
from engine.errors import InputError
from engine.weights.spec import ModelSpec


def choose_trained_rows(train_embeddings: str, base_rows: int, new: range, stored: StoredAdapter | None) -> Vocabulary:
    """`base_rows` is the size of the base's embedding, and `new` has the added tokens' ids."""
    trained_before = stored.trained_rows() if stored else []
    adapter_rows = stored.count_frozen_rows() if stored else 0
    existing_rows = max(base_rows, adapter_rows)
    size = max(existing_rows, max(new, default=0) + 1, max(trained_before, default=0) + 1)

    trained = set(trained_before)
    trained.update(id_ for id_ in new if id_ >= adapter_rows)
    # Rows between the checkpoint's last and the first added one exist nowhere else, so they train too.
    trained.update(range(existing_rows, size))

    if train_embeddings == "none" and trained:
        cause = "init_adapter has trained rows" if trained_before else "added tokens would all keep one embedding"
        raise InputError(f"train_embeddings: none, but {cause}. Use new or all.")
    if train_embeddings == "new" and not trained:
        raise InputError("train_embeddings: new, but add_tokens adds no token that is new. List some, or use all.")
    if train_embeddings == "all" or len(trained) == size:
        return Vocabulary(size, base_rows, new, range(size))
    return Vocabulary(size, base_rows, new, sorted(trained))


def check_rows_can_train(spec: ModelSpec, modules: Sequence[str]) -> None:
    """`modules` are those with an adapter."""
    for module in spec.embeddings:
        if module in modules:
            raise InputError(
                f"lora_target_modules: PEFT cannot store an adapter on {short_name(module)} together with trained "
                "rows. Take it out of the targets; train_embeddings: all trains the whole embedding and LM head."
            )
    if spec.head_bias:
        raise InputError(
            "add_tokens and train_embeddings: this model's head has a bias, which cannot grow or train. "
            f"Leave them out; lora_target_modules may name {spec.head}."
        )


def initial_rows(vocabulary: Vocabulary, stored: StoredAdapter | None, module: str, frozen: Tensor) -> Tensor:
    """The trained rows of the embedding or the LM head before any step, in fp32. `frozen` is that module's weight."""
    if stored is None:
        return vocabulary.initial_values(frozen, keep_below=0)
    # A weight that the adapter stores has rows for the adapter's added tokens already.
    values = vocabulary.initial_values(frozen, keep_below=len(frozen) if stored.frozen_weight_key(module) else 0)
    saved = stored.read_rows(module)
    if saved is not None:
        trained_ids = torch.tensor(vocabulary.trained, device="cpu")
        saved_ids = torch.tensor(stored.trained_rows(), device="cpu")
        places = torch.searchsorted(trained_ids, saved_ids)
        for some_places, rows in zip(places.split(ROWS_AT_A_TIME), saved.split(ROWS_AT_A_TIME), strict=True):
            values[some_places] = rows.float()
    return values
