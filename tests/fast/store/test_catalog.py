import itertools

import pytest

from tpunb import Save, SaveError
from tpunb.store import catalog
from tpunb.store.catalog import Catalog, data_folder
from tpunb.store.files import Files


def make(folder, name, at):
    own = Catalog(str(folder))
    new = own.begin(name, at)
    Files(data_folder(str(folder), new)).write("part", b"whole")
    own.commit(Save(id=new, at=at, hosts=1))


def test_two_automatic_saves_stay_and_the_newest_of_each_name_even_if_the_clock_goes_back(tmp_path):
    for name, at in [("a", 10), (None, 11), (None, 12), ("a", 13), ("b", 14), (None, 1)]:
        make(tmp_path, name, at)
    saves = Catalog(str(tmp_path)).saves()
    assert [save.at for save in saves] == [12, 13, 14, 1]
    assert sorted(path.name for path in (tmp_path / "data").iterdir()) == sorted(
        s.id for s in saves
    )
    assert catalog.find(saves, None).at == 1 and len(catalog.ids_called(saves, ["auto", "b"])) == 3
    with pytest.raises(SaveError, match=r"no save called c\.\n  It has: auto-\S+, a, b, auto"):
        catalog.ids_called(saves, ["a", "c"])


@pytest.mark.parametrize("name", [None, "mine"])
def test_a_death_before_any_write_leaves_whole_saves_and_the_next_clears_up(name, tmp_path):
    for allowed in itertools.count():
        folder, writes = tmp_path / str(allowed), itertools.count()
        make(folder, name, 1), make(folder, name, 2)

        def dying(method, writes=writes, allowed=allowed):
            return lambda *given: method(*given) if next(writes) < allowed else 1 / 0

        with pytest.MonkeyPatch.context() as patch:
            for method in ("write", "delete_folder"):
                patch.setattr(Files, method, dying(getattr(Files, method)))
            try:
                make(folder, name, 3)
                break
            except ZeroDivisionError:
                pass
        saves = Catalog(str(folder)).saves()
        assert saves[-1].at in (2, 3) and all(
            (folder / "data" / s.id / "part").exists() for s in saves
        )
        make(folder, name, 4)
        assert len(list((folder / "data").iterdir())) == (1 if name else 2)
    assert allowed == 6


@pytest.mark.parametrize(
    ("text", "damage"), [("", "damaged"), ("[]", "damaged"), ('{"format": 2}', "a newer tpunb")]
)
def test_a_record_that_cannot_be_read_is_listed_by_name_and_never_pruned(text, damage, tmp_path):
    make(tmp_path, None, 1)
    [record] = tmp_path.glob("catalog/*.json")
    record.write_text(text)
    for at in (2, 3, 4):
        make(tmp_path, None, at)
    first, *rest = Catalog(str(tmp_path)).saves()
    assert first.name == record.stem and damage in first.damage and len(rest) == 2


def test_the_last_save_of_a_variable_that_later_ones_leave_out_stays():
    good = [Save(id=f"auto-{n}", variables=["w"]) for n in range(2)]
    *bad, new = [Save(id=f"auto-{n}", left_out={"w": "donated"}) for n in range(2, 5)]
    assert catalog.outdated([*good, *bad, new], new) == ["auto-0", "auto-2"]


def test_a_wake_takes_a_later_named_save_only_if_it_is_of_the_same_session():
    auto, own, fresh = Save(id="auto-1"), Save(id="own@2"), Save(id="fresh@3", others=["auto-1"])
    assert catalog.to_wake_from([auto, own, fresh]) == own and not catalog.to_wake_from([own])


def test_a_save_that_another_slice_has_cleared_away_is_not_committed(tmp_path):
    own = Catalog(str(tmp_path))
    begun = own.begin(None, 1)
    make(tmp_path, None, 2)
    with pytest.raises(SaveError, match="Another slice of this name"):
        own.commit(Save(id=begun, hosts=1))
