import { ICellModel } from "@jupyterlab/cells";
import { Notebook, NotebookActions } from "@jupyterlab/notebook";

const SLICE_MAGIC = /^\s*%%tpu(?:[ \t].*)?(?:\n|$)/;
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

export function isSliceCell(model: ICellModel): boolean {
  return SLICE_MAGIC.test(model.sharedModel.getSource());
}

/** Makes the selected code cells all slice cells, or all plain ones. */
export function toggleSliceCells(notebook: Notebook): void {
  const models = notebook.widgets
    .filter((cell) => notebook.isSelectedOrActive(cell) && cell.model.type === "code")
    .map((cell) => cell.model);
  const makePlain = models.every(isSliceCell);
  for (const { sharedModel } of models) {
    const line = SLICE_MAGIC.exec(sharedModel.getSource())?.[0];
    if (line && makePlain) sharedModel.updateSource(0, line.length, "");
    else if (!line) sharedModel.updateSource(0, 0, "%%tpu\n");
  }
}

export function insertCell(notebook: Notebook, source: string): void {
  const active = notebook.activeCell?.model;
  if (active?.type !== "code" || active.sharedModel.getSource())
    NotebookActions.insertBelow(notebook);
  NotebookActions.changeCellType(notebook, "code");
  notebook.activeCell?.model.sharedModel.setSource(source);
}
