"""Formats numbers, durations and sizes for people to read."""


def amount(value: float) -> str:
    """Format a number to three significant digits, with no exponent."""
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 0.001 else f"{value:.6f}".rstrip("0.") or "0"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.0009995 else ("µs", 1e6)
    return f"{amount(round(seconds * scale, 2))} {unit}"


def size(count: float) -> str:
    units = ("B", "KiB", "MiB", "GiB")
    power = sum(count >= 1024**power for power in range(1, len(units)))
    return f"{amount(count / 1024**power)} {units[power]}"
