"""Figures as Markdown tables."""

import math


def number(value):
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(headers, rows):
    """The first column holds labels; the others hold numbers or text, and are set to the right."""
    lines = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in [headers, *rows]]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    for label, *cells in lines:
        print("|", " | ".join([label.ljust(first), *map(str.rjust, cells, widths)]), "|")
    print()
