"""Draws docs/speed.svg from the first GPU table of docs/performance.md."""

import math
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PEERS = {"CUDA C": "#2a78b5", "`torch.compile`": "#e0762d", "`jax.jit`": "#8a62b8"}
TICKS = (1, 2, 5, 10, 20, 50)
LEFT, RIGHT, TOP, ROW = 110, 690, 74, 26


def ratios() -> tuple[str, dict[str, dict[str, float]]]:
    """The GPU's name, and for each workload each peer's time divided by alkajit's."""
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n## GPU\n")[1]
    table = re.search(r"(?:^\|.*\n)+", section, re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    found = {}
    for name, *cells in rows:
        times = {
            column: float(time[0].replace(",", ""))
            for column, cell in zip(header[1:], cells, strict=True)
            if (time := re.match(r"[\d,]+", cell))
        }
        found[name] = {peer: times[peer] / times["alkajit"] for peer in PEERS if peer in times}
    return re.search(r"NVIDIA \w+", section)[0], found


def chart() -> str:
    card, rows = ratios()
    bottom = TOP + ROW * len(rows)

    def x_of(ratio: float) -> int:
        return round(LEFT + 20 + (RIGHT - LEFT - 40) * math.log(ratio) / math.log(TICKS[-1]))

    def text(x: int, y: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y + 5}" text-anchor="{anchor}">{words.strip("`")}</text>'

    def dot(x: int, y: int, peer: str) -> str:
        return f'<circle cx="{x}" cy="{y}" r="6" fill="{PEERS[peer]}" fill-opacity="0.85"/>'

    parts = [text(LEFT, 20, f"Each peer's time over alkajit's, in float64 on an {card}")]
    for place, peer in enumerate(PEERS):
        parts += [dot(LEFT + 6 + 130 * place, 46, peer), text(LEFT + 18 + 130 * place, 46, peer)]
    for tick in TICKS:
        colour = "#333" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x_of(tick)} {TOP - 8}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x_of(tick), bottom + 14, f"{tick}×", "middle"))
    for place, (name, by_peer) in enumerate(rows.items()):
        y = TOP + ROW * place + ROW // 3
        parts += [text(LEFT - 10, y, name, "end"), *(dot(x_of(r), y, peer) for peer, r in by_peer.items())]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {RIGHT} {bottom + 34}" width="{RIGHT}" '
            'font-family="sans-serif" font-size="14" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), encoding="utf-8")
