//! Plans the exchanges of topics, and those that the operator uses itself.

use queueside_crds::dialects::rabbitmq::{format_send_exchange, get_exchange_type};
use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use queueside_crds::model::Destination;
use queueside_crds::names::{REPLY_PREFIX, RESERVED_PREFIX};
use queueside_crds::spec::Routing;

use super::Planner;
use super::quota::{self, FULL_QUEUE};
use super::steps::PolicyTarget;
use crate::provision::plan::Stage;
use crate::provision::rabbitmq::exchange::{
    build_exchange_arguments, check_topic_exchange, find_foreign_policies, is_internal, plan_exchange_policy,
};
use crate::provision::rabbitmq::keys::{ALTERNATE_EXCHANGE, OVERFLOW, REJECT_PUBLISH};
use crate::provision::rabbitmq::observed::{Arguments, Binding, DestinationType, Exchange, Policy};
use crate::provision::rabbitmq::permissions::escape_pattern;
use crate::provision::rabbitmq::queue::MIN_POLICY_PRIORITY;

/// Overrides foreign policies on all exchanges that have the reserved prefix.
const EXCHANGE_POLICY: &str = "_qs.exchanges";

impl Planner<'_> {
    /// Plans the exchange of `topic`, which has `routing`. Fails if an existing exchange cannot be adopted.
    pub(super) fn plan_topic_exchange(
        &mut self,
        topic: &Destination,
        routing: Routing,
        is_blocked: bool,
    ) -> Result<(), ResourceError> {
        let observed = self.context.observed;
        let Destination { key: owner, name, .. } = topic;
        check_topic_exchange(observed, topic)?;
        match plan_exchange_policy(observed, topic) {
            Ok(policy) => self.steps.set_policy(
                Stage::Destinations,
                owner,
                PolicyTarget::Exchange(name),
                policy,
                false,
            ),
            Err(error) => self.steps.record_result(owner, Err(error)),
        }
        let exchange = Exchange {
            internal: is_internal(topic),
            arguments: build_exchange_arguments(topic),
            ..Exchange::new(name, get_exchange_type(routing))
        };
        self.steps.create_exchange(Stage::Destinations, owner, exchange);
        self.blocked_exchanges.insert(name.clone(), is_blocked);
        self.plan_quota_binding(Stage::Destinations, owner, name, is_blocked);
        // A requester can create such a binding, and it would keep delivering after its permission is revoked.
        for binding in observed.iter_bindings_to(DestinationType::Exchange, name) {
            if binding.source.starts_with(REPLY_PREFIX) {
                self.steps.unbind(Stage::Removals, owner, binding);
            }
        }
        Ok(())
    }

    /// Whether the exchange through which sidecars send to `queue` exists.
    pub(super) fn has_send_exchange(&self, queue: &str) -> bool {
        self.context
            .observed
            .exchanges
            .contains_key(&format_send_exchange(queue))
    }

    /// Whether a dead-letter quota blocks `exchange` once the plan is applied.
    pub(super) fn is_blocked(&self, exchange: &str) -> bool {
        let planned_state = self.blocked_exchanges.get(exchange).copied();
        planned_state.unwrap_or_else(|| quota::is_blocked(self.context.observed, exchange))
    }

    /// Plans the exchange through which sidecars send to `queue`. Without `is_blocked`, it keeps its state.
    pub(super) fn plan_send_exchange(
        &mut self,
        stage: Stage,
        owner: &ObjectKey,
        queue: &str,
        is_blocked: Option<bool>,
    ) -> Result<(), ResourceError> {
        let exchange = format_send_exchange(queue);
        if self.blocked_exchanges.contains_key(&exchange) {
            return Ok(());
        }
        let is_blocked = is_blocked.unwrap_or_else(|| self.is_blocked(&exchange));
        self.blocked_exchanges.insert(exchange.clone(), is_blocked);
        self.plan_managed_exchange(stage, owner, &exchange, "fanout")?;
        let old_bindings = self.context.observed.list_bindings_between(&exchange, queue);
        // The two bindings never exist together: the queue would store a message whose send is refused.
        if is_blocked {
            self.steps.replace_bindings(stage, owner, old_bindings, &[]);
            self.plan_quota_binding(stage, owner, &exchange, true);
        } else {
            self.plan_quota_binding(stage, owner, &exchange, false);
            self.steps
                .replace_bindings(stage, owner, old_bindings, &[Binding::new(&exchange, queue, "")]);
        }
        Ok(())
    }

    fn plan_quota_binding(&mut self, stage: Stage, owner: &ObjectKey, exchange: &str, is_blocked: bool) {
        let mut bindings = Vec::new();
        if is_blocked {
            self.steps.create_queue(
                Stage::Shared,
                owner,
                FULL_QUEUE,
                &quota::build_full_queue_arguments(),
            );
            let keys = quota::list_blocking_keys(self.context.observed, exchange);
            bindings.extend(
                keys.into_iter()
                    .map(|key| Binding::new(exchange, FULL_QUEUE, key)),
            );
        }
        let old_bindings = self.context.observed.list_bindings_between(exchange, FULL_QUEUE);
        self.steps.replace_bindings(stage, owner, old_bindings, &bindings);
    }

    /// Plans an exchange that has the reserved prefix. Nothing is bound to it, and it has no alternate exchange,
    /// which would confirm and receive the messages for a queue that is missing.
    pub(super) fn plan_managed_exchange(
        &mut self,
        stage: Stage,
        owner: &ObjectKey,
        name: &str,
        exchange_type: &str,
    ) -> Result<(), ResourceError> {
        let observed = self.context.observed;
        if !self
            .steps
            .create_exchange(stage, owner, Exchange::new(name, exchange_type))
        {
            return Ok(());
        }
        for binding in observed.iter_bindings_to(DestinationType::Exchange, name) {
            self.steps.unbind(Stage::Removals, owner, binding);
        }
        if find_foreign_policies(observed, name)?
            .iter()
            .any(|policy| policy.definition.contains_key(ALTERNATE_EXCHANGE))
        {
            // A definition cannot be empty, and this key has no effect on an exchange.
            let definition = Arguments::from([(OVERFLOW.into(), REJECT_PUBLISH.into())]);
            self.plan_prefix_policy(owner, EXCHANGE_POLICY, RESERVED_PREFIX, "exchanges", definition);
        }
        Ok(())
    }

    /// Plans a policy that takes precedence over every foreign policy on the names that start with `prefix`.
    pub(super) fn plan_prefix_policy(
        &mut self,
        owner: &ObjectKey,
        name: &str,
        prefix: &str,
        apply_to: &str,
        definition: Arguments,
    ) {
        let observed = self.context.observed;
        let foreign_priority = observed
            .foreign_policies
            .iter()
            .map(|policy| policy.priority)
            .max();
        // Lowering the priority gains nothing, and each write makes the broker match every object again.
        let old_priority = observed
            .managed_policies
            .get(name)
            .map_or(MIN_POLICY_PRIORITY, |policy| policy.priority);
        let policy = Policy {
            name: name.into(),
            pattern: format!("^{}", escape_pattern(prefix)),
            apply_to: apply_to.into(),
            priority: foreign_priority
                .unwrap_or_default()
                .saturating_add(1)
                .max(old_priority),
            definition,
        };
        self.steps.put_shared_policy(owner, policy);
    }
}
