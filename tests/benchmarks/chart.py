"""The chart in docs/internals/performance.md: each command's time over ours, as bars."""

from tests.benchmarks.bench import ratio

_SERIES = {"cp": ("cp -r", "#9aa0a6"), "ours": ("ckptreg", "#1a73e8"), "peer": ("peer", "#e8710a")}
_LEFT, _WIDTH, _BAR, _GROUP, _TOP = 250, 420, 11, 44, 36


def svg(results):
    """`results` maps each job's title to what `Bench.run` gave."""
    jobs = {
        title: {name: ratio(result, name, "ours") for name in _SERIES if name in result}
        for title, result in results.items()
    }
    longest = max(max(bars.values()) for bars in jobs.values())
    height = _TOP + _GROUP * len(jobs)
    shapes = [f'<rect width="740" height="{height}" fill="white"/>']
    for index, (label, colour) in enumerate(_SERIES.values()):
        x = _LEFT + 90 * index
        shapes.append(f'<rect x="{x}" y="10" width="11" height="11" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 16}" y="20">{label}</text>')
    for row, (title, bars) in enumerate(jobs.items()):
        top = _TOP + _GROUP * row
        shapes.append(f'<text x="{_LEFT - 8}" y="{top + 21}" text-anchor="end">{title}</text>')
        for index, (name, times) in enumerate(bars.items()):
            y = top + (_BAR + 1) * index
            width, colour = round(times / longest * _WIDTH), _SERIES[name][1]
            shapes.append(
                f'<rect x="{_LEFT}" y="{y}" width="{width}" height="{_BAR}" fill="{colour}"/>'
            )
            shapes.append(
                f'<text x="{_LEFT + width + 4}" y="{y + 10}" font-size="10">{times:.2g}x</text>'
            )
    size = f'width="740" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
