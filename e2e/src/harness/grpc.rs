//! A gRPC client for the sidecar's application API.

use std::panic::Location;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use tonic::Streaming;
use tonic::transport::{Channel, Endpoint};

use super::wait::with_timeout;

pub mod proto {
    #![allow(clippy::large_enum_variant)]
    tonic::include_proto!("queueside.v1");
}

use proto::consume_request::Command;
use proto::consume_response::Event;
use proto::settle::Action;
use proto::{ConsumeRequest, ConsumeResponse, Delivery, Message, PublishRequest, PublishResponse};

pub type GrpcClient = proto::messaging_client::MessagingClient<Channel>;

/// Connects to `url`, such as `http://127.0.0.1:7070` or `unix:///path`.
pub async fn connect_channel(url: &str) -> Result<Channel> {
    Ok(Endpoint::from_shared(url.to_owned())?.connect().await?)
}

pub async fn connect(url: &str) -> Result<GrpcClient> {
    Ok(GrpcClient::new(connect_channel(url).await?).max_decoding_message_size(usize::MAX))
}

pub fn create_message(body: impl Into<Bytes>) -> Message {
    Message {
        body: body.into(),
        ..Message::default()
    }
}

/// A bidirectional stream. Dropping it cancels the RPC.
pub struct DuplexStream<Out, In> {
    outgoing: UnboundedSender<Out>,
    pub incoming: Streaming<In>,
}

impl<Out, In> DuplexStream<Out, In> {
    /// Queues `item`. If the stream has ended, the next read returns the error.
    pub fn write(&self, item: Out) {
        let _ = self.outgoing.unbounded_send(item);
    }

    /// Half-closes the stream.
    pub fn close(&self) {
        self.outgoing.close_channel();
    }

    /// Returns the next item, or `None` if the stream ended without an error.
    #[track_caller]
    pub fn read(&mut self) -> impl Future<Output = Result<Option<In>>> {
        let read = with_timeout(self.incoming.message());
        async move { Ok(read.await??) }
    }
}

pub type PublishStream = DuplexStream<PublishRequest, PublishResponse>;

/// Wraps `body` in a request with `metadata`.
pub fn create_request<T>(body: T, metadata: &[(&'static str, &str)]) -> Result<tonic::Request<T>> {
    let mut request = tonic::Request::new(body);
    for (name, value) in metadata {
        request.metadata_mut().append(*name, value.parse()?);
    }
    Ok(request)
}

impl PublishStream {
    pub async fn open(grpc: &GrpcClient) -> Result<Self> {
        Self::open_with_metadata(grpc, &[]).await
    }

    pub async fn open_with_metadata(grpc: &GrpcClient, metadata: &[(&'static str, &str)]) -> Result<Self> {
        let (outgoing, requests) = unbounded();
        let requests = create_request(requests, metadata)?;
        Ok(Self {
            outgoing,
            incoming: with_timeout(grpc.clone().publish(requests)).await??.into_inner(),
        })
    }

    pub fn publish(&self, key: impl ToString, destination: &str, message: Message) {
        let destination = destination.to_owned();
        self.write(PublishRequest {
            key: key.to_string(),
            destination,
            message: Some(message),
        });
    }

    /// Half-closes the stream and reads the remaining results.
    pub async fn finish(mut self) -> Result<Vec<PublishResponse>> {
        self.close();
        let mut results = Vec::new();
        while let Some(result) = self.read().await? {
            results.push(result);
        }
        Ok(results)
    }
}

pub type ConsumeStream = DuplexStream<ConsumeRequest, ConsumeResponse>;

impl ConsumeStream {
    pub async fn open(grpc: &GrpcClient, destination: &str, credit: u32) -> Result<Self> {
        let start = proto::Start {
            destination: destination.to_owned(),
            credit,
            lease_ms: Some(600_000),
            max_bytes: None,
        };
        Self::open_with_start(grpc, start).await
    }

    pub async fn open_with_start(grpc: &GrpcClient, start: proto::Start) -> Result<Self> {
        let (outgoing, requests) = unbounded();
        outgoing.unbounded_send(ConsumeRequest {
            command: Some(Command::Start(start)),
        })?;
        Ok(Self {
            outgoing,
            incoming: with_timeout(grpc.clone().consume(requests)).await??.into_inner(),
        })
    }

    pub fn send_command(&self, command: Command) {
        self.write(ConsumeRequest {
            command: Some(command),
        });
    }

    pub fn add_credit(&self, credit: u32) {
        self.send_command(Command::Credit(credit));
    }

    pub fn settle(&self, token: &str, action: Action) {
        let tokens = vec![token.to_owned()];
        self.send_command(Command::Settle(proto::Settle {
            tokens,
            action: action.into(),
            ..Default::default()
        }));
    }

    /// Expects the next event to be a delivery, and returns its token and message.
    #[track_caller]
    pub fn expect_delivery(&mut self) -> impl Future<Output = Result<(String, Message)>> {
        let location = Location::caller();
        async move {
            match self
                .read()
                .await
                .context(location)?
                .and_then(|response| response.event)
            {
                Some(Event::Delivery(Delivery {
                    token,
                    message: Some(message),
                })) => Ok((token, message)),
                event => anyhow::bail!("{location}: expected a delivery, got {event:?}"),
            }
        }
    }
}
