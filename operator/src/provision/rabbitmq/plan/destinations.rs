//! Plans a Queue or a Topic with its default dead-letter queue.

use queueside_crds::dialects::rabbitmq::DEAD_LETTER_EXCHANGE;
use queueside_crds::error::ResourceError;
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::model::{DeadLetters, Destination};

use super::Planner;
use super::quota::{self, QuotaState};
use super::steps::PolicyTarget;
use crate::provision::plan::Stage;
use crate::provision::rabbitmq::bindings::is_owned;
use crate::provision::rabbitmq::native::check_native_keys;
use crate::provision::rabbitmq::observed::{Binding, DestinationType, QueueType};
use crate::provision::rabbitmq::queue::{QueueRequest, Scope, plan_queue};
use crate::provision::rabbitmq::safety::{QueueRole, uses_managed_route};

/// What the plan makes of a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum QueueOutcome {
    /// Its dead letters pass through [`DEAD_LETTER_EXCHANGE`]. That route is maintained even if it is refused.
    HasManagedRoute,
    /// It has no dead-letter route, or a foreign one.
    Accepted,
    /// It stays as it is.
    Refused,
}

impl Planner<'_> {
    /// Plans `destination`, and returns the error that its status reports unless another has been recorded.
    pub(super) fn plan_destination(&mut self, destination: &Destination) -> Result<(), ResourceError> {
        check_native_keys(self.context.observed, destination)?;
        let owner = &destination.key;
        let quota_state = quota::evaluate_quota(self.context.observed, &self.queues, destination);
        let is_blocked = matches!(quota_state, QuotaState::Exceeded(_));
        let is_accepted = match destination.routing {
            Some(routing) => self
                .plan_topic_exchange(destination, routing, is_blocked)
                .map(|()| true)?,
            None => self.plan_primary_queue(destination, is_blocked)? != QueueOutcome::Refused,
        };
        self.existing_destinations.insert(owner.clone());
        if let DeadLetters::Own(queue) = &destination.dead_letters
            && (is_accepted || self.context.observed.queues.contains_key(queue))
        {
            let request = self.create_request(queue, QueueRole::DeadLetters);
            self.plan_queue(Stage::Destinations, owner, request, Scope::Spec)?;
            if self.has_send_exchange(queue) {
                self.plan_send_exchange(Stage::Destinations, owner, queue, Some(is_blocked))?;
            }
        }
        match quota_state {
            QuotaState::Exceeded(error) => Err(error),
            QuotaState::Within => Ok(()),
        }
    }

    fn plan_primary_queue(
        &mut self,
        queue: &Destination,
        is_blocked: bool,
    ) -> Result<QueueOutcome, ResourceError> {
        let observed = self.context.observed;
        let Destination {
            key: owner,
            name,
            dead_letters,
            ..
        } = queue;
        let mut settings = queue.settings.clone();
        if is_blocked && self.has_bindings(name) {
            let queue_type = observed.queues.get(name).map(|existing| existing.queue_type);
            let queue_type = queue_type.unwrap_or(QueueType::from_spec(queue.queue_type));
            quota::block_queue(observed, name, queue_type, &mut settings)?;
        }
        let request = QueueRequest {
            queue_type: queue.queue_type,
            ..self.create_request(name, QueueRole::Primary(&settings, dead_letters))
        };
        let outcome = self.plan_queue(Stage::Destinations, owner, request, Scope::Spec)?;
        // An imported queue gets no exchange until an Endpoint sends to it.
        let is_changed = match dead_letters {
            DeadLetters::Own(_) => outcome != QueueOutcome::Refused,
            DeadLetters::Shared(_) => outcome == QueueOutcome::HasManagedRoute,
            DeadLetters::Broker | DeadLetters::Never => false,
        };
        if is_changed || self.has_send_exchange(name) {
            self.plan_send_exchange(Stage::Destinations, owner, name, Some(is_blocked))?;
        }
        Ok(outcome)
    }

    /// Whether `spec.bindings` feeds `queue`, or has fed it.
    fn has_bindings(&self, queue: &str) -> bool {
        let set = self.binding_index.get_set(Kind::Queue, queue);
        let mut existing_bindings = self
            .context
            .observed
            .iter_bindings_to(DestinationType::Queue, queue);
        set.is_some_and(|set| !set.bindings.is_empty()) || existing_bindings.any(is_owned)
    }

    /// Returns the request for the queue `name`, without a `queueType`.
    pub(super) fn create_request<'r>(&self, name: &'r str, role: QueueRole<'r>) -> QueueRequest<'r> {
        QueueRequest {
            name,
            role,
            queue_type: None,
            is_consumed: self.consumed_queues.contains(name),
        }
    }

    /// Plans a queue with its policy and dead-letter binding, and records its refusals.
    pub(super) fn plan_queue(
        &mut self,
        stage: Stage,
        owner: &ObjectKey,
        request: QueueRequest<'_>,
        scope: Scope,
    ) -> Result<QueueOutcome, ResourceError> {
        let QueueRequest { name, role, .. } = request;
        if !self.planned_queues.insert(name.to_owned()) {
            return Ok(QueueOutcome::Accepted);
        }
        let plan = plan_queue(self.context, request, scope)?;
        // The policy comes first, so that a new queue is never without its limits.
        self.steps.set_policy(
            stage,
            owner,
            PolicyTarget::Queue(name),
            plan.policy,
            plan.discards_backlog,
        );
        if scope == Scope::Consumers {
            return Ok(QueueOutcome::Accepted);
        }
        self.steps
            .create_queue(stage, owner, name, &plan.effective.arguments);
        let has_managed_route = uses_managed_route(&plan.effective);
        let is_refused = plan.spec_error.is_some() || plan.violation.is_some();
        // A subscription's violation refuses its entry in `check_entry`; it does not fail the whole Endpoint.
        let violation = plan.violation.filter(|_| stage != Stage::Subscriptions);
        for error in plan.spec_error.into_iter().chain(violation) {
            self.steps.record_result(owner, Err(error));
        }
        if let QueueRole::Primary(_, dead_letters) = role
            && let Some(target) = dead_letters.get_queue_name()
            && has_managed_route
        {
            self.plan_managed_exchange(Stage::Shared, owner, DEAD_LETTER_EXCHANGE, "direct")?;
            let old_bindings = self
                .context
                .observed
                .get_bindings_with_key(DEAD_LETTER_EXCHANGE, name);
            let binding = Binding::new(DEAD_LETTER_EXCHANGE, target, name);
            self.steps.replace_bindings(
                stage.max(Stage::Links),
                owner,
                old_bindings.iter().collect(),
                &[binding],
            );
        }
        Ok(match (has_managed_route, is_refused) {
            (true, _) => QueueOutcome::HasManagedRoute,
            (false, false) => QueueOutcome::Accepted,
            (false, true) => QueueOutcome::Refused,
        })
    }
}
