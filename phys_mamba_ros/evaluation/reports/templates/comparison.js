// Each before/after comparison: a divider that follows the pointer or the slider, and a view that fills the window.
for (const figure of document.querySelectorAll(".comparison")) {
  const pair = figure.querySelector(".pair");
  const slider = figure.querySelector("input");
  const button = figure.querySelector("button");

  const updateDivider = () => figure.style.setProperty("--at", `${slider.value}%`);
  const dragDivider = (event) => {
    if (!pair.hasPointerCapture(event.pointerId)) return;
    const bounds = pair.getBoundingClientRect();
    slider.value = (100 * (event.clientX - bounds.left)) / bounds.width;
    updateDivider();
  };
  const setEnlarged = (isEnlarged) => {
    const image = pair.querySelector("img");
    figure.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    figure.classList.toggle("enlarged", isEnlarged);
    button.textContent = isEnlarged ? "Close" : "Enlarge";
  };

  slider.addEventListener("input", updateDivider);
  pair.addEventListener("pointerdown", (event) => {
    pair.setPointerCapture(event.pointerId);
    dragDivider(event);
  });
  pair.addEventListener("pointermove", dragDivider);
  button.addEventListener("click", () => setEnlarged(!figure.classList.contains("enlarged")));
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") setEnlarged(false);
  });
}
