"""Draws how many times faster or slower we are than the best peer: by job, and by size."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.harness import format_bytes

# Each panel's bars: the name of a row in the report, and its label.
JOBS = {
    "Loading": {
        "load to cpu": "from the page cache\nagainst safetensors",
        "load with direct=True": "from the disk\nagainst safetensors",
        "load a .bin": "a torch file\nagainst torch.load",
        "load from S3": "from S3 over a slow link\nagainst Run:ai's streamer",
    },
    "Saving": {
        "a durable save": "to a file, with fsync\nagainst safetensors",
        "the stall of a save in the background": "the caller's stall\nagainst DCP's async_save",
        "a save to S3 on loopback": "to S3\nagainst a file and s3fs",
        "convert a DCP folder": "converting a DCP folder\nagainst dcp_to_torch_save",
    },
    "Offloading": {
        "generate 16 tokens in a third of the size": "generating text\nagainst accelerate",
        "a pass over lazy weights, a third of which fit": "lazy weights\nagainst bare reads",
        "256 MiB to disk and back": "to disk and back\nagainst bare writes and reads",
    },
}
PEERS = {
    "clone": "against NumPy and torch",
    "float32 to bfloat16": "against ml_dtypes and torch",
    "OpenCL upload": "against PyOpenCL",
}
LINES = {
    "warm": {"label": "pool warm", "color": "#0b62a4", "linewidth": 2.2, "marker": "o"},
    "cold": {"label": "pool emptied before each call", "color": "#6aa9d8", "linestyle": "--"},
    "preallocated": {
        "label": "pool warm, peer given its target (copy_, enqueue_copy)",
        "color": "#d9730d",
        "marker": "s",
    },
}
RATIO_TICKS = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]


def draw(ratios_by_job, sweep, path, *, caption):
    figure = Figure(figsize=(11, 7), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=[2, 3])
    for panel, title in zip(top.subplots(1, len(JOBS), sharex=True), JOBS, strict=True):
        draw_bars(panel, title, ratios_by_job)
    panels = bottom.subplots(1, len(sweep), sharey=True)
    ratios = [ratio for work in sweep.values() for row in work.values() for ratio in row.values()]
    limits = min(*ratios, 0.5) / 1.5, max(*ratios, 2) * 1.5
    for panel, (work, rows) in zip(panels, sweep.items(), strict=True):
        draw_panel(panel, work, rows, limits)
    panels[0].set_ylabel("our speed over the fastest peer's")
    figure.suptitle(caption, fontsize=9, color="dimgray")
    bottom.legend(handles=panels[0].lines, loc="outside lower center", ncols=3, frameon=False)

    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "storage_core"}):
        figure.savefig(path, metadata={"Date": None})


def draw_bars(panel, title, ratios):
    """Draw the jobs of one panel, less those that this machine could not run."""
    rows = {label: ratios[work] for work, label in JOBS[title].items() if work in ratios}
    colors = ["#0b62a4" if ratio >= 1 else "#b3261e" for ratio in rows.values()]
    bars = panel.barh(list(rows), list(rows.values()), height=0.6, color=colors)
    panel.bar_label(bars, fmt="{:.2g}x", padding=3)
    panel.axvline(1, color="dimgray", linewidth=0.8, zorder=0)
    panel.set_title(title, fontsize=11)
    panel.set_xticks([1], ["the peer"])
    panel.tick_params(labelsize=8.5, left=False)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)


def draw_panel(panel, work, rows, limits):
    sizes = list(rows)
    for name, style in LINES.items():
        panel.loglog(sizes, [row[name] for row in rows.values()], markersize=3.5, **style)
    panel.axhspan(limits[0], 1, color="#fbe9e7", zorder=0)
    panel.text(0.97, 0.03, "we are slower", ha="right", color="#b3261e", transform=panel.transAxes)
    panel.text(0.03, 0.93, "we are faster", color="#1b6e3c", transform=panel.transAxes)

    panel.set_title(f"{work}\n{PEERS[work]}", fontsize=11)
    panel.set_xticks(sizes[::3], map(format_bytes, sizes[::3]))
    panel.set_yticks(RATIO_TICKS, [f"{tick:g}x" for tick in RATIO_TICKS])
    panel.set_ylim(limits)
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_minor_locator(NullLocator())
    panel.grid(alpha=0.3)
    panel.spines[["top", "right"]].set_visible(False)
