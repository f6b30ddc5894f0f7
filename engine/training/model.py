"""The model as users see it: a few verbs that are the same in every mode. Every rank makes the same calls."""

import functools
import gc
import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.schema import ModelSettings
from engine.config.values import PathLike
from engine.data.example import Example
from engine.data.packing import Group, MicroBatch, rows_of, tokens_in
from engine.errors import InputError
from engine.hardware.cuda import limit_allocator
from engine.hardware.profile import DTYPES, GpuProfile, choose_dtype, dtype_name
from engine.kernels import select_kernels
from engine.layers.batch import place
from engine.layers.head import Objective
from engine.model import untrained
from engine.model.decoder import Decoder
from engine.model.definition import ModelDefinition
from engine.model.fused_decoder import BlockDecoder
from engine.model.generic.decoder import GenericDecoder
from engine.parallel.launch.accelerate import follow_accelerate
from engine.parallel.modes.choice import Mode, check_installed, start_mode
from engine.parallel.modes.ddp import Place
from engine.parallel.named_tensors import Piece, gather_named
from engine.parallel.ranks import Ranks, join
from engine.planner.remedies import check_hardware_keys
from engine.planner.report import describe
from engine.planner.search import Plan
from engine.planner.workload import Workload
from engine.reporting.model_card import write_model_card
from engine.runs import adapter
from engine.training.loss_scaler import LossScaler
from engine.training.recovery import Recovery
from engine.training.setup.cluster import Machine
from engine.training.setup.rank_checks import (
    check_same_model,
    check_same_weights,
    with_tested_kernels,
)
from engine.training.token_losses import CrossEntropy, CustomLoss, Logprobs, LossFunction
from engine.training.user_batch import by_group, checked_rows, in_pieces, refuse_pairs

log = logging.getLogger(__name__)

_SAMPLE = "Dear reader,\n\nIn 1873, the harbour froze over. Why? Nobody knows (yet).\n"


class Model:
    """Made by `load`. Names that docs/library.md does not list are the engine's own."""

    # Once the weights are loaded.
    plan: Plan
    mode: Mode
    recovery: Recovery

    def __init__(self, settings: ModelSettings, gpu: GpuProfile | None = None, ranks: Ranks | None = None) -> None:
        """Everything that can be checked without the weights."""
        self.ranks = ranks or join()
        self.settings = settings = self.ranks.on_each(lambda: follow_accelerate(settings))
        self.definition = self.ranks.per_node_first(
            lambda: ModelDefinition.from_settings(adapter.with_newest(settings))
        )
        check_same_model(self.ranks, settings, self.definition)
        self.tokenizer = self.definition.tokenizer
        self.device = self.ranks.device
        self.machine = Machine(self.ranks, gpu)
        check_hardware_keys(settings, self.definition.spec, self.machine.gpus)
        self.ranks.on_each(lambda: check_installed(settings.parallel))
        for note in self.definition.notes(settings):
            log.warning("%s", note)
        self._use_dtype(choose_dtype(settings.dtype, self.machine.gpus))
        self.batches_seen = 0
        self.has_no_gradient = True
        self.fingerprint = ""  # of the base's weights, once they are fetched
        self.unlearned: list[int] = []  # tokens that no batch may have

    def make_plan(self, workload: Workload, optimizer: str = "adamw") -> Plan:
        return self.machine.plan(self.machine.job(self.settings, self.definition, workload, optimizer))

    def fetch_weights(self) -> None:
        if not self.fingerprint:
            self.ranks.per_node_first(self.definition.source.fetch_weights)
            self.fingerprint = check_same_weights(self.ranks, self.definition)

    def load_weights(self, plan: Plan, sample: Sequence[Group] = (), tokens: Sequence[int] | None = None) -> "Model":
        """A new run gives the `tokens` that occur, as the rows of those that the base has never learned must train.

        If `dtype: auto` came to fp16 and the model overflows it on `sample`, it is loaded again in fp32.
        """
        self.fetch_weights()
        if tokens is not None:
            rows = self.ranks.on_first(lambda: untrained.rows_to_train(self.definition, self.settings, tokens))
            self.definition = self.definition.training_too(rows)
            if rows:
                plan = self.machine.plan(replace(plan.job, definition=self.definition))
        self._load(plan)
        if self.settings.dtype == "auto" and self.dtype == torch.float16 and self._overflows(sample):
            log.warning("The model's activations overflow fp16, and not every GPU has bf16. It trains in fp32.")
            self.mode.unload()
            del self.decoder, self.adapters, self.rows, self.mode, self.recovery
            gc.collect()
            self._use_dtype(torch.float32)
            self._load(self.machine.plan(replace(plan.job, overflows_fp16=True)))
        return self

    def check_memory(self) -> None:
        """Before the first step, run the worst micro-batch that the plan allows, and throw its gradient away."""
        workload = self.plan.job.workload

        def attempt(budget: int) -> None:
            lengths = workload.worst_rows(budget, padded=self.definition.spec.pads_rows)
            rows = tuple(Example(np.zeros(length, dtype=np.int32)) for length in lengths)
            worst = MicroBatch(rows, rows, tuple(range(len(rows))))
            self.mode.run_alone(self.decoder, worst, self._placer(), CrossEntropy(self.device, 1.0))

        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            if self.mode.can_retry:
                self.recovery.run(attempt, workload.longest[0], self.clear_gradient)
            else:
                self.recovery.run_together(attempt)
                self.plan = self.recovery.plan
        self.clear_gradient()
        self.ranks.wait()

    def clear_gradient(self) -> None:
        self.adapters.gradient.zero_()
        self.decoder.row_gradient.zero_()
        self.has_no_gradient = True

    def forward_backward(
        self, batch: Sequence[Group], loss_fn: LossFunction | None = None, divisor: float | None = None
    ) -> Tensor:
        """Add the batch's gradient to the adapters' and return its loss, a scalar that is the same on every rank.

        The loss is the sum of `loss_fn(logprobs, row)` over the batch, divided by `divisor`. By default these are
        cross-entropy and the number of tokens that are trained on. A tuple of rows is given to `loss_fn` together.
        If the call raises, the gradient is as it was.
        """
        rows = checked_rows(batch, self.definition.spec, self.ranks)
        self._refuse_unlearned(rows)
        if loss_fn is None:
            refuse_pairs(batch)
        divisor = max(sum(row.target_count for row in rows), 1) if divisor is None else divisor
        if not divisor > 0:
            raise InputError(f"divisor: got {divisor}. It should be above 0.")
        weight = self.scaler.scale if self.scaler.dynamic else 1 / divisor
        objective = CustomLoss(self.device, weight, loss_fn) if loss_fn else CrossEntropy(self.device, weight)
        self.adapters.attach_gradients()
        restore = self._keep_gradient()
        # Between calls the gradients are unscaled, so what an earlier call left is scaled up to match.
        scaled = [self.adapters.gradient, self.decoder.row_gradient] if self.scaler.dynamic else []

        def begin() -> None:
            self.mode.open_gradient(self.adapters)
            for gradient in scaled:
                gradient.mul_(weight * divisor)

        def begin_again() -> None:
            restore()
            objective.total.zero_()
            begin()

        self.batches_seen += 1
        self.has_no_gradient = False
        try:
            begin()
            with torch.enable_grad():
                self._run_batch(batch, objective, begin_again)
            if isinstance(objective, CustomLoss):
                self.ranks.on_each(objective.raise_failure)
        except BaseException:
            restore()
            self.batches_seen -= 1
            raise
        for gradient in scaled:
            gradient.div_(weight * divisor)
        self.mode.close_gradient(self.adapters)
        return (self.ranks.sum(objective.total) / divisor).float()

    def logprobs(self, batch: Sequence[Group]) -> list:
        """For each row, the log-probabilities of the tokens that are trained on, on the host. No dropout."""
        checked_rows(batch, self.definition.spec, self.ranks)
        objective = Logprobs()
        with torch.no_grad():
            self._run_batch(batch, objective, objective.rows.clear)
        by_number = {number: row for rows in self.ranks.gather(objective.rows) for number, row in rows.items()}
        return by_group(batch, by_number)

    def adapter_parameters(self) -> dict[str, nn.Parameter]:
        """The live fp32 As and Bs of the layers that this rank runs, whole, by their names in PEFT's files."""
        key_in_files = self.definition.key_form.key_in_files
        return {key_in_files(key): parameter for key, parameter in self.adapters.parameters.items()}

    def save_adapter(self, folder: PathLike) -> None:
        """Rank 0 writes a PEFT adapter with the tokenizer. No frozen weight is touched."""
        tensors = gather_named(self.ranks, self.pieces())
        path = Path(folder).expanduser()

        def write() -> None:
            adapter.save(path, lambda staging: self.write_adapter(staging, tensors))
            write_model_card(path, self.definition, {})

        self.ranks.on_first(write)

    def pieces(self) -> list[Piece]:
        """This rank's part of all that trains."""
        return [
            Piece(self.adapters.names, self.mode.replicas, self.adapters.flat.data),
            Piece(self.decoder.row_names, self.mode.row_sharding, self.rows.data),
        ]

    def write_adapter(self, folder: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
        definition = self.definition
        self.tokenizer.save_pretrained(folder)
        recorded = {"quantize": definition.quantize, "dtype": dtype_name(self.dtype), "weights": self.fingerprint}
        definition.write_adapter(folder, tensors, recorded | metadata)

    def keep_dtype(self, name: str) -> None:
        """Before the weights load: `dtype: auto` goes on in the type that a checkpoint was trained in."""
        if self.settings.dtype == "auto":
            if name == "bf16" and any(gpu.capability and not gpu.bf16 for gpu in self.machine.gpus):
                raise InputError("dtype: the run is in bf16, which not every GPU here has. Set fp16 or fp32 to go on.")
            self.settings = self.settings.model_copy(update={"dtype": name})
            if DTYPES[name] != self.dtype:
                self._use_dtype(DTYPES[name])

    def refresh_rows(self) -> None:
        if self.decoder.row_names.shapes:
            self.mode.row_sharding.whole(self.rows.data.to(self.dtype), out=self.decoder.row_values)

    def _use_dtype(self, dtype: torch.dtype) -> None:
        self.dtype, self.scaler = dtype, LossScaler(dynamic=dtype == torch.float16)
        self.machine.gpus = with_tested_kernels(self.ranks, self.machine.gpus, self.settings, dtype)
        self.kernels = select_kernels(self.settings.kernels, self.machine.gpus[self.ranks.rank], dtype)

    def _load(self, plan: Plan) -> None:
        definition = self.definition
        ranks = self.ranks
        log.info("%s", describe(plan))
        if self.device.type == "cuda" and self.settings.gpu_memory != "auto":
            room = plan.ranks[ranks.rank].placement.gpu.memory
            limit_allocator(self.device, torch.cuda.memory_allocated(self.device) + room)
        self.plan, self.mode = plan, start_mode(plan.layout, ranks, definition.spec)
        ranks.on_each(self._make_decoder)
        self.mode.load(self.decoder)
        ranks.wait()
        self.refresh_rows()
        torch.cuda.empty_cache()
        self.recovery = Recovery(plan, self.mode, self.decoder)

    def _make_decoder(self) -> None:
        definition = self.definition
        common = (self.ranks.size, self.dtype, self.device, self.kernels)
        self.decoder: Decoder = (
            GenericDecoder(definition, *common)
            if self.plan.job.is_generic
            else BlockDecoder(definition, self.mode.layers, *common, self.plan.job.gpus[self.ranks.rank].attention)
        )
        self.adapters = self.decoder.adapters
        self.adapters.initialize(self.settings.seed, definition.stored.read if definition.stored else None)
        self.rows = nn.Parameter(self.mode.row_sharding.part(self.decoder.first_rows()).to(self.device, copy=True))

    def _overflows(self, sample: Sequence[Group]) -> bool:
        rows = [Example(row.input_ids) for group in sample for row in rows_of(group)]
        ids = self.tokenizer(_SAMPLE)["input_ids"][: self.definition.max_length]
        rows = rows or [Example(np.array(ids) % self.definition.spec.vocab)]
        return not all(values.isfinite().all() for values in self.logprobs(rows))

    def _refuse_unlearned(self, rows: Sequence[Example]) -> None:
        for row in rows if self.unlearned else ():
            if found := np.intersect1d(row.input_ids, self.unlearned).tolist():
                raise InputError(
                    f"{row.place}: the base has never learned {untrained.names_of(self.definition, found)}, and no "
                    "adapter can. List them in load's add_tokens to train their rows, or pass train_embeddings='none'."
                )

    def _keep_gradient(self) -> Callable[[], None]:
        """Returns the call that puts it back as it is now."""
        gradients = [self.adapters.gradient, self.decoder.row_gradient]
        # Looking waits for the GPU. They are zero unless the user accumulates over calls, so a copy is seldom needed.
        copies = [each.to("cpu", copy=True) if not self.has_no_gradient and each.any() else None for each in gradients]

        def restore() -> None:
            for gradient, copy in zip(gradients, copies, strict=True):
                if copy is None:
                    gradient.zero_()
                else:
                    gradient.copy_(copy)

        return restore

    def _run_batch(self, batch: Sequence[Group], objective: Objective, begin_again: Callable[[], None]) -> None:
        """`begin_again` undoes an attempt that ran out of memory."""
        groups = in_pieces(batch)

        def attempt(budget: int) -> None:
            self.mode.run(self.decoder, self.mode.split(groups, budget), self._placer(), objective)

        with torch.autocast(self.device.type, enabled=False):
            self.recovery.run(attempt, max(map(tokens_in, groups), default=1), begin_again)

    def _placer(self) -> Place:
        has_dropout = torch.is_grad_enabled() and self.definition.lora.dropout > 0
        seed = zlib.crc32(f"{self.settings.seed} {self.batches_seen}".encode()) - 2**31 if has_dropout else None
        return functools.partial(
            place,
            device=self.device,
            rotary=self.decoder.rotary,
            dropout_seed=seed,
            full_length=self.definition.max_length,
        )
