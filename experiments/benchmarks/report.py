"""The tables of docs/performance.md and of the README, and the chart, from the saved results."""

import re
import statistics

from results import KINDS, best

# A group is the rows of a section whose names end in a certain way.
GROUPS = {
    "`svd`, `pca` and `eigsh`, other shapes": ("shapes", ""),
    "The same, on the work they are tuned for": ("targets", ""),
    "Every function, large and jitted": ("functions", "jitted"),
    "The same, under `grad`": ("functions", "grad"),
    "The same, sparse": ("functions", "sparse"),
    "Small input in `scan`": ("loops", "scan"),
    "Small input in `vmap`": ("loops", "vmap"),
    "`svd`, every side at its loosest sufficient setting": ("loosest", ""),
}
SLOWER = 0.95  # Nearer to 1, a ratio prints as 1.0.


def ms(seconds):
    return "fails" if seconds is None else f"{float(f'{seconds * 1e3:.3g}'):g}"


def times(ratio):
    text = f"{ratio:.{2 if ratio < SLOWER else 1 if ratio < 10 else 0}f}x"
    return f"**{text}**" if ratio < SLOWER else text


def against(record, kinds=KINDS, named=True):
    if record is None:
        return ""
    if found := best(record, kinds):
        return times(found[0]) + f" {found[1]}" * named
    return "**fails**" if record["seconds"] is None else "-"


def lines(record):
    """A record, for the terminal."""
    notes = [f"first call {record['first']:.2f} s"]
    notes += [f"error {record['miss']:.1g} of the limit"] if "miss" in record else []
    notes += [f"{key} {record[key]}" for key in ("setting", "target") if key in record]
    found = [f"jaxsvd, ms: {ms(record['seconds'])} ({', '.join(notes)})"]
    for kind in KINDS:
        if peers := "; ".join(f"{name} {ms(time)}" for name, time in record[kind].items()):
            found += [f"{kind}, {against(record, [kind], False).strip('*')}: {peers}"]
    return "\n".join(f"    {line}" for line in found)


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def members(run, section, ending=""):
    records = run.records.items()
    return [record for (s, name), record in records if s == section and name.endswith(ending)]


def ratios(records, kinds=KINDS):
    return sorted((found[0], r["name"]) for r in records if (found := best(r, kinds)))


def median(records, kinds=KINDS):
    found = ratios(records, kinds)
    return times(statistics.median(ratio for ratio, _ in found)) if found else "-"


def spread(records, named):
    """The median, the geometric mean and the worst row, which is a failure if there is one."""
    if not (found := ratios(records)):
        return ["-", "-", "**fails**" if any(r["seconds"] is None for r in records) else "-"]
    failed = [record["name"] for record in records if record["seconds"] is None]
    worst, name = (f"**{len(failed)} failed**", failed[0]) if failed else found[0]
    mean = times(statistics.geometric_mean(ratio for ratio, _ in found))
    return [median(records), mean, (worst if failed else times(worst)) + f": {name}" * named]


def summary(runs, brief):
    newest, oldest = runs[0], runs[1:][-1:]
    header = ["Work", "Rows", "Median", "Geometric mean", "Worst"]
    header += [] if brief else ["Median, libraries", "Median, formulas"]
    header += [f"JAX {run.header['jax']}: median, mean, worst" for run in oldest]
    rows = []
    for title, group in GROUPS.items():
        if records := members(newest, *group):
            row = [title, str(len(records)), *spread(records, named=not brief)]
            row += [] if brief else [median(records, [kind]) for kind in KINDS]
            rows += [row + [", ".join(spread(members(run, *group), False)) for run in oldest]]
    return f"On {newest.header['device']}, JAX {newest.header['jax']}:\n\n{markdown(header, rows)}"


def by_row(runs, section):
    records, oldest = members(runs[0], section), runs[1:][-1:]
    extra = {
        "targets": {"Target": lambda record: f"{record['target']:g}x"},
        "loosest": {"`tol`": lambda record: f"{record['setting']['tol']:g}"},
    }.get(section, {})
    header = ["Work", *extra, "ms", "First call, s", "Best library", "Best formula"]
    rows = [
        [
            record["name"],
            *(cell(record) for cell in extra.values()),
            ms(record["seconds"]),
            f"{record['first']:.1f}",
            *(against(record, [kind]) for kind in KINDS),
            *(against(run.records.get((section, record["name"])), named=False) for run in oldest),
        ]
        for record in records
    ]
    return markdown(header + [f"JAX {run.header['jax']}" for run in oldest], rows)


def by_function(runs, section, ways):
    """A line a function, and a column for each way of calling it."""
    records, oldest = members(runs[0], section), runs[1:][-1:]

    def across(run, function):
        return [run.records.get((section, f"{function}, {way}")) for way in ways]

    def cell(record):
        if record is None or record["seconds"] is None:
            return against(record)
        peers = [against(record, [kind]) for kind in KINDS if best(record, [kind])]
        return f"{ms(record['seconds'])}: {'; '.join(peers) or 'no accurate peer'}"

    rows = []
    for function in dict.fromkeys(record["name"].partition(",")[0] for record in records):
        found = across(runs[0], function)
        shapes = "; ".join(dict.fromkeys(record["input"] for record in found if record))
        firsts = ", ".join(f"{record['first']:.1f}" for record in found if record)
        old = [
            ", ".join(against(record, named=False) for record in across(run, function) if record)
            for run in oldest
        ]
        rows.append([function, shapes, *map(cell, found), firsts, *old])
    header = ["Function", "Input", *(f"{title}, ms" for title in ways.values()), "First calls, s"]
    return markdown(header + [f"JAX {run.header['jax']}" for run in oldest], rows)


def first_calls(runs):
    def first(record):
        text = f"{record['first']:.2g}"
        return f"**{text}**" if record["first"] > (record["target"] or float("inf")) else text

    oldest = runs[1:][-1:]
    rows = [
        [
            record["name"],
            f"{record['target']:g}" if record["target"] else "",
            first(record),
            ms(record["seconds"]),
            *(first(run.records["first", record["name"]]) for run in oldest),
        ]
        for record in members(runs[0], "first")
    ]
    header = ["Job", "Target, s", "First run, s", "Second run, ms"]
    return markdown(header + [f"JAX {run.header['jax']}: first run, s" for run in oldest], rows)


def tables(devices):
    """The generated part of each page. Only the first device has its rows in full."""
    if not devices:
        return dict.fromkeys(["README.md", "docs/performance.md"], "No results are saved.")
    runs = next(iter(devices.values()))
    large, small = {"jitted": "Jitted", "grad": "`grad`", "sparse": "Sparse"}, ("scan", "vmap")
    parts = [
        *(summary(runs, brief=False) for runs in devices.values()),
        "![The fastest peer's time over jaxsvd's, for each row](images/performance.png)",
        "### First calls",
        first_calls(runs),
        "### Other shapes",
        by_row(runs, "shapes"),
        "### The work that is tuned for",
        by_row(runs, "targets"),
        "### Every function",
        by_function(runs, "functions", large),
        "### Small input",
        by_function(runs, "loops", {way: f"`{way}`" for way in small}),
        "### At the loosest sufficient setting",
        by_row(runs, "loosest"),
    ]
    brief = [summary(runs, brief=True) for runs in devices.values()]
    return {"README.md": "\n\n".join(brief), "docs/performance.md": "\n\n".join(parts)}


def chart(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    ax = figure.subplots()
    styles = (-0.15, "#0072b2"), (0.15, "#e69f00")
    for run, (shift, color) in zip(runs[:1] + runs[1:][-1:], styles, strict=False):
        found = [[x for x, _ in ratios(members(run, *group))] for group in GROUPS.values()]
        dots = [(x, i + shift) for i, group in enumerate(found) for x in group]
        bars = [(statistics.median(group), i + shift) for i, group in enumerate(found) if group]
        label = f"JAX {run.header['jax']}"
        ax.scatter(*zip(*dots, strict=True), 22, color, alpha=0.6, linewidths=0, label=label)
        ax.scatter(*zip(*bars, strict=True), 130, "black", marker="|")
    ax.set(xscale="log", xlabel="The fastest peer's time over jaxsvd's; bars are medians")
    ax.set_yticks(range(len(GROUPS)), [title.replace("`", "") for title in GROUPS])
    ax.set_ylim(len(GROUPS) - 0.5, -0.5)
    low, high = ax.get_xlim()
    ticks = [x for x in (0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 100) if low <= x <= high]
    ax.set_xticks(ticks, [f"{x:g}x" for x in ticks])
    ax.minorticks_off()
    ax.grid(axis="x", color="0.92")
    ax.set_axisbelow(True)
    ax.axvline(1, color="0.4", linewidth=1, zorder=0.8)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def pages(devices, root):
    """Each page's path, and its text with the tables between its two markers replaced."""
    marked = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
    for name, text in tables(devices).items():
        before, after = marked.split((root / name).read_text("utf-8"))
        yield root / name, f"{before}\n{text}\n\n{after}"


def publish(devices, root):
    for path, text in pages(devices, root):
        path.write_text(text, "utf-8")
    if devices:
        chart(next(iter(devices.values())), root / "docs/images/performance.png")
