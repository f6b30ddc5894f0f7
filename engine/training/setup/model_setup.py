"""Everything about a model that can be checked without its weights, so that bad input costs no download."""

import logging
from dataclasses import dataclass, replace

import torch

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.profile import DTYPES, GpuProfile, choose_dtype
from engine.kernels import select_kernels
from engine.model.definition import ModelDefinition
from engine.parallel.launch.accelerate import follow_accelerate
from engine.parallel.modes.registry import check_installed
from engine.parallel.ranks import Ranks, join
from engine.planner.remedies import check_hardware_keys
from engine.planner.sampling import SamplingLoad
from engine.planner.search import Plan
from engine.planner.workload import Workload
from engine.runs import adapter
from engine.training.setup.cluster import Cluster
from engine.training.setup.kernel_checks import without_failing_kernels
from engine.training.setup.rank_checks import check_same_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSetup:
    """Made by `check_setup`. `plan_model` plans for it, and `engine.training.load.load_model` loads it."""

    settings: ModelSettings
    definition: ModelDefinition
    cluster: Cluster
    dtype: torch.dtype

    @property
    def ranks(self) -> Ranks:
        return self.cluster.ranks

    def with_dtype(self, dtype: torch.dtype) -> "ModelSetup":
        """The kernels are tested again in the new type."""
        return _with_tested_kernels(self.settings, self.definition, self.cluster, dtype)

    def with_checkpoint_dtype(self, name: str) -> "ModelSetup":
        """Under `dtype: auto`, a run resumes in the type that its checkpoint was trained in."""
        if self.settings.dtype != "auto":
            return self
        if name == "bf16" and any(gpu.capability and not gpu.bf16 for gpu in self.cluster.gpus):
            raise InputError("dtype: the run is in bf16, which not every GPU here has. Set fp16 or fp32 to resume.")
        setup = replace(self, settings=self.settings.model_copy(update={"dtype": name}))
        return setup if DTYPES[name] == self.dtype else setup.with_dtype(DTYPES[name])


def check_setup(
    settings: ModelSettings, assumed_gpu: GpuProfile | None = None, ranks: Ranks | None = None, trains: bool = True
) -> ModelSetup:
    """Every rank calls it. For `assumed_gpu`, see `Cluster.detect`. By default, `ranks` are all of the launcher's."""
    ranks = ranks or join()
    settings = ranks.on_each(lambda: follow_accelerate(settings))
    definition = ranks.per_node_first(lambda: ModelDefinition.from_settings(adapter.with_newest(settings)))
    check_same_model(ranks, settings, definition)
    cluster = Cluster.detect(ranks, assumed_gpu)
    check_hardware_keys(settings, definition.spec, cluster.gpus)
    ranks.on_each(lambda: check_installed(settings.parallel))
    for note in definition.notes(settings) if trains else ():
        log.warning("%s", note)
    return _with_tested_kernels(settings, definition, cluster, choose_dtype(settings.dtype, cluster.gpus))


def plan_model(
    setup: ModelSetup, workload: Workload, optimizer: str = "adamw", sampling: SamplingLoad | None = None
) -> Plan:
    """Every rank calls it. It raises InputError if no layout fits."""
    job = setup.cluster.job(setup.settings, setup.definition, workload, optimizer)
    return setup.cluster.plan(replace(job, sampling=sampling))


def _with_tested_kernels(
    settings: ModelSettings, definition: ModelDefinition, cluster: Cluster, dtype: torch.dtype
) -> ModelSetup:
    used = definition.kernel_names | definition.spec.sampling_kernel_names
    cluster = without_failing_kernels(cluster, settings, used, dtype)
    # It refuses kernels that cannot run here, now and not after the download.
    select_kernels(settings.kernels, cluster.gpus[cluster.ranks.rank], dtype)
    return ModelSetup(settings, definition, cluster, dtype)
