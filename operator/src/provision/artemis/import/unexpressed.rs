//! Collects the address settings that affect a message's route, and that the imported specs do not reproduce.
//!
//! Most come from wildcards, so each value is reported once, with all addresses that have it.

use std::collections::{BTreeMap, BTreeSet};

use queueside_crds::dialects::artemis::address_settings::format_value;
use queueside_crds::model::{DeadLetters, Destination};

use super::spec::STOCK_DEAD_LETTER_ADDRESS;
use crate::provision::ImportListing;
use crate::provision::artemis::address_plan::AddressPlan;
use crate::provision::artemis::observed::ObservedState;
use crate::provision::artemis::settings;

/// The settings to report, each with the value that it has after `artemis create`.
const STOCK_SETTINGS: [(&str, &str); 7] = [
    ("deadLetterAddress", STOCK_DEAD_LETTER_ADDRESS),
    ("expiryAddress", "ExpiryQueue"),
    ("maxDeliveryAttempts", "10"),
    ("redeliveryDelay", "0"),
    ("autoCreateDeadLetterResources", "false"),
    ("autoCreateExpiryResources", "false"),
    ("sendToDLAOnNoRoute", "false"),
];
/// These are in a spec, except that of a queue on a shared address.
const LIMIT_SETTINGS: [&str; 5] = [
    "maxSizeMessages",
    "maxSizeBytes",
    "expiryDelay",
    "maxExpiryDelay",
    "minExpiryDelay",
];
const KEPT_REASON: &str = "it stays in effect on this broker, but no resource sets it on another one";

/// The addresses that have each setting, by the setting's `name=value` and by what becomes of it.
#[derive(Default)]
pub struct UnexpressedSettings(BTreeMap<(String, String), BTreeSet<String>>);

impl UnexpressedSettings {
    /// Records the settings of the address of `destination` that neither its spec nor `plan` has.
    pub fn add_address(&mut self, observed: &ObservedState, destination: &Destination, plan: &AddressPlan) {
        let is_shared = plan.is_shared;
        let address = destination.get_address();
        let effective = observed.get_settings(address);
        let expressed_address = match destination.dead_letters {
            DeadLetters::Shared(_) if !is_shared => settings::get_address(effective, "deadLetterAddress"),
            _ => None,
        };
        for (name, stock_value) in STOCK_SETTINGS {
            let reproduced_value = expressed_address
                .filter(|_| name.ends_with("Address"))
                .unwrap_or(stock_value);
            if let Some(value) = effective.get(name).map(format_value)
                && value != reproduced_value
                && !plan.desired_settings.contains_key(name)
            {
                self.add_setting(format!("{name}={value}"), KEPT_REASON.to_owned(), address);
            }
        }
        for name in LIMIT_SETTINGS
            .into_iter()
            .filter(|_| is_shared && destination.address.is_some())
        {
            if let Some(value) = settings::get_positive(effective, name) {
                self.add_setting(format!("{name}={value}"), KEPT_REASON.to_owned(), address);
            }
        }
    }

    /// Records the settings that applying `plan` changes.
    pub fn add_overrides(&mut self, observed: &ObservedState, plan: &AddressPlan) {
        let effective = observed.get_settings(&plan.name);
        for (name, value) in &plan.desired_settings {
            if !settings::has_value(effective, name, value) {
                let setting = match effective.get(name) {
                    Some(current_value) => format!("{name}={}", format_value(current_value)),
                    None => format!("default {name}"),
                };
                let reason = format!(
                    "it can discard messages, so apply changes it to {}",
                    format_value(value)
                );
                self.add_setting(setting, reason, &plan.name);
            }
        }
    }

    fn add_setting(&mut self, setting: String, reason: String, address: &str) {
        self.0
            .entry((setting, reason))
            .or_default()
            .insert(address.to_owned());
    }

    /// Adds one line to `listing` for each value.
    pub fn report(self, listing: &mut ImportListing) {
        for ((setting, reason), addresses) in self.0 {
            let addresses = Vec::from_iter(addresses).join(", ");
            listing.skip("setting", format!("{setting} of {addresses}"), reason);
        }
    }
}
