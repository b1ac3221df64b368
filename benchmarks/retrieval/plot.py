"""A bar for each job and its peer."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.report import Row

_OURS, _OTHERS = "#1f6feb", "#9aa4b2"


def draw(rows: Sequence[Row], hardware: str, path: Path) -> None:
    """Draws the plain form at the last size measured, with a panel for each batch size."""
    from matplotlib.figure import Figure

    plain = [row for row in rows if row["form"] == "plain" and row["queries"]]
    plain = [row for row in plain if row["ads"] == plain[-1]["ads"]]
    batches = sorted({row["queries"] for row in plain})
    figure = Figure(figsize=(5.5 * len(batches), 3.2), layout="constrained")
    figure.suptitle(f"Top 1,000 of {plain[0]['ads']} ads on {hardware}", fontsize=11)
    for axes, batch in zip(figure.subplots(1, len(batches), squeeze=False)[0], batches, strict=True):
        bars = _bars([row for row in plain if row["queries"] == batch])
        times = [time for time, _ in bars.values()]
        drawn = axes.barh(list(bars), times, color=[color for _, color in bars.values()])
        axes.bar_label(drawn, [f"{time:,.0f}" for time in times], padding=3, fontsize=9)
        axes.set(xscale="log", xlim=(min(times) / 2, max(times) * 4), xlabel="microseconds a batch, log scale")
        axes.set_title("one query" if batch == 1 else f"{batch} queries", fontsize=10)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def _bars(rows: Sequence[Row]) -> dict[str, tuple[float, str]]:
    bars = {}
    for row in rows:
        recall = f" (recall {row['recall']:.3f})" if "recall" in row else ""
        if "peer" in row:
            bars[f"{row['peer']}, {'sums only' if row['job'] == 'HitMatch' else 'whole job'}"] = row["peer µs"], _OTHERS
        name = {"HitMatch": "HitMatch, sums only", "exact": "exact plan", "faiss": "faiss plan"}.get(row["job"])
        bars[(name or row["job"]) + recall] = row["µs"], _OURS if name else _OTHERS
    return bars
