"""Take Python's report of each import out of a workload's output."""

import re

VARIABLES = {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONUNBUFFERED": "1"}
"""They make Python 3.7 and later report its imports, and print each line as it happens."""
_START = b"import time:"
_REPORT = re.compile(rb"import time: +(?:\d+|self \[us\]) \| +(\d+|cumulative) \|( +)[^\n]*\n")
_MAX_REPORT_BYTES = 1000


class ImportFilter:
    """Collects the start and end of each import that no other import asked for."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []
        self._unfinished = b""

    def __call__(self, data: bytes, at_s: float) -> bytes:
        """Return the piece of output without the reports, which ended at `at_s`."""
        data = self._unfinished + data
        for report in _REPORT.finditer(data):
            if report[1].isdigit() and report[2] == b" ":
                self.spans.append((at_s - int(report[1]) / 1e6, at_s))
        data = _REPORT.sub(b"", data)
        # A report may be cut in two by the end of a piece.
        last_line = data.rpartition(b"\n")[2]
        may_be_report = last_line[: len(_START)] == _START[: len(last_line)]
        self._unfinished = (
            last_line if may_be_report and len(last_line) < _MAX_REPORT_BYTES else b""
        )
        return data[: len(data) - len(self._unfinished)]
