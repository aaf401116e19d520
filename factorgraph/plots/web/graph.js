// The factor graph, with the message on its edges. A long chain shows a window of time that slides.

const UNIT = 46, HALF_HEIGHT = 17, MARGIN = 26;
// The graph opens no smaller than this, so that its names can be read.
const LEAST_ZOOM = 0.85;
const view = { zoom: null, drawn: "", first: 0, member: "", nodes: [], wires: [], lit: [] };
const shapeKey = (factor, index, time) => `${factor}/${index}/${time}`;
const shapeAt = new Map(graph.shapes.map((shape, i) => [shapeKey(shape.factor, shape.index, shape.time), i]));
const linkAt = new Map(graph.links.map((link, i) => [`${link.factor}/${link.variable}`, i]));
const centreOf = (shape) => [UNIT * shape.xy[0], -UNIT * shape.xy[1]];
const bounds = [0, 1].map((k) => {
  const [low, high] = extent(graph.shapes.map((shape) => centreOf(shape)[k])), margin = MARGIN * (k ? 1.2 : 2.2);
  return [low - margin, high - low + 2 * margin];
});

// What is known of a variable at a time: a text, null for a missing reading, or undefined.
const readingOf = (variable, time) => variable.readings[`${time ?? ""}/${view.member}`];

function variableBox(shape, withBeliefs) {
  const variable = graph.variables[shape.index], time = shape.time === null ? null : view.first + shape.time;
  const name = time === null ? variable.name : `${variable.name}[${time}]`, reading = readingOf(variable, time);
  const belief = withBeliefs && reading == null ? variable.belief : null;
  const detail = belief?.text ?? (reading === null ? (variable.sparse ? "" : "missing") : reading ?? shape.note);
  const lines = [shortened(name, 14), shortened(detail, 15)];
  const half = Math.max(HALF_HEIGHT, 4 + 4.1 * lines[0].length, (variable.kind === "discrete" ? 4 : 8) + 3.1 * lines[1].length);
  return { variable, name, reading, belief, detail, lines, half };
}

// A factor's kind goes where the layout wished, or else above or below, if no variable is there.
function drawCaption(node, shape, text) {
  const [x, y] = centreOf(shape), half = 2.9 * text.length, side = Math.sign(shape.caption[0] - shape.xy[0]);
  const beside = Math.abs(shape.caption[1] - shape.xy[1]) < 0.1;
  const wished = beside ? [x + side * (half + 9), y] : [UNIT * shape.caption[0], -UNIT * shape.caption[1]];
  const spot = [wished, [x, y - 13], [x, y + 14]].find(([across, down]) => view.boxes.every(([left, top, reach]) =>
    Math.abs(across - left) > half + reach || Math.abs(down - top) > HALF_HEIGHT + 5));
  if (spot) add(node, "text", { class: "caption", x: spot[0], y: spot[1] + 3 }, text);
}

function drawNode(svg, shape, withBeliefs) {
  const [x, y] = centreOf(shape), node = add(svg, "g", { class: "node" });
  node.addEventListener("click", () => followFromGraph(`${shape.factor ? "factor" : "variable"}-${shape.index}`));
  if (shape.factor) {
    const factor = graph.factors[shape.index];
    add(node, "rect", { x: x - 5, y: y - 5, width: 10, height: 10, fill: "#1c2430" });
    add(node, "title", {}, factor.name);
    if (shape.caption) drawCaption(node, shape, factor.kind);
    return node;
  }
  const { variable, name, reading, belief, detail, lines, half } = variableBox(shape, withBeliefs);
  const observed = reading != null && variable.kind !== "input";
  node.classList.toggle("observed", observed);
  node.classList.toggle("missing", reading === null && !variable.sparse);
  const rx = variable.kind === "discrete" ? 5 : HALF_HEIGHT, fill = graph.fills[observed ? "observed" : variable.kind];
  add(node, "rect", { x: x - half, y: y - HALF_HEIGHT, width: 2 * half, height: 2 * HALF_HEIGHT, rx, fill });
  add(node, "title", {}, `${name} ${detail}`.trim());
  add(node, "text", { x, y: y + (detail ? -3 : 4) }, lines[0]);
  if (detail) add(node, "text", { class: "small", x, y: y + 10 }, lines[1]);
  let left = x - half;
  belief?.shares?.forEach((share, k) => {
    add(node, "rect", { x: left, y: y + HALF_HEIGHT + 2, width: 2 * half * share, height: 4, fill: colour(k) });
    left += 2 * half * share;
  });
  return node;
}

function controlsOf(link) {
  return link.points.map(([x, y]) => [UNIT * x, -UNIT * y]);
}

function drawShapes(withBeliefs) {
  const svg = byId("graph"), last = graph.length - graph.window;
  // A factor on the first or the last step is there only when the window is.
  const hidden = (shape) => shape.ends?.some((start) => view.first !== (start ? 0 : last));
  svg.replaceChildren();
  view.wires = graph.links.map((link) => {
    if (hidden(graph.shapes[link.factor])) return null;
    const [start, bend, end] = controlsOf(link), d = `M${start}Q${bend} ${end}`;
    const wire = add(svg, "path", { d, class: "wire" }), [factor, variable] = [link.factor, link.variable].map((i) => graph.shapes[i].index);
    add(svg, "path", { d, class: "grip" }).addEventListener("click", () => followFromGraph(`link-${factor}-${variable}`));
    return wire;
  });
  view.boxes = graph.shapes.filter((shape) => !shape.factor).map((shape) => [...centreOf(shape), variableBox(shape, withBeliefs).half]);
  view.nodes = graph.shapes.map((shape) => (hidden(shape) ? null : drawNode(svg, shape, withBeliefs)));
  view.arrows = add(svg, "g");
}

// An arrowhead halfway along the part of a link that its variable does not cover.
function drawArrow(link, inward) {
  const [start, bend, end] = controlsOf(link), { half } = variableBox(graph.shapes[link.variable], false);
  const along = (t) => [0, 1].map((k) => (1 - t) ** 2 * start[k] + 2 * t * (1 - t) * bend[k] + t * t * end[k]);
  const covered = (t) => Math.abs(along(t)[0] - end[0]) < half && Math.abs(along(t)[1] - end[1]) < HALF_HEIGHT;
  const t = 0.56 * range(21).map((k) => k / 20).find(covered), [here, ahead] = [along(t), along(t + 0.01)];
  const angle = (180 / Math.PI) * Math.atan2(ahead[1] - here[1], ahead[0] - here[0]) + (inward ? 0 : 180);
  add(view.arrows, "path", { class: `arrow ${inward ? "to-variable" : "to-factor"}`, d: "M8 0L-6 7V-7z", transform: `translate(${here}) rotate(${angle})` });
}

function light(element, kind) {
  element?.classList.add(kind);
  if (element) view.lit.push(element);
}

function showGraph(step) {
  const route = step ? routeOf(step) : [];
  view.first = clamp((step?.time ?? graph.opening) - Math.floor(graph.window / 2), 0, graph.length - graph.window);
  view.member = step?.member ?? "";
  if (view.drawn !== (view.drawn = `${view.first}/${view.member}/${!step}`)) drawShapes(!step);
  for (const element of view.lit.splice(0)) element.classList.remove("current", "followed");
  view.arrows.replaceChildren();
  const find = (factor, index, time) => shapeAt.get(shapeKey(factor, index, time === null ? null : time - view.first));
  const marked = [];
  for (const each of route) {
    const ends = [find(true, each.factor, each.factorTime), find(false, each.variable, each.time)], link = linkAt.get(ends.join("/"));
    for (const i of ends.filter((end) => view.nodes[end])) {
      light(view.nodes[i], "current");
      marked.push(graph.shapes[i]);
    }
    light(view.wires[link], "current");
    if (view.wires[link]) drawArrow(graph.links[link], each.inward);
  }
  const { factor, variable } = followed(), both = factor !== undefined && variable !== undefined;
  const chosen = graph.shapes.map((shape) => shape.index === (shape.factor ? factor : variable));
  if (both) graph.links.forEach((link, i) => chosen[link.factor] && chosen[link.variable] && light(view.wires[i], "followed"));
  else chosen.forEach((yes, i) => yes && light(view.nodes[i], "followed"));
  const legend = step ? "Arrows show where the message goes." : "Grey is observed, and dashed is missing.";
  byId("key").textContent = graph.note || `${legend} Click a node or an edge to follow it.`;
  if (view.zoom === null) setZoom(clamp(Math.max(fitting(), Math.min(1, fittingAlong(1))), LEAST_ZOOM, 1.15));
  const wanted = marked.filter((shape) => chosen[graph.shapes.indexOf(shape)]);
  const observed = graph.shapes.filter((shape, i) => (shape.time === null ? view.nodes[i]?.classList.contains("observed") : view.first + shape.time === graph.opening));
  bringIntoView(step ? (wanted.length ? wanted : marked) : observed);
}

const fittingAlong = (k) => (byId("viewport")[k ? "offsetHeight" : "offsetWidth"] - 4) / bounds[k][1];
const fitting = () => Math.min(fittingAlong(0), fittingAlong(1));

// Scrolls only if it must, so that the picture holds still from one message to the next.
function bringIntoView(shapes) {
  if (!shapes.length) return;
  const port = byId("viewport");
  [["scrollLeft", port.clientWidth], ["scrollTop", port.clientHeight]].forEach(([scroll, size], k) => {
    const places = shapes.map((shape) => view.zoom * (centreOf(shape)[k] - bounds[k][0]));
    let [low, high] = [Math.min(...places) - 45, Math.max(...places) + 45];
    if (high - low > size + 50) [low, high] = [places.at(-1) - 45, places.at(-1) + 45];
    if (low < port[scroll] || high > port[scroll] + size) port[scroll] = (low + high - size) / 2;
  });
}

function setZoom(zoom) {
  const port = byId("viewport"), svg = byId("graph"), old = view.zoom ?? zoom;
  const middle = [port.scrollLeft + port.clientWidth / 2, port.scrollTop + port.clientHeight / 2];
  view.zoom = clamp(zoom, Math.min(fitting(), LEAST_ZOOM), 4);
  svg.setAttribute("viewBox", [bounds[0][0], bounds[1][0], bounds[0][1], bounds[1][1]].join(" "));
  svg.setAttribute("width", view.zoom * bounds[0][1]);
  svg.setAttribute("height", view.zoom * bounds[1][1]);
  port.scrollTo(middle[0] * view.zoom / old - port.clientWidth / 2, middle[1] * view.zoom / old - port.clientHeight / 2);
}

function followFromGraph(key) {
  if (view.dragged < 5) follow(state.follow === key && state.at !== null ? "" : key);
}

function listenToGraph() {
  const port = byId("viewport");
  view.dragged = 0;
  port.hidden = byId("tools").hidden = !graph.shapes.length;
  byId("zoom-in").addEventListener("click", () => setZoom(view.zoom * 1.3));
  byId("zoom-out").addEventListener("click", () => setZoom(view.zoom / 1.3));
  byId("zoom-fit").addEventListener("click", () => setZoom(fitting()));
  port.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    setZoom(view.zoom * Math.exp(-clamp(event.deltaY, -30, 30) / 150));
  }, { passive: false });
  port.addEventListener("pointerdown", () => { view.dragged = 0; });
  port.addEventListener("pointermove", (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    view.dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    port.scrollBy(-event.movementX, -event.movementY);
  });
}
