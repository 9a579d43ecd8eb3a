//! Kubernetes quantities of CPU and memory.
//!
//! An amount is a whole number of millicores or bytes in an `f64`, which is exact up to 8 PiB and cannot overflow.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// The number of bytes in `1Mi`.
pub const MEBIBYTE: f64 = 1024.0 * 1024.0;

/// A container's requests or its limits, by the name of the resource.
pub type Quantities = Option<BTreeMap<String, Quantity>>;

/// A resource that decides a pod's QoS class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    Memory,
}

impl Resource {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }

    /// Returns the amount of this resource in `quantities`.
    pub fn get_amount(self, quantities: &Quantities) -> Option<f64> {
        self.get_named_amount(quantities, self.name())
    }

    /// Returns the amount of this resource under `key`, such as `limits.cpu`.
    pub fn get_named_amount(self, quantities: &Quantities, key: &str) -> Option<f64> {
        let value = parse_quantity(&quantities.as_ref()?.get(key)?.0)?;
        Some(match self {
            Self::Cpu => (value * 1000.0).round(),
            Self::Memory => value.round(),
        })
    }

    /// Sets the amount of this resource in `quantities`. An equal quantity keeps its notation.
    pub fn set_amount(self, quantities: &mut Quantities, amount: f64) {
        if self.get_amount(quantities) != Some(amount) {
            let quantity = Quantity(self.format_amount(amount));
            quantities
                .get_or_insert_default()
                .insert(self.name().to_owned(), quantity);
        }
    }

    pub fn format_amount(self, amount: f64) -> String {
        match self {
            Self::Cpu => format!("{amount}m"),
            Self::Memory if amount % MEBIBYTE == 0.0 => format!("{}Mi", amount / MEBIBYTE),
            Self::Memory => amount.to_string(),
        }
    }
}

/// Parses a Kubernetes quantity, such as `100m` or `256Mi`, into base units.
pub fn parse_quantity(quantity: &str) -> Option<f64> {
    let number_length = quantity
        .find(|character: char| !character.is_ascii_digit() && character != '.')
        .unwrap_or(quantity.len());
    let (number, suffix) = quantity.split_at(number_length);
    let find_scale = |base: f64, suffixes: &[&str]| {
        (1..)
            .zip(suffixes)
            .find(|(_, candidate)| **candidate == suffix)
            .map(|(power, _)| base.powi(power))
    };
    let scale = match suffix {
        "" => 1.0,
        _ => find_scale(0.001, &["m", "u", "n"])
            .or_else(|| find_scale(1000.0, &["k", "M", "G", "T", "P", "E"]))
            .or_else(|| find_scale(1024.0, &["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]))
            .or_else(|| Some(10f64.powi(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)))?,
    };
    Some(number.parse::<f64>().ok()? * scale).filter(|value| value.is_finite())
}
