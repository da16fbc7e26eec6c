"""Draws each runner's step time, relative to PyTorch's CPU mode, as SVG."""

from measure import Measurement

WIDEST, UNIT, LEFT, ROW = 3, 150, 200, 17


def as_svg(measurements: list[Measurement]) -> str:
    measured = [each for each in measurements if not each.problem]
    cpu = {each.workload: each.step_ms for each in measured if each.runner == "cpu"}
    parts, y = [], 30
    for workload, base in cpu.items():
        parts.append(f'<text x="8" y="{y + 11}" font-weight="bold">{workload}</text>')
        for each in measured:
            if each.workload != workload or each.runner in ("cpu", "systolic-warm"):
                continue
            ratio, colour = (
                each.step_ms / base,
                "#2563eb" if each.runner.startswith("systolic") else "#9ca3af",
            )
            width, label = UNIT * min(ratio, WIDEST), f"{ratio:.2f}" + " (cut off)" * (ratio > WIDEST)
            parts += [
                f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{each.runner}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="{ROW - 4}" fill="{colour}"/>',
                f'<text x="{LEFT + max(width, UNIT) + 6:.0f}" y="{y + 11}">{label}</text>',
            ]
            y += ROW
        y += 8
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="750" height="{y}"',
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="16">Step time over that of PyTorch on the CPU. None is from a TPU.</text>',
    ]
    return "\n".join([*head, *parts, f'<path d="M{LEFT + UNIT} 24V{y}" stroke="#dc2626"/>', "</svg>\n"])
