// Moving about: the state, the address that holds it, the controls and the keys.

const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const flagged = range(steps.length).filter((i) => steps[i].flags);
let latest = run.here, overviewWidth = null, pendingAddress = null;

function show() {
  const step = steps[state.at];
  if (byId("overview").hidden !== Boolean(step) || !room.main) {
    view.zoom = null;
    document.body.classList.toggle("overview", !step);
    byId("overview").hidden = Boolean(step);
    byId("message").hidden = !step;
    byId("to-overview").setAttribute("aria-pressed", !step);
    byId("to-messages").setAttribute("aria-pressed", Boolean(step));
  }
  Object.assign(room, { main: byId(step ? "message" : "overview").clientWidth, side: byId("key").clientWidth });
  updateMatches();
  if (step) {
    latest = state.at;
    showList();
    showMessage(step);
  } else if (overviewWidth !== (overviewWidth = room.main)) showOverview();
  byId("notice")?.remove();
  if (byId("search").value !== state.find) byId("search").value = state.find;
  drawContext(step);
  byId("slider").value = latest;
  byId("slider").setAttribute("aria-valuetext", steps[latest]?.title ?? "");
  byId("count").textContent = step ? `${counted(state.at + 1)} of ${counted(steps.length)}` : `${counted(steps.length)} messages`;
  document.title = step?.title ?? run.title;
  showGraph(step);
}

function writeAddress(method) {
  clearTimeout(pendingAddress);
  pendingAddress = null;
  const options = new URLSearchParams(["follow", "find"].filter((name) => state[name]).map((name) => [name, state[name]]));
  const address = [state.at === null ? "overview" : state.at + 1, String(options)].filter(Boolean).join("&");
  try {
    if (location.hash !== `#${address}`) history[method](null, "", `#${address}`);
  } catch {
    // A notebook's frame has no address to change.
  }
}

function readAddress() {
  const options = new URLSearchParams(location.hash.slice(1)), number = parseInt(location.hash.slice(1), 10);
  state.at = number > 0 && steps.length ? Math.min(number, steps.length) - 1 : null;
  state.find = options.get("find") ?? "";
  state.follow = options.get("follow") ?? "";
  if (!nameOfFollowed()) state.follow = "";
  show();
}

// A jump enters the browser's history. A step only changes the address, and in a quick run of
// steps only now and then, since browsers ration such changes.
let lastWritten = -Infinity;
function go(changes, stepping = false) {
  if (pendingAddress && !stepping) writeAddress("replaceState");
  const moved = "at" in changes && changes.at !== state.at, focused = document.activeElement;
  Object.assign(state, changes);
  if (moved) for (const port of [byId("main"), window]) port.scrollTo(0, 0);
  show();
  if (!focused.checkVisibility?.()) byId("main").focus({ preventScroll: true });
  const write = () => { lastWritten = performance.now(); writeAddress("replaceState"); };
  if (!stepping) writeAddress("pushState");
  else if (performance.now() - lastWritten > 350) write();
  else pendingAddress ??= setTimeout(write, 350);
}

// Steps along the messages that match.
function move(by) {
  const { matches } = list, here = rank(), on = matches[here] === state.at;
  if (!matches.length) return;
  if (state.at === null && Math.abs(by) === 1) return go({ at: latest });
  go({ at: matches[clamp(here + by - (by > 0 && !on), 0, matches.length - 1)] }, state.at !== null);
}

// Narrows the messages to those on a variable or an edge, and shows the nearest, or the `last`.
function follow(key, last = false) {
  const at = state.at, old = { follow: state.follow, find: state.find };
  Object.assign(state, { follow: key, find: "" });
  updateMatches();
  const nearest = last ? list.matches.at(-1) : list.matches[rank()] ?? list.matches.at(-1);
  Object.assign(state, old);
  if (nearest !== undefined) return go({ follow: key, find: "", at: nearest });
  go({ at });
  notice("No message on this page travels there.");
}

function search() {
  if (!steps.length) return;
  const opening = state.at === null;
  state.find = byId("search").value;
  updateMatches();
  byId("finder").classList.toggle("open", Boolean(state.find));
  go({ at: list.matches.includes(state.at) ? state.at : list.matches[0] ?? latest }, !opening);
}

// From the overview that is the worst, and from a message the next in the run's order.
const nextFinding = () => (state.at === null ? run.findings[0]?.step : flagged.find((i) => i > state.at)) ?? flagged[0];

const KEYS = {
  "/": () => byId("search").select(),
  o: () => go({ at: null }),
  m: () => steps.length && go({ at: latest }),
  n: () => flagged.length && go({ at: nextFinding(), follow: "", find: "" }),
  d: () => { overviewWidth = null; go({ digits: { 4: 8, 8: 15, 15: 4 }[state.digits] }, true); },
  escape: () => go({ follow: "", find: "" }),
  "+": () => setZoom(view.zoom * 1.3),
  "-": () => setZoom(view.zoom / 1.3),
};

function onKey(event) {
  const { key, target } = event, vertical = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (event.altKey || event.metaKey || event.ctrlKey || target.id === "follow") return;
  if (target.id === "search") {
    if (vertical) move(vertical);
    else if (key === "Enter" || key === "Escape") {
      byId("finder").classList.remove("open");
      byId("main").focus({ preventScroll: true });
      if (key === "Escape") KEYS.escape();
    } else return;
  } else if (target.id === "list" && vertical) move(vertical);
  else if (key in MOVES) {
    // The graph keeps the arrows for scrolling when a keyboard reached it, and the overview its page keys.
    if (target.matches?.("#viewport:focus-visible") && !view.pointed) return;
    if (state.at === null && Math.abs(MOVES[key]) > 1) return;
    move(MOVES[key]);
  } else if (Object.hasOwn(KEYS, key.toLowerCase())) KEYS[key.toLowerCase()]();
  else return;
  event.preventDefault();
}

byId("slider").max = Math.max(steps.length - 1, 0);
for (const i of flagged.slice(0, 300)) add(byId("ticks"), "i", { class: steps[i].flags[0][0] }).style.left = `${100 * i / Math.max(steps.length - 1, 1)}%`;
byId("slider").addEventListener("input", () => steps.length && go({ at: Number(byId("slider").value) }, state.at !== null));
byId("back").addEventListener("click", () => move(-1));
byId("next").addEventListener("click", () => move(1));
byId("to-overview").addEventListener("click", KEYS.o);
byId("to-messages").addEventListener("click", KEYS.m);
byId("search").addEventListener("input", search);
byId("viewport").addEventListener("pointerdown", () => { view.pointed = true; });
byId("viewport").addEventListener("blur", () => { view.pointed = false; });
document.addEventListener("keydown", onKey);
window.addEventListener("hashchange", readAddress);
let knownWidth = window.innerWidth;
window.addEventListener("resize", () => {
  if (knownWidth === (knownWidth = window.innerWidth)) return;
  view.zoom = null;
  show();
});
listenToGraph();
listenToList();
readAddress();
