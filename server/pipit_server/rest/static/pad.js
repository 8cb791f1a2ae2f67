// A pad to draw on, for the `digits` model: 8 by 8 pixels, each from 0 to 16.

const SIDE = 8;
const MOST_INK = 16;
const PEN_SHARE = 0.15; // of a digit's height, as in the data that the model learned from
const FINE = 8; // dots along one pixel's side, while counting its ink

export class Pad {
  #canvas;
  #strokes = [];

  constructor(canvas, onDrawn) {
    this.#canvas = canvas;
    const extend = (event) => {
      this.#strokes.at(-1).push([event.offsetX, event.offsetY]);
      this.#paint();
    };
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#strokes.push([]);
      extend(event);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (canvas.hasPointerCapture(event.pointerId) && this.#strokes.length) extend(event);
    });
    canvas.addEventListener("pointerup", () => this.#strokes.length && onDrawn(this.#pixels()));
  }

  get hasStrokes() {
    return this.#strokes.length > 0;
  }

  clear() {
    this.#strokes = [];
    this.#paint();
  }

  #paint() {
    const pen = this.#canvas.getContext("2d");
    pen.reset();
    pen.strokeStyle = getComputedStyle(this.#canvas).color;
    this.#trace(pen, 14);
  }

  #trace(pen, lineWidth) {
    Object.assign(pen, { lineWidth, lineCap: "round", lineJoin: "round" });
    for (const stroke of this.#strokes) {
      pen.moveTo(...stroke[0]);
      for (const [x, y] of stroke) pen.lineTo(x + 0.01, y); // so that a dot has a length
    }
    pen.stroke();
  }

  /** The model knows only digits that are centred and fill the height. */
  #pixels() {
    const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
      const values = this.#strokes.flat().map((point) => point[axis]);
      return [Math.min(...values), Math.max(...values)];
    });
    const size = SIDE * FINE;
    const extent = Math.max(bottom - top, right - left, 1) / (1 - PEN_SHARE);
    const narrowing = Math.min((0.55 * extent) / (right - left), 1);
    const pen = new OffscreenCanvas(size, size).getContext("2d");
    pen.translate(size / 2, size / 2);
    pen.scale((narrowing * size) / extent, size / extent);
    pen.translate(-(left + right) / 2, -(top + bottom) / 2);
    this.#trace(pen, PEN_SHARE * extent);

    const { data } = pen.getImageData(0, 0, size, size);
    const ink = Array(SIDE * SIDE).fill(0);
    for (let dot = 0; dot < size * size; dot++) {
      const [row, column] = [dot / size, dot % size].map((at) => Math.floor(at / FINE));
      ink[row * SIDE + column] += data[4 * dot + 3] / 255;
    }
    return ink.map((dots) => Math.round((MOST_INK * dots) / FINE ** 2));
  }
}
