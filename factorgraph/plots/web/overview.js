// The whole run: what stands out, the readings and the beliefs. Everything leads to a message.

const FIRST_FINDINGS = 4, FIRST_CHARTS = 12, FIRST_CARDS = 60;

const badge = (parent, kind) => add(parent, "span", { class: `badge ${kind}` }, kind);
const variableKey = (name) => `variable-${graph.variables.findIndex((each) => each.variable === name)}`;

function notice(text) {
  byId("notice")?.remove();
  add(byId("main"), "p", { id: "notice", role: "status" }, text);
}

// Opens the message that best stands for one position of a chart.
function openPosition(chart, bin) {
  const axis = run.axes[chart.axis], dim = axis.name, low = axis.start + bin * axis.stride;
  const exact = chart.peaks ? axis.start + chart.peaks[bin] : low;
  const within = ([name, i]) => (name === dim ? low <= i && i < low + axis.stride : (chart.at[name] ?? i) === i);
  const inside = (place) => dim in place && Object.entries(place).every(within);
  function merit(step) {
    const ends = routeOf(step).filter((end) => graph.variables[end.variable].variable === chart.variable);
    const there = ends.filter((end) => inside({ ...step.at, ...graph.variables[end.variable].at, ...(end.time === null ? {} : { time: end.time }) }));
    if (!there.length && !inside(step.at)) return -1;
    const flagged = step.flags?.some(([kind]) => kind === chart.finding), scored = step.scored?.includes(chart.observed ? "surprising" : chart.finding);
    const believed = !chart.observed && step.beliefs?.some((belief) => !("factor" in belief) && there.some((end) => end.variable === belief.variable));
    const reasons = [flagged, run.names[step.edge] === chart.edge, scored, believed, there.length, step.at[dim] === exact];
    return reasons.reduce((sum, reason) => 2 * sum + Boolean(reason), 0);
  }
  // A finding or a reading is met first on the way forward, and a belief is complete last.
  const merits = steps.map(merit), order = range(steps.length);
  const best = largest(chart.finding || chart.observed ? order : order.reverse(), (i) => merits[i]);
  const member = graph.variables.findIndex((each) => each.variable === chart.variable && each.at[dim] === exact);
  if (merits[best] >= 0) return go({ at: best, follow: member < 0 ? "" : `variable-${member}`, find: "" });
  notice(`This page holds no message at ${dim} ${axis.labels[bin]}. For one that does, call run.until(${dim}=${exact}) and then run.page().`);
}

function drawCard(parent, card) {
  const [first] = card.tables.map(([id]) => run.forms[id]), plain = card.tables.length === 1 && first.columns.length === 1;
  const box = add(parent, "div", { class: `card ${plain ? "plain" : "wide"}` });
  const key = variableKey(card.title), heading = add(box, "h3");
  if (key === "variable--1") heading.textContent = card.title;
  else button(heading, "link", card.title, () => follow(key, true));
  drawTables(box, card.tables);
}

function drawFindings(parent) {
  if (run.findings.length + run.clear.length) add(parent, "h2", {}, "Findings");
  if (run.clear.length && !run.findings.length) add(parent, "p", { class: "note" }, `No ${run.clear.join(" or ")}.`);
  const list = add(parent, "ol", { id: "findings" });
  some(list, run.findings, FIRST_FINDINGS, (finding) => {
    const entry = button(add(list, "li"), "", "", () => finding.step !== null && go({ at: finding.step, follow: "", find: "" }));
    badge(entry, finding.kind);
    add(entry, "span", {}, finding.text);
  });
}

function showOverview() {
  const page = byId("overview");
  page.replaceChildren();
  add(page, "h1", {}, run.title);
  const facts = add(page, "dl", { class: "facts" });
  for (const [name, text] of run.facts) {
    const fact = add(facts, "div");
    add(fact, "dt", {}, name);
    add(fact, "dd", {}, text);
  }
  for (const note of run.notes) add(page, "p", { class: "note" }, note);
  drawFindings(page);
  if (run.evidence.length) {
    add(page, "h2", {}, "Evidence");
    const chips = add(page, "div", { class: "chips", id: "evidence" });
    some(chips, run.evidence, 30, ([text, index]) => button(chips, "chip", text, () => follow(`variable-${index}`)));
  }
  for (const [key, axis] of Object.entries(run.axes)) {
    add(page, "h2", {}, `By ${axis.name}${axis.stride > 1 ? `, ${counted(axis.stride)} to a point` : ""}`);
    const box = add(page, "div", { class: "charts" }), fellows = [];
    some(box, run.charts.filter((chart) => chart.axis === key), FIRST_CHARTS, (chart) =>
      drawChart(box, chart, axis, { width: room.main, fellows, open: (bin) => openPosition(chart, bin) }));
  }
  if (!run.cards.length) return;
  add(page, "h2", {}, "At the end of the run");
  const cards = add(page, "div", { class: "cards" });
  some(cards, run.cards, FIRST_CARDS, (card) => drawCard(cards, card));
}
