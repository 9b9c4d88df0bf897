"""Write the targets and the tables into the manual."""

import os
import platform
from importlib import metadata
from pathlib import Path

from . import groups
from .cell import BACKENDS, OURS, PEERS
from .specs import SIZES

START, END = "<!-- results: start -->", "<!-- results: end -->"
PACKAGES = ("torch", "tensorflow-cpu", "keras", "mxnet", "jax", "flax", "opacus", "numpy")
# Heading -> roles. A table has the columns that its group has figures for.
COLUMNS = {
    "Direct": ("direct",),
    "Prepared": ("prepared",),
    "NumPy in": ("numpy",),
    "Best peer": PEERS,
    "Best eager": ("eager",),
    "Standard call": ("standard",),
    "Ghost clipping": ("ghost",),
    "Wrapper": ("wrapper",),
    "Batch gradient": ("batch",),
}


def write(results, page):
    before, _, rest = page.read_text().partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} must hold the lines {START} and {END}, in that order.")
    results = sorted(results, key=lambda r: (r.call, BACKENDS.index(r.backend), r.model, SIZES.index(r.size)))
    by_group = {group: [r for r in results if r.group == name] for name, group in groups.load().items()}
    by_group = {group: rows for group, rows in by_group.items() if rows}
    verdicts = [(target, *target.judge(rows)) for group, rows in by_group.items() for target in group.TARGETS]
    for target, verdict, measured, short in verdicts:
        print(f"{verdict:12} {target.text} ({target.bound}): {measured}", *short, sep="\n" + " " * 17)
    targets = [
        [target.text, target.bound, measured, verdict if verdict == "met" else f"**{verdict}**"]
        for target, verdict, measured, _ in verdicts
    ]
    parts = [
        *sorted({r.machine for r in results}),
        "## Targets",
        _table(["Figure", "Target", "Measured", "Verdict"], targets),
    ]
    for group, rows in by_group.items():
        parts += [f"## {group.TITLE}", " ".join(group.__doc__.split()), _figures(rows), *_left_out(rows)]
    page.write_text("\n\n".join([before + START, *parts, END + after]))


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def _figures(results):
    columns = {head: roles for head, roles in COLUMNS.items() if any(r.fastest(*roles) for r in results)}
    rows = [
        [f"`{r.call}`", r.backend, f"{r.model}, {r.size}", *(_entry(r, roles) for roles in columns.values())]
        for r in results
    ]
    return _table(["Call", "Backend", "Model", *columns], rows)


def _entry(result, roles):
    name = result.fastest(*roles)
    if name is None:
        failed = result.error or any(way["role"] in roles for way in result.errors().values())
        return "**failed**" if failed else ""
    text = milliseconds(result.seconds(*roles))
    if result.bytes(*roles) is not None:
        text += f" ({result.bytes(*roles) / 1e6:,.1f})"
    return f"{text} `{name}`" if roles in (PEERS, ("wrapper",)) else text


def _left_out(results):
    lines = {f"- {r.label} failed: `{_code(r.failure)}`" for r in results if r.failure}
    lines |= {
        f"- `{name}` is left out on {r.backend}, {r.model}: `{_code(way['error'][:90])}`"
        for r in results
        for name, way in r.errors().items()
        if way["role"] not in OURS
    }
    return ["\n".join(sorted(lines))] if lines else []


def _code(text):
    return text.replace("`", "'")


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def describe_machine(gpu):
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.machine()
    versions = ", ".join(f"{d.name} {d.version}" for name in PACKAGES for d in metadata.distributions(name=name))
    cores = f"{os.cpu_count()} cores of {processor}"
    return (
        f"Measured on {f'one {gpu}, with {cores}' if gpu else cores}, Python {platform.python_version()}, {versions}."
    )
