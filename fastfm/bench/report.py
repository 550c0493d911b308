"""Results as a table for people and as CSV."""

from dataclasses import asdict

from fastfm.bench.measure import Result

_LINE = "{:<22}{:<17}{:<27}{:<6}{:>9} {:>9} {:>9} {:>7} {:>6} {:>8} {:>8}"
HEADER = _LINE.format(
    *("", "pass", "workload", "", "ours us", "eager us", "compiled"),
    *("ratio", "floor", "ours MB", "stock MB"),
)
LEGEND = (
    "Each pass includes the forward. ratio: the faster of eager and compiled PyTorch, over ours.\n"
    "floor: the time that memory and arithmetic need at this machine's rates, as a share of ours.\n"
    "MB: peak memory of a call. -: not run; torch.compile has no sparse gradients."
)


def _shown(number: float | None, form: str) -> str:
    return "-" if number is None else form.format(number)


def table_line(result: Result) -> str:
    case = result.case
    return _LINE.format(
        case.subject,
        case.mode,
        f"{case.workload}:{case.batch}",
        "graph" if result.launch == "graph" else "",
        *(_shown(time, "{:,.1f}") for time in (result.ours, result.eager, result.compiled)),
        _shown(result.speedup, "{:.1f}x"),
        f"{result.floor / result.ours:.0%}",
        *(f"{size / 1e6:.1f}" for size in (result.our_bytes, result.stock_bytes)),
    )


def csv_row(result: Result, hardware: str) -> dict[str, object]:
    figures = {
        "ours_us": result.ours,
        "eager_us": result.eager,
        "compiled_us": result.compiled,
        "speedup": result.speedup,
        "floor_us": result.floor,
        "zeroing_us": result.zeroing,
        "share_of_floor": result.floor / result.ours,
    }
    return {
        **asdict(result.case),
        "launch": result.launch,
        **{name: None if x is None else round(x, 2) for name, x in figures.items()},
        "ours_peak_bytes": result.our_bytes,
        "stock_peak_bytes": result.stock_bytes,
        "hardware": hardware,
    }
