"""Two clients' slices save, lose, clear, wake, fork and end on one store, which fails now and then.

The lineage, the catalog and the policy are the real ones. A value is a number, so that a copy of a
variable or a file can be told from an older one.
"""

import contextlib
import itertools
import json
import random
from dataclasses import dataclass, field

import pytest

from tpunb import Save, SaveError
from tpunb.protocol.saves import Limits
from tpunb.store import retention
from tpunb.store.catalog import Catalog
from tpunb.store.lineage import FILE, Lineage

DAY = 86400
ITEMS = ["w", "opt", "./out.npy"]


class Memory:
    """A store that fails after so many writes."""

    def __init__(self):
        self.files, self.writes_left = {}, None

    def read(self, key):
        return self.files.get(key)

    def write(self, key, data):
        self._count()
        self.files.pop(key, None) if data is None else self.files.update({key: data})

    def names_in(self, folder):
        return [key[len(folder) + 1 :] for key in self.files if key.startswith(f"{folder}/")]

    def delete_folder(self, folder):
        self._count()
        self.files = {k: v for k, v in self.files.items() if not k.startswith(f"{folder}/")}

    def _count(self):
        if self.writes_left == 0:
            raise SaveError("No space left on device")
        self.writes_left = self.writes_left and self.writes_left - 1


@dataclass
class Line:
    """What its user has been told is saved: by item, the value and until when it must stay."""

    promised: dict = field(default_factory=dict)
    head: str | None = None


@dataclass
class Slice:
    lineage: Lineage
    line: Line
    values: dict = field(default_factory=dict)
    lost: set = field(default_factory=set)  # by tpunb, and not set anew in a save since
    left_out: set = field(default_factory=set)  # by its saves
    heard_at: float = 0  # by the store


class Sessions:
    def __init__(self):
        self.store = Memory()
        self.catalog = Catalog("", self.store)
        self.now, self.numbers = 1e9, itertools.count()
        self.slices, self.left = [None, None], []  # the lines of slices that have gone
        self.timed = []  # item, value and end
        self.asked = {}  # the saves that the user named

    def files_of(self, values):
        return [item for item in values if item.startswith(FILE)]

    def values_in(self, found):
        return json.loads(self.store.files[f"data/{found}/values"])

    @contextlib.contextmanager
    def failing_after(self, writes):
        self.store.writes_left = writes
        with contextlib.suppress(SaveError):
            yield
        self.store.writes_left = None

    def reserve(self, client, is_fresh, without):
        if self.slices[client]:
            return
        own = self.slices[client] = Slice(Lineage(f"job-{next(self.numbers)}"), Line())
        wake = retention.to_wake_from(self.catalog.tidy(self.now))
        assert wake or not any(line.promised for line in self.left)
        if is_fresh or not wake:
            return
        values = self.values_in(wake.save.id)
        own.values = {item: value for item, value in values.items() if item not in without}
        own.lineage.take_up(wake.save, self.files_of(values))
        own.lineage.found(wake.save, own.values)
        self.catalog.take_up(own.lineage.bookmark(self.now, Limits()))
        older = {item: self.values_in(found)[item] for item, found in wake.save.elsewhere.items()}
        own.line = Line(values | older, wake.save.id)
        own.lost, own.heard_at = own.line.promised.keys() - own.values.keys(), self.now
        for line in self.left:
            if line.head == wake.save.id:
                assert line.promised.items() <= own.line.promised.items()
        self.left = [line for line in self.left if line.head not in own.lineage.line]

    def set_value(self, client, item):
        if own := self.slices[client]:
            own.values[item] = next(self.numbers)

    def delete_value(self, client, item):
        if own := self.slices[client]:
            own.values.pop(item, None)

    def lose_or_clear(self, client, items):
        if own := self.slices[client]:
            gone = {item for item in items if own.values.pop(item, None) is not None}
            own.lineage.lose(gone, self.now)
            own.lost |= gone & own.line.promised.keys()

    def save(self, client, why, left_out, writes):
        if not (own := self.slices[client]):
            return
        self.now += 1
        left_out = left_out & own.values.keys()
        values = {item: value for item, value in own.values.items() if item not in left_out}
        files, name = self.files_of(values), f"n{next(self.numbers)}" if why == "named" else None
        with self.failing_after(writes):
            listing = self.catalog.tidy(self.now)
            new = self.catalog.begin(name, self.now, own.lineage.writer)
            self.store.write(f"data/{new}/values", json.dumps(values).encode())
            save = Save(id=new, why=why, at=self.now, worked_at=self.now, hosts=1)
            save.variables = [item for item in values if item not in files]
            save.left_out = dict.fromkeys(left_out, "donated")
            own.lineage.place(save, files, listing)
            self.catalog.commit(save, own.lineage.bookmark(self.now, Limits()))
            own.lineage.add(save, files)
            self.note_saved(own, save, values, left_out)
            self.catalog.put_bookmark(own.lineage.bookmark(self.now, Limits()))
            self.catalog.tidy(self.now)

    def note_saved(self, own, save, values, left_out):
        before, own.heard_at = own.line.promised, self.now
        self.timed += [
            (item, before[item], self.now + 7 * DAY, own.line)
            for item in own.lost & values.keys() & before.keys()
        ]
        own.lost -= values.keys()
        own.left_out = left_out | (own.left_out - values.keys())
        kept = {item: before[item] for item in (own.lost | own.left_out) & before.keys()}
        own.line.promised, own.line.head = kept | values, save.id
        if not save.is_automatic:
            self.asked[save.id] = values

    def end(self, client, how, writes):
        if not (own := self.slices[client]):
            return
        self.slices[client] = None
        bookmark = own.lineage.bookmark(self.now, Limits())
        is_recorded = False
        with self.failing_after(writes):
            if how != "died" and bookmark.saves:
                self.catalog.put_bookmark(bookmark.model_copy(update={"state": how}))
                is_recorded = True
                self.catalog.tidy(self.now)
        if is_recorded and how == "hibernated":
            self.left.append(own.line)
        elif is_recorded:
            self.timed += [(*pair, self.now + 7 * DAY, None) for pair in own.line.promised.items()]
        elif own.heard_at:  # with no word of its end, its bookmark holds for a week
            self.timed += [
                (*pair, own.heard_at + 7 * DAY, None) for pair in own.line.promised.items()
            ]
        self.timed = [entry for entry in self.timed if entry[3] is not own.line or is_recorded]

    def wait(self, days):
        """No slice is held for over a week without a save."""
        self.now += days * DAY
        for client, own in enumerate(self.slices):
            if own and own.lineage.head:
                self.catalog.put_bookmark(own.lineage.bookmark(self.now, Limits()))
                own.heard_at = self.now
            elif own:
                self.slices[client] = None
        self.catalog.tidy(self.now)

    def no_last_copy_has_gone(self):
        saves = self.catalog.listing().saves
        copies = {pair for save in saves for pair in self.values_in(save.id).items()}
        held = [own.line for own in self.slices if own and own.heard_at]
        for line in [*held, *self.left]:
            assert line.promised.items() <= copies
        assert {(item, value) for item, value, end, _ in self.timed if self.now < end} <= copies
        assert self.asked.keys() <= {save.id for save in saves}

    def check_nothing_stays_for_ever(self):
        """Once every line is released, only what was asked for stays."""
        for client in (0, 1):
            self.end(client, "released", None)
        while retention.to_wake_from(self.catalog.listing()):
            self.reserve(0, False, set())
            self.end(0, "released", None)
        left = self.catalog.tidy(self.now + 8 * DAY)
        named_ends = {found for s in left.saves if s.why == "named" for found in s.ancestors}
        assert all(save.why != "autosave" or save.id in named_ends for save in left.saves)


def act(sessions, chance):
    client, item = chance.randrange(2), chance.choice(ITEMS)
    some = set(chance.sample(ITEMS, chance.choice([0, 0, 0, 1, 2])))
    writes = chance.randrange(8) if chance.random() < 0.15 else None
    if not sessions.slices[client]:
        return sessions.reserve(client, chance.random() < 0.15, some)
    match chance.choices(range(6), [8, 1, 2, 9, 2, 1])[0]:
        case 0:
            sessions.set_value(client, item)
        case 1:
            sessions.delete_value(client, item)
        case 2:
            sessions.lose_or_clear(client, some or {"w", "opt"})
        case 3:
            [why] = chance.choices(["autosave", "asked", "named"], [10, 1, 1])
            sessions.save(client, why, some, writes)
        case 4:
            sessions.end(
                client, chance.choice(["hibernated", "hibernated", "released", "died"]), writes
            )
        case 5:
            sessions.wait(chance.choice([1, 3, 8]))


@pytest.mark.parametrize("batch", range(3))
def test_a_last_copy_goes_only_when_the_user_deletes_it_or_its_time_is_up(batch):
    for seed in range(50 * batch, 50 * (batch + 1)):
        print("seed", seed)
        sessions, chance = Sessions(), random.Random(seed)
        for _ in range(80):
            act(sessions, chance)
            sessions.no_last_copy_has_gone()
        sessions.check_nothing_stays_for_ever()
