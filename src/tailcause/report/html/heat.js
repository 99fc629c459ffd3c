// The rank-by-step heat map. One colour's strength carries the value, so it survives greyscale.

function drawHeat({ ranks, steps, late_ms, top_ms, knee_ms, stragglers }) {
  const canvas = document.getElementById("heat"), ctx = canvas.getContext("2d");
  const left = 80, top = 6, width = canvas.clientWidth - left - 8;
  const rowPx = Math.min(22, Math.max(3, Math.floor(384 / ranks.length))), height = rowPx * ranks.length;
  const x = (column) => left + Math.round((column * width) / steps.length);
  const y = (row) => top + row * rowPx;
  const whole = Math.log1p(top_ms / knee_ms);
  const span = ([first, last]) => (first === last ? `${first}` : `${first} to ${last}`);
  const write = (text, atX, atY, align, ink = "soft") => {
    Object.assign(ctx, { fillStyle: colour(ink), textAlign: align, globalAlpha: 1 });
    ctx.fillText(text, atX, atY);
  };
  canvas.style.height = `${height + 70}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  ctx.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(ctx, { font: FONT, textBaseline: "middle", strokeStyle: colour("rule") });

  const tile = Object.assign(document.createElement("canvas"), { width: 5, height: 5 });
  const pen = Object.assign(tile.getContext("2d"), { fillStyle: colour("soft") });
  for (let at = 0; at < 5; at++) pen.fillRect(at, at, 1, 1);
  const hatch = ctx.createPattern(tile, "repeat"), solid = colour("line");
  late_ms.forEach((cells, row) => cells.forEach((value, column) => {
    ctx.fillStyle = value === null ? hatch : solid;
    ctx.globalAlpha = value === null ? 1 : Math.min(Math.log1p(value / knee_ms) / whole, 1);
    ctx.fillRect(x(column), y(row), Math.max(x(column + 1) - x(column), 1), rowPx);
  }));
  ctx.globalAlpha = 1;
  ctx.strokeRect(left - 0.5, top - 0.5, width + 1, height + 1);

  const taken = [];
  const label = (text, row, ink) => {
    if (taken.some((other) => Math.abs(other - row) * rowPx < 14)) return;
    taken.push(row);
    write(text, left - 4, y(row + 0.5), "right", ink);
  };
  for (const [rank, row] of stragglers) label(`rank ${rank} ▸`, row, "mark");
  const every = 2 ** Math.ceil(Math.log2(Math.max(20 / rowPx, 1)));
  for (let row = 0; row < ranks.length; row += every) label(`rank ${ranks[row][0]}`, row, "soft");
  const stride = Math.ceil(steps.length / Math.max(Math.floor(width / 110), 1));
  for (let column = 0; column < steps.length && x(column) < left + width - 60; column += stride) {
    write(`step ${steps[column][0]}`, x(column), y(ranks.length) + 12, "left");
  }

  const keyPx = Math.min(240, width), keyY = y(ranks.length) + 30;
  ctx.fillStyle = solid;
  for (let at = 0; at < keyPx; at++) {
    ctx.globalAlpha = at / keyPx;
    ctx.fillRect(left + at, keyY, 1, 10);
  }
  write("late by", left - 6, keyY + 5, "right");
  for (const [share, align] of [[0, "left"], [0.5, "center"], [1, "right"]]) {
    const text = `${share === 1 ? "≥ " : ""}${brief(knee_ms * Math.expm1(share * whole))} ms`;
    write(text, left + share * keyPx, keyY + 21, align);
  }

  const readout = document.getElementById("heat-value"), box = document.getElementById("heat-cell");
  let row = 0, column = 0;
  const read = (toRow, toColumn) => {
    const value = late_ms[toRow]?.[toColumn];
    if (value === undefined) return;
    [row, column] = [toRow, toColumn];
    Object.assign(box.style, {
      left: `${x(column)}px`, top: `${y(row)}px`, width: `${x(column + 1) - x(column)}px`, height: `${rowPx}px`,
    });
    box.hidden = false;
    readout.textContent =
      `Rank ${span(ranks[row])}, step ${span(steps[column])}: ${value === null ? "not seen" : `${brief(value)} ms late`}`;
  };
  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) =>
    read(Math.floor((offsetY - top) / rowPx), Math.floor(((offsetX - left) / width) * steps.length));
  const toLatest = () => {
    const most = late_ms.map((cells) => Math.max(...cells)), at = most.indexOf(Math.max(...most));
    read(at, Math.max(late_ms[at].indexOf(most[at]), 0));
  };
  readByKeys(canvas, readout, "The arrow keys move from cell to cell.", {
    ArrowLeft: () => read(row, column - 1), ArrowRight: () => read(row, column + 1),
    ArrowUp: () => read(row - 1, column), ArrowDown: () => read(row + 1, column),
    Home: () => read(row, 0), End: () => read(row, steps.length - 1),
  }, toLatest);
}
