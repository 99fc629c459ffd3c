// Ties the list of incidents, the overview and the evidence together.

const byId = (id) => document.getElementById(id);
const overview = byId("overview") && new Stack(byId("overview"), openIncident);
const evidence = byId("evidence") && new Stack(byId("evidence"));
const hostMenu = overview?.root.querySelector("select");
const links = [...document.querySelectorAll("nav a")];
let selected = 1, showsAll = false;

function drawOverview() {
  const at = hostMenu.selectedIndex, { edges, latencies, failures, memories } = DATA.jobs[at];
  const marks = DATA.marks.filter((mark) => mark.drawn === at);
  const titles = latencies.map((one) => one.title);
  const times = [edges[0], edges.at(-1), ...marks.flatMap((mark) => mark.at)];
  overview.clear(edges, [Math.min(...times), Math.max(...times)]);
  for (const one of latencies) {
    const own = marks.filter((mark) => mark.name === one.title || !titles.includes(mark.name));
    overview.envelope(one, own, { height: latencies.length > 2 ? 70 : 130, isLatency: true, mayBeLog: true });
  }
  for (const one of [...failures, ...memories]) overview.envelope(one, [], { height: 52 });
}

// An idle link's flat line would only push the evidence off the screen.
function moves({ low, high }, bins) {
  const seen = bins.filter((bin) => high[bin] !== null);
  return seen.some((bin) => high[bin] > 1.02 * low[seen[0]] || low[bin] < 0.98 * high[seen[0]]);
}

function drawEvidence() {
  const mark = DATA.marks[selected - 1], drawn = DATA.jobs[mark.drawn];
  const [note, more, zoom] = [".note", ".more", ".zoom"].map((name) => evidence.root.querySelector(name));
  more.hidden = zoom.hidden = !drawn;
  if (!drawn) {
    note.textContent = "No charts: this host was not recorded at the time of the incident.";
    return evidence.clear();
  }
  const [from, to] = mark.at, margin = Math.max((to - from) / 2, 1);
  evidence.clear(drawn.edges, [
    Math.min(Math.max(from - margin, drawn.edges[0]), from), Math.max(Math.min(to + margin, drawn.edges.at(-1)), to)]);
  const own = drawn.latencies.filter((one) => one.title === mark.name);
  for (const one of own.length ? own : drawn.latencies.slice(0, 1)) {
    evidence.envelope(one, [mark], { height: 90, isLatency: true });
  }
  for (const one of drawn.failures) {
    if (evidence.bins.some((bin) => one.high[bin])) evidence.envelope(one, [mark], { height: 52 });
  }
  for (const thread of drawn.threads) {
    if (mark.tids.includes(thread.tid)) evidence.states(thread, [mark]);
  }
  const related = drawn.signals.filter(
    (one) => one.causes.some((cause) => mark.causes.includes(cause)) && moves(one, evidence.bins));
  const others = drawn.signals.filter((one) => !related.includes(one));
  for (const one of showsAll ? [...related, ...others] : related) evidence.envelope(one, [mark], { height: 52 });
  more.hidden = !others.length;
  more.textContent = showsAll ? "Hide the other signals" : `Show the other signals (${others.length})`;
  note.textContent = `Incident ${selected} is shaded.` + (
    drawn.is_cut ? " Some of this host's charts were left out to keep the file small; diagnose that host alone to see them all."
      : drawn.signals.length ? "" : " No host or GPU signals were recorded.");
}

function select(number) {
  selected = number;
  links.forEach((link, at) => {
    byId(`incident-${at + 1}`).classList.toggle("closed", at + 1 !== number);
    link.ariaCurrent = at + 1 === number ? "true" : null;
  });
  const link = links[number - 1], list = link.parentNode, offset = link.offsetTop - list.scrollTop;
  if (offset < 0 || offset > list.clientHeight - link.offsetHeight) list.scrollTop = link.offsetTop;
  byId(`incident-${number}`).after(evidence.root);
  drawEvidence();
  const { drawn } = DATA.marks[number - 1];
  if (drawn !== null && drawn !== hostMenu.selectedIndex) {
    hostMenu.selectedIndex = drawn;
    drawOverview();
  }
}

function keepingView(stack, draw) {
  const { view } = stack;
  draw();
  if (view && stack.edges) stack.zoom(view);
}

function redraw() {
  if (DATA.heat) drawHeat(DATA.heat);
  if (overview) keepingView(overview, drawOverview);
  if (evidence) keepingView(evidence, drawEvidence);
}

// The address names the open incident, so that a reload or a copied link opens the same one.
function openIncident(number) {
  if (location.hash !== `#incident-${number}`) history.pushState(null, "", `#incident-${number}`);
  followAddress();
}

function followAddress() {
  const number = links.findIndex((link) => link.hash === location.hash) + 1;
  if (number) {
    select(number);
    byId("incidents").scrollIntoView();
  }
  const folded = byId(location.hash.slice(1))?.closest("details:not([open])");
  if (folded) {
    folded.open = true;
    folded.scrollIntoView();
  }
}

// A canvas keeps the colours and the width that it was drawn with.
function setPrinting(isPrinting) {
  document.documentElement.classList.toggle("printing", isPrinting);
  redraw();
}

for (const link of document.querySelectorAll(".histogram a")) {
  link.onclick = () => { byId(link.href.baseVal.slice(1)).parentNode.open = true; };
}
document.body.classList.add("scripted");
DATA.jobs.forEach(({ host }, at) => {
  const isShared = DATA.jobs.filter((other) => other.host === host).length > 1;
  element(hostMenu, "option", `${host || "log"}${isShared ? ` (${at + 1})` : ""}`);
});
if (overview) hostMenu.onchange = drawOverview;
redraw();
if (evidence) {
  links.forEach((link, at) => (link.onclick = (event) => {
    event.preventDefault();
    history.replaceState(null, "", link.hash);
    select(at + 1);
    byId(`incident-${at + 1}`).firstElementChild.scrollIntoView({ block: "nearest" });
  }));
  evidence.root.querySelector(".more").onclick = () => {
    showsAll = !showsAll;
    keepingView(evidence, drawEvidence);
  };
  select(1);
}
followAddress();
addEventListener("hashchange", followAddress);
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (drawnWidth !== document.body.clientWidth) redraw();
  drawnWidth = document.body.clientWidth;
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
