//! Follows the messages that the broker itself dead-letters or expires to the address that receives them.
//!
//! Artemis discards such a message if that address is unset or has no queue. If the address is full, the move
//! fails and the message is in neither queue until the broker restarts.

use queueside_crds::model::{DeadLetters, Destination};

use super::address_plan::{AddressPlan, Origin};
use super::hazards;
use super::observed::{ObservedState, UNLIMITED, split_qualified_name};
use super::placement::{self, Placement};
use super::settings::{self, AddressSettings};
use crate::provision::desired::DesiredState;

const DEFAULT_MAX_DELIVERY_ATTEMPTS: i64 = 10;

/// Why the broker moves a message out of its queue.
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    /// A consumer rejected it, or it has used up `maxDeliveryAttempts`.
    Rejection,
    /// Its expiry time has passed.
    Expiry,
}

/// What happens to a message that the broker moves. A `String` names the setting that is responsible.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A queue stores it.
    Stored,
    /// A queue stores it, unless its address is full.
    StoredUnlessFull(String),
    /// It can be discarded.
    Discarded(String),
}

impl Outcome {
    fn into_hazard(self) -> Option<String> {
        match self {
            Self::Stored => None,
            Self::StoredUnlessFull(hazard) | Self::Discarded(hazard) => Some(hazard),
        }
    }
}

/// Returns what happens to a message that leaves an address with `source_settings` for `cause`.
pub fn predict_outcome(
    desired: &DesiredState,
    observed: &ObservedState,
    source_settings: &AddressSettings,
    cause: Cause,
) -> Outcome {
    let (address_setting, auto_create_setting) = match cause {
        Cause::Rejection => ("deadLetterAddress", "autoCreateDeadLetterResources"),
        Cause::Expiry => ("expiryAddress", "autoCreateExpiryResources"),
    };
    let Some(address) = settings::get_address(source_settings, address_setting) else {
        return Outcome::Discarded(format!("no {address_setting} is set"));
    };
    let target = plan_target(desired, observed, address);
    if let Some(hazard) = hazards::find_address_hazard(observed, &target) {
        return Outcome::Discarded(hazard);
    }
    let creates_queue = settings::is_enabled(source_settings, auto_create_setting);
    let has_unfiltered_queue = target.queue.as_ref().is_some_and(|queue| queue.filter.is_empty());
    if !has_unfiltered_queue && !creates_queue && !has_lossless_queue(observed, address) {
        return Outcome::Discarded(format!(
            "the {address_setting} {address} has no queue that stores every message"
        ));
    }
    let target_settings = &target.effective_settings;
    let keeps_expired_messages = settings::is_enabled(target_settings, "autoCreateExpiryResources")
        || settings::get_address(target_settings, "expiryAddress")
            .is_some_and(|next| has_lossless_queue(observed, next));
    // The operator's own plan for the target deals with its expiry.
    let is_planned = !target.desired_settings.is_empty();
    if let Some(name) = settings::find_imposed_expiry(target_settings)
        && !(is_planned || target.has_requested_ttl || keeps_expired_messages)
    {
        return Outcome::Discarded(format!(
            "the {address_setting} {address} has {name} and no expiry queue"
        ));
    }
    for name in ["maxSizeMessages", "maxSizeBytes"] {
        if let Some(limit) = settings::get_positive(target_settings, name)
            && settings::fails_when_full(target_settings)
        {
            return Outcome::StoredUnlessFull(format!(
                "the {address_setting} {address} is capped by {name}={limit}"
            ));
        }
    }
    Outcome::Stored
}

fn plan_target(desired: &DesiredState, observed: &ObservedState, address: &str) -> AddressPlan {
    let is_source = |destination: &Destination| matches!(&destination.dead_letters, DeadLetters::Own(name) if name == address);
    if !observed.queues.contains_key(address) && desired.destinations.iter().any(is_source) {
        return AddressPlan::for_dead_letter_queue(observed, address);
    }
    let (bare_address, queue) = split_qualified_name(address);
    let name = queue.unwrap_or(bare_address);
    let mut destinations = desired.destinations.iter();
    match destinations
        .find(|destination| destination.name == name && destination.get_address() == bare_address)
    {
        Some(destination) => AddressPlan::for_destination(
            observed,
            destination,
            &Placement::new(desired, observed, destination),
        ),
        None => AddressPlan::from_observed(observed, address),
    }
}

fn has_lossless_queue(observed: &ObservedState, qualified_name: &str) -> bool {
    let (address, queue_name) = split_qualified_name(qualified_name);
    let address_settings = observed.get_settings(address);
    observed
        .list_queues_on(address)
        .filter(|queue| queue_name.is_none_or(|name| name == queue.name))
        .any(|queue| hazards::find_queue_hazard(queue, address_settings).is_none())
}

/// Changes `plan`, as far as its origin permits, so that the broker moves no message to where it would be
/// lost. Returns the hazard that remains, or that is only avoided by ignoring the spec.
///
/// With `accepts_loss`, the spec is never ignored.
pub fn protect_moved_messages(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
    plan: &mut AddressPlan,
    accepts_loss: bool,
) -> Option<String> {
    let queue_hazard = match &destination.dead_letters {
        DeadLetters::Own(queue) => {
            hazards::find_address_hazard(observed, &AddressPlan::for_dead_letter_queue(observed, queue))
        }
        DeadLetters::Shared(_) => find_shared_queue_hazard(desired, observed, destination),
        DeadLetters::Broker | DeadLetters::Never => None,
    };
    let route_hazard = if !plan.has_managed_dead_lettering {
        let rejection_hazard = protect_redelivered_messages(desired, observed, destination, plan);
        let expiry_hazard = protect_expired_messages(desired, observed, destination, plan);
        rejection_hazard.or(expiry_hazard)
    } else if matches!(destination.dead_letters, DeadLetters::Shared(_)) {
        protect_shared_queue(desired, observed, plan, accepts_loss)
    } else {
        None
    };
    queue_hazard.or(route_hazard)
}

/// Finds why the `deadLetterQueue` of `destination` may not store a copy that a sidecar sends to it.
fn find_shared_queue_hazard(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
) -> Option<String> {
    let address = placement::find_dead_letter_address(desired, observed, destination)?;
    let target = plan_target(desired, observed, &address);
    let hazard = hazards::find_address_hazard(observed, &target)
        .or_else(|| placement::find_send_hazard(observed, target.queue.as_ref()?))?;
    Some(format!("spec.deadLetterQueue: {hazard}"))
}

/// A cap is safe for the sidecar's dead letters, since it acknowledges only after its copy is confirmed.
fn protect_shared_queue(
    desired: &DesiredState,
    observed: &ObservedState,
    plan: &mut AddressPlan,
    accepts_loss: bool,
) -> Option<String> {
    let cap = match predict_outcome(desired, observed, &plan.effective_settings, Cause::Expiry) {
        Outcome::Stored => return None,
        Outcome::Discarded(hazard) => return Some(format!("spec.deadLetterQueue: {hazard}")),
        Outcome::StoredUnlessFull(cap) => cap,
    };
    plan.set("maxDeliveryAttempts", UNLIMITED);
    let expiry_setting = settings::find_imposed_expiry(&plan.effective_settings)?;
    if !accepts_loss {
        plan.disable_expiry();
    }
    Some(format!(
        "a message that expires (messageTTL, {expiry_setting}) while spec.deadLetterQueue is full is lost, and \
         {cap}: remove the limit or the TTL, or use the default dead-letter queue"
    ))
}

fn protect_redelivered_messages(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
    plan: &mut AddressPlan,
) -> Option<String> {
    let max_attempts = settings::get_number(&plan.effective_settings, "maxDeliveryAttempts")
        .unwrap_or(DEFAULT_MAX_DELIVERY_ATTEMPTS);
    if max_attempts <= 0 {
        return None;
    }
    let hazard = predict_outcome(desired, observed, &plan.effective_settings, Cause::Rejection).into_hazard();
    let is_unlimited_in_spec = destination.dead_letters == DeadLetters::Never;
    let should_override = match plan.origin {
        Origin::Created => is_unlimited_in_spec || hazard.is_some(),
        Origin::Adopted => is_unlimited_in_spec && hazard.is_some() && !plan.is_shared,
    };
    if should_override {
        plan.set("maxDeliveryAttempts", UNLIMITED);
        return None;
    }
    let advice = if plan.is_shared {
        "it is shared with other queues, so change these settings on the address"
    } else {
        "set deadLettering to Never, or to Queue with the default dead-letter queue"
    };
    Some(format!(
        "the address {} discards a message after maxDeliveryAttempts={max_attempts}, because {}: {advice}",
        plan.name, hazard?
    ))
}

fn protect_expired_messages(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
    plan: &mut AddressPlan,
) -> Option<String> {
    let expiry_setting = settings::find_imposed_expiry(&plan.effective_settings)?;
    let hazard = predict_outcome(desired, observed, &plan.effective_settings, Cause::Expiry).into_hazard()?;
    // A TTL without a dead-letter queue is a request to discard.
    if destination.settings.message_ttl.is_some() && destination.dead_letters.get_queue_name().is_none() {
        return None;
    }
    if plan.origin == Origin::Created {
        plan.disable_expiry();
        return None;
    }
    Some(format!(
        "the address {} discards messages after {expiry_setting}={}, because {hazard}: use the default \
         dead-letter queue, or ask for it with messageTTL and deadLettering: Broker",
        plan.name, plan.effective_settings[expiry_setting]
    ))
}
