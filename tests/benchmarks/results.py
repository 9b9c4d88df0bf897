"""One JSON file for each cell, so that a partial run replaces only its own cells."""

import json
from dataclasses import asdict, dataclass, field

from .cell import OURS


@dataclass
class Result:
    group: str
    backend: str
    call: str
    model: str
    size: str
    run: str = ""  # which run wrote it
    machine: str = ""
    error: str = ""
    ways: dict = field(default_factory=dict)

    @property
    def label(self):
        return f"{self.backend} {self.call} {self.model} {self.size}"

    @property
    def failure(self):
        """Why unigrad gave no right value here. A peer that fails is only left out."""
        errors = [f"{name}: {way['error']}" for name, way in self.errors().items() if way["role"] in OURS]
        return self.error or "; ".join(errors)

    def errors(self):
        return {name: way for name, way in self.ways.items() if "error" in way}

    def fastest(self, *roles):
        """The name of the fastest right way with one of these roles, or None."""
        timed = [name for name, way in self.ways.items() if way["role"] in roles and "seconds" in way]
        return min(timed, key=lambda name: self.ways[name]["seconds"], default=None)

    def seconds(self, *roles):
        return self.ways.get(self.fastest(*roles), {}).get("seconds")

    def bytes(self, *roles):
        return self.ways.get(self.fastest(*roles), {}).get("bytes")

    def path(self, folder):
        return folder / f"{self.group} {self.label}.json".replace(" ", "-")

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        partial = self.path(folder).with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(self.path(folder))


def read(folder):
    return [Result(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))]
