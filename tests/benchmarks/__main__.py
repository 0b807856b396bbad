"""`make bench`: prints the tables of docs/internals/performance.md, and draws its chart."""

import argparse
import json
from pathlib import Path

from tests.benchmarks import after_training, chart, limits, live, object_store, planning
from tests.benchmarks.bench import Bench, ratio, seconds
from tests.benchmarks.jobs import JOBS
from tests.benchmarks.stages import STAGES


def planned(row):
    """Make a row of `planning`, which compares two costs, one of this table."""

    def rows(bench):
        runner = planning.Runner(bench.folder, 1 if bench.short else min(bench.repeats, 3))
        for title, (took, rss), other, (its_time, its_rss) in row(runner):
            shares = f"{took / its_time:.2f} of the time and {rss / its_rss:.2f} of the memory"
            yield title, f"{took:.1f} s, {rss / 1e6:.0f} MB. {other}: ours takes {shares}"

    return rows


FURTHER = {
    **{name: planned(row) for name, row in planning.ROWS.items()},
    "disk": limits.disk_to_disk,
    "s3": object_store.s3,
    "live": lambda bench: live.rows(bench.folder, bench.repeats),
    "diff": limits.diff,
    "huge": limits.one_huge_tensor,
    "lora": after_training.lora,
    "average": after_training.average,
}
SHORT = ("dcp", "tp8", "cast", "small", "dry-run", "disk", "s3", "live")
PROFILED = ("dcp", "tp8", "metaseq", "metaseq-merge", "small")
COLUMNS = (
    "Job",
    "Time",
    "Over `cp -r`",
    "Synced, over `cp -r; sync`",
    "RSS",
    "Peer",
    "Peer over ours",
    "Peer's RSS",
)


def say(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def say_heading(*columns):
    print()
    say(*columns)
    say(*["---"] * len(columns))


def say_job(job, result):
    peer = ["", "", ""]
    if job.peer:
        slower, rss = ratio(result, "peer", "ours"), result["peer"]["rss"]
        peer = [f"`{job.peer}`", f"{slower:.1f}", f"{rss / 1e9:.1f} GB"]
    say(
        job.title,
        f"{seconds(result, 'ours'):.2f} s",
        f"{ratio(result, 'ours', 'cp'):.2f}",
        f"{ratio(result, 'ours+sync', 'cp+sync'):.2f}" if "cp+sync" in result else "",
        f"{max(result[name]['rss'] for name in result if name.startswith('ours')) / 1e6:.0f} MB",
        *peer,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of {[*JOBS, *FURTHER]}")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="needs 60 GB")
    parser.add_argument("--repeats", type=int, help="by default 5, or 2 with --short")
    parser.add_argument("--short", action="store_true", help=f"a brief run of {[*SHORT]}")
    arguments = parser.parse_args()
    names = arguments.names or (SHORT if arguments.short else [*JOBS, *FURTHER])
    if unknown := set(names) - JOBS.keys() - FURTHER.keys():
        parser.error(f"no benchmark is called {unknown}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    repeats = arguments.repeats or (2 if arguments.short else 5)
    bench = Bench(arguments.folder.absolute(), repeats, arguments.short)

    results = {}
    if JOBS.keys() & set(names):
        say_heading(*COLUMNS)
    for job in (JOBS[name] for name in names if name in JOBS):
        results[job.title] = bench.run(job)
        say_job(job, results[job.title])
        (bench.folder / "results.json").write_text(json.dumps(results, indent=1))
        (bench.folder / "performance.svg").write_text(chart.svg(results))
    if profiled := [name for name in PROFILED if name in names and not bench.short]:
        say_heading("Job", *STAGES)
    for job in map(JOBS.get, profiled):
        say(job.title, *(f"{took:.2f} s" for took in bench.stages(job)))
    say_heading("Measure", "Result")
    for name in filter(FURTHER.__contains__, names):
        for row in FURTHER[name](bench):
            say(*row)
    bench.clear()


if __name__ == "__main__":
    main()
