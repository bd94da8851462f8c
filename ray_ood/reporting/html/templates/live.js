// Replaces the parts of the page that have changed, and leaves each fold as the reader set it.
const sources = {}, folds = new Map();
let tag = "";
for (const part of document.querySelectorAll("main > div")) sources[part.id] = part.innerHTML;
document.addEventListener("click", event => {
  const fold = event.target.closest("summary")?.parentElement;
  if (fold) folds.set(fold.dataset.study, !fold.open);
});

async function renew() {
  const response = await fetch("/", {cache: "no-store", headers: {"If-None-Match": tag}});
  if (response.status === 304) return;
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  tag = response.headers.get("ETag");
  for (const part of page.querySelectorAll("main > div")) {
    if (sources[part.id] === part.innerHTML) continue;
    sources[part.id] = part.innerHTML;
    for (const fold of part.querySelectorAll("details")) {
      fold.open = folds.get(fold.dataset.study) ?? fold.open;
    }
    document.getElementById(part.id).replaceChildren(...part.childNodes);
  }
}

async function follow() {
  if (!document.hidden) {
    document.getElementById("lost").hidden = await renew().then(() => true, () => false);
  }
  setTimeout(follow, 2000);
}
setTimeout(follow, 2000);
