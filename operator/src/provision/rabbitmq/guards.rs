//! Keeps an Endpoint's user from routing messages between namespaces after its grant has ended.
//!
//! A user that may read one exchange and write to another can bind them, and RabbitMQ does not record who created
//! a binding. Before a user gets both permissions, the operator therefore records a guard: a binding from
//! [`GUARD_EXCHANGE`] to the source, whose key is the target's name. It routes nothing, because no client sends to
//! that exchange. Between a guarded pair, `plan` deletes every binding that the operator did not create.
//!
//! An entry that needs a new guard is refused while such a binding exists, so no older binding is ever deleted.

use queueside_crds::error::ResourceError;
use queueside_crds::model::{Destination, EndpointAccess, EntryAccess};
use serde_json::Value;

use super::bindings::parse_owned_binding;
use super::observed::{Arguments, Binding, DestinationType, ObservedState};

/// The source of all guards.
pub const GUARD_EXCHANGE: &str = "_qs.guards";
const GRANTEE_ARGUMENT: &str = "grantee";

/// An exchange, and a name to which a user can bind it. Permissions match that name on a queue too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guard<'a> {
    pub source: &'a str,
    pub target: &'a str,
    /// The target's namespace. A user can copy the operator's mark, but only this grantee can be genuine.
    pub grantee: &'a str,
}

impl<'a> Guard<'a> {
    /// Reads a binding from [`GUARD_EXCHANGE`].
    pub fn from_record(record: &'a Binding) -> Self {
        Self {
            source: &record.destination,
            target: &record.routing_key,
            grantee: record
                .arguments
                .get(GRANTEE_ARGUMENT)
                .and_then(Value::as_str)
                .unwrap_or_default(),
        }
    }

    /// Returns the binding that records this guard.
    pub fn to_record(self) -> Binding {
        Binding {
            destination_type: DestinationType::Exchange,
            arguments: Arguments::from([(GRANTEE_ARGUMENT.into(), self.grantee.into())]),
            ..Binding::new(GUARD_EXCHANGE, self.source, self.target)
        }
    }

    /// Whether the broker has its record.
    pub fn exists(self, observed: &ObservedState) -> bool {
        let records = observed.get_bindings_with_key(GUARD_EXCHANGE, self.target);
        records.iter().any(|record| Guard::from_record(record) == self)
    }

    /// Lists the bindings from `source` to `target` that the operator did not create.
    pub fn list_foreign_bindings(self, observed: &ObservedState) -> Vec<&Binding> {
        [DestinationType::Exchange, DestinationType::Queue]
            .into_iter()
            .flat_map(|destination_type| observed.iter_bindings_to(destination_type, self.target))
            .filter(|binding| binding.source == self.source)
            .filter(|binding| {
                parse_owned_binding(binding).is_none_or(|owned| owned.grantee != Some(self.grantee))
            })
            .collect()
    }
}

/// Whether a guard exists for the source and the destination of `binding`.
pub fn is_guarded(observed: &ObservedState, binding: &Binding) -> bool {
    let records = observed.get_bindings_with_key(GUARD_EXCHANGE, &binding.destination);
    records.iter().any(|record| record.destination == binding.source)
}

/// Returns the guard that a user needs if it has the permissions of both `reader` and `writer`.
fn find_guard<'a>(reader: &'a EntryAccess, writer: &'a EntryAccess) -> Option<Guard<'a>> {
    let (source, target): (&Destination, &Destination) = (&reader.destination, &writer.destination);
    let can_read = reader.permissions.per_pod_topics.contains(&source.name)
        || reader.permissions.receive_queues.contains(&source.name);
    let can_bind = can_read && writer.permissions.send_topics.contains(&target.name);
    let crosses_tenants = source.key.namespace != target.key.namespace
        && source.tenant_limits.or(target.tenant_limits).is_some();
    (can_bind && crosses_tenants).then_some(Guard {
        source: &source.name,
        target: &target.name,
        grantee: &target.key.namespace,
    })
}

/// Lists the guards that the user of `access` needs. A source that is a queue's name may not be an exchange's.
pub fn list_required_guards(access: &EndpointAccess) -> Vec<Guard<'_>> {
    let entries = if access.has_managed_user {
        &access.entries[..]
    } else {
        &[]
    };
    let find_guards = |reader| {
        entries
            .iter()
            .filter_map(move |writer| find_guard(reader, writer))
    };
    entries.iter().flat_map(find_guards).collect()
}

/// Refuses `entry`, one of the entries of `access`, if it needs a new guard that would delete a binding.
pub fn check_new_guards(
    observed: &ObservedState,
    access: &EndpointAccess,
    entry: &EntryAccess,
) -> Result<(), ResourceError> {
    let guards = (access.entries.iter())
        .flat_map(|sibling| [find_guard(entry, sibling), find_guard(sibling, entry)])
        .flatten();
    for guard in guards {
        if !guard.exists(observed) && !guard.list_foreign_bindings(observed).is_empty() {
            let Guard { source, target, .. } = guard;
            let message = format!(
                "this Endpoint could bind {source} to {target}, which belong to different namespaces, so the \
                 operator would have to delete the binding that exists between them: use two Endpoints, or declare \
                 it in the bindings of {target} and then delete it on the broker"
            );
            return Err(ResourceError::unsafe_configuration(message, None));
        }
    }
    Ok(())
}
