// What every part of the page uses: the run, the state, elements and numbers.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("run").textContent);
const steps = run.steps, graph = run.graph;

// `at` is the index of the message shown, or null for the overview. All but `digits` is in the address.
const state = { at: null, follow: "", find: "", digits: 4 };

// The widths of the middle and the side, measured before each drawing so that it is laid out only once.
const room = { main: 0, side: 0 };

const COLOURS = ["#1f66ad", "#e08a1e", "#2f9468", "#b2478f", "#7259b5", "#8c6146", "#2aa5b8", "#8a9128", "#d1605e", "#6b7785"];
const colour = (k) => COLOURS[k % COLOURS.length];
const ALARM = "#c2262d", GREY = "#aab2bd";

// Every name reaches the page through textContent, so none is ever read as markup.
function add(parent, tag, attributes = {}, text = "") {
  const space = tag === "svg" ? byId("graph").namespaceURI : parent.namespaceURI;
  const child = parent.appendChild(document.createElementNS(space, tag));
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return child;
}

function button(parent, kind, text, action) {
  const made = add(parent, "button", { class: kind }, text);
  made.addEventListener("click", action);
  return made;
}

// Fills a parent with the first few of many items, and a button for the next.
function some(parent, items, first, draw, from = 0) {
  if (first > 10 && items.length - from <= first + 4) first += 4;
  items.slice(from, from + first).forEach((item) => draw(item));
  const left = items.length - from - first;
  if (left <= 0) return;
  const more = button(parent, "link more", `${counted(left)} more`, () => {
    more.remove();
    some(parent, items, 200, draw, from + first);
  });
}

// An array arrives as the base64 of its doubles, or as a list of texts.
function numbers(packed) {
  if (typeof packed !== "string") return packed;
  const text = atob(packed), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Float64Array(bytes.buffer);
}

const range = (count) => Array.from({ length: count }, (_, i) => i);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const counted = new Intl.NumberFormat("en").format;
const column = (values, width, k) => range(values.length / width).map((i) => values[i * width + k]);
const largest = (items, score) => items.reduce((best, item) => (score(item) > score(best) ? item : best), items[0]);

// Trailing zeros stay unless the number is exact, so that 0.99999 does not pass for 1. A `spread`
// adds the digits that it takes to resolve it.
function written(value, spread = 0, digits = state.digits) {
  if (typeof value === "string") return value;
  if (Number.isNaN(value)) return "missing";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e9) return String(value);
  if (spread > 0 && size > spread) digits = clamp(Math.floor(Math.log10(size)) - Math.floor(Math.log10(spread)) + 2, digits, 16);
  if (size < 1e7) digits = Math.max(digits, Math.ceil(Math.log10(size)));
  const rounded = Number(value.toPrecision(digits)), exact = Math.abs(rounded - value) <= 1e-14 * size;
  if (size < 1e-4 || size >= 10 ** digits) return (exact ? rounded.toExponential() : value.toExponential(digits - 1));
  return exact ? String(rounded) : value.toPrecision(digits);
}

// The edges of the graph that a message travels along. A joint message may name no factor.
function routeOf(step) {
  const when = (shift) => (shift === null ? null : step.time + shift);
  return run.routes[step.route].map(([factor, sent, variable, shift, inward]) =>
    ({ factor, factorTime: when(sent), variable, time: when(shift), inward }));
}
