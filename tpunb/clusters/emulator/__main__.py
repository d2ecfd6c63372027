"""The emulator's top process. Its standard input is the socket that notebooks connect to."""

from __future__ import annotations

import os
import sys
import traceback


def main() -> None:
    import socket

    from tpunb._util.sweeper import Sweeper
    from tpunb.clusters.emulator.record import EmulatorRecord
    from tpunb.errors import TpunbError

    record = EmulatorRecord.model_validate_json(sys.argv[1])
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or Ray's processes would keep it open
    _sweeper = Sweeper(record.mark, str(record.folder))  # acts however this process ends
    try:
        from tpunb.clusters.emulator.supervisor import Supervisor

        Supervisor(record, listener).run()
    except BaseException as error:
        traceback.print_exc()
        cause = str(error) if isinstance(error, TpunbError) else f"{error!r}"[:400]
        record.failure_path.write_text(cause)
    finally:
        os._exit(0)


# The fork orphans the tree, so that it is no notebook's child.
if __name__ == "__main__" and os.fork() == 0:
    main()
