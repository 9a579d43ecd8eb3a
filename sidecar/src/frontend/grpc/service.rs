//! The implementation of `queueside.v1.Messaging`.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use http::{HeaderMap, Request, Response};
use hyper::body::Incoming;
use queueside_messaging::memory::{Account, Priority, Reservation, Share, create_exhausted_error};
use queueside_messaging::{Error, SendOptions};
use tonic::Status;

use super::consume::start_consume_stream;
use super::convert::{list_dropped_fields, parse_message, to_send_status, to_status};
use super::proto;
use super::publish::start_publish_stream;
use super::reader::{MessageReader, share_permit};
use super::writer::{respond_with_message, respond_with_stream};
use crate::frontend::FrontendState;
use crate::http_common::headers;

/// The tasks of a streaming RPC, and the frames that wait to be written.
const STREAM_BYTES: usize = 32 * 1024;

pub struct MessagingService {
    state: Arc<FrontendState>,
    stream_account: Arc<Account>,
}

impl MessagingService {
    pub fn new(state: &Arc<FrontendState>) -> Self {
        Self {
            state: state.clone(),
            stream_account: state
                .body_budget
                .memory_budget()
                .create_account(Share::Connections),
        }
    }

    pub async fn call_method(&self, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        let (head, body) = request.into_parts();
        let metadata = &head.headers;
        if metadata
            .get("grpc-encoding")
            .is_some_and(|encoding| encoding != "identity")
        {
            let mut status = Status::unimplemented("compressed messages are not supported");
            status.metadata_mut().insert(
                "grpc-accept-encoding",
                tonic::metadata::MetadataValue::from_static("identity"),
            );
            return Err(status);
        }
        let reader = MessageReader::new(self.state.clone(), body);
        match head.uri.path().rsplit_once('/').unwrap_or_default().1 {
            "Send" => self.send(metadata, reader).await,
            "Request" => self.send_request(metadata, reader).await,
            "Publish" => self.publish(metadata, reader),
            "Consume" => self.consume(metadata, reader),
            _ => Err(Status::unimplemented(
                "unknown method; expected Send, Request, Publish or Consume",
            )),
        }
    }

    async fn send(&self, metadata: &HeaderMap, reader: MessageReader) -> Result<Response<Body>, Status> {
        let (request, mut permit): (proto::SendRequest, _) = reader.read_unary().await?;
        let options = parse_send_options(metadata).map_err(to_send_status)?;
        let message = parse_message(share_permit(request.message, &mut permit)).map_err(to_send_status)?;
        let result = self
            .state
            .client
            .send(&request.destination, message, options)
            .await;
        Ok(respond_with_message(proto::SendResponse::from(
            result.map_err(to_send_status)?,
        )))
    }

    async fn send_request(
        &self,
        metadata: &HeaderMap,
        reader: MessageReader,
    ) -> Result<Response<Body>, Status> {
        let (request, mut permit): (proto::RequestRequest, _) = reader.read_unary().await?;
        let mut options = parse_send_options(metadata).map_err(to_send_status)?;
        options.timeout = request.timeout_ms.map(Duration::from_millis);
        let message = parse_message(share_permit(request.message, &mut permit)).map_err(to_send_status)?;
        let dropped = list_dropped_fields(message.has_forwarded_reply_to());
        let result = self
            .state
            .client
            .send_request(&request.destination, message, options)
            .await;
        Ok(respond_with_message(proto::RequestResponse {
            reply: Some(result.map_err(to_send_status)?.into()),
            dropped,
        }))
    }

    fn publish(&self, metadata: &HeaderMap, reader: MessageReader) -> Result<Response<Body>, Status> {
        let options = parse_send_options(metadata).map_err(to_send_status)?;
        // The stream is not read while its destination is busy, so the client may fill its window.
        let byte_count = STREAM_BYTES + self.state.body_budget.get_stream_window_bytes();
        let reservation = self.reserve_stream(byte_count).map_err(to_send_status)?;
        let client = self.state.client.clone();
        Ok(respond_with_stream(start_publish_stream(
            client,
            reader,
            options,
            reservation,
        )))
    }

    fn consume(&self, metadata: &HeaderMap, reader: MessageReader) -> Result<Response<Body>, Status> {
        headers::reject_transaction_token(metadata, "a Consume stream").map_err(to_status)?;
        headers::reject_message_fields(metadata).map_err(to_status)?;
        let reservation = self.reserve_stream(STREAM_BYTES).map_err(to_status)?;
        Ok(respond_with_stream(start_consume_stream(
            self.state.client.clone(),
            reader,
            reservation,
        )))
    }

    fn reserve_stream(&self, byte_count: usize) -> Result<Reservation, Error> {
        let account = &self.stream_account;
        let reservation = account
            .try_reserve(byte_count, Priority::Normal)
            .or_else(|| account.try_reserve(byte_count, Priority::Exclusive));
        reservation.ok_or_else(|| create_exhausted_error(account.budget(), "another stream"))
    }
}

/// Parses the options of a sending RPC from its metadata.
fn parse_send_options(metadata: &HeaderMap) -> Result<SendOptions, Error> {
    headers::reject_message_fields(metadata)?;
    Ok(SendOptions {
        timeout: None,
        transaction: headers::parse_transaction_token(metadata)?,
    })
}
