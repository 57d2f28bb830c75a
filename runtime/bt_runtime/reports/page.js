// Filters the report's cards.
"use strict";
const filters = document.getElementById("filters");
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", () => {
  const words = document.getElementById("search").value.toLowerCase().split(/\s+/);
  const rank = document.getElementById("rank").value;
  for (const card of document.querySelectorAll("article")) {
    const text = card.textContent.toLowerCase();
    card.hidden = (rank !== "" && card.dataset.rank !== rank) || !words.every((word) => text.includes(word));
  }
});
