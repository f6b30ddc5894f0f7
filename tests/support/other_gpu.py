"""`engine.load` and `engine.train`, taking the code paths and the memory of a GPU that is not here.

`gpu` is this rank's `GpuProfile`, or None for the real one. They work in forked and in launched ranks too.
"""

from engine.training.load import load_for_custom_loop, model_settings
from engine.training.loop.train import as_config, run
from engine.training.setup.model_setup import check_setup


def load_as(gpu, model, **arguments):
    return load_for_custom_loop(check_setup(model_settings(model, **arguments), gpu))


def train_as(gpu, config):
    return run(as_config(config), gpu).history
