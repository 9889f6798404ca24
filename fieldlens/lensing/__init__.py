"""Lensing operators on the flat sky, the mode coupling of quadratic estimators, and their noise N0."""

from fieldlens.lensing.base import LensingOperator
from fieldlens.lensing.convergence import kappa
from fieldlens.lensing.lenseflow.finite_difference import FiniteDifferenceFlow
from fieldlens.lensing.lenseflow.fixed_schedules import FrozenFlows
from fieldlens.lensing.lenseflow.operator import LenseFlow
from fieldlens.lensing.lenseflow.schedule import Schedule
from fieldlens.lensing.remap import Remap

__all__ = [
    "FiniteDifferenceFlow",
    "FrozenFlows",
    "LenseFlow",
    "LensingOperator",
    "Remap",
    "Schedule",
    "kappa",
]
