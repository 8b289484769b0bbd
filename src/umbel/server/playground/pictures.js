// The pictures that go before the document, and a box drawn on one.
const MOST_BYTES = 16 << 20;
const HUES = { top_left: "0 114 255", bottom_right: "255 102 0" };

const shelf = () => document.getElementById("pictures");

export const readPictures = () => [...shelf().querySelectorAll("img")].map((image) => image.src);
export const clearPictures = () => shelf().replaceChildren();

export async function addPicture(file) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is larger than the limit of 16 MiB.`);
  const reader = new FileReader();
  await new Promise((resolve, reject) => Object.assign(reader, { onload: resolve, onerror: reject }).readAsDataURL(file));
  const image = Object.assign(new Image(), { src: reader.result, alt: file.name });
  await image.decode().catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: `Remove ${file.name}` });
  button.append(image, "Remove");
  button.addEventListener("click", () => button.remove());
  shelf().append(button);
}

function area(className, { left, top, right, bottom }, background = "") {
  const node = Object.assign(document.createElement("div"), { className });
  Object.assign(node.style, { inset: [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" "), background });
  return node;
}

export function boxFigure(source, { box, x_heat }) {
  const cells = Object.entries(x_heat).flatMap(([corner, rows]) =>
    rows.flatMap((row, r) =>
      row.flatMap((p, c) => {
        const edges = { left: c / row.length, right: (c + 1) / row.length, top: r / rows.length, bottom: (r + 1) / rows.length };
        return p < 0.005 ? [] : [area("heat", edges, `rgb(${HUES[corner]} / ${0.7 * Math.sqrt(p)})`)];
      }),
    ),
  );
  const figure = document.createElement("figure");
  const alt = "The picture with the box. Blue shows where its top left corner may be, and orange its bottom right.";
  figure.append(Object.assign(new Image(), { src: source, alt, title: alt }), ...cells, area("box", box));
  return figure;
}
