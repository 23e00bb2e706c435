"""Time jaxsvd beside its peers, with every side checked against a float64 reference.

    python experiments/benchmarks/run.py                                # measure everything
    python experiments/benchmarks/run.py --resume                       # only the missing rows
    python experiments/benchmarks/run.py --only functions --match cca   # these rows again
    python experiments/benchmarks/run.py --publish                      # only rewrite the docs

Each row is saved as soon as it is measured. docs/performance.md describes the method.
"""

import argparse
import os
import re
import time
from pathlib import Path

# PyTorch and CuPy share the card with JAX.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import estimators
import first_calls
import functions
import jax
import report
import results
import spectra
from measure import measure

HERE = Path(__file__).parent
SECTIONS = {
    "targets": lambda data, small: [*spectra.targets(data, small), *estimators.targets()],
    "shapes": spectra.shapes,
    "loosest": spectra.loosest,
    "functions": functions.functions,
    "loops": functions.loops,
}


def rows(sections=SECTIONS, data=None, small=False):
    for section in sections:
        for row in SECTIONS[section](data, small):
            yield row._replace(input=row.input.shrunk()) if small else row


def command_line(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, flag = parser.add_argument, {"action": "store_true"}
    sections = [*SECTIONS, first_calls.SECTION]
    add("--only", nargs="+", choices=sections, default=sections, help="sections")
    add("--match", default="", metavar="REGEX", help="rows, by their printed names")
    add("--list", **flag, help="print the names of the rows, and measure nothing")
    add("--resume", **flag, help="skip the rows that are already saved")
    add("--data", type=Path, metavar="FOLDER", help="real matrices, as the docs name them")
    add("--small", **flag, help="tiny inputs, to check the suite; saved only with --results")
    add("--no-save", **flag, help="only print")
    add("--results", type=Path, metavar="FOLDER", help="in place of results/ beside this script")
    add("--cache", type=Path, default=HERE / ".cache", metavar="FOLDER", help="for inputs")
    add("--publish", **flag, help="rewrite the tables and the chart from the saved results")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = command_line(arguments)
    folder = options.results or HERE / "results"
    if options.publish:
        return report.publish(results.load_all(folder), HERE.parents[1])
    jax.config.update("jax_enable_compilation_cache", False)
    run = results.Run.here(folder)
    save = not options.no_save and (options.results or not options.small)
    jobs = first_calls.JOBS if first_calls.SECTION in options.only and not options.small else []
    sections = [section for section in options.only if section in SECTIONS]
    chosen = [
        row
        for row in [*rows(sections, options.data, options.small), *jobs]
        if re.search(options.match, row.name.replace("`", ""))
        and not (options.resume and (row.section, row.name) in run.records)
    ]
    if not chosen and not options.resume:
        raise SystemExit(f"No row matches {options.match!r}; --list prints their names")
    failures = 0
    for row in chosen:
        print(f"{row.section}: {row.name.replace('`', '')}", flush=True)
        if not options.list:
            start = time.perf_counter()
            cache = None if options.small else options.cache
            record = measure(row, cache) if row.section in SECTIONS else first_calls.measure(row)
            print(f"{report.lines(record)}    ({time.perf_counter() - start:.1f} s)", flush=True)
            failures += record["seconds"] is None
            if save:
                run.save(record)
    if failures:
        raise SystemExit(f"jaxsvd failed {failures} of {len(chosen)} rows")


if __name__ == "__main__":
    main()
