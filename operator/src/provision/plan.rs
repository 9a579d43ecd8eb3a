//! The steps that take a broker from its observed state to the desired state.
//!
//! A plan is plain data: adapters build it, and the executor prints or applies it.

use std::fmt;

use queueside_crds::error::ResourceError;
use queueside_crds::key::ObjectKey;

/// What a step does to an object on the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Creates an object.
    Create,
    /// Changes an existing object.
    Update,
    /// Removes an object that contains no messages.
    Remove,
    /// Removes an object that may contain messages, or makes the broker discard messages.
    Destroy,
}

/// The phase in which a step runs. Stages run in this order. Within a stage, each owner's steps run in order
/// and stop at the first failure, and the steps of different owners run concurrently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// What contains all other objects. The Broker owns these steps, and a failure ends the run.
    Broker,
    /// Objects on which many resources depend.
    Shared,
    /// Queues and topics.
    Destinations,
    /// Objects that route messages from one destination to another.
    Links,
    /// Shared subscriptions.
    Subscriptions,
    /// Users and their permissions.
    Permissions,
    /// Deletions.
    Removals,
}

/// The user-facing description of a step. Displays as one line of `plan`.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The resource that requires the step, and whose status reports its failure.
    pub owner: ObjectKey,
    /// What the step does.
    pub effect: Effect,
    /// The object that changes, such as `queue shop.orders`. It never contains a password.
    pub description: String,
}

/// One write to the broker, with its description.
#[derive(Debug)]
pub struct Step<Action> {
    /// When the step runs.
    pub stage: Stage,
    /// What the step changes.
    pub change: Change,
    /// The input of the adapter's `apply`.
    pub action: Action,
}

/// The result of planning one batch.
#[derive(Debug)]
pub struct Plan<Action> {
    /// The steps, in the order in which they were added.
    pub steps: Vec<Step<Action>>,
    /// The resources whose desired state cannot be reached, with the cause. They are not Ready.
    pub errors: Vec<(ObjectKey, ResourceError)>,
}

impl<Action> Default for Plan<Action> {
    fn default() -> Self {
        Self {
            steps: Vec::new(),
            errors: Vec::new(),
        }
    }
}

impl<Action> Plan<Action> {
    /// Appends a step that `owner` requires.
    pub fn add_step(
        &mut self,
        stage: Stage,
        owner: &ObjectKey,
        effect: Effect,
        description: impl Into<String>,
        action: Action,
    ) {
        self.steps.push(Step {
            stage,
            change: Change {
                owner: owner.clone(),
                effect,
                description: description.into(),
            },
            action,
        });
    }

    /// Marks `owner` as not Ready. Its steps are still applied.
    pub fn add_error(&mut self, owner: &ObjectKey, error: ResourceError) {
        self.errors.push((owner.clone(), error));
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.effect {
            Effect::Create => write!(formatter, "+ {}", self.description),
            Effect::Update => write!(formatter, "~ {}", self.description),
            Effect::Remove => write!(formatter, "- {}", self.description),
            Effect::Destroy => write!(formatter, "! {} (DESTROYS MESSAGES)", self.description),
        }
    }
}
