// Amounts, times and requests, as the command line words them.

const STANDARD = ["cpu", "memory", "disk", "gpu"];

export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 2 });
export const percent = (part, whole) => `${Math.floor((100 * part) / whole)}%`; // down, so that 100% is full
export const date = (at) => new Date(at * 1000).toLocaleString("sv");
export const fullName = (tenant, name) => (tenant ? `${tenant}/${name}` : name);

export function amount(resource, number) {
  if (resource === "cpu" || resource === "gpu") return count(number / 1000);
  if (resource !== "memory" && resource !== "disk") return count(number);
  const power = Math.min(Math.floor(Math.log2(Math.abs(number) || 1) / 10), 5);
  return count(Number((number / 1024 ** power).toFixed(1))) + ["", "Ki", "Mi", "Gi", "Ti", "Pi"][power];
}

export function resources(amounts) {
  const names = Object.keys(amounts);
  return [...STANDARD.filter((each) => names.includes(each)), ...names.filter((each) => !STANDARD.includes(each))];
}

export function request(workload) {
  const asked = [...STANDARD, "gpu_memory"].filter((each) => workload[each]).map((each) => [each, workload[each]]);
  const parts = [...asked, ...Object.entries(workload.extended ?? {})].map(([name, n]) => `${n} ${name}`);
  return parts.join(", ") || "nothing";
}

export function moment(at) {
  if (typeof at !== "number") return at ?? "";
  const left = at - Date.now() / 1000;
  const units = [[86400, "d"], [3600, "h"], [60, "m"]];
  const [size, unit] = units.find(([each]) => Math.abs(left) >= 2 * each) ?? [1, "s"];
  const distance = Math.round(Math.abs(left) / size) + unit;
  return Math.abs(left) < 1 ? "now" : left > 0 ? `in ${distance}` : `${distance} ago`;
}

export function counts(byName) {
  const present = Object.entries(byName).filter(([, number]) => number);
  return present.map(([name, number]) => `${count(number)} ${name.replaceAll("_", " ")}`).join(", ");
}
