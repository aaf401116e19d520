"""A whole job in a new process, imports included: with its kernels on disk, and with none."""

import functools
import inspect
import os
import subprocess
import sys
import tempfile

import numpy as np
from contest import Contest, Row

from rows import jobs

OURS = """
import factorgraph as fg
from factorgraph import Parameter
from factorgraph.nodes import Normal
"""


def script(imports, helper, job, readings):
    sources = [inspect.getsource(helper), inspect.getsource(job)]
    call = f"print(*np.ravel({job.__name__}(np.array({readings.tolist()}))[2]))"
    return "\n".join(["import numpy as np", "nan = np.nan", imports, *sources, call])


def co2(empty):
    readings, kept = jobs.monthly_co2(), tempfile.TemporaryDirectory()
    ours = script(OURS, jobs.job, jobs.co2_job, readings)
    theirs = script("import warnings", jobs.peers_job, jobs.co2_peer, readings)
    # The peer is quicker to import by the module that it needs.
    theirs = theirs.replace("statsmodels.api as sm", "statsmodels.tsa.statespace.structural as sm")
    theirs = theirs.replace("sm.tsa.", "sm.")

    def run(text):
        with tempfile.TemporaryDirectory() as fresh:
            env = {**os.environ, "FACTORGRAPH_CACHE": fresh if empty else kept.name}
            env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
            return np.float64(
                subprocess.check_output([sys.executable, "-c", text], env=env).split()
            )

    agree = functools.partial(np.testing.assert_allclose, atol=0.05)
    return Contest(lambda: run(ours), {"statsmodels": lambda: run(theirs)}, agree)


ROWS = [
    Row("Whole job on monthly CO2, new process", 2, functools.partial(co2, empty=False)),
    Row(
        "Whole job on monthly CO2, new process, empty cache",
        0.3,
        functools.partial(co2, empty=True),
    ),
]
