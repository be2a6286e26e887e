"""After training: `model.report`, from one evaluation that keeps every row, and `compare`."""

from kerastorch._report.collecting import make_report
from kerastorch._report.comparison import Comparison, compare
from kerastorch._report.report import Report

__all__ = ["Comparison", "Report", "compare", "make_report"]
