// Reload the page when its file changes. A file: page cannot fetch, so it loads itself in a hidden
// frame, where this script reports the file's version and stops the load.
"use strict";
{
  const { version, interval } = document.currentScript.dataset;
  if (window.name === "version-probe") {
    parent.postMessage({ version }, "*");
    window.stop();
  } else {
    let probe = null;
    let isDragging = false;
    addEventListener("pointerdown", () => (isDragging = true), true);
    for (const type of ["pointerup", "pointercancel", "blur"]) {
      addEventListener(type, () => (isDragging = false), true);
    }
    addEventListener("message", (event) => {
      const hasChanged = event.source === probe?.contentWindow && event.data.version !== version;
      if (hasChanged && !isDragging) location.reload();
    });
    setInterval(() => {
      if (document.hidden || document.readyState !== "complete") return;
      probe?.remove();
      const src = `${location.pathname}?${Date.now()}`;
      probe = Object.assign(document.createElement("iframe"), { name: "version-probe", src });
      probe.hidden = true;
      document.body.append(probe);
    }, 1000 * interval);
  }
}
