//! Queries one scrape of `/metrics`.

use std::fmt;

/// A scrape in Prometheus's text format.
#[derive(Clone)]
pub struct Metrics(pub String);

impl Metrics {
    /// Returns the sum of the series that match `selector`, or 0 if none does. A selector is a metric name without
    /// the prefix `queueside_`, followed by labels: `"pool_sessions kind=send_only state=idle"`.
    pub fn sum(&self, selector: &str) -> f64 {
        let mut words = selector.split_whitespace();
        let name = format!("queueside_{}", words.next().unwrap_or_default());
        let expected_labels: Vec<String> = words.map(|label| label.replacen('=', "=\"", 1) + "\"").collect();
        let parse_value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (series_name, labels) = series
                .trim_end_matches('}')
                .split_once('{')
                .unwrap_or((series, ""));
            let is_match = series_name == name
                && expected_labels
                    .iter()
                    .all(|label| labels.split(',').any(|actual_label| actual_label == label));
            value.parse::<f64>().ok().filter(|_| is_match)
        };
        self.0.lines().filter_map(parse_value).sum()
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_relevant = |line: &&str| !line.starts_with('#') && !line.contains("_bucket{");
        self.0
            .lines()
            .filter(is_relevant)
            .try_for_each(|line| writeln!(f, "{line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sum_matches_whole_metric_names_and_whole_labels() {
        let scrape = "# HELP queueside_a 9\nqueueside_a{x=\"1\",y=\"2\"} 3\nqueueside_a{x=\"10\",y=\"2\"} 4\n\
                      queueside_a_total 50\n";
        let metrics = Metrics(scrape.to_owned());
        let sums = ["a", "a x=1", "a y=2 x=10", "a x=2", "a_total"].map(|selector| metrics.sum(selector));
        assert_eq!(sums, [7.0, 3.0, 4.0, 0.0, 50.0]);
    }
}
