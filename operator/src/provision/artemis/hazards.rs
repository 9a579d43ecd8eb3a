//! Finds what would make one address discard or repeat a message, once its plan is applied.
//!
//! Each function returns a message that names the setting, its value and what to change.

use queueside_crds::dialects::artemis::address_settings::{Severity, format_value, list_guards};

use super::address_plan::AddressPlan;
use super::observed::{ANYCAST, BrokerAttributes, ObservedState, Queue, UNLIMITED};
use super::roles::{FILTER_MARKER, RING_MARKER};
use super::settings::{self, AddressSettings};

/// Finds a broker-wide setting with which a confirmed message may not be on disk.
pub fn find_broker_hazard(broker: &BrokerAttributes) -> Option<String> {
    let required_settings = [
        ("persistence-enabled", broker.persistence_enabled),
        ("journal-sync-transactional", broker.journal_sync_transactional),
        (
            "journal-sync-non-transactional",
            broker.journal_sync_non_transactional,
        ),
    ];
    let (name, _) = required_settings
        .into_iter()
        .find(|(_, is_enabled)| !is_enabled)?;
    Some(format!(
        "with {name}=false the broker confirms messages that are not on disk: set it to true in broker.xml"
    ))
}

/// Finds a hazard in the settings, the diverts or the queues of the address of `plan`.
pub fn find_address_hazard(observed: &ObservedState, plan: &AddressPlan) -> Option<String> {
    find_lossy_setting(plan)
        .or_else(|| find_exclusive_divert(observed, &plan.name))
        .or_else(|| find_unrequested_queue_hazard(plan))
        .or_else(|| {
            let queue = plan.queue.as_ref().filter(|_| plan.queue_match.is_none())?;
            find_competing_queue(observed, queue)
        })
}

/// A ring size or a filter that the spec asks for is no hazard.
fn find_unrequested_queue_hazard(plan: &AddressPlan) -> Option<String> {
    let mut queue = plan.queue.clone()?;
    if plan.queue_flags.contains(RING_MARKER) {
        queue.ring_size = UNLIMITED;
    }
    if plan.queue_flags.contains(FILTER_MARKER) {
        queue.filter.clear();
    }
    find_queue_hazard(&queue, &plan.effective_settings)
}

/// Finds an attribute of `queue` that discards or repeats messages. `address_settings` has the defaults of
/// the attributes that could not be read.
pub fn find_queue_hazard(queue: &Queue, address_settings: &AddressSettings) -> Option<String> {
    let is_non_destructive = queue
        .non_destructive
        .unwrap_or_else(|| settings::is_enabled(address_settings, "defaultNonDestructive"));
    let auto_delete_count = queue
        .auto_delete_message_count
        .or_else(|| settings::get_number(address_settings, "autoDeleteQueuesMessageCount"))
        .unwrap_or(0);
    let hazard = if !queue.durable {
        "durable=false, so a restart deletes it: recreate it as durable".to_owned()
    } else if queue.last_value {
        "last-value=true, so a message replaces an older one with the same key: recreate it without"
            .to_owned()
    } else if queue.auto_delete && auto_delete_count != 0 {
        format!(
            "auto-delete=true and auto-delete-message-count={auto_delete_count}, so it is deleted with its \
             messages: recreate it without"
        )
    } else if queue.ring_size != UNLIMITED {
        format!(
            "ring-size={0}, so it discards its oldest messages: set that to -1, or ask for it with \
             maxMessages: {0}, whenFull: DropOldest and deadLettering: Broker",
            queue.ring_size
        )
    } else if queue.purge_on_no_consumers {
        "purge-on-no-consumers=true, so it discards messages while it has no consumer: set that to false"
            .to_owned()
    } else if is_non_destructive {
        "non-destructive=true, so an acknowledged message is delivered again: set that to false".to_owned()
    } else if !queue.enabled {
        "enabled=false, so it discards new messages: enable it".to_owned()
    } else if !queue.filter.is_empty() {
        format!(
            "the filter {:?}, so it discards all other messages: remove it, or ask for it with native.filter",
            queue.filter
        )
    } else {
        return None;
    };
    Some(format!("the queue {} has {hazard}", queue.name))
}

fn find_lossy_setting(plan: &AddressPlan) -> Option<String> {
    list_guards().filter(|(_, guard)| guard.severity == Severity::Lossy).find_map(|(name, guard)| {
        let value = plan.effective_settings.get(name).filter(|value| guard.is_unsafe(value))?;
        Some(format!(
            "the address {} has {name}={}, so it confirms and discards messages when it is full: set that to {}",
            plan.name,
            format_value(value),
            format_value(&guard.get_safe_value())
        ))
    })
}

fn find_exclusive_divert(observed: &ObservedState, address: &str) -> Option<String> {
    let divert = observed.diverts.values().find(|divert| {
        divert.exclusive && divert.forwarding_address != address && divert.applies_to(address)
    })?;
    Some(format!(
        "the exclusive divert {} takes the messages of the address {address} to {}: remove it, or make it \
         non-exclusive",
        divert.unique_name, divert.forwarding_address
    ))
}

/// The anycast queues of an address take turns.
fn find_competing_queue(observed: &ObservedState, queue: &Queue) -> Option<String> {
    let competitor = observed
        .list_queues_on(&queue.address)
        .find(|candidate| candidate.routing_type == ANYCAST && candidate.name != queue.name)?;
    Some(format!(
        "the address {0} also has the anycast queue {1}, which takes a share of its messages: set address: {0} to share the address, or use another name",
        queue.address, competitor.name
    ))
}
