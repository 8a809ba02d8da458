// Numbers, sizes and times as text.

const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIME_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

export function number(value) {
  return value.toLocaleString("en");
}

export function counted(count, noun, plural = `${noun}s`) {
  return `${number(count)} ${count === 1 ? noun : plural}`;
}

export function size(bytes) {
  let unit = 0;
  for (; bytes >= 1023.5 && unit < SIZE_UNITS.length - 1; unit++) bytes /= 1024;
  return `${Number(bytes.toFixed(unit && bytes < 100 ? 1 : 0))} ${SIZE_UNITS[unit]}`;
}

/** Its two largest units, or only the one if `roughly`. */
export function duration(seconds, roughly = false) {
  if (seconds < 0.9995) return seconds > 0 && !roughly ? `${Math.round(seconds * 1000)} ms` : "0 s";
  if (seconds < 10 && !roughly) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  // An objective of 26 h is known as that, and not as 1 d 2 h.
  const units = TIME_UNITS.filter(([name, length]) => whole >= length * (name === "d" ? 2 : 1));
  const [[name, length], smaller] = units;
  const rest = smaller && !roughly ? Math.floor((whole % length) / smaller[1]) : 0;
  return `${Math.floor(whole / length)} ${name}${rest ? ` ${rest} ${smaller[0]}` : ""}`;
}

/** Rounded down by default, so that only the whole is 100%. */
export function percent(share, round = Math.floor) {
  const hundredths = share * 100;
  return hundredths > 0 && hundredths < 1 ? "<1%" : `${round(hundredths + 1e-9)}%`;
}

/** In the browser's time zone, as 2026-03-01 14:30. */
export function dateTime(time, withSeconds = false) {
  const date = new Date(time);
  const local = new Date(date - date.getTimezoneOffset() * 60_000);
  return local
    .toISOString()
    .slice(0, withSeconds ? 19 : 16)
    .replace("T", " ");
}

export function relative(time, now) {
  const seconds = (now - new Date(time)) / 1000;
  if (Math.abs(seconds) < 5) return "just now";
  return seconds > 0 ? `${duration(seconds, true)} ago` : `in ${duration(-seconds, true)}`;
}

export function capitalized(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
