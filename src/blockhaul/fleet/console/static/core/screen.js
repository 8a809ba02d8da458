// Whatever changes the state asks for the page to be drawn again, without knowing what draws it.

let draw = () => {};

export function drawWith(drawer) {
  draw = drawer;
}

export function redraw() {
  draw();
}
