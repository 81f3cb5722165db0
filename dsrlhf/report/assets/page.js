// Starts the viewers. Under --watch it reloads the page when watch.py has written another, and keeps the reader's place.

const POLL_MS = 1500;
const QUIET_MS = 3000; // since the reader's last key or click

const sections = [...document.querySelectorAll("details")]; // the viewers have none yet

const nameOf = (section) => `${section.closest("[data-run]")?.dataset.run} ${section.className}`;

function keepCurrent({ version, versionUrl }, viewers) {
  let usedAt = -Infinity;
  window.onkeydown = window.onpointerdown = () => (usedAt = performance.now());
  setInterval(async () => {
    const latest = await contentOf(`${versionUrl}?${Date.now()}`, "page-version");
    const isInUse = performance.now() - usedAt < QUIET_MS || !getSelection().isCollapsed;
    // Once the file has gone, the watch has left its last page. A copy that was sent elsewhere looks for that only once.
    if (latest === version || isInUse || (latest === null && history.state?.version === version)) return;
    const anchor = document.querySelector(".viewer details[open]");
    const open = sections.filter((section) => section.open).map(nameOf);
    const states = viewers.filter((viewer) => viewer.rows).map((viewer) => [viewer.manifest.run, viewer.state]);
    const place = { top: anchor?.getBoundingClientRect().top, scrollY, open, states };
    history.replaceState({ version, place }, "");
    location.reload();
  }, POLL_MS);
}

async function start() {
  const { place, version } = history.state ?? {};
  for (const section of sections) section.open ||= Boolean(place?.open.includes(nameOf(section)));
  const address = new Address([...document.querySelectorAll(".viewer")]);
  await address.open(new Map(place?.states));
  if (place) {
    const anchor = place.top !== undefined && document.querySelector(".viewer details[open]");
    scrollTo(0, anchor ? scrollY + anchor.getBoundingClientRect().top - place.top : place.scrollY);
    history.replaceState({ version }, "");
  }
  if (document.body.dataset.version) keepCurrent(document.body.dataset, address.viewers);
}

history.scrollRestoration = location.hash.includes("run=") || history.state?.place ? "manual" : "auto";
start();
