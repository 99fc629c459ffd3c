// Lets the keyboard and a finger read what otherwise needs a hovering mouse.

// `readout` is spoken only for the chart that has the focus, as several may change at once.
function readByKeys(chart, readout, help, keys, onFocus) {
  Object.assign(chart, { tabIndex: 0, role: "application" });
  chart.setAttribute("aria-description", help);
  readout.ariaLive = "off";
  chart.onfocus = () => {
    readout.ariaLive = "polite";
    if (chart.matches(":focus-visible")) onFocus();
  };
  chart.onblur = () => { readout.ariaLive = "off"; };
  chart.onkeydown = (event) => {
    const act = keys[`${event.shiftKey ? "Shift" : ""}${event.key}`] ?? keys[event.key];
    if (!act || event.target !== chart || event.ctrlKey || event.altKey || event.metaKey) return;
    event.preventDefault();
    act();
  };
}

// Gives a frame the whole width, so that it and those it calls can be read. Once more undoes that.
function widen(flame, box) {
  flame.widened = box === flame.widened ? undefined : box;
  flame.style.setProperty("--from", flame.widened?.style.getPropertyValue("--left") ?? 0);
  flame.style.setProperty("--span", flame.widened?.style.getPropertyValue("--width") ?? 1);
}

// Paper cannot be unfolded.
const unfolded = [];
addEventListener("beforeprint", () => {
  unfolded.push(...document.querySelectorAll("details:not([open])"));
  for (const one of unfolded) one.open = true;
});
addEventListener("afterprint", () => {
  for (const one of unfolded.splice(0)) one.open = false;
});

// Histograms and flame graphs: each bar or box has its words in a title.
for (const chart of document.querySelectorAll(".readable")) {
  const items = [...chart.querySelectorAll("rect, span[title]")], readout = chart.querySelector("output");
  const itemOf = (target) => items.find((item) => item.contains(target));
  let at = 0;
  const read = (number) => {
    items[at].classList.remove("read");
    at = Math.min(Math.max(number, 0), items.length - 1);
    items[at].classList.add("read");
    readout.textContent = items[at].getAttribute("title") ?? items[at].textContent.trim();
  };
  if (!items.length) continue;
  const back = () => read(at - 1), on = () => read(at + 1);
  const keys = { ArrowLeft: back, ArrowUp: back, ArrowRight: on, ArrowDown: on, Home: () => read(0), End: () => read(Infinity) };
  if (chart.matches(".flame")) {
    keys.Enter = () => widen(chart, items[at]);
    chart.onclick = ({ target }) => widen(chart, itemOf(target));
  }
  readByKeys(chart, readout, "Arrow keys step through the values.", keys, () => read(at));
  chart.onpointerover = ({ target }) => itemOf(target) && read(items.indexOf(itemOf(target)));
}
