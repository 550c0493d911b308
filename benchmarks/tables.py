"""The docs' tables, from the CSV files in results/."""

import csv
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from statistics import median

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- benchmarks/refresh.py writes everything below. -->"
HEADLINE = "criteo:4096"
DEVICES = "cuda", "cpu"

Row = dict[str, str]


def read(pattern: str) -> list[Row]:
    """A row's `setting` says what was not the default."""
    rows = []
    for path in sorted(RESULTS.glob(f"{pattern}.csv"), key=lambda path: len(path.name)):
        device, _, variant = path.stem.partition("-")
        setting = {"setting": variant if device in DEVICES else ""}
        rows += [setting | row for row in csv.DictReader(path.read_text().splitlines())]
    return rows


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> dict[Hashable, list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def markdown(header: list[str], rows: Iterable[list[str]], texts: int = 2) -> str:
    """The first `texts` columns are words, and the others numbers."""
    rule = ["---"] * texts + ["--:"] * (len(header) - texts)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, rule, *rows])


def time(text: str) -> str:
    return f"{float(text):,.0f}" if text else "-"


def speedup(row: Row) -> float:
    return float(row["speedup"] or "inf")


def ratio(row: Row | None) -> str:
    if row is None or not row["speedup"]:
        return "-"
    return f"**{speedup(row):.2g}**" if speedup(row) < 0.995 else f"{speedup(row):.1f}"


def what(row: Row) -> tuple[str, str]:
    return f"`{row['subject']}`", row["mode"] + (", graph" if row["launch"] == "graph" else "")


def where(row: Row) -> str:
    setting = row["setting"] or row["dtype"].removeprefix("float32")
    return f"{row['workload']}:{row['batch']} {setting}".strip()


def on_hardware(rows: list[Row]) -> str:
    return f"On {rows[0]['hardware']}"


def named_workloads(rows: list[Row]) -> str:
    """The headline shape in full, then the ratio alone on every other."""
    columns = {
        title: {what(row): row for row in part} for title, part in grouped(rows, where).items()
    }
    headline = columns.pop(HEADLINE)
    times = ["ours_us", "eager_us", "compiled_us", "floor_us"]
    peaks = ["ours_peak_bytes", "stock_peak_bytes"]
    full = markdown(
        ["", "pass", "ratio", "ours", "eager", "compiled", "floor", "our MB", "stock MB"],
        (
            [
                *key,
                ratio(row),
                *(time(row[name]) for name in times),
                *(f"{int(row[name]) / 1e6:.1f}" for name in peaks),
            ]
            for key, row in headline.items()
        ),
    )
    ratios = markdown(
        ["", "pass", *map(str, columns)],
        ([*key, *(ratio(column.get(key)) for column in columns.values())] for key in headline),
    )
    return (
        f"{on_hardware(rows)}. {HEADLINE} in float32, times in microseconds:\n\n{full}\n"
        f"Ratios on the other workloads:\n\n{ratios}"
    )


def sweep(rows: list[Row]) -> str:
    lines = []
    large = [row for row in rows if int(row["batch"]) >= 500]
    for key, part in grouped(large, what).items():
        worst, typical = min(part, key=speedup), median(map(speedup, part))
        floor = median(float(row["share_of_floor"]) for row in part)
        met = f"{sum(speedup(row) >= 2 for row in part)} of {len(part)}"
        cells = [*key, where(worst), ratio(worst), f"{typical:.1f}", met, f"{floor:.0%}"]
        lines.append((typical, cells))
    header = ["", "pass", "worst shape", "its ratio", "median", "at 2 or more", "floor / ours"]
    return (
        f"{on_hardware(rows)}. Of {len(rows):,} cases, these are the {len(large):,} with 500 "
        "samples or more. Ratios are to eager PyTorch, lowest median first:\n\n"
        + markdown(header, (cells for _, cells in sorted(lines)), texts=3)
    )


def losses(rows: list[Row]) -> str:
    def case(row: Row) -> str:
        stock = min(float(row[name] or "inf") for name in ("eager_us", "compiled_us"))
        return f"{where(row)} ({speedup(row):.2f}, +{float(row['ours_us']) - stock:,.0f})"

    lost = grouped((row for row in rows if speedup(row) < 1), what)
    lines = [[*key, "; ".join(map(case, sorted(part, key=speedup)))] for key, part in lost.items()]
    return (
        f"We lose {sum(map(len, lost.values()))} of the {len(rows):,} cases of ops and models "
        "above. Each has its ratio, and how many microseconds we are behind. Losses to peers and "
        "through other interfaces are in bold in their own tables.\n\n"
        + markdown(["", "pass", "shapes"], lines, texts=3)
    )


def peers(rows: list[Row], header: tuple[str, ...] = ("peer", "job", "ours", "peer's")) -> str:
    lines = (
        [
            f"{row['peer']} {row['version']}",
            row["job"] + (f": {row['note']}" if row["note"] else ""),
            *(ratio(row), time(row["ours_us"]), time(row["peer_us"])),
        ]
        for row in rows
    )
    table = markdown([*header[:2], "ratio", *header[2:]], lines)
    return f"{on_hardware(rows)}. {HEADLINE}, times in microseconds:\n\n{table}"


def other_calls(rows: list[Row]) -> str:
    words = ["subject", "shape", "job", "against"]
    lines = (
        [*(row[name] for name in words), ratio(row), time(row["ours_us"]), time(row["other_us"])]
        for row in rows
    )
    table = markdown(["", *words[1:], "ratio", "ours", "other"], lines, texts=4)
    return f"{on_hardware(rows)}. Times in microseconds:\n\n{table}"


def results(device: str) -> str:
    named, swept = read(f"{device}*"), read(f"sweep-{device}")
    sections = [
        ("Ops and models", named_workloads, named),
        ("Peers", peers, read(f"peers-{device}")),
        ("Serving", other_calls, read(f"serving-{device}")),
        ("Other shapes", sweep, swept),
        ("Other interfaces", other_calls, read(f"interfaces-{device}")),
        ("Every loss", losses, named + swept),
    ]
    text = "".join(f"\n### {title}\n\n{table(rows)}" for title, table, rows in sections if rows)
    return text and f"\n## {device.upper()} results\n\nLosses are in bold.\n{text}"


def pages() -> dict[Path, str]:
    """The whole text of each page that has generated tables."""
    gains = filter(None, (read(f"migration-{device}") for device in DEVICES))
    header = "library", "case", "after", "before"
    generated = {
        DOCS / "benchmarks.md": "".join(map(results, DEVICES)),
        DOCS / "migration.md": "".join(f"\n{peers(rows, header)}" for rows in gains),
    }
    return {
        page: f"{page.read_text().partition(MARK)[0]}{MARK}\n{text}"
        for page, text in generated.items()
    }
