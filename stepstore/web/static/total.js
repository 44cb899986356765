// Fetches the total of a filtered list after the list is shown, since that can take a while.
"use strict";

(async () => {
  const link = document.getElementById("total");
  if (!link) return;
  link.textContent = "Adding them up…";
  const response = await fetch(link.href).catch(() => null);
  if (!response?.ok) return void (link.textContent = "The total could not be read");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  link.replaceWith(page.getElementById("total"));
})();
