"""Reads the runs of slices that have gone, from the head's disk and stores, as a job."""

from __future__ import annotations

import base64
import importlib.util
import sys
import zlib

from pydantic import BaseModel

from tpunb.errors import TpunbError
from tpunb.protocol.runs import RunRecord
from tpunb.store.addresses import bucket_store, session_folder
from tpunb.store.query import ANSWER, LACKS_TENSORSTORE
from tpunb.store.runs import RunArchive, head_folder


class RunsQuery(BaseModel, defer_build=True):
    owners: list[str]
    stores: list[str] = []  # each is an owner's folder
    known: list[str] = []
    series_of: RunRecord | None = None  # in place of the records


class RunsAnswer(BaseModel, defer_build=True):
    records: list[RunRecord] = []
    series: str | None = None  # in Base64
    problems: list[str] = []


def answer(query: RunsQuery) -> RunsAnswer:
    buckets = [session_folder(b, owner, "") for owner in query.owners if (b := bucket_store())]
    found, by_id = RunsAnswer(), dict[str, RunRecord]()
    # The head's copy is first, and never the older one.
    given = [own.rstrip("/") for own in [*map(head_folder, query.owners), *query.stores, *buckets]]
    # In a bucket, records can also lie behind a second slash, which some stores refuse to list.
    doubled = [f"{address}/" for address in given if "://" in address]
    for address in dict.fromkeys([*given, *doubled]):
        if "://" in address and not importlib.util.find_spec("tensorstore"):
            sys.exit(LACKS_TENSORSTORE)
        try:
            if not query.series_of:
                by_id |= {r.id: r for r in RunArchive(address).records({*query.known, *by_id})}
            elif data := RunArchive(address).series(query.series_of):
                return RunsAnswer(series=base64.b64encode(data).decode())
        except (TpunbError, OSError) as error:
            if address in given:
                found.problems.append(f"{address} cannot be read: {error}")
    found.records = list(by_id.values())
    return found


def encode(found: RunsAnswer) -> str:
    return base64.b64encode(zlib.compress(found.model_dump_json().encode(), 1)).decode()


def decode(line: str) -> RunsAnswer:
    return RunsAnswer.model_validate_json(zlib.decompress(base64.b64decode(line)))


if __name__ == "__main__":
    print(ANSWER + encode(answer(RunsQuery.model_validate_json(sys.argv[1]))))
