"""Draw the README's chart from the first table in docs/benchmarks.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    paragraphs = (DOCS / "benchmarks.md").read_text().split("\n\n")
    table = next(paragraph for paragraph in paragraphs if paragraph.startswith("|"))
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    peers: dict[str, list[tuple[bool, float, str]]] = {}
    for workload, contender, *cells in rows[2:]:
        if contender != "streampca":
            *is_inexact, ratio = cells[3].rstrip("×").split()
            peers.setdefault(workload, []).append((bool(is_inexact), float(ratio), contender))
    fastest = [min(results) for results in peers.values()]  # prefer accurate peers
    ratios = [ratio for _, ratio, _ in fastest]
    figure = Figure(figsize=(7.6, 5.4), layout="constrained")
    axes = figure.add_subplot()
    names = [name.replace("-", ", ").replace("x", "×") for name in peers]
    bars = axes.barh(names, ratios, 0.65, color="#2563a8")
    labels = [
        f"{ratio:.1f}× {peer}{' (inexact)' if is_inexact else ''}"
        for is_inexact, ratio, peer in fastest
    ]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="#d9711c", lw=1)
    axes.set(
        xlim=(0, 1.3 * max(ratios)), xlabel="speed of a fit ÷ that of the fastest correct peer"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
