//! Resolves a Queue or Topic: its name on the broker, its dead-letter queue and its settings.
//!
//! A resource keeps the name in its `status.name`, even if its tenant's prefix changes later.

use std::collections::BTreeSet;

use super::broker::TenantScope;
use super::topology::validate_topology;
use super::{build_not_found_error, validate_deletion_policy};
use crate::catalog::Catalog;
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::key::{Kind, ObjectKey};
use crate::model::{DeadLetters, Destination, Settings};
use crate::names;
use crate::spec::{
    DEAD_LETTER_NAME_MESSAGE, DeadLettering, DestinationSpec, QueueLimits, RESERVED_NAME_MESSAGE,
};

const DEAD_LETTER_QUEUE_FIELD: &str = "spec.deadLetterQueue";

/// A Queue or Topic that owns its name on a broker.
#[derive(Clone, Debug, PartialEq)]
pub struct ResolvedDestination {
    /// The Broker resource.
    pub broker: ObjectKey,
    /// The queue or topic to provision.
    pub destination: Destination,
    /// The address that clients without a sidecar use.
    pub address: String,
    /// Whether the tenant's `queueLimits` lowered a limit that the spec sets.
    pub is_capped: bool,
    /// Why its settings cannot be applied. An existing queue or topic stays in use with its previous settings.
    pub settings_error: Option<ResourceError>,
}

/// A valid name that a Queue or Topic requests. Another resource may have precedence for it.
pub(crate) struct NameClaim<'a> {
    pub name: String,
    pub spec: &'a DestinationSpec,
    pub scope: TenantScope<'a>,
}

impl Catalog {
    /// Resolves the Queue or Topic `key`.
    ///
    /// # Errors
    /// The resource or its Broker does not exist, its namespace is not a tenant, or its name is invalid or owned
    /// by another resource. An error in its settings is returned in [`ResolvedDestination::settings_error`] instead.
    pub fn resolve_destination(&self, key: &ObjectKey) -> Result<ResolvedDestination, ResourceError> {
        let claim = self.resolve_owned_name(key)?;
        let NameClaim { spec, scope, .. } = &claim;
        let dialect = get_dialect(scope.spec);
        let tenant_limits = scope.tenant.map(|tenant| tenant.queue_limits);
        let limits = tenant_limits.unwrap_or_default();
        let dead_letters = self.resolve_dead_letters(key, &claim);
        let destination = Destination {
            key: key.clone(),
            name: claim.name.clone(),
            routing: (key.kind == Kind::Topic).then_some(spec.routing.unwrap_or_default()),
            queue_type: spec.queue_type,
            address: spec.address.clone(),
            settings: build_settings(spec, limits),
            dead_letters: dead_letters.clone().unwrap_or(DeadLetters::Never),
            tenant_limits,
        };
        let validation_result = dead_letters
            .and_then(|_| validate_topology(&destination, &claim))
            .and_then(|()| dialect.validate_settings(&destination, scope.tenant.is_some()))
            .and_then(|()| validate_deletion_policy(spec.deletion_policy, scope.spec));
        Ok(ResolvedDestination {
            broker: scope.broker.clone(),
            address: dialect.format_public_address(&destination),
            destination,
            is_capped: exceeds_limits(spec, limits),
            settings_error: validation_result.err(),
        })
    }

    /// Resolves the Queue or Topic `key` for a resource that refers to it, so that an error names `key`.
    pub(super) fn resolve_reference(&self, key: &ObjectKey) -> Result<ResolvedDestination, ResourceError> {
        if self.get_destination_spec(key).is_none() {
            return Err(build_not_found_error(key));
        }
        self.resolve_destination(key)
            .map_err(|error| error.with_context(key))
    }

    /// Returns the name that the Queue or Topic `key` requests, without checking for conflicts.
    pub(crate) fn resolve_name(&self, key: &ObjectKey) -> Result<NameClaim<'_>, ResourceError> {
        let spec = self
            .get_destination_spec(key)
            .ok_or_else(|| build_not_found_error(key))?;
        let scope = self.resolve_tenant_scope(&spec.broker_ref.resolve_key(key), &key.namespace)?;
        if let Some(name) = self.get_entry(key).and_then(|entry| entry.assigned_name.clone()) {
            return Ok(NameClaim { name, spec, scope });
        }

        let prefix = match scope.tenant {
            Some(tenant) => tenant.name_prefix.replace("{namespace}", &key.namespace),
            None => String::new(),
        };
        let name = spec
            .name
            .clone()
            .unwrap_or_else(|| format!("{prefix}{}", key.name));
        validate_name(&name, key.kind, &prefix, &scope)?;
        if let Some(address) = &spec.address {
            validate_prefix("spec.address", address, &prefix, &scope)?;
            get_dialect(scope.spec)
                .validate_name(address)
                .map_err(|error| error.with_context("spec.address"))?;
        }
        Ok(NameClaim { name, spec, scope })
    }

    /// Returns the Broker that the Queue or Topic `key` refers to, whether or not that Broker exists.
    pub(super) fn get_destination_broker(&self, key: &ObjectKey) -> Option<ObjectKey> {
        Some(self.get_destination_spec(key)?.broker_ref.resolve_key(key))
    }

    /// Returns the Queue that the Queue or Topic `key` names in `spec.deadLetterQueue`.
    pub(super) fn get_dead_letter_queue_key(&self, key: &ObjectKey) -> Option<ObjectKey> {
        let name = self.get_destination_spec(key)?.dead_letter_queue.as_ref()?;
        Some(key.resolve_reference(Kind::Queue, None, name))
    }

    fn resolve_dead_letters(
        &self,
        key: &ObjectKey,
        claim: &NameClaim<'_>,
    ) -> Result<DeadLetters, ResourceError> {
        let Some(queue) = self.get_dead_letter_queue_key(key) else {
            let dialect = get_dialect(claim.scope.spec);
            return Ok(match claim.spec.dead_lettering {
                DeadLettering::Never => DeadLetters::Never,
                DeadLettering::Queue if dialect.get_built_in_routing(&claim.name).is_some() => {
                    DeadLetters::Own(names::derive_built_in_dead_letter_queue_name(&claim.name))
                }
                DeadLettering::Queue if dialect.is_provisioned() => {
                    DeadLetters::Own(names::derive_dead_letter_queue_name(&claim.name))
                }
                DeadLettering::Queue | DeadLettering::Broker => DeadLetters::Broker,
            });
        };
        let queue_claim = self
            .resolve_owned_name(&queue)
            .map_err(|error| error.with_context(DEAD_LETTER_QUEUE_FIELD))?;
        if queue_claim.scope.broker != claim.scope.broker {
            let message = format!(
                "{DEAD_LETTER_QUEUE_FIELD}: {queue} is on another Broker than {}",
                claim.scope.broker
            );
            return Err(ResourceError::new(Reason::Invalid, message));
        }
        if self.is_in_dead_letter_cycle(key) {
            let message =
                format!("{DEAD_LETTER_QUEUE_FIELD}: {queue} leads back to {key}, which forms a cycle");
            return Err(ResourceError::new(Reason::Invalid, message));
        }
        Ok(DeadLetters::Shared(queue_claim.name))
    }

    /// Returns true if following `spec.deadLetterQueue` from `key` leads back to `key`.
    fn is_in_dead_letter_cycle(&self, key: &ObjectKey) -> bool {
        let mut visited_keys = BTreeSet::new();
        let mut current_key = key.clone();
        while let Some(next_key) = self.get_dead_letter_queue_key(&current_key) {
            if next_key == *key {
                return true;
            }
            if !visited_keys.insert(next_key.clone()) {
                break;
            }
            current_key = next_key;
        }
        false
    }
}

/// Rejects a `name` that a resource of `kind` may not request. `prefix` is the tenant's, or empty.
fn validate_name(name: &str, kind: Kind, prefix: &str, scope: &TenantScope<'_>) -> Result<(), ResourceError> {
    let dialect = get_dialect(scope.spec);
    if kind == Kind::Topic && dialect.get_built_in_routing(name).is_some() {
        if scope.tenant.is_none() {
            return Ok(());
        }
        let message = format!(
            "the built-in topic {name} can be adopted only in the namespace of {}: adopt it there, and grant \
             access in its spec.allow",
            scope.broker
        );
        return Err(ResourceError::new(Reason::NotPermitted, message));
    }
    if kind == Kind::Queue && scope.tenant.is_none() && dialect.is_adoptable_reserved_queue(name) {
        return Ok(());
    }
    validate_prefix("spec.name", name, prefix, scope)?;

    // The dead-letter queue of `_qs` would be `_qs.dlq`, which has the reserved prefix.
    let violated_rule = if names::derive_dead_letter_queue_name(name).starts_with(names::RESERVED_PREFIX) {
        RESERVED_NAME_MESSAGE
    } else if kind == Kind::Topic && name.ends_with(names::DEAD_LETTER_SUFFIX) {
        DEAD_LETTER_NAME_MESSAGE
    } else {
        return dialect.validate_name(name);
    };
    let message = format!("the name {name:?} {violated_rule}");
    Err(ResourceError::new(Reason::Invalid, message))
}

/// Rejects a `name` that is outside the tenant's `prefix`, or is the default dead-letter queue of such a name.
fn validate_prefix(
    field: &str,
    name: &str,
    prefix: &str,
    scope: &TenantScope<'_>,
) -> Result<(), ResourceError> {
    if !name.starts_with(prefix) {
        let message = format!(
            "{field} must start with {prefix:?}, the namePrefix of this namespace on {}",
            scope.broker
        );
        return Err(ResourceError::new(Reason::NotPermitted, message));
    }
    if let Some(source_name) = name.strip_suffix(names::DEAD_LETTER_SUFFIX)
        && !source_name.starts_with(prefix)
    {
        let message = format!(
            "the name {name:?} is reserved for the dead letters of {source_name:?}, which is outside the \
             namePrefix {prefix:?}"
        );
        return Err(ResourceError::new(Reason::Invalid, message));
    }
    Ok(())
}

/// Returns the settings of `spec`, with each limit lowered to the tenant's.
fn build_settings(spec: &DestinationSpec, limits: QueueLimits) -> Settings {
    fn apply_limit<T: Ord>(requested: Option<T>, limit: Option<T>) -> Option<T> {
        requested.into_iter().chain(limit).min()
    }
    Settings {
        max_messages: apply_limit(spec.max_messages, limits.max_messages),
        max_bytes: apply_limit(spec.max_bytes, limits.max_bytes),
        message_ttl: apply_limit(spec.message_ttl, limits.message_ttl),
        when_full: spec.when_full,
        single_active_consumer: spec.single_active_consumer,
        native: spec.native.clone(),
    }
}

/// Returns true if `spec` sets a limit above the tenant's.
fn exceeds_limits(spec: &DestinationSpec, limits: QueueLimits) -> bool {
    fn exceeds_limit<T: Ord>(requested: Option<T>, limit: Option<T>) -> bool {
        requested
            .zip(limit)
            .is_some_and(|(requested, limit)| requested > limit)
    }
    exceeds_limit(spec.max_messages, limits.max_messages)
        || exceeds_limit(spec.max_bytes, limits.max_bytes)
        || exceeds_limit(spec.message_ttl, limits.message_ttl)
}
