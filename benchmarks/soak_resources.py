"""What the server holds while it is idle between rounds, and whether that ends flat."""

import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import psutil
from servers import mebibytes
from soak_faults import family
from soak_models import STORE_KIB

Sample = dict[str, float]

_GAUGES = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
# Each visit deletes its files, and a batch that has ended has no results but those.
_EMPTY_TABLES = ("files", "file_chunks", "batch_results")
_SIZED_TABLES = ("responses", "items", "conversations")
_KEPT_TABLES = (*_SIZED_TABLES, "events", "conversation_items")
_ORPHANED = """not exists (select 1 from tokenlane_items where parent = item.key)
and not exists (select 1 from tokenlane_responses where item.key in (last_input, last_output))"""
MUST_BE_ZERO = (
    *_GAUGES,
    *(f"{name} rows" for name in _EMPTY_TABLES),
    "overdue batches",
    "orphaned items",
)
# By a name's last word: how far it may rise, as an amount and as a share.
_SLACK = {"MiB": (8, 0), "descriptors": (6, 0), "threads": (8, 0), "rows": (50, 0.15)}
_SLACK["processes"] = (1, 0)  # A fork server starts with its first grammar.


def metric(metrics: str, name: str) -> float:
    values = re.findall(rf"^tokenlane:{name}\{{.*\}} (\S+)$", metrics, re.MULTILINE)
    assert values, f"there is no metric {name}"
    return max(map(float, values))


def sample(server: psutil.Process, metrics: str, store: Path) -> Sample:
    found = {name: metric(metrics, name) for name in _GAUGES}
    found["processes"] = len(server.children(recursive=True))
    roles = family(server)
    del roles["fork servers"]  # They come and go, and each job is a process of its own.
    for role, processes in roles.items():
        with suppress(psutil.NoSuchProcess):
            found[f"{role} MiB"] = round(mebibytes("VmRSS", *processes))
            found[f"{role} descriptors"] = sum(each.num_fds() for each in processes)
            found[f"{role} threads"] = sum(each.num_threads() for each in processes)
    with closing(sqlite3.connect(f"file:{store}?mode=ro", uri=True)) as database:

        def rows(table: str, condition: str = "true") -> int:
            query = f"select count(*) from tokenlane_{table} where {condition}"
            return database.execute(query).fetchone()[0]

        found |= {f"{table} rows": rows(table) for table in _EMPTY_TABLES}
        sizes = (f"(select total(size) from tokenlane_{x})" for x in _SIZED_TABLES)
        found["store KiB"] = round(
            database.execute(f"select {'+'.join(sizes)}").fetchone()[0] / 1024
        )
        found["orphaned items"] = rows("items as item", _ORPHANED)
        found["store rows"] = sum(map(rows, _KEPT_TABLES))
        # They go by age alone: two minutes after their window, at a sweep each minute.
        found["overdue batches"] = rows("batches", "expires_at < strftime('%s') - 200")
    return found


def growth(samples: list[Sample]) -> list[str]:
    """The end is compared with the middle, by when the caches and the store have filled."""
    faults = [
        f"{name} is {each[name]} after round {number}"
        for number, each in enumerate(samples, 1)
        for name in MUST_BE_ZERO
        if each[name]
    ]
    half = len(samples) // 2
    if (most := max(each["store KiB"] for each in samples)) > STORE_KIB * 1.1:
        faults.append(f"the store held {most} KiB")
    judged = samples[-1].keys() - {*MUST_BE_ZERO, "store KiB"}
    if samples[half]["store KiB"] < STORE_KIB * 0.9:
        print("The store was not full by the middle, so its rows need not be flat.")
        judged.remove("store rows")
    for name, last in samples[-1].items():
        if name in judged:
            amount, share = _SLACK[name.split()[-1]]
            middle = max(each[name] for each in samples[half - 1 : half + 1])
            if last > middle * (1 + share) + amount:
                faults.append(f"{name} rose from {middle} to {last}")
    return faults
