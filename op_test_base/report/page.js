"use strict";
// The page is whole without this. It adds the copy buttons, and filters that are kept in the address.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

for (const button of all(".copyable button")) {
  button.hidden = false;
  button.onclick = async () => {
    const text = button.previousElementSibling;
    getSelection().selectAllChildren(text);
    const copying = navigator.clipboard?.writeText(text.textContent) ?? Promise.reject();
    button.textContent = await copying.then(() => "Copied", () => "Selected");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

const form = document.getElementById("filters");
const rows = all("#matrix tbody tr");
const columns = all("#matrix th[data-dtype]").map((heading) => heading.dataset.dtype);
const FIRST_DTYPE = 2;

function show({ q = "", standing = "", dtype = "", order = "" }) {
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (node) => words.every((word) => node.textContent.toLowerCase().includes(word));
  const column = columns.includes(dtype) ? FIRST_DTYPE + columns.indexOf(dtype) : 0;
  const shares = new Map();
  // A word that is in no kernel's name may be in a test's, and then finds that test's kernels.
  const classes = all("#classes tr");
  for (const row of classes) row.hidden = !matches(row);
  const byTest = words.length > 0 && !rows.some((row) => matches(row.cells[0]));
  const tested = new Set(classes.flatMap((row) => (byTest && !row.hidden ? row.dataset.kernels.split(" ") : [])));
  if (byTest) document.querySelector("#tests details").open = true;
  for (const row of rows) {
    // With a dtype chosen, the standing and the numbers are those of that dtype.
    const { title } = row.cells[column];
    const near = row.cells[column || 1].dataset.near ?? "";
    const [error, allowed] = near.split(" of ");
    row.cells[1].textContent = near;
    const isFound = matches(row.cells[0]) || tested.has(row.cells[0].textContent);
    row.hidden = !title || !isFound || (standing !== "" && title !== standing);
    shares.set(row, near ? error / allowed : -1);
  }
  const place = (position) => `#matrix tr > :nth-child(${FIRST_DTYPE + position + 1})`;
  const others = columns.flatMap((name, position) => (column && name !== dtype ? [place(position)] : []));
  hiding.textContent = others.length ? `${others.join()} { display: none }` : "";
  const sorted = order ? [...rows].sort((a, b) => shares.get(b) - shares.get(a)) : rows;
  document.querySelector("#matrix tbody").append(...sorted);
  form.querySelector("output").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

const chosen = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));

function followAddress() {
  const isFilter = location.hash.includes("=");
  if (!isFilter && Object.keys(chosen()).length === 0) return;
  const wanted = new URLSearchParams(isFilter ? location.hash.slice(1) : "");
  for (const field of all("[name]", form)) field.value = wanted.get(field.name) ?? "";
  show(chosen());
  if (!isFilter) return document.querySelector(":target")?.scrollIntoView();
  form.scrollIntoView();
  form.querySelector("select").focus({ preventScroll: true });
}

const hiding = document.head.appendChild(document.createElement("style"));
if (form) {
  form.hidden = false;
  form.onsubmit = (event) => event.preventDefault();
  // Back undoes a choice, or all that was typed at one go.
  let isTyping = false;
  form.oninput = ({ target }) => {
    const address = `#${new URLSearchParams(chosen()).toString() || "support"}`;
    history[isTyping && target.name === "q" ? "replaceState" : "pushState"](null, "", address);
    isTyping = target.name === "q";
    show(chosen());
  };
  addEventListener("hashchange", () => {
    isTyping = false;
    followAddress();
  });
  followAddress();
}

// What is printed gets signed, so no closed list may leave a limit out of it.
let closed = [];
addEventListener("beforeprint", () => {
  closed = all("details:not([open])");
  for (const details of closed) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of closed) details.open = false;
});
