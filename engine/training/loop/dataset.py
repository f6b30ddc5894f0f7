"""A run's rows: those that it trains on, those that it holds out, and what they ask of the planner."""

import logging
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from engine.config.other_tools.defaults import axolotl_warmup
from engine.config.schema import DeferredValues, RunSettings
from engine.config.values import MOST_COUNT
from engine.data.packing import rows_of
from engine.data.reading.folders import EVALUATION
from engine.data.rows import Named, fit_tokenizer, read_rows, save_template, sources_of
from engine.data.token_file import Rows
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.planner.workload import Workload

log = logging.getLogger(__name__)

R = TypeVar("R", bound=RunSettings)


@dataclass(frozen=True)
class Dataset:
    train: Rows
    held_out: Rows
    template: Any  # that made the tokens. The tokenizer is left with the one that a server needs

    @classmethod
    def read(cls, config: RunSettings, definition: ModelDefinition) -> "Dataset":
        if config.eval_data and config.val_size:
            raise InputError("eval_data and val_size are both set. Keep one of them.")
        fit_tokenizer(definition.tokenizer, config)
        tokenizer = definition.tokenizer
        template = tokenizer.chat_template
        sources = sources_of(config.data or ())
        rows = read_rows(sources, config, tokenizer, definition.max_length)
        held_out = rows[:0]
        if config.eval_data:
            held_out_sources = sources_of(config.eval_data, EVALUATION)
            held_out = read_rows(held_out_sources, config, tokenizer, definition.max_length)
            _check_held_out(sources, held_out_sources, rows, held_out)
        save_template(tokenizer, config, [rows, held_out])
        _check(config, [rows, held_out], definition.spec.vocab)
        if held_out:
            return cls(rows, held_out, template)
        count = int(config.val_size) if config.val_size >= 1 else _share_of(len(rows), config.val_size)
        if count >= len(rows):
            raise InputError(f"val_size: holding out {count} of {len(rows)} rows leaves none to train on. Lower it.")
        order = np.random.default_rng(config.seed).permutation(len(rows)) if config.shuffle else np.arange(len(rows))
        trained, held = np.split(order, [len(rows) - count])
        return cls(rows[np.sort(trained)], rows[np.sort(held)], template)

    @property
    def has_pairs(self) -> bool:
        return bool(self.train.is_pair[0])

    def steps(self, config: RunSettings) -> int:
        steps = config.max_steps or _share_of(self._steps_an_epoch(config), config.epochs)
        if steps > MOST_COUNT:
            raise InputError(f"epochs: that makes {steps:,} steps, over the limit of {MOST_COUNT:,}. Lower it.")
        return steps

    def settle(self, config: R, definition: ModelDefinition, ranks: int) -> R:
        """Work out what another tool's config gives per device, in packed sequences or per epoch."""
        deferred, size = config._deferred, batch_size_on(ranks, config)
        if deferred.batch_is_packed:
            size = max(round(size * definition.max_length / self.train.of_rows("length").mean()), 1)
        if deferred.batch_is_per_rank:
            log.info("global_batch_size comes to %d. Set that key to get the same run on any number of ranks.", size)
        config = config.model_copy(update={"global_batch_size": size})
        spans = [(deferred.share_of_epoch, self._steps_an_epoch(config)), (deferred.share_of_run, self.steps(config))]
        config = config.model_copy(
            update={key: _share_of(steps, min(share, 1e9)) for shares, steps in spans for key, share in shares.items()}
        )
        if deferred.has_default_warmup:
            config = config.model_copy(update={"warmup_steps": axolotl_warmup(self.steps(config))})
        config._deferred = DeferredValues()
        return config

    def workload(self, config: RunSettings, definition: ModelDefinition) -> Workload:
        parts = (self.train, self.held_out)
        if not self.has_pairs:
            # Each piece of a conversation is packed as a row of its own.
            lengths = np.concatenate([rows.of_examples("length") for rows in parts])
            most = np.sort(self.train.sizes)[::-1][: config.global_batch_size].sum()
            return Workload.of(lengths.tolist(), int(most))
        if definition.spec.pads_rows:
            lengths = 2 * np.concatenate([rows.of_rows("length", np.maximum) for rows in parts])
        else:
            lengths = np.concatenate([rows.of_rows("length") for rows in parts])
        return Workload.of(lengths.tolist(), min(config.global_batch_size, len(self.train)), group=2)

    def _steps_an_epoch(self, config: RunSettings) -> int:
        return math.ceil(len(self.train) / config.global_batch_size)


def batch_size_on(ranks: int, config: RunSettings) -> int:
    """A pipeline that the planner chooses leaves the batch as it is; one that the user asks for is one replica."""
    if not config._deferred.batch_is_per_rank:
        return config.global_batch_size
    stages = (
        config.pipeline_stages if config.pipeline_stages != "auto" else ranks if config.parallel == "pipeline" else 1
    )
    return config.global_batch_size * max(ranks // stages, 1)


def _share_of(count: int, fraction: float) -> int:
    """Rounded up, but not by floating-point error: 1.1 times 10 is 11."""
    return math.ceil(Fraction(str(fraction)) * count)


def _check_held_out(trained: Named, held: Named, rows: Rows, held_out: Rows) -> None:
    """A loss on rows that are trained on would pass for the model's loss on new ones."""
    digests = {source.digest for _, sources in trained for source in sources}
    is_trained = np.isin(held_out.of_rows("digest"), rows.of_rows("digest"))
    shared = [source.name for _, sources in held for source in sources if source.digest in digests]
    if shared or is_trained.all():
        raise InputError(
            f"eval_data: {shared[0] if shared else held[0][0]} is also trained on, so the held-out loss would be the "
            "training loss. Give other rows, or hold some out with val_size in place of eval_data."
        )
    if is_trained.any():
        log.warning("eval_data: %d of its %d rows are in data too.", is_trained.sum(), len(held_out))


def _check(config: RunSettings, parts: list[Rows], vocab: int) -> None:
    for rows in parts:
        for group in rows[rows.of_rows("largest", np.maximum) >= vocab]:
            for row in rows_of(group):
                row.check_vocabulary(vocab)
    pair = next((rows_of(group)[0] for rows in parts for group in rows[rows.is_pair][:1]), None)
    single = next((rows_of(group)[0] for rows in parts for group in rows[~rows.is_pair][:1]), None)
    if single is not None and (pair is not None or config.objective == "dpo"):
        why = "objective is dpo" if pair is None else f"{pair.place} is a preference pair"
        raise InputError(
            f"{single.place}: it has no chosen and rejected, but {why}. Give pairs only, or set objective: sft."
        )
    if pair is not None and config.train_on_inputs:
        raise InputError("train_on_inputs: DPO compares only the answers. Leave it out, or set objective: sft.")
