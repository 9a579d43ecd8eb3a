//! Plans users, and the roles on addresses.
//!
//! A permission that a pod's previous config still uses is kept for `config_grace` after it was last needed.

use std::collections::BTreeSet;

use queueside_crds::dialects::artemis::format_qualified_name;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::{DeadLetters, EndpointAccess};
use queueside_crds::spec::ReplyTo;

use super::actions::Operation;
use super::address_plan::AddressPlan;
use super::lookups::format_wildcard_probe_address;
use super::observed::{ANYCAST, MULTICAST, UserRoles};
use super::plan::{Planner, StepOwner};
use super::roles::{
    self, ANYWHERE_ROLE, ISOLATED_MARKER, Markers, Roles, SAMPLE_ADDRESS, SAMPLE_TEMPORARY_QUEUE,
    SEND_REVOKED_MARKER, TEMPORARY_ROLE,
};
use super::settings::{REPLY_MATCH, SAMPLE_REPLY_ADDRESS};
use crate::provision::desired::{DesiredEndpoint, User};
use crate::provision::plan::Stage;

impl Planner<'_> {
    /// Plans the users of `endpoint`, and the roles that they need on addresses.
    pub fn plan_permissions(&mut self, endpoint: &DesiredEndpoint) {
        let DesiredEndpoint {
            key, access, users, ..
        } = endpoint;
        let owner = StepOwner {
            key,
            stage: Stage::Permissions,
        };
        let owner_before_users = StepOwner {
            key,
            stage: Stage::Subscriptions,
        };
        if !access.permissions.requests.is_empty() {
            self.plan_reply_addresses(owner, access);
        }
        self.plan_subscription_roles(owner_before_users, access);
        if users.is_empty() {
            return;
        }
        self.plan_destination_roles(owner_before_users, access);
        if let Err(error) = self.check_reply_to(access.permissions.reply_to) {
            self.plan.add_error(key, error);
        }
        match &self.observed.users {
            Ok(existing_users) => {
                for user in users {
                    self.plan_user(owner, user, access, existing_users);
                }
            }
            Err(error) => {
                let advice = "Artemis cannot create users without its properties login module or its basic \
                              security manager; set clientSecretRef on the Broker, or credentials here";
                self.plan.add_error(key, error.clone().with_context(advice));
            }
        }
    }

    fn plan_reply_addresses(&mut self, owner: StepOwner<'_>, access: &EndpointAccess) {
        if self.claim_object("settings", REPLY_MATCH) {
            let shared_owner = StepOwner {
                stage: Stage::Shared,
                ..owner
            };
            self.plan_settings(
                shared_owner,
                REPLY_MATCH,
                &AddressPlan::for_replies(self.observed),
                &Markers::new(),
            );
        }
        let inherited = self.observed.get_roles(SAMPLE_REPLY_ADDRESS);
        let reply_roles = roles::build_reply_roles(access, inherited, self.observed.broker.clustered);
        self.plan_roles(
            owner,
            roles::format_reply_match(&access.id.to_reply_name()),
            reply_roles,
        );
    }

    /// An address that was adopted unchanged gets the operator's roles when a user first needs them.
    fn plan_destination_roles(&mut self, owner: StepOwner<'_>, access: &EndpointAccess) {
        let observed = self.observed;
        let permissions = &access.permissions;
        let mut queues = Vec::new();
        for name in permissions.send_queues.union(&permissions.receive_queues) {
            match permissions.queue_addresses.get(name) {
                None => queues.push((name, ANYCAST)),
                Some(address)
                    if observed
                        .queues
                        .get(name)
                        .is_some_and(|queue| queue.address == *address) =>
                {
                    let markers = observed.get_markers(&format_qualified_name(address, name));
                    self.plan_queue_roles(owner, address, name, &markers);
                }
                Some(_) => {}
            }
        }
        let topics = permissions.send_topics.iter().map(|name| (name, MULTICAST));
        for (name, routing_type) in queues.into_iter().chain(topics) {
            if observed.has_address(name, routing_type) {
                self.plan_address_roles(owner, name, routing_type, &observed.get_markers(name));
            }
        }
    }

    /// Each subscription has a match of its own, so that its role reaches no other queue of the topic.
    fn plan_subscription_roles(&mut self, owner: StepOwner<'_>, access: &EndpointAccess) {
        for subscription in &access.permissions.subscriptions {
            let topic_roles = self.build_address_roles(&subscription.topic, MULTICAST, &Markers::new());
            let match_name = format_qualified_name(&subscription.topic, &subscription.queue);
            self.plan_roles(
                owner,
                match_name,
                roles::build_subscription_roles(&subscription.queue, &topic_roles),
            );
        }
    }

    /// Plans the roles on the address `name`, which record `markers`.
    pub fn plan_address_roles(
        &mut self,
        owner: StepOwner<'_>,
        name: &str,
        routing_type: &str,
        markers: &Markers,
    ) {
        let mut markers = markers.clone();
        if routing_type == ANYCAST && self.needs_isolation(name) {
            let queue_markers = markers.iter().filter(|marker| *marker == SEND_REVOKED_MARKER);
            self.plan_queue_roles(owner, name, name, &queue_markers.cloned().collect());
            markers.insert(ISOLATED_MARKER.to_owned());
        }
        self.plan_roles(
            owner,
            name.to_owned(),
            self.build_address_roles(name, routing_type, &markers),
        );
    }

    /// On the address `name`, the role for receiving would reach other queues, or be hidden by its queue's match.
    fn needs_isolation(&self, name: &str) -> bool {
        let observed = self.observed;
        let queue_match = format_qualified_name(name, name);
        observed.find_sibling(name, name).is_some()
            || self.addresses_with_siblings.contains(name)
            || observed.get_markers(name).contains(ISOLATED_MARKER)
            || observed.get_roles(&queue_match)
                != observed.get_roles(&format_wildcard_probe_address(&queue_match))
    }

    /// Plans the roles on the match of `queue` alone, which record `markers`.
    pub fn plan_queue_roles(&mut self, owner: StepOwner<'_>, address: &str, queue: &str, markers: &Markers) {
        let queue_match = format_qualified_name(address, queue);
        let queue_roles = roles::build_match_roles(
            roles::build_queue_roles(queue, markers),
            markers,
            self.observed.get_roles(&queue_match),
            self.observed
                .get_roles(&format_wildcard_probe_address(&queue_match)),
            &self.build_address_roles(address, ANYCAST, &Markers::new()),
        );
        self.plan_roles(owner, queue_match, queue_roles);
    }

    /// Records `markers` on `address`, and changes nobody's permissions there.
    pub fn plan_address_markers(&mut self, owner: StepOwner<'_>, address: &str, markers: &Markers) {
        let effective = self.observed.get_roles(address);
        let inherited = self.observed.get_roles(&format_wildcard_probe_address(address));
        let grants = roles::select_managed_grants(effective);
        let address_roles = roles::build_address_roles(grants, markers, effective, inherited);
        self.plan_roles(owner, address.to_owned(), address_roles);
    }

    /// Returns all roles that the address `name` of a Queue or Topic is to have.
    pub fn build_address_roles(&self, name: &str, routing_type: &str, markers: &Markers) -> Roles {
        let effective = self.observed.get_roles(name);
        let managed_roles = if routing_type == ANYCAST {
            roles::build_queue_roles(name, markers)
        } else if effective.contains_key(&roles::format_subscribe_role(name)) {
            roles::build_topic_roles(name, self.get_grace_deadline(effective.keys()))
        } else {
            roles::build_topic_roles(name, None)
        };
        let inherited = self.observed.get_roles(&format_wildcard_probe_address(name));
        roles::build_address_roles(managed_roles, markers, effective, inherited)
    }

    /// Returns the deadline that `role_names` record, or else a new one. Returns nothing once it has passed.
    fn get_grace_deadline<'a>(&self, role_names: impl IntoIterator<Item = &'a String>) -> Option<i64> {
        let now = self.desired.now.as_second();
        let grace_seconds = self.desired.config_grace.as_secs().try_into().unwrap_or(i64::MAX);
        let deadline = roles::find_deadline(role_names).unwrap_or(now.saturating_add(grace_seconds));
        Some(deadline).filter(|deadline| now < *deadline)
    }

    /// Gives the match `name` exactly `desired_roles`.
    pub fn plan_roles(&mut self, owner: StepOwner<'_>, name: String, desired_roles: Roles) {
        if self.claim_object("roles", &name)
            && !roles::are_equivalent(&desired_roles, self.observed.get_roles(&name))
        {
            self.add_step(owner, Operation::SetRoles(name, desired_roles));
        }
    }

    fn check_reply_to(&self, reply_to: ReplyTo) -> Result<(), ResourceError> {
        let is_granted = |address, role| roles::may_send(self.observed.get_roles(address), role);
        let advice = match reply_to {
            ReplyTo::Temporary if !is_granted(SAMPLE_TEMPORARY_QUEUE, TEMPORARY_ROLE) => format!(
                "set uuid-namespace (Artemis 2.42 or later) and let the role {TEMPORARY_ROLE} send to <that namespace>.#"
            ),
            ReplyTo::Anywhere if !is_granted(SAMPLE_ADDRESS, ANYWHERE_ROLE) => {
                format!("let the role {ANYWHERE_ROLE} send in the security-setting for #")
            }
            _ => return Ok(()),
        };
        let message = format!(
            "reply.to: {reply_to:?} needs a permission on unmanaged addresses: in broker.xml, {advice}"
        );
        Err(ResourceError::new(Reason::BrokerRefused, message))
    }

    fn plan_user(
        &mut self,
        owner: StepOwner<'_>,
        user: &User,
        access: &EndpointAccess,
        existing_users: &UserRoles,
    ) {
        let User { name, password } = user.clone();
        let mut roles = roles::build_user_roles(access);
        if let Some(password) = &password {
            roles.insert(roles::format_password_role(&name, &password.0));
        }
        let Some(current_roles) = existing_users.get(&name) else {
            if let Some(password) = password {
                self.add_step(
                    owner,
                    Operation::AddUser {
                        name,
                        password,
                        roles,
                    },
                );
            }
            return;
        };
        if password.is_none() {
            roles.extend(
                current_roles
                    .iter()
                    .filter(|role| roles::is_password_role(role))
                    .cloned(),
            );
        }
        self.keep_dead_letter_roles(access, current_roles, &mut roles);
        if *current_roles != roles {
            let disconnect = current_roles
                .difference(&roles)
                .any(|role| roles::outlasts_revocation(role));
            self.add_step(
                owner,
                Operation::ResetUser {
                    name,
                    password,
                    roles,
                    disconnect,
                },
            );
        }
    }

    /// A receiver that may no longer send to a `deadLetterQueue` forwards to it until its config is reloaded.
    fn keep_dead_letter_roles(
        &self,
        access: &EndpointAccess,
        current_roles: &BTreeSet<String>,
        roles: &mut BTreeSet<String>,
    ) {
        let Some(deadline) = self.get_grace_deadline(current_roles) else {
            return;
        };
        for entry in access.entries.iter().filter(|entry| entry.dead_letter.is_some()) {
            let DeadLetters::Shared(queue) = &entry.destination.dead_letters else {
                continue;
            };
            let role = roles::format_send_role(queue);
            if current_roles.contains(&role) && roles.insert(role) {
                roles.insert(roles::format_deadline_role(deadline));
            }
        }
    }

    /// Removes the user `name`, and closes its connections.
    pub fn remove_user(&mut self, owner: StepOwner<'_>, name: &str) {
        if self
            .observed
            .users
            .as_ref()
            .is_ok_and(|users| users.contains_key(name))
        {
            self.add_step(owner, Operation::RemoveUser(name.to_owned()));
        }
    }

    /// Removes the roles on the reply addresses under `reply_name`.
    pub fn remove_replies(&mut self, owner: StepOwner<'_>, reply_name: &str) {
        let match_name = roles::format_reply_match(reply_name);
        if roles::is_managed(self.observed.get_roles(&match_name)) {
            self.add_step(owner, Operation::RemoveRoles(match_name));
        }
    }
}
