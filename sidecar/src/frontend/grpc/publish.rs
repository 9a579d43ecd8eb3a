//! The `Publish` stream: writes messages in order, and returns their results in the order of confirmation.
//!
//! Invariant: every request that was read gets exactly one response, before the stream's final status.

use std::pin::pin;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use queueside_messaging::memory::Reservation;
use queueside_messaging::{Client, Error, PendingSend, SendOptions};
use tokio::sync::mpsc;
use tonic::Status;

use super::convert::{parse_message, to_send_status, to_status};
use super::proto::{self, publish_response};
use super::reader::{MessageReader, ReadError, find_text_field, share_permit};
use crate::body_budget::BodyPermit;

/// The number of sends that may wait for the broker. As many again may wait for a client that reads slowly.
const MAX_PENDING_SENDS: usize = 1024;
/// The number of the field `key` in a request.
const KEY_FIELD: u32 = 1;

struct StartedSend {
    key: String,
    result: Result<PendingSend, Error>,
    _permit: BodyPermit,
}

/// Spawns the task that sends the requests of `reader`, and returns their responses.
pub fn start_publish_stream(
    client: Client,
    reader: MessageReader,
    options: SendOptions,
    reservation: Reservation,
) -> BoxStream<'static, Result<proto::PublishResponse, Status>> {
    let (started_sender, mut started_receiver) = mpsc::channel(MAX_PENDING_SENDS);
    // The response stream is not polled while the client does not read. A send that was suspended with it
    // would keep the destination's ordering lock and block every other sender, so the sends have their own
    // task.
    let send_task = client.clone().spawn_background_task(async move {
        let _reservation = reservation;
        start_sends(&client, reader, options, started_sender).await
    });
    let responses = stream::poll_fn(move |cx| started_receiver.poll_recv(cx))
        .map(await_confirmation)
        .buffer_unordered(MAX_PENDING_SENDS)
        .map(Ok);
    let final_error = stream::once(send_task).filter_map(async |task_result| match task_result {
        Ok(Err(status)) => Some(Err(status)),
        _ => None,
    });
    responses.chain(final_error).boxed()
}

async fn start_sends(
    client: &Client,
    mut reader: MessageReader,
    options: SendOptions,
    started_sender: mpsc::Sender<StartedSend>,
) -> Result<(), Status> {
    let mut stopping = pin!(client.wait_until_stopping());
    loop {
        let read_result = tokio::select! {
            biased;
            () = &mut stopping => break,
            result = reader.read_message::<proto::PublishRequest>() => result,
        };
        let started = match read_result {
            Ok(Some((request, mut permit))) => {
                let result = match parse_message(share_permit(request.message, &mut permit)) {
                    Ok(message) => {
                        client
                            .start_send(&request.destination, message, options.clone())
                            .await
                    }
                    Err(error) => Err(error),
                };
                StartedSend {
                    key: request.key,
                    result: result.map_err(Error::with_default_send_status),
                    _permit: permit,
                }
            }
            Ok(None) => break,
            Err(ReadError::Skipped { head, error }) => match find_text_field(&head, KEY_FIELD) {
                Some(key) => StartedSend {
                    key: key.to_owned(),
                    result: Err(error.with_default_send_status()),
                    _permit: BodyPermit::default(),
                },
                None => return Err(to_send_status(*error)),
            },
            Err(ReadError::Failed(status)) => return Err(status),
        };
        if started_sender.send(started).await.is_err() {
            break;
        }
    }
    if client.is_stopping() {
        return Err(to_status(Error::shutting_down()));
    }
    Ok(())
}

async fn await_confirmation(started: StartedSend) -> proto::PublishResponse {
    let confirmation = match started.result {
        Ok(pending_send) => pending_send.wait_for_confirmation().await,
        Err(error) => Err(error),
    };
    let result = match confirmation {
        Ok(receipt) => publish_response::Result::Ack(receipt.into()),
        Err(error) => publish_response::Result::Nack(error.into()),
    };
    proto::PublishResponse {
        key: started.key,
        result: Some(result),
    }
}
