//! What an adapter reports to the `import` command.
//!
//! Every object on the broker is in exactly one of a listing's two lists, except queueside's own objects and the
//! built-in ones that nothing uses.

use std::fmt;

use queueside_crds::model::{Filter, Settings};
use queueside_crds::spec::{DeadLettering, QueueType, Routing};

/// The objects of one broker.
#[derive(Clone, Debug, Default)]
pub struct ImportListing {
    /// The queues and topics that a resource could adopt.
    pub destinations: Vec<ImportableDestination>,
    /// The objects that no resource can describe.
    pub skipped: Vec<SkippedObject>,
}

impl ImportListing {
    /// Records that the object `name` is not imported. `kind` is the broker's term for it, such as `stream`.
    pub fn skip(&mut self, kind: impl Into<String>, name: impl Into<String>, reason: impl Into<String>) {
        self.skipped.push(SkippedObject {
            kind: kind.into(),
            name: name.into(),
            reason: reason.into(),
        });
    }

    /// Keeps one description of each object that several nodes have listed.
    pub fn remove_duplicates(&mut self) {
        let get_key =
            |destination: &ImportableDestination| (destination.name.clone(), destination.routing.is_some());
        self.destinations.sort_by_cached_key(get_key);
        self.destinations.dedup_by_key(|destination| get_key(destination));
        self.skipped.sort();
        self.skipped.dedup();
    }
}

/// A queue or topic that exists on the broker. `import` filters out the names that queueside derives.
#[derive(Clone, Debug, Default)]
pub struct ImportableDestination {
    /// The name on the broker.
    pub name: String,
    /// How subscriptions filter messages. Present exactly for a topic.
    pub routing: Option<Routing>,
    /// The type of a queue, unless it is the default.
    pub queue_type: Option<QueueType>,
    /// The address of a queue, unless it equals `name`.
    pub address: Option<String>,
    /// The limits and options that are in effect.
    pub settings: Settings,
    /// The number of deliveries after which the broker dead-letters a message, if the spec must repeat it.
    pub max_deliveries: Option<u32>,
    /// Where its failed messages go.
    pub dead_lettering: DeadLettering,
    /// With `DeadLettering::Queue`, the queue's name on the broker, unless it is the default one that queueside
    /// manages.
    pub dead_letter_queue: Option<String>,
    /// The bindings that feed it, one for each on the broker.
    pub bindings: Vec<ImportableBinding>,
}

/// A binding that exists on the broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImportableBinding {
    /// The name of the topic on the broker.
    pub topic: String,
    /// The messages that it routes.
    pub filter: Filter,
}

/// An object that is not imported. Displays as one line, in which control characters are escaped.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SkippedObject {
    /// The kind of the object.
    pub kind: String,
    /// Its name on the broker, or a description if it has no name.
    pub name: String,
    /// Why no resource can describe it.
    pub reason: String,
}

impl fmt::Display for SkippedObject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = format!("{} \"{}\": {}", self.kind, self.name, self.reason);
        line.chars().try_for_each(|character| {
            if character.is_control() {
                write!(formatter, "{}", character.escape_default())
            } else {
                write!(formatter, "{character}")
            }
        })
    }
}
