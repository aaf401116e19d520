// Pictures of numbers. Each is drawn at the width that it has, so that its text keeps its size.

const LEFT = 54, RIGHT = 8, TOP = 5, FOOT = 18;

function extent(values) {
  let low = Infinity, high = -Infinity;
  for (const value of values) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (low > high) return [0, 1];
  const pad = high - low > 1e-12 * Math.abs(high) ? 0 : Math.abs(high) / 10 || 1;
  return [low - pad, high + pad];
}

// About `count` round numbers in a range.
function ticks(low, high, count) {
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const gap = power * [1, 2, 5, 10].find((k) => (high - low) / (k * power) <= count + 1e-9);
  const first = Math.ceil(low / gap - 1e-9);
  if ((first + 1) * gap > high + 1e-9 * gap && count < 12) return ticks(low, high, count + 1);
  return range(Math.floor(high / gap + 1e-9) - first + 1).map((k) => Number(((first + k) * gap).toPrecision(15)));
}

const tickText = (value) => (value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6) ? value.toExponential() : String(value));
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function figure(parent, title, legend, width, height) {
  const box = add(parent, "figure"), caption = add(box, "figcaption");
  box.style.width = `${width}px`;
  add(caption, "h3", {}, title);
  for (const [name, paint] of legend) {
    const entry = add(caption, "span", { class: "legend" });
    if (paint) add(entry, "i").style.background = paint;
    else entry.classList.add("note");
    entry.append(name);
  }
  const plot = add(box, "div", { class: "plot" });
  return [plot, add(plot, "svg", { width, height, role: "img", "aria-label": title })];
}

// A line through the points that are finite, broken at the others. A lone point shows as a dot.
function line(svg, xs, ys, stroke, width = 1.6) {
  const d = xs.map((x, i) => (!Number.isFinite(ys[i]) ? ""
    : `${Number.isFinite(ys[i - 1]) ? "L" : "M"}${x.toFixed(1)} ${ys[i].toFixed(1)}h0`)).join("");
  add(svg, "path", { d, fill: "none", stroke, "stroke-width": width, "stroke-linecap": "round", "stroke-linejoin": "round" });
}

// An upright stroke at each place, from one height to another.
function strokes(svg, xs, from, to, stroke, width, cap = "butt") {
  const d = xs.map((x, i) => (Number.isFinite(from[i] + to[i]) ? `M${x.toFixed(1)} ${from[i].toFixed(1)}V${to[i].toFixed(1)}` : "")).join("");
  return add(svg, "path", { d, stroke, "stroke-width": width, "stroke-linecap": cap });
}

// Each kind of chart gives the numbers that set its scale, draws them, and reads out one position.
const KINDS = {
  // Columns: the mean, its standard deviation, and the ends of the band.
  band: {
    span: (c) => [...c[0], ...c[2], ...c[3]],
    draw(svg, [mean, , low, high], { xs, y, slot, ordered }) {
      if (ordered && slot > 3) {
        const runs = [[]];
        xs.forEach((_, i) => (Number.isFinite(low[i] + high[i]) ? runs.at(-1).push(i) : runs.push([])));
        for (const own of runs.filter((each) => each.length)) {
          const points = [...own.map((i) => [xs[i], y(high[i])]), ...own.reverse().map((i) => [xs[i], y(low[i])])];
          add(svg, "polygon", { points: points.join(" "), fill: "#c3daf0", stroke: "#c3daf0", "stroke-width": own.length > 1 ? 0 : 5 });
        }
      } else strokes(svg, xs, low.map(y), high.map(y), "#c3daf0", ordered ? slot + 1 : clamp(slot / 2, 1, 10));
      if (ordered) line(svg, xs, mean.map(y), colour(0));
      else strokes(svg, xs, mean.map(y), mean.map(y), colour(0), clamp(slot / 2, 2, 6), "round");
    },
    read: ([mean, sd]) => (sd === Infinity ? "flat" : `${written(mean, sd)} ± ${written(sd)}`),
  },
  // Columns: the least and the greatest reading.
  readings: {
    span: (c) => c.flat(),
    draw(svg, [low, high], { xs, y, slot, floor }) {
      strokes(svg, xs, low.map(y), high.map(y), "#1c2430", clamp(slot / 2, 2, 5), "round");
      const gaps = xs.filter((_, i) => Number.isNaN(low[i]));
      strokes(svg, gaps, gaps.map(() => TOP), gaps.map(() => floor), GREY, 1).setAttribute("stroke-dasharray", "2 3");
    },
    read: ([low, high]) => (low < high ? `${written(low)} to ${written(high)}` : written(low)),
  },
  // A column for each state. A missing reading has none.
  shares: {
    span: () => [0, 1],
    draw(svg, columns, { xs, y, slot, ordered }) {
      let below = xs.map(() => 0);
      columns.forEach((own, k) => {
        const above = own.map((value, i) => below[i] + value);
        strokes(svg, xs, below.map(y), above.map(y), colour(k), ordered || slot < 6 ? slot + 0.6 : slot - 2);
        below = above;
      });
    },
    read(values, chart) {
      if (Number.isNaN(values[0])) return "missing";
      const likely = range(values.length).sort((a, b) => values[b] - values[a]).slice(0, 3).sort((a, b) => a - b);
      return likely.map((k) => `${chart.names[k]} ${written(values[k])}`).join(", ");
    },
  },
  // One column, whose entries above the chart's `level` are findings.
  scores: {
    span: ([own], chart) => [0, chart.level, ...own],
    draw(svg, [own], { xs, y, slot, floor }, chart) {
      for (const high of [false, true]) {
        const tops = own.map((value) => (value > chart.level === high ? Math.max(y(value), TOP) : NaN));
        strokes(svg, xs, xs.map(() => floor), tops, high ? ALARM : GREY, clamp(0.7 * slot, high ? 3 : 1, 18));
      }
    },
    read: ([value]) => written(value),
  },
  // One column. Not every bar has its label, so the tallest is named.
  bars: {
    span: ([own]) => [0, ...own.map((value) => 1.2 * value)],
    draw(svg, [own], { xs, y, slot, labels }) {
      strokes(svg, xs, xs.map(() => y(0)), own.map(y), colour(0), Math.max(0.8 * slot, 1));
      const top = largest(range(own.length), (i) => own[i]), side = 2 * top < own.length ? "start" : "end";
      add(svg, "text", { x: xs[top], y: y(own[top]) - 3, "text-anchor": side }, `${labels[top]}: ${written(own[top])}`);
    },
    read: ([value]) => written(value),
  },
  // A column for each line.
  lines: {
    span: (c) => c.flat(),
    draw(svg, columns, { xs, y, slot }) {
      columns.forEach((own, k) => {
        line(svg, xs, own.map(y), colour(k));
        if (slot > 8) strokes(svg, xs, own.map(y), own.map(y), colour(k), 4.5, "round");
      });
    },
    read: (values, chart) => values.slice(0, 4).map((value, k) => `${chart.names[k] ?? ""} ${written(value)}`.trim()).join(", "),
  },
};

// A chart along an axis, whose positions can be pointed at, walked by the arrow keys and opened.
// It returns a function that moves its mark.
function drawChart(parent, chart, axis, { width, height = 84, open, mark = null, fellows = [] }) {
  const count = axis.labels.length, values = numbers(chart.values), kind = KINDS[chart.kind];
  const columns = range(values.length / count).map((k) => column(values, values.length / count, k));
  const legend = chart.names.length > COLOURS.length ? [] : chart.names.map((name, k) => [name, colour(k)]);
  const [plot, svg] = figure(parent, chart.title, [...legend, ...(chart.note ? [[chart.note]] : [])], width, height);
  const warp = chart.log ? Math.log10 : (value) => value, floor = height - FOOT;
  const [low, high] = extent(kind.span(columns, chart).map(warp)), slot = (width - LEFT - RIGHT) / count;
  const y = (value) => floor - (floor - TOP) * (warp(value) - low) / (high - low);
  const xs = range(count).map((i) => LEFT + slot * (i + 0.5));
  const powers = chart.log ? ticks(low, high, 4).filter(Number.isInteger).map((k) => Number(`1e${k}`)) : [];
  const [least, most] = chart.log ? [10 ** low, 10 ** high] : [low, high];
  const levels = powers.length > 1 ? powers : ticks(least, most, chart.log ? 2 : height > 100 ? 5 : 4).filter((level) => !chart.log || level > 0);
  // Long numbers, such as those far from the origin, are given as steps from the first.
  const base = levels.some((level) => tickText(level).length > 8) ? levels[0] : 0;
  if (base) add(plot.previousSibling, "span", { class: "note" }, `axis from ${base}`);
  for (const level of levels) {
    add(svg, "line", { x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level), stroke: "#e6eaee" });
    add(svg, "text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, tickText(Number((level - base).toPrecision(3 + 5 * !base))));
  }
  kind.draw(svg, columns, { xs, y, slot, floor, ...axis }, chart);
  const labelWidth = 7 * Math.min(20, Math.max(...axis.labels.map((label) => label.length))) + 14;
  const every = slot >= labelWidth ? 1 : ticks(0, count, Math.max(1, (count * slot) / labelWidth))[1] ?? count;
  for (let i = 0; i < count; i += Math.ceil(every)) {
    if (xs[i] + labelWidth / 2 - 8 < width) add(svg, "text", { x: xs[i], y: height - 4, "text-anchor": "middle" }, shortened(axis.labels[i], 20));
  }
  if (xs[0] - labelWidth / 2 > 7 * axis.name.length - 12) add(svg, "text", { x: 0, y: height - 4 }, axis.name);

  const cursor = add(plot, "div", { class: "cursor", hidden: "" }), readout = add(plot, "output", { hidden: "" });
  let at = mark ?? 0;
  function point(i, speak) {
    cursor.hidden = i === null;
    readout.hidden = i === null || !speak;
    if (i === null) return;
    at = i;
    cursor.style.left = `${xs[i]}px`;
    readout.textContent = `${axis.stride > 1 ? "from " : ""}${axis.name} ${axis.labels[i]}: ${kind.read(columns.map((own) => own[i]), chart)}`;
  }
  fellows.push(point);
  const pointAll = (i) => fellows.forEach((each) => each(i ?? mark, i !== null));
  // Where positions are too narrow to aim at, a score's peak near the pointer is the one meant.
  function under(event) {
    const i = clamp(Math.floor((event.clientX - plot.getBoundingClientRect().left - LEFT) / slot), 0, count - 1);
    const reach = chart.kind === "scores" ? Math.floor(5 / slot) : 0;
    return largest([i, ...range(2 * reach + 1).map((k) => clamp(i + k - reach, 0, count - 1))], (k) => columns[0][k]);
  }
  point(mark, false);
  plot.addEventListener("pointermove", (event) => pointAll(under(event)));
  plot.addEventListener("pointerleave", () => pointAll(null));
  const moveMark = (i) => point((mark = i), false);
  if (!open) return moveMark;
  plot.tabIndex = 0;
  plot.addEventListener("click", (event) => open(under(event)));
  plot.addEventListener("focus", () => pointAll(at));
  plot.addEventListener("blur", () => pointAll(null));
  plot.addEventListener("keydown", (event) => {
    if (event.key === "Enter") open(at);
    else if (event.key in MOVES) pointAll(clamp(at + MOVES[event.key], 0, count - 1));
    else return;
    event.preventDefault();
    event.stopPropagation();
  });
  return moveMark;
}

// Gaussian curves, over those that went before and beside any reading. A bell is a mean, a
// standard deviation and a weight: a deviation of zero is a point, and an infinite one is flat.
function drawCurves(parent, panel, width) {
  const bellsOf = (packed) => { const all = numbers(packed); return range(all.length / 3).map((i) => all.slice(3 * i, 3 * i + 3)); };
  const bells = bellsOf(panel.bells), before = bellsOf(panel.before), [reading] = numbers(panel.reading), height = 104, floor = height - FOOT;
  const legend = run.names[panel.labels].map((label, k) => [`${label}${bells[k][1] === Infinity ? " (flat)" : ""}`.trim(), colour(k)]).filter(([name]) => name);
  if (before.length) legend.push(["before", GREY]);
  if (Number.isFinite(reading)) legend.push([`reading ${written(reading)}`, "#1c2430"]);
  if (panel.note) legend.push([panel.note]);
  const [, svg] = figure(parent, panel.title, legend, width, height);
  const proper = [...bells, ...before].filter(([, sd]) => sd < Infinity);
  const [low, high] = extent([reading, ...proper.flatMap(([mean, sd]) => [mean - 4 * sd, mean + 4 * sd])]);
  const x = (value) => 6 + (width - 12) * (value - low) / (high - low);
  const peak = ([, sd, weight]) => (panel.likelihood ? 1 : sd ? weight / sd : 0), top = Math.max(...proper.map(peak)) || 1;
  function draw(bell, stroke) {
    const [mean, sd] = bell, zs = range(65).map((k) => k / 8 - 4);
    if (sd === Infinity) line(svg, [6, width - 6], [floor / 2, floor / 2], stroke);
    else if (!sd) line(svg, [x(mean), x(mean)], [floor, TOP], stroke);
    else line(svg, zs.map((z) => x(mean + z * sd)), zs.map((z) => floor - (floor - TOP) * peak(bell) / top * Math.exp(-z * z / 2)), stroke);
  }
  add(svg, "line", { x1: 0, x2: width, y1: floor, y2: floor, stroke: GREY });
  before.forEach((bell) => draw(bell, GREY));
  bells.forEach((bell, k) => draw(bell, colour(k)));
  if (Number.isFinite(reading)) draw([reading, 0], "#1c2430");
  const digits = Math.max(...ticks(low, high, 5).map((value) => tickText(value).length));
  for (const value of proper.length ? ticks(low, high, clamp(width / (7 * digits + 30), 2, 7)) : []) {
    add(svg, "line", { x1: x(value), x2: x(value), y1: floor, y2: floor + 3, stroke: GREY });
    add(svg, "text", { x: clamp(x(value), 3.6 * digits, width - 3.6 * digits), y: height - 3, "text-anchor": "middle" }, tickText(value));
  }
}
