// Values under the pointer, and switches for the runs. The page is whole without either.
const SIDE = 1000; // of a drawing's square
const hint = document.getElementById("hint");
const names = [...document.querySelectorAll(".summary bdi")].map((name) => name.textContent);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children); // a string becomes text, never markup
  return made;
}

function least(items, measure) {
  return items.reduce((best, item) => (measure(item) < measure(best) ? item : best));
}

// Each curve's point at that step; on a chart without steps, the one nearest point.
function nearest(plot, event) {
  const box = plot.getBoundingClientRect();
  const isFree = plot.classList.contains("free");
  const distance = ([x, y]) =>
    Math.hypot(
      box.left + (x * box.width) / SIDE - event.clientX,
      isFree ? box.top + (y * box.height) / SIDE - event.clientY : 0,
    );
  const found = [...plot.querySelectorAll("g:not(.off)")].map((trace) => {
    trace.points ??= JSON.parse(trace.dataset.hints);
    return { trace, point: least(trace.points, distance) };
  });
  return isFree && found.length ? [least(found, ({ point }) => distance(point))] : found;
}

function clear() {
  hint.hidden = true;
  for (const marker of document.querySelectorAll(".marker")) marker.remove();
}

function show(plot, event) {
  clear();
  const cells = nearest(plot, event).flatMap(({ trace, point: [x, y, steps, value, remark] }) => {
    const marker = element("i", "marker");
    const swatch = element("i", "swatch");
    const colour = getComputedStyle(trace).getPropertyValue("--colour");
    for (const part of [marker, swatch]) part.style.setProperty("--colour", colour);
    marker.style.left = `${(100 * x) / SIDE}%`;
    marker.style.top = `${(100 * y) / SIDE}%`;
    plot.append(marker);
    const kind = trace.getAttribute("class");
    const name = names[trace.dataset.run];
    const label = names.length === 1 ? kind : kind === "training" ? name : `${name}, ${kind}`;
    return [
      element("span", "", swatch, label),
      element("b", "", value),
      element("span", "quiet", remark),
      element("span", "quiet", `${steps.includes("-") ? "steps" : "step"} ${steps}`),
    ];
  });
  if (!cells.length) return;
  hint.replaceChildren(element("div", "", ...cells));
  hint.hidden = false;
  // Clear of the curves: under the chart, or over it at the foot of the window.
  const box = plot.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = hint;
  const room = document.documentElement.clientWidth - width - 8;
  const below = box.bottom + 26;
  hint.style.left = `${Math.max(8, Math.min(event.clientX - width / 2, room))}px`;
  hint.style.top = `${below + height < innerHeight ? below : Math.max(8, box.top - height - 6)}px`;
}

for (const plot of document.querySelectorAll(".plot")) {
  plot.addEventListener("pointermove", (event) => show(plot, event));
  plot.addEventListener("pointerdown", (event) => show(plot, event));
  // A finger leaves as soon as it is lifted.
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || clear());
}
addEventListener("scroll", clear);
addEventListener("pointerdown", clear, { capture: true });

for (const button of document.querySelectorAll("nav button")) {
  button.addEventListener("click", () => {
    const wasShown = button.getAttribute("aria-pressed") === "true";
    button.setAttribute("aria-pressed", !wasShown);
    for (const part of document.querySelectorAll(`main [data-run="${button.dataset.run}"]`)) {
      part.classList.toggle("off", wasShown);
    }
  });
}
