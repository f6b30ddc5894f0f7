"""The templates of the reports: pages that need no network, and in which users' text is escaped."""

import functools
import logging

import jinja2

from engine.runs.folder import OWN_MARK

log = logging.getLogger(__name__)


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {}  # by default the keys are sorted, which would reorder the plots
    environment.globals.update(mark=OWN_MARK, plotly_script=_plotly_script())
    return environment


def _plotly_script() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        log.warning("plotly is not installed, so the report has no plots. Run `pip install plotly`.")
        return ""
    return get_plotlyjs()
