"""The magics that save, load, hibernate and resize."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb.client.notebook.arguments import LineParser, split_items
from tpunb.client.notebook.current import current, in_use, slice_if_any
from tpunb.client.notebook.lines import add_load_options
from tpunb.errors import SaveError, UnconfirmedError
from tpunb.magics.remotes import join

_LOAD_OPTIONS = "[--mesh data=8,model=4] [--without NAME]"

_SAVE = LineParser("%tpu_save", "[NAME]")
_SAVE.add_argument("name", nargs="?")

_LOAD = LineParser("%tpu_load", f"[NAME] {_LOAD_OPTIONS}")
_LOAD.add_argument("name", nargs="?")
add_load_options(_LOAD)

_SAVES = LineParser("%tpu_saves", "[--delete SAVE…] [--name SESSION] [--store PATH]")
_SAVES.add_argument("--delete", nargs="+", action="extend", default=[])
_SAVES.add_argument("--name")
_SAVES.add_argument("--store")

_HIBERNATE = LineParser("%tpu_hibernate", "[--yes]")
_HIBERNATE.add_argument("--yes", action="store_true")

_RESCUE = LineParser("%tpu_rescue", "[NAME…] [--mesh data=8,model=4]")
_RESCUE.add_argument("names", nargs="*")
_RESCUE.add_argument("--mesh", action="append", default=[])

_RESIZE = LineParser("%tpu_resize", f"TOPOLOGY CHIP [--slices N] [--wait 30m] {_LOAD_OPTIONS}")
_RESIZE.add_argument("shape", nargs="+")
_RESIZE.add_argument("--slices", type=int, default=1)
_RESIZE.add_argument("--wait", default="30m")
add_load_options(_RESIZE)


@magics_class
class SaveMagics(Magics):
    shell: InteractiveShell

    @line_magic
    def tpu_save(self, line: str) -> None:
        """%tpu_save [NAME]

        Write the variables, working folder, packages and settings to the slice's store. A loop that
        runs in the background is saved between two steps, and goes on.

        NAME  What to call it. It stays until you delete it. Of those with no name, two stay.

        Example:
            %tpu_save before-lr-change
        """
        from tpunb.magics.display.stage_view import StageView
        from tpunb.protocol.reports import describe_save

        name = _SAVE.parse(line).name
        with StageView(self.shell) as view:
            view.finish(describe_save(current().save(name, on_stage=view.on_stage)))

    @line_magic
    def tpu_load(self, line: str) -> None:
        """%tpu_load [NAME] [--mesh data=8,model=4] [--without NAME]

        Set the variables that a save holds, whatever shape it was made on. Other variables stay.

        NAME                   The save. By default the newest.
        --mesh data=8,model=4  The axes that a saved mesh gets. By default its data axis is scaled.
        --without NAME         Leave these variables out.

        Example:
            %tpu_load before-lr-change
        """
        from tpunb.magics.display.stage_view import StageView
        from tpunb.protocol.reports import describe_restored

        options = vars(_LOAD.parse(line))
        with StageView(self.shell) as view:
            view.finish(describe_restored(current().load(**options, on_stage=view.on_stage), ""))

    @line_magic
    def tpu_saves(self, line: str) -> None:
        """%tpu_saves [--delete SAVE…] [--name SESSION] [--store PATH]

        List a session's saves, with or without a slice.

        --delete SAVE…  Delete these first. `auto` means all automatic ones.
        --name SESSION  By default this notebook's.
        --store PATH    Where it is, if that is neither the default nor remembered on this machine.

        Example:
            %tpu_saves --delete before-lr-change
        """
        from tpunb.client.notebook.choices import cluster_in_use
        from tpunb.client.notebook.overview import describe_saves
        from tpunb.client.reserving.names import slice_name

        options = _SAVES.parse(line)
        name = slice_name(options.name or (held.name if (held := slice_if_any()) else None))
        doomed = split_items(options.delete)
        print(
            describe_saves(name, cluster_in_use().saves(name, store=options.store, delete=doomed))
        )

    @line_magic
    def tpu_hibernate(self, line: str) -> None:
        """%tpu_hibernate [--yes]

        Save, and then give the chips back. %tpu_slice with the same name wakes the session, on any
        shape. If the save fails, or would leave something out, the slice stays.

        --yes  Give the chips back even though something cannot be saved.

        Example:
            %tpu_hibernate
        """
        from tpunb.client.notebook.choices import hibernate
        from tpunb.magics.display.stage_view import StageView

        is_strict = not _HIBERNATE.parse(line).yes
        with StageView(self.shell) as view:
            try:
                view.finish(hibernate(current(), is_strict, view.on_stage))
            except UnconfirmedError as error:
                advice = "To go on without that, run: %tpu_hibernate --yes"
                raise SaveError(str(error), advice) from None

    @line_magic
    def tpu_rescue(self, line: str) -> None:
        """%tpu_rescue [NAME…] [--mesh data=8,model=4]

        Make top-level variables of those of a function whose loop was ended by Stop, an error or a
        limit. They replace variables of the same names. It also works after a restart or a wake.

        NAME…   Only these. By default all.
        --mesh  On another shape, as for %tpu_load.

        Example:
            %tpu_rescue params step
        """
        from tpunb.magics.display.stage_view import StageView
        from tpunb.protocol.reports import describe_rescued

        options = _RESCUE.parse(line)
        with StageView(self.shell) as view:
            rescued = current().rescue(*options.names, mesh=options.mesh, on_stage=view.on_stage)
            view.finish(describe_rescued(rescued))

    @line_magic
    def tpu_resize(self, line: str) -> None:
        """%tpu_resize TOPOLOGY CHIP [--slices N] [--wait 30m] [--mesh AXES] [--without NAME]

        Move the session to another shape. The old slice is held until the new one has the
        variables, and stays if that fails.

        --slices N         Join N slices of the new shape. By default 1.
        --wait 30m         How long to wait for them. By default 30m.
        --mesh, --without  As for %tpu_load.

        Example:
            %tpu_resize 4x8 v6e
        """
        from tpunb.client.notebook.choices import cluster_in_use
        from tpunb.magics.commands.reserve import show_card
        from tpunb.magics.display.stage_view import StageView
        from tpunb.protocol.reports import describe_restored

        options = vars(_RESIZE.parse(line))
        with StageView(self.shell) as view:
            shape = options.pop("shape")
            new = cluster_in_use().resize(
                old := current(), *shape, **options, on_stage=view.on_stage
            )
            in_use.slice = new if in_use.slice is old else in_use.slice
            view.finish(describe_restored(new.woken, "") if new.woken else "")
        join(self.shell, new)
        show_card(new)
