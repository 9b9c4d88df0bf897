"""The picture of the main comparisons."""

from .cell import BACKENDS, PEERS
from .targets import speedup

CALLS = ("per_sample_grad", "clipped_grad", "jacobian")
COLOURS = dict(zip(BACKENDS, ("#d55e00", "#e69f00", "#009e73", "#0072b2"), strict=True))


def draw(results, path):
    from matplotlib.figure import Figure  # here, so that the measuring processes do not load it

    figure = Figure(figsize=(13, 4.6), layout="constrained")
    figure.suptitle("Prepared unigrad call: speed relative to the fastest peer (right of the line is faster)")
    ratio = speedup("prepared", *PEERS)
    for axes, call in zip(figure.subplots(1, len(CALLS)), CALLS, strict=True):
        cells = [r for r in results if r.call == call and r.group != "every_call" and ratio(r)]
        rows = list(dict.fromkeys((r.model, r.size) for r in cells))
        for shift, backend in enumerate(BACKENDS):
            own = [r for r in cells if r.backend == backend]
            places = [rows.index((r.model, r.size)) + (shift - 1.5) * 0.15 for r in own]
            axes.scatter([ratio(r) for r in own], places, color=COLOURS[backend], label=backend, zorder=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_yticks(range(len(rows)), [f"{model}, {size}" for model, size in rows])
        axes.set(title=call, ylim=(len(rows) - 0.5, -0.6))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
