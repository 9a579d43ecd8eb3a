//! The `Consume` stream: leases messages within the client's credit, and applies its settlements.
//!
//! Invariant: every lease of a stream ends with the stream.
//!
//! A client ends the stream when a message exceeds its own size limit. A message over `Start.max_bytes` is therefore
//! dead-lettered and never sent. Without `max_bytes`, the first message over gRPC's default limit takes the blame
//! if the stream ends before it is settled, so that the other messages use up no delivery.

use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use prost::Message as _;
use queueside_messaging::limits::{DEFAULT_LEASE_DURATION, MAX_WAIT_TIMEOUT};
use queueside_messaging::memory::Reservation;
use queueside_messaging::{Client, Error, ErrorKind, LeaseScope, LeasedMessage, ReceiveOptions};
use tokio::sync::{mpsc, watch};
use tonic::Status;

use super::convert::{parse_message, to_status};
use super::proto::consume_request::Command;
use super::proto::consume_response::Event;
use super::proto::settle::Action;
use super::proto::{self, ConsumeResponse};
use super::reader::{MessageReader, share_permit};
use crate::body_budget::BodyPermit;

/// The maximum number of messages in one call of [`Client::receive`].
const MAX_RECEIVE_BATCH_SIZE: usize = 512;
/// Replies and rejects wait for the broker, so commands run concurrently.
const MAX_CONCURRENT_COMMANDS: usize = 256;
/// The number of event batches that may wait for the client to read them.
const EVENT_CHANNEL_CAPACITY: usize = 2;
/// The delay before the next receive, while the broker is unavailable or too many messages are unsettled.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// The size limit for received messages that gRPC clients have by default.
const DEFAULT_CLIENT_LIMIT_BYTES: usize = 4 * 1024 * 1024;
/// The most settle failures that are collected before they are sent.
const MAX_PENDING_FAILURES: usize = 64;
/// A decoded token, without its text.
const TOKEN_BYTES: usize = 64;

type EventSender = mpsc::Sender<Result<Vec<Event>, Status>>;

struct ConsumeStream<'a> {
    client: &'a Client,
    event_sender: &'a EventSender,
    scope: &'a LeaseScope,
    source: String,
    max_bytes: Option<usize>,
    options: ReceiveOptions<'static>,
    credit: watch::Sender<usize>,
}

/// Spawns the task that serves `commands`, and returns its responses. The task ends when they are dropped.
pub fn start_consume_stream(
    client: Client,
    commands: MessageReader,
    reservation: Reservation,
) -> BoxStream<'static, Result<ConsumeResponse, Status>> {
    let (event_sender, mut event_receiver) = mpsc::channel(EVENT_CHANNEL_CAPACITY);
    tokio::spawn(async move {
        let _reservation = reservation;
        // The block ends the leases before the status is sent, because the client may be slow to read it.
        let result = {
            let scope = client.create_lease_scope();
            tokio::select! {
                biased;
                result = run_stream(&client, commands, &event_sender, &scope) => result,
                () = client.wait_until_stopping() => Err(to_status(Error::shutting_down())),
                () = event_sender.closed() => Ok(()),
            }
        };
        if let Err(status) = result {
            let _ = event_sender.send(Err(status)).await;
        }
    });
    let to_response = |event| Ok(ConsumeResponse { event: Some(event) });
    stream::poll_fn(move |cx| event_receiver.poll_recv(cx))
        .map_ok(move |events| stream::iter(events).map(to_response))
        .try_flatten()
        .boxed()
}

async fn run_stream(
    client: &Client,
    mut commands: MessageReader,
    event_sender: &EventSender,
    scope: &LeaseScope,
) -> Result<(), Status> {
    let first_request = commands.read_message::<proto::ConsumeRequest>().await?;
    let Some(Command::Start(start)) = first_request.and_then(|(request, _)| request.command) else {
        return Err(to_status(Error::bad_request("the first command must be start")));
    };
    if start.max_bytes == Some(0) {
        return Err(to_status(Error::bad_request("max_bytes must be more than 0")));
    }
    let options = ReceiveOptions {
        wait_timeout: Some(MAX_WAIT_TIMEOUT),
        lease_duration: start.lease_ms.map(Duration::from_millis),
        batch_linger: Some(Duration::ZERO),
        scope: Some(scope.id()),
        ..ReceiveOptions::default()
    };
    client
        .validate_receive(&start.destination, &options)
        .map_err(to_status)?;
    let stream = ConsumeStream {
        client,
        event_sender,
        scope,
        source: start.destination,
        max_bytes: start.max_bytes.map(|max_bytes| max_bytes as usize),
        options,
        credit: watch::Sender::new(start.credit as usize),
    };
    let commands = stream::try_unfold(commands, async |mut reader| {
        let request = reader.read_message::<proto::ConsumeRequest>().await?;
        Ok::<_, Status>(request.map(|request| (request, reader)))
    });
    tokio::select! {
        biased;
        result = commands.try_for_each_concurrent(MAX_CONCURRENT_COMMANDS, |(request, permit)| {
            stream.handle_command(request.command, permit)
        }) => result,
        error = stream.deliver_messages() => Err(to_status(error)),
    }
}

impl ConsumeStream<'_> {
    /// Delivers messages until an error ends the stream.
    async fn deliver_messages(&self) -> Error {
        let mut credit_receiver = self.credit.subscribe();
        loop {
            let credit = credit_receiver
                .wait_for(|&credit| credit > 0)
                .await
                .map_or(0, |credit| *credit);
            // Reserved before the receive, so that no lease runs while its message waits for the channel.
            let Ok(permit) = self.event_sender.reserve().await else {
                return Error::new(ErrorKind::Gone, "the client has disconnected");
            };
            let options = ReceiveOptions {
                max_messages: Some(credit.min(MAX_RECEIVE_BATCH_SIZE)),
                ..self.options
            };
            match self.client.receive(&self.source, options).await {
                Ok(messages) => {
                    let (events, oversize_tokens) = self.create_delivery_events(messages);
                    self.credit.send_modify(|credit| *credit -= events.len());
                    permit.send(Ok(events));
                    for token in oversize_tokens {
                        Box::pin(self.reject_oversize_message(&token)).await;
                    }
                }
                Err(error) if matches!(error.kind, ErrorKind::BrokerUnavailable | ErrorKind::Busy) => {
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
                Err(error) => return error,
            }
        }
    }

    /// Returns the events for `messages`, and the tokens of those that exceed `max_bytes`.
    fn create_delivery_events(&self, messages: Vec<LeasedMessage>) -> (Vec<Event>, Vec<String>) {
        let limit_bytes = self.max_bytes.unwrap_or(DEFAULT_CLIENT_LIMIT_BYTES);
        let mut events = Vec::with_capacity(messages.len());
        let mut oversize_tokens = Vec::new();
        for leased in messages {
            // The exact size takes a pass over the fields, which a message far below the default limit can skip.
            let may_exceed_limit =
                self.max_bytes.is_some() || leased.received.message.body.len() > limit_bytes / 2;
            let delivery = proto::Delivery {
                token: leased.token,
                message: Some(leased.received.into()),
            };
            if may_exceed_limit && get_response_bytes(&delivery) > limit_bytes {
                if self.max_bytes.is_some() {
                    oversize_tokens.push(delivery.token);
                    continue;
                }
                self.scope.set_suspect(&delivery.token);
            }
            events.push(Event::Delivery(delivery));
        }
        (events, oversize_tokens)
    }

    /// Without a dead-letter queue, the message returns to its queue later, for a consumer that can take it.
    async fn reject_oversize_message(&self, token: &str) {
        let reason = format!(
            "the message is over the stream's max_bytes of {} bytes",
            self.max_bytes.unwrap_or_default()
        );
        if self.client.reject(token, Some(&reason)).await.is_err() {
            let _ = self.client.nack(token, Some(DEFAULT_LEASE_DURATION)).await;
        }
    }

    async fn handle_command(&self, command: Option<Command>, mut permit: BodyPermit) -> Result<(), Status> {
        let added_credit = match command {
            Some(Command::Credit(credit)) => credit,
            Some(Command::Settle(mut settle)) => {
                permit.resize(permit.byte_count() + settle.tokens.len() * TOKEN_BYTES);
                settle.reply = share_permit(settle.reply, &mut permit);
                self.settle_deliveries(&settle).await;
                settle.credit
            }
            Some(Command::Start(_)) | None => {
                return Err(to_status(Error::bad_request(
                    "after start, a command must be credit or settle",
                )));
            }
        };
        if added_credit > 0 {
            self.credit
                .send_modify(|credit| *credit = credit.saturating_add(added_credit as usize));
        }
        Ok(())
    }

    /// Settles each token in order, and sends an event for each failure.
    async fn settle_deliveries(&self, settle: &proto::Settle) {
        let mut failures = Vec::new();
        for token in &settle.tokens {
            if let Err(error) = self.settle_delivery(token, settle).await {
                failures.push(Event::SettleFailure(proto::SettleFailure {
                    token: token.clone(),
                    problem: Some(error.into()),
                }));
            }
            if failures.len() == MAX_PENDING_FAILURES {
                let _ = self.event_sender.send(Ok(std::mem::take(&mut failures))).await;
            }
        }
        if !failures.is_empty() {
            let _ = self.event_sender.send(Ok(failures)).await;
        }
    }

    async fn settle_delivery(&self, token: &str, settle: &proto::Settle) -> Result<(), Error> {
        let client = self.client;
        let action = settle.action();
        // Ignoring these would ack a request without its reply, or redeliver a message before its delay.
        if settle.reply.is_some() && action != Action::Reply {
            return Err(
                Error::bad_request("reply is set, so action must be ACTION_REPLY").with_default_send_status()
            );
        }
        if settle.delay_ms.is_some() && action != Action::Nack {
            return Err(Error::bad_request(
                "delay_ms is set, so action must be ACTION_NACK",
            ));
        }
        // The rare actions are boxed, so that they do not enlarge the future of every ack.
        match action {
            Action::Ack => client.ack(token),
            Action::Extend => client.extend_lease(token, self.options.lease_duration),
            Action::Nack => Box::pin(client.nack(token, settle.delay_ms.map(Duration::from_millis))).await,
            Action::Reject => Box::pin(client.reject(token, None)).await,
            Action::Reply => {
                let reply = parse_message(settle.reply.clone()).map_err(Error::with_default_send_status)?;
                Box::pin(client.send_reply(token, reply)).await?;
                Ok(())
            }
            Action::Unspecified => Err(Error::bad_request("settle.action is required")),
        }
    }
}

/// Returns the size of the `ConsumeResponse` for `delivery`, which is what a client compares with its limit.
fn get_response_bytes(delivery: &proto::Delivery) -> usize {
    let length = delivery.encoded_len();
    1 + prost::length_delimiter_len(length) + length
}
