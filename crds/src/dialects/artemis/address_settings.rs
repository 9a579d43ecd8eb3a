//! How queueside treats each of Artemis's address settings.
//!
//! [`RULES`] has one row for every field of Artemis's `AddressSettings`. It decides what `native` may set, and
//! which inherited values the operator overrides or refuses.

use serde_json::Value;

use self::Rule::{Field, Harmless};
use self::Severity::{Deleting, Disruptive, Lossy, LossyDefault};

/// The treatment of one address setting.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// No value breaks a promise. It is inherited, and `native` may set it.
    Harmless,
    /// The named part of the spec controls it, so `native` may not set it.
    Field(&'static str),
    /// Some of its values are unsafe.
    Guarded(Guard),
}

/// The unsafe values of a setting, and what replaces them.
#[derive(Clone, Copy, Debug)]
pub struct Guard {
    /// What an unsafe value does.
    pub severity: Severity,
    /// The one unsafe value. If absent, every value except `safe_value` is unsafe.
    unsafe_value: Option<&'static str>,
    safe_value: &'static str,
}

/// What an unsafe value does. On an address that the operator created, it is overridden in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Discards confirmed messages. An adopted address is refused, and so is `native`.
    Lossy,
    /// Makes queues that are created later discard or repeat messages. An adopted address keeps it, because
    /// the operator sets these attributes on each queue that it creates. `native` is refused.
    LossyDefault,
    /// Deletes objects when broker.xml is reloaded. Clients cannot observe it, so it is overridden on an
    /// adopted address too. `native` is refused.
    Deleting,
    /// Loses nothing, but disturbs delivery. An adopted address keeps it, and `native` may set it.
    Disruptive,
}

impl Guard {
    /// Returns whether `value` is unsafe.
    pub fn is_unsafe(&self, value: &Value) -> bool {
        let value = format_value(value);
        match self.unsafe_value {
            Some(unsafe_value) => value == unsafe_value,
            None => value != self.safe_value,
        }
    }

    /// Returns the value that replaces an unsafe one.
    pub fn get_safe_value(&self) -> Value {
        self.safe_value.parse().unwrap_or_else(|_| self.safe_value.into())
    }
}

/// Formats a setting's value without quotes.
pub fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Returns the rule for the setting `name`, if this release of queueside knows the setting.
pub fn find_rule(name: &str) -> Option<Rule> {
    RULES
        .iter()
        .find(|(known_name, _)| *known_name == name)
        .map(|(_, rule)| *rule)
}

/// Lists the settings that have unsafe values.
pub fn list_guards() -> impl Iterator<Item = (&'static str, Guard)> {
    RULES.iter().filter_map(|(name, rule)| match rule {
        Rule::Guarded(guard) => Some((*name, *guard)),
        Harmless | Field(_) => None,
    })
}

/// Returns advice if `native` may not give the setting `name` this `value`.
pub fn find_native_objection(name: &str, value: &Value) -> Option<String> {
    match find_rule(name)? {
        Field(field) => Some(format!("use {field}")),
        Rule::Guarded(_) if name == "addressFullMessagePolicy" => Some("use whenFull".to_owned()),
        Rule::Guarded(guard) if guard.severity != Disruptive && guard.is_unsafe(value) => Some(format!(
            "with the value {value} the broker discards or repeats messages; remove it, or use {}",
            guard.get_safe_value()
        )),
        Rule::Guarded(_) | Harmless => None,
    }
}

const fn replace(severity: Severity, unsafe_value: &'static str, safe_value: &'static str) -> Rule {
    Rule::Guarded(Guard {
        severity,
        unsafe_value: Some(unsafe_value),
        safe_value,
    })
}

const fn require(severity: Severity, safe_value: &'static str) -> Rule {
    Rule::Guarded(Guard {
        severity,
        unsafe_value: None,
        safe_value,
    })
}

/// Every field of `AddressSettings` in Artemis 2.57, by its name in JSON.
pub const RULES: &[(&str, Rule)] = &[
    // Capacity. FAIL and BLOCK push back on the sender, and PAGE stores on disk.
    ("addressFullMessagePolicy", replace(Lossy, "DROP", "FAIL")),
    ("pageFullMessagePolicy", replace(Lossy, "DROP", "FAIL")),
    ("diskFullMessagePolicy", replace(Lossy, "DROP", "FAIL")),
    ("maxSizeMessages", Field("maxMessages")),
    ("maxSizeBytes", Field("maxBytes")),
    ("maxSizeBytesRejectThreshold", Harmless),
    ("pageLimitBytes", Harmless),
    ("pageLimitMessages", Harmless),
    // Expiry and dead-lettering. The planner follows these to the queue that stores the message.
    ("expiryDelay", Field("messageTTL")),
    ("maxExpiryDelay", Field("messageTTL")),
    ("minExpiryDelay", Field("messageTTL")),
    ("noExpiry", require(Disruptive, "false")),
    ("expiryAddress", Field("deadLetterQueue")),
    ("autoCreateExpiryResources", Field("deadLetterQueue")),
    ("deadLetterAddress", Field("deadLetterQueue")),
    ("autoCreateDeadLetterResources", Field("deadLetterQueue")),
    ("maxDeliveryAttempts", Field("maxDeliveries")),
    ("redeliveryDelay", Field("an Endpoint's retry")),
    ("sendToDLAOnNoRoute", require(Disruptive, "false")),
    // These apply only with a redelivery delay, or with auto-created resources.
    ("redeliveryMultiplier", Harmless),
    ("redeliveryCollisionAvoidanceFactor", Harmless),
    ("maxRedeliveryDelay", Harmless),
    ("deadLetterQueuePrefix", Harmless),
    ("deadLetterQueueSuffix", Harmless),
    ("expiryQueuePrefix", Harmless),
    ("expiryQueueSuffix", Harmless),
    // Deletion. The operator's queues are created with auto-delete off, and an address with a queue stays.
    ("configDeleteQueues", require(Deleting, "OFF")),
    ("configDeleteAddresses", require(Deleting, "OFF")),
    ("configDeleteDiverts", require(Deleting, "OFF")),
    ("autoDeleteQueues", Field("deletionPolicy")),
    ("autoDeleteCreatedQueues", Field("deletionPolicy")),
    ("autoDeleteQueuesDelay", Harmless),
    ("autoDeleteQueuesMessageCount", Harmless),
    ("autoDeleteQueuesSkipUsageCheck", Harmless),
    ("autoDeleteAddresses", Harmless),
    ("autoDeleteAddressesDelay", Harmless),
    ("autoDeleteAddressesSkipUsageCheck", Harmless),
    ("autoCreateQueues", Harmless),
    ("autoCreateAddresses", Harmless),
    ("autoCreateJmsQueues", Harmless),
    ("autoDeleteJmsQueues", Harmless),
    ("autoCreateJmsTopics", Harmless),
    ("autoDeleteJmsTopics", Harmless),
    // The attributes of new queues, which include reply queues and PerPod subscriptions.
    ("defaultLastValueQueue", require(LossyDefault, "false")),
    ("defaultLastValueKey", require(LossyDefault, "")),
    ("defaultNonDestructive", require(LossyDefault, "false")),
    ("defaultRingSize", require(LossyDefault, "-1")),
    ("defaultPurgeOnNoConsumers", require(LossyDefault, "false")),
    ("defaultMaxConsumers", require(Disruptive, "-1")),
    ("defaultConsumersBeforeDispatch", require(Disruptive, "0")),
    ("defaultDelayBeforeDispatch", Harmless),
    ("defaultExclusiveQueue", Harmless),
    ("defaultGroupRebalance", Harmless),
    ("defaultGroupRebalancePauseDispatch", Harmless),
    ("defaultGroupBuckets", Harmless),
    ("defaultGroupFirstKey", Harmless),
    ("defaultQueueRoutingType", Harmless),
    ("defaultAddressRoutingType", Harmless),
    // Delivery.
    ("retroactiveMessageCount", require(Disruptive, "0")),
    ("idCacheSize", replace(Disruptive, "0", "20000")),
    ("slowConsumerPolicy", replace(Disruptive, "KILL", "NOTIFY")),
    ("slowConsumerThreshold", Harmless),
    ("slowConsumerThresholdMeasurementUnit", Harmless),
    ("slowConsumerCheckPeriod", Harmless),
    ("redistributionDelay", Harmless),
    ("defaultConsumerWindowSize", Harmless),
    ("queuePrefetch", Harmless),
    ("enableIngressTimestamp", Harmless),
    // Tuning and management.
    ("pageSizeBytes", Harmless),
    ("pageCacheMaxSize", Harmless),
    ("maxReadPageBytes", Harmless),
    ("maxReadPageMessages", Harmless),
    ("prefetchPageBytes", Harmless),
    ("prefetchPageMessages", Harmless),
    ("initialQueueBufferSize", Harmless),
    ("messageCounterHistoryDayLimit", Harmless),
    ("managementBrowsePageSize", Harmless),
    ("managementMessageAttributeSizeLimit", Harmless),
    ("enableMetrics", Harmless),
];

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::find_native_objection;

    #[test]
    fn native_is_refused_only_for_values_that_break_a_promise() {
        for (name, value, is_refused) in [
            ("defaultRingSize", json!(5), true),
            ("defaultRingSize", json!(-1), false),
            ("defaultLastValueKey", json!("sku"), true),
            ("defaultNonDestructive", json!("true"), true),
            ("configDeleteAddresses", json!("FORCE"), true),
            ("pageFullMessagePolicy", json!("DROP"), true),
            ("pageFullMessagePolicy", json!("FAIL"), false),
            ("addressFullMessagePolicy", json!("PAGE"), true),
            ("autoCreateExpiryResources", json!(true), true),
            ("slowConsumerPolicy", json!("KILL"), false),
            ("defaultGroupBuckets", json!(8), false),
        ] {
            assert_eq!(
                find_native_objection(name, &value).is_some(),
                is_refused,
                "{name}: {value}"
            );
        }
    }
}
