//! Plans the deletion of destinations, subscriptions, reply exchanges and users.
//!
//! RabbitMQ deletes the bindings of a queue or an exchange with it. Built-in exchanges and the virtual host stay.

use queueside_crds::dialects::rabbitmq::{DEAD_LETTER_EXCHANGE, format_send_exchange, get_built_in_routing};
use queueside_crds::key::ObjectKey;
use queueside_crds::model::DeadLetters;
use queueside_crds::names::SubscriptionId;

use super::Planner;
use super::steps::PolicyTarget;
use crate::provision::desired::Removal;
use crate::provision::plan::{Effect, Stage};
use crate::provision::rabbitmq::actions::Action;

impl Planner<'_> {
    /// Plans `removal`, which the resource `owner` asks for.
    pub(super) fn plan_removal(&mut self, owner: &ObjectKey, removal: &Removal) {
        let observed = self.context.observed;
        match removal {
            Removal::Destination(destination) => {
                if destination.routing.is_some() {
                    self.plan_exchange_removal(owner, &destination.name);
                    for queue in observed.queues.keys() {
                        if SubscriptionId::from_queue_name(queue)
                            .is_some_and(|(_, topic)| topic == destination.name)
                        {
                            self.plan_queue_removal(owner, queue);
                        }
                    }
                } else {
                    self.plan_queue_removal(owner, &destination.name);
                }
                if let DeadLetters::Own(queue) = &destination.dead_letters {
                    self.plan_queue_removal(owner, queue);
                }
            }
            Removal::Subscription(subscription) => self.plan_queue_removal(owner, &subscription.queue),
            Removal::Replies(exchange) => self.steps.delete_exchange(Stage::Removals, owner, exchange),
            Removal::User(name) => {
                if observed
                    .accounts
                    .as_ref()
                    .is_some_and(|accounts| accounts.users.contains_key(name))
                {
                    let action = Action::DeleteUser(name.clone());
                    self.steps.add(
                        Stage::Removals,
                        owner,
                        Effect::Remove,
                        format!("user {name}"),
                        action,
                    );
                }
            }
        }
    }

    fn plan_exchange_removal(&mut self, owner: &ObjectKey, name: &str) {
        if get_built_in_routing(name).is_none() {
            self.steps.delete_exchange(Stage::Removals, owner, name);
        }
        self.steps
            .set_policy(Stage::Removals, owner, PolicyTarget::Exchange(name), None, false);
    }

    fn plan_queue_removal(&mut self, owner: &ObjectKey, name: &str) {
        let observed = self.context.observed;
        self.steps
            .delete_exchange(Stage::Removals, owner, &format_send_exchange(name));
        if observed.queues.contains_key(name) {
            let action = Action::DeleteQueue(name.into());
            self.steps.add(
                Stage::Removals,
                owner,
                Effect::Destroy,
                format!("queue {name}"),
                action,
            );
        }
        for binding in observed.get_bindings_with_key(DEAD_LETTER_EXCHANGE, name) {
            self.steps.unbind(Stage::Removals, owner, binding);
        }
        self.steps
            .set_policy(Stage::Removals, owner, PolicyTarget::Queue(name), None, false);
    }
}
