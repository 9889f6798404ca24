"""The commands as functions: from a configuration file to a directory of results.

Each ``run_*`` function takes its input files, then ``out``, then its options, then how to execute.
"""

from fieldlens.pipeline.commands.base import RunResult
from fieldlens.pipeline.commands.check import run_check
from fieldlens.pipeline.commands.demo import run_demo
from fieldlens.pipeline.commands.forecast import ForecastOptions, run_forecast
from fieldlens.pipeline.commands.init import run_init
from fieldlens.pipeline.commands.map import MapOptions, run_map
from fieldlens.pipeline.commands.muse import MuseOptions, run_muse
from fieldlens.pipeline.commands.neural.evaluate import run_neural_evaluate
from fieldlens.pipeline.commands.neural.inputs import DatasetSource
from fieldlens.pipeline.commands.neural.predict import run_neural_predict
from fieldlens.pipeline.commands.neural.reproduce import run_neural_reproduce
from fieldlens.pipeline.commands.neural.simulate import run_neural_simulate
from fieldlens.pipeline.commands.neural.train import run_neural_train
from fieldlens.pipeline.commands.options import ExecutionOptions
from fieldlens.pipeline.commands.qe import QuadraticOptions, run_qe
from fieldlens.pipeline.commands.report import run_report
from fieldlens.pipeline.commands.sample import SampleOptions, run_sample
from fieldlens.pipeline.commands.simulate import SimulateOptions, run_simulate
from fieldlens.pipeline.commands.validate import ValidateOptions, run_validate
from fieldlens.pipeline.loading.analysis import Analysis, load_analysis

__all__ = [
    "Analysis",
    "DatasetSource",
    "ExecutionOptions",
    "ForecastOptions",
    "MapOptions",
    "MuseOptions",
    "QuadraticOptions",
    "RunResult",
    "SampleOptions",
    "SimulateOptions",
    "ValidateOptions",
    "load_analysis",
    "run_check",
    "run_demo",
    "run_forecast",
    "run_init",
    "run_map",
    "run_muse",
    "run_neural_evaluate",
    "run_neural_predict",
    "run_neural_reproduce",
    "run_neural_simulate",
    "run_neural_train",
    "run_qe",
    "run_report",
    "run_sample",
    "run_simulate",
    "run_validate",
]
