import { ICellModel } from "@jupyterlab/cells";
import { Notebook, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";

const OUR_MAGIC = /^\s*%%(tpu\w*|local)(?:[ \t].*)?(?:\n|$)/;
// In a cell's metadata: the first line that it had on the other side, with its options.
const OTHER_LINE = "tpunb_toggled_from";
const RUNS_ON_SLICE = /^\s*%%tpu(?:_profile)?(?:\s|$)/;

// As `goes_to_slice` has it, for the TPU kernel.
const STAYS_HERE =
  /^\s*(%%?tpu|%%local|%(load|reload|unload)_ext\s+tpunb|(import|from)\s+tpunb\b(?![^]*tpunb\.log\())|\btpunb\.current\(/m;

/** In the TPU kernel, plain cells run on the slice. */
function isAuto(panel: NotebookPanel): boolean {
  return panel.sessionContext.session?.kernel?.name === "tpunb";
}

export function markSliceCells(panel: NotebookPanel): void {
  const mark = () => {
    for (const cell of panel.content.widgets) {
      const source = cell.model.type === "code" ? cell.model.sharedModel.getSource() : "";
      const isSent = isAuto(panel) && Boolean(source.trim()) && !STAYS_HERE.test(source);
      cell.toggleClass("tpunb-slice-cell", isSent || RUNS_ON_SLICE.test(source));
    }
  };
  panel.content.modelContentChanged.connect(mark);
  panel.sessionContext.kernelChanged.connect(mark);
  mark();
}

/** Makes the selected code cells all slice cells, or all local ones. */
export function toggleSliceCells(panel: NotebookPanel): void {
  const notebook = panel.content;
  const [toSlice, toHere] = isAuto(panel) ? ["", "%%local\n"] : ["%%tpu\n", ""];
  const isRemote = (model: ICellModel) =>
    OUR_MAGIC.exec(model.sharedModel.getSource())?.[1].startsWith("tpu") ?? isAuto(panel);
  const models = notebook.widgets
    .filter((cell) => notebook.isSelectedOrActive(cell) && cell.model.type === "code")
    .map((cell) => cell.model);
  const makeLocal = models.every(isRemote);
  for (const model of models.filter((model) => isRemote(model) === makeLocal)) {
    const line = OUR_MAGIC.exec(model.sharedModel.getSource())?.[0] ?? "";
    const [usual, other] = [makeLocal ? toHere : toSlice, String(model.getMetadata(OTHER_LINE))];
    const fits = OUR_MAGIC.exec(other)?.[1].startsWith("tpu") === !makeLocal;
    model.sharedModel.updateSource(0, line.length, fits ? other : usual);
    if ([toSlice.trim(), toHere.trim()].includes(line.trim())) model.deleteMetadata(OTHER_LINE);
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
