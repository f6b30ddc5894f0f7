"""Jobs for the planner, at real models' shapes, from config.json alone."""

import copy
import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import transformers

from benchmarks.shapes import SHAPES
from engine.config.read import from_file
from engine.config.schema import RunSettings
from engine.families.fused import llama
from engine.hardware.profile import gpus_from
from engine.model.definition import ModelDefinition
from engine.planner.job import Job
from engine.planner.workload import Workload
from tests.support.ranks import ROOT

_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def config_only(shape):
    transformers.AutoConfig.for_model(**SHAPES[shape]).save_pretrained(folder := Path(_FOLDER.name, shape))
    return folder


def llama_with_wide_layers(numbers, factor):
    """A family in which these layers' MLPs are wider than the config says."""

    def layer(config, number):
        config = copy.copy(config)
        if number in numbers:
            config.intermediate_size *= factor
        return llama.FAMILY.layer(config, number)

    return replace(llama.FAMILY, layer=layer)


def job_for(shape, gpu_names, config=None, node_size=None, **keys):
    flags = {key: str(value) for key, value in {"model": config_only(shape), **keys}.items()}
    settings = from_file(RunSettings, config and ROOT / "configs" / config, flags)
    gpus = gpus_from(gpu_names)
    workload = Workload.assumed(settings.max_length, settings.global_batch_size)
    definition = ModelDefinition.from_settings(settings, needs_tokenizer=False)
    return Job(settings, definition, workload, tuple(gpus), node_size or len(gpus), settings.optimizer)
