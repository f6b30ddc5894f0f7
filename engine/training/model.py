"""The model as users see it: a few verbs that are the same in every mode. Every rank makes the same calls."""

import functools
import gc
import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from engine.config.schema import ModelSettings, check
from engine.config.values import PathLike
from engine.data.example import Example
from engine.data.packing import Group, MicroBatch, rows_of, tokens_in
from engine.errors import InputError, first_line
from engine.hardware.cuda import limit_allocator
from engine.hardware.profile import DTYPES, CardProfile, choose_dtype, dtype_name
from engine.kernels import select_kernels
from engine.model.adapters import Lora
from engine.model.block_decoder import BlockDecoder
from engine.model.blueprint import Blueprint
from engine.model.decoder import Decoder
from engine.model.generic_decoder import GenericDecoder
from engine.model.head import Objective
from engine.model.peft_folder import write_adapter
from engine.model.tokens import place
from engine.parallel.accelerate import follow_accelerate
from engine.parallel.modes import check_installed, start_mode
from engine.parallel.pieces import Piece, gather_named
from engine.parallel.ranks import join
from engine.planner.job import Job
from engine.planner.remedies import check_hardware_keys, make_plan
from engine.planner.report import describe
from engine.planner.search import Plan
from engine.planner.workload import Workload
from engine.training.card import write_card
from engine.training.objectives import CrossEntropy, CustomLoss, Logprobs, LossFunction
from engine.training.preflight import check_links, find_cards, spare_host_memory, with_tested_kernels
from engine.training.recovery import Recovery
from engine.training.scaler import LossScaler

log = logging.getLogger(__name__)

_SAMPLE = "Dear reader,\n\nIn 1873, the harbour froze over. Why? Nobody knows (yet).\n"


def load(
    model: PathLike,
    *,
    lora: Lora | None = None,
    init_adapter: PathLike | None = None,
    add_tokens: Sequence[str] | PathLike = (),
    train_embeddings: str = "auto",
    quantize: str | None = "none",
    parallel: str = "auto",
    pipeline_stages: int | str = "auto",
    dtype: str = "auto",
    max_length: int = 2048,
    gpu_memory: float | Sequence[float] | str = "auto",
    host_memory: float | str = "auto",
    micro_batch_tokens: int | str = "auto",
    recompute: bool | int | str = "auto",
    kernels: str = "auto",
    seed: int = 0,
    card: CardProfile | None = None,
) -> "Model":
    """Load a model with adapters. The arguments are the config keys of those names; `card` overrides detection."""
    lora = lora or Lora()
    values = {
        "model": model, "init_adapter": init_adapter, "add_tokens": add_tokens, "train_embeddings": train_embeddings,
        "quantize": quantize, "parallel": parallel, "pipeline_stages": pipeline_stages, "dtype": dtype,
        "max_length": max_length, "micro_batch_tokens": micro_batch_tokens, "recompute": recompute,
        "kernels": kernels, "seed": seed, "lora_r": lora.r, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout,
        "lora_target_modules": lora.target_modules, "use_rslora": lora.use_rslora,
        "gpu_memory": gpu_memory, "host_memory": host_memory,
    }  # fmt: skip
    unloaded = Model(check(ModelSettings, values), card)
    plan = unloaded.make_plan(Workload.unknown(unloaded.blueprint.max_length, unloaded.ranks.size))
    return unloaded.load_weights(plan)


class Model:
    """Made by `load`. Names that docs/library.md does not list are the engine's own."""

    def __init__(self, settings: ModelSettings, card: CardProfile | None = None) -> None:
        """Everything that can be checked without the weights."""
        self.ranks = join()
        self.settings = settings = follow_accelerate(settings)
        with self.ranks.one_per_node_first():
            self.blueprint = Blueprint.draw(settings)
        self.tokenizer, self.device = self.blueprint.tokenizer, self.ranks.device
        self.cards = find_cards(self.ranks, card)
        check_hardware_keys(settings, self.blueprint.spec, self.cards)
        check_installed(settings.parallel)
        for note in self.blueprint.notes(settings):
            log.warning("%s", note)
        self._use_dtype(choose_dtype(settings.dtype, self.cards))
        self.batches_seen, self.has_no_gradient = 0, True

    def make_plan(self, workload: Workload, optimizer: str = "adamw") -> Plan:
        node_size = self.ranks.node_size
        spare = min(self.ranks.gather(spare_host_memory(node_size)))
        return make_plan(Job(self.settings, self.blueprint, workload, tuple(self.cards), node_size, optimizer, spare))

    def load_weights(self, plan: Plan, sample: Sequence[Group] = ()) -> "Model":
        """If `dtype: auto` came to fp16 and the model overflows it on `sample`, it is loaded again in fp32."""
        self._load(plan)
        if self.settings.dtype == "auto" and self.dtype == torch.float16 and self._overflows(sample):
            log.warning("The model's activations overflow fp16, and not every card has bf16. It trains in fp32.")
            self.mode.unload()
            del self.decoder, self.adapters, self.rows, self.mode, self.recovery
            gc.collect()
            self._use_dtype(torch.float32)
            self._load(make_plan(replace(plan.job, found=tuple(self.cards), overflows_fp16=True)))
        return self

    def rehearse(self) -> None:
        """Before the first step, run the worst micro-batch that the plan allows, and throw its gradient away."""
        workload, gradients = self.plan.job.workload, [self.adapters.gradient, self.decoder.row_gradient]

        def worst(budget: int) -> list[MicroBatch]:
            lengths = workload.worst_rows(budget, padded=self.plan.job.is_generic)
            rows = tuple(Example(np.zeros(length, dtype=np.int32)) for length in lengths)
            return self.mode.rehearsal(MicroBatch(rows, rows, tuple(range(len(rows)))))

        with torch.enable_grad():
            self._run(worst, workload.longest[0], CrossEntropy(self.device, 1.0), gradients)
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
        cross-entropy and the number of labelled tokens. A tuple of rows is given to `loss_fn` together.
        """
        labelled = self._check(batch)
        divisor = max(labelled, 1) if divisor is None else divisor
        if not divisor > 0:
            raise InputError(f"divisor: got {divisor}. It should be above 0.")
        weight = self.scaler.scale if self.scaler.dynamic else 1 / divisor
        objective = CustomLoss(self.device, weight, loss_fn) if loss_fn else CrossEntropy(self.device, weight)
        self.adapters.attach_gradients()
        self.mode.open_gradient(self.adapters)
        self.batches_seen += 1
        # Between calls the gradients are unscaled, so what an earlier call left is scaled up to match.
        gradients = [self.adapters.gradient, self.decoder.row_gradient]
        scaled = gradients if self.scaler.dynamic else []
        for gradient in scaled:
            gradient.mul_(weight * divisor)
        with torch.enable_grad():
            self._run_batch(batch, objective, [*gradients, objective.total])
        for gradient in scaled:
            gradient.div_(weight * divisor)
        self.mode.close_gradient(self.adapters)
        return (self.ranks.sum(objective.total) / divisor).float()

    def logprobs(self, batch: Sequence[Group]) -> list:
        """For each row, its labelled tokens' log-probabilities, on the host. No dropout, no gradient."""
        self._check(batch)
        objective = Logprobs()
        with torch.no_grad():
            self._run_batch(batch, objective, [])
        by_number = {number: row for rows in self.ranks.gather(objective.rows) for number, row in rows.items()}
        ordered = (by_number[number] for number in range(len(by_number)))
        return [tuple(next(ordered) for _ in item) if isinstance(item, tuple) else next(ordered) for item in batch]

    def adapter_parameters(self) -> dict[str, nn.Parameter]:
        """The live fp32 As and Bs of the layers that this rank runs, whole, by their names in PEFT's files."""
        return dict(self.adapters.parameters)

    def save_adapter(self, folder: PathLike) -> None:
        """Rank 0 writes a PEFT adapter with the tokenizer. No frozen weight is touched."""
        tensors, path = gather_named(self.ranks, self.pieces()), Path(folder).expanduser()

        def write() -> None:
            try:
                path.mkdir(parents=True, exist_ok=True)
                self.write_adapter(path, tensors)
                with suppress(FileExistsError):
                    write_card(path, self.blueprint, {})
            except (OSError, SafetensorError) as error:
                raise InputError(
                    f"{path}: the adapter cannot be written ({first_line(error)}). Choose another folder."
                ) from None

        self.ranks.on_first(write)

    def pieces(self) -> list[Piece]:
        """This rank's part of all that trains."""
        return [
            Piece(self.adapters.names, self.mode.replicas, self.adapters.flat.data),
            Piece(self.decoder.row_names, self.mode.row_share, self.rows.data),
        ]

    def write_adapter(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        blueprint = self.blueprint
        self.tokenizer.save_pretrained(folder)
        write_adapter(
            folder, tensors, blueprint.source.name, blueprint.lora, blueprint.modules, blueprint.spec,
            blueprint.vocabulary, {"quantize": blueprint.quantize, "dtype": dtype_name(self.dtype)},
        )  # fmt: skip

    def keep_dtype(self, name: str) -> None:
        """Before the weights load: `dtype: auto` goes on in the type that a checkpoint was trained in."""
        if self.settings.dtype == "auto":
            if name == "bf16" and any(card.capability and not card.bf16 for card in self.cards):
                raise InputError("dtype: the run is in bf16, which not every card here has. Set fp16 or fp32 to go on.")
            self.settings = self.settings.model_copy(update={"dtype": name})
            if DTYPES[name] != self.dtype:
                self._use_dtype(DTYPES[name])

    def refresh_rows(self) -> None:
        if self.decoder.row_names.shapes:
            self.mode.row_share.whole(self.rows.data.to(self.dtype), out=self.decoder.row_values)

    def _use_dtype(self, dtype: torch.dtype) -> None:
        self.dtype, self.scaler = dtype, LossScaler(dynamic=dtype == torch.float16)
        self.cards = with_tested_kernels(self.ranks, self.cards, self.settings, dtype)
        self.kernels = select_kernels(self.settings.kernels, self.cards[self.ranks.rank], dtype)

    def _load(self, plan: Plan) -> None:
        blueprint, ranks, card = self.blueprint, self.ranks, plan.job.cards[self.ranks.rank]
        log.info("%s", describe(plan))
        if self.device.type == "cuda" and card.memory < self.cards[ranks.rank].memory:
            limit_allocator(self.device, torch.cuda.memory_allocated(self.device) + card.memory)
        check_links(ranks, self.cards, plan.arrangement)
        self.plan, self.mode = plan, start_mode(plan.arrangement, ranks, blueprint.spec)
        with ranks.one_per_node_first():
            blueprint.source.fetch_weights()
        common = (ranks.size, self.dtype, self.device, self.kernels)
        self.decoder: Decoder = (
            GenericDecoder(blueprint, *common)
            if plan.job.is_generic
            else BlockDecoder(blueprint, self.mode.layers, *common, card.attention)
        )
        self.adapters = self.decoder.adapters
        self.adapters.initialize(self.settings.seed, blueprint.stored.file.read if blueprint.stored else None)
        self.rows = nn.Parameter(self.mode.row_share.part(self.decoder.first_rows()).to(self.device, copy=True))
        ranks.wait()
        self.mode.load(self.decoder)
        ranks.wait()
        self.refresh_rows()
        torch.cuda.empty_cache()
        self.recovery = Recovery(plan, self.mode, self.decoder)

    def _overflows(self, sample: Sequence[Group]) -> bool:
        rows = [Example(row.input_ids) for group in sample for row in rows_of(group)]
        ids = self.tokenizer(_SAMPLE)["input_ids"][: self.blueprint.max_length]
        rows = rows or [Example(np.array(ids) % self.blueprint.spec.vocab)]
        return not all(values.isfinite().all() for values in self.logprobs(rows))

    def _check(self, batch: Sequence[Group]) -> int:
        """On the host, where a bad id can be named: on the device it would be an assert. Returns the targets' count."""
        rows = [row for group in batch for row in rows_of(group)]
        for row in rows:
            row.check_vocabulary(self.blueprint.spec.vocab)
            if len(row) > (most := self.blueprint.spec.positions or len(row)):
                raise InputError(f"{row.place}: it has {len(row)} tokens, but the model only {most} positions. Cut it.")
        return sum(row.target_count for row in rows)

    def _run_batch(self, batch: Sequence[Group], objective: Objective, sums: Sequence[Tensor]) -> None:
        longest = max(map(tokens_in, batch), default=1)
        self._run(functools.partial(self.mode.split, batch), longest, objective, sums)

    def _run(
        self, split: Callable[[int], list[MicroBatch]], longest: int, objective: Objective, sums: Sequence[Tensor]
    ) -> None:
        """`split` makes this rank's micro-batches for a token budget. `sums` are what the passes add to."""
        dropout = torch.is_grad_enabled() and self.blueprint.lora.dropout > 0
        seed = zlib.crc32(f"{self.settings.seed} {self.batches_seen}".encode()) - 2**31 if dropout else None
        placer = functools.partial(
            place,
            device=self.device,
            rotary=self.decoder.rotary,
            dropout_seed=seed,
            full_length=self.blueprint.max_length,
        )
        are_zero, self.has_no_gradient = self.has_no_gradient, self.has_no_gradient and not sums
        with torch.autocast(self.device.type, enabled=False):
            self.recovery.run(
                lambda budget: self.mode.run(self.decoder, split(budget), placer, objective), longest, sums, are_zero
            )
