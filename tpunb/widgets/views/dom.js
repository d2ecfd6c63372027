// Builds elements without HTML strings, so that names from users and clusters stay text.

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  fill(node, ...children);
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter((child) => child || child === 0));
}

// Leaves unchanged text alone, which keeps a selection and spares screen readers a repeat.
export function setText(node, text) {
  if (node.textContent !== (text ?? "")) node.textContent = text ?? "";
  node.hidden = !text;
}

// Runs `draw` only when `value` has changed, and gives the focus back to the same control.
export function whenChanged(node, value, draw) {
  const key = JSON.stringify(value);
  if (node.drawnFor === key) return;
  node.drawnFor = key;
  const focused = node.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(node, draw());
  if (focused) node.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus();
}

export function button(label, onclick, attributes = {}) {
  return el("button", { type: "button", "data-key": label, onclick, ...attributes }, label);
}

export function panel(kind) {
  const node = el("div", { class: `tpunb ${kind}`, "data-lm-suppress-shortcuts": "true" });
  // The notebook would take the arrow keys and Enter for itself.
  node.addEventListener("keydown", (event) => event.key !== "Escape" && event.stopPropagation());
  return node;
}

// One tab stop for a group of radio buttons; the arrow keys choose within it.
export function radioGroup(label, kind) {
  const group = el("div", { role: "radiogroup", "aria-label": label, class: kind });
  group.addEventListener("keydown", (event) => {
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const radios = [...group.querySelectorAll('[role="radio"]')];
    const next = radios.at((radios.indexOf(event.target) + step) % radios.length);
    next.focus();
    next.click();
  });
  return group;
}

export function radio(key, checked, onclick, attributes, ...children) {
  const state = { role: "radio", "aria-checked": checked, tabindex: checked ? 0 : -1 };
  return el(
    "button",
    { type: "button", "data-key": key, onclick, ...state, ...attributes },
    ...children,
  );
}

export function copyLine() {
  const code = el("code");
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code);
    if (navigator.clipboard) await navigator.clipboard.writeText(code.textContent);
    else document.execCommand("copy"); // plain HTTP has no clipboard API
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  const node = el("div", { class: "tpunb-line" }, code, copy);
  return {
    node,
    show(text) {
      setText(code, text);
      node.hidden = !text;
    },
  };
}
