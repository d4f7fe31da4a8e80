"""A file of measurements, one JSON object to a line, which grows as they are made."""

import json
import sys
from datetime import UTC, datetime


class Results:
    """Each line names its run, so that a cell can be measured again without the others."""

    def __init__(self, path):
        self.faults = []
        self._path = path
        self._run = datetime.now(UTC).isoformat(timespec="milliseconds")

    def rate(self, file, server, cell, number, rate, **more):
        """Records a cell's rate in the round with that number."""
        self.add("rate", file, server=server, cell=cell, round=number, rate=rate, **more)
        print(f"{file.path.stem}, {server}, {cell.name}: {rate:.3g}", file=sys.stderr)

    def fault(self, file, server, reason):
        """Records why a measurement could not be made. The run goes on without it."""
        self.add("fault", file, server=server, reason=reason)
        self.faults.append(f"{file.path.stem}, {server}: {reason}")
        print(self.faults[-1], file=sys.stderr)

    def add(self, part, file, **fields):
        """Appends a line."""
        line = {"run": self._run, "part": part, "model": file.model, "kind": file.kind, **fields}
        with self._path.open("a") as stream:
            print(json.dumps(line), file=stream)

    def read(self, part, file=None):
        """One part's lines, from the oldest, for a file or for all."""
        lines = map(json.loads, self._path.read_text().splitlines() if self._path.exists() else [])
        return [
            line
            for line in lines
            if line["part"] == part
            and (not file or (line["model"], line["kind"]) == (file.model, file.kind))
        ]

    def cells(self, file):
        """The lines of each cell, by its name, from the last run that measured it."""
        latest = {}
        for line in self.read("rate", file):
            lines = latest.setdefault(line["cell"][0], [])
            if lines and lines[0]["run"] != line["run"]:
                lines.clear()
            lines.append(line)
        return latest
