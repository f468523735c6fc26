"use strict";
// Everything from the results reaches the page as a text node, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const STATUSES = [...data.statuses, "untested"]; // worst first
const WRONG = ["crash", "timeout", "fail"];
const PAGE = 100;
const byId = (id) => document.getElementById(id);
const rank = (status) => STATUSES.indexOf(status);
const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
const figure = (number) => String(Number(Number(number).toPrecision(3)));

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
const mark = (status) => element("span", { className: `mark ${status}`, title: status });
const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

// kernel name: its cells by dtype, its worst status, and its passing test nearest to the limit
const kernels = new Map();
function cell(name, dtype) {
  if (!kernels.has(name)) kernels.set(name, { name, cells: new Map(), status: "untested", nearest: null });
  const { cells } = kernels.get(name);
  if (!cells.has(dtype)) cells.set(dtype, { status: "untested", counts: {} });
  return cells.get(dtype);
}
for (const [name, dtypes] of Object.entries(data.offered)) dtypes.forEach((dtype) => cell(name, dtype));
// Only what sorting and filtering need; `whole` adds the rest when a test is shown.
const results = data.rows.map(([id, units, seconds, number]) => {
  const rest = data.shared[number];
  const { status, plain, allowed_units: allowed } = rest;
  const judged = plain ? [] : (rest.blamed ?? rest.kernels);
  const share = status === "pass" && allowed ? (units ?? 0) / allowed : -1;
  return { id, units, seconds, rest, status, plain, judged, share, column: rest.dtype ?? "other", rank: rank(status) };
});
const whole = (test) => ({ ...test.rest, ...test });
for (const test of results) {
  for (const name of test.judged) {
    const place = cell(name, test.column);
    const kernel = kernels.get(name);
    place.counts[test.status] = (place.counts[test.status] ?? 0) + 1;
    if (test.rank < rank(place.status)) place.status = test.status;
    if (test.rank < rank(kernel.status)) kernel.status = test.status;
    if (test.share > (kernel.nearest?.share ?? -1)) kernel.nearest = test;
  }
}
const seen = new Set([...kernels.values()].flatMap((kernel) => [...kernel.cells.keys()]));
const dtypes = [...new Set([...data.dtypes, ...seen])].filter((dtype) => seen.has(dtype));

function errorMap(grid) {
  const [height, width] = [grid.length, grid[0].length];
  const canvas = element("canvas", { width, height, role: "img", ariaLabel: "where the wrong elements lie" });
  const scale = Math.min(24, 384 / width, 160 / height);
  Object.assign(canvas.style, { width: `${width * scale}px`, height: `${Math.max(16, height * scale)}px` });
  const context = canvas.getContext("2d");
  grid.forEach((shares, y) =>
    shares.forEach((share, x) => {
      // Even one wrong element in a large cell must be seen.
      context.fillStyle = share ? `hsl(0 75% ${68 - 36 * share}%)` : "#eef1f4";
      context.fillRect(x, y, 1, 1);
    }),
  );
  const caption = "Where the errors lie: last axis across, the others down. Darker is more wrong elements.";
  return element("figure", {}, canvas, element("figcaption", {}, caption));
}

function mismatchView({ sample, mode, tensor, shape = [], wrong, worst = [], error_map: grid }) {
  const size = shape.reduce((product, length) => product * length, 1);
  const columns = ["index", "got", "expected", "allowed"];
  const text = (value) => (Array.isArray(value) ? `[${value.join(", ")}]` : String(value ?? ""));
  const rows = worst.map((item) => row("td", columns.map((name) => text(item[name]))));
  const parts = rows.length ? [element("table", {}, row("th", columns), ...rows)] : [];
  if (grid?.[0]?.length) parts.push(errorMap(grid));
  const count = wrong ? `: ${wrong} of ${size} elements wrong` : "";
  return [
    element("p", {}, element("code", {}, sample)),
    element("p", {}, `${tensor} ${text(shape)} in ${mode}${count}`),
    element("div", { className: "mismatch" }, ...parts),
  ];
}

function detailView(test) {
  const facts = {
    kernels: test.kernels.join(", "),
    "at fault": test.blamed?.join(", "),
    dtype: test.dtype,
    "error in units": test.units == null ? null : `${figure(test.units)} of ${figure(test.allowed_units ?? 0)} allowed`,
    samples: test.samples,
    modes: test.modes?.join(", "),
    "helpers on the CPU": test.fallbacks?.join(", "),
    machine: test.machine,
    card: test.card,
    signal: test.signal,
    seconds: test.seconds,
  };
  const stated = Object.entries(facts).filter(([, value]) => value != null && value !== "");
  const parts = [element("p", {}, element("small", {}, stated.map((fact) => fact.join(": ")).join(" \u00b7 ")))];
  if (test.known) parts.push(element("p", {}, `Listed as a known failure: ${test.known}`));
  for (const text of test.relaxed ?? []) parts.push(element("p", { className: "notice" }, `Relaxed: ${text}`));
  if (test.mismatch) parts.push(...mismatchView(test.mismatch));
  if (test.message) parts.push(element("pre", {}, test.message));
  if (test.output) parts.push(element("p", {}, "Last output:"), element("pre", {}, test.output));
  if (test.rerun && !test.message.includes("npu-qualify run")) parts.push(element("pre", {}, test.rerun));
  return element("div", {}, ...parts);
}

function testView(test, open) {
  const note = test.message.split("\n", 1)[0].slice(0, 200) || (test.units ? `${figure(test.units)} units` : "");
  const summary = element("summary", {}, mark(test.status), element("code", {}, test.id), element("small", {}, note));
  const details = element("details", { className: "test", open }, summary);
  const fill = () => details.children.length === 1 && details.append(detailView(test));
  details.ontoggle = fill;
  if (open) fill();
  return details;
}

function showTests(section, tests) {
  const [list, more] = [section.querySelector(":scope > div"), section.querySelector(":scope > button")];
  section.querySelector("small").textContent = `${tests.length} shown`;
  list.replaceChildren();
  more.onclick = () => {
    const start = list.children.length;
    const opened = (test, index) => start + index < 3 && WRONG.includes(test.status);
    list.append(...tests.slice(start, start + PAGE).map((test, index) => testView(whole(test), opened(test, index))));
    more.hidden = list.children.length >= tests.length;
  };
  more.onclick();
}

let chosen = null; // the matrix cell whose tests are listed

function kernelRow(kernel, columns) {
  const cells = columns.map((dtype) => {
    const place = kernel.cells.get(dtype);
    if (!place) return element("td", {});
    const counts = Object.entries(place.counts).map(([status, count]) => `${count} ${status}`);
    const title = `${kernel.name} ${dtype}: ${counts.join(", ") || "untested"}`;
    const onclick = () => {
      chosen = { name: kernel.name, dtype };
      showAllTests();
      byId("kernel-tests").scrollIntoView({ block: "nearest" });
    };
    return element("td", {}, element("button", { className: `mark ${place.status}`, title, ariaLabel: title, onclick }));
  });
  const near = kernel.nearest && whole(kernel.nearest);
  const error = near
    ? [
        element("meter", { value: near.share, low: 0.5, high: 0.8, optimum: 0 }),
        `${figure(near.units ?? 0)} / ${figure(near.allowed_units)}${near.relaxed ? " relaxed" : ""}`,
      ]
    : [];
  return element("tr", {}, element("th", {}, kernel.name), ...cells, element("td", { title: near?.id ?? "" }, ...error));
}

// Rows are built as they scroll into view: a thousand at once would make every keystroke slow.
function showMatrix(shown, columns) {
  const [body, frame] = [element("tbody", {}), byId("matrix").parentElement];
  const grow = (count) => {
    const start = body.children.length;
    body.append(...shown.slice(start, start + count).map((kernel) => kernelRow(kernel, columns)));
  };
  grow(PAGE);
  const head = element("thead", {}, row("th", ["kernel", ...columns, "nearest miss, in units"]));
  byId("matrix").replaceChildren(head, body);
  frame.scrollTop = 0;
  frame.onscroll = () => frame.scrollTop + 3 * frame.clientHeight > frame.scrollHeight && grow(PAGE);
  window.onbeforeprint = () => grow(shown.length);
}

function filters() {
  const [status, dtype, order] = ["status", "dtype", "order"].map((id) => byId(id).value);
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  return {
    dtype,
    order,
    hasStatus: (found) => !status || found === status || (status === "wrong" && WRONG.includes(found)),
    hasWords: (...texts) => {
      const text = words.length ? texts.join(" ").toLowerCase() : "";
      return words.every((word) => text.includes(word));
    },
  };
}

function showAllTests() {
  const { dtype, order, hasStatus, hasWords } = filters();
  const tests = results.filter((test) =>
    chosen
      ? test.column === chosen.dtype && test.judged.includes(chosen.name)
      : hasStatus(test.status) && (!dtype || test.column === dtype) && hasWords(test.id, test.rest.kernels, test.rest.message),
  );
  const first = { status: (a, b) => a.rank - b.rank, error: (a, b) => b.share - a.share, name: () => 0 }[order];
  tests.sort(first); // stable, and they come in order of id
  showTests(byId("kernel-tests"), tests.filter((test) => !test.plain));
  showTests(byId("plain-tests"), tests.filter((test) => test.plain));
  byId("chosen").hidden = !chosen;
  byId("chosen").textContent = chosen ? `${chosen.name} ${chosen.dtype} \u00d7` : "";
  return tests;
}

function showEverything() {
  chosen = null;
  const listed = new Set();
  for (const test of showAllTests()) for (const name of test.judged) listed.add(name);
  const { dtype, order, hasStatus, hasWords } = filters();
  const columns = dtype ? [dtype] : dtypes;
  const untested = (kernel) => columns.some((column) => kernel.cells.get(column)?.status === "untested");
  const shown = [...kernels.values()].filter(
    (kernel) => listed.has(kernel.name) || (hasStatus("untested") && untested(kernel) && hasWords(kernel.name)),
  );
  const share = (kernel) => kernel.nearest?.share ?? -1;
  const first = { status: (a, b) => rank(a.status) - rank(b.status), error: (a, b) => share(b) - share(a), name: () => 0 };
  shown.sort((a, b) => first[order](a, b) || compare(a.name, b.name));
  showMatrix(shown, columns);
  const idle = shown.filter((kernel) => kernel.status === "untested").length;
  byId("kernel-count").textContent = `${shown.length} of ${kernels.size} shown, ${idle} of them untested`;
}

byId("status").append(...STATUSES.map((status) => new Option(status)));
byId("dtype").append(...dtypes.map((dtype) => new Option(dtype)));
byId("legend").append(...STATUSES.flatMap((status) => [mark(status), status]), " \u00b7 blank: not registered, not tested");
byId("plain-tests").hidden = !results.some((test) => test.plain);
for (const id of ["status", "dtype", "order"]) byId(id).onchange = showEverything;
let typing;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(showEverything, 150);
};
byId("chosen").onclick = showEverything;
showEverything();
