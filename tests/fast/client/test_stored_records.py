"""This machine's records, as each format wrote them."""

import shutil
from pathlib import Path

from tests.helpers import REPO
from tpunb import settings
from tpunb.client.reserving import registry
from tpunb.client.reserving.local_records import key_of
from tpunb.client.saves import records


def install(fixture, folder):
    (settings.state_dir() / folder).mkdir(exist_ok=True)
    place = settings.state_dir() / folder / f"{key_of('local', 'train')}.json"
    shutil.copy(REPO / "tests/data/records" / fixture, place)


def test_a_session_record_of_format_1_opens_whole():
    install("session-1.json", "sessions")
    record = records.find("local", "train")
    assert record in records.unreleased() and record.excluded == {Path("/home/ada/code"): ["data/"]}
    assert (record.owner, record.store, record.store_id) == ("ada", "gs://bucket/tpunb", None)
    assert (record.save.name, record.save.step) == ("fixture", "with step = 12")


def test_a_slice_record_of_format_1_opens_whole():
    install("slice-1.json", "slices")
    record = registry.find("local", "train")
    assert (record.secret, record.is_added, record.notebook_inode) == ("made-up", True, 42)
