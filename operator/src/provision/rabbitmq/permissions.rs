//! An Endpoint's users, and the three patterns that limit what they may do.
//!
//! Each requester has a direct exchange that only it may read, and binds its reply queues to it with random
//! keys. Every responder may write to all of those exchanges, but reaches a reply queue only with a key that it
//! has received in a request. No pattern therefore depends on the number of requesters.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use queueside_crds::dialects::rabbitmq::{DYNAMIC_QUEUE_PREFIX, format_send_exchange};
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model;
use queueside_crds::names::{EndpointId, REPLY_PREFIX};
use queueside_crds::spec::ReplyTo;
use sha2::{Digest, Sha256};

use super::actions::Action;
use super::observed::{Accounts, Permissions, User};
use super::version::Version;
use crate::provision::desired;
use crate::provision::plan::Effect;

/// RabbitMQ checks a permission only when a link attaches, so revoking one requires closing the user's
/// connections. The user has this tag from before the revocation until after that, so a crash skips neither.
const REVOCATION_TAG: &str = "queueside-losing-rights";
const EMPTY_PATTERN: &str = "^$";

/// Returns a pattern that matches only `text`. It contains no `|`, so a list of them can be split again.
pub fn escape_pattern(text: &str) -> String {
    let mut pattern = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '|' => pattern.push_str(r"\x7c"),
            '_' | '-' | '<' | '>' => pattern.push(character),
            _ if character.is_ascii_punctuation() => pattern.extend(['\\', character]),
            _ => pattern.push(character),
        }
    }
    pattern
}

fn format_prefix_pattern(prefix: &str) -> String {
    format!("{}.*", escape_pattern(prefix))
}

fn join_alternatives(alternatives: BTreeSet<String>) -> String {
    if alternatives.is_empty() {
        return EMPTY_PATTERN.into();
    }
    format!("^({})$", Vec::from_iter(alternatives).join("|"))
}

fn split_alternatives(pattern: &str) -> impl Iterator<Item = &str> {
    let list = pattern
        .strip_prefix("^(")
        .and_then(|rest| rest.strip_suffix(")$"));
    list.unwrap_or(pattern)
        .split('|')
        .filter(|alternative| *alternative != EMPTY_PATTERN)
}

/// Returns the patterns that give `user`, a user of `endpoint`, exactly `granted`.
pub fn build_permissions(user: &str, endpoint: &EndpointId, granted: &model::Permissions) -> Permissions {
    let mut configure = BTreeSet::new();
    let mut write = BTreeSet::new();
    let mut read = BTreeSet::new();
    write.extend(
        granted
            .send_queues
            .iter()
            .map(|queue| escape_pattern(&format_send_exchange(queue))),
    );
    write.extend(granted.send_topics.iter().map(|topic| escape_pattern(topic)));
    read.extend(granted.receive_queues.iter().map(|queue| escape_pattern(queue)));
    read.extend(granted.per_pod_topics.iter().map(|topic| escape_pattern(topic)));
    read.extend(
        granted
            .subscriptions
            .iter()
            .map(|subscription| escape_pattern(&subscription.queue)),
    );
    if !granted.reply_destinations.is_empty() {
        write.insert(format_prefix_pattern(REPLY_PREFIX));
    }
    if granted.reply_to >= ReplyTo::Temporary {
        write.insert(escape_pattern("amq.default"));
    }
    if !granted.requests.is_empty() {
        read.insert(escape_pattern(&endpoint.to_reply_name()));
    }
    if !granted.requests.is_empty() || !granted.per_pod_topics.is_empty() {
        let dynamic_queues = format_prefix_pattern(&format!(
            "{DYNAMIC_QUEUE_PREFIX}{}",
            endpoint.to_container_prefix()
        ));
        for alternatives in [&mut configure, &mut write, &mut read] {
            alternatives.insert(dynamic_queues.clone());
        }
    }
    Permissions {
        user: user.to_owned(),
        configure: join_alternatives(configure),
        write: join_alternatives(write),
        read: join_alternatives(read),
    }
}

/// Fails if a pattern for `granted` is longer than `version` accepts.
pub fn check_pattern_length(
    endpoint: &EndpointId,
    granted: &model::Permissions,
    version: Version,
) -> Result<(), ResourceError> {
    let permissions = build_permissions("", endpoint, granted);
    let max_bytes = version.get_max_pattern_bytes();
    for (verb, pattern) in [("write", &permissions.write), ("read", &permissions.read)] {
        if pattern.len() > max_bytes {
            let message = format!(
                "the {verb} permission pattern needs {} bytes, and RabbitMQ {version} accepts {max_bytes}: \
                 split the Endpoint, or use shorter names",
                pattern.len()
            );
            return Err(ResourceError::new(Reason::LimitExceeded, message));
        }
    }
    Ok(())
}

/// A single reply exchange does not count: a responder keeps it through the pattern for all of them, and a
/// requester that loses its own also loses its dynamic queues or a destination.
fn revokes_permission(old: &Permissions, new: &Permissions) -> bool {
    let reply_prefix = escape_pattern(REPLY_PREFIX);
    let is_single_reply_exchange = |alternative: &str| {
        alternative
            .strip_prefix(&reply_prefix)
            .is_some_and(|rest| rest != ".*")
    };
    [
        (&old.configure, &new.configure),
        (&old.write, &new.write),
        (&old.read, &new.read),
    ]
    .into_iter()
    .any(|(old_pattern, new_pattern)| {
        let kept: BTreeSet<&str> = split_alternatives(new_pattern).collect();
        split_alternatives(old_pattern)
            .any(|alternative| !kept.contains(alternative) && !is_single_reply_exchange(alternative))
    })
}

/// The salt is derived from the name, so that hashes can be compared. Passwords are random and never reused.
fn build_user(name: &str, password: &str) -> User {
    let salt = &Sha256::digest(name)[..4];
    let hash = Sha256::new().chain_update(salt).chain_update(password).finalize();
    User {
        name: name.to_owned(),
        password_hash: Some(STANDARD.encode([salt, &hash[..]].concat())),
        hashing_algorithm: Some("rabbit_password_hashing_sha256".into()),
        tags: Vec::new(),
    }
}

/// Returns the steps that give `user` its password and `permissions`, each with its effect and description.
pub fn plan_user(
    user: &desired::User,
    permissions: Permissions,
    accounts: &Accounts,
) -> Vec<(Effect, String, Action)> {
    let name = &user.name;
    let old_user = accounts.users.get(name);
    let final_user = match (&user.password, old_user) {
        (Some(password), _) => build_user(name, &password.0),
        (None, Some(old_user)) => User {
            tags: Vec::new(),
            ..old_user.clone()
        },
        (None, None) => return Vec::new(),
    };
    let old_permissions = accounts.permissions.get(name);
    let is_revoking = old_user.is_some_and(|old_user| old_user.tags.iter().any(|tag| tag == REVOCATION_TAG))
        || old_permissions.is_some_and(|old_permissions| revokes_permission(old_permissions, &permissions));
    let select_effect = |exists: bool| if exists { Effect::Update } else { Effect::Create };
    let mut steps = Vec::new();
    let mut initial_user = final_user.clone();
    if is_revoking {
        initial_user.tags.push(REVOCATION_TAG.into());
    }
    if old_user != Some(&initial_user) {
        steps.push((
            select_effect(old_user.is_some()),
            format!("user {name}"),
            Action::PutUser(initial_user),
        ));
    }
    if old_permissions != Some(&permissions) {
        let description = format!(
            "permissions of {name}: write {}, read {}",
            permissions.write, permissions.read
        );
        steps.push((
            select_effect(old_permissions.is_some()),
            description,
            Action::PutPermissions(permissions),
        ));
    }
    if is_revoking {
        let description = format!("connections of {name}, which has lost a permission");
        steps.push((
            Effect::Remove,
            description,
            Action::CloseConnections { user: name.clone() },
        ));
        steps.push((
            Effect::Update,
            format!("user {name}"),
            Action::PutUser(final_user),
        ));
    }
    steps
}
