//! The names and the permissions of roles.
//!
//! Artemis stores all permissions of an address as one value. So each address has a fixed role for each verb,
//! and only the roles that a user holds change. Roles that no user holds serve as the operator's records.
//!
//! These names are stored on brokers, so they can never change.

use std::collections::{BTreeMap, BTreeSet};

use queueside_crds::model::EndpointAccess;
use queueside_crds::names::{RESERVED_PREFIX, compute_short_hash};
use queueside_crds::spec::ReplyTo;
use serde_json::{Map, Value};

/// The permissions of each role, on one match.
pub type Roles = BTreeMap<String, BTreeSet<&'static str>>;

/// What the operator has recorded about an address: the names of the settings that it has set there, and the
/// `*_MARKER` flags.
pub type Markers = BTreeSet<String>;

/// The operator has made the queue exclusive.
pub const EXCLUSIVE_MARKER: &str = "exclusive";
/// The operator has set the queue's ring size.
pub const RING_MARKER: &str = "ringSize";
/// The operator has set the queue's filter.
pub const FILTER_MARKER: &str = "filter";
/// The flags that describe a queue, and not its address.
pub const QUEUE_MARKERS: [&str; 3] = [EXCLUSIVE_MARKER, RING_MARKER, FILTER_MARKER];
/// On the match of a queue that has an `address`: the operator created the queue.
pub const CREATED_MARKER: &str = "created";
/// The address has the settings of a Queue with an `address`, which was the only queue on it.
pub const SOLE_QUEUE_MARKER: &str = "soleQueue";
/// The role for receiving is on the match of the address's own queue, so that it reaches no other queue.
pub const ISOLATED_MARKER: &str = "isolated";
/// One of the managed lifecycle settings, which stands for all of them.
pub const LIFECYCLE_MARKER: &str = "autoCreateQueues";
/// The address existed before the operator took over its lifecycle.
pub const ADOPTED_MARKER: &str = "adopted";
/// No managed user may send to the queue.
pub const SEND_REVOKED_MARKER: &str = "sendRevoked";

/// All permissions, in the order in which `addSecuritySettings` takes them.
pub const PERMISSIONS: [&str; 12] = [
    SEND,
    "consume",
    "createDurableQueue",
    "deleteDurableQueue",
    "createNonDurableQueue",
    "deleteNonDurableQueue",
    "manage",
    "browse",
    CREATE_ADDRESS,
    "deleteAddress",
    "view",
    "edit",
];
const SEND: &str = "send";
const CREATE_ADDRESS: &str = "createAddress";
const RECEIVE: [&str; 2] = ["consume", "browse"];
const SUBSCRIBE: [&str; 3] = ["consume", "createNonDurableQueue", "deleteNonDurableQueue"];
/// A role needs some permission to be stored.
const RECORD: [&str; 1] = ["browse"];

/// The role for `reply.to: Temporary`. The broker's owner grants it, since it reaches unmanaged addresses.
pub const TEMPORARY_ROLE: &str = "_qs.temporary";
/// The role for `reply.to: Anywhere`. The broker's owner grants it too.
pub const ANYWHERE_ROLE: &str = "_qs.anywhere";
/// Shows whether the owner has granted [`TEMPORARY_ROLE`].
pub const SAMPLE_TEMPORARY_QUEUE: &str = "00000000-0000-4000-8000-000000000000";
/// Shows whether the owner has granted [`ANYWHERE_ROLE`].
pub const SAMPLE_ADDRESS: &str = "_qs.any";

/// Records that a match had no roles of its own, and keeps following the wildcards around it.
const INHERITS_ROLE: &str = "_qs.inherits";
/// Is followed by the [`Markers`], separated by dots.
const MARKERS_PREFIX: &str = "_qs.set.";
/// Is followed by the Unix time at which a revoked permission ends. It starts like a role for sending, so that
/// removing it from a user closes no connection.
const DEADLINE_PREFIX: &str = "_qs.send.until_";
const SEND_PREFIX: &str = "_qs.send.";
const PASSWORD_PREFIX: &str = "_qs.key.";

/// Returns a readable name that is safe in a properties file and in a comma-separated list.
fn format_role(verb: &str, name: &str) -> String {
    let sanitize = |character: char| {
        if character.is_ascii_alphanumeric() || matches!(character, '.' | '-') {
            character
        } else {
            '_'
        }
    };
    let readable_name: String = name.chars().take(48).map(sanitize).collect();
    format!(
        "{RESERVED_PREFIX}{verb}.{readable_name}.{}",
        compute_short_hash(name, 10)
    )
}

/// Returns the role that may send to the address `name`.
pub fn format_send_role(name: &str) -> String {
    format_role("send", name)
}

/// Returns the role that may create non-durable subscriptions of `name`.
pub fn format_subscribe_role(name: &str) -> String {
    format_role("subscribe", name)
}

/// Returns the role that records `deadline`, in Unix seconds.
pub fn format_deadline_role(deadline: i64) -> String {
    format!("{DEADLINE_PREFIX}{deadline}")
}

/// Returns the deadline that one of `role_names` records.
pub fn find_deadline<'a>(role_names: impl IntoIterator<Item = &'a String>) -> Option<i64> {
    role_names
        .into_iter()
        .find_map(|name| name.strip_prefix(DEADLINE_PREFIX)?.parse().ok())
}

/// Returns the match for one Endpoint's reply addresses.
pub fn format_reply_match(reply_name: &str) -> String {
    format!("{reply_name}.#")
}

/// Parses the result of `getRolesAsJSON`.
pub fn parse_roles(rows: &[Map<String, Value>]) -> Roles {
    let parse_row = |row: &Map<String, Value>| {
        let permissions = PERMISSIONS
            .into_iter()
            .filter(|name| row.get(*name) == Some(&Value::Bool(true)));
        Some((row.get("name")?.as_str()?.to_owned(), permissions.collect()))
    };
    rows.iter().filter_map(parse_row).collect()
}

fn collect_roles<const N: usize>(roles: [(String, &[&'static str]); N]) -> Roles {
    roles
        .into_iter()
        .map(|(name, permissions)| (name, permissions.iter().copied().collect()))
        .collect()
}

/// Returns the operator's roles on the address of the queue `name`, or on the match of that queue alone.
pub fn build_queue_roles(name: &str, markers: &Markers) -> Roles {
    let mut roles = Roles::new();
    if !markers.contains(ISOLATED_MARKER) {
        roles.extend(collect_roles([(format_role("receive", name), &RECEIVE)]));
    }
    if !markers.contains(SEND_REVOKED_MARKER) {
        roles.extend(collect_roles([
            (format_send_role(name), &[SEND]),
            (ANYWHERE_ROLE.into(), &[SEND]),
        ]));
    }
    roles
}

/// Returns the operator's roles on the address of a topic. Until `subscribe_deadline`, PerPod subscribers may
/// attach to the topic itself.
pub fn build_topic_roles(name: &str, subscribe_deadline: Option<i64>) -> Roles {
    let mut roles = collect_roles([(format_send_role(name), &[SEND])]);
    if let Some(deadline) = subscribe_deadline {
        roles.extend(collect_roles([
            (format_subscribe_role(name), &SUBSCRIBE),
            (format_deadline_role(deadline), &RECORD),
        ]));
    }
    roles
}

/// Returns all roles on the address for the PerPod subscribers of `topic`. It inherits none, since a wildcard
/// may admit clients that the topic does not.
pub fn build_per_pod_roles(topic: &str, markers: &Markers) -> Roles {
    let mut roles = collect_roles([(format_subscribe_role(topic), &SUBSCRIBE)]);
    insert_markers(&mut roles, markers);
    roles
}

/// Returns all roles on the ingress address of `target`, which has `target_roles`: whoever may send to the target may
/// send here, and nobody may consume.
pub fn build_ingress_roles(target: &str, target_roles: &Roles, markers: &Markers) -> Roles {
    let mut roles = select_foreign_roles(target_roles);
    roles.retain(|_, permissions| {
        permissions.retain(|permission| *permission == SEND);
        !permissions.is_empty()
    });
    roles.extend(collect_roles([(format_send_role(target), &[SEND])]));
    insert_markers(&mut roles, markers);
    roles
}

/// Returns all roles on the subscription `queue`, whose topic has `topic_roles`.
pub fn build_subscription_roles(queue: &str, topic_roles: &Roles) -> Roles {
    let mut roles = select_foreign_roles(topic_roles);
    roles.extend(collect_roles([(format_role("receive", queue), &RECEIVE)]));
    roles
}

/// Returns all roles on the reply addresses of `access`.
///
/// A reply to a deleted address fails, because the responder may not create it. But in a cluster the
/// responder's node has to create the address before it can forward the reply.
pub fn build_reply_roles(access: &EndpointAccess, inherited: &Roles, is_clustered: bool) -> Roles {
    let name = access.id.to_reply_name();
    let responder_permissions: &[&str] = if is_clustered {
        &[SEND, CREATE_ADDRESS]
    } else {
        &[SEND]
    };
    let mut roles = select_foreign_roles(inherited);
    if access.has_managed_user {
        for permissions in roles.values_mut() {
            permissions.retain(|permission| responder_permissions.contains(permission));
        }
        roles.retain(|_, permissions| !permissions.is_empty());
    }
    let requester_permissions = [SUBSCRIBE.as_slice(), &[CREATE_ADDRESS, "deleteAddress"]].concat();
    roles.extend(collect_roles([
        (format_subscribe_role(&name), &requester_permissions),
        (format_send_role(&name), responder_permissions),
        (ANYWHERE_ROLE.into(), responder_permissions),
    ]));
    roles
}

/// Returns all roles on an address. An exact match inherits nothing, so it repeats everybody else's roles.
pub fn build_address_roles(
    managed_roles: Roles,
    markers: &Markers,
    effective: &Roles,
    inherited: &Roles,
) -> Roles {
    build_match_roles(managed_roles, markers, effective, inherited, inherited)
}

/// Returns all roles on an exact match, whose name wildcards would give `wildcard_roles`. Unless it had roles of its
/// own, it repeats `fallback_roles`: those that the broker applies in its absence.
pub fn build_match_roles(
    managed_roles: Roles,
    markers: &Markers,
    effective: &Roles,
    wildcard_roles: &Roles,
    fallback_roles: &Roles,
) -> Roles {
    let uses_fallback =
        effective.contains_key(INHERITS_ROLE) || (!is_managed(effective) && effective == wildcard_roles);
    let mut roles = select_foreign_roles(if uses_fallback { fallback_roles } else { effective });
    roles.extend(managed_roles);
    insert_markers(&mut roles, markers);
    if uses_fallback {
        roles.insert(INHERITS_ROLE.to_owned(), RECORD.into());
    }
    roles
}

/// Returns the operator's roles among `roles` that grant something, without those that are only records.
pub fn select_managed_grants(roles: &Roles) -> Roles {
    let mut grants = roles.clone();
    grants.retain(|name, _| {
        name.starts_with(RESERVED_PREFIX) && name != INHERITS_ROLE && !name.starts_with(MARKERS_PREFIX)
    });
    grants
}

fn select_foreign_roles(roles: &Roles) -> Roles {
    let mut foreign_roles = roles.clone();
    foreign_roles.retain(|name, _| !name.starts_with(RESERVED_PREFIX));
    foreign_roles
}

/// Returns whether the operator has written the match that has `roles`.
pub fn is_managed(roles: &Roles) -> bool {
    roles
        .keys()
        .any(|name| name.starts_with(RESERVED_PREFIX) && !is_granted_by_owner(name))
}

fn is_granted_by_owner(role: &str) -> bool {
    role == TEMPORARY_ROLE || role == ANYWHERE_ROLE
}

fn insert_markers(roles: &mut Roles, markers: &Markers) {
    if !markers.is_empty() {
        let names: Vec<&str> = markers.iter().map(String::as_str).collect();
        roles.insert(format!("{MARKERS_PREFIX}{}", names.join(".")), RECORD.into());
    }
}

/// Returns the markers that `roles` record.
pub fn parse_markers(roles: &Roles) -> Markers {
    let lists = roles.keys().filter_map(|name| name.strip_prefix(MARKERS_PREFIX));
    lists
        .flat_map(|list| list.split('.'))
        .map(str::to_owned)
        .collect()
}

/// Compares without `view` and `edit`, which some releases store but do not show.
pub fn are_equivalent(left: &Roles, right: &Roles) -> bool {
    fn list_visible_grants(roles: &Roles) -> impl Iterator<Item = (&String, &str)> {
        let grants = roles
            .iter()
            .flat_map(|(name, permissions)| permissions.iter().map(move |permission| (name, *permission)));
        grants.filter(|(_, permission)| !matches!(*permission, "view" | "edit"))
    }
    list_visible_grants(left).eq(list_visible_grants(right))
}

/// Returns whether `roles` let `role` send.
pub fn may_send(roles: &Roles, role: &str) -> bool {
    roles
        .get(role)
        .is_some_and(|permissions| permissions.contains(SEND))
}

/// Returns the roles that the user of `access` needs.
pub fn build_user_roles(access: &EndpointAccess) -> BTreeSet<String> {
    let permissions = &access.permissions;
    let mut roles = BTreeSet::new();
    roles.extend(
        permissions
            .send_queues
            .union(&permissions.send_topics)
            .map(|name| format_send_role(name)),
    );
    roles.extend(
        permissions
            .requesters
            .iter()
            .map(|requester| format_send_role(&requester.to_reply_name())),
    );
    roles.extend(
        permissions
            .receive_queues
            .iter()
            .map(|name| format_role("receive", name)),
    );
    roles.extend(
        permissions
            .subscriptions
            .iter()
            .map(|subscription| format_role("receive", &subscription.queue)),
    );
    roles.extend(
        permissions
            .per_pod_topics
            .iter()
            .map(|name| format_subscribe_role(name)),
    );
    if !permissions.requests.is_empty() {
        roles.insert(format_subscribe_role(&access.id.to_reply_name()));
    }
    if permissions.reply_to >= ReplyTo::Temporary {
        roles.insert(TEMPORARY_ROLE.to_owned());
    }
    if permissions.reply_to >= ReplyTo::Anywhere {
        roles.insert(ANYWHERE_ROLE.to_owned());
    }
    roles
}

/// Returns the role that records which password a user has, since a password cannot be read back. It grants
/// nothing, and passwords are random, so the hash reveals nothing.
pub fn format_password_role(user: &str, password: &str) -> String {
    format!(
        "{PASSWORD_PREFIX}{}",
        compute_short_hash(&format!("{user}\n{password}"), 10)
    )
}

/// Returns whether `role` is from [`format_password_role`].
pub fn is_password_role(role: &str) -> bool {
    role.starts_with(PASSWORD_PREFIX)
}

/// Returns whether open links keep using `role` after it is revoked. Artemis checks the permission to send for
/// each message, and the others only when a link attaches.
pub fn outlasts_revocation(role: &str) -> bool {
    !role.starts_with(SEND_PREFIX) && !is_granted_by_owner(role)
}
