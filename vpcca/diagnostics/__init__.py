"""When not to trust a fit."""

from vpcca.diagnostics.diagnosis import Diagnosis, diagnose
from vpcca.diagnostics.verdicts import Check

__all__ = ["Check", "Diagnosis", "diagnose"]
