// Starts the viewers. Under --watch it reloads the page when watch.py has written another, and keeps the reader's place.

const POLL_MS = 1500;
const QUIET_MS = 3000; // since the reader's last key or click

const sections = [...document.querySelectorAll("details")]; // the viewers have none yet

function keepCurrent({ version, versionUrl }) {
  let usedAt = -Infinity;
  window.onkeydown = window.onpointerdown = () => (usedAt = performance.now());
  setInterval(async () => {
    const latest = await contentOf(`${versionUrl}?${Date.now()}`, "page-version");
    const isInUse = performance.now() - usedAt < QUIET_MS || !getSelection().isCollapsed;
    // Once the file has gone, the watch has left its last page. A copy that was sent elsewhere looks for that only once.
    if (latest === version || isInUse || (latest === null && history.state?.version === version)) return;
    const anchor = document.querySelector(".viewer details[open]");
    const place = { top: anchor?.getBoundingClientRect().top, scrollY, open: sections.map((section) => section.open) };
    history.replaceState({ version, place }, "");
    location.reload();
  }, POLL_MS);
}

async function start() {
  const { place, version } = history.state ?? {};
  sections.forEach((section, at) => (section.open = Boolean(place?.open[at])));
  await new Address([...document.querySelectorAll(".viewer")]).open();
  if (place) {
    const anchor = place.top !== undefined && document.querySelector(".viewer details[open]");
    scrollTo(0, anchor ? scrollY + anchor.getBoundingClientRect().top - place.top : place.scrollY);
    history.replaceState({ version }, "");
  }
  if (document.body.dataset.version) keepCurrent(document.body.dataset);
}

history.scrollRestoration = location.hash.includes("run=") || history.state?.place ? "manual" : "auto";
start();
