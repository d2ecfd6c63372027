"""The job behind `tpunb submit`: it holds a slice while it runs a script or a notebook."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import shlex
import sys
import uuid
from pathlib import Path
from typing import Any

import ray

from tpunb._util.hostsets import host_label, label_lines
from tpunb.driver import job_files
from tpunb.driver.ending.table import Cause
from tpunb.driver.placement.reservation import Demand, Reservation
from tpunb.driver.placement.slice_actors import SliceActors
from tpunb.driver.saves.unattended import RESUMABLE_AUTOSAVE_S
from tpunb.driver.session import Session
from tpunb.driver.sigterm import save_on_sigterm
from tpunb.driver.state import State
from tpunb.errors import HostLostError, OutOfStepError, TpunbError, error_named
from tpunb.hardware.inventory import Holder
from tpunb.hardware.parsing import parse_shape
from tpunb.hardware.prices import Cost
from tpunb.hardware.shapes import command_line_form
from tpunb.protocol import batch, versions, wire
from tpunb.protocol import messages as m
from tpunb.protocol.host_calls import AdoptWorkingDir, UsePackages
from tpunb.protocol.reports import describe_errors, describe_restored, describe_save
from tpunb.protocol.saves import Save
from tpunb.store.runs import head_folder

_RUNS_AGAIN = (
    "The script or cell runs again from its first line. To carry on from the save, its set-up "
    'must be in an earlier cell, or under: if "step" not in globals():'
)


class _Failed(Exception):
    """With the exit code."""


class Batch:
    def __init__(self, plan: batch.Plan) -> None:
        holder = Holder.of_job(plan.job_id, plan.owner, plan.name)
        reservation = Reservation(Demand(parse_shape(plan.shape), plan.slices, holder))
        self._plan, self._hosts = plan, 0
        address = ray.util.get_node_ip_address()
        self.session = Session(
            SliceActors(reservation), plan.owner, plan.name, plan.job_id, address
        )
        self.session.runs.folder = head_folder(plan.owner)
        self.session.offers_rescues = False
        self.outputs: dict[int, list[dict[str, Any]]] = {}  # by notebook cell
        self._step_after: dict[int, int] = {}  # by how many cells had ended

    async def run(self) -> int:
        try:
            status = await self._ask(self._plan.reserve, [])
            self._hosts = len(status.hosts)
            if warning := versions.jax_warning(host.jax_version for host in status.hosts):
                print(f"tpunb: {warning}", flush=True)
            await self._choose_store(self._plan.keep)
            await self._adopt_files()
            await self._run_with_retries()
            return 0
        except _Failed as failure:
            return int(failure.args[0])
        except TpunbError as error:
            print(f"{type(error).__name__}: {error}", flush=True)
            return 1

    def cost(self) -> Cost:
        meter, hosts = self.session.meter, self.session.kernels.hosts.by_index
        emulated = any(host.info.emulated for host in hosts)
        return Cost(meter.chips, meter.held_s, meter.idle_s, meter.price, emulated)

    async def _run_with_retries(self) -> None:
        keeper, save, cells_ended = self.session.keeper, None, 0
        for attempt in range(self._plan.retries + 1):
            try:
                if attempt:
                    await self._recover(save)
                return await self._run_steps(self._step_after[cells_ended] if save else 0)
            except HostLostError as error:
                if attempt == self._plan.retries:
                    raise
                print(f"tpunb: {str(error).splitlines()[0]} Starting again.", flush=True)
                if keeper.latest and keeper.latest.id != (save and save.id):
                    save, cells_ended = keeper.latest, keeper.latest_after

    async def fetch(self) -> str | None:
        """Copies the files of --fetch to the head, and returns their folder."""
        session = self.session
        if State.HOST_LOST in session.kernels.gate:  # a crashed kernel leaves its folder whole
            with contextlib.suppress(TpunbError):
                if await session.kernels.hosts.actors.is_intact():
                    await self._ask(m.Restart(keep=False), [])
        return await job_files.collect(session.relay, self._plan.fetch, self._hosts)

    def end(self, code: int) -> None:
        ending = self.session.ending
        if not self._hosts:
            ending.at_once("the job is over")
        elif ending.cause not in (Cause.IDLE, Cause.LIMIT, Cause.SIGTERM):  # each ends it, saved
            cause = Cause.RELEASE_AFTER_ERROR if code else Cause.THEN_RELEASE
            ending.begin(cause, "the job is over")

    def describe_end(self, ended: m.Ended) -> str | None:
        """If it ended before its time."""
        lines = [ended.unsaved] if ended.unsaved else []
        if ended.save and ended.is_saved:
            plan, store = self._plan, self.session.keeper.store.name
            options = f"--slices {plan.slices} " if plan.slices > 1 else ""
            options += f"--store {shlex.quote(store or '')} " if plan.keep.store else ""
            options += "".join(f"--env {name} " for name in ended.env_names)
            shape = command_line_form(parse_shape(plan.shape))
            lines = [
                describe_save(ended.save),
                f"Wake it with: tpunb reserve {shape} {options}--name {plan.name}",
            ]
        return "\n".join([f"The slice went: {ended.reason}.", *lines]) if lines else None

    async def _choose_store(self, keep: m.Keep) -> None:
        plan = self._plan
        self.session.keeper.reruns_cells = plan.retries > 0
        keeping = (await self._ask(keep, [])).keeping
        if not keeping.store:
            if keep.store is None:
                print(f"tpunb: {keeping.remark}", flush=True)
            if plan.retries:
                print("tpunb: With no store, a retry starts from the top. Add --store.", flush=True)
        elif keep.autosave_s is None and (plan.retries or keep.store):
            await self._ask(m.Keep(autosave_s=RESUMABLE_AUTOSAVE_S), [])

    async def _adopt_files(self) -> None:
        await self.session.kernels.hosts.ask(AdoptWorkingDir(self._plan.import_roots))
        await self.session.kernels.hosts.ask(UsePackages([]))

    async def _recover(self, save: Save | None) -> None:
        await self._ask(m.Restart(keep=False), [])
        await self._adopt_files()
        if save:
            await self._ask(self._plan.steps[0].request, [])  # the prelude, which no save holds
            loaded = (await self._ask(m.Load(name=save.name), [])).restored
            print(f"tpunb: {describe_restored(loaded, '')}\ntpunb: {_RUNS_AGAIN}", flush=True)

    async def _run_steps(self, first: int) -> None:
        steps, runner = self._plan.steps, self.session.kernels.runner
        for step in steps[first:]:
            self.outputs.pop(step.cell, None)
        for number, step in enumerate(steps[first:], first):
            self._step_after.setdefault(runner.cells_ended, number)
            outputs = self.outputs.setdefault(step.cell, [])
            try:
                reply = await self._ask(step.request, outputs)
            except TpunbError as error:
                outputs.append(_error_output(type(error).__name__, str(error)))
                if not (step.may_fail and isinstance(error, OutOfStepError)):
                    raise
                print(f"OutOfStepError: {error}", flush=True)
                continue
            errors = getattr(reply, "errors", [])
            code = max(
                (error.exit_code for error in errors),
                default=int(bool(getattr(reply, "stopped_by", None))),
            )
            if code:
                text = describe_errors(errors) or "The cell was stopped."
                print(text, flush=True)
                outputs.append(_error_output("CellError", text))
                if not step.may_fail:
                    raise _Failed(code)

    async def _ask(self, body: Any, outputs: list[dict[str, Any]]) -> Any:
        request, journal = m.Request(id=uuid.uuid4().hex, body=body), self.session.journal
        if ended := self.session.ending.ended:
            raise TpunbError(f"The slice went: {ended.reason}.")
        events = journal.follow(journal.next_seq)
        await self.session.handle(request)
        async for data in events:
            match (event := wire.decode(data, m.Event)).body:
                case m.Stage(name=name, detail=detail):
                    print(f"tpunb: {name}{detail and ': '}{detail}", flush=True)
                case m.Output(pieces=pieces):
                    hosts = len(getattr(body, "hosts", None) or range(self._hosts))
                    outputs += [shown for piece in pieces if (shown := _show(piece, hosts))]
                case m.Notice(text=text):
                    print(f"tpunb: The slice {text}", flush=True)
                case m.Ended(reason=reason):
                    raise TpunbError(f"The slice went: {reason}.")
                case m.Failure(kind=kind, message=message):
                    raise error_named(kind, message)
                case reply if event.request == request.id and event.seq is not None:
                    if body is self._plan.steps[0].request:  # the prelude needs no record
                        self.session.runs.note_seen(m.Seen(request=request.id, seq=event.seq))
                    return reply


def _show(piece: m.Piece, host_count: int) -> dict[str, Any] | None:
    if getattr(piece, "late", False):
        return None
    if isinstance(piece, m.Note) and piece.text:
        print(f"tpunb: {piece.text}", flush=True)
    if isinstance(piece, m.Text):
        text = label_lines(piece.text, host_label(piece.hosts, host_count))
        print(text, end="" if text.endswith("\n") else "\n", flush=True)
        return {"output_type": "stream", "name": piece.stream, "text": text}
    if isinstance(piece, m.Display) and (bundle := json.loads(piece.bundle))["data"]:
        data = bundle["data"]
        data["text/plain"] = host_label(piece.hosts, host_count) + data.get("text/plain", "")
        print(data["text/plain"], flush=True)
        return {"output_type": "display_data", **bundle}
    return None


def _error_output(name: str, text: str) -> dict[str, Any]:
    return {"output_type": "error", "ename": name, "evalue": text, "traceback": [text]}


async def main(plan: batch.Plan) -> None:
    job = Batch(plan)
    save_on_sigterm(job.session)
    holding = asyncio.create_task(job.session.run_until_ended(lambda: 1))
    code, files = await job.run(), None
    if plan.fetch and job.session.kernels.hosts.by_index:
        async with job.session.ending.keeping_files:
            files = await job.fetch()
    job.end(code)
    if said := job.describe_end(await holding):
        print(f"tpunb: {said}", flush=True)
    if (cost := job.cost()).held_s:
        print(f"tpunb: The job cost {cost}.", flush=True)
    print(
        batch.result_line(
            batch.Result(exit_code=code, notebook=plan.notebook, outputs=job.outputs, files=files)
        ),
        flush=True,
    )
    os._exit(code)


if __name__ == "__main__":
    ray.init(address="auto", log_to_driver=False, logging_level=logging.WARNING)
    print(batch.STARTED, flush=True)
    asyncio.run(main(batch.Plan.model_validate_json(Path(sys.argv[1]).read_bytes())))
