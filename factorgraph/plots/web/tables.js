// Numbers as labelled tables.

const FIRST_ROWS = 12, FIRST_COLUMNS = 12;
// An innovation beyond this many standard deviations is marked.
const FAR = 4;

function cell(row, value, { share = false, spread = 0, kind = "" } = {}) {
  const made = add(row, "td", { class: kind }, written(value, spread));
  if (typeof value === "number") made.title = String(value);
  if (share) {
    made.classList.add("share");
    made.style.setProperty("--share", `${100 * clamp(value || 0, 0, 1)}%`);
  }
}

function frame(parent, title, labels, columns) {
  const box = add(parent, "div", { class: "sheet" }), table = add(box, "table");
  if (title) add(table, "caption", {}, title);
  const head = add(add(table, "thead"), "tr");
  for (const name of labels) add(head, "th", { class: "label", scope: "col" }, name);
  for (const [name, about] of columns) {
    const heading = add(head, "th", { scope: "col" }, name);
    if (about) add(heading, "small", {}, about);
  }
  return [box, add(table, "tbody")];
}

function labelsOf(form, row) {
  let flat = form.chosen ? form.chosen[row] : row;
  return [...form.rows].reverse().map(([, labels]) => {
    const label = labels[flat % labels.length];
    flat = Math.floor(flat / labels.length);
    return label;
  }).reverse();
}

// A long table opens on its heaviest rows and columns, and says so.
function drawTable(parent, [id, packed], whole = false) {
  const form = run.forms[id], values = numbers(packed), width = form.columns.length, count = values.length / width;
  const shares = form.columns[0][2], matrix = Boolean(form.title);
  const few = (size, most, weight) => (whole || size <= most + 4 ? range(size)
    : range(size).sort((a, b) => weight(b) - weight(a)).slice(0, most).sort((a, b) => a - b));
  const rows = few(count, FIRST_ROWS, (i) => (shares && !matrix ? values[i * width] : 0));
  const columns = few(width, FIRST_COLUMNS, (k) => (shares ? Math.max(...column(values, width, k)) : 0));
  const [box, body] = frame(parent, form.title, form.rows.map(([name]) => name), columns.map((k) => form.columns[k]));
  const sd = matrix ? -1 : form.columns.findIndex(([name]) => name === "sd");
  for (const i of rows) {
    const row = add(body, "tr");
    for (const label of labelsOf(form, i)) add(row, "th", { scope: "row" }, label);
    for (const k of columns) {
      const [name, , share] = form.columns[k], value = values[i * width + k];
      const far = !matrix && name === "innovation" && Math.abs(value) > FAR;
      cell(row, value, { share, spread: name === "mean" && sd >= 0 ? values[i * width + sd] : 0, kind: far ? "far" : "" });
    }
  }
  const cut = [[rows, count, "rows", shares && !matrix], [columns, width, "columns", shares]]
    .filter(([kept, size]) => kept.length < size)
    .map(([kept, size, noun, ranked]) => `${ranked ? "The heaviest " : ""}${kept.length} of ${counted(size)} ${noun}.`);
  if (cut.length) {
    button(add(box, "p", { class: "note" }, `${cut.join(" ")} `), "link", "Show all", () =>
      box.replaceWith(drawTable(parent, [id, packed], true)));
  }
  if (form.note) add(box, "p", { class: "note" }, `The page holds ${form.note}.`);
  return box;
}

function drawTables(parent, tables) {
  const box = add(parent, "div", { class: "tables" });
  for (const table of tables) drawTable(box, table);
  if (!tables.length) add(box, "p", { class: "note" }, "It holds no numbers.");
  return box;
}
