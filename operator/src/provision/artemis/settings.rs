//! Address settings as values: reading them, comparing them, and building the write that changes them.

use queueside_crds::dialects::artemis::address_settings::format_value;
use serde_json::{Map, Value, json};

use super::roles::Markers;

/// Address settings by their camelCase names.
pub type AddressSettings = Map<String, Value>;

/// The match for all Endpoints' reply addresses.
pub const REPLY_MATCH: &str = "_qs.r.#";
/// Shows the settings and roles of [`REPLY_MATCH`].
pub const SAMPLE_REPLY_ADDRESS: &str = "_qs.r.any";
/// Shows what [`REPLY_MATCH`] inherits.
pub const REPLY_PROBE_ADDRESS: &str = "_qs.r~.any";

/// The settings that give messages an expiry time.
pub const EXPIRY_SETTINGS: [&str; 3] = ["expiryDelay", "maxExpiryDelay", "minExpiryDelay"];

/// With the policy `BLOCK`, Artemis rejects an AMQP send while the address is larger than its
/// `maxSizeBytesRejectThreshold`. An empty address is larger than this one too, and -1 disables the check.
pub const REJECT_ALL_THRESHOLD: i64 = -2;

const DEFAULT_PAGE_BYTES: i64 = 10 << 20;

/// Converts a JSON object.
pub fn from_json(object: Value) -> AddressSettings {
    serde_json::from_value(object).unwrap_or_default()
}

/// Returns the settings with which only the operator creates and deletes an address, and with which its
/// messages follow the consumers in a cluster.
pub fn build_managed_lifecycle_settings() -> AddressSettings {
    from_json(json!({
        "autoCreateQueues": false,
        "autoCreateAddresses": false,
        "autoDeleteQueues": false,
        "autoDeleteAddresses": false,
        "redistributionDelay": 0,
        // Always set: the reload that adds FORCE to a wildcard would delete before the operator sees it.
        "configDeleteQueues": "OFF",
        "configDeleteAddresses": "OFF",
        "configDeleteDiverts": "OFF",
    }))
}

/// Returns the integer setting `name`.
pub fn get_number(settings: &AddressSettings, name: &str) -> Option<i64> {
    settings.get(name)?.as_i64()
}

/// Returns the integer setting `name` if it is above 0.
pub fn get_positive(settings: &AddressSettings, name: &str) -> Option<u64> {
    settings.get(name)?.as_u64().filter(|value| *value > 0)
}

/// Returns the address that the setting `name` holds, unless it is empty.
pub fn get_address<'a>(settings: &'a AddressSettings, name: &str) -> Option<&'a str> {
    settings.get(name)?.as_str().filter(|address| !address.is_empty())
}

/// Returns whether the boolean setting `name` is true.
pub fn is_enabled(settings: &AddressSettings, name: &str) -> bool {
    settings.get(name).is_some_and(|value| value == true)
}

/// Returns whether a full address refuses messages.
pub fn fails_when_full(settings: &AddressSettings) -> bool {
    settings
        .get("addressFullMessagePolicy")
        .is_some_and(|policy| policy == "FAIL")
}

/// Returns the setting with which every message expires, if there is one.
pub fn find_imposed_expiry(settings: &AddressSettings) -> Option<&'static str> {
    if is_enabled(settings, "noExpiry") {
        return None;
    }
    EXPIRY_SETTINGS
        .into_iter()
        .find(|name| get_number(settings, name).is_some_and(|delay| delay >= 0))
}

/// Returns whether the setting `name` equals `expected`, whichever JSON type each has.
pub fn has_value(settings: &AddressSettings, name: &str, expected: &Value) -> bool {
    settings.get(name).is_some_and(|actual| {
        format_value(expected) == format_value(actual)
            || expected.as_f64().is_some_and(|number| *actual == number)
    })
}

/// Returns the first setting of `desired` that has another value in `actual`.
pub fn find_mismatch<'a>(desired: &'a AddressSettings, actual: &AddressSettings) -> Option<&'a String> {
    let mismatch = desired
        .iter()
        .find(|(name, value)| !has_value(actual, name, value));
    mismatch.map(|(name, _)| name)
}

/// Returns the settings to write so that an address has `desired`, or nothing if it has them already.
///
/// A write replaces all of an address's own settings. So it repeats those that its owner gave it, drops those
/// that `markers` lists as the operator's, and leaves the inherited ones to be inherited.
pub fn build_write(
    desired: &AddressSettings,
    markers: &Markers,
    effective: &AddressSettings,
    inherited: &AddressSettings,
) -> Option<AddressSettings> {
    let is_stale = |name: &String| !desired.contains_key(name) && effective.get(name) != inherited.get(name);
    if find_mismatch(desired, effective).is_none() && !markers.iter().any(is_stale) {
        return None;
    }
    let mut written = effective.clone();
    written.retain(|name, value| !markers.contains(name) && inherited.get(name) != Some(value));
    written.extend(desired.clone());
    // Artemis refuses a limit below the size of a page, even where it would never page.
    let was_page_size_derived =
        markers.contains("maxSizeBytes") && effective.get("pageSizeBytes") == effective.get("maxSizeBytes");
    if was_page_size_derived && !desired.contains_key("pageSizeBytes") {
        written.remove("pageSizeBytes");
    }
    let page_bytes = get_number(&written, "pageSizeBytes").unwrap_or(DEFAULT_PAGE_BYTES);
    if let Some(max_bytes) = get_number(&written, "maxSizeBytes")
        && (0..page_bytes).contains(&max_bytes)
    {
        written.insert("pageSizeBytes".into(), max_bytes.into());
    }
    Some(written)
}
