//! Runs each operation through the sidecar's gRPC API.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use e2e::harness::grpc::proto::consume_request::Command;
use e2e::harness::grpc::proto::consume_response::Event;
use e2e::harness::grpc::proto::settle::Action;
use e2e::harness::grpc::proto::{RequestRequest, SendRequest, Settle, publish_response};
use e2e::harness::grpc::{self, ConsumeStream, GrpcClient, PublishStream};
use futures::FutureExt;
use tokio::task::JoinSet;
use tonic::transport::Channel;

use super::http::STREAMS_PER_CONNECTION;
use super::http_api::create_rotation;
use crate::case::{BATCH_SIZE, Case, Operation, PUBLISH_WINDOW};
use crate::recorder::Recorder;
use e2e::direct::CREDIT;

pub async fn run_case(case: Case, port: u16, names: &[String], recorder: &Rc<Recorder>) -> Result<()> {
    let url = format_url(port);
    match case.operation {
        Operation::Batch => run_publisher(case, &grpc::connect(&url).await?, names, recorder).await,
        Operation::PullBatch | Operation::Backlog => {
            run_consumer(&grpc::connect(&url).await?, &names[0], recorder).await
        }
        _ => {
            let message = Some(grpc::create_message(case.size.body()));
            run_unary_callers(case, port, names, recorder, async move |channel, destination| {
                let mut client = GrpcClient::new(channel).max_decoding_message_size(usize::MAX);
                let message = message.clone();
                if case.operation.is_request() {
                    client
                        .request(RequestRequest {
                            destination,
                            message,
                            timeout_ms: None,
                        })
                        .await?;
                } else {
                    client.send(SendRequest { destination, message }).await?;
                }
                Ok(())
            })
            .await
        }
    }
}

fn format_url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

/// Each caller invokes `call` with the `names` in round-robin order.
pub async fn run_unary_callers(
    case: Case,
    port: u16,
    names: &[String],
    recorder: &Rc<Recorder>,
    call: impl AsyncFn(Channel, String) -> Result<()> + 'static,
) -> Result<()> {
    let mut channels = Vec::new();
    for _ in 0..case.callers.div_ceil(STREAMS_PER_CONNECTION) {
        channels.push(grpc::connect_channel(&format_url(port)).await?);
    }
    let call = Rc::new(call);
    let names = Rc::<[String]>::from(names);
    let mut callers = JoinSet::new();
    for index in 0..case.callers {
        let channel = channels[index / STREAMS_PER_CONNECTION].clone();
        let call = call.clone();
        let names = names.clone();
        let recorder = recorder.clone();
        callers.spawn_local(async move {
            let mut names = create_rotation(&names, index, case.callers);
            recorder
                .repeat(async || call(channel.clone(), names().clone()).await.map(|()| 1))
                .await
        });
    }
    recorder.join(callers).await
}

async fn run_publisher(case: Case, client: &GrpcClient, names: &[String], recorder: &Recorder) -> Result<()> {
    let message = grpc::create_message(case.size.body());
    let mut stream = PublishStream::open(client).await?;
    let mut names = create_rotation(names, 0, 1);
    let mut keys = 0_u64..;
    let mut outstanding = HashMap::<u64, Instant>::new();
    loop {
        while outstanding.len() < PUBLISH_WINDOW
            && let Some((started_at, key)) = recorder.wait_for_next_request().await.zip(keys.next())
        {
            stream.publish(key, names(), message.clone());
            outstanding.insert(key, started_at);
        }
        if outstanding.is_empty() {
            return Ok(());
        }
        let response = stream.incoming.message().await?.context("the stream ended")?;
        ensure!(
            matches!(response.result, Some(publish_response::Result::Ack(_))),
            "the message was not acked: {response:?}"
        );
        recorder.record(
            1,
            Some(
                outstanding
                    .remove(&response.key.parse()?)
                    .context("the response has an unknown key")?,
            ),
        );
    }
}

async fn run_consumer(client: &GrpcClient, name: &str, recorder: &Recorder) -> Result<()> {
    let mut stream = ConsumeStream::open(client, name, CREDIT).await?;
    while recorder.wait_for_next_request().await.is_some() {
        let mut tokens = Vec::new();
        let mut next = Some(stream.incoming.message().await);
        while let Some(response) = next {
            match response?.and_then(|response| response.event) {
                Some(Event::Delivery(delivery)) => tokens.push(delivery.token),
                event => bail!("expected a delivery, got {event:?}"),
            }
            next = if tokens.len() < BATCH_SIZE as usize {
                stream.incoming.message().now_or_never()
            } else {
                None
            };
        }
        let credit = tokens.len() as u32;
        stream.send_command(Command::Settle(Settle {
            tokens,
            action: Action::Ack.into(),
            credit,
            ..Settle::default()
        }));
        recorder.record(credit.into(), None);
    }
    stream.close();
    ensure!(
        stream.read().await?.is_none(),
        "the queue had more messages than were published"
    );
    Ok(())
}
