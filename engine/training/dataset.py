"""A run's rows: those that it trains on, those that it holds out, and what they ask of the planner."""

import logging
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np

from engine.config.schema import RunSettings, Unsettled
from engine.data.packing import rows_of
from engine.data.rows import fit_tokenizer, read_rows
from engine.data.sources import EVALUATION
from engine.data.store import Rows
from engine.errors import InputError
from engine.model.blueprint import Blueprint
from engine.model.generic_spec import GenericSpec
from engine.planner.workload import Workload

log = logging.getLogger(__name__)

R = TypeVar("R", bound=RunSettings)


@dataclass(frozen=True)
class Dataset:
    train: Rows
    held_out: Rows

    @classmethod
    def read(cls, config: RunSettings, blueprint: Blueprint) -> "Dataset":
        if config.eval_data and config.val_size:
            raise InputError("eval_data and val_size are both set. Keep one of them.")
        fit_tokenizer(blueprint.tokenizer, config)
        common = (config, blueprint.tokenizer, blueprint.max_length)
        rows = read_rows(config.data or (), *common)
        held_out = read_rows(config.eval_data, *common, EVALUATION) if config.eval_data else rows[:0]
        _check(config, [rows, held_out], blueprint.spec.vocab)
        if held_out:
            return cls(rows, held_out)
        count = int(config.val_size) if config.val_size >= 1 else _share_of(len(rows), config.val_size)
        if count >= len(rows):
            raise InputError(f"val_size: holding out {count} of {len(rows)} rows leaves none to train on. Lower it.")
        order = np.random.default_rng(config.seed).permutation(len(rows)) if config.shuffle else np.arange(len(rows))
        return cls(*(rows[np.sort(part)] for part in np.split(order, [len(rows) - count])))

    @property
    def has_pairs(self) -> bool:
        return bool(self.train.is_pair[0])

    def steps(self, config: RunSettings) -> int:
        return config.max_steps or _share_of(self._steps_an_epoch(config), config.epochs)

    def settle(self, config: R, blueprint: Blueprint, ranks: int) -> R:
        """Work out what another tool's config gives per device, in packed sequences or per epoch."""
        unsettled, size = config._unsettled, batch_size_on(ranks, config)
        if unsettled.batch_is_packed:
            size = max(round(size * blueprint.max_length / self.train.column("length").sum(1).mean()), 1)
        if unsettled.batch_is_per_rank:
            log.info("global_batch_size comes to %d. Set that key to get the same run on any number of ranks.", size)
        config = config.model_copy(update={"global_batch_size": size})
        spans = [(unsettled.share_of_epoch, self._steps_an_epoch(config)), (unsettled.share_of_run, self.steps(config))]
        config = config.model_copy(
            update={key: _share_of(steps, min(share, 1e9)) for shares, steps in spans for key, share in shares.items()}
        )
        config._unsettled = Unsettled()
        return config

    def workload(self, config: RunSettings, blueprint: Blueprint) -> Workload:
        size, sides = (
            1 + self.has_pairs,
            np.concatenate([rows.column("length") for rows in (self.train, self.held_out)]),
        )
        lengths = size * sides.max(1) if isinstance(blueprint.spec, GenericSpec) else sides.sum(1)
        return Workload.of(lengths.tolist(), min(config.global_batch_size, len(self.train)), size)

    def _steps_an_epoch(self, config: RunSettings) -> int:
        return math.ceil(len(self.train) / config.global_batch_size)


def batch_size_on(ranks: int, config: RunSettings) -> int:
    """A pipeline that the planner chooses leaves the batch as it is; one that the user asks for is one replica."""
    if not config._unsettled.batch_is_per_rank:
        return config.global_batch_size
    stages = (
        config.pipeline_stages if config.pipeline_stages != "auto" else ranks if config.parallel == "pipeline" else 1
    )
    return config.global_batch_size * max(ranks // stages, 1)


def _share_of(count: int, fraction: float) -> int:
    """Rounded up, but not by floating-point error: 1.1 times 10 is 11."""
    return math.ceil(Fraction(str(fraction)) * count)


def _check(config: RunSettings, parts: list[Rows], vocab: int) -> None:
    for rows in parts:
        for group in rows[rows.column("largest").max(1) >= vocab]:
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
