//! The result of one reconcile, and the rules for the Ready condition and its Events.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::runtime::events::EventType;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::status::{Condition, Status};

use crate::controller::api_calls::{Event, MetadataPatch, SecretWrite};
use crate::controller::resource_state::{FINALIZER, ResourceState};
use crate::controller::rotation::CredentialRotation;

/// The API server limits an Event's note to 1,024 bytes.
const MAX_NOTE_BYTES: usize = 900;
/// Enough for several refused entries, each with its advice.
const MAX_CONDITION_MESSAGE_BYTES: usize = 4_000;

/// The message of a resource that is Ready, or the reason why it is not.
pub type Readiness = Result<&'static str, ResourceError>;

/// How the cleanup of a deleted resource has ended.
#[derive(Debug, PartialEq)]
pub enum Finalization {
    /// Its objects have been removed from the brokers.
    Removed,
    /// Its objects stay on the broker, as its `deletionPolicy` or a name conflict requires.
    Retained,
    /// Its objects could not be removed in time.
    Abandoned { cause: String },
}

/// What the controller must write and schedule for one resource.
#[derive(Debug)]
pub struct ResourceUpdate {
    pub status: Status,
    pub needs_finalizer: bool,
    /// Whether the Topic's annotation has been carried out, and must be removed.
    pub removes_annotation: bool,
    /// Present if the Endpoint's Secret must be written.
    pub secret: Option<SecretWrite>,
    pub events: Vec<Event>,
    /// The next state of the Endpoint's passwords.
    pub rotation: Option<CredentialRotation>,
    /// Present if this update ends the cleanup of a deleted resource.
    pub finalization: Option<Finalization>,
    /// When to start another revision.
    pub requeue_delay: Option<Duration>,
    /// Resources that need a new revision now.
    pub affected_keys: Vec<ObjectKey>,
}

impl ResourceUpdate {
    /// Returns an update that changes nothing.
    pub(super) fn new(state: &ResourceState) -> Self {
        Self {
            status: state.status.clone(),
            needs_finalizer: state.has_finalizer(),
            removes_annotation: false,
            secret: None,
            events: Vec::new(),
            rotation: None,
            finalization: None,
            requeue_delay: None,
            affected_keys: Vec::new(),
        }
    }

    /// Returns the patch that gives the resource its finalizer and annotation, if it needs one.
    pub fn build_metadata_patch(&self, state: &ResourceState) -> Option<Box<MetadataPatch>> {
        let mut finalizers = state.metadata.finalizers.clone();
        match (self.needs_finalizer, state.has_finalizer()) {
            (true, false) => finalizers.push(FINALIZER.to_owned()),
            (false, true) => finalizers.retain(|finalizer| finalizer != FINALIZER),
            _ if !self.removes_annotation => return None,
            _ => {}
        }
        Some(Box::new(MetadataPatch {
            expected: state.metadata.clone(),
            finalizers,
            removes_annotation: self.removes_annotation,
        }))
    }

    pub(super) fn requeue_after(&mut self, delay: Duration) {
        self.requeue_delay = Some(
            self.requeue_delay
                .map_or(delay, |earlier_delay| earlier_delay.min(delay)),
        );
    }

    pub(super) fn add_event(&mut self, event_type: EventType, reason: &str, note: &str) {
        self.events.push(Event {
            event_type,
            reason: reason.to_owned(),
            note: truncate(note, MAX_NOTE_BYTES),
        });
    }

    /// Sets the Ready condition, and adds an Event if its reason has changed.
    pub(super) fn set_readiness(
        &mut self,
        key: &ObjectKey,
        state: &ResourceState,
        readiness: Readiness,
        now: Timestamp,
    ) {
        let (status, event_type, reason, message) = match &readiness {
            Ok(message) => ("True", EventType::Normal, "Ready".to_owned(), *message),
            Err(error) => (
                "False",
                EventType::Warning,
                error.reason.to_string(),
                error.message.as_str(),
            ),
        };
        let previous = state.status.conditions.first();
        let previous_reason = previous.map_or("", |condition| &condition.reason);
        // An outage and its end are each one Event on the Broker, not one on each of its resources.
        let outage_reason = Reason::BrokerUnreachable.to_string();
        let is_about_outage =
            reason == outage_reason || (readiness.is_ok() && previous_reason == outage_reason);
        if reason != previous_reason && (key.kind == Kind::Broker || !is_about_outage) {
            self.add_event(event_type, &reason, message);
        }
        let last_transition_time = match previous {
            Some(previous) if previous.status == status => previous.last_transition_time.clone(),
            _ => format!("{now:.0}"),
        };
        self.status.observed_generation = Some(state.metadata.generation);
        self.status.conditions = vec![Condition {
            condition_type: "Ready".into(),
            status: status.into(),
            reason,
            message: truncate(message, MAX_CONDITION_MESSAGE_BYTES),
            observed_generation: state.metadata.generation,
            last_transition_time,
        }];
    }
}

fn truncate(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(max_bytes)])
}
