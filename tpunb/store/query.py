"""Lists and deletes a session's saves while it has no slice. On a cluster, it runs as a job."""

from __future__ import annotations

import importlib.util
import os
import sys

from pydantic import BaseModel

from tpunb.errors import SaveError, TpunbError
from tpunb.protocol import messages as m
from tpunb.protocol.saves import Save
from tpunb.store.addresses import bucket_store, session_folder
from tpunb.store.catalog import Catalog, ids_called

ANSWER = "tpunb saves: "
LACKS_TENSORSTORE = "tpunb needs TensorStore."


class Query(BaseModel, defer_build=True):
    store: str | None  # by default the cluster's bucket
    owner: str
    name: str
    delete: list[str] = []
    ends_but_for: list[str] | None = None  # deletes the automatic saves, except these

    def answer(self) -> list[Save]:
        if not (store := self.store or bucket_store()):
            raise SaveError(f"No store is known for {self.name}.", "Give it with --store.")
        catalog = Catalog(session_folder(store, self.owner, self.name))
        saves = catalog.saves()
        doomed = ids_called(saves, self.delete)
        if self.ends_but_for is not None:
            doomed += [s.id for s in saves if s.is_automatic and s.id not in self.ends_but_for]
        catalog.delete(doomed)
        return [save for save in saves if save.id not in doomed]


def main(query: Query) -> None:
    if not importlib.util.find_spec("tensorstore"):
        sys.exit(LACKS_TENSORSTORE)
    body: m.Reply
    try:
        if query.store and query.store.startswith("/") and not os.path.isdir(query.store):
            raise SaveError(
                f"The Ray head has no folder {query.store}.",
                "Mount it there too, or reserve a slice of that name and ask again.",
            )
        body = m.Saves(saves=query.answer())
    except TpunbError as error:
        body = m.Failure.of(error)
    print(ANSWER + m.Event(body=body).model_dump_json())


if __name__ == "__main__":
    main(Query.model_validate_json(sys.argv[1]))
