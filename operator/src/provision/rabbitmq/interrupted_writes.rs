//! Repairs what interrupted writes leave behind.
//!
//! RabbitMQ aborts a request whose connection closes. An aborted declaration can leave a quorum queue that is
//! listed as running but never accepts a message, and an aborted policy write a policy that is stored but not
//! applied. Repeating the request repairs neither.
//!
//! An intent record, which is an exchange without bindings, therefore exists for as long as such writes are in
//! flight. A queue is deleted only if a record names it and none of its members has ever seen a Raft leader,
//! in which case it cannot hold a message.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use queueside_crds::error::ResourceError;
use queueside_crds::names::compute_short_hash;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::actions::Action;
use super::client::RabbitMqClient;
use super::keys::{OVERFLOW, QUEUE_TYPE, REJECT_PUBLISH};
use super::observed::{Arguments, Exchange, ObservedState, Policy, QueueType};
use crate::provision::IntentRecord;

const RECORD_PREFIX: &str = "_qs.writing.";
/// The argument of a record that lists the quorum queues being declared.
const QUEUES_ARGUMENT: &str = "queues";
/// Exists only during a repair.
const REMATCH_POLICY: &str = "_qs.rematch";
/// How long a queue may have no leader before its declaration, which may be another process's, counts as aborted.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(8);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Deleting a queue that has no leader takes seconds, which the broker spends waiting.
const MAX_CONCURRENT_REPAIRS: usize = 32;

/// Returns the record for `actions`, or `None` if repeating them is enough to complete them.
pub fn build_intent_record(actions: &[&Action]) -> Option<IntentRecord<Action>> {
    let queue_type_argument = format!("x-{QUEUE_TYPE}");
    let mut queues = Vec::new();
    let mut writes_policy = false;
    for action in actions {
        match action {
            Action::PutQueue { name, arguments }
                if arguments.get(&queue_type_argument) == Some(&json!("quorum")) =>
            {
                queues.push(name.as_str());
            }
            Action::PutPolicy(_) | Action::DeletePolicy(_) => writes_policy = true,
            _ => {}
        }
    }
    (writes_policy || !queues.is_empty()).then(|| build_record(&queues))
}

fn build_record(queues: &[&str]) -> IntentRecord<Action> {
    let queues = json!(queues);
    let name = format!("{RECORD_PREFIX}{}", compute_short_hash(&queues.to_string(), 8));
    IntentRecord {
        delete: Action::DeleteExchange(name.clone()),
        create: Action::PutExchange(Exchange {
            arguments: Arguments::from([(QUEUES_ARGUMENT.into(), queues)]),
            ..Exchange::new(&name, "fanout")
        }),
    }
}

/// Repairs the writes of every record in `observed`. Returns whether there was one.
pub async fn repair(client: &RabbitMqClient, observed: &ObservedState) -> Result<bool, ResourceError> {
    let exchanges = observed.exchanges.range(RECORD_PREFIX.to_owned()..);
    let records: Vec<&Exchange> = exchanges
        .map(|(_, exchange)| exchange)
        .take_while(|exchange| exchange.name.starts_with(RECORD_PREFIX))
        .collect();
    if records.is_empty() {
        return Ok(false);
    }
    // This comes first: the broker's metadata store commits it after whatever the aborted requests wrote.
    rematch_policies(client).await?;
    for record in records {
        repair_queues(client, observed, record).await?;
    }
    Ok(true)
}

/// Any change of a policy makes the broker match every object against every policy again.
async fn rematch_policies(client: &RabbitMqClient) -> Result<(), ResourceError> {
    let policy = Policy {
        name: REMATCH_POLICY.into(),
        pattern: "^$".into(),
        apply_to: "queues".into(),
        priority: 0,
        definition: Arguments::from([(OVERFLOW.into(), REJECT_PUBLISH.into())]),
    };
    Action::PutPolicy(policy).apply(client).await?;
    Action::DeletePolicy(REMATCH_POLICY.into()).apply(client).await
}

/// Deletes the queues of `record` that never started, and reduces it to those whose state is unknown.
async fn repair_queues(
    client: &RabbitMqClient,
    observed: &ObservedState,
    record: &Exchange,
) -> Result<(), ResourceError> {
    let listed_names = record.arguments.get(QUEUES_ARGUMENT).and_then(Value::as_array);
    let names: Vec<&str> = listed_names
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    let has_other_type = |name: &str| {
        let queue = observed.queues.get(name);
        queue.is_some_and(|queue| queue.queue_type != QueueType::Quorum)
    };
    let repairs: Vec<_> = names
        .iter()
        .filter(|name| !has_other_type(name))
        .map(|name| async move { Ok::<_, ResourceError>((*name, repair_queue(client, name).await?)) })
        .collect();
    let states: Vec<_> = stream::iter(repairs)
        .buffered(MAX_CONCURRENT_REPAIRS)
        .try_collect()
        .await?;
    let unknown_names: Vec<&str> = states
        .into_iter()
        .filter_map(|(name, state)| (state == RaftState::Unknown).then_some(name))
        .collect();
    if !unknown_names.is_empty() {
        if unknown_names == names {
            return Ok(());
        }
        build_record(&unknown_names).create.apply(client).await?;
    }
    Action::DeleteExchange(record.name.clone()).apply(client).await
}

/// Deletes the queue `name` if it never started, so that the next plan declares it again.
async fn repair_queue(client: &RabbitMqClient, name: &str) -> Result<RaftState, ResourceError> {
    let queue_path = client.format_object_path("queues/quorum", name);
    let deadline = Instant::now() + ELECTION_TIMEOUT;
    loop {
        let members: Option<Vec<Member>> = client.get_optional(&format!("{queue_path}/status")).await?;
        let state = members.map_or(RaftState::Missing, |members| get_raft_state(&members));
        if state != RaftState::NeverElected {
            return Ok(state);
        }
        if Instant::now() >= deadline {
            tracing::warn!(queue = name, "deleting a queue whose declaration was interrupted");
            Action::DeleteQueue(name.into()).apply(client).await?;
            return Ok(RaftState::Missing);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// One replica of a quorum queue.
#[derive(Deserialize)]
struct Member {
    /// A Raft role, `noproc` if the node has no such replica, or the reason why the node did not respond.
    #[serde(rename = "Raft State")]
    state: Value,
    /// An empty string unless the replica runs.
    #[serde(rename = "Term")]
    term: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RaftState {
    /// The queue does not exist.
    Missing,
    /// An election has begun, after which the replicas need no help.
    Started,
    /// Every replica is absent or in its initial term.
    NeverElected,
    /// A node that does not respond may have a replica with messages.
    Unknown,
}

fn get_raft_state(members: &[Member]) -> RaftState {
    let has_started = |member: &Member| member.term.as_u64().is_some_and(|term| term > 0);
    let is_initial = |member: &Member| member.term == 0 || member.state == "noproc";
    if members.iter().any(has_started) {
        RaftState::Started
    } else if !members.is_empty() && members.iter().all(is_initial) {
        RaftState::NeverElected
    } else {
        RaftState::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queue_counts_as_never_elected_only_if_every_member_says_so() {
        let absent = json!({"Raft State": "noproc", "Term": ""});
        let initial = json!({"Raft State": "follower", "Term": 0});
        let elected = json!({"Raft State": "follower", "Term": 1});
        let unreachable = json!({"Raft State": "nodedown", "Term": ""});
        for (members, expected) in [
            (json!([absent]), RaftState::NeverElected),
            (json!([initial, initial, absent]), RaftState::NeverElected),
            (json!([absent, elected, unreachable]), RaftState::Started),
            (json!([absent, initial, unreachable]), RaftState::Unknown),
            (json!([]), RaftState::Unknown),
        ] {
            let parsed: Vec<Member> = serde_json::from_value(members.clone()).unwrap();
            assert_eq!(get_raft_state(&parsed), expected, "{members}");
        }
    }
}
