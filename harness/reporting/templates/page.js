// Starts the page, and keeps a live one up to date.

const POLL_MILLISECONDS = 2000;
const shownParts = new Map();
let main;
let version = "";
let wake = () => {};

function showProblem(text) {
  Object.assign(document.getElementById("problem"), { textContent: text, hidden: !text });
}

async function loadPlotly() {
  const packed = new Blob([bytesOf(document.getElementById("plotly").textContent)]);
  const unpacked = packed.stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(unpacked).text();
  document.head.append(script);
}

// What the reader has done to a part outlives it: its plots, choices, scrolling and focus.
function replacePart(section, html) {
  const figures = [...section.querySelectorAll("figure[data-title]")];
  const scrolled = [...section.querySelectorAll(".table, .long")].map((each) => [each.scrollLeft, each.scrollTop]);
  const wasOpen = section.querySelector("details")?.open;
  const focused = section.contains(document.activeElement) && document.activeElement.value;
  section.innerHTML = html;
  for (const old of figures) {
    const figure = [...section.querySelectorAll("figure")].find((each) => each.dataset.title === old.dataset.title);
    if (!figure) {
      Plotly.purge(old.querySelector(".plot"));
      continue;
    }
    figure.querySelector(".plot").replaceWith(old.querySelector(".plot"));
    for (const select of figure.querySelectorAll("select")) {
      select.value = old.querySelector(`[name=${select.name}]`).value;
      if (select.selectedIndex < 0) select.selectedIndex = 0;
    }
  }
  section.querySelectorAll(".table, .long").forEach((each, at) => each.scrollTo(...(scrolled[at] ?? [0, 0])));
  if (wasOpen) section.querySelector("details")?.toggleAttribute("open", true);
  [...section.querySelectorAll("input")].find((each) => each.value === focused)?.focus({ preventScroll: true });
}

function showParts(parts) {
  const ids = parts.map(([id]) => id);
  for (const section of [...main.children].filter((each) => !ids.includes(each.id))) {
    section.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
    section.remove();
    shownParts.delete(section.id);
  }
  parts.forEach(([id, html], at) => {
    const section = document.getElementById(id) ?? Object.assign(document.createElement("section"), { id });
    if (main.children[at] !== section) main.insertBefore(section, main.children[at] ?? null);
    if (shownParts.get(id) !== html) replacePart(section, html);
    shownParts.set(id, html);
  });
}

async function refresh() {
  const asked = location.search;
  const query = new URLSearchParams(asked);
  query.set("version", version);
  const response = await fetch(`data?${query}`);
  if (!response.ok) throw new Error(await response.text());
  const update = await response.json();
  if (asked !== location.search) return refresh();
  showProblem("");
  showParts([["list", update.list], ...(update.parts ?? [...shownParts].filter(([id]) => id !== "list"))]);
  if (!update.parts) return;
  ({ version, data: environments } = update);
  await drawAll();
}

async function follow() {
  for (;;) {
    await new Promise((resolve) => setTimeout((wake = resolve), POLL_MILLISECONDS));
    if (document.hidden) continue;
    await refresh().catch((error) => showProblem(`This page is not being updated: ${error.message}`));
  }
}

function chooseRuns() {
  const chosen = [...main.querySelectorAll("[name=run]:checked")].map((box) => ["run", box.value]);
  history.replaceState(null, "", `?${new URLSearchParams(chosen.length ? chosen : [["run", ""]])}`);
  shownParts.delete("list");
  wake();
}

addEventListener("click", ({ target }) => {
  if (target.dataset?.save) save(target.closest("figure"), target.dataset.save);
});
addEventListener("change", ({ target }) => {
  target.name === "run" ? chooseRuns() : draw(target.closest("figure"));
});

(async () => {
  const query = new URLSearchParams(location.search);
  if (query.has("token")) {
    query.delete("token"); // A cookie stands for it now, and the address can be shown.
    history.replaceState(null, "", `?${query}`);
  }
  await Promise.all([loadPlotly(), new Promise((resolve) => addEventListener("DOMContentLoaded", resolve))]);
  main = document.querySelector("main");
  environments = JSON.parse(document.getElementById("data").textContent);
  await drawAll();
  document.body.dataset.ready = "";
  if ("live" in main.dataset) follow();
})().catch((error) => {
  showProblem(`The plots cannot be drawn: ${error.message}`);
  throw error;
});
