//! The samples of every case, and their medians.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::case::{Case, Via};
use crate::recorder::Timing;

/// The measurements of one run of one case.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    pub timing: Timing,
    /// The time from the start of the process until it reported ready.
    pub ready_ms: Option<f64>,
    pub idle_mib: Option<f64>,
    pub peak_mib: Option<f64>,
    /// The time from the start of the process until a slow handler reached 90% of the ideal rate, or until the end of
    /// the run if it never did.
    pub ramp_up_s: Option<f64>,
}

/// Reads one figure from a sample.
pub type Figure = fn(&Sample) -> Option<f64>;

pub const RATE: Figure = |sample| Some(sample.timing.rate);
pub const P50: Figure = |sample| sample.timing.p50_ms;
pub const P99: Figure = |sample| sample.timing.p99_ms;
pub const CPU: Figure = |sample| Some(sample.timing.cpu_us);
pub const BROKER_CPU: Figure = |sample| Some(sample.timing.broker_cpu_us);
pub const READY: Figure = |sample| sample.ready_ms;
pub const IDLE: Figure = |sample| sample.idle_mib;
pub const PEAK: Figure = |sample| sample.peak_mib;
pub const RAMP_UP: Figure = |sample| sample.ramp_up_s;

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    cases: Vec<(Case, Vec<Sample>)>,
}

impl Results {
    /// Loads the results from `path`, or returns empty results if it does not exist.
    pub fn load(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Ok(Self::default());
        }
        serde_json::from_slice(&fs::read(path)?).with_context(|| format!("reading {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_vec(self)?).with_context(|| format!("writing {}", path.display()))
    }

    /// Replaces the samples of `case`.
    pub fn set(&mut self, case: Case, samples: Vec<Sample>) {
        match self.cases.iter_mut().find(|(entry, _)| *entry == case) {
            Some(entry) => entry.1 = samples,
            None => self.cases.push((case, samples)),
        }
    }

    pub fn cases(&self) -> impl Iterator<Item = Case> {
        self.cases
            .iter()
            .filter(|(_, samples)| !samples.is_empty())
            .map(|(case, _)| *case)
    }

    /// Returns `figure` for each run of `case`, in ascending order.
    pub fn get_sorted_values(&self, case: Case, figure: Figure) -> Vec<f64> {
        let samples = self
            .cases
            .iter()
            .filter(|(entry, _)| *entry == case)
            .flat_map(|(_, samples)| samples);
        let mut values: Vec<f64> = samples.filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median(&self, case: Case, figure: Figure) -> Option<f64> {
        let values = self.get_sorted_values(case, figure);
        let below = values.get(values.len().checked_sub(1)? / 2)?;
        let above = values[values.len() / 2];
        Some(below.midpoint(above))
    }

    /// Returns the highest median among the configurations `vias`.
    pub fn highest(&self, case: Case, vias: &[Via], figure: Figure) -> Option<f64> {
        vias.iter()
            .filter_map(|&via| self.median(case.via(via), figure))
            .reduce(f64::max)
    }

    pub fn lowest(&self, case: Case, vias: &[Via], figure: Figure) -> Option<f64> {
        vias.iter()
            .filter_map(|&via| self.median(case.via(via), figure))
            .reduce(f64::min)
    }
}

/// Formats `value` with three significant digits, or as an integer with thousands separators.
pub fn format_number(value: f64) -> String {
    let magnitude = value.abs();
    if magnitude < 1000.0 {
        let decimals = [100.0, 10.0, 1.0]
            .iter()
            .take_while(|&&limit| magnitude < limit)
            .count();
        return format!("{value:.decimals$}");
    }
    let digits = format!("{magnitude:.0}");
    let groups: Vec<_> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect();
    format!("{}{}", if value < 0.0 { "-" } else { "" }, groups.join(","))
}
