"""One SVG with a panel of bars for each main comparison, best first."""

from html import escape

_WIDTH, _HEIGHT, _LABEL, _BAR, _LINE = 440, 244, 185, 200, 22
_COLOURS = {"ours": "#1f6feb", "peer": "#8c959f", "reference": "#d0d7de"}


def figure(value):
    """A number to three significant digits, without an exponent."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.5 else f"{round(value, 4):.3g}"


def draw(rows):
    panels = {}
    for row in rows:
        if row.get("chart"):
            ours = row["value"], "h5store", "ours"
            bars = panels.setdefault((row["title"], row["unit"]), [ours])
            bars.append((row["peer_value"], row["peer"], row["chart"]))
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
    longest = max(value or 0 for value, _, _ in bars)
    bars = sorted(bars, key=lambda bar: (bar[0] is None, (bar[0] or 0) * (-1 if rate else 1)))
    for line, (value, name, kind) in enumerate(bars):
        y, length, colour = 56 + line * _LINE, _BAR * (value or 0) / longest, _COLOURS[kind]
        yield f'<text x="{_LABEL - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{_LABEL}" y="{y}" width="{length:.1f}" height="16" fill="{colour}"/>'
        label = figure(value) or "did not run"
        yield f'<text x="{_LABEL + length + 6:.1f}" y="{y + 12}">{label}</text>'
