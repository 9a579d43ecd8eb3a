//! Turns "this object must exist" into a step, unless the object exists or an earlier step creates it.

use std::collections::HashSet;

use queueside_crds::dialects::rabbitmq::format_policy_name;
use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;
use queueside_crds::names::RESERVED_PREFIX;
use serde_json::json;

use crate::provision::plan::{Effect, Plan, Stage};
use crate::provision::rabbitmq::actions::Action;
use crate::provision::rabbitmq::exchange::format_exchange_policy_name;
use crate::provision::rabbitmq::keys::{
    ALTERNATE_EXCHANGE, DROP_HEAD, MAX_LENGTH, MAX_LENGTH_BYTES, OVERFLOW, REJECT_PUBLISH,
};
use crate::provision::rabbitmq::observed::{Arguments, Binding, Exchange, ObservedState, Policy};

/// The queue or exchange to which a managed policy applies.
#[derive(Clone, Copy)]
pub enum PolicyTarget<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

/// Collects the steps and errors of one plan.
pub struct StepBuilder<'a> {
    observed: &'a ObservedState,
    plan: Plan<Action>,
    created_queues: HashSet<String>,
    planned_exchanges: HashSet<String>,
    /// These are deleted and declared again, which deletes their bindings.
    replaced_exchanges: HashSet<String>,
    planned_policies: HashSet<String>,
}

impl<'a> StepBuilder<'a> {
    /// Starts an empty plan against `observed`.
    pub fn new(observed: &'a ObservedState) -> Self {
        Self {
            observed,
            plan: Plan::default(),
            created_queues: HashSet::new(),
            planned_exchanges: HashSet::new(),
            replaced_exchanges: HashSet::new(),
            planned_policies: HashSet::new(),
        }
    }

    /// Returns the finished plan.
    pub fn into_plan(self) -> Plan<Action> {
        self.plan
    }

    /// Adds a step unconditionally.
    pub fn add(
        &mut self,
        stage: Stage,
        owner: &ObjectKey,
        effect: Effect,
        description: String,
        action: Action,
    ) {
        self.plan.add_step(stage, owner, effect, description, action);
    }

    /// Refuses `owner` if `result` is an error.
    pub fn record_result(&mut self, owner: &ObjectKey, result: Result<(), ResourceError>) {
        if let Err(error) = result {
            self.plan.add_error(owner, error);
        }
    }

    /// Whether the queue `name` exists once the steps so far are applied.
    pub fn will_have_queue(&self, name: &str) -> bool {
        self.observed.queues.contains_key(name) || self.created_queues.contains(name)
    }

    /// Whether the exchange `name` exists once the steps so far are applied.
    pub fn will_have_exchange(&self, name: &str) -> bool {
        self.observed.exchanges.contains_key(name) || self.planned_exchanges.contains(name)
    }

    /// Creates the queue `name` if it is missing.
    pub fn create_queue(&mut self, stage: Stage, owner: &ObjectKey, name: &str, arguments: &Arguments) {
        if self.will_have_queue(name) {
            return;
        }
        self.created_queues.insert(name.to_owned());
        let action = Action::PutQueue {
            name: name.into(),
            arguments: arguments.clone(),
        };
        self.add(stage, owner, Effect::Create, format!("queue {name}"), action);
    }

    /// Creates `exchange` if it is missing, and replaces one with the reserved prefix that has other properties.
    /// Returns false if it has been planned already.
    pub fn create_exchange(&mut self, stage: Stage, owner: &ObjectKey, exchange: Exchange) -> bool {
        let Exchange {
            name, exchange_type, ..
        } = &exchange;
        if !self.planned_exchanges.insert(name.clone()) {
            return false;
        }
        if let Some(existing) = self.observed.exchanges.get(name) {
            let is_as_declared = existing.exchange_type == *exchange_type
                && existing.is_permanent()
                && !existing.internal
                && !existing.arguments.contains_key(ALTERNATE_EXCHANGE);
            if is_as_declared || !name.starts_with(RESERVED_PREFIX) {
                return true;
            }
            self.replaced_exchanges.insert(name.clone());
            self.delete_exchange(stage, owner, name);
        }
        let description = format!("{exchange_type} exchange {name}");
        self.add(
            stage,
            owner,
            Effect::Create,
            description,
            Action::PutExchange(exchange),
        );
        true
    }

    /// Deletes the exchange `name` if it exists.
    pub fn delete_exchange(&mut self, stage: Stage, owner: &ObjectKey, name: &str) {
        if self.observed.exchanges.contains_key(name) {
            let action = Action::DeleteExchange(name.into());
            self.add(stage, owner, Effect::Remove, format!("exchange {name}"), action);
        }
    }

    /// Replaces `old_bindings` with `new_bindings`. New ones are created first, so no message is unroutable.
    pub fn replace_bindings(
        &mut self,
        stage: Stage,
        owner: &ObjectKey,
        mut old_bindings: Vec<&Binding>,
        new_bindings: &[Binding],
    ) {
        old_bindings.retain(|binding| !self.replaced_exchanges.contains(&binding.source));
        for binding in new_bindings
            .iter()
            .filter(|binding| !old_bindings.contains(binding))
        {
            self.bind(stage, owner, binding.clone());
        }
        for binding in old_bindings
            .into_iter()
            .filter(|binding| !new_bindings.contains(binding))
        {
            self.unbind(stage, owner, binding);
        }
    }

    /// Creates `binding`, which is missing.
    pub fn bind(&mut self, stage: Stage, owner: &ObjectKey, binding: Binding) {
        let description = format!("binding {binding}");
        self.add(stage, owner, Effect::Create, description, Action::Bind(binding));
    }

    /// Deletes `binding`, which exists.
    pub fn unbind(&mut self, stage: Stage, owner: &ObjectKey, binding: &Binding) {
        self.add(
            stage,
            owner,
            Effect::Remove,
            format!("binding {binding}"),
            Action::Unbind(binding.clone()),
        );
    }

    /// Makes `policy` the managed policy of `target`, or deletes that if `policy` is absent.
    pub fn set_policy(
        &mut self,
        stage: Stage,
        owner: &ObjectKey,
        target: PolicyTarget<'_>,
        policy: Option<Policy>,
        discards_backlog: bool,
    ) {
        let (name, policy_name) = match target {
            PolicyTarget::Queue(name) => (name, format_policy_name(name)),
            PolicyTarget::Exchange(name) => (name, format_exchange_policy_name(name)),
        };
        let old_policy = self.observed.managed_policies.get(&policy_name);
        if old_policy == policy.as_ref() {
            return;
        }
        if let Some((old, new)) = old_policy.zip(policy.as_ref()) {
            self.unblock_senders(stage, owner, old, new);
        }
        let (effect, change, action) = match (old_policy, policy) {
            (None, None) => return,
            (None, Some(new)) => (
                Effect::Create,
                json!(new.definition).to_string(),
                Action::PutPolicy(new),
            ),
            (Some(old), Some(new)) => {
                let change = format!("{} to {}", json!(old.definition), json!(new.definition));
                (Effect::Update, change, Action::PutPolicy(new))
            }
            (Some(old), None) => (
                Effect::Remove,
                json!(old.definition).to_string(),
                Action::DeletePolicy(old.name.clone()),
            ),
        };
        let effect = if discards_backlog { Effect::Destroy } else { effect };
        self.add(
            stage,
            owner,
            effect,
            format!("policy of {name}: {change}"),
            action,
        );
    }

    /// A full quorum queue that changes to `drop-head` keeps rejecting the sessions that it has rejected before.
    /// Removing its limits first makes it accept them again.
    fn unblock_senders(&mut self, stage: Stage, owner: &ObjectKey, old: &Policy, new: &Policy) {
        let drops_head = |policy: &Policy| {
            policy
                .definition
                .get(OVERFLOW)
                .is_some_and(|mode| mode == DROP_HEAD)
        };
        let mut unlimited = old.clone();
        unlimited
            .definition
            .retain(|key, _| key != MAX_LENGTH && key != MAX_LENGTH_BYTES);
        if drops_head(new) && !drops_head(old) && unlimited != *old {
            unlimited
                .definition
                .insert(OVERFLOW.into(), REJECT_PUBLISH.into());
            let description = format!("policy {}: no limit, so that rejected senders resume", old.name);
            self.add(
                stage,
                owner,
                Effect::Update,
                description,
                Action::PutPolicy(unlimited),
            );
        }
    }

    /// Creates or updates a policy that all resources share.
    pub fn put_shared_policy(&mut self, owner: &ObjectKey, policy: Policy) {
        let old_policy = self.observed.managed_policies.get(&policy.name);
        if old_policy != Some(&policy) && self.planned_policies.insert(policy.name.clone()) {
            let effect = if old_policy.is_some() {
                Effect::Update
            } else {
                Effect::Create
            };
            let description = format!("policy {} with priority {}", policy.name, policy.priority);
            self.add(
                Stage::Shared,
                owner,
                effect,
                description,
                Action::PutPolicy(policy),
            );
        }
    }
}
