//! The broker's version, and the limits that depend on it.

use std::fmt;

use queueside_crds::error::{Reason, ResourceError};

/// 4.0 has no dynamic sources, which reply queues and PerPod subscriptions need. 3.13 has no `/queues/` and
/// `/exchanges/` addresses.
const MIN_VERSION: Version = Version(4, 1, 0);

/// A release as major, minor and patch number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Parses the first `MAJOR.MINOR.PATCH` in `text`, and fails unless that release is supported.
    pub fn parse_supported(text: &str) -> Result<Self, ResourceError> {
        let parse_numbers = |candidate: &str| {
            let mut numbers = candidate.split('.').map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??, numbers.next()??))
        };
        text.split(|character: char| !character.is_ascii_digit() && character != '.')
            .find_map(parse_numbers)
            .filter(|version| *version >= MIN_VERSION)
            .ok_or_else(|| {
                let message =
                    format!("RabbitMQ version {text:?} is not supported: upgrade to {MIN_VERSION} or later");
                ResourceError::new(Reason::Unsupported, message)
            })
    }

    /// Returns the length in bytes of the longest permission pattern that this release accepts.
    pub fn get_max_pattern_bytes(self) -> usize {
        match self {
            // These have no limit of their own. PCRE compiles to at most 64 KiB, at 2 bytes a character.
            Self(4, ..=1, _) | Self(4, 2, ..=7) | Self(4, 3, ..=1) => 32_000,
            Self(4, 2, _) | Self(4, 3, ..=7) | Self(4, 4, 0) => 1024,
            _ => 4096,
        }
    }
}

impl Default for Version {
    fn default() -> Self {
        MIN_VERSION
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_text_determines_support_and_pattern_limit() {
        for (text, expected_limit) in [
            ("3.13.7", None),
            ("4.0.9", None),
            ("unknown", None),
            ("4.1.0", Some(32_000)),
            ("4.2.7", Some(32_000)),
            ("4.2.8", Some(1024)),
            ("4.3.0-rc.1", Some(32_000)),
            ("4.3.2", Some(1024)),
            ("4.3.8+12.gabcdef", Some(4096)),
            ("vendor.v4.4.0", Some(1024)),
            ("4.4.1", Some(4096)),
            ("5.0.0", Some(4096)),
        ] {
            let limit = Version::parse_supported(text).map(Version::get_max_pattern_bytes);
            assert_eq!(limit.ok(), expected_limit, "{text}");
        }
    }
}
