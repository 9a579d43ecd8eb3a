//! Plans what an Endpoint needs: exchanges for its sends and replies, its subscriptions and its users.

use queueside_crds::dialects::rabbitmq::{DYNAMIC_QUEUE_PREFIX, build_bindings};
use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use queueside_crds::model::{Destination, EntryAccess, Subscription, Usage};

use super::{Planner, quota};
use crate::provision::desired::DesiredEndpoint;
use crate::provision::plan::Stage;
use crate::provision::rabbitmq::dynamic_queues::{
    build_dynamic_queue_definition, get_dynamic_queue_settings, needs_dynamic_queue_policy,
};
use crate::provision::rabbitmq::entry::check_management_user;
use crate::provision::rabbitmq::exchange::build_subscription_settings;
use crate::provision::rabbitmq::guards::{GUARD_EXCHANGE, Guard, list_required_guards};
use crate::provision::rabbitmq::observed::{Binding, QueueType};
use crate::provision::rabbitmq::permissions::{build_permissions, check_pattern_length, plan_user};
use crate::provision::rabbitmq::queue::Scope;
use crate::provision::rabbitmq::safety::QueueRole;

/// Overrides foreign policies on all reply queues and PerPod subscriptions.
const DYNAMIC_QUEUE_POLICY: &str = "_qs.dynamic-queues";

impl Planner<'_> {
    /// Plans everything that `endpoint` needs, and records its errors.
    pub(super) fn plan_endpoint(&mut self, endpoint: &DesiredEndpoint) {
        let DesiredEndpoint {
            key: owner, access, ..
        } = endpoint;
        for queue in &access.permissions.send_queues {
            if self.steps.will_have_queue(queue) {
                let result = self.plan_send_exchange(Stage::Links, owner, queue, None);
                self.steps.record_result(owner, result);
            }
        }
        for entry in &access.entries {
            self.plan_consumed_queue(owner, entry);
        }
        let result = self.plan_dynamic_queues(endpoint);
        self.steps.record_result(owner, result);
        for subscription in &access.subscriptions {
            let result = self.plan_subscription(owner, subscription);
            self.steps.record_result(owner, result);
        }
        for revoked in &access.revoked_subscriptions {
            let old_bindings = self
                .context
                .observed
                .list_bindings_between(&revoked.topic, &revoked.queue);
            self.steps
                .replace_bindings(Stage::Removals, owner, old_bindings, &[]);
        }
        let result = self
            .plan_guards(endpoint)
            .and_then(|()| self.plan_users(endpoint));
        self.steps.record_result(owner, result);
    }

    /// Disables a lossy delivery limit of a queue whose own resource is not in this batch.
    fn plan_consumed_queue(&mut self, owner: &ObjectKey, entry: &EntryAccess) {
        let Destination {
            name,
            settings,
            dead_letters,
            ..
        } = &entry.destination;
        if entry.usage == Usage::Receive && self.context.observed.queues.contains_key(name) {
            let request = self.create_request(name, QueueRole::Primary(settings, dead_letters));
            // `check_entry` has reported any error of this queue.
            let _ = self.plan_queue(Stage::Links, owner, request, Scope::Consumers);
        }
    }

    fn plan_dynamic_queues(&mut self, endpoint: &DesiredEndpoint) -> Result<(), ResourceError> {
        let DesiredEndpoint {
            key: owner, access, ..
        } = endpoint;
        if !access.permissions.requests.is_empty() {
            self.plan_managed_exchange(Stage::Links, owner, &access.id.to_reply_name(), "direct")?;
        } else if access.permissions.per_pod_topics.is_empty() {
            return Ok(());
        }
        if needs_dynamic_queue_policy(&get_dynamic_queue_settings(self.context.observed, &access.id)?) {
            let prefix = format!("{DYNAMIC_QUEUE_PREFIX}qs-");
            self.plan_prefix_policy(
                owner,
                DYNAMIC_QUEUE_POLICY,
                &prefix,
                "queues",
                build_dynamic_queue_definition(),
            );
        }
        Ok(())
    }

    fn plan_subscription(
        &mut self,
        owner: &ObjectKey,
        subscription: &Subscription,
    ) -> Result<(), ResourceError> {
        let observed = self.context.observed;
        let Subscription { topic, queue, .. } = subscription;
        if self.planned_queues.contains(queue) {
            return Ok(());
        }
        let mut settings = build_subscription_settings(topic, subscription.single_active_consumer);
        if self.is_blocked(&topic.name) {
            quota::block_queue(observed, queue, QueueType::Quorum, &mut settings)?;
        }
        let request = self.create_request(queue, QueueRole::Primary(&settings, &topic.dead_letters));
        self.plan_queue(Stage::Subscriptions, owner, request, Scope::Spec)?;
        let mut bindings = Vec::new();
        for binding in build_bindings(topic, &subscription.filter)? {
            bindings.push(Binding {
                arguments: binding.arguments,
                ..Binding::new(&topic.name, queue, &binding.key)
            });
        }
        let old_bindings = observed.list_bindings_between(&topic.name, queue);
        self.steps
            .replace_bindings(Stage::Subscriptions, owner, old_bindings, &bindings);
        Ok(())
    }

    /// The records precede the permissions in one stage, so that a failure leaves the permissions unchanged.
    fn plan_guards(&mut self, endpoint: &DesiredEndpoint) -> Result<(), ResourceError> {
        let owner = &endpoint.key;
        let mut guards = list_required_guards(&endpoint.access);
        guards.retain(|guard| {
            self.steps.will_have_exchange(guard.source) && !guard.exists(self.context.observed)
        });
        if !guards.is_empty() {
            self.plan_managed_exchange(Stage::Shared, owner, GUARD_EXCHANGE, "direct")?;
            let records = Vec::from_iter(guards.into_iter().map(Guard::to_record));
            self.steps
                .replace_bindings(Stage::Permissions, owner, Vec::new(), &records);
        }
        Ok(())
    }

    fn plan_users(&mut self, endpoint: &DesiredEndpoint) -> Result<(), ResourceError> {
        let observed = self.context.observed;
        let DesiredEndpoint {
            key: owner,
            access,
            users,
            ..
        } = endpoint;
        if users.is_empty() {
            return Ok(());
        }
        let Some(accounts) = &observed.accounts else {
            return check_management_user(observed);
        };
        check_pattern_length(&access.id, &access.permissions, observed.version)?;
        for user in users {
            let permissions = build_permissions(&user.name, &access.id, &access.permissions);
            for (effect, description, action) in plan_user(user, permissions, accounts) {
                self.steps
                    .add(Stage::Permissions, owner, effect, description, action);
            }
        }
        Ok(())
    }
}
