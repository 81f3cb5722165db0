// The address holds the state of the viewer that the reader used last, so that reload, Back and a sent link all work.

class Address {
  constructor(roots) {
    this.viewers = roots.map((root) => new Viewer(root, (viewer, typedInto) => this.record(viewer, typedInto)));
    this.current = null;
    this.typedInto = undefined;
  }

  // `states` are by run, for the viewers that the address does not name.
  async open(states) {
    const [named, state] = this.read();
    const openOne = async (viewer) => {
      await viewer.open();
      await (viewer === named ? this.goTo(viewer, state) : viewer.show(states.get(viewer.manifest.run) ?? {}));
    };
    // The named one comes last, as those above it move it when they fill.
    const others = this.viewers.filter((viewer) => viewer !== named);
    await Promise.all(others.map((viewer) => viewer.whileBusy(() => openOne(viewer))));
    await named?.whileBusy(() => openOne(named));
    if (!named && location.hash.includes("run=")) {
      document.querySelector("header").after(element("div", "verdict", "The run that this address names is not here."));
    }
    window.onpopstate = () => this.restore();
  }

  read() {
    const { run, ...state } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    return [this.viewers.find((viewer) => viewer.manifest.run === run), state];
  }

  // A word that is typed makes one entry in the history.
  record(viewer, typedInto) {
    const hash = `#${new URLSearchParams({ run: viewer.manifest.run, ...viewer.state })}`;
    const goesOnTyping = typedInto && typedInto === this.typedInto && viewer === this.current;
    if (hash !== location.hash) history[goesOnTyping ? "replaceState" : "pushState"](history.state, "", hash);
    [this.current, this.typedInto] = [viewer, typedInto];
  }

  restore() {
    const [named, state] = this.read();
    const left = this.current;
    [this.current, this.typedInto] = [null, undefined];
    if (left && left !== named) left.whileBusy(() => left.show({}));
    if (named?.rows) named.whileBusy(() => this.goTo(named, state));
  }

  async goTo(viewer, state) {
    this.current = viewer;
    try {
      await viewer.show(state);
    } finally {
      if (viewer.opened === null) viewer.root.scrollIntoView();
    }
  }
}
