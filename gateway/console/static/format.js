// Numbers and times as people read them.

const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const clock = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** `units` are pairs of a size and a name, largest first. */
function scaled(value, units) {
  const [size, name] = units.find(([size]) => value >= size) ?? units.at(-1);
  return `${rounded.format(value / size)} ${name}`;
}

export const number = (value) => whole.format(value);
export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;
export const bytes = (value) => scaled(value, [[1e9, "GB"], [1e6, "MB"], [1e3, "KB"], [1, "B"]]);
export const duration = (ms) => scaled(ms, [[1000, "s"], [1, "ms"]]);
export const timeOfDay = (seconds) => clock.format(seconds * 1000);

export function age(seconds) {
  const [size, name] = seconds >= 172_800 ? [86_400, "days"] : seconds >= 7200 ? [3600, "h"] : [60, "min"];
  return seconds < 60 ? "under a minute" : `${Math.floor(seconds / size)} ${name}`;
}

export const elapsed = (seconds) => (seconds < 120 ? `${Math.floor(seconds)} s` : age(seconds));
