"""A run's rows: its training set, and its validation set, which the code calls `held_out`."""

import logging
import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from engine.config.other_tools.defaults import axolotl_warmup
from engine.config.schema import DeferredValues, RunSettings, RunSettingsT
from engine.config.values import MOST_COUNT
from engine.data.duplicates import without_held_out
from engine.data.packing import rows_of
from engine.data.reading.folders import EVALUATION
from engine.data.rows import NamedSources, fit_tokenizer, read_rows, save_template, sources_of
from engine.data.token_file import Rows
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.objectives.registry import choose_objective
from engine.parallel.modes.registry import requested_stages

log = logging.getLogger(__name__)

# A share of an epoch or of the run that is above this, or infinite, means "never" just as well.
_LARGEST_SHARE = 1e9


@dataclass(frozen=True)
class Dataset:
    train: Rows
    held_out: Rows
    # The chat template that made the tokens. The tokenizer is left with the one that a server needs, which may differ.
    template: Any
    unsplit: Rows | None = None  # if val_size divides them into the two

    @classmethod
    def read(cls, config: RunSettings, definition: ModelDefinition) -> "Dataset":
        """Read, tokenize and check the rows, or take their tokens from the cache."""
        if config.eval_data and config.val_size:
            raise InputError("eval_data and val_size are both set. Keep one of them.")
        tokenizer = definition.tokenizer
        fit_tokenizer(tokenizer, config)
        template = tokenizer.chat_template
        sources = sources_of(config.data or ())
        rows = read_rows(sources, config, tokenizer, definition.max_length)
        held_out = rows[:0]
        if config.eval_data:
            held_out_sources = sources_of(config.eval_data, EVALUATION)
            held_out = read_rows(held_out_sources, config, tokenizer, definition.max_length)
            if config.drop_duplicates:
                rows = without_held_out(rows, held_out)
            else:
                _check_not_trained_on(held_out_sources, held_out, sources, rows)
        save_template(tokenizer, config, [rows, held_out])
        _check_token_ids([rows, held_out], definition.spec.vocab)
        has_pairs = bool(rows.is_pair.any() or held_out.is_pair.any())
        choose_objective(config, has_pairs).check_rows([rows, held_out])
        return cls(rows, held_out, template, None if held_out else rows).split_for(config)

    def split_for(self, config: RunSettings) -> "Dataset":
        """The seed chooses the rows that val_size holds out."""
        if self.unsplit is None:
            return self
        train, held_out = _split_off_val_size(self.unsplit, config)
        return replace(self, train=train, held_out=held_out)

    @property
    def has_pairs(self) -> bool:
        """Either all rows are preference pairs, or none is."""
        return bool(self.train.is_pair[0])

    def steps(self, config: RunSettings) -> int:
        steps = config.max_steps or _share_of(self.steps_per_epoch(config), config.epochs)
        if steps > MOST_COUNT:
            raise InputError(f"epochs: that makes {steps:,} steps, over the limit of {MOST_COUNT:,}. Lower it.")
        return steps

    def resolve_deferred(self, config: RunSettingsT, definition: ModelDefinition, ranks: int) -> RunSettingsT:
        """Work out what another tool's config gives per device, in packed sequences, or as a share of the steps."""
        deferred = config.deferred
        batch_size = batch_size_on(ranks, config)
        if deferred.batch_is_packed:
            mean_length = self.train.of_rows("length").mean()
            batch_size = max(round(batch_size * definition.max_length / mean_length), 1)
        if deferred.batch_is_per_rank:
            log.info("global_batch_size is %d. Set that key to get the same run on any number of ranks.", batch_size)
        config = config.model_copy(update={"global_batch_size": batch_size})

        step_counts = {}
        for key, share in deferred.share_of_epoch.items():
            step_counts[key] = _share_of(self.steps_per_epoch(config), min(share, _LARGEST_SHARE))
        total_steps = self.steps(config)
        for key, share in deferred.share_of_run.items():
            step_counts[key] = _share_of(total_steps, min(share, _LARGEST_SHARE))
        config = config.model_copy(update=step_counts)

        if deferred.has_default_warmup:
            config = config.model_copy(update={"warmup_steps": axolotl_warmup(self.steps(config))})
        return config.with_deferred(DeferredValues())

    def steps_per_epoch(self, config: RunSettings) -> int:
        return math.ceil(len(self.train) / config.global_batch_size) * config.num_iterations


def batch_size_on(ranks: int, config: RunSettings) -> int:
    """The global batch size, also if another tool's config gives it per device.

    The stages of a pipeline that the user asks for count as one device. A pipeline that the planner chooses does not
    change the batch.
    """
    deferred = config.deferred
    if not deferred.batch_is_per_rank:
        return config.global_batch_size
    ranks_per_device = (requested_stages(config, ranks) or 1) * deferred.ranks_per_batch
    devices = max(ranks // ranks_per_device, 1)
    return max(config.global_batch_size * devices // deferred.answers_per_prompt, 1)


def _share_of(count: int, fraction: float) -> int:
    """Rounded up, but not by floating-point error: 1.1 times 10 is 11."""
    return math.ceil(Fraction(str(fraction)) * count)


def _split_off_val_size(rows: Rows, config: RunSettings) -> tuple[Rows, Rows]:
    """The rows to train on and those to hold out, each in the order of the source."""
    count = int(config.val_size) if config.val_size >= 1 else _share_of(len(rows), config.val_size)
    if count >= len(rows):
        raise InputError(f"val_size: holding out {count} of {len(rows)} rows leaves none to train on. Lower it.")
    order = np.random.default_rng(config.seed).permutation(len(rows)) if config.shuffle else np.arange(len(rows))
    train_indices, held_out_indices = np.split(order, [len(rows) - count])
    return rows[np.sort(train_indices)], rows[np.sort(held_out_indices)]


def _check_not_trained_on(
    held_out_sources: NamedSources, held_out: Rows, train_sources: NamedSources, train: Rows
) -> None:
    """A loss on rows that are trained on would pass for the model's loss on new ones."""
    train_digests = {source.digest for _, sources in train_sources for source in sources}
    shared = [source.name for _, sources in held_out_sources for source in sources if source.digest in train_digests]
    is_trained_on = np.isin(held_out.of_rows("digest"), train.of_rows("digest"))
    if shared or is_trained_on.all():
        name = shared[0] if shared else held_out_sources[0][0]
        raise InputError(
            f"eval_data: {name} is also trained on, so it cannot serve as a validation set. "
            "Give different rows, or hold some out with val_size in place of eval_data."
        )
    if is_trained_on.any():
        log.warning("eval_data: %d of its %d rows are in data too.", is_trained_on.sum(), len(held_out))


def _check_token_ids(splits: list[Rows], vocab: int) -> None:
    for rows in splits:
        for group in rows[rows.of_rows("largest", np.maximum) >= vocab]:
            for row in rows_of(group):
                row.check_vocabulary(vocab)
