"use strict";

// The address holds the view, as in #words=gpt2&machine=..., #case=ID or #history. Each entry of
// the browser's history also keeps how far the lists were opened, the focus and the scroll.
const FIELDS = ["words", "outcome", "zero", "machine"];
const MOST_PRINTED_CHARTS = 40;
const filters = document.getElementById("filters");
const banner = document.getElementById("view");
const tagsOf = (element, name) => ({ element, tags: JSON.parse(element.dataset[name]) });
const rows = [...document.querySelectorAll("[data-row]")].map((row) => tagsOf(row, "row"));
const lists = [...document.querySelectorAll("[data-page]")].map((element) => ({
  page: Number(element.dataset.page),
  limit: 0,
  more: element.querySelector(".more"),
  none: element.querySelector(".none"),
  items: [...element.querySelectorAll("[data-tags]")].map((item) => tagsOf(item, "tags")),
}));
const controls = [...document.querySelectorAll("a, input, select, button")];
let view = new URLSearchParams();
let texts;

// All that the page says of one case, in any section.
function textOf(id, machine) {
  if (!texts) {
    texts = new Map();
    for (const { element, tags } of lists.flatMap((list) => list.items)) {
      if (tags.length > 1) continue;
      const key = String([tags[0][0], tags[0][2]]);
      const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
      let text = texts.get(key) ?? "";
      while (nodes.nextNode()) {
        const { parentElement, data } = nodes.currentNode;
        if (!parentElement.closest("script, svg, button")) text += ` ${data.toLowerCase()}`;
      }
      texts.set(key, text);
    }
  }
  return `${id.toLowerCase()} ${texts.get(String([id, machine])) ?? ""}`;
}

function matches([id, zero, machine, outcome]) {
  const is = (name, value) => !view.get(name) || view.get(name) === String(value);
  const words = (view.get("words") ?? "").toLowerCase().split(/\s+/);
  return (
    words.every((word) => !word || textOf(id, machine).includes(word)) &&
    is("case", id) &&
    is("zero", zero) &&
    is("machine", machine) &&
    is("outcome", outcome)
  );
}

function applyFilters() {
  const everything = new Set();
  const matching = new Set();
  for (const list of lists) {
    let count = 0;
    for (const { element, tags } of list.items) {
      element.hidden = !tags.some(matches) || ++count > list.limit;
      for (const tag of tags) {
        everything.add(String(tag));
        if (matches(tag)) matching.add(String(tag));
      }
    }
    list.none.hidden = count > 0;
    list.more.hidden = count <= list.limit;
    list.more.textContent = `Show more (${Math.min(count, list.limit)} of ${count} shown)`;
  }
  // One case is still shown beside the same work on other hardware.
  for (const { element, tags } of rows) element.hidden = !view.get("case") && !tags.some(matches);
  banner.hidden = ![...FIELDS, "case"].some((name) => view.get(name));
  banner.firstElementChild.textContent = view.get("case")
    ? `Showing only ${view.get("case")}.`
    : `${matching.size} of ${everything.size} cases match the filters.`;
}

function remember() {
  const limits = lists.map((list) => list.limit);
  const focus = controls.indexOf(document.activeElement);
  history.replaceState({ limits, focus, top: scrollY }, "");
}

function showAddress() {
  const text = location.hash.slice(1);
  view = new URLSearchParams(text && !text.includes("=") ? { at: text } : text);
  for (const name of FIELDS) filters.elements[name].value = view.get(name) ?? "";
  lists.forEach((list, index) => (list.limit = history.state?.limits[index] ?? list.page));
  applyFilters();
  const section = document.getElementById(view.get("at"));
  if (history.state) {
    controls[history.state.focus]?.focus({ preventScroll: true });
    scrollTo(0, history.state.top);
  } else if (section) {
    section.scrollIntoView();
    focusOn(section);
  } else {
    scrollTo(0, 0);
  }
}

function focusOn(element) {
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

function visit(address) {
  remember();
  history.pushState(null, "", address);
  showAddress();
}

function followLink(event) {
  const target = event.target.closest("a[href^='#']")?.getAttribute("href").slice(1);
  if (target === undefined || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (target && !target.includes("=")) {
    visit(`#${new URLSearchParams({ ...Object.fromEntries(view), at: target })}`);
  } else {
    visit(`#${target}`);
    focusOn(banner.hidden ? document.querySelector("h1") : banner);
  }
}

function followFilters(event) {
  const typedOn = event.target.name === "words" && view.get("words");
  const chosen = FIELDS.map((name) => [name, filters.elements[name].value]);
  view = new URLSearchParams(chosen.filter(([, value]) => value));
  if (!typedOn) remember();
  history[typedOn ? "replaceState" : "pushState"](null, "", `#${view}`);
  applyFilters();
}

function copyCommand({ target }) {
  if (!target.matches(".copy")) return;
  // navigator.clipboard is absent over plain HTTP, which is how many CI servers show a report.
  getSelection().selectAllChildren(target.previousElementSibling);
  target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (target.textContent = "Copy"), 2000);
}

function prepareToPrint() {
  const limits = lists.map((list) => list.limit);
  // Paper has no buttons, so it gets every failure and every row of the table.
  for (const list of lists) if (list.more.closest("#regressions, #changes")) list.limit = Infinity;
  applyFilters();
  const charts = [...document.querySelectorAll(".chart")].filter((chart) => chart.offsetParent);
  charts.filter((chart) => !chart.firstChild).slice(0, MOST_PRINTED_CHARTS).forEach(draw);
  for (const { firstChild } of charts) {
    // A chart keeps the screen's size, so it has to be able to shrink to the paper's.
    for (const svg of firstChild?.querySelectorAll("svg.main-svg") ?? []) {
      svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
    }
  }
  const restore = () => {
    lists.forEach((list, index) => (list.limit = limits[index]));
    applyFilters();
    for (const svg of document.querySelectorAll("svg.main-svg")) svg.removeAttribute("viewBox");
  };
  addEventListener("afterprint", restore, { once: true });
}

function draw(element) {
  observer.unobserve(element);
  if (!window.Plotly) {
    // The library is megabytes of script, so the text and tables don't wait for it.
    const { textContent } = document.getElementById("plotly");
    document.body.append(Object.assign(document.createElement("script"), { textContent }));
  }
  const { data, layout } = JSON.parse(element.nextElementSibling.textContent);
  const style = getComputedStyle(element);
  const axis = (own) => ({
    gridcolor: "#8884",
    zerolinecolor: "#8888",
    automargin: true,
    ticklabelstandoff: 4,
    ...own,
    title: { ...own.title, standoff: 8, font: { size: 11 } },
  });
  const shared = {
    margin: { l: 52, r: 12, t: 24, b: 44 },
    font: { family: style.fontFamily, size: 11, color: style.color },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    showlegend: data.length > 1,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: axis({ showgrid: false, ...layout.xaxis }),
    yaxis: axis(layout.yaxis),
  };
  const options = { displayModeBar: false, responsive: true };
  Plotly.newPlot(element, data, { ...layout, ...shared, dragmode: false }, options);
}

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      draw(target);
    }
  },
  { rootMargin: "200px" },
);

for (const list of lists) {
  list.more.addEventListener("click", () => {
    const before = list.items.filter(({ element }) => !element.hidden).length;
    list.limit += Math.max(list.limit, list.page);
    applyFilters();
    focusOn(list.items.filter(({ element }) => !element.hidden)[before].element);
    remember();
  });
}
history.scrollRestoration = "manual";
addEventListener("popstate", showAddress);
addEventListener("scrollend", remember);
addEventListener("beforeprint", prepareToPrint);
document.addEventListener("click", followLink);
document.addEventListener("click", copyCommand);
filters.addEventListener("input", followFilters);
filters.addEventListener("submit", (event) => event.preventDefault());
showAddress();
document.querySelectorAll(".chart").forEach((element) => observer.observe(element));
