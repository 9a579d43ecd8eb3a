//! The four operations of `BrokerViewMBean` that the adapter executes.

use std::collections::BTreeSet;
use std::sync::Arc;

use queueside_config::Feature;
use queueside_crds::error::ResourceError;
use serde_json::json;

use super::{checks, observed};
use crate::provision::jolokia::{Jolokia, Node};

/// An operation that takes a destination's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Creates a queue unless it exists.
    AddQueue,
    /// Creates a topic unless it exists.
    AddTopic,
    /// Deletes a queue with its messages.
    RemoveQueue,
    /// Deletes a topic.
    RemoveTopic,
}

impl Operation {
    fn as_mbean_operation(self) -> &'static str {
        match self {
            Self::AddQueue => "addQueue",
            Self::AddTopic => "addTopic",
            Self::RemoveQueue => "removeQueue",
            Self::RemoveTopic => "removeTopic",
        }
    }
}

/// One operation on one node.
#[derive(Debug)]
pub struct Action {
    /// The node that executes it.
    pub node: Arc<Node>,
    /// The operation.
    pub operation: Operation,
    /// The destination's name on the broker.
    pub name: String,
    /// The Broker's `features`, if a new queue's policy must be checked against them.
    pub features_to_check: Option<BTreeSet<Feature>>,
}

impl Action {
    /// Executes the operation. A policy entry is visible only on an existing queue, so a new queue is read in
    /// the same request and checked before its resource can become Ready.
    pub async fn execute(&self, jolokia: &Jolokia) -> Result<(), ResourceError> {
        let mut requests = vec![
            self.node
                .build_exec_request(self.operation.as_mbean_operation(), json!([self.name])),
        ];
        if self.features_to_check.is_some() {
            requests.push(observed::build_queue_read(&self.node, &self.name));
        }
        let mut responses = jolokia.send_batch(&self.node.agent, requests).await?;
        responses.take_next()?.into_value()?;
        if let Some(features) = &self.features_to_check {
            for queue in responses.take_next()?.parse_mbeans()? {
                checks::check_queue_policy(&queue, features)?;
            }
        }
        Ok(())
    }
}
