// Reading Prometheus text, and turning the difference of two scrapes into rates and quantiles.

/** A map from each series, as written, to `{name, labels, value}`. */
export function parseMetrics(text) {
  const samples = new Map();
  for (const [, series, name, inside = "", value] of text.matchAll(/^(adframe_(\w+)(?:\{(.*)\})?) (\S+)$/gm)) {
    const labels = Object.fromEntries([...inside.matchAll(/(\w+)="((?:\\.|[^"\\])*)"/g)].map((pair) => pair.slice(1)));
    samples.set(series, { name, labels, value: Number(value) });
  }
  return samples;
}

export function total(samples, name, wanted = () => true) {
  let sum = 0;
  for (const sample of samples.values()) if (sample.name === name && wanted(sample.labels)) sum += sample.value;
  return sum;
}

/** Whether the counters started again between two scrapes, as they do when the service restarts. */
export function restarted(before, after) {
  const fell = ([series, { name, value }]) => name === "requests_total" && (after.get(series)?.value ?? 0) < value;
  return [...before].some(fell);
}

/** What the `/v1` routes did between two scrapes, each `{time, samples}`: in one arm, or in both. */
export function between(before, after, arm) {
  const grown = [...after.samples].map(([series, sample]) => ({
    ...sample,
    value: sample.value - (before.samples.get(series)?.value ?? 0),
  }));
  const inArm = (labels) => !arm || labels.arm === arm;
  const served = (labels) => labels.route.startsWith("/v1/") && labels.route !== "/v1/schema" && inArm(labels);
  const rate = (status) =>
    total(grown, "requests_total", (labels) => served(labels) && labels.status.startsWith(status)) /
    (after.time - before.time);
  const buckets = new Map();
  for (const { name, labels, value } of grown) {
    if (name !== "request_seconds_bucket" || !served(labels)) continue;
    const bound = labels.le === "+Inf" ? Infinity : Number(labels.le);
    buckets.set(bound, (buckets.get(bound) ?? 0) + value);
  }
  const batches = total(grown, "batch_size_count");
  const stages = grown.filter(({ name, value }) => name === "stage_seconds_sum" && value > 0 && batches);
  return {
    time: after.time,
    rate: rate(""),
    answered: rate("2"),
    refused: rate("4"),
    failed: rate("5"),
    p50: quantile(buckets, 0.5),
    p95: quantile(buckets, 0.95),
    p99: quantile(buckets, 0.99),
    ctr: total(grown, "recommended_ctr_total", inArm) / total(grown, "recommended_ads_total", inArm),
    stages: stages.map(({ labels, value }) => [labels.stage, value / batches]),
  };
}

/** As Prometheus estimates it, in a straight line within the bucket. NaN where nothing was counted. */
function quantile(buckets, share) {
  const rank = share * buckets.get(Infinity);
  let [low, below] = [0, 0];
  for (const [high, upTo] of [...buckets].sort(([a], [b]) => a - b)) {
    if (rank > 0 && upTo >= rank)
      return high === Infinity ? low : low + ((high - low) * (rank - below)) / (upTo - below);
    [low, below] = [high, upTo];
  }
  return NaN;
}
