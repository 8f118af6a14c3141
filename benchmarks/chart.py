"""One SVG with a panel of bars for each main comparison, best first."""

from html import escape

_WIDTH, _HEIGHT, _LABEL, _BAR, _LINE = 440, 240, 165, 215, 22
_OURS, _PEER, _FLOOR = "#1f6feb", "#8c959f", "#d0d7de"


def figure(value):
    """A number to three significant digits, without an exponent."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.5 else f"{round(value, 4):.3g}"


def draw(rows):
    panels = {}
    for row in rows:
        if row.get("chart"):
            bars = panels.setdefault((row["title"], row["unit"]), {"h5store": row["value"]})
            bars[row["peer"]] = row["peer_value"]
    height = _HEIGHT * -(-len(panels) // 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _WIDTH} {height}" '
        f'width="{2 * _WIDTH}" font-family="sans-serif" font-size="12" fill="#1f2328" role="img">',
        "<title>h5store and its peers: loading speed and time to prepare</title>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, ((title, unit), bars) in enumerate(panels.items()):
        shift = f"translate({number % 2 * _WIDTH} {number // 2 * _HEIGHT})"
        parts += [f'<g transform="{shift}">', *_panel(title, unit, bars), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(title, unit, bars):
    rate = unit.endswith("/s")
    note = "million tokens a second; longer is better" if rate else "seconds; shorter is better"
    yield f'<text x="16" y="26" font-size="15" font-weight="bold">{escape(title)}</text>'
    yield f'<text x="16" y="43" fill="#59636e">{note}</text>'
    ran = {name: value for name, value in bars.items() if value}
    for line, name in enumerate([*sorted(ran, key=ran.get, reverse=rate), *(bars.keys() - ran)]):
        y, length = 56 + line * _LINE, _BAR * ran.get(name, 0) / max(ran.values())
        colour = _OURS if name == "h5store" else _FLOOR if "memmap" in name else _PEER
        yield f'<text x="{_LABEL - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{_LABEL}" y="{y}" width="{length:.1f}" height="16" fill="{colour}"/>'
        label = figure(bars[name]) or "did not run"
        yield f'<text x="{_LABEL + length + 6:.1f}" y="{y + 12}">{label}</text>'
