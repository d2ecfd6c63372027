import { ICellModel } from "@jupyterlab/cells";
import { Notebook, NotebookActions } from "@jupyterlab/notebook";

const OUR_MAGIC = /^\s*%%(tpu\w*|local)(?:[ \t].*)?(?:\n|$)/;
// In a cell's metadata: the first line that it had on the other side, with its options.
const OTHER_LINE = "tpunb_toggled_from";
const RUNS_ON_SLICE = /^\s*%%tpu(?:_profile)?(?:\s|$)/;

export function markSliceCells(notebook: Notebook): void {
  const mark = () => {
    for (const cell of notebook.widgets) {
      cell.toggleClass(
        "tpunb-slice-cell",
        cell.model.type === "code" && RUNS_ON_SLICE.test(cell.model.sharedModel.getSource()),
      );
    }
  };
  notebook.modelContentChanged.connect(mark);
  mark();
}

function isRemote(model: ICellModel): boolean {
  return OUR_MAGIC.exec(model.sharedModel.getSource())?.[1].startsWith("tpu") ?? false;
}

/** Makes the selected code cells all slice cells, or all plain ones. */
export function toggleSliceCells(notebook: Notebook): void {
  const models = notebook.widgets
    .filter((cell) => notebook.isSelectedOrActive(cell) && cell.model.type === "code")
    .map((cell) => cell.model);
  const makePlain = models.every(isRemote);
  for (const model of models.filter((model) => isRemote(model) === makePlain)) {
    const line = OUR_MAGIC.exec(model.sharedModel.getSource())?.[0] ?? "";
    const [usual, other] = [makePlain ? "" : "%%tpu\n", String(model.getMetadata(OTHER_LINE))];
    const fits = OUR_MAGIC.exec(other)?.[1].startsWith("tpu") === !makePlain;
    model.sharedModel.updateSource(0, line.length, fits ? other : usual);
    if (["", "%%tpu"].includes(line.trim())) model.deleteMetadata(OTHER_LINE);
    else model.setMetadata(OTHER_LINE, `${line.trim()}\n`);
  }
}

export function insertCell(notebook: Notebook, source: string): void {
  const active = notebook.activeCell?.model;
  if (active?.type !== "code" || active.sharedModel.getSource())
    NotebookActions.insertBelow(notebook);
  NotebookActions.changeCellType(notebook, "code");
  notebook.activeCell?.model.sharedModel.setSource(source);
}
