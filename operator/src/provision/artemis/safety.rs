//! Decides whether a destination or an entry keeps the promises on one node. Pure.
//!
//! The planner and the check of entries both use [`evaluate_destination`], so an entry is refused exactly when
//! its destination is, also when the destination is not part of the same batch.

use queueside_config::DeadLetter;
use queueside_crds::dialects::artemis::address_settings::{Rule, find_rule};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{DeadLetters, Destination, EntryAccess, SubscriptionQueue, Usage};
use queueside_crds::spec::Risk;

use super::address_plan::AddressPlan;
use super::dead_letters::{self, Cause, Outcome};
use super::observed::{ANYCAST, MULTICAST, ObservedState};
use super::placement::{self, Placement, build_immutable_error};
use super::{hazards, quotas, settings};
use crate::provision::desired::DesiredState;

/// The result of checking a Queue or Topic whose address can be used.
pub struct Evaluation {
    /// Its configuration, with all overrides.
    pub plan: AddressPlan,
    /// Why it is unsafe even so.
    pub refusal: Option<ResourceError>,
}

/// Plans and checks `destination`. Fails if an object of another type has its name.
pub fn evaluate_destination(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
) -> Result<Evaluation, ResourceError> {
    let placement = Placement::new(desired, observed, destination);
    check_existing_objects(desired, observed, destination, placement.routing_type)?;
    let (plan, hazard) = plan_and_find_hazard(desired, observed, destination, &placement);
    let hazard = hazards::find_broker_hazard(&observed.broker).or(hazard);
    let result = check_login(desired, observed, destination.tenant_limits.is_some())
        .and_then(|()| check_shared_settings(&plan, destination))
        .and_then(|()| check_dead_letter_queue_exists(desired, observed, destination))
        .and_then(|()| check_risk(desired, hazard, Risk::OperatorPolicy));
    Ok(Evaluation {
        plan,
        refusal: result.err(),
    })
}

/// Plans `destination`, and finds a hazard that remains in its own objects or on the route of its dead letters.
pub fn plan_and_find_hazard(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
    placement: &Placement,
) -> (AddressPlan, Option<String>) {
    let mut plan = AddressPlan::for_destination(observed, destination, placement);
    if let Some(owner) = placement::find_address_owner(desired, destination) {
        let owner_placement = Placement::new(desired, observed, owner);
        let (owner_plan, _) = plan_and_find_hazard(desired, observed, owner, &owner_placement);
        plan.effective_settings = owner_plan.effective_settings;
    }
    let accepts_loss = desired.allowed_risks.contains(&Risk::OperatorPolicy);
    let dead_letter_hazard =
        dead_letters::protect_moved_messages(desired, observed, destination, &mut plan, accepts_loss);
    let hazard = hazards::find_address_hazard(observed, &plan)
        .or(dead_letter_hazard)
        .or_else(|| quotas::find_unenforceable_limit(destination));
    (plan, hazard)
}

/// Fails if `destination` or its default dead-letter queue cannot be created beside the node's objects.
fn check_existing_objects(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
    routing_type: &str,
) -> Result<(), ResourceError> {
    let is_addressed = destination.address.is_some();
    if is_addressed {
        placement::check_addressed_queue(observed, destination, routing_type)?;
    } else {
        check_address_type(observed, &destination.name, routing_type)?;
    }
    if routing_type == ANYCAST {
        placement::check_new_anycast_queue(
            observed,
            destination.get_address(),
            &destination.name,
            is_addressed,
        )?;
        placement::check_desired_siblings(desired, observed, destination)?;
    }
    if let DeadLetters::Own(queue) = &destination.dead_letters {
        check_address_type(observed, queue, ANYCAST)?;
        placement::check_new_anycast_queue(observed, queue, queue, false)?;
    }
    Ok(())
}

/// Fails if the spec needs an address setting that a shared address does not already have.
fn check_shared_settings(plan: &AddressPlan, destination: &Destination) -> Result<(), ResourceError> {
    if !plan.is_shared {
        return Ok(());
    }
    let mut requested = plan.clone();
    requested.desired_settings.clear();
    requested.apply_spec(destination);
    let mut changes = requested.desired_settings;
    changes.retain(|name, value| !settings::has_value(&plan.effective_settings, name, value));
    if changes.is_empty() {
        return Ok(());
    }
    let find_field = |name: &String| match find_rule(name) {
        Some(Rule::Field(field)) => Some(field.to_owned()),
        _ => destination
            .settings
            .native
            .contains_key(name)
            .then(|| format!("native.{name}")),
    };
    let field = changes
        .keys()
        .find_map(find_field)
        .unwrap_or_else(|| "whenFull: Reject".to_owned());
    let message = format!(
        "{field} would apply to all of the address {}, which is multicast or has other queues: remove it, or set \
         it on the address",
        plan.name
    );
    Err(ResourceError::new(Reason::Unsupported, message))
}

/// Checks `entry`, and stops it from rejecting messages that the broker would then lose.
pub fn check_entry(
    desired: &DesiredState,
    observed: &ObservedState,
    is_tenant: bool,
    entry: &mut EntryAccess,
) -> Result<(), ResourceError> {
    let Evaluation { plan, refusal } = evaluate_destination(desired, observed, &entry.destination)?;
    if entry.dead_letter == Some(DeadLetter::Reject)
        && entry.usage != Usage::PerPodSubscription
        && dead_letters::predict_outcome(desired, observed, &plan.effective_settings, Cause::Rejection)
            != Outcome::Stored
    {
        entry.dead_letter = Some(DeadLetter::Refuse);
    }
    check_login(desired, observed, is_tenant)?;
    // Reading dead letters does not depend on the source, and is how a user recovers from its faults.
    if let Some(refusal) = refusal.filter(|_| entry.usage != Usage::ReceiveDeadLetters) {
        return Err(refusal);
    }
    match &entry.usage {
        // A reply queue and a PerPod subscription each have a single link, so they have no delivery race.
        Usage::Send | Usage::Request => {
            let hazard = plan
                .queue
                .and_then(|queue| placement::find_send_hazard(observed, &queue));
            return check_risk(desired, hazard, Risk::OperatorPolicy);
        }
        Usage::PerPodSubscription => return Ok(()),
        Usage::SharedSubscription(subscription) => check_subscription(desired, observed, subscription)?,
        Usage::Receive | Usage::ReceiveDeadLetters => {}
    }
    check_risk(desired, observed.delivery_race.clone(), Risk::DeliveryRace)
}

/// Fails if the address or the queue `name` exists and cannot serve as `routing_type`.
pub fn check_address_type(
    observed: &ObservedState,
    name: &str,
    routing_type: &str,
) -> Result<(), ResourceError> {
    if observed
        .addresses
        .get(name)
        .is_some_and(|address| !address.has_routing_type(routing_type))
    {
        return Err(build_immutable_error(format!(
            "the broker has an address {name} that is not {routing_type}"
        )));
    }
    match observed
        .queues
        .get(name)
        .filter(|queue| routing_type == ANYCAST && !queue.is_jms_queue())
    {
        Some(queue) if !queue.durable => Err(build_immutable_error(format!(
            "the broker's queue {name} is not durable"
        ))),
        Some(queue) => {
            let message = format!(
                "the broker's queue {name} is {0} on the address {1}: adopt it with address: {1}, or use another name",
                queue.routing_type, queue.address
            );
            Err(ResourceError::new(Reason::Immutable, message))
        }
        None => Ok(()),
    }
}

/// Fails if the queue `name` exists and is not a durable subscription of `topic`.
pub fn check_subscription_type(
    observed: &ObservedState,
    topic: &str,
    name: &str,
) -> Result<(), ResourceError> {
    check_address_type(observed, topic, MULTICAST)?;
    match observed.queues.get(name) {
        Some(queue) if queue.address != topic || queue.routing_type != MULTICAST || !queue.durable => {
            Err(build_immutable_error(format!(
                "the broker's queue {name} is not a durable subscription of {topic}"
            )))
        }
        _ => Ok(()),
    }
}

/// The planner resets a subscription's mutable attributes, so only the immutable ones can be unsafe.
fn check_subscription(
    desired: &DesiredState,
    observed: &ObservedState,
    subscription: &SubscriptionQueue,
) -> Result<(), ResourceError> {
    check_subscription_type(observed, &subscription.topic, &subscription.queue)?;
    let Some(mut queue) = observed.queues.get(&subscription.queue).cloned() else {
        return Ok(());
    };
    queue.reset_lossy_attributes();
    queue.non_destructive = Some(false);
    let hazard = hazards::find_queue_hazard(&queue, observed.get_settings(&subscription.topic));
    check_risk(desired, hazard, Risk::OperatorPolicy)
}

fn check_login(
    desired: &DesiredState,
    observed: &ObservedState,
    is_tenant: bool,
) -> Result<(), ResourceError> {
    let cause = observed.anonymous_login.as_ref().filter(|_| is_tenant);
    let hazard = cause.map(|cause| format!("tenants could read each other's queues: {cause}"));
    check_risk(desired, hazard, Risk::AnonymousLogin)
}

fn check_dead_letter_queue_exists(
    desired: &DesiredState,
    observed: &ObservedState,
    destination: &Destination,
) -> Result<(), ResourceError> {
    let DeadLetters::Shared(name) = &destination.dead_letters else {
        return Ok(());
    };
    if observed.queues.contains_key(name) || desired.destinations.iter().any(|planned| planned.name == *name)
    {
        return Ok(());
    }
    Err(ResourceError::new(
        Reason::Waiting,
        format!("spec.deadLetterQueue: the queue {name} is not on the broker yet"),
    ))
}

fn check_risk(desired: &DesiredState, hazard: Option<String>, risk: Risk) -> Result<(), ResourceError> {
    match hazard {
        Some(hazard) if !desired.allowed_risks.contains(&risk) => {
            Err(ResourceError::unsafe_configuration(hazard, Some(risk)))
        }
        _ => Ok(()),
    }
}
