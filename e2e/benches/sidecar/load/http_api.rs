//! Runs each operation through the sidecar's HTTP API.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::http::{Client, PreparedRequest, Server};
use crate::case::{BATCH_SIZE, Case, Operation};
use crate::recorder::Recorder;

#[derive(Deserialize)]
struct BatchItemResult {
    status: u16,
}

#[derive(Deserialize)]
struct LeasedMessage {
    token: String,
}

/// Runs `case` against the sidecar. `names` are the Endpoint's names for the queues.
pub async fn run_case(case: Case, server: &Server, names: &[String], recorder: &Rc<Recorder>) -> Result<()> {
    let body = Bytes::from(case.size.body());
    let name = &names[0];
    let format_paths = |verb: &str, suffix: &str| {
        names
            .iter()
            .map(|name| format!("/v1/{verb}/{name}{suffix}"))
            .collect()
    };
    match case.operation {
        Operation::Send | Operation::Unconfirmed => {
            post_messages(case, server, format_paths("send", ""), recorder).await
        }
        Operation::Request | Operation::Unpooled => {
            post_messages(case, server, format_paths("request", ""), recorder).await
        }
        Operation::Batch => post_batches(case, server, format_paths("send", "/batch"), recorder).await,
        Operation::Transaction => {
            post_batches(case, server, format_paths("send", "/batch?atomic=true"), recorder).await
        }
        Operation::Tree => {
            run_callers(case, server, recorder, |client, _| {
                run_session_transactions(client, name.clone(), body.clone(), recorder.clone())
            })
            .await
        }
        Operation::Pull => {
            run_callers(case, server, recorder, |client, _| {
                pull_and_ack(client, name.clone(), recorder.clone())
            })
            .await
        }
        Operation::PullNext => {
            run_callers(case, server, recorder, |client, _| {
                pull_with_piggybacked_ack(client, name.clone(), recorder.clone())
            })
            .await
        }
        Operation::PullBatch | Operation::Backlog => {
            run_callers(case, server, recorder, |client, _| {
                pull_batches(client, name.clone(), recorder.clone())
            })
            .await
        }
        Operation::Browse => {
            run_callers(case, server, recorder, |client, _| {
                browse_queue(client, name.clone(), recorder.clone())
            })
            .await
        }
        Operation::Push | Operation::SlowPush => {
            recorder.wait_until_finished().await;
            Ok(())
        }
    }
}

async fn run_callers<F: Future<Output = Result<()>> + 'static>(
    case: Case,
    server: &Server,
    recorder: &Recorder,
    caller: impl Fn(Client, usize) -> F,
) -> Result<()> {
    let mut callers = JoinSet::new();
    for (index, client) in server
        .connect_clients(case.callers)
        .await?
        .into_iter()
        .enumerate()
    {
        callers.spawn_local(caller(client, index));
    }
    recorder.join(callers).await
}

/// Posts one message to each of `paths` in round-robin order. The Dapr and Camel APIs are driven the same way.
pub async fn post_messages(
    case: Case,
    server: &Server,
    paths: Vec<String>,
    recorder: &Rc<Recorder>,
) -> Result<()> {
    let body = Bytes::from(case.size.body());
    let requests = paths
        .into_iter()
        .map(|path| PreparedRequest::post(path, body.clone()))
        .collect();
    send_round_robin(case, server, requests, recorder, move |response| {
        ensure!(
            !case.operation.is_request() || response.len() == case.size.bytes(),
            "the reply is not an echo of the request"
        );
        Ok(1)
    })
    .await
}

async fn post_batches(
    case: Case,
    server: &Server,
    paths: Vec<String>,
    recorder: &Rc<Recorder>,
) -> Result<()> {
    let message = json!({"base64": BASE64_STANDARD.encode(case.size.body())});
    let batch = Bytes::from(serde_json::to_vec(&vec![message; BATCH_SIZE as usize])?);
    let requests = paths
        .into_iter()
        .map(|path| PreparedRequest::json(path, batch.clone()))
        .collect();
    send_round_robin(case, server, requests, recorder, count_successes).await
}

async fn send_round_robin(
    case: Case,
    server: &Server,
    requests: Rc<[PreparedRequest]>,
    recorder: &Rc<Recorder>,
    count_messages: impl Fn(&[u8]) -> Result<u64> + Copy + 'static,
) -> Result<()> {
    run_callers(case, server, recorder, |mut client, caller_index| {
        let requests = requests.clone();
        let recorder = recorder.clone();
        async move {
            let mut next_request = create_rotation(&requests, caller_index, case.callers);
            recorder
                .repeat(async || count_messages(&client.send(next_request()).await?.body))
                .await
        }
    })
    .await
}

/// Returns a function that cycles through `items`. Different callers use different items, and together they use all.
pub fn create_rotation<'a, T>(items: &'a [T], caller: usize, callers: usize) -> impl FnMut() -> &'a T {
    let mut index = caller;
    move || {
        let item = &items[index % items.len()];
        index += callers;
        item
    }
}

fn count_successes(response: &[u8]) -> Result<u64> {
    let outcomes: Vec<BatchItemResult> = serde_json::from_slice(response)?;
    ensure!(
        outcomes.iter().all(|outcome| outcome.status / 100 == 2),
        "the batch has a failed item: {:.500}",
        String::from_utf8_lossy(response)
    );
    Ok(outcomes.len() as u64)
}

async fn run_session_transactions(
    mut client: Client,
    name: String,
    body: Bytes,
    recorder: Rc<Recorder>,
) -> Result<()> {
    let brokers: Value = serde_json::from_slice(
        &client
            .send(&PreparedRequest::get("/v1/brokers".into()))
            .await?
            .body,
    )?;
    let href = |resource: &Value| {
        resource["href"]
            .as_str()
            .map(str::to_owned)
            .context("a resource has no href")
    };
    let mut create = async |collection: String, settings: Value| {
        let created = client
            .send(&PreparedRequest::json(collection, settings.to_string()))
            .await?;
        href(&serde_json::from_slice(&created.body)?)
    };
    let connection = create(format!("{}/connections", href(&brokers[0])?), json!({})).await?;
    let session = create(format!("{connection}/sessions"), json!({"transacted": true})).await?;
    let producer = create(format!("{session}/producers"), json!({"destination": name})).await?;
    let send = PreparedRequest::post(format!("{producer}/send"), body);
    let commit = PreparedRequest::post(format!("{session}/commit"), Bytes::new());
    let transaction = async || {
        for _ in 0..BATCH_SIZE {
            client.send(&send).await?;
        }
        client.send(&commit).await?;
        Ok(BATCH_SIZE)
    };
    recorder.repeat(transaction).await
}

async fn pull_and_ack(mut client: Client, name: String, recorder: Rc<Recorder>) -> Result<()> {
    let receive = PreparedRequest::post(format!("/v1/receive/{name}"), Bytes::new());
    let receive_and_ack = async || {
        let token = client
            .send(&receive)
            .await?
            .token
            .context("received no message")?;
        client
            .send(&PreparedRequest::post(
                format!("/v1/deliveries/{token}/ack"),
                Bytes::new(),
            ))
            .await?;
        Ok(1)
    };
    recorder.repeat(receive_and_ack).await
}

async fn pull_with_piggybacked_ack(mut client: Client, name: String, recorder: Rc<Recorder>) -> Result<()> {
    let mut unacked_token = None::<String>;
    let receive = async || {
        let ack = unacked_token
            .take()
            .map(|token| format!("?ack={token}"))
            .unwrap_or_default();
        let response = client
            .send(&PreparedRequest::post(
                format!("/v1/receive/{name}{ack}"),
                Bytes::new(),
            ))
            .await?;
        unacked_token = Some(response.token.context("received no message")?);
        // A message is counted when it is acked.
        Ok(u64::from(!ack.is_empty()))
    };
    recorder.repeat(receive).await?;
    if let Some(token) = unacked_token {
        client
            .send(&PreparedRequest::post(
                format!("/v1/deliveries/{token}/ack"),
                Bytes::new(),
            ))
            .await?;
        recorder.record(1, None);
    }
    Ok(())
}

async fn pull_batches(mut client: Client, name: String, recorder: Rc<Recorder>) -> Result<()> {
    let receive = PreparedRequest::post(format!("/v1/receive/{name}/batch?max={BATCH_SIZE}"), Bytes::new());
    let receive_and_ack = async || {
        let messages: Vec<LeasedMessage> = serde_json::from_slice(&client.send(&receive).await?.body)?;
        ensure!(!messages.is_empty(), "received no message");
        let tokens: Vec<_> = messages.iter().map(|message| &message.token).collect();
        count_successes(
            &client
                .send(&PreparedRequest::json(
                    "/v1/deliveries/ack".into(),
                    serde_json::to_vec(&tokens)?,
                ))
                .await?
                .body,
        )
    };
    recorder.repeat(receive_and_ack).await
}

async fn browse_queue(mut client: Client, name: String, recorder: Rc<Recorder>) -> Result<()> {
    let browse = PreparedRequest::get(format!("/v1/browse/{name}?max={BATCH_SIZE}"));
    let count = async || {
        Ok(serde_json::from_slice::<Vec<IgnoredAny>>(&client.send(&browse).await?.body)?.len() as u64)
    };
    recorder.repeat(count).await
}
