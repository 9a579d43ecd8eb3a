//! The application's jobs that use a gRPC stream. Each runs until its stream fails.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use e2e::harness::grpc::proto::consume_request::Command;
use e2e::harness::grpc::proto::consume_response::Event;
use e2e::harness::grpc::proto::settle::Action;
use e2e::harness::grpc::proto::{Delivery, Settle, SettleFailure, publish_response};
use e2e::harness::grpc::{self, ConsumeStream, PublishStream};
use e2e::harness::secs;
use futures::StreamExt;

use super::app::Job;
use super::history::{DeliveryOutcome, format_body};

/// The default timeout of a send, which a stream cannot change.
const SEND_TIMEOUT: Duration = secs(30);

pub async fn publish(job: &Job<'_>) -> Result<()> {
    let recorder = &job.shared.recorder;
    let mut stream = PublishStream::open(&grpc::connect(job.url).await?).await?;
    loop {
        let numbers = job.next_messages().await;
        let started_at = recorder.now();
        for number in numbers.clone() {
            stream.publish(
                number,
                job.workload.name(),
                grpc::create_message(format_body(number)),
            );
        }
        let mut is_confirmed = false;
        for _ in numbers.clone() {
            let timer = recorder.start_timing(job.workload, SEND_TIMEOUT);
            let response = stream.incoming.message().await?.context("the stream has ended")?;
            drop(timer);
            let mut history = recorder.history();
            match (
                response.key.parse().ok().filter(|key| numbers.contains(key)),
                response.result,
            ) {
                (Some(number), Some(publish_response::Result::Ack(_))) => {
                    history.record_confirm(number);
                    is_confirmed = true;
                }
                (Some(number), Some(publish_response::Result::Nack(problem))) => {
                    history.record_send_error(number, problem.status as u16, &problem.code, &problem.sent);
                }
                unexpected => history
                    .protocol_errors
                    .push(format!("unexpected publish result {unexpected:?}")),
            }
        }
        if is_confirmed {
            job.record_success(started_at);
        }
    }
}

pub async fn consume(job: &Job<'_>, credit: u32) -> Result<()> {
    let recorder = &job.shared.recorder;
    let mut stream = ConsumeStream::open(&grpc::connect(job.url).await?, job.workload.name(), credit).await?;
    // A stream responds only to acks that fail.
    let mut acked = HashMap::new();
    loop {
        let events = (&mut stream.incoming).ready_chunks(credit as usize).next().await;
        let mut tokens = Vec::new();
        for response in events.context("the stream has ended")? {
            let event = response?.event;
            let mut history = recorder.history();
            match event {
                Some(Event::Delivery(Delivery {
                    token,
                    message: Some(message),
                })) => {
                    let body = String::from_utf8_lossy(&message.body);
                    let delivery = history.record_delivery(
                        job.workload,
                        &body,
                        recorder.now(),
                        DeliveryOutcome::AckUnconfirmed,
                    );
                    acked.insert(token.clone(), delivery);
                    tokens.push(token);
                }
                Some(Event::SettleFailure(SettleFailure {
                    token,
                    problem: Some(problem),
                })) => {
                    history.record_problem(problem.status as u16, &problem.code);
                    if let Some(delivery) = acked.remove(&token).flatten() {
                        history.settle(delivery, DeliveryOutcome::Unsettled);
                    }
                }
                unexpected => {
                    history
                        .protocol_errors
                        .push(format!("unexpected event {unexpected:?}"));
                    bail!("the stream sent an unexpected event");
                }
            }
        }
        if !tokens.is_empty() {
            job.record_success(recorder.now());
            let credit = tokens.len() as u32;
            let action = Action::Ack.into();
            stream.send_command(Command::Settle(Settle {
                tokens,
                action,
                credit,
                ..Settle::default()
            }));
        }
    }
}
