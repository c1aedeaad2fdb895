// A run's video, screenshots and downloads.

import { fileAddress, get } from "./api.js";
import { button, empty, failure, h, icon, put } from "./dom.js";
import { clock, sentence } from "./format.js";

function enlarge(image) {
  const dialog = h("dialog.large", { "aria-label": image.alt, onclick: () => dialog.close(), onclose: () => dialog.remove() }, image.cloneNode());
  document.body.append(dialog);
  dialog.showModal();
}

export function picturesTab(root, view) {
  const [videos, grid, others] = [h(".videos"), h(".grid"), h("ul.files.card")];
  const address = (file, type) => fileAddress(view.id, file.path, type, view.signal);
  const loaders = new WeakMap();
  const inSight = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((each) => each.isIntersecting)) {
      inSight.unobserve(target);
      loaders.get(target)().then((found) => (target.src = found), (error) => target.replaceWith(failure(error)));
    }
  });
  const lazily = (element, file, type) => {
    loaders.set(element, () => address(file, type));
    inSight.observe(element);
    return element;
  };

  function add(file) {
    if (file.kind === "video") {
      videos.append(lazily(h("video.card", { controls: true, "aria-label": "The run's video" }), file, "video/webm"));
    } else if (file.kind === "picture") {
      const name = sentence(file.name.replace(/^\d+-|\.png$/g, "").replaceAll("-", " "));
      const image = lazily(h("img", { alt: name }), file, "image/png");
      const caption = h("span.caption", h("span", name), h("time", clock(file.time)));
      grid.append(button("card.tile", [image, caption], () => enlarge(image), { "data-stop": true }));
    } else {
      const save = async () => h("a", { href: await address(file, "application/octet-stream"), download: file.name }).click();
      others.append(h("li", icon("file"), h("span", file.name), h("span.quiet", file.kind), button("small", "Save", save)));
    }
  }

  let [asked, added] = [-1, 0];
  return () => {
    if (asked === view.about.files) return;
    asked = view.about.files;
    get(`runs/${view.id}/files`).then(
      (files) => {
        const how = "A browser run keeps its last page and each failed step. With --record it keeps every step, and a video.";
        if (!added) put(root, files.length ? [videos, grid, others] : empty("picture", "No pictures", h("p", how)));
        files.slice(added).forEach(add);
        added = Math.max(added, files.length);
      },
      (error) => put(root, failure(error)),
    );
  };
}
