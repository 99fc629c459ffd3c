// What a mouse, a finger and the keyboard do on a chart over time.

const DRAG_PX = 5, NEAR_PX = 5, SECOND_CLICK_MS = 350, SECOND_CLICK_PX = 24, PAN_SHARE = 0.25;
const KEYS_HELP = "Left and right arrows read values, up goes to the highest, Enter opens an incident, " +
  "plus and minus zoom, Shift with an arrow pans, and 0 resets.";

// The shortest incident there, as a long one can also be reached beside it.
function markAt(plot, marks, left) {
  const within = (px) => marks.filter(({ at, number }) =>
    number && left >= plot.valToPos(at[0], "x") - px && left <= plot.valToPos(at[1], "x") + px);
  const widthPx = ({ at }) => plot.valToPos(at[1], "x") - plot.valToPos(at[0], "x");
  const thin = within(NEAR_PX).filter((mark) => widthPx(mark) < 2 * NEAR_PX);
  const found = [within(0).filter((mark) => thin.includes(mark)), thin, within(0), within(NEAR_PX)]
    .find((some) => some.length) ?? [];
  // Marks come worst first, and one of about the same length does not displace a worse one.
  return found.reduce((best, mark) => (widthPx(mark) < 0.9 * widthPx(best) ? mark : best), found[0]);
}

function followPointer(stack, plot, figure, marks) {
  const leftOf = (event) => event.clientX - plot.over.getBoundingClientRect().left;
  const inside = (left) => Math.min(Math.max(left, 0), plot.over.clientWidth);
  const select = (from, to) => plot.setSelect(
    { left: Math.min(from, to), width: Math.abs(to - from), top: 0, height: plot.over.clientHeight }, false);
  let press, click;

  figure.onpointerdown = (event) => {
    const isLink = event.target.closest("a");
    if (event.button || !event.isPrimary || !(isLink || plot.root.contains(event.target))) return;
    const left = leftOf(event), isOnAxis = event.clientY > plot.over.getBoundingClientRect().bottom;
    const isSecond = click && event.timeStamp - click.ms < SECOND_CLICK_MS && Math.abs(left - click.left) < SECOND_CLICK_PX;
    clearTimeout(stack.opening);
    press = { left, isSecond, link: isLink, view: stack.view, pans: event.shiftKey || isOnAxis };
    figure.setPointerCapture(event.pointerId);
    stack.point(plot.posToVal(inside(left), "x"));
  };
  figure.onpointermove = (event) => {
    const left = leftOf(event);
    if (press && (press.hasMoved ||= Math.abs(left - press.left) > DRAG_PX)) {
      if (press.pans) stack.pan((press.left - left) / plot.over.clientWidth, press.view);
      else select(inside(press.left), inside(left));
    }
    stack.point(left === inside(left) ? plot.posToVal(left, "x") : null);
  };
  figure.onpointerup = (event) => {
    if (!press) return;
    const { left, hasMoved, pans, isSecond, link } = press;
    const edges = [left, leftOf(event)].map((at) => plot.posToVal(inside(at), "x"));
    figure.onpointercancel();
    if (hasMoved) return pans || stack.zoom(edges.sort((a, b) => a - b));
    if (isSecond) return stack.zoom(stack.home);
    click = { left, ms: event.timeStamp };
    // Opening scrolls the chart away, so it waits to see whether a second click follows.
    const number = link ? +link.textContent : markAt(plot, marks, left)?.number;
    if (number && stack.onPick) stack.opening = setTimeout(() => stack.onPick(number), SECOND_CLICK_MS);
  };
  figure.onpointercancel = () => {
    press = click = null;
    select(0, 0);
  };
  // A finger leaves as soon as it is lifted, and its reading is wanted then.
  figure.onpointerleave = (event) => event.pointerType === "mouse" && stack.point(null);
  figure.onclick = (event) => event.detail && event.preventDefault();
  figure.ondblclick = () => {
    clearTimeout(stack.opening);
    stack.zoom(stack.home);
  };
  figure.addEventListener("wheel", (event) => {
    const px = event.shiftKey ? event.deltaX || event.deltaY : Math.abs(event.deltaX) > Math.abs(event.deltaY) && event.deltaX;
    if (!px) return;
    event.preventDefault();
    stack.pan(px / plot.over.clientWidth);
  }, { passive: false });
}

function followKeys(stack, plot, figure, marks, values) {
  const middle = (bin) => (Math.max(stack.edges[bin], stack.view[0]) + Math.min(stack.edges[bin + 1], stack.view[1])) / 2;
  const known = () => stack.bins.filter((bin) => values[bin] !== null);
  const go = (bin) => bin === undefined || stack.point(middle(bin));
  const toHighest = () => go(known().sort((a, b) => values[b] - values[a])[0]);
  const now = () => stack.edges.findLastIndex((edge) => edge <= (stack.pointed ?? stack.view[0]));
  const keys = {
    ArrowLeft: () => go(known().findLast((bin) => bin < now())),
    ArrowRight: () => go(known().find((bin) => bin > now())),
    ArrowUp: toHighest,
    Home: () => go(known()[0]),
    End: () => go(known().at(-1)),
    ShiftArrowLeft: () => stack.pan(-PAN_SHARE),
    ShiftArrowRight: () => stack.pan(PAN_SHARE),
    "+": () => stack.scale(0.5, stack.pointed),
    "=": () => stack.scale(0.5, stack.pointed),
    "-": () => stack.scale(2, stack.pointed),
    0: () => stack.zoom(stack.home),
    Enter: () => {
      const mark = markAt(plot, marks, plot.cursor.left);
      if (mark) stack.onPick?.(mark.number);
    },
  };
  readByKeys(figure, figure.querySelector("output"), KEYS_HELP, keys, toHighest);
}
