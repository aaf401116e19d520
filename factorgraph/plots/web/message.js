// One message: its result first, then the beliefs that it changes, then all that it read.

const FIRST_BELIEFS = 12, MOST_POINTS = 1000, MOST_LINES = 8;
// Whether the user has opened or shut each named input, which then holds from step to step.
const unfolded = new Map();

function chip(parent, text, key) {
  const made = button(parent, "chip", text, () => follow(state.follow === key ? "" : key));
  made.setAttribute("aria-pressed", state.follow === key);
}

function drawHeading(page, step) {
  add(page, "h1", { id: "title" }, step.title);
  for (const [kind, text] of step.flags ?? []) {
    const flag = add(page, "p", { class: "flag" });
    badge(flag, kind);
    flag.append(text);
  }
  const chips = add(page, "div", { class: "chips" });
  add(chips, "small", {}, "Follow");
  chip(chips, "this edge", `edge-${step.edge}`);
  const variables = [...new Set(routeOf(step).map((each) => each.variable))];
  for (const i of variables.slice(0, 4)) chip(chips, graph.variables[i].name, `variable-${i}`);
  if (!step.readings) return;
  const readings = add(page, "p", { id: "readings" });
  add(readings, "small", {}, step.readings.length > 1 ? "Readings " : "Reading ");
  add(readings, "strong", {}, step.readings.join(", "));
}

function drawPanels(parent, panels) {
  const box = add(parent, "div", { id: "plots" }), full = room.main - 1;
  const across = clamp(Math.floor(full / 240), 1, panels.length);
  for (const panel of panels) {
    if (panel.bells) drawCurves(box, panel, Math.min(560, Math.floor((full - 20 * (across - 1)) / across)));
    else drawChart(box, panel, { name: "", labels: run.names[panel.labels], stride: 1 }, { width: full, height: 104 });
  }
}

// Each belief beside its value before the message, which an earlier message gave. A row holds a
// real's mean and deviation, or one state; or every state, where all the variables have the same few.
function drawBeliefs(parent, beliefs, noun) {
  const box = add(parent, "div", { class: "tables", id: "beliefs" });
  for (const real of [true, false]) {
    const own = beliefs.filter((belief) => belief.real === real), states = run.names[own[0]?.cases];
    if (!own.length) continue;
    const across = !real && states.length <= 3 && own.every((belief) => belief.cases === own[0].cases);
    const parts = real ? ["mean", "sd"] : across ? states : [""];
    const rows = own.flatMap((belief) => {
      const earlier = belief.before && steps[belief.before[0]].beliefs[belief.before[1]];
      const [now, then] = [numbers(belief.values), earlier && numbers(earlier.values)];
      const entry = (values, i) => values && values.slice((i * parts.length) % values.length).slice(0, parts.length);
      return (across ? [""] : run.names[belief.cases]).map((label, i) => ({ belief, label, now: entry(now, i), then: entry(then, i) }));
    });
    // Where one variable's states would not fit, its likeliest come first.
    if (!real && own.length === 1 && rows.length > FIRST_BELIEFS) rows.sort((a, b) => b.now[0] - a.now[0]);
    const cased = rows.some((row) => row.label), compared = rows.some((row) => row.then);
    const columns = (compared ? ["after", "before"] : ["after"]).flatMap((when) => parts.map((part) => [when, part]));
    const [sheet, body] = frame(box, "", [noun, ...(cased ? [real ? "given" : "state"] : [])], columns);
    if (compared) add(sheet.querySelector("tr"), "th", { class: "label" }, "as of");
    let previous = null;
    some(sheet, rows, FIRST_BELIEFS, ({ belief, label, now, then }) => {
      const row = add(body, "tr"), first = belief !== previous;
      previous = belief;
      add(row, "th", { scope: "row" }, first ? belief.name : "");
      if (cased) add(row, "th", { scope: "row" }, label);
      for (const values of compared ? [now, then] : [now]) {
        const kind = values === now ? "new" : "old";
        parts.forEach((_, k) => cell(row, values?.[k] ?? "", { kind, share: !real && values === now, spread: real && !k ? values?.[1] : 0 }));
      }
      const since = compared && add(row, "th");
      if (first && then) button(since, "link", `#${belief.before[0] + 1}`, () => go({ at: belief.before[0] })).title = steps[belief.before[0]].title;
    });
  }
}

function drawOthers(parent, heading, id, entries) {
  if (!entries.length) return;
  add(parent, "h2", {}, heading);
  const section = add(parent, "div", { id });
  some(section, entries, 12, ([named, message, sender]) => {
    const name = run.names[named], details = add(section, "details"), summary = add(details, "summary");
    add(summary, "span", {}, name);
    if (sender != null) button(summary, "link", `from #${sender + 1}`, () => go({ at: sender }));
    const fill = () => details.children.length < 2 && drawTables(details, run.messages[message]);
    details.open = unfolded.get(name) ?? true;
    if (details.open) fill();
    summary.addEventListener("click", (event) => {
      if (event.target.tagName !== "BUTTON") unfolded.set(name, !details.open);
      fill();
    });
  });
}

const isFollowed = (belief) => Boolean(state.follow) && onFollowed({ factor: belief.factor ?? followed().factor, variable: belief.variable });

// What one message adds to the history of what is followed: numbers, by the name of their line.
function pointsOf(step) {
  const { variable, factor } = followed(), ofVariable = variable !== undefined && factor === undefined;
  const way = factor === undefined ? "" : routeOf(step).find(onFollowed).inward ? "to the variable: " : "to the factor: ";
  if (ofVariable || step.block) {
    const wanted = (belief) => isFollowed(belief) && (factor === undefined ? !ofVariable || !("factor" in belief) : "factor" in belief);
    const own = (step.beliefs ?? []).filter((belief) => wanted(belief) && (!belief.real || run.names[belief.cases].length === 1));
    const named = (belief) => (own.length > 1 || belief.real ? `${belief.name} ` : "");
    return own.flatMap((belief) => run.names[belief.cases].map((label, i) =>
      [`${way}${named(belief)}${belief.real ? "mean" : label}`, numbers(belief.values)[i]]));
  }
  const [table] = run.messages[step.gives[0][1]];
  if (!table || typeof table[1] !== "string") return [];
  const form = run.forms[table[0]], values = numbers(table[1]), width = form.columns.length;
  return range(Math.min(values.length / width, MOST_LINES + 1)).flatMap((i) => range(form.title ? width : 1).map((k) =>
    [way + [...labelsOf(form, i), form.columns[k][0]].join(" "), values[i * width + k]]));
}

let trail = { of: null };
function historyOf(matches) {
  const all = matches.map((i) => [i, new Map(pointsOf(steps[i]))]).filter(([, points]) => points.size);
  const every = [...new Set(all.flatMap(([, points]) => [...points.keys()]))], names = every.slice(0, MOST_LINES), held = new Map();
  // A line holds its value until another message changes it.
  const rows = all.map(([i, points]) => [i, names.map((name) => held.set(name, points.get(name) ?? held.get(name) ?? NaN).get(name))]);
  const stride = Math.ceil(rows.length / MOST_POINTS), kept = rows.filter((_, k) => k % stride === 0);
  const note = [every.length > names.length && `${names.length} of ${every.length} lines`, stride > 1 && `one message in ${stride}`].filter(Boolean).join(", ");
  return { of: matches, indices: kept.map(([i]) => i), chart: { title: "", kind: "lines", names, values: kept.flatMap(([, row]) => row), note } };
}

// Beside the graph: the history of what is followed, or else how the run ends for these variables.
// From one message to the next, mostly just the marks move.
const context = { key: null, marks: [] };
function drawContext(step) {
  if (state.follow && trail.of !== list.matches) trail = historyOf(list.matches);
  const box = byId("context"), following = state.follow && trail.indices.length > 1, width = room.side;
  const names = new Set(step && !following ? routeOf(step).map((end) => graph.variables[end.variable].variable) : []);
  const here = (chart) => Object.entries(chart.at).every(([dim, i]) => (step.at[dim] ?? i) === i);
  const charts = run.charts.filter((chart) => names.has(chart.variable) && here(chart)).slice(0, 2);
  const cards = charts.length ? [] : run.cards.filter((card) => names.has(card.title)).slice(0, 2);
  const key = JSON.stringify([step && following && list.key, [...charts, ...cards].map((each) => each.title), width, state.digits]);
  if (context.key !== key) {
    box.replaceChildren();
    if (charts.length + cards.length) add(box, "h2", {}, "At the end of the run");
    context.key = key;
    context.marks = step && following ? [drawHistory(box)] : charts.map((chart) => {
      const axis = run.axes[chart.axis], move = drawChart(box, chart, axis, { width, open: (k) => openPosition(chart, k) });
      return ({ at }) => {
        const bin = Math.floor((at[axis.name] - axis.start) / axis.stride);
        move(bin >= 0 && bin < axis.labels.length ? bin : null);
      };
    });
    const grid = add(box, "div", { class: "cards" });
    for (const card of cards) drawCard(grid, card);
  }
  for (const mark of context.marks) mark(step);
}

function drawHistory(parent) {
  const { indices, chart } = trail, axis = { name: "message", labels: indices.map((i) => String(i + 1)), stride: 1 };
  add(parent, "h2", {}, "Through the run");
  const move = drawChart(add(parent, "div", { id: "history" }), chart, axis, { width: room.side, height: 120, open: (k) => go({ at: indices[k] }) });
  return () => move(Math.max(0, indices.findLastIndex((i) => i <= state.at)));
}

function showMessage(step) {
  const page = byId("message"), [[, message], ...others] = step.gives;
  page.replaceChildren();
  drawHeading(page, step);
  add(page, "h2", {}, "Result");
  const result = add(page, "div", { id: "result" });
  const beliefs = [...(step.beliefs ?? [])].sort((a, b) => isFollowed(b) - isFollowed(a));
  // A block's own arrays are padded to one size, so each of its messages goes under its own labels.
  if (step.block) drawBeliefs(result, beliefs, "factor" in beliefs[0] ? "factor – variable" : "variable");
  else drawTables(result, run.messages[message]);
  if (step.panels) drawPanels(result, step.panels);
  // A first belief that the result itself shows needs no second table.
  const repeats = (belief) => !belief.before && (run.names[step.edge].startsWith("belief") || (belief.real && run.names[belief.cases].length > 1));
  if (!step.block && !beliefs.every(repeats)) {
    add(page, "h2", {}, "Belief");
    drawBeliefs(page, beliefs, "variable");
  }
  drawOthers(page, step.block ? "Gives" : "Also gives", "gives", step.block ? step.gives : others);
  drawOthers(page, "Reads", "reads", step.reads);
}
