//! Computes the policy definition that gives a queue the settings of its spec.

use queueside_crds::dialects::rabbitmq::DEAD_LETTER_EXCHANGE;
use queueside_crds::error::ResourceError;
use queueside_crds::model::{BROKER_DELIVERY_LIMIT, DeadLetters, Settings};
use queueside_crds::spec::{BrokerType, WhenFull};
use serde_json::{Value, json};

use super::arguments::{NO_DELIVERY_LIMIT, build_managed_route, check_arguments, create_immutable_error};
use super::{QueuePlanner, QueueRequest};
use crate::provision::rabbitmq::effective::EffectiveSettings;
use crate::provision::rabbitmq::keys::{
    self, ACQUIRED_LIMIT, DEAD_LETTER_EXCHANGE_KEY, DELIVERY_LIMIT, DROP_HEAD, EXPIRES, Impact, MAX_LENGTH,
    MAX_LENGTH_BYTES, MESSAGE_TTL, OVERFLOW, REJECT_PUBLISH,
};
use crate::provision::rabbitmq::observed::QueueType;
use crate::provision::rabbitmq::routing::Cause;
use crate::provision::rabbitmq::safety::{QueueRole, find_route};

impl<'a> QueuePlanner<'a, '_> {
    /// Returns the settings that the spec asks for. Fails if it contradicts the queue's declaration.
    pub(super) fn apply_spec(&self) -> Result<EffectiveSettings<'a>, ResourceError> {
        let mut effective = self.inherited.clone();
        let QueueRole::Primary(settings, dead_letters) = self.request.role else {
            override_dead_letter_queue(&mut effective);
            return Ok(effective);
        };
        check_arguments(self.request, settings, &self.inherited)?;
        if self.is_managed {
            effective.definition.retain(|key, _| {
                keys::get_policy_key_impact(key) != Impact::Discards
                    && ![EXPIRES, DELIVERY_LIMIT, ACQUIRED_LIMIT].contains(&key.as_str())
            });
        }
        let needs_managed_route = self.needs_managed_route(dead_letters);
        self.apply_overflow(&mut effective, settings, needs_managed_route)?;
        if needs_managed_route {
            self.apply_managed_route(&mut effective)?;
        }
        if self.is_managed && !self.keeps_expired_messages(&effective, dead_letters) {
            effective.definition.remove(MESSAGE_TTL);
        }
        apply_limits(&mut effective, settings)?;
        Ok(effective)
    }

    fn keeps_expired_messages(&self, effective: &EffectiveSettings<'_>, dead_letters: &DeadLetters) -> bool {
        let QueueRequest { name, role, .. } = self.request;
        let is_unlimited = |target: &String| self.context.find_target_limit(target, dead_letters).is_none();
        find_route(self.context.observed, name, role, effective, Cause::Expiry)
            .is_ok_and(|targets| effective.dead_letters_at_least_once() || targets.iter().all(is_unlimited))
    }

    fn apply_overflow(
        &self,
        effective: &mut EffectiveSettings<'_>,
        settings: &Settings,
        needs_managed_route: bool,
    ) -> Result<(), ResourceError> {
        let overflow = effective
            .get_without_operator_policy(OVERFLOW)
            .and_then(Value::as_str);
        let is_rejecting = effective.is_rejecting_overflow(overflow);
        if settings.when_full == WhenFull::DropOldest {
            return if is_rejecting {
                set(effective, OVERFLOW, json!(DROP_HEAD), "whenFull")
            } else {
                Ok(())
            };
        }
        if is_rejecting {
            return Ok(());
        }
        if self.is_managed || settings.max_messages.is_some() || settings.max_bytes.is_some() {
            return set(effective, OVERFLOW, json!(REJECT_PUBLISH), "whenFull");
        }
        // Other clients rely on what the queue does at a limit of its own, so that is refused and not overridden.
        let has_own_limit = [MAX_LENGTH, MAX_LENGTH_BYTES]
            .into_iter()
            .any(|key| effective.get_without_operator_policy(key).is_some());
        if !has_own_limit && (needs_managed_route || effective.get_length_limit().is_some()) {
            effective
                .definition
                .insert(OVERFLOW.into(), json!(REJECT_PUBLISH));
        }
        Ok(())
    }

    /// An adopted queue keeps a route of its own in place of the default dead-letter queue, and one that already
    /// ends in its `deadLetterQueue`. Any queue keeps a route that `native` sets.
    fn needs_managed_route(&self, dead_letters: &DeadLetters) -> bool {
        let QueueRequest { name, role, .. } = self.request;
        let find_own_route = || {
            find_route(
                self.context.observed,
                name,
                role,
                &self.inherited,
                Cause::Rejection,
            )
        };
        match dead_letters {
            DeadLetters::Broker | DeadLetters::Never => false,
            _ if role.has_native_route() => false,
            _ if self.is_managed => true,
            DeadLetters::Own(_) => {
                self.inherited.get_argument(DEAD_LETTER_EXCHANGE_KEY).is_none() && find_own_route().is_err()
            }
            DeadLetters::Shared(target) => {
                let old_exchange = self
                    .old_policy
                    .and_then(|policy| policy.definition.get(DEAD_LETTER_EXCHANGE_KEY));
                old_exchange.is_some_and(|exchange| exchange == DEAD_LETTER_EXCHANGE)
                    || !find_own_route().is_ok_and(|targets| targets.contains(target))
            }
        }
    }

    fn apply_managed_route(&self, effective: &mut EffectiveSettings<'_>) -> Result<(), ResourceError> {
        for (key, value) in build_managed_route(self.request.name, effective.queue_type) {
            set(effective, key, value, "deadLetterQueue")?;
        }
        if effective.queue_type == QueueType::Quorum
            && effective.get_without_operator_policy(DELIVERY_LIMIT).is_none()
        {
            effective
                .definition
                .insert(DELIVERY_LIMIT.into(), json!(BROKER_DELIVERY_LIMIT));
        }
        Ok(())
    }
}

/// A default dead-letter queue inherits no key that limits it or removes messages from it.
fn override_dead_letter_queue(effective: &mut EffectiveSettings<'_>) {
    effective
        .definition
        .retain(|key, _| keys::get_policy_key_impact(key) == Impact::Harmless);
    if effective.get_length_limit().is_some() && !effective.rejects_when_full() {
        effective
            .definition
            .insert(OVERFLOW.into(), json!(REJECT_PUBLISH));
    }
    disable_delivery_limit(effective);
}

/// Removes the limit of a quorum queue, unless an argument sets it.
pub fn disable_delivery_limit(effective: &mut EffectiveSettings<'_>) {
    if effective.queue_type != QueueType::Quorum {
        return;
    }
    effective.definition.remove(ACQUIRED_LIMIT);
    effective.definition.remove(DELIVERY_LIMIT);
    if effective.get_argument(DELIVERY_LIMIT).is_none() {
        effective
            .definition
            .insert(DELIVERY_LIMIT.into(), json!(NO_DELIVERY_LIMIT));
    }
}

fn apply_limits(effective: &mut EffectiveSettings<'_>, settings: &Settings) -> Result<(), ResourceError> {
    for (key, limit, field) in [
        (MAX_LENGTH, settings.max_messages, "maxMessages"),
        (
            MAX_LENGTH_BYTES,
            settings.max_bytes.map(|size| size.bytes),
            "maxBytes",
        ),
        (
            MESSAGE_TTL,
            settings.message_ttl.map(|ttl| ttl.millis),
            "messageTTL",
        ),
    ] {
        if let Some(limit) = limit {
            set(effective, key, json!(limit), field)?;
        }
    }
    for (key, value) in settings.native.iter().filter(|(key, _)| !key.starts_with("x-")) {
        let field = format!("native.{key}");
        if !keys::is_supported(key, effective.queue_type) {
            let queue_type = format!("{:?}", effective.queue_type).to_lowercase();
            let advice = format!("{queue_type} queues ignore a policy that has this key");
            return Err(ResourceError::unsupported(field, BrokerType::RabbitMQ, &advice));
        }
        set(effective, key, value.clone(), &field)?;
    }
    Ok(())
}

/// Sets `key` through the policy. Fails with the name of the spec's `field` if an argument takes precedence.
fn set(
    effective: &mut EffectiveSettings<'_>,
    key: &str,
    value: Value,
    field: &str,
) -> Result<(), ResourceError> {
    if effective.get_without_operator_policy(key) != Some(&value) {
        effective.definition.insert(key.to_owned(), value.clone());
    }
    if effective.get_without_operator_policy(key) != Some(&value) {
        return Err(create_immutable_error(
            field,
            &format!("x-{key}"),
            &effective.arguments,
        ));
    }
    Ok(())
}
