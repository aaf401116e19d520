// The list of messages, narrowed by a search and by what is followed. Only rows in sight are drawn.

const ROW_HEIGHT = 44;
const list = { key: null, matches: [] };

// The factor, the variable or the named edge that `state.follow` picks.
function followed() {
  const [kind, ...rest] = state.follow.split("-"), [one, other] = rest.map(Number);
  return kind === "link" ? { factor: one, variable: other } : { [kind]: one };
}

function onFollowed(end) {
  const { factor = end.factor, variable = end.variable } = followed();
  return end.factor === factor && end.variable === variable;
}

function nameOfFollowed() {
  const { factor, variable, edge } = followed();
  const ends = [graph.factors[factor]?.name, graph.variables[variable]?.name];
  return edge === undefined ? ends.filter(Boolean).join(" – ") : String(run.names[edge] ?? "");
}

// Every word must occur. A number goes with the word before it, and matches only as a whole.
function searchFor(query) {
  const terms = query.toLowerCase().match(/\S+(?:[\s=]+\d+(?!\S))?/g) ?? [];
  const patterns = terms.map((term) => {
    const text = term.replace(/[\s=]+(?=\d+$)/, " ").replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    return new RegExp(`${/^[a-z0-9]/.test(term) ? "(?<![a-z0-9])" : ""}${text}${/\d$|^\w$/.test(term) ? "(?![a-z0-9])" : ""}`);
  });
  const routes = run.routes.map((route) => (terms.length ? route.map((end) => graph.variables[end[2]].name).join(" ") : ""));
  return (step) => {
    const text = (step.text ??= [step.title, routes[step.route], ...(step.readings ?? []), ...(step.flags ?? []).flat()].join(" ").toLowerCase());
    return patterns.every((pattern) => pattern.test(text));
  };
}

function updateMatches() {
  if (list.key === (list.key = `${state.follow}/${state.find}`)) return;
  const { edge } = followed(), number = /^#(\d+)$/.exec(state.find.trim());
  const routes = run.routes.map((route) => route.some(([factor, , variable]) => onFollowed({ factor, variable })));
  const along = (step) => !state.follow || (edge === undefined ? routes[step.route] : step.edge === edge);
  const found = state.find && searchFor(state.find);
  list.matches = range(steps.length).filter((i) => (number ? i + 1 === Number(number[1]) : along(steps[i]) && (!found || found(steps[i]))));
  byId("rows").style.height = `${ROW_HEIGHT * list.matches.length}px`;
  byId("list").scrollTop = 0;
}

// How many matches come before the message shown.
function rank() {
  const found = list.matches.findIndex((i) => i >= (state.at ?? -1));
  return found < 0 ? list.matches.length : found;
}

function drawRows() {
  const port = byId("list"), rows = byId("rows"), first = Math.floor(port.scrollTop / ROW_HEIGHT);
  const shown = list.matches.slice(first, first + Math.ceil(port.clientHeight / ROW_HEIGHT) + 1);
  rows.replaceChildren();
  shown.forEach((i, k) => {
    const step = steps[i], kinds = step.flags?.map(([kind]) => kind) ?? [];
    const row = add(rows, "div", { class: "row", role: "option", "aria-selected": i === state.at, "data-index": i, title: step.title });
    row.classList.add(...(kinds.length ? ["flagged", ...kinds] : []), ...(step.leap ? ["leap"] : []));
    row.style.top = `${ROW_HEIGHT * (first + k)}px`;
    add(row, "small", {}, i + 1);
    const text = add(row, "div");
    add(text, "span", {}, run.names[step.head]);
    add(text, "small", {}, [step.where, run.names[step.rule]].filter(Boolean).join(": "));
  });
}

function showList() {
  const port = byId("list"), top = ROW_HEIGHT * rank(), narrowed = Boolean(state.follow || state.find), count = list.matches.length;
  if (top < port.scrollTop || top + ROW_HEIGHT > port.scrollTop + port.clientHeight) port.scrollTop = top - port.clientHeight / 2;
  drawRows();
  byId("matches").textContent = narrowed ? `${counted(count)} ${count === 1 ? "match" : "matches"}` : `${counted(count)} messages`;
  byId("clear").hidden = !narrowed;
  const select = byId("follow");
  select.querySelector(".added")?.remove();
  select.value = state.follow;
  if (select.selectedIndex < 0) add(select, "option", { value: state.follow, class: "added" }, nameOfFollowed()).selected = true;
}

function listenToList() {
  const select = byId("follow"), ends = run.routes.flat();
  add(select, "option", { value: "" }, "Follow a variable or an edge");
  const offer = (label, options) => {
    const group = add(select, "optgroup", { label });
    for (const [value, text] of [...new Map(options)].slice(0, 1000)) add(group, "option", { value }, text);
  };
  offer("Variables", ends.map((end) => end[2]).sort((a, b) => a - b).map((i) => [`variable-${i}`, graph.variables[i].name]));
  offer("Edges", ends.filter(([factor]) => factor !== null).map(([factor, , variable]) =>
    [`link-${factor}-${variable}`, `${graph.factors[factor].name} – ${graph.variables[variable].name}`]));
  select.addEventListener("change", () => follow(select.value));
  byId("clear").addEventListener("click", () => go({ follow: "", find: "" }));
  byId("fold").addEventListener("click", () => {
    byId("fold").setAttribute("aria-expanded", byId("finder").classList.toggle("open"));
    showList();
  });
  byId("list").addEventListener("scroll", drawRows);
  byId("rows").addEventListener("click", (event) => {
    const row = event.target.closest(".row");
    byId("finder").classList.remove("open");
    if (row) go({ at: Number(row.dataset.index) });
  });
}
