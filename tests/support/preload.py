"""What every test rank imports. Nothing here may start CUDA."""

import engine.training.loop  # noqa: F401
import tests.support.reference  # noqa: F401
