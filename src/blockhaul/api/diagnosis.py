"""The result types of `Repository.doctor`, apart so that only it pays for importing them."""

from blockhaul.engine.doctor.cpu import CpuReport
from blockhaul.engine.doctor.diagnosis import Diagnosis
from blockhaul.engine.doctor.source import SourceReport
from blockhaul.engine.doctor.store import Features, StoreReport
from blockhaul.engine.doctor.verdict import Verdict

__all__ = ["CpuReport", "Diagnosis", "Features", "SourceReport", "StoreReport", "Verdict"]
